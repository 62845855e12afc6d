import numpy as np
import pytest
import torch
from torch.testing import assert_close

import hf_mixradix as mr
from hf_mixradix.fitting.thresholds import lowest_threshold
from tests import helpers

Model = mr.MixedRadixForSequenceClassification


def noisy_rows(count, seed, labels=20, noise=1.2):
    features, ids = helpers.blobs(labels, 32, count // labels, noise, seed)
    return [{"features": row, "labels": label} for row, label in zip(features, ids.tolist(), strict=True)]


def placed(labels=20, sharpness=3.0, **options):
    model = helpers.tiny_model(label_names=[f"c{index}" for index in range(labels)], **options).eval()
    model.place_labels(noisy_rows(max(400, 2 * labels), 0, labels), progress=False)
    with torch.no_grad():
        model.head.tree.rows.weight.mul_(sharpness)
    return model


def stacked(rows):
    return {"features": torch.stack([row["features"] for row in rows])}, torch.tensor([row["labels"] for row in rows])


@pytest.fixture(scope="module")
def calibrated():
    model = placed()
    model.calibrate(noisy_rows(2000, 1, noise=1.8), batch_size=512)
    return model


@pytest.mark.parametrize(("rows", "precision"), [(100, 0.7), (1000, 0.9)])
@pytest.mark.parametrize("slope", [0.0, 0.6])
def test_a_promise_fails_no_more_often_than_its_confidence_allows(rows, precision, slope):
    """A score s is right with a chance that makes the true precision above a threshold known."""
    generator, broken, made = torch.Generator().manual_seed(0), 0, 0
    best = precision - 0.001 if not slope else 1.0
    for _ in range(150):
        scores, draws = torch.rand(2, rows, generator=generator)
        wrong = scores.masked_fill(draws < best - slope * (1 - scores), -1)
        if (threshold := lowest_threshold(scores, wrong, precision, 0.8)) is not None:
            made, broken = made + 1, broken + (best - slope * (1 - threshold) / 2 < precision)
    assert broken <= 0.2 * 150
    assert made > 140 if slope else made == broken


def test_a_threshold_is_clear_of_the_score_that_set_it():
    scores = torch.full((100,), 0.8000001, dtype=torch.float64)
    assert 0.799 < lowest_threshold(scores, -torch.ones(100), 0.9, 0.95) < 0.8 - 1e-5


@pytest.mark.parametrize(("labels", "sharpness", "noise"), [(20, 3.0, 1.8), (20, 0.1, 1.8), (6000, 3.0, 0.9)])
def test_scores_become_probabilities_and_keep_their_order(labels, sharpness, noise):
    model, (batch, right) = placed(labels, sharpness), stacked(noisy_rows(6000, 2, labels, noise))
    before = model(**batch, top_k=1)
    model.calibrate(noisy_rows(6000, 1, labels, noise), batch_size=1024)
    after = model(**batch, top_k=1)
    accuracy = (after.top_labels[:, 0] == right).float().mean()
    assert abs(before.top_log_probs.exp().mean() - accuracy) > 0.1
    assert abs(after.top_log_probs.exp().mean() - accuracy) < 0.025
    assert (after.top_labels == before.top_labels).float().mean() > 0.995


def test_decisions_have_the_precision_and_are_saved(calibrated, tmp_path):
    batch, right = stacked(noisy_rows(4000, 3, noise=1.8))
    found = calibrated.decide(batch, precision=0.9)
    outcomes = [name == f"c{label}" for name, label in zip(found, right.tolist(), strict=True) if name]
    assert np.mean(outcomes) >= 0.9
    assert len(outcomes) / 4000 == pytest.approx(calibrated.calibration.level(0.9).coverage, abs=0.04)
    calibrated.save_pretrained(tmp_path)
    assert Model.from_pretrained(tmp_path).decide(batch, precision=0.9) == found
    assert Model.from_pretrained(tmp_path, dtype=torch.bfloat16).calibration == calibrated.calibration


def test_rows_that_no_label_fits_raise_the_threshold():
    rows = noisy_rows(1000, 1, noise=1.8)
    others = [{"features": row["features"]} for row in rows[:100]]
    plain, wary = (placed().calibrate(rows, others=given, batch_size=512).level(0.8) for given in (None, others))
    assert wary.coverage < plain.coverage - 0.05


def test_what_cannot_be_promised_is_refused_with_what_can(calibrated):
    with pytest.raises(ValueError, match="at least 4,380 held-out rows.*most that it can promise is 0.9"):
        calibrated.decide({}, precision=0.999)
    with pytest.raises(ValueError, match="precision is 95"):
        calibrated.decide({}, precision=95)
    with pytest.raises(ValueError, match="was not calibrated"):
        placed().decide({})
    with pytest.raises(ValueError, match="labels each position"):
        helpers.tiny_model(num_labels=3, pooling="none").calibrate([])


@pytest.mark.parametrize("change", ["backbone", "bias", "quantize", "add"])
def test_thresholds_do_not_outlive_a_change(change, tmp_path):
    model = placed()
    model.calibrate(noisy_rows(200, 1))
    with torch.no_grad():
        if change == "backbone":
            model.backbone.encoder.layer[0].output.dense.weight.add_(1e-4)
        elif change == "bias":
            model.head.tree.rows.bias[7] += 1
        elif change == "quantize":
            model.head.quantize()
        else:
            model.add_labels(["new"], [{"features": torch.ones(32), "labels": "new"}])
    with pytest.raises(ValueError, match="has changed since it was calibrated"):
        model.decide({})
    model.save_pretrained(tmp_path)
    assert Model.from_pretrained(tmp_path).calibration is None


def test_a_multi_label_decision_holds_only_right_labels():
    def rows(seed):
        pairs = zip(noisy_rows(2000, seed), noisy_rows(2000, seed + 9)[::-1], strict=True)
        return [{"features": a["features"] + b["features"], "labels": [a["labels"], b["labels"]]} for a, b in pairs]

    model = helpers.tiny_model(num_labels=20, problem_type="multi_label_classification").eval()
    model.place_labels(rows(0), progress=False, batch_size=512)
    assert model.calibrate(rows(1), batch_size=512).error < 0.05
    batch, right = stacked(rows(2))
    found = zip(model.decide(batch, 0.9), right.tolist(), strict=True)
    outcomes = [(len(names), set(names) <= {f"LABEL_{i}" for i in ids}) for names, ids in found if names]
    assert np.mean(outcomes, 0)[0] > 1
    assert np.mean(outcomes, 0)[1] >= 0.9


@pytest.mark.parametrize("kind", ["tree", "chained"])
def test_the_trainer_calibrates_on_its_evaluation_rows(kind, tmp_path):
    models = [helpers.tiny_model(num_labels=9, kind=kind) for _ in range(2)]
    for model, wanted in zip(models, (True, False), strict=True):
        helpers.trainer(model, tmp_path, helpers.rows(9, 40), helpers.rows(9, 30, 1), calibrate=wanted).train()
    assert models[0].calibration.rows == 30
    assert models[1].calibration is None
    assert_close(*(model.eval()(**helpers.batch(), top_k=3).top_labels for model in models))


@pytest.mark.parametrize(("copies", "new", "calibrated_on"), [(40, 0, None), (40, 30, 30), (2, 30, 32)])
def test_the_trainer_does_not_calibrate_on_copies_of_training_examples(copies, new, calibrated_on, tmp_path, caplog):
    rows = [{"input_ids": [2, 5 + n % 10, 5 + n // 10, 3], "labels": n % 10} for n in range(90)]
    padded = [row | {"input_ids": [*row["input_ids"], 0], "attention_mask": [1, 1, 1, 1, 0]} for row in rows]
    model = helpers.tiny_model(num_labels=10)
    helpers.trainer(model, tmp_path, rows[:60], padded[60 - copies : 60 + new], max_steps=1).train()
    assert (model.calibration and model.calibration.rows) == calibrated_on
    assert ("more than chance explains" in caplog.text) == (copies == 40)


def test_the_trainer_counts_a_repeated_evaluation_example_once(tmp_path):
    model = helpers.tiny_model(num_labels=9)
    held_out = [{"input_ids": [2, 5 + label, 3], "labels": label} for label in range(9)]
    helpers.trainer(model, tmp_path, helpers.rows(9, 40), held_out * 10, max_steps=1).train()
    assert model.calibration.independence == 0.1


@pytest.mark.parametrize("labels", [20, 6000])
def test_every_way_of_scoring_has_the_same_ood_weights(labels, tmp_path):
    model = placed(labels)
    model.remove_labels(["c3"])
    model.calibrate([row for row in noisy_rows(max(400, labels), 1, labels) if row["labels"] != 3], batch_size=1024)
    model.save_pretrained(tmp_path)
    head, features = Model.from_pretrained(tmp_path).head, torch.randn(6, 32) * torch.arange(6)[:, None]
    log_probs, mask = model.head.log_probs(features), torch.rand(6, labels) < 0.6
    assert_close(log_probs.logsumexp(1), torch.zeros(6), atol=1e-4, rtol=0)
    assert log_probs[0].max().exp() < 0.06  # No features fit no label.
    assert (log_probs[:, 3] < -1e29).all()
    expected = log_probs.topk(3).values
    assert_close(head.topk(features, 3, exact=True).log_probs, expected, atol=1e-4, rtol=1e-4)
    assert_close(head.topk(features, 3).log_probs, expected, atol=0.1, rtol=0)
    assert_close(
        mr.export_program(head, {"features": features}, 3).module()(features=features)[0],
        expected,
        atol=1e-4,
        rtol=1e-4,
    )
    among = log_probs.masked_fill(~mask, -torch.inf).log_softmax(1).topk(3).values
    assert_close(head.topk(features, 3, exact=True, mask=mask).log_probs, among, atol=1e-4, rtol=1e-4)


def test_a_promise_also_holds_among_repeated_inputs_that_have_several_answers():
    rows, (first, second) = noisy_rows(600, 1), noisy_rows(20, 2, noise=0)[:2]
    between = [{"features": (first["features"] + second["features"]) / 2, "labels": n % 2} for n in range(400)]
    thresholds = []
    for repeats in (None, between):
        (model := placed(sharpness=0.3)).calibrate(rows, repeats=repeats, batch_size=512)
        thresholds.append(model.calibration.level(0.9).threshold)
    assert thresholds[1] > thresholds[0]
