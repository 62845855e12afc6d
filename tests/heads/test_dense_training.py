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
from hf_mixradix.heads.tree import objective, weights
from tests.helpers import blobs, gradients, random_head

COUNT = 3001
MULTI = {"problem_type": "multi_label_classification"}


@pytest.fixture
def dense(monkeypatch):
    monkeypatch.setattr(weights, "trains_densely", lambda *_: True)


def test_only_a_gpu_with_few_enough_weights_scores_every_label():
    cases = [(100_000, "meta"), (100_000, "cpu"), (1_000_000, "meta")]
    found = [weights.trains_densely(plan_head(768, count, HeadOptions()), torch.device(name)) for count, name in cases]
    assert found == [True, False, False]


@pytest.mark.parametrize("radices", [None, [8, 7, 60]])
def test_the_loss_is_a_softmax_over_each_whole_level(radices, dense):
    head, features, labels = random_head(COUNT, radices=radices), torch.randn(5, 16), torch.randint(COUNT, (5,))
    tree = head.tree
    levels = zip(tree.tables, tree.layout.prefixes(labels), strict=True)
    *routing, last = (F.cross_entropy(tree.queries(features) @ t.weight.T + t.bias, own) for t, own in levels)
    loss, expected = head(features, labels).loss, last + objective.ROUTING_WEIGHT * sum(routing)
    assert_close((loss, gradients(head, loss)), (expected, gradients(head, expected)), atol=1e-4, rtol=1e-4)


def test_sets_get_the_loss_of_a_beam_that_holds_every_label(monkeypatch):
    monkeypatch.setattr(objective, "TRAINING_BEAM", 1000)
    head, features = Head(16, COUNT, radices=[8, 8, 47], **MULTI), torch.randn(3, 16)
    head.place_labels(*blobs(COUNT))
    sets = [[0, 7, 3000], [], [1, 2]]
    expected = head(features, sets).axis_losses
    monkeypatch.setattr(weights, "trains_densely", lambda *_: True)
    assert_close(head(features, sets).axis_losses, expected, atol=1e-3, rtol=1e-3)


def test_a_large_batch_keeps_no_scores_for_its_gradient(dense, monkeypatch):
    head, features, labels, results = random_head(COUNT), torch.randn(40, 16), torch.randint(COUNT, (40,)), []
    for block, keeps in ((weights.BLOCK, True), (1, False)):
        monkeypatch.setattr(weights, "BLOCK", block)
        kept = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x, kept=kept: kept.append(x.shape) or x, lambda x: x):
            loss = head(features, labels).loss
        assert any(COUNT in shape for shape in kept) == keeps
        results.append((loss, gradients(head, loss)))
    assert_close(*results)


def test_the_routing_learns_with_the_rows(dense):
    head, (features, labels) = random_head(COUNT), (part[:64] for part in blobs(COUNT))
    with torch.no_grad():
        head.tree.routing[0].weight.zero_()
    optimizer = RowAdamW(head, lr=0.02)
    for _ in range(30):
        head(features, labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    assert (head.tree.beam_topk(features, 1, 2).labels[:, 0] == labels).float().mean() > 0.9


class Launches(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.count += not operation.is_view
        return operation(*args, **kwargs or {})


def test_it_launches_far_fewer_operations_than_choosing_does(monkeypatch):
    placed, counts = random_head(COUNT), []
    for limit in (weights.DENSE_WEIGHTS, 0):
        monkeypatch.setattr(weights, "DENSE_WEIGHTS", limit)
        head, features = copy.deepcopy(placed).to("meta"), torch.empty(4, 16, device="meta")
        with Launches() as launches:
            head(features, features.new_empty(4, dtype=torch.long)).loss.backward()
        counts.append(launches.count)
    assert counts[0] < 0.7 * counts[1]
