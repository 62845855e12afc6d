"""The search for many labels against exact scoring."""

import copy

import pytest
import torch
from torch.testing import assert_close

from hf_mixradix import MixedRadixClassificationHead as Head
from hf_mixradix.heads.state import IndexState
from hf_mixradix.heads.tree import policy
from tests.helpers import clustered

COUNT = 20_003
HIDDEN = 72
K = 100


@pytest.fixture(autouse=True)
def small_heads_use_it(monkeypatch):
    monkeypatch.setattr(policy, "CASCADE_MIN_WEIGHTS", 0)
    monkeypatch.setattr(policy, "CASCADE_MIN_WIDTH", 0)


@pytest.fixture(scope="module")
def placed():
    torch.manual_seed(0)
    head = Head(HIDDEN, COUNT)
    centres = clustered(COUNT, HIDDEN)
    head.place_labels(centres, torch.arange(COUNT))
    head.tree.rows.weight.data += 0.3 * torch.randn(HIDDEN)
    head.tree.rows.bias.data += 0.3 * torch.randn(COUNT)
    features = torch.cat([centres[:50] + 0.5 * torch.randn(50, HIDDEN), torch.randn(20, HIDDEN)])
    return head, features


def assert_finds_the_best(head, features, k=K, allowed=None, **options):
    assert head.tree.method(k) is policy.Method.CASCADE
    exact = head.log_probs(features, allowed)
    best = exact.topk(k).values
    found = head.topk(features, k, **options)
    true_log_probs = exact.gather(1, found.labels)
    assert (true_log_probs >= best[:, -1:] - 1e-4).float().mean() > 0.99
    assert torch.equal(found.log_probs.isinf(), best.isinf())
    assert (found.labels.sort().values.diff() > 0).all()
    assert (found.log_probs[:, 0].exp() - best[:, 0].exp()).abs().mean() < 0.005
    # Only the normaliser is an estimate.
    assert_close(found.log_probs - found.log_probs[:, :1], true_log_probs - true_log_probs[:, :1], atol=1e-3, rtol=0)
    return found


def test_it_finds_the_best_labels_in_any_batch(placed):
    head, features = placed
    assert_finds_the_best(head, features, 40)
    found = assert_finds_the_best(head, features)
    assert_close(tuple(head.topk(features[33], K)), tuple(part[33] for part in found), atol=0, rtol=0)


@pytest.mark.parametrize("share", [0.002, 0.05, 0.7])
def test_masks_and_excluded_labels(placed, share):
    head, features = placed
    exclude = head.topk(features, K, exact=True).labels[:, ::3]
    kept = torch.ones(len(features), COUNT, dtype=torch.bool).scatter(1, exclude, False)
    assert_finds_the_best(head, features, allowed=kept, exclude=exclude)
    one_region = head.digits(torch.arange(COUNT))[:, -1].argsort().argsort() < share * COUNT
    for mask in (torch.rand(len(features), COUNT) < share, one_region):
        assert_finds_the_best(head, features, allowed=mask & kept, mask=mask, exclude=exclude)
        result = head.tree._index(policy.Method.CASCADE, features).search(
            features, K, False, mask.view(-1, COUNT), 0.0, True, exclude
        )
        assert (result.unmasked_normalisers - head.tree.best(features, 1, exact=True).normalisers).abs().mean() < 0.02


def test_a_placement_that_says_nothing_costs_no_accuracy(placed):
    head, features = copy.deepcopy(placed)
    head.tree.rows.weight.data = head.tree.rows.weight.data[torch.randperm(COUNT)]
    head.tree.rows.weight.data[::500] *= 2
    assert_finds_the_best(head, features)


def test_removed_labels_and_int8_rows(placed):
    head, features = copy.deepcopy(placed)
    head.tree.set_live(torch.arange(COUNT) % 3 > 0)
    assert (assert_finds_the_best(head, features).labels % 3 > 0).all()
    head.quantize()
    assert_finds_the_best(head, features)


def test_an_edit_that_torch_does_not_count_is_noticed(placed):
    head, features = copy.deepcopy(placed)
    rows = head.tree.rows.weight.detach().numpy()
    best = int(head.topk(features[0], K).labels[0])
    rows[[best, COUNT - 1]] = rows[[COUNT - 1, best]]
    assert head.topk(features[0], K).labels[0] == COUNT - 1


def test_ties_and_what_is_not_finite():
    head = Head(16, COUNT)
    head.tree.rows.weight.data[:] = 0.1
    head.tree.state.declare(IndexState.FRESH, is_trained=True)
    features = torch.randn(3, 16)
    features[1, 3] = torch.nan
    found = head.topk(features, K)
    assert_close(found.log_probs, head.topk(features, K, exact=True).log_probs, equal_nan=True, atol=0.01, rtol=0)
    assert all(len(set(labels)) == K for labels in found.labels.tolist())
    head.tree.rows.weight.data[7] = torch.nan
    assert head.topk(features, K).log_probs.isnan().all()
