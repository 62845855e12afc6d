"""The Predictor and the pipelines take one mask, or one for each input."""

import pytest
import torch

import hf_mixradix as mr
from hf_mixradix.serving import predictor as predictor_module
from tests.helpers import tiny_model, tokenizer

NAMES = [f"B-{index}" for index in range(12)]
TEXTS = ["w1 w2", "w3", "w4 w5 w6 w7", "w8", "w9 w1 w2"]
MASKS = [NAMES[:2], NAMES[5:8], None, NAMES[11:], NAMES[3:5]]
HEADS = [{}, {"kind": "chained"}, {"problem_type": "multi_label_classification"}]


def scores_among(model, text, allowed):
    with torch.no_grad():
        logits = model(**tokenizer()(text, return_tensors="pt")).logits[0]
    allowed = allowed or NAMES
    logits = logits[model.label_ids(allowed)]
    scores = logits.sigmoid() if model.head.plan.multi_label else logits.softmax(0)
    best = sorted(zip(scores.tolist(), allowed, strict=True), reverse=True)[:3]
    return pytest.approx({name: score for score, name in best}, abs=1e-4)


def by_name(predictions):
    return {one["label"]: one["score"] for one in predictions}


@pytest.fixture(params=HEADS, ids=str)
def model(request):
    torch.manual_seed(0)
    model = tiny_model(label_names=NAMES, **request.param).eval()
    for weight in model.head.parameters():
        weight.data.normal_(std=0.1)
    return model


def test_the_predictor_ranks_each_texts_allowed_labels(model, monkeypatch):
    monkeypatch.setattr(predictor_module, "MASK_BYTES_AT_ONCE", 2 * len(NAMES))
    predictor = mr.Predictor(model, tokenizer())
    booleans = torch.tensor([[name in (mask or NAMES) for name in NAMES] for mask in MASKS])
    for given, masks in [(MASKS, MASKS), (booleans, MASKS), (MASKS[0], MASKS[:1] * 5), (booleans[:1], MASKS[:1] * 5)]:
        answers = predictor.predict(iter(TEXTS), top_k=3, mask=given)
        for text, mask, answer in zip(TEXTS, masks, answers, strict=True):
            assert by_name(answer["predictions"]) == scores_among(model, text, mask)
    assert by_name(predictor.predict("w1", mask=MASKS[0])["predictions"]) == scores_among(model, "w1", MASKS[0])
    with pytest.raises(ValueError, match="5 masks, for 4 inputs"):
        predictor.predict(TEXTS[:4], mask=MASKS)


@pytest.mark.parametrize("batch_size", [1, 2])
def test_the_text_pipeline_takes_a_mask_for_each_text(model, batch_size):
    classify = mr.pipeline("text-classification", model, tokenizer=tokenizer(), device="cpu", batch_size=batch_size)
    for texts in (TEXTS, (text for text in TEXTS)):
        for text, mask, answer in zip(TEXTS, MASKS, classify(texts, top_k=3, mask=MASKS), strict=True):
            assert by_name(answer) == scores_among(model, text, mask)
    assert by_name(classify("w1", top_k=None, mask=MASKS[:1])) == scores_among(model, "w1", MASKS[0])
    with pytest.raises(ValueError, match="5 masks, for 4 inputs"):
        classify(TEXTS[:4], mask=MASKS)


def test_a_call_lifts_the_mask_that_its_pipeline_was_built_with(model):
    classify = mr.pipeline("text-classification", model, tokenizer=tokenizer(), device="cpu", mask=NAMES[:2])
    assert len(classify("w1", top_k=None, mask=None)) == len(NAMES)
    assert len(classify(["w1"], top_k=3, mask=None)[0]) == 3
    assert len(classify("w1", top_k=3)) == 2


@pytest.mark.parametrize("strategy", ["simple", "average"])
def test_every_chunk_of_a_long_text_has_its_mask(strategy):
    model = tiny_model(mr.MixedRadixForTokenClassification, label_names=NAMES).eval()
    tag = mr.pipeline("token-classification", model, tokenizer=tokenizer(), aggregation_strategy=strategy, device="cpu")
    found = tag(["w1 w2", "w3 " * 150, "w4"], mask=[["B-3"], ["B-7"], ["B-1"]], batch_size=2, stride=8)
    assert [{entity["entity_group"] for entity in text} for text in found] == [{"3"}, {"7"}, {"1"}]


def test_a_pipeline_refuses_a_precision_that_it_would_not_keep():
    classify = mr.pipeline("text-classification", tiny_model(label_names=NAMES), tokenizer=tokenizer(), device="cpu")
    with pytest.raises(ValueError, match="use Predictor.predict"):
        classify("w1", precision=0.9)
