"""The Trainer's loss: accumulation, weights, smoothing, and a user's own loss."""

import datasets
import pytest
import torch
import transformers as tf
from torch.testing import assert_close

import hf_mixradix as mr
from tests.helpers import (
    KINDS,
    arguments,
    batch,
    comparable_state,
    rows,
    tiny_model,
    tokenizer,
    trainer,
)
from tests.training.tiny_models import load

HEADS = [*((kind, 30) for kind in KINDS), ("tree", 4000)]


@pytest.mark.parametrize(("kind", "count"), HEADS)
@pytest.mark.parametrize("weighted", [False, True])
def test_accumulation_equals_the_full_batch(tmp_path, backbone, kind, count, weighted):
    data = [{**example, "labels": -100} if index % 5 < 2 else example for index, example in enumerate(rows(count, 32))]
    states = []
    for size in (16, 4):
        class_weights = torch.arange(count) % 3 + 1 if weighted else None
        model = load(backbone, num_labels=count, kind=kind, class_weights=class_weights)
        options = {"per_device_train_batch_size": size, "gradient_accumulation_steps": 16 // size, "max_steps": 2}
        trainer(model, tmp_path, data, adam_epsilon=1e-3, label_smoothing_factor=0.1, **options).train()
        states.append(comparable_state(model))
    assert_close(*states, atol=2e-5, rtol=1e-4)


def test_axis_weights_and_the_heads_own_rate(tmp_path, backbone):
    model = load(backbone, num_labels=30, kind="independent", radices=[5, 6])
    training = trainer(model, tmp_path, rows(30, 64), axis_weights=[0.0, 2.0], max_steps=4, logging_steps=4)
    training.train()
    logged = training.state.log_history[0]
    assert logged["loss"] == pytest.approx(2 * logged["axis_1_loss"], 1e-3)
    assert model.head.scorer.bias[:6].any()
    assert not model.head.scorer.bias[6:].any()
    rates = {p: group["initial_lr"] for group in training.optimizer.param_groups for p in group["params"]}
    assert rates[model.backbone.embeddings.word_embeddings.weight] == 5e-5
    assert rates[model.head.scorer.weight] > 1e-3
    with pytest.raises(ValueError, match="axis_weights"):
        trainer(model, tmp_path, rows(30, 8), axis_weights=[1.0])


def test_a_users_own_loss_and_logit_preprocessing_get_every_logit(tmp_path, backbone):
    data = rows(4000, 16)
    shapes = set()

    def loss(output, labels, num_items_in_batch=None):
        shapes.add(output.logits.shape[1])
        return torch.nn.functional.cross_entropy(output.logits, labels, reduction="sum") / num_items_in_batch

    training = mr.MixedRadixTrainer(
        load(backbone, num_labels=4000),
        arguments(tmp_path, max_steps=2),
        train_dataset=data,
        eval_dataset=data,
        processing_class=tokenizer(),
        compute_loss_func=loss,
        preprocess_logits_for_metrics=lambda logits, labels: logits.argmax(-1),
        compute_metrics=lambda prediction: {"own": (prediction.predictions == prediction.label_ids).mean()},
    )
    training.train()
    metrics = training.evaluate()
    assert shapes == {4000}
    assert metrics["eval_own"] == metrics["eval_accuracy"]


def test_the_trainers_loss_settings_apply_and_do_not_outlive_it(tmp_path, backbone):
    model = load(backbone, num_labels=30)
    data = rows(30, 16)
    training = trainer(model, tmp_path, data, data, max_steps=1, label_smoothing_factor=0.2, axis_weights=[2.0, 2.0])
    training.train()
    training.save_model()
    inputs = tf.DataCollatorWithPadding(tokenizer())(data)
    for found in (model.eval()(**inputs), load(tmp_path)(**inputs)):
        assert_close(found.loss, torch.nn.functional.cross_entropy(found.logits, inputs["labels"]))
    smoothed = torch.nn.functional.cross_entropy(found.logits, inputs["labels"], label_smoothing=0.2)
    assert training.evaluate()["eval_loss"] == pytest.approx(2 * smoothed.item(), 1e-4)


@pytest.mark.parametrize("count", [30, 4000])
def test_the_usual_compute_loss_subclass_gets_logits(tmp_path, backbone, count):
    class Weighted(mr.MixedRadixTrainer):
        def compute_loss(self, model, inputs, return_outputs=False, **kwargs):
            output = model(**inputs)
            loss = torch.nn.functional.cross_entropy(output.get("logits"), inputs["labels"], torch.ones(count))
            return (loss, output) if return_outputs else loss

    model = load(backbone, num_labels=count)
    data = rows(count, 32)
    training = Weighted(model, arguments(tmp_path, max_steps=3), None, data, data, tokenizer())
    training.train()
    assert training.evaluate()["eval_accuracy"] > 0.9
    assert model.train()(**batch(), labels=torch.arange(4)).logits is None


@pytest.mark.parametrize("wrap", [list, datasets.Dataset.from_list, "precomputed"])
def test_sample_weights_reach_placement_training_and_the_evaluation_loss(tmp_path, backbone, wrap):
    model = load(backbone, num_labels=10)
    good = [{**example, "sample_weights": 2.0} for example in rows(10, 40)]
    data = good + [{**example, "labels": (example["labels"] + 1) % 10, "sample_weights": 0.0} for example in good * 3]
    given = model.precompute_features(data, progress=False) if wrap == "precomputed" else wrap(data)
    training = trainer(model, tmp_path, given, given, max_steps=10, head_learning_rate=0.02)
    training.train()
    inputs = tf.DataCollatorWithPadding(tokenizer())(good)
    logits = model.eval()(**inputs).logits
    assert (logits.argmax(1) == inputs["labels"]).float().mean() > 0.9
    expected = 2 * torch.nn.functional.cross_entropy(logits, inputs["labels"], reduction="sum") / len(data)
    assert training.evaluate()["eval_loss"] == pytest.approx(expected.item(), rel=1e-3, abs=1e-6)


def test_sample_weights_that_a_loss_function_cannot_see_are_refused(tmp_path):
    training = trainer(
        tiny_model(num_labels=3), tmp_path, [{**example, "sample_weights": 2.0} for example in rows(3, 8)]
    )
    training.compute_loss_func = lambda output, labels, **_: torch.nn.functional.cross_entropy(output.logits, labels)
    with pytest.raises(ValueError, match="compute_loss_func is not given"):
        training.train()
