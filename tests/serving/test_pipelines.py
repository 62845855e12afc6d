import numpy as np
import pytest
import torch
import transformers as tf
from PIL import Image

import hf_mixradix as mr
from benchmarks.coverage import tiny_config
from tests.helpers import tiny_model, tokenizer

NAMES = [f"{tag}-{index}" for index in range(10) for tag in "BI"]
TEXTS = ["w1 w2a w3", "w4bc w5 w6 w7d w8", "w9"]


def same(found, expected):
    if isinstance(expected, dict):
        return found.keys() == expected.keys() and all(same(found[key], expected[key]) for key in expected)
    if isinstance(expected, list):
        return isinstance(found, list) and len(found) == len(expected) and all(map(same, found, expected))
    return type(found) is type(expected) and found == pytest.approx(expected, abs=1e-5)


def pipelines(tmp_path, model, processor, **options):
    with torch.no_grad():
        model.head.scorer.rows.weight.normal_(std=0.1)
    model.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    return (make(model.task, model=str(tmp_path), device="cpu", **options) for make in (mr.pipeline, tf.pipeline))


@pytest.mark.parametrize("built", [{}, {"top_k": 3}, {"top_k": None}])
def test_text(tmp_path, built):
    ours, stock = pipelines(tmp_path, tiny_model(label_names=NAMES), tokenizer(), **built)
    for inputs in (TEXTS[0], TEXTS, {"text": "w1", "text_pair": "w2"}):
        for options in (
            {},
            {"top_k": 1},
            {"top_k": 4, "batch_size": 2},
            {"top_k": None},
            {"top_k": 99},
            {"function_to_apply": "none"},
        ):
            assert same(ours(inputs, **options), stock(inputs, **options))
    best = stock.model(**tokenizer()(TEXTS[0], return_tensors="pt")).logits[0].max(0)
    assert same(ours(TEXTS[0], top_k=1), [{"label": NAMES[best.indices], "score": best.values.exp().item()}])
    ours.model.head.log_probs = None  # The top-k path never asks for every score.
    assert len(ours(TEXTS[0], top_k=2)) == 2


@pytest.mark.parametrize("strategy", ["none", "simple", "first", "max", "average"])
def test_tokens(tmp_path, strategy):
    model = tiny_model(mr.MixedRadixForTokenClassification, label_names=NAMES)
    ours, stock = pipelines(tmp_path, model, tokenizer(), aggregation_strategy=strategy)
    long = [] if strategy == "none" else [(" ".join(TEXTS * 12), {"stride": 8})]
    for inputs, options in [(TEXTS[1], {}), (TEXTS, {"batch_size": 2}), *long]:
        expected = stock(inputs, **options)
        assert expected
        assert same(ours(inputs, **options), expected)


@pytest.mark.parametrize("options", [{}, {"top_k": 1}, {"top_k": 7, "batch_size": 2}, {"top_k": None}])
@pytest.mark.parametrize("task", ["image", "audio"])
def test_images_and_audio(tmp_path, task, options):
    random = np.random.default_rng(0)
    if task == "image":
        model_class, name, processor = mr.MixedRadixForImageClassification, "vit", tf.ViTImageProcessorPil()
        inputs = [Image.fromarray(random.integers(255, size=(9, 9, 3), dtype=np.uint8)) for _ in range(3)]
    else:
        model_class, name, processor = mr.MixedRadixForAudioClassification, "wav2vec2", tf.Wav2Vec2FeatureExtractor()
        inputs = list(random.normal(size=(3, 2000)).astype(np.float32))
    model = model_class.from_backbone(tf.AutoModel.from_config(tiny_config(name)), label_names=NAMES)
    ours, stock = pipelines(tmp_path, model, processor)
    for given in (inputs[0], inputs):
        assert same(ours(given, **options), stock(given, **options))
