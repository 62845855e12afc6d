"""Soft labels in a head's loss, against `F.cross_entropy` and against the mean of the labels' own losses."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import hf_mixradix as mr
from tests.helpers import KINDS, blobs, gradients, random_head


def soft_labels(num_labels):
    """A teacher's distribution, a mixup, one label alone, and another teacher's."""
    labels = (2 * torch.randn(4, num_labels)).softmax(1)
    labels[1:3] = 0
    labels[1, [3, 17]] = torch.tensor([0.7, 0.3])
    labels[2, 5] = 1
    return labels


@pytest.fixture(scope="module")
def large_tree():
    torch.manual_seed(0)
    return random_head(2100, 8, radices=[8, 8, 33])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_the_loss_and_its_gradient_are_torchs(kind, weighted, reduction):
    weights = torch.arange(23.0) % 5 if weighted else None
    smoothing = 0.1 if kind == "tree" else 0.0  # The other kinds smooth each digit.
    head = random_head(23, kind=kind, radices=[3, 3, 3], class_weights=weights, label_smoothing=smoothing)
    features = torch.randn(4, 16, requires_grad=True)
    labels = soft_labels(23)
    found = head(features, labels, reduction=reduction).loss
    expected = F.cross_entropy(head.logits(features), labels, weights, reduction=reduction, label_smoothing=smoothing)
    assert_close(found, expected)
    assert_close(
        gradients(head, found.sum(), features), gradients(head, expected.sum(), features), atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize(
    "options",
    [
        *({"num_labels": 23, "kind": kind, "radices": [3, 3, 3]} for kind in KINDS),
        {"num_labels": 23, "kind": "chained", "label_order": "circular", "neighbour_smoothing": 0.3},
        {"num_labels": None, "kind": "chained", "label_shape": [5, 7]},
    ],
)
def test_each_axis_has_the_mean_of_the_labels_own_losses(options):
    head = random_head(**options, label_smoothing=0.1)
    count = head.num_labels
    head.class_weights = torch.arange(count) % 3 + 1
    features = torch.randn(4, 16)
    labels = soft_labels(count)
    every_label = head(features[:, None].expand(-1, count, -1), torch.arange(count).expand(4, -1), reduction="none")
    expected = (every_label.axis_losses * labels[..., None]).sum(1)
    assert_close(head(features, labels, reduction="none").axis_losses, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", KINDS)
def test_rows_of_minus_100_are_skipped(kind):
    head = random_head(23, kind=kind, class_weights=torch.arange(23) + 1)
    features = torch.randn(4, 16)
    labels = soft_labels(23)
    padded_features = torch.stack([features, torch.full_like(features, torch.nan)], dim=1)
    padded_labels = torch.stack([labels, torch.full_like(labels, -100)], dim=1)
    assert_close(head(padded_features, padded_labels).loss, head(features, labels).loss)
    assert head(features, torch.full_like(labels, -100)).loss == 0


def test_a_large_tree_scores_a_mixup_as_two_weighted_ids(large_tree):
    features = torch.randn(1, 8)
    found = large_tree(features, soft_labels(2100)[1:2]).loss
    weights = torch.tensor([0.7, 0.3])
    expected = large_tree(features.expand(2, -1), torch.tensor([3, 17]), sample_weights=weights, reduction="sum").loss
    assert_close(found, expected)
    assert_close(gradients(large_tree, found), gradients(large_tree, expected))


@pytest.mark.parametrize("sparse", [False, True])
def test_a_large_tree_gets_a_teachers_exact_gradient_in_the_form_that_ids_give(large_tree, sparse):
    features = torch.randn(4, 8, requires_grad=True)
    teacher = torch.randn(4, 2100).softmax(1)
    parameters = list(large_tree.parameters())
    mr.set_sparse_gradients(large_tree, sparse)
    output = large_tree(features, teacher)
    soft = torch.autograd.grad(output.loss, parameters, retain_graph=True)
    hard = torch.autograd.grad(large_tree(features, torch.arange(4)).loss, parameters)
    found = gradients(large_tree.tree.rows, output.axis_losses[0], features)
    mr.set_sparse_gradients(large_tree, False)
    assert [grad.is_sparse for grad in soft] == [grad.is_sparse for grad in hard]
    assert all(grad.to_dense().any() for grad in soft)
    expected = F.cross_entropy(large_tree.logits(features), teacher)
    assert_close(found, gradients(large_tree.tree.rows, expected, features))


def test_an_examples_loss_does_not_depend_on_the_others(large_tree):
    features = torch.randn(4, 8)
    labels = soft_labels(2100)
    alone = [large_tree(features[index, None], labels[index, None]).loss for index in range(4)]
    assert_close(large_tree(features, labels, reduction="none").loss, torch.stack(alone))


def test_placement_takes_the_likeliest_label():
    features, ids = blobs(12)
    heads = [mr.MixedRadixClassificationHead(16, 12) for _ in range(2)]
    heads[0].place_labels(features, ids)
    heads[1].place_labels(features, 0.6 * F.one_hot(ids) + 0.4 * F.one_hot(ids.roll(1)))
    assert_close(heads[0].logits(features), heads[1].logits(features))


def test_a_share_for_a_removed_label_is_refused():
    head = random_head(23)
    head.tree.set_live(torch.arange(23) != 17)
    labels = soft_labels(23)
    assert head(torch.randn(1, 16), labels[2:3]).loss.isfinite()
    with pytest.raises(ValueError, match="was removed"):
        head(torch.randn(1, 16), labels[1:2])
