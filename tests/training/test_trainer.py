"""The Trainer from data to metrics: placement, data sets, optimizers and evaluation."""

import itertools

import datasets
import numpy as np
import pytest
import torch
import transformers as tf

import hf_mixradix as mr
from tests.helpers import (
    KINDS,
    arguments,
    batch,
    rows,
    tiny_model,
    tokenizer,
    trainer,
)
from tests.training.tiny_models import images, load, vision_model


def placements(monkeypatch, training):
    """Record the step of each placement."""
    steps = []
    place = training.model.place_labels

    def record(*args, **options):
        steps.append(training.state.global_step)
        place(*args, **options)

    monkeypatch.setattr(training.model, "place_labels", record)
    return steps


@pytest.mark.parametrize("kind", KINDS)
def test_defaults_learn_from_string_labels_and_log_each_axis(tmp_path, backbone, kind):
    names = [f"name {index}" for index in range(30)]

    def with_names(examples):
        named = [{"input_ids": example["input_ids"], "label": names[example["labels"]]} for example in examples]
        return datasets.Dataset.from_list(named)

    data = with_names(rows(30, 800))
    held = with_names(rows(30, 100, seed=1))
    model = load(backbone, label_names=names, kind=kind)
    args = tf.TrainingArguments(tmp_path, use_cpu=True, logging_steps=100, learning_rate=1e-3, report_to="none")
    training = mr.MixedRadixTrainer(model, args, train_dataset=data, eval_dataset=held, processing_class=tokenizer())
    training.train()
    metrics = training.evaluate()
    logged = training.state.log_history[0]
    assert metrics["eval_top5_accuracy"] >= metrics["eval_accuracy"] > 0.85
    axis_losses = [logged[f"axis_{axis}_loss"] for axis in range(len(model.head.radices))]
    assert sum(axis_losses) == pytest.approx(logged["loss"], 1e-3)


@pytest.mark.parametrize(("pretrained", "step"), [(True, 0), (False, 2)])
def test_labels_are_placed_once_and_later_for_an_untrained_backbone(tmp_path, backbone, monkeypatch, pretrained, step):
    model = load(backbone, num_labels=4000) if pretrained else tiny_model(num_labels=4000)
    training = trainer(model, tmp_path, rows(4000, 64), max_steps=20)
    steps = placements(monkeypatch, training)
    training.train()
    assert isinstance(training.optimizer.optimizer, mr.RowAdamW)
    training.train()
    assert steps == [step]
    training.args.place_labels = "again"
    training.state.global_step = 0
    training.train()
    assert steps == [step, 0]
    model.train()(**batch(), labels=torch.arange(4)).loss.backward()
    assert not model.head.scorer.rows.weight.grad.is_sparse


def test_an_endless_stream(tmp_path, backbone):
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return itertools.cycle(rows(30, 300))

    training = trainer(load(backbone, num_labels=30), tmp_path, Stream(), rows(30, 50, 1), max_steps=3)
    training.train()
    assert training.evaluate()["eval_accuracy"] > 0.9


def test_a_stream_that_placement_would_use_up_is_refused(tmp_path, backbone):
    class Once(torch.utils.data.IterableDataset):
        remaining = iter(rows(30, 300))

        def __iter__(self):
            return self.remaining

    with pytest.raises(ValueError, match="only once"):
        trainer(load(backbone, num_labels=30), tmp_path, Once(), max_steps=3).train()
    assert len(list(Once.remaining)) == 300


