"""Soft labels under a Trainer: in the data set, or made by a collator."""

import datasets
import pytest
import torch
import torch.nn.functional as F
import transformers as tf
from torch.testing import assert_close

import hf_mixradix as mr
from hf_mixradix.fitting.collator import LabelCollator
from tests.helpers import arguments, comparable_state, rows, tiny_model, tokenizer, trainer
from tests.training.tiny_models import load


def softened(examples, count):
    """Move 0.3 of each label to the next one."""
    result = []
    for example in examples:
        one_hot = F.one_hot(torch.tensor(example["labels"]), count)
        result.append({**example, "labels": (0.7 * one_hot + 0.3 * one_hot.roll(1)).tolist()})
    return result


@pytest.mark.parametrize("wrap", [list, datasets.Dataset.from_list])
def test_a_data_set_of_soft_labels_is_placed_trained_calibrated_and_evaluated(tmp_path, backbone, wrap):
    weights = torch.arange(10.0) % 3 + 1
    model = load(backbone, num_labels=10, class_weights=weights)
    data = softened(rows(10, 40), 10)
    training = trainer(model, tmp_path, wrap(data), wrap(data), max_steps=2)
    training.train()
    assert model.calibration is not None
    inputs = tf.DataCollatorWithPadding(tokenizer())(data)
    logits = model.eval()(**inputs).logits
    metrics = training.evaluate()
    assert metrics["eval_loss"] == pytest.approx(F.cross_entropy(logits, inputs["labels"], weights).item(), 1e-4)
    assert metrics["eval_accuracy"] > 0.9


@pytest.mark.parametrize(("count", "weighted"), [(30, True), (2100, False)])
def test_accumulation_equals_the_full_batch_when_only_some_batches_are_soft(tmp_path, backbone, count, weighted):
    pad = tf.DataCollatorWithPadding(tokenizer())

    def collate(examples):
        """A whole step's batch is always soft, with one-hot rows where a part of it has ids."""
        batch = pad(examples)
        ids = batch["labels"]
        one_hot = F.one_hot(ids, count).float()
        if (ids % 2).any():
            batch["labels"] = torch.where(ids[:, None] % 2 == 1, 0.7 * one_hot + 0.3 * one_hot.roll(1, 1), one_hot)
        return batch

    data = sorted(rows(count, 16), key=lambda example: example["labels"] % 2)
    states = []
    for size in (16, 4):
        model = load(backbone, num_labels=count, class_weights=torch.arange(count) % 2 + 1 if weighted else None)
        options = {"per_device_train_batch_size": size, "gradient_accumulation_steps": 16 // size, "max_steps": 1}
        args = arguments(
            tmp_path, adam_epsilon=1e-3, train_sampling_strategy="sequential", settle_beam=False, **options
        )
        mr.MixedRadixTrainer(model, args, collate, data).train()
        states.append(comparable_state(model))
    assert_close(*states, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("trainer_class", [tf.Trainer, mr.MixedRadixTrainer])
def test_the_logged_loss_is_a_mean_over_examples(tmp_path, trainer_class):
    model = tiny_model(num_labels=10)
    data = softened(rows(10, 8), 10)
    model.place_labels(data, progress=False)
    inputs = tf.DataCollatorWithPadding(tokenizer())(data)
    expected = F.cross_entropy(model.eval()(**inputs).logits, inputs["labels"]).item()
    args = arguments(tmp_path, max_steps=1, per_device_train_batch_size=4, gradient_accumulation_steps=2)
    result = trainer_class(model, args, train_dataset=data, processing_class=tokenizer()).train()
    assert result.training_loss == pytest.approx(expected, 1e-4)


def test_a_users_own_loss_gets_a_collators_soft_labels_and_the_number_of_examples(tmp_path):
    counts = set()

    def loss(output, labels, num_items_in_batch=None):
        counts.add(int(num_items_in_batch))
        return F.cross_entropy(output.logits, labels, reduction="sum") / num_items_in_batch

    def collate(examples):
        return tf.DataCollatorWithPadding(tokenizer())(softened(examples, 10))

    data = rows(10, 8)
    args = arguments(tmp_path, max_steps=2)
    training = mr.MixedRadixTrainer(tiny_model(num_labels=10), args, collate, data, data, compute_loss_func=loss)
    training.train()
    assert training.evaluate()["eval_accuracy"] > 0.9
    assert counts == {8}


def test_each_tokens_soft_label_is_padded_and_skipped(tmp_path):
    model = tiny_model(mr.MixedRadixForTokenClassification, num_labels=5)
    data = [{**example, "labels": torch.randn(len(example["input_ids"]), 5).softmax(1)} for example in rows(5, 6)]
    collator = tf.DataCollatorForTokenClassification(tokenizer())
    training = mr.MixedRadixTrainer(model, arguments(tmp_path, max_steps=1), collator, data, data)
    training.train()
    logits = torch.cat([model.eval()(input_ids=torch.tensor([example["input_ids"]])).logits[0] for example in data])
    expected = F.cross_entropy(logits, torch.cat([example["labels"] for example in data]))
    assert training.evaluate()["eval_loss"] == pytest.approx(expected.item(), 1e-4)


def test_the_collator_refuses_logits_before_they_reach_a_device():
    collator = LabelCollator(tf.DataCollatorWithPadding(tokenizer()), tiny_model(num_labels=3))
    with pytest.raises(ValueError, match="logits need a softmax"):
        collator([{"input_ids": [2, 3], "labels": [2.0, -1.0, 0.5]}])
