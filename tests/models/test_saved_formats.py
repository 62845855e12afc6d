"""Models saved in each format version must keep opening, with the predictions that they gave then."""

import json
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForSequenceClassification

from hf_mixradix.models.config import FORMAT_VERSION
from tests.helpers import KINDS

SAVED = Path(__file__).parent / "saved"
NAMES = [*KINDS, "routed-tree"]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_saved_model_predicts_what_it_did(version, name):
    folder = SAVED / f"format-{version}" / name
    expected, model = (
        json.loads((folder / "expected.json").read_text()),
        AutoModelForSequenceClassification.from_pretrained(folder),
    )
    ids = torch.tensor(expected["input_ids"])
    top = model(ids, top_k=3).top_labels
    assert [[model.config.id2label[label] for label in row] for row in top.tolist()] == expected["labels"]
    assert_close(model(ids).logits.gather(1, top), torch.tensor(expected["log_probs"]), atol=1e-3, rtol=1e-3)