@pytest.mark.parametrize("count", [30, 4000])
def test_metrics_match_the_dense_scores_and_stock_compute_metrics_works(tmp_path, backbone, count):
    def compute_metrics(prediction):
        logits, labels = prediction
        return {"stock": (np.argmax(logits, axis=-1) == labels).mean()}

    model = load(backbone, num_labels=count, beam_width=4000)
    data = rows(count, 75)
    model.place_labels(data[:20], progress=False)
    training = trainer(model, tmp_path, data, data, compute_metrics)
    metrics = training.evaluate()
    inputs = tf.DataCollatorWithPadding(tokenizer())(data)
    output = model(**inputs)
    labels = inputs["labels"]
    hits = output.logits.topk(5).indices == labels[:, None]
    prefixes = model.head.digits(torch.stack([output.logits.argmax(1), labels]))[..., 1]
    assert metrics["eval_stock"] == metrics["eval_accuracy"] == pytest.approx(hits[:, 0].float().mean().item())
    assert metrics["eval_top5_accuracy"] == pytest.approx(hits.any(1).float().mean().item())
    assert metrics["eval_axis_1_accuracy"] == pytest.approx((prefixes[0] == prefixes[1]).float().mean().item())
    assert metrics["eval_loss"] == pytest.approx(output.loss.item(), 1e-4)
    predictions = training.predict(data).predictions
    assert predictions.shape == (75, count)
    assert predictions.argmax(-1).tolist() == output.logits.argmax(1).tolist()
    if count > 30:
        assert predictions.top_labels.shape == (75, 5)
        for misuse in (np.exp, np.argsort, lambda scores: scores[:, 1], lambda scores: scores.argmax(0)):
            with pytest.raises(ValueError, match="best 5 labels"):
                misuse(predictions)


@pytest.mark.parametrize("where", ["train", "evaluation"])
def test_a_bad_label_is_found_before_the_first_step(tmp_path, backbone, where):
    data = {"train": rows(30, 50), "evaluation": rows(30, 50)}
    data[where].append({"input_ids": [2, 3], "labels": 30})
    train, evaluation = map(datasets.Dataset.from_list, data.values())
    training = trainer(load(backbone, num_labels=30), tmp_path, train, evaluation)
    with pytest.raises(ValueError, match="labels holds 30"):
        training.train()
    assert training.state.global_step == 0


@pytest.mark.parametrize("rate", [5e-5, 2e-3])
def test_the_stock_trainer_does_no_worse_than_with_a_stock_head(tmp_path, backbone, rate):
    def accuracy(model):
        args = arguments(tmp_path, learning_rate=rate, max_steps=150, per_device_train_batch_size=16)
        stock = tf.Trainer(model, args, train_dataset=rows(60, 1000), processing_class=tokenizer())
        stock.train()
        result = stock.predict(rows(60, 200, 1))
        return (result.predictions.argmax(-1) == result.label_ids).mean()

    flat = accuracy(tf.AutoModelForSequenceClassification.from_pretrained(backbone, num_labels=60))
    placed = load(backbone, num_labels=60)
    placed.place_labels(rows(60, 1000), progress=False)
    assert accuracy(load(backbone, num_labels=60)) >= flat
    assert accuracy(placed) > 0.9


def test_mixed_precision_with_row_updates(tmp_path, backbone):
    data = rows(4000, 64)
    training = trainer(load(backbone, num_labels=4000), tmp_path, data, data, max_steps=8, bf16=True, max_grad_norm=0)
    training.train()
    assert training.evaluate()["eval_accuracy"] > 0.9


def test_a_schedule_with_a_floor_ends_on_it_under_row_updates(tmp_path, backbone):
    schedule = {"lr_scheduler_type": "cosine_with_min_lr", "lr_scheduler_kwargs": {"min_lr": 1e-5}}
    training = trainer(load(backbone, num_labels=4000), tmp_path, rows(4000, 16), max_steps=2, **schedule)
    training.train()
    assert isinstance(training.optimizer.optimizer, mr.RowAdamW)
    assert training.lr_scheduler.get_last_lr()[0] == pytest.approx(1e-5)


def test_placement_and_settling_follow_the_batch_size_that_was_found_to_fit(tmp_path, backbone):
    def run_out_of_memory(module, args, inputs):
        if len(inputs["input_ids"]) > 20:
            raise RuntimeError("CUDA out of memory.")

    model = load(backbone, num_labels=4000)
    model.backbone.register_forward_pre_hook(run_out_of_memory, with_kwargs=True)
    options = {"auto_find_batch_size": True, "per_device_train_batch_size": 22}
    training = trainer(model, tmp_path, rows(4000, 64), max_steps=1, **options)
    assert training.train().global_step == 1
    assert model.head.is_placed


