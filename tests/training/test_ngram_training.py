"""An n-gram classifier through the Trainer, the Auto classes, pipelines and export."""

import onnxruntime
import pytest
import torch
import transformers as tf
from torch.testing import assert_close

import hf_mixradix as mr
from hf_mixradix.kernels.cpu import ngrams as cpu_ngrams
from tests.helpers import arguments, text_of

TEXTS = [text_of(index % 20, index % 3) for index in range(60)]


def training(folder, num_labels=20, **options):
    torch.manual_seed(0)
    backbone, tokenizer = mr.fit_ngrams([*TEXTS, "zzz"], hidden_size=32)
    model = mr.MixedRadixForSequenceClassification.from_backbone(backbone, num_labels=num_labels)
    data = [{**tokenizer(text), "labels": index % 20} for index, text in enumerate(TEXTS)]
    return mr.MixedRadixTrainer(model, arguments(folder, **options), None, data, data, tokenizer)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ngrams")
    trainer = training(folder, num_train_epochs=6)
    trainer.train()
    assert trainer.evaluate()["eval_accuracy"] > 0.9
    trainer.save_model()
    return folder


@pytest.mark.parametrize("row_updates", [True, False])
def test_a_step_moves_only_the_rows_of_the_batch_at_the_tables_own_rate(tmp_path, row_updates):
    trainer = training(tmp_path, max_steps=2, learning_rate=0, row_updates=row_updates)
    backbone = trainer.model.backbone
    before = backbone.table.weight.detach().clone()
    trainer.train()
    moved = (backbone.table.weight != before).any(1)
    ids = trainer.processing_class("zzz", return_tensors="pt").input_ids
    unused = cpu_ngrams.weighted_rows(ids, backbone.table.vocabulary)[0]
    assert moved.any()
    assert not moved[unused].any()
    assert isinstance(trainer.optimizer.optimizer, mr.RowAdamW) == row_updates


@pytest.mark.parametrize("num_labels", [20, 2100])
def test_a_resumed_run_ends_with_the_same_weights(tmp_path, num_labels):
    options = {"max_steps": 4, "save_strategy": "steps", "save_steps": 2, "settle_beam": False}
    whole = training(tmp_path / "a", num_labels, **options)
    resumed = training(tmp_path / "b", num_labels, **options)
    whole.train()
    resumed.train(str(tmp_path / "a/checkpoint-2"))
    assert_close(resumed.model.state_dict(), whole.model.state_dict(), atol=0, rtol=0)


def test_pipelines_load_it(saved):
    for pipeline in (tf.pipeline, mr.pipeline):
        found = pipeline("text-classification", str(saved))(TEXTS[:3], batch_size=2)
        assert [answer["label"] for answer in found] == ["LABEL_0", "LABEL_1", "LABEL_2"]


def test_the_exported_graph_takes_any_batch_and_length(saved, tmp_path):
    model = tf.AutoModelForSequenceClassification.from_pretrained(saved)
    tokenizer = tf.AutoTokenizer.from_pretrained(saved)
    mr.export_onnx(model, tmp_path / "model.onnx", tokenizer(["w1 w30"], return_tensors="pt"), 3)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    for texts in ([*TEXTS[:4], "ж w1 " * 30, ""], [""]):
        batch = tokenizer(texts, padding=True, return_tensors="pt")
        log_probs, labels = map(torch.from_numpy, session.run(None, {"input_ids": batch.input_ids.numpy()}))
        expected = model(**batch, top_k=3)
        assert_close((log_probs, labels), (expected.top_log_probs, expected.top_labels), atol=1e-3, rtol=1e-3)
