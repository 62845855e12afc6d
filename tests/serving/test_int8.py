"""A backbone that is served in int8: close to the model's own, and with the same decisions."""

import copy
import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers as tf

from hf_mixradix import MixedRadixForSequenceClassification, Predictor, fit
from hf_mixradix.backbones import int8, int8_graph
from hf_mixradix.fitting import int8 as checking
from hf_mixradix.fitting.decisions import Decider
from tests.helpers import bert_config, noisy_rows, run_python, save_backbone

TEXTS, LABELS = noisy_rows(400, seed=2)


@pytest.fixture(scope="module", autouse=True)
def _tiny_backbones_count():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(int8, "MIN_HIDDEN_SIZE", 1)
        yield


@pytest.fixture(scope="module")
def trained(tmp_path_factory, _tiny_backbones_count):
    options = {"model": save_backbone(tmp_path_factory.mktemp("backbone")), "learning_rate": 1e-2, "batch_size": 64}
    parents = {f"job {label}": f"group {label // 4}" for label in range(12)}
    return fit(*noisy_rows(600, 0), validation=noisy_rows(500, 1), label_parents=parents, ngrams=False, **options)


@pytest.fixture
def model(trained):
    return copy.deepcopy(trained)


@pytest.mark.parametrize("signed", [True, False])
@pytest.mark.parametrize("family", [tf.BertModel, tf.RobertaModel, tf.XLMRobertaModel, tf.CamembertModel])
@torch.no_grad()
def test_the_layers_in_int8_are_close_to_the_stock_ones(family, signed, monkeypatch):
    if signed and not int8_graph._signed_products_are_exact():
        pytest.skip("this processor's signed products saturate")
    monkeypatch.setattr(int8_graph, "_signed_products_are_exact", lambda: signed)
    sizes = bert_config(num_hidden_layers=2, initializer_range=0.1).to_diff_dict()
    backbone = family(family.config_class(**{name: value for name, value in sizes.items() if name != "model_type"}))
    for name, parameter in backbone.named_parameters():
        if "bias" in name or "LayerNorm" in name:
            parameter += 0.3 * torch.randn_like(parameter)
    model = MixedRadixForSequenceClassification.from_backbone(backbone, num_labels=3).eval()
    mask = (torch.arange(9) < torch.tensor([9, 1, 4, 4, 7])[:, None]).long()
    inputs = {"input_ids": torch.randint(5, 90, (5, 9)), "attention_mask": mask}
    estimate = checking.pooled_in_int8(model, inputs, model.int8_layers.weights_hash())
    exact, _ = model.pooled(inputs)
    assert 0 < ((estimate - exact).norm(dim=1) / exact.norm(dim=1)).max() < 0.02


def test_fit_turns_it_on_and_it_survives_saving_and_pickling(model, tmp_path):
    estimates = Predictor(model).features(TEXTS)
    exact = Predictor(model, int8=False).features(TEXTS)
    assert 0 < (estimates - exact).norm() < 0.03 * exact.norm()
    model.save_pretrained(tmp_path)
    for predictor in (Predictor(tmp_path), pickle.loads(pickle.dumps(Predictor(model)))):
        assert torch.equal(predictor.features(TEXTS), estimates)


def test_a_text_gets_the_same_features_alone_and_in_any_number_of_threads(model, monkeypatch):
    predictor = Predictor(model)
    together = predictor.features(TEXTS)
    alone = torch.cat([predictor.features([text]) for text in TEXTS[:30]])
    torch.testing.assert_close(alone, together[:30], atol=1e-5, rtol=0)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    assert torch.equal(predictor.features(TEXTS), together)


@pytest.mark.parametrize("options", [{}, {"back_off": True}, {"mask": [f"job {label}" for label in range(7)]}])
def test_decisions_are_those_of_floating_point_even_at_the_threshold(model, options):
    """Each threshold is put between a text's two scores, where the rounding alone would change its decision."""
    rounded, exact = Predictor(model), Predictor(model, int8=False)
    scores = [[answer["predictions"][0]["score"] for answer in each.predict(TEXTS[:12])] for each in (rounded, exact)]
    calibration = model.calibration
    for threshold in np.mean(scores, 0):
        level = calibration.levels[0]._replace(threshold=threshold, parent_threshold=threshold)
        model.record_fitted(replace(model.fitted, calibration=replace(calibration, levels=[level])))
        found, expected = (each.predict(TEXTS, precision=0.5, **options) for each in (rounded, exact))
        assert [answer["decision"] for answer in found] == [answer["decision"] for answer in expected]
    unsure = Decider(model, 0.5).could_change(rounded.features(TEXTS), model.fitted.int8.error)
    assert 0 < len(unsure) < len(TEXTS) / 2


@pytest.mark.parametrize("change", ["edit", "cast", "hook"])
def test_a_backbone_that_has_changed_runs_as_it_is(model, change):
    predictor = Predictor(model)
    predictor.features(TEXTS)
    if change == "edit":
        model.backbone.encoder.layer[0].output.dense.weight.data.mul_(2)
    elif change == "cast":
        model.to(torch.bfloat16)
    else:
        model.backbone.register_forward_hook(lambda *_: None)
    assert torch.equal(predictor.features(TEXTS), Predictor(model, int8=False).features(TEXTS))


def test_calibrating_again_turns_it_off_if_it_loses(model, monkeypatch):
    tokenizer = model.processing_class
    held_out = [{**tokenizer(text), "label": label} for text, label in zip(TEXTS, LABELS, strict=True)]
    model.calibrate(held_out)
    assert model.fitted.int8 is not None
    monkeypatch.setattr(checking, "pooled_in_int8", lambda model, inputs, _: model.pooled(inputs)[0].roll(1, 0))
    model.calibrate(held_out)
    assert model.fitted.int8 is None


def test_compress_stores_the_layers_in_int8_and_they_load_and_serve(model, tmp_path):
    tokenizer = model.processing_class
    before = Predictor(model, int8=False).features(TEXTS)
    held_out = [{**tokenizer(text), "label": label} for text, label in zip(TEXTS, LABELS, strict=True)]
    report = model.compress(held_out, max_loss=0.02)
    assert report.token_bits is None
    model.save_pretrained(tmp_path)
    loaded = Predictor(tmp_path)
    matrices = [value for value in loaded.model.backbone.encoder.state_dict().values() if value.ndim == 2]
    assert [matrix.dtype for matrix in matrices] == 6 * [torch.int8]
    assert checking.int8_check(loaded.model) is not None
    assert torch.equal(loaded.features(TEXTS), Predictor(model).features(TEXTS))
    assert 0 < (Predictor(tmp_path, int8=False).features(TEXTS) - before).norm() < 0.02 * before.norm()


def test_onnx_runtime_is_imported_only_when_needed_and_with_its_telemetry_off():
    program = (
        "import os, sys; del os.environ['ORT_DISABLE_TELEMETRY']; from hf_mixradix import Predictor;"
        "assert 'onnxruntime' not in sys.modules; import hf_mixradix.backbones.int8_graph;"
        "assert os.environ['ORT_DISABLE_TELEMETRY'] == '1'"
    )
    assert run_python("-c", program).returncode == 0
