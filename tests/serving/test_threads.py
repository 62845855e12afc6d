"""One Predictor or pipeline serves several threads, though a tokenizer keeps each call's settings on its backend."""

import pickle
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers as tf

import hf_mixradix as mr
from tests.helpers import bert_config, clustered, tokenizer

TEXTS = ["w1 w2 w3 w4 w5 w6", "w7", "w8 w9 w1"]


@pytest.fixture
def model(monkeypatch):
    """In training mode. Another thread gets a turn whenever one has set a tokenizer up and has yet to encode."""
    set_up = tf.TokenizersBackend.set_truncation_and_padding

    def set_up_and_wait(*args, **kwargs):
        set_up(*args, **kwargs)
        time.sleep(0.001)

    monkeypatch.setattr(tf.TokenizersBackend, "set_truncation_and_padding", set_up_and_wait)
    torch.manual_seed(0)
    backbone = tf.BertModel(bert_config(hidden_dropout_prob=0.5, initializer_range=0.2))
    model = mr.MixedRadixForSequenceClassification.from_backbone(backbone, label_names=list("abcdef"))
    model.head.place_labels(clustered(6, 32), torch.arange(6))
    return model.train()


def assert_threads_change_nothing(calls):
    expected = [call() for call in calls]
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(lambda call: call(), calls * 15)) == expected * 15


def test_a_predictor_takes_single_texts_and_lists_at_once_and_pickles(model):
    predictor = mr.Predictor(model, tokenizer())
    predict = predictor.predict
    assert_threads_change_nothing(
        [lambda: predict(TEXTS[0]), lambda: predict(TEXTS), lambda: predict(TEXTS[1:], mask=[["a", "b"], None])]
    )
    assert pickle.loads(pickle.dumps(predictor)).predict(TEXTS) == predict(TEXTS)


def test_a_pipelines_calls_keep_their_own_truncation_and_see_no_dropout(model):
    classify = mr.pipeline("text-classification", model, tokenizer=tokenizer(), device="cpu")
    assert_threads_change_nothing(
        [lambda: classify(TEXTS, batch_size=2), lambda: classify(TEXTS[0], truncation=True, max_length=3)]
    )
    assert model.training