@pytest.mark.parametrize(("metrics", "name"), [(None, "eval_loss"), (lambda _: {"accuracy": 0.25}, "eval_accuracy")])
def test_a_search_has_the_stock_objective(tmp_path, monkeypatch, metrics, name):
    monkeypatch.setattr(tf.Trainer, "hyperparameter_search", lambda self, space, objective: objective)
    training = trainer(tiny_model(num_labels=30), tmp_path, None, rows(30, 8), metrics)
    objective = training.hyperparameter_search()
    found = training.evaluate()
    assert objective(found) == found[name]


@pytest.mark.parametrize(("trainer_class", "hints"), [(tf.Trainer, 1), (mr.MixedRadixTrainer, 0)])
def test_swapping_only_the_model_class_gets_one_hint(tmp_path, caplog, trainer_class, hints):
    args = arguments(tmp_path, max_steps=3, placement_warmup_steps=2)
    trainer_class(tiny_model(num_labels=30), args, None, rows(30, 32), None, tokenizer()).train()
    assert caplog.text.count("without MixedRadixTrainer") == hints


@pytest.mark.parametrize("modality", ["text", "table", "image"])
def test_precomputed_examples_keep_their_order_and_train_the_head(tmp_path, backbone, modality):
    model = load(backbone, num_labels=30)
    data = rows(30, 40)
    if modality == "image":
        model = vision_model()
        data = images()
    found = model.precompute_features(data, progress=False)
    assert [example["labels"] for example in found] == [example["labels"] for example in data]
    if modality == "table":
        found = datasets.Dataset.from_list(found)
    training = trainer(model, tmp_path, found, found, max_steps=2, placement_warmup_steps=0)
    training.train()
    assert training.evaluate()["eval_accuracy"] > 0.9


def test_model_init_works_after_a_search_has_dropped_the_model(tmp_path):
    options = {"train_dataset": rows(30, 16), "processing_class": tokenizer()}
    training = mr.MixedRadixTrainer(
        None, arguments(tmp_path, max_steps=1), model_init=lambda: tiny_model(num_labels=30), **options
    )
    training.model = None
    training.train()
    assert training.model.head.is_placed


@pytest.mark.parametrize("form", [lambda data: data.to_iterable_dataset(), lambda data: data.with_transform(dict)])
def test_class_names_in_another_order_are_refused_in_any_form_of_data_set(tmp_path, form):
    data = form(datasets.Dataset.from_list(rows(2, 8)).cast_column("labels", datasets.ClassLabel(names=["b", "a"])))
    model = tiny_model(label_names=["a", "b"])
    training = trainer(model, tmp_path, data, max_steps=1)
    for use in (model.place_labels, model.precompute_features, training.evaluate, lambda _: training.train()):
        with pytest.raises(ValueError, match="gives 'b' the id 0"):
            use(data)


def test_predictions_keep_the_examples_order_when_training_groups_by_length(tmp_path):
    data = rows(30, 40)
    training = trainer(tiny_model(num_labels=30), tmp_path, data, train_sampling_strategy="group_by_length")
    assert training.predict(data).label_ids.tolist() == [example["labels"] for example in data]


@pytest.mark.parametrize(("options", "shown"), [({}, False), ({"label_order": "linear"}, True)], ids=str)
def test_axis_accuracies_are_always_returned_but_logged_only_if_axes_mean_something(options, shown, tmp_path):
    model = tiny_model(num_labels=20, **options)
    evaluator = trainer(model, tmp_path, None, rows(20, 8))
    assert "eval_axis_0_accuracy" in evaluator.evaluate()
    assert ("eval_axis_0_accuracy" in evaluator.state.log_history[-1]) == shown
    assert ("axis_0_accuracy" in model.fitted.metrics) == shown
