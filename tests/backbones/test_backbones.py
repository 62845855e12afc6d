import pytest
import torch
import transformers as tf
from torch.testing import assert_close

import hf_mixradix as mr
from benchmarks.coverage import check_ours, tiny_config

CROSS_SECTION = {
    "sequence": ["distilbert", "roberta", "gpt2", "llama", "t5", "bart", "clip", "opt"],
    "token": ["bert", "qwen2", "t5"],
    "image": ["vit", "dinov2", "mobilenet_v2", "clip"],
    "audio": ["wav2vec2", "whisper"],
}


def build(model_class, model_type, **options):
    return model_class.from_backbone(tf.AutoModel.from_config(tiny_config(model_type)), num_labels=20, **options).eval()


@pytest.mark.parametrize(
    ("task", "model_type"), [(task, name) for task, names in CROSS_SECTION.items() for name in names]
)
def test_trains_saves_and_reloads(task, model_type):
    check_ours(task, model_type)


@pytest.mark.parametrize(
    ("model_type", "side", "pooling"),
    [
        ("gpt2", "left", "last"),
        ("gpt2", "right", "last"),
        ("llama", "left", "last"),
        ("bloom", "left", "last"),
        ("t5", "right", "mean"),
        ("roberta", "right", "mean"),
    ],
)
def test_padding_does_not_change_the_features(model_type, side, pooling):
    model, ids = build(mr.MixedRadixForSequenceClassification, model_type), torch.randint(5, 30, (1, 6))
    pad = (3, 0) if side == "left" else (0, 3)
    padded = {
        "input_ids": torch.nn.functional.pad(ids, pad, value=1),
        "attention_mask": torch.nn.functional.pad(ids * 0 + 1, pad),
    }
    assert model.config.pooling == pooling
    assert_close(model.encode(padded)[0], model.encode({"input_ids": ids})[0], atol=1e-5, rtol=1e-4)


def test_padded_audio_frames_are_left_out():
    config = tiny_config("wav2vec2")
    config.update({"feat_extract_norm": "layer", "do_stable_layer_norm": True})
    model = mr.MixedRadixForAudioClassification.from_backbone(tf.Wav2Vec2Model(config), num_labels=5).eval()
    audio = torch.randn(1, 4000)
    padded = {
        "input_values": torch.nn.functional.pad(audio, (0, 3000)),
        "attention_mask": torch.arange(7000)[None] < 4000,
    }
    assert_close(model.encode(padded)[0], model.encode({"input_values": audio})[0], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("model_type", ["bert", "t5", "gpt2", "clip"])
def test_the_backbones_own_features_work(tmp_path, model_type):
    model, ids = build(mr.MixedRadixForSequenceClassification, model_type), torch.randint(5, 30, (2, 6))
    assert model.resize_token_embeddings(140, mean_resizing=False).num_embeddings == 140
    model.set_attn_implementation("eager")
    assert model(ids, output_attentions=True).attentions[0].shape == (2, 2, 6, 6)
    model.place_labels([{"input_ids": row, "labels": row[0] % 20} for row in ids], progress=False)
    model.save_pretrained(tmp_path)
    offloaded = {
        "device_map": {"backbone": "disk", "classifier": "cpu", "names_check": "cpu"},
        "offload_folder": tmp_path / "x",
    }
    for options in ({"attn_implementation": "sdpa"}, {"device_map": "auto"}, offloaded):
        loaded = tf.AutoModelForSequenceClassification.from_pretrained(tmp_path, **options)
        assert_close(loaded(ids + 110).logits, model(ids + 110).logits)
        assert loaded.head.is_placed

    model.activation_checkpointing_enable()
    assert model.backbone.is_activation_checkpointing
    model.train()(ids, labels=ids[:, 0] % 20).loss.backward()
    assert all(parameter.grad is not None for parameter in model.parameters() if parameter.requires_grad)


def test_a_wrong_width_is_explained():
    model = build(mr.MixedRadixForSequenceClassification, "bert", hidden_size=48)
    with pytest.raises(ValueError, match="pass hidden_size=32"):
        model(torch.ones(1, 4, dtype=torch.long))
