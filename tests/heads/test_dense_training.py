"""The loss that a placed tree takes on a GPU, run here on the CPU."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from hf_mixradix import MixedRadixClassificationHead as Head
from hf_mixradix import RowAdamW
from hf_mixradix.heads.options import HeadOptions, plan_head
from hf_mixradix.heads.tree import losses, objective, weights
from tests.helpers import blobs, gradients, random_head

NUM_LABELS = 3001
MULTI_LABEL = {"problem_type": "multi_label_classification"}


@pytest.fixture
def dense(monkeypatch):
    monkeypatch.setattr(weights, "trains_densely", lambda *_: True)


@pytest.mark.parametrize(
    ("num_labels", "device", "expected"), [(100_000, "meta", True), (100_000, "cpu", False), (1_000_000, "meta", False)]
)
def test_only_a_gpu_with_few_enough_weights_scores_every_label(num_labels, device, expected):
    plan = plan_head(768, num_labels, HeadOptions())
    assert weights.trains_densely(plan, torch.device(device)) == expected


@pytest.mark.parametrize("radices", [None, [8, 7, 60]])
def test_the_loss_is_a_softmax_over_each_whole_level(radices, dense):
    head = random_head(NUM_LABELS, radices=radices)
    features = torch.randn(5, 16)
    labels = torch.randint(NUM_LABELS, (5,))
    tree = head.tree
    level_losses = []
    for table, prefixes in zip(tree.tables, tree.layout.prefixes(labels), strict=True):
        logits = tree.queries(features) @ table.weight.T + table.bias
        level_losses.append(F.cross_entropy(logits, prefixes))
    expected = level_losses[-1] + objective.ROUTING_WEIGHT * sum(level_losses[:-1])
    loss = head(features, labels).loss
    assert_close((loss, gradients(head, loss)), (expected, gradients(head, expected)), atol=1e-4, rtol=1e-4)


def test_sets_get_the_loss_of_a_beam_that_holds_every_label(monkeypatch):
    monkeypatch.setattr(objective, "TRAINING_BEAM", 1000)
    head = Head(16, NUM_LABELS, radices=[8, 8, 47], **MULTI_LABEL)
    features = torch.randn(3, 16)
    head.place_labels(*blobs(NUM_LABELS))
    sets = [[0, 7, 3000], [], [1, 2]]
    expected = head(features, sets).axis_losses
    monkeypatch.setattr(weights, "trains_densely", lambda *_: True)
    assert_close(head(features, sets).axis_losses, expected, atol=1e-3, rtol=1e-3)


def loss_and_saved_shapes(head, features, labels):
    """Return the loss, and the shapes of the tensors that autograd saved for its gradient."""
    shapes = []

    def record(tensor):
        shapes.append(tensor.shape)
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor):
        return head(features, labels).loss, shapes


def test_a_large_batch_keeps_no_scores_for_its_gradient(dense, monkeypatch):
    head = random_head(NUM_LABELS)
    features = torch.randn(40, 16)
    labels = torch.randint(NUM_LABELS, (40,))
    results = []
    for chunk_scores, keeps in ((losses.CPU_CHUNK_SCORES, True), (1, False)):
        monkeypatch.setattr(losses, "CPU_CHUNK_SCORES", chunk_scores)
        loss, shapes = loss_and_saved_shapes(head, features, labels)
        assert any(NUM_LABELS in shape for shape in shapes) == keeps
        results.append((loss, gradients(head, loss)))
    assert_close(*results)


def test_the_routing_learns_with_the_rows(dense):
    head = random_head(NUM_LABELS)
    features, labels = (part[:64] for part in blobs(NUM_LABELS))
    with torch.no_grad():
        head.tree.routing[0].weight.zero_()
    optimizer = RowAdamW(head, lr=0.02)
    for _ in range(30):
        head(features, labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    assert (head.tree.beam_topk(features, 1, 2).labels[:, 0] == labels).float().mean() > 0.9


class Launches(TorchDispatchMode):
    """Counts the operations that would each launch a kernel on a GPU."""

    count = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if not operation.is_view:
            self.count += 1
        return operation(*args, **kwargs or {})


def test_it_launches_far_fewer_operations_than_a_sampled_softmax_does(monkeypatch):
    placed = random_head(NUM_LABELS)
    counts = []
    for limit in (weights.DENSE_WEIGHTS, 0):
        monkeypatch.setattr(weights, "DENSE_WEIGHTS", limit)
        head = copy.deepcopy(placed).to("meta")
        features = torch.empty(4, 16, device="meta")
        with Launches() as launches:
            head(features, features.new_empty(4, dtype=torch.long)).loss.backward()
        counts.append(launches.count)
    assert counts[0] < 0.7 * counts[1]
