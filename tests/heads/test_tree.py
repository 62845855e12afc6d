"""The search, and the loss against rivals, which only trees of more than 2,048 labels use."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from hf_mixradix import MixedRadixClassificationHead as Head
from hf_mixradix.heads.tree.screening import has_int8_products, int8_product
from hf_mixradix.heads.tree.tree import BACKGROUND_CAP, BACKGROUND_LABELS, ROUTING_WEIGHT, TRAINING_BEAM
from tests.helpers import blobs, gradients, random_head, reference_log_probs, tree_state

COUNT = 3001
SHAPES = [
    {},
    {"radices": [8, 7, 60]},
    {"radices": [8, 7, 90], "placement": "positional"},
    {"placement": [[label % 41, label % 300 // 41] for label in range(COUNT)]},
]


def reference_search(head, state, beam, own=None):
    """For one example, each level's candidate prefixes and their logits, from sets of digit paths."""
    tree, labels = head.scorer, torch.arange(head.num_labels)
    paths = head.digits(labels).flip(-1).tolist()
    kept, levels = {()}, []
    for depth, (level, rows) in enumerate(zip(tree.levels, tree.layout.prefixes(labels), strict=True)):
        found = {
            tuple(path[: depth + 1]): row
            for path, row in zip(paths, rows.tolist(), strict=True)
            if tuple(path[:depth]) in kept
        }
        logits = level.weight[list(found.values())] @ state + level.bias[list(found.values())]
        levels.append((list(found), list(found.values()), logits))
        ranked = [list(found)[index] for index in logits.argsort(descending=True)]
        forced = [] if own is None else [tuple(paths[own][: depth + 1])]
        kept = set(list(dict.fromkeys(forced + ranked))[:beam])
    return levels, paths


