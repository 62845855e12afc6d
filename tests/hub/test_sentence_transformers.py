"""Folders laid out as Sentence Transformers writes them, against its steps done one text at a time."""

import json

import pytest
import torch
import torch.nn.functional as F
import transformers as tf
from safetensors.torch import save_file
from torch.testing import assert_close

from hf_mixradix import MixedRadixForSequenceClassification as Model
from tests.helpers import save_backbone, tokenizer

TEXTS = ["w1 w2 w3 w9", "w4 w5", "w7 " * 70]
PROMPT = {"prompts": {"query": "w80 w81 "}, "default_prompt_name": "query"}


def write(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content))


def features(model, side="right"):
    return model.encode(tokenizer()(TEXTS, padding=True, truncation=True, padding_side=side, return_tensors="pt"))[0]


def states(model, prompt=""):
    for text in TEXTS:
        ids = tokenizer()(prompt + text, truncation=True, return_tensors="pt")["input_ids"]
        yield model.backbone(ids).last_hidden_state[0]


def weighted_mean(rows):
    weights = torch.arange(1.0, len(rows) + 1)
    return weights @ rows / weights.sum()


@pytest.mark.parametrize(
    ("options", "pool"),
    [
        ({"pooling_mode": "mean"}, lambda rows: rows.mean(0)),
        ({"pooling_mode": "weightedmean"}, weighted_mean),
        ({"pooling_mode_mean_sqrt_len_tokens": True}, lambda rows: rows.sum(0) / len(rows) ** 0.5),
        ({"pooling_mode_max_tokens": True, "pooling_mode_cls_token": True}, lambda r: torch.cat([r[0], r.amax(0)])),
    ],
)
def test_a_decoders_pooling_is_followed(tmp_path, options, pool):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    tf.LlamaModel(tf.LlamaConfig(vocab_size=100, **sizes)).save_pretrained(tmp_path)
    write(tmp_path / "1_Pooling/config.json", options)
    model = Model.from_pretrained(tmp_path, num_labels=5)
    assert_close(features(model, "left"), torch.stack([pool(rows) for rows in states(model)]), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("pooled", [True, False])
def test_the_prompt_and_dense_layers_are_followed_and_saved(tmp_path, pooled):
    save_backbone(tmp_path)
    kinds = ["Transformer", "Pooling", "Normalize", "Dense"]
    modules = [{"type": f"models.{k}", "path": f"{i}_{k}" if i else ""} for i, k in enumerate(kinds)]
    layer = torch.nn.Linear(32, 12)
    write(tmp_path / "modules.json", modules)
    write(tmp_path / "config_sentence_transformers.json", PROMPT)
    write(tmp_path / "1_Pooling/config.json", {"pooling_mode": "mean", "include_prompt": pooled})
    write(tmp_path / "3_Dense/config.json", {"in_features": 32, "out_features": 12, "bias": True})
    save_file(layer.state_dict(prefix="linear."), tmp_path / "3_Dense/model.safetensors")

    model = Model.from_pretrained(tmp_path, num_labels=5)
    means = torch.stack([rows[0 if pooled else 3 :].mean(0) for rows in states(model, "w80 w81 ")])
    model.save_pretrained(tmp_path / "saved")
    new_head = Model.from_pretrained(tmp_path / "saved", num_labels=9, ignore_mismatched_sizes=True)
    for found in (features(model), features(model, "left"), features(new_head)):
        assert_close(found, layer(F.normalize(means)).tanh())

    write(tmp_path / "modules.json", [*modules, {"type": "sentence_transformers.models.LSTM", "path": "4_LSTM"}])
    with pytest.raises(ValueError, match="LSTM in 4_LSTM, that cannot be followed"):
        Model.from_pretrained(tmp_path, num_labels=5)
    assert Model.from_pretrained(tmp_path, num_labels=5, pooling="mean").config.hidden_size == 32
