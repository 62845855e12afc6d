"""What must not depend on how a head searches: decisions, masked scores, and a multi-label head's scores."""

import time
from dataclasses import replace

import numba.core.event
import pytest
import torch
from torch.testing import assert_close

import hf_mixradix as mr
from hf_mixradix.fitting.decisions import Decider
from hf_mixradix.heads.fitted import OodWeights, SearchSettings
from hf_mixradix.heads.promises import Calibration, PrecisionLevel
from hf_mixradix.heads.settle import record_search
from tests import helpers

COUNT = 6000
THRESHOLD = 0.3


def with_threshold(count, **options):
    """Return a model with the earliest stop and a threshold, and inputs that are near a label or near none."""
    names = [f"c{label}" for label in range(count)]
    model = helpers.tiny_model(label_names=names, **options).eval()
    centres = helpers.clustered(count, 32)
    model.head.place_labels(centres, torch.arange(count))
    level = PrecisionLevel(0.9, THRESHOLD, 0.5, 0.9)
    calibration = Calibration(rows=1000, confidence=0.95, error=0.0, top_k=5, levels=[level], extra_rows=[])
    ood = None if model.head.plan.multi_label else OodWeights(-3.0, 0.4, 0.1, torch.tensor(count).log().item())
    search = SearchSettings(8, early_stop=7)
    model.record_fitted(replace(model.fitted, calibration=calibration, search=search, ood=ood))
    return model, torch.cat([centres[:200] + 0.7 * torch.randn(200, 32), torch.randn(200, 32)])


@pytest.fixture(scope="module")
def single():
    return with_threshold(COUNT)


def exact_decisions(head, features, allowed=None):
    probabilities = head.log_probs(features).exp()
    scores, labels = (probabilities if allowed is None else probabilities * allowed).max(1)
    return [f"c{label}" if score >= THRESHOLD else None for score, label in zip(scores, labels.tolist(), strict=True)]


@pytest.mark.parametrize("beam_width", [None, 1])
@pytest.mark.parametrize("share", [None, 0.5, 0.01])
def test_decisions_are_those_of_exact_unmasked_scores_and_come_first(single, monkeypatch, beam_width, share):
    model, features = single
    monkeypatch.setattr(model.head.scorer, "chosen_beam", beam_width)
    mask = None if share is None else torch.rand(len(features), COUNT) < share
    expected = exact_decisions(model.head, features, mask)
    assert any(expected) or share == 0.01
    assert model.decide({"features": features}, 0.9, mask=mask) == expected
    top, decisions = Decider(model, 0.9).with_topk(features, 2, mask)
    assert decisions == expected
    assert all(
        decision in (None, f"c{first}") for decision, (first, _) in zip(decisions, top.labels.tolist(), strict=True)
    )


def test_a_narrow_beam_does_not_change_a_chains_decisions():
    model = helpers.tiny_model(label_names=[f"c{label}" for label in range(2000)], kind="chained", beam_width=1).eval()
    with torch.no_grad():
        for parameter in model.head.parameters():
            parameter.normal_(0, 0.6)
    level = PrecisionLevel(0.9, THRESHOLD, 0.5, 0.9)
    calibration = Calibration(rows=1000, confidence=0.95, error=0.0, top_k=1, levels=[level], extra_rows=[])
    model.record_fitted(replace(model.fitted, calibration=calibration))
    features = torch.randn(400, 32)
    assert model.decide({"features": features}, 0.9) == exact_decisions(model.head, features)


def test_deciding_leaves_the_mode_alone(single):
    model = single[0].train()
    modes = []
    hook = model.backbone.register_forward_hook(lambda view, *_: modes.append((view.training, model.backbone.training)))
    model.decide(helpers.batch(), 0.9)
    hook.remove()
    model.eval()
    assert modes == [(False, True)]


@pytest.mark.parametrize("count", [300, COUNT])
@pytest.mark.parametrize("share", [0.01, 0.1, 0.9])
def test_one_masked_pass_gives_the_calibrated_scores(single, count, share):
    model, features = single if count == COUNT else with_threshold(count)
    mask = torch.rand(len(features), count) < share
    mask[:, :5] = True
    exact = model.head.topk(features, 5, exact=True, mask=mask)
    assert_close(exact.log_probs, model.head.log_probs(features, mask).topk(5).values, atol=1e-4, rtol=1e-4)
    scanned = model.head.topk(features, 5, full_scan=True, mask=mask)
    assert_close(scanned.log_probs, exact.log_probs, atol=0.05, rtol=0)
    searched = model.head.topk(features, 5, mask=mask)
    assert (searched.labels[:, 0] == exact.labels[:, 0]).float().mean() > 0.98


def test_a_vague_input_is_searched_without_the_early_stop():
    model, features = with_threshold(COUNT)
    head = model.head
    early = head.topk(features, 5)
    record_search(head.scorer, SearchSettings(8))
    careful = head.topk(features, 5)
    is_vague = careful.log_probs[:, 0] - careful.log_probs[:, 4] < 1.5
    assert is_vague.sum() > 20
    assert (early.labels == careful.labels)[is_vague].float().mean() > 0.98
    assert not torch.equal(early.log_probs, careful.log_probs)


def test_a_multi_label_head_settles_on_an_early_stop_that_keeps_its_scores():
    model, features = with_threshold(COUNT, problem_type="multi_label_classification")
    head = model.head
    head.settle_beam(features.repeat(2, 1))
    assert head.fitted.search.early_stop > 0
    assert_close(head.topk(features, 5).log_probs, head.topk(features, 5, exact=True).log_probs, atol=0.02, rtol=0)


def test_a_multi_label_score_is_the_same_for_every_k():
    model, features = with_threshold(COUNT, problem_type="multi_label_classification")
    head = model.head
    exact = head.log_probs(features)
    for mask in (None, torch.arange(COUNT) % 3 > 0):
        usual = head.topk(features, 5, mask=mask)
        assert_close(usual.log_probs, exact.gather(1, usual.labels), atol=0.02, rtol=0)
        for k in (1, 6, 20, 100):
            found = head.topk(features, k, mask=mask)
            same = (found.labels[:, :5] == usual.labels[:, :k]).nonzero(as_tuple=True)
            assert len(same[0]) > 0.99 * len(features) * min(k, 5)
            assert_close(found.log_probs[same], usual.log_probs[same], atol=1e-5, rtol=0)


def test_the_places_that_a_mask_leaves_empty_are_filled_in_linear_time():
    head = mr.MixedRadixClassificationHead(16, 40_000).eval()
    features = torch.randn(1, 16)
    mask = torch.arange(40_000) % 800 == 3
    head.topk(features, 40_000)
    start = time.process_time()
    found = head.topk(features, 40_000, mask=mask)
    assert time.process_time() - start < 0.5
    assert torch.equal(found.labels[0].sort().values, torch.arange(40_000))
    assert torch.equal(found.log_probs[0].isfinite(), mask[found.labels[0]])


def test_nothing_is_compiled_after_a_warm_up():
    predictor = mr.Predictor(with_threshold(COUNT)[0], helpers.tokenizer())
    mr.warm_up(predictor)
    with numba.core.event.install_recorder("numba:compiler_lock") as recorder:
        for top_k, precision, mask in [(5, None, None), (100, 0.9, None), (3, 0.9, ["c1", "c2"])]:
            predictor.predict(["w1 w2", "w3"], top_k, precision, mask=mask)
    assert not recorder.buffer
