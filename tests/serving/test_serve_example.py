import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import hf_mixradix as mr
from benchmarks.serving import connect, post, server

NAMES = ["head chef", "bus driver", "night nurse", "arc welder"]


def test_preloaded_workers_answer_several_clients_as_the_predictor_does(tmp_path):
    pytest.importorskip("fastapi")
    pytest.importorskip("gunicorn")
    backbone, tokenizer = mr.fit_ngrams(NAMES, hidden_size=32)
    model = mr.MixedRadixForSequenceClassification.from_backbone(backbone, label_names=NAMES).eval()
    predictor = mr.Predictor(model, tokenizer)
    model.head.place_labels(predictor.features(NAMES), torch.arange(4))
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    queries = [{"texts": ["chef"]}, {"texts": [*NAMES, ""] * 40}, {"texts": ["night bus"], "mask": NAMES[2:]}]
    expected = [(200, predictor.predict(query["texts"], mask=query.get("mask"))) for query in queries]

    def ask(query):
        with connect(port) as connection:
            status, body = post(connection, query)
        return status, json.loads(body, parse_float=lambda text: pytest.approx(float(text), abs=1e-4))

    with server(tmp_path, workers=2) as port, ThreadPoolExecutor(8) as pool:
        assert list(pool.map(ask, queries * 10)) == expected * 10
        status, body = ask({"texts": ["chef"], "mask": ["pilot"]})
    assert status == 422
    assert "'pilot', which is not one" in body["detail"]
