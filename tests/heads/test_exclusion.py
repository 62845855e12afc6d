from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from hf_mixradix import MixedRadixClassificationHead as Head
from hf_mixradix.heads.fitted import OodWeights
from hf_mixradix.heads.tree import tree as tree_module
from tests.helpers import KINDS, clustered, random_head


def forbidding(exclude, count):
    return ~(exclude.unsqueeze(-1) == torch.arange(count)).any(-2)


@pytest.mark.parametrize(
    "options", [{"kind": kind} for kind in KINDS] + [{"problem_type": "multi_label_classification"}], ids=str
)
@pytest.mark.parametrize("batch_shape", [(), (6,), (2, 3)])
def test_excluding_labels_equals_a_mask_that_forbids_them(options, batch_shape):
    head = random_head(50, place=False, **options)
    features = torch.randn(*batch_shape, 16)
    ranked = head.topk(features, 50).labels
    padding = torch.full((*batch_shape, 1), -100)
    exclude = torch.cat([ranked[..., [2, 0]], padding, ranked[..., [30, 2]]], -1)
    for ids in (exclude, torch.tensor([3, 4]), padding, exclude[..., :0]):
        for mask in (None, torch.arange(50) % 3 > 0):
            allowed = forbidding(ids, 50) if mask is None else forbidding(ids, 50) & mask
            expected = head.log_probs(features, allowed).topk(4)
            for exact in (False, True):
                best = head.topk(features, 4, exact=exact, mask=mask, exclude=ids)
                assert_close(tuple(best), tuple(expected), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", KINDS)
def test_excluding_nearly_every_label_leaves_minus_infinity_and_wrong_ids_are_refused(kind):
    head = random_head(5, kind=kind)
    features = torch.randn(2, 16)
    log_probs, labels = head.topk(features, 3, exclude=torch.tensor([0, 1, 2, 4]))
    assert_close(log_probs.exp(), torch.tensor([[1.0, 0, 0]] * 2))
    assert labels[:, 0].tolist() == [3, 3]
    for wrong in ([1], torch.tensor([5]), torch.tensor([-1]), torch.ones(2, 1), torch.zeros(3, 1, dtype=torch.long)):
        with pytest.raises(ValueError, match="exclude"):
            head.topk(features, exclude=wrong)
    with pytest.raises(ValueError, match="no label"):
        head.topk(features, exclude=torch.arange(5))


@pytest.mark.parametrize("is_calibrated", [False, True])
def test_a_search_takes_ids_as_it_takes_their_mask_and_builds_none(is_calibrated, monkeypatch):
    count = 6000
    head = Head(32, count)
    features = clustered(count, 32)
    head.place_labels(features, torch.arange(count))
    head.tree.set_live(torch.arange(count) != 7)
    if is_calibrated:
        state = head.tree.state
        state.record_fitted(replace(state.fitted, ood=OodWeights(-6.0, 0.4, 0.1, 8.7)))
    features = features[100:170]
    ranked = head.topk(features, 60, exact=True).labels
    exclude = torch.cat([ranked[:, ::2], ranked[:, :2], torch.tensor([7, -100]).expand(70, 2)], 1)
    masks = [None, torch.rand(count) < 0.5, (torch.rand(70, count) < 0.01).scatter(1, ranked, True)]

    monkeypatch.setattr(tree_module, "MAX_MASK_BYTES", 16 * count)
    for options in ({"exact": True}, {}, {"full_scan": True}):
        for mask in masks:
            allowed = forbidding(exclude, count) if mask is None else forbidding(exclude, count) & mask
            expected = head.log_probs(features, allowed).topk(10)
            best = head.topk(features, 10, mask=mask, exclude=exclude, **options)
            assert allowed.gather(1, best.labels).all()
            assert (best.labels == expected.indices).float().mean() > 0.99
            assert (best.log_probs.exp() - expected.values.exp()).abs().mean() < 0.002
        monkeypatch.setattr(tree_module, "allowed_mask", None)
