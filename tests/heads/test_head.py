import copy

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from hf_mixradix import MixedRadixClassificationHead as Head
from tests.helpers import KINDS, blobs, gradients, random_head, reference_log_probs

TAXONOMY = [[label % 3, label % 7][: 1 + label % 2] for label in range(40)]
SHAPES = [
    {"num_labels": 50},
    {"num_labels": 2},
    {"num_labels": 37, "radices": [37]},
    {"num_labels": 47, "radices": [4, 3, 9]},
    {"num_labels": 50, "radices": [7, 8], "placement": "positional", "rank": 8},
    {"num_labels": 41, "label_order": "circular"},
    {"num_labels": 41, "placement": "gray"},
    {"num_labels": None, "label_shape": (5, 7, 2)},
    {"num_labels": 40, "placement": TAXONOMY},
]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("options", SHAPES, ids=lambda options: str(options)[:60])
def test_scores_loss_gradients_and_topk_match_brute_force(kind, options):
    head = random_head(kind=kind, **options)
    count, features = head.num_labels, torch.randn(9, 16, requires_grad=True)
    labels = torch.randint(count, (9,)).index_fill(0, torch.tensor([2]), -100)
    expected = reference_log_probs(head, features)
    assert_close(head.log_probs(features), expected, atol=1e-4, rtol=1e-4)
    assert_close(expected.exp().sum(1), torch.ones(9))

    output, loss = head(features, labels), F.nll_loss(expected, labels)
    assert_close(output.loss, loss, atol=1e-4, rtol=1e-4)
    assert_close(output.axis_losses.sum(), output.loss)
    assert_close(gradients(head, output.loss, features), gradients(head, loss, features), atol=1e-4, rtol=1e-3)
    for k in (1, 2, count):
        for exact in (False, True):
            scores, top = head.topk(features, k, exact=exact)
            assert_close(scores, expected.topk(k).values, atol=1e-4, rtol=1e-4)
            assert_close(scores, expected.gather(1, top), atol=1e-4, rtol=1e-4)
    assert head.topk(features, count).labels.sort().values.tolist() == [list(range(count))] * 9


