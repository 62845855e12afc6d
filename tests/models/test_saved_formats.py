"""Models saved in each format version must keep opening, with the predictions that they gave then."""

import json
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import hf_mixradix as mr
from hf_mixradix.models.config import FORMAT_VERSION
from tests.helpers import batch, tiny_model

SAVED = Path(__file__).parent / "saved"
FOLDERS = sorted(path.parent for path in SAVED.glob("format-*/*/expected.json"))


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
    ids, load = torch.tensor(expected["input_ids"]), mr.MixedRadixForSequenceClassification.from_pretrained
    load(folder).save_pretrained(tmp_path)
    for model in (load(folder), load(tmp_path)):
        top = model(input_ids=ids, top_k=3).top_labels
        assert [[model.config.id2label[label] for label in row] for row in top.tolist()] == expected["labels"]
        scores = model(input_ids=ids).logits.gather(1, top)
        assert_close(scores, torch.tensor(expected["log_probs"]), atol=1e-3, rtol=1e-3)
        assert model.head.index_state == expected.get("index_state", model.head.index_state)
        assert model.config.format_version == FORMAT_VERSION