@pytest.mark.parametrize("options", SHAPES, ids=lambda options: str(options)[:40])
class TestAgainstSets:
    @pytest.mark.parametrize("mode", ["packed", "in place", "gathered"])
    def test_search(self, options, mode):
        head, features = random_head(COUNT, beam_width=4, **options).train(mode != "packed"), torch.randn(5, 16)
        assert head.scorer.searches(4)
        if mode == "gathered":
            head, features = head.double(), features.double()
        scores, top = head.topk(features, 3)
        for example, state in enumerate(tree_state(head.scorer, features)):
            _, labels, logits = reference_search(head, state, 4)[0][-1]
            best = logits.float().topk(3)
            assert top[example].tolist() == [labels[index] for index in best.indices]
            assert_close(scores[example].diff(), best.values.diff(), atol=1e-4, rtol=1e-4)

    def test_loss_and_gradients(self, options):
        head, features = random_head(COUNT, **options), torch.randn(4, 16, requires_grad=True)
        labels, tree, expected = torch.tensor([0, 17, 17, COUNT - 1]), head.scorer, 0
        for state, label in zip(tree_state(tree, features), labels.tolist(), strict=True):
            levels, paths = reference_search(head, state, TRAINING_BEAM, label)
            for prefixes, _, logits in levels[:-1]:
                own = prefixes.index(tuple(paths[label][: len(prefixes[0])]))
                expected = expected - ROUTING_WEIGHT * logits.log_softmax(0)[own] / 4
            _, candidates, logits = levels[-1]
            sampled = list(range(0, COUNT, COUNT // BACKGROUND_LABELS))
            sample = tree.rows.weight[sampled].detach() @ state + tree.rows.bias[sampled].detach()
            sample = sample.clamp_max((sample.mean() + BACKGROUND_CAP * sample.std(correction=0)).detach())
            unsearched = sample[[other not in candidates for other in sampled]]
            normaliser = (logits.exp().sum() + unsearched.exp().sum() * COUNT / len(sampled)).log()
            expected = expected + (normaliser - logits[candidates.index(label)]) / 4
        loss = head(features, labels).loss
        assert_close(loss, expected, atol=1e-4, rtol=1e-4)
        assert_close(gradients(head, loss, features), gradients(head, expected, features), atol=1e-4, rtol=1e-3)

    def test_evaluation_loss_and_exact_topk_use_every_label(self, options):
        head, features, labels = (
            random_head(COUNT, **options).eval(),
            torch.randn(600, 16),
            torch.randint(COUNT, (600,)),
        )
        expected = reference_log_probs(head, features)
        assert_close(head(features, labels).loss, F.nll_loss(expected, labels), atol=1e-4, rtol=1e-4)
        assert_close(head.topk(features, 5, exact=True).log_probs, expected.topk(5).values, atol=1e-4, rtol=1e-4)
        assert head.topk(features[:2], COUNT).labels.sort().values.tolist() == [list(range(COUNT))] * 2


def test_an_unplaced_tree_scores_every_label():
    head, features = random_head(8000, place=False).eval(), torch.randn(20, 16)
    assert torch.equal(head.topk(features, 5).labels, head.log_probs(features).topk(5).indices)


def test_a_placed_tree_is_accurate_and_its_probabilities_are_close_to_exact():
    head = Head(32, 8000)
    head.place_labels(*blobs(8000, 32, each=3, noise=0.7))
    features, labels = (part[:500] for part in blobs(8000, 32, noise=0.7, seed=1))
    report = head.eval().settle_beam(features, agreement=0.9)
    scores, top = head.topk(features, 1)
    exact = head.log_probs(features)
    assert head.scorer.searches(report.beam_width)
    assert (top[:, 0] == exact.argmax(1)).float().mean() == pytest.approx(report.agreement)
    assert report.agreement >= 0.9
    assert (top[:, 0] == labels).float().mean() > 0.75
    assert (scores.exp() - exact.gather(1, top).exp()).abs().mean() < 0.05


def test_a_beam_that_cannot_be_good_enough_falls_back_on_every_label():
    head, features = random_head(8000).eval(), torch.randn(200, 16)
    with torch.no_grad():
        head.scorer.routing[0].weight.normal_()
    assert head.settle_beam(features) == (8000, 1.0, False)
    assert torch.equal(head.topk(features, 1).labels[:, 0], head.log_probs(features).argmax(1))


def fused_step(head):
    for parameter in head.parameters():
        parameter.grad = torch.randn_like(parameter)
    torch.optim.AdamW(head.parameters(), 0.1, fused=True).step()


@pytest.mark.parametrize(
    "change",
    [
        fused_step,
        lambda head: head.scorer.rows.weight[100:].neg_(),
        lambda head: head.scorer.rows.bias[100:].normal_(0, 5),
        lambda head: head.load_state_dict(random_head(8000).state_dict()),
        lambda head: head.place_labels(*blobs(8000, seed=3), restart=True),
        lambda head: head.double(),
    ],
)
def test_the_packed_copy_follows_the_weights(change):
    head, features = random_head(8000).eval(), torch.randn(20, 16)
    head.topk(features, 3)
    with torch.no_grad():
        change(head)
    assert_close(head.topk(features, 3), head.train().topk(features, 3), atol=1e-4, rtol=1e-4)


def test_quantizing_keeps_the_predictions_and_ends_training():
    head, features = random_head(8000, hidden=64).eval(), blobs(8000, 64, seed=1)[0][:200]
    before, size = head.topk(features, 1), sum(tensor.nbytes for tensor in head.state_dict().values())
    head.quantize()
    assert sum(tensor.nbytes for tensor in head.state_dict().values()) < size / 3
    assert (head.topk(features, 1).labels == before.labels).float().mean() >= 0.98
    assert_close(head.topk(features, 2), head.train().topk(features, 2), atol=1e-4, rtol=1e-4)
    with pytest.raises(ValueError, match="only predict"):
        head(features, before.labels[:, 0])


@pytest.mark.parametrize("scores", [lambda head, x: head.log_probs(x), lambda head, x: head.distribution(x).logits])
def test_training_on_all_scores_stops_the_search_until_labels_are_placed_again(scores):
    head, features = random_head(8000), torch.randn(4, 16)
    loss = scores(head, features)[:, 0].sum()
    assert head.scorer.searches(head.beam_width)
    loss.backward()
    assert not head.scorer.searches(head.beam_width)
    head.place_labels(*blobs(8000, each=1))
    assert head.scorer.searches(head.beam_width)


@pytest.mark.skipif(not has_int8_products(), reason="needs an x86 CPU")
@pytest.mark.parametrize("options", [{}, {"radices": [8, 30, 90]}, {"normalize": False}])
def test_screening_finds_the_exact_labels_where_routing_cannot(options):
    head, features = Head(32, 20_001, **options).eval(), torch.randn(300, 32) + 5 * torch.randn(32)
    with torch.no_grad():
        head.scorer.centre.copy_(features.mean(0))
        for parameter in head.scorer.rows.parameters():
            parameter.normal_(0.5, 0.3)
    head.write_status(placed=True, beam=0)
    report = head.settle_beam(features, agreement=0.99)
    assert (report.beam_width, report.screened) == (20_001, True)
    exact, found = head.log_probs(features).topk(5), head.topk(features, 5)
    assert torch.equal(found.labels, exact.indices)
    assert_close(found.log_probs.diff(), exact.values.diff(), atol=1e-3, rtol=1e-3)
    assert torch.equal(head.topk(features[:1], 5).labels, exact.indices[:1])
    head.beam_width = 20_001
    assert_close(head.topk(features, 5).log_probs, exact.values, atol=1e-3, rtol=1e-3)


@pytest.mark.skipif(not has_int8_products(), reason="needs an x86 CPU")
def test_int8_products_do_not_overflow_at_the_extremes():
    weight = torch.tensor([127, -127, 1], dtype=torch.int8)[:, None].repeat(1, 385)
    features = torch.tensor([127.0, -127.0, 0.0, 50.0])[:, None].repeat(1, 385)
    assert_close(int8_product(weight)(features).float(), features @ weight.float().T, atol=0, rtol=0.01)
