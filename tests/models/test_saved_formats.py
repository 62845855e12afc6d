"""Models saved in each format version must keep opening, with the predictions that they gave then."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import hf_mixradix as mr
from hf_mixradix.models.config import FORMAT_VERSION
from tests.helpers import batch, tiny_model

SAVED = Path(__file__).parent / "saved"
FOLDERS = sorted(path.parent for path in SAVED.glob("format-*/*/expected.json"))
load = mr.MixedRadixForSequenceClassification.from_pretrained


@pytest.mark.parametrize("kind", ["tree", "chained"])
def test_a_model_whose_integers_were_averaged_is_saved_whole_or_not_at_all(kind, tmp_path):
    model = tiny_model(num_labels=60, kind=kind).eval()
    expected = model(**batch(), top_k=2).top_labels
    for tensor in model.head.state_dict().values():
        if not tensor.is_floating_point():
            tensor.copy_(0.999 * tensor)
    if kind == "chained":
        with pytest.raises(ValueError, match="placement table of this head is damaged"):
            model.save_pretrained(tmp_path)
    else:
        model.save_pretrained(tmp_path)
        assert torch.equal(type(model).from_pretrained(tmp_path)(**batch(), top_k=2).top_labels, expected)


def test_every_format_has_a_saved_model():
    assert {folder.parent.name for folder in FOLDERS} == {f"format-{n}" for n in range(1, FORMAT_VERSION + 1)}


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: f"{folder.parent.name}/{folder.name}")
def test_a_saved_model_predicts_what_it_did_also_when_saved_again(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(folder.parent)  # An adapter names its base model by a relative path.
    expected = json.loads((folder / "expected.json").read_text())
    ids = torch.tensor(expected["input_ids"])
    load(folder).save_pretrained(tmp_path)
    for model in (load(folder), load(tmp_path)):
        top = model(input_ids=ids, top_k=3).top_labels
        assert [[model.config.id2label[label] for label in row] for row in top.tolist()] == expected["labels"]
        scores = model(input_ids=ids).logits.gather(1, top)
        assert_close(scores, torch.tensor(expected["log_probs"]), atol=1e-3, rtol=1e-3)
        assert model.head.index_state == expected.get("index_state", model.head.index_state)
        assert model.head.beam_width == expected.get("beam_width", model.head.beam_width)
        assert model.config.format_version == FORMAT_VERSION
        assert not model.config.to_dict().keys() & {"calibration", "doubt", "unseen_shares"}
        if "decisions" in expected:
            assert model.decide({"input_ids": ids}, expected["precision"]) == expected["decisions"]
            assert model.calibration.level(expected["precision"]).threshold == expected["threshold"]


def test_format_2_keeps_its_blend_and_not_a_calibration_of_other_weights(tmp_path):
    folder = shutil.copytree(SAVED / "format-2/calibrated", tmp_path / "model")
    assert list(load(folder).fitted.blend.boost) == json.loads((folder / "config.json").read_text())["unseen_shares"]
    weights = load_file(folder / "model.safetensors")
    weights["classifier.scorer.rows.bias"][0] += 1
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    assert load(folder).calibration is None


@pytest.mark.parametrize("way", ["state dict", "PeftModel", "load_adapter"])
def test_an_old_status_is_read_by_every_loader(way, monkeypatch):
    monkeypatch.chdir(SAVED / "format-2")
    if way == "state dict":
        model = load("backbone", num_labels=2100)
        model.load_state_dict(load_file("settled/model.safetensors"))
        assert model.head.fitted.search == load("settled").head.fitted.search is not None
    elif way == "PeftModel":
        model = PeftModel.from_pretrained(load("backbone", num_labels=3), "adapter")
    else:
        model = load("backbone", num_labels=3)
        model.load_adapter("adapter")
    assert model.head.index_state == ("fresh" if way == "state dict" else "stale")
    assert model.head.is_trained == (way != "state dict")
