"""The search, and the sampled softmax, which only trees of more than 2,048 labels use."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from hf_mixradix import MixedRadixClassificationHead as Head
from hf_mixradix.heads.options import SAMPLED_NEGATIVES
from hf_mixradix.heads.state import IndexState
from hf_mixradix.heads.tree import objective
from hf_mixradix.heads.tree.objective import ROUTING_WEIGHT, SAMPLED_CAP, TRAINING_BEAM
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
    for depth, (level, rows) in enumerate(zip(tree.tables, tree.layout.prefixes(labels), strict=True)):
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
    @pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
    def test_a_fixed_beam(self, options, dtype):
        head, features = random_head(COUNT, beam_width=4, **options).to(dtype), torch.randn(5, 16, dtype=dtype)
        head.settle_beam(features)
        assert not head.topk(features, 3).exact
        scores, top = head.topk(features, 3)
        assert_close((scores, top), tuple(head.scorer.beam_topk(features, 3, 4)), atol=1e-4, rtol=1e-4)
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
            sampled = list(range(0, COUNT, COUNT // SAMPLED_NEGATIVES))
            sample = tree.rows.weight[sampled].detach() @ state + tree.rows.bias[sampled].detach()
            sample = sample.clamp_max((sample.mean() + SAMPLED_CAP * sample.std(correction=0)).detach())
            unsearched = sample[[other not in candidates for other in sampled]]
            normaliser = (logits.exp().sum() + unsearched.exp().sum() * COUNT / len(sampled)).log()
            expected = expected + (normaliser - logits[candidates.index(label)]) / 4
        loss = head(features, labels).loss
        assert_close(loss, expected, atol=1e-4, rtol=1e-4)
        assert_close(gradients(head, loss, features), gradients(head, expected, features), atol=1e-4, rtol=1e-3)

    @pytest.mark.parametrize("smoothing", [0.0, 0.2])
    def test_with_known_frequencies_the_sparse_gradient_is_a_flat_softmaxs_on_average(self, options, smoothing):
        class_weights = torch.arange(COUNT) % 3 + 1.0
        head = random_head(COUNT, label_smoothing=smoothing, class_weights=class_weights, **options)
        tree = head.tree
        features = torch.randn(4, 16)
        labels = torch.tensor([0, 17, 17, COUNT - 1])
        with torch.no_grad():
            tree.rows.weight /= 10  # So that most of the probability lies outside the hard negatives.
        expected = F.cross_entropy(head.logits(features), labels, class_weights, label_smoothing=smoothing)
        tree.sample_by(1 / torch.arange(500.0, 500 + COUNT))
        tree.rows.sparse = True
        draws = []
        for step in range(40):
            tree.sampler.seed(step)
            draws.append(head(features, labels).axis_losses[0])
        found = torch.stack(draws).mean()
        assert_close(found, expected, atol=0.02, rtol=0)
        found_bias, expected_bias = (gradients(tree.rows, loss)[1] for loss in (found, expected))
        assert (found_bias - expected_bias).abs().sum() < 0.15 * expected_bias.abs().sum()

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


@pytest.mark.parametrize("familiar", [True, False])
def test_the_default_search_finds_the_exact_labels_without_settling(familiar):
    head = Head(64, 8000)
    head.place_labels(*blobs(8000, 64, each=3, noise=1.0))
    features = blobs(8000, 64, noise=1.0, seed=1)[0][:500] if familiar else torch.randn(500, 64) + 1
    found, exact = head.topk(features, 5), head.log_probs(features)
    assert (found.exact, head.topk(features, 5, exact=True).exact) == (False, True)
    assert (found.labels[:, 0] == exact.argmax(1)).float().mean() >= 0.997
    assert (found.log_probs.exp() - exact.gather(1, found.labels).exp()).abs().max() < 0.03
    alone = head.eval().topk(features[7], 5)
    assert_close(tuple(alone), (found.log_probs[7], found.labels[7]), atol=0, rtol=0)


def test_settling_finds_a_fixed_beam_with_the_agreement_asked_for():
    head = Head(32, 8000)
    head.place_labels(*blobs(8000, 32, each=3, noise=0.7))
    features = blobs(8000, 32, noise=0.7, seed=1)[0][:500]
    report, exact = head.settle_beam(features, agreement=0.9), head.log_probs(features).argmax(1)
    assert (head.topk(features).labels[:, 0] == exact).float().mean() == pytest.approx(report.agreement)
    head.beam_width = report.beam_width
    assert 0.9 <= (head.topk(features).labels[:, 0] == exact).float().mean() < report.agreement


def test_no_fixed_beam_is_adopted_where_routing_is_useless():
    head, features = random_head(8000), torch.randn(200, 16)
    with torch.no_grad():
        head.scorer.routing[0].weight.normal_()
    assert head.settle_beam(features) == (8000, 1.0, False)


def test_a_large_k_scores_every_label():
    head, features = random_head(8000), torch.randn(150, 16)
    found = head.topk(features, 1000)
    assert found.exact
    assert_close(found.log_probs, head.log_probs(features).topk(1000).values)


@pytest.mark.parametrize("dropped", [0, 1])
def test_placing_again_restarts_a_head_until_it_has_learnt_something(dropped):
    (features, labels), head, order = blobs(3000, noise=0.0), Head(16, 3000), torch.randperm(3000)
    head.place_labels(features[dropped:], labels[dropped:])
    head.place_labels(features, order[labels])
    assert not head.is_trained
    assert torch.equal(head.topk(features[:300]).labels[:, 0], order[:300])
    for learner in (head, Head(16, 3000)):
        learner.scorer.rows.weight.data[5] += 0.2
        assert learner.is_trained


def test_quantizing_keeps_the_predictions_and_ends_training():
    head, features = random_head(8000, hidden=64).eval(), blobs(8000, 64, seed=1)[0][:200]
    before, size = head.topk(features, 1), sum(tensor.nbytes for tensor in head.state_dict().values())
    head.quantize()
    assert sum(tensor.nbytes for tensor in head.state_dict().values()) < size / 3
    assert (head.topk(features, 1).labels == before.labels).float().mean() >= 0.98
    assert_close(head.topk(features, 2), head.train().topk(features, 2), atol=1e-4, rtol=1e-4)
    with pytest.raises(ValueError, match="only predict"):
        head(features, before.labels[:, 0])


@pytest.mark.parametrize("options", [{}, {"radices": [8, 30, 90]}])
def test_plain_rows_get_a_full_scan_unless_a_search_was_measured(options):
    head, features = Head(32, 9001, normalize=False, **options), torch.randn(300, 32) + 5 * torch.randn(32)
    with torch.no_grad():
        head.scorer.centre.copy_(features.mean(0))
        for parameter in head.scorer.rows.parameters():
            parameter.normal_(0.5, 0.3)
    head.scorer.state.declare(IndexState.FRESH, is_trained=True)
    exact, found = head.log_probs(features).topk(5), head.topk(features, 5)
    assert torch.equal(found.labels, exact.indices)
    assert_close(found.log_probs.exp(), exact.values.exp(), atol=0.02, rtol=0)
    assert head.settle_beam(features, agreement=0.99) == (9001, 1.0, True)


@pytest.mark.parametrize("ids", [[], [4], [5, 2, 9, 2, 0]])
def test_the_text_loss_ranks_each_own_text_above_the_others(ids):
    labels, weights = torch.tensor([[2, 5, -100], [7, -100, -100], [0, 4, 9]]), torch.rand(3, 3)
    queries, texts, weights = 5 * torch.randn(3, 8), torch.randn(len(ids), 8), weights * (labels >= 0)
    terms, counted = torch.zeros(()), 1e-9
    for logits, own, shares in zip(
        queries @ texts.T * objective.TEXT_SHARPNESS / 400, labels.tolist(), weights, strict=True
    ):
        wrong = logits[[column for column, label in enumerate(ids) if label not in own]].logsumexp(0)
        for logit, label in zip(logits, ids, strict=True):
            share = shares[own.index(label)] if label in own else 0
            terms, counted = terms + share * F.softplus(wrong - logit), counted + share
    found = objective.text_loss(queries, labels, weights, torch.tensor(ids, dtype=torch.long), texts)
    assert_close(found, objective.TEXT_WEIGHT * terms * weights.sum() / counted)