@pytest.mark.parametrize("kind", KINDS)
def test_an_axis_loss_is_its_digits_loss_given_the_prefix(kind):
    head, features, labels = random_head(47, kind=kind, radices=[4, 3, 4]), torch.randn(6, 16), torch.arange(6) * 7
    digits, probabilities = head.digits(torch.arange(47)), reference_log_probs(head, features).exp()
    masses = [(probabilities * (digits[:, axis:] == digits[labels, None, axis:]).all(-1)).sum(1) for axis in range(4)]
    expected = torch.stack([(masses[axis + 1] / masses[axis]).log().mean() for axis in range(3)])
    assert_close(head(features, labels).axis_losses, expected, atol=1e-4, rtol=1e-4)
    head.axis_weights = [2, 0, 0.5]
    assert_close(head(features, labels).loss, 2 * expected[0] + 0.5 * expected[2], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", ["chained", "independent"])
def test_a_narrow_beam_returns_true_scores_of_distinct_real_labels(kind):
    head, features = random_head(47, kind=kind, radices=[4, 3, 9], beam_width=2), torch.randn(20, 16)
    for k in (1, 3, 30):
        scores, top = head.topk(features, k)
        assert_close(scores, reference_log_probs(head, features).gather(1, top), atol=1e-4, rtol=1e-4)
        assert all(len(set(row)) == k for row in top.tolist())


@pytest.mark.parametrize(("kind", "options"), [("tree", {}), ("independent", {"radices": [3, 4, 5]})])
def test_smoothing_and_class_weights_match_cross_entropy(kind, options):
    head, features, labels = random_head(60, kind=kind, **options), torch.randn(12, 16), torch.randint(60, (12,))
    scores, weights = head.log_probs(features), torch.rand(60)
    head.label_smoothing = 0.2
    assert_close(head(features, labels).loss, F.cross_entropy(scores, labels, label_smoothing=0.2))
    head.label_smoothing, head.class_weights = 0.0, weights
    assert_close(head(features, labels).loss, F.cross_entropy(scores, labels, weights))


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_a_trees_loss_options_combine_as_in_cross_entropy(reduction):
    weights, features, labels = (
        torch.rand(60).index_fill(0, torch.tensor([5]), 0),
        torch.randn(12, 16),
        torch.arange(12),
    )
    head, labels[3] = random_head(60, class_weights=weights, label_smoothing=0.2), -100
    expected = F.cross_entropy(head.log_probs(features), labels, weights, reduction=reduction, label_smoothing=0.2)
    assert_close(head(features, labels, reduction=reduction).loss, expected)


@pytest.mark.parametrize("kind", KINDS)
def test_sample_weights_scale_each_examples_loss(kind):
    head, features, labels = random_head(60, kind=kind), torch.randn(2, 3, 16), torch.randint(60, (2, 3))
    weights, each = torch.rand(2, 3), F.nll_loss(head.log_probs(features).mT, labels, reduction="none")
    assert_close(head(features, labels, sample_weights=weights).loss, (weights * each).mean())
    with pytest.raises(ValueError, match="one weight for each label"):
        head(features, labels, sample_weights=weights[0])


@pytest.mark.parametrize(("order", "neighbours"), [("circular", [359, 1]), ("linear", [0, 1])])
def test_neighbour_smoothing(order, neighbours):
    head, features = random_head(360, label_order=order, neighbour_smoothing=0.2), torch.randn(1, 16)
    scores = head.log_probs(features)[0]
    assert_close(head(features, torch.tensor([0])).loss, -0.8 * scores[0] - 0.1 * scores[neighbours].sum())


def test_ordered_labels_keep_their_order():
    head, ids = Head(8, 360, label_order="linear"), torch.arange(360)
    assert (head.kind, sum(head.radices)) == ("chained", 17)
    assert torch.equal(head.digits(ids), head.code.to_digits(ids))
    gray = Head(8, 360, kind="independent", label_order="linear").digits(ids)
    assert gray.diff(dim=0).abs().sum(1).tolist() == [1] * 359


def test_grid_labels_may_be_given_by_component():
    head, features = random_head(None, label_shape=(5, 7)), torch.randn(3, 16)
    by_component = head(features, torch.tensor([[1, 2], [4, 6], [-100, -100]])).loss
    assert_close(by_component, head(features, torch.tensor([9, 34, -100])).loss)
    with pytest.raises(ValueError, match="7 for component 1"):
        head(features, torch.tensor([[0, 7]] * 3))


@pytest.mark.parametrize(("kind", "count"), [("tree", 50), ("tree", 7000), ("chained", 50), ("independent", 50)])
class TestEveryKind:
    def test_nothing_to_learn_gives_a_zero_loss_and_zero_gradients(self, kind, count):
        head = random_head(count, kind=kind)
        for size in (3, 0):
            features = torch.randn(size, 16, requires_grad=True)
            loss = head(features, torch.full((size,), -100)).loss
            assert loss == 0
            assert not any(grad.any() for grad in torch.autograd.grad(loss, [features, *head.parameters()]))
        assert head.topk(features, 2).labels.shape == (0, 2)
        assert head.log_probs(features).shape == (0, count)

    def test_leading_dimensions(self, kind, count):
        head, features, labels = random_head(count, kind=kind), torch.randn(2, 3, 16), torch.randint(count, (2, 3))
        assert_close(head(features, labels).loss, head(features.flatten(0, 1), labels.flatten()).loss)
        assert torch.equal(head.topk(features, 2).labels[1, 2], head.topk(features[1, 2], 2).labels)
        assert head.log_probs(features).shape == (2, 3, count)

    def test_accumulated_gradients_equal_the_full_batch(self, kind, count):
        head, features, labels = random_head(count, kind=kind), torch.randn(10, 16), torch.randint(count, (10,))
        labels[:3] = -100
        parts = sum(
            head(x, y, num_items_in_batch=7).loss for x, y in zip(features.split(4), labels.split(4), strict=True)
        )
        assert_close(gradients(head, parts), gradients(head, head(features, labels).loss), atol=1e-5, rtol=1e-4)

    def test_low_precision(self, kind, count):
        head, features, labels = random_head(count, kind=kind), torch.randn(8, 16), torch.randint(count, (8,))
        expected = head(features, labels).loss
        with torch.autocast("cpu", torch.bfloat16):
            assert_close(head(features, labels).loss, expected)
        head.bfloat16()
        loss = head(features, labels).loss
        loss.backward()
        assert_close(loss, expected, atol=0.2, rtol=0.02)
        assert_close(head.log_probs(features).exp().sum(1), torch.ones(8))
        assert head.eval().topk(features, 3).log_probs.dtype == torch.float32

    def test_state_and_copies_keep_the_placement(self, kind, count):
        head, other, features = (
            random_head(count, kind=kind).eval(),
            Head(16, count, kind=kind).eval(),
            torch.randn(5, 16),
        )
        expected = head.topk(features, 3)
        other.load_state_dict(head.state_dict())
        assert other.is_placed
        assert_close(other.topk(features, 3), expected, atol=0, rtol=0)
        assert_close(copy.deepcopy(head).topk(features, 3), expected, atol=0, rtol=0)

    def test_labels_without_examples_can_be_learned(self, kind, count):
        head, (features, labels) = Head(16, count, kind=kind), blobs(count)
        head.place_labels(features[labels < count // 2], labels[labels < count // 2])
        assert len(head.code.from_digits(head.digits(torch.arange(count))).unique()) == count
        optimizer, late = torch.optim.Adam(head.parameters(), 0.03), slice(count - 4, count)
        for _ in range(60):
            optimizer.zero_grad()
            head(features[late], labels[late]).loss.backward()
            optimizer.step()
        assert torch.equal(head.topk(features[late], 1).labels[:, 0], labels[late])

    def test_placing_a_trained_head_keeps_its_scores(self, kind, count):
        head, features = random_head(count, kind=kind), torch.randn(5, 16)
        before, parameters = head.log_probs(features), [parameter.data_ptr() for parameter in head.parameters()]
        head.place_labels(*blobs(count, seed=1))
        assert_close(head.log_probs(features), before)
        assert parameters == [parameter.data_ptr() for parameter in head.parameters()]

    def test_compiles_to_one_graph(self, kind, count):
        head, features = random_head(count, kind=kind).eval(), torch.randn(5, 16)
        torch.compiler.reset()
        compiled = torch.compile(lambda x: head.topk(x, 3), fullgraph=True, backend="aot_eager")
        assert_close(compiled(features), head.topk(features, 3), atol=1e-4, rtol=1e-4)


class Watcher(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.shapes, self.names = [], set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.names.add(function.__name__.split(".")[0])
        self.shapes += [result.shape] if isinstance(result, torch.Tensor) and not result.is_sparse_csr else []
        return result


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(
    ("kind", "place"), [("tree", True), ("tree", False), ("chained", False), ("independent", False)]
)
def test_topk_builds_no_dense_scores_and_no_step_reads_a_value_back(kind, place, training):
    head, features = random_head(20_000, kind=kind, place=place).train(training), torch.randn(128, 16)
    head.topk(features[:1])  # On a CPU, the first search reads the weights.
    with Watcher() as watcher:
        head.topk(features, 5)
        assert max(shape.numel() for shape in watcher.shapes) < 128 * 20_000 / 2
        head(features[:3], torch.tensor([7, -100, 9])).loss.backward()
    assert not watcher.names & {"_local_scalar_dense", "nonzero", "equal"}


def test_mode_follows_the_beam():
    head, features = random_head(10**6, place=False, kind="chained", beam_width=1), 9 * torch.randn(50, 16)
    narrow = head.distribution(features).mode
    assert torch.equal(narrow, head.topk(features).labels[:, 0])
    head.beam_width = 64
    assert not torch.equal(head.distribution(features).mode, narrow)


def test_a_trillion_labels():
    head, features = Head(16, 10**12, kind="chained"), torch.randn(3, 16)
    scores, top = head.topk(features, 4)
    assert_close(head(features, top[:, 0]).loss, -scores[:, 0].mean())
    with pytest.raises(ValueError, match="past the limit"):
        head.log_probs(features)


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (torch.tensor([0, 360]), "labels holds 360, but this head has 360 labels"),
        (torch.tensor([0, -1]), "labels holds -1"),
        (torch.tensor([0.0, 1.0]), "float32"),
        (torch.eye(360, dtype=torch.long)[:2], "soft labels must be floats, and multi-hot"),
        (torch.eye(360)[:2] + torch.eye(360)[2:4], "sums to 2 .*multi-hot"),
        (torch.eye(360)[:2] * 2 - torch.eye(360)[2:4], "least value is -1"),
        (torch.full((2, 360), -1 / 360), "logits need a softmax"),
        (torch.full((2, 360), torch.nan), "sums to nan"),
        (torch.zeros(2, 360), "sums to 0"),
        (torch.tensor([1, 2, 3]), "shape"),
        (["a", "b"], "label_names"),
    ],
)
def test_bad_labels(labels, message):
    head = Head(8, 360, kind="chained", radices=[19, 19])
    for call in (head, head.place_labels):
        with pytest.raises(ValueError, match=message):
            call(torch.randn(2, 8), labels)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"radices": [18, 19]}, "product of 342, too small for 360"),
        ({"kind": "flat"}, "kind is 'flat'"),
        ({"label_order": "round"}, "label_order"),
        ({"label_shape": (19, 19)}, "holds 361 labels"),
        ({"rank": 1000}, "rank is 1000"),
        ({"beam_width": 0}, "beam_width is 0"),
        ({"placement": [[0], [1]]}, "one path for each"),
        ({"class_weights": [1.0]}, "class_weights"),
        ({"axis_weights": [1.0, -1.0]}, "axis_weights"),
        ({"label_smoothing": 1.5}, "label_smoothing"),
        ({"num_labels": 1}, "num_labels is 1"),
        ({"num_labels": 10**9}, "past the limit"),
        ({"radices": [10**6, 10**6]}, "past the limit"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        Head(384, **{"num_labels": 360, **options})


def test_other_bad_input():
    head = Head(8, 360)
    with pytest.raises(ValueError, match="k is 361"):
        head.topk(torch.randn(1, 8), 361)
    with pytest.raises(ValueError, match=r"\[..., 8\]"):
        head.topk(torch.randn(1, 9), 1)
    with pytest.raises(ValueError, match="NaN"):
        head.place_labels(torch.full((2, 8), torch.nan), torch.tensor([0, 1]))
    with pytest.raises(ValueError, match="past the limit"):
        head.log_probs(torch.zeros(1, 8).expand(10**7, 8))
    first, second = (Head(8, 12, kind="chained", label_order="linear", radices=radices) for radices in ([3, 4], [4, 3]))
    with pytest.raises(ValueError, match="radices"):
        first.load_state_dict(second.state_dict())
