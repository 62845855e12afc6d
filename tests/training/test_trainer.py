import copy
import itertools
import re
import shutil

import datasets
import numpy as np
import pytest
import torch
import transformers as tf
from torch.testing import assert_close

import hf_mixradix as mr
from tests.helpers import (
    KINDS,
    arguments,
    batch,
    bert_config,
    comparable_state,
    rows,
    save_backbone,
    tiny_model,
    tokenizer,
    trainer,
)

HEADS = [*((kind, 30) for kind in KINDS), ("tree", 4000)]


@pytest.fixture(scope="module")
def backbone(tmp_path_factory):
    return save_backbone(tmp_path_factory.mktemp("backbone"))


def load(backbone, **options):
    torch.manual_seed(0)
    return mr.MixedRadixForSequenceClassification.from_pretrained(backbone, **options)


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


def vision_model():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    config = tf.ViTConfig(image_size=8, patch_size=4, hidden_dropout_prob=0.1, **sizes)
    return mr.MixedRadixForImageClassification.from_backbone(tf.ViTModel(config), num_labels=4000)


def images():
    return [{"pixel_values": torch.randn(3, 8, 8), "labels": label} for label in range(40)]


@pytest.mark.parametrize("case", [*KINDS, "large", "vision", "during warm-up", "by length"])
def test_resuming_gives_the_weights_of_an_unbroken_run(tmp_path, case):
    def start():
        options = {"max_steps": 8, "save_strategy": "steps", "save_steps": 3}
        if case == "by length":
            options |= {"train_sampling_strategy": "group_by_length", "save_steps": 2}
        args = arguments(tmp_path, placement_warmup_steps=5 if case == "during warm-up" else 1, **options)
        if case == "vision":
            model = vision_model()
            return mr.MixedRadixTrainer(model, args, train_dataset=images())
        count, kind = (30, case) if case in KINDS else (4000, "tree")
        torch.manual_seed(0)
        backbone = tf.BertModel(bert_config(hidden_dropout_prob=0.1))
        model = mr.MixedRadixForSequenceClassification.from_backbone(backbone, num_labels=count, kind=kind)
        return mr.MixedRadixTrainer(model, args, train_dataset=rows(count, 40), processing_class=tokenizer())

    unbroken = start()
    unbroken.train()
    expected = copy.deepcopy(unbroken.model.state_dict())
    # As kills during two saves would leave them.
    (tmp_path / "checkpoint-8" / "trainer_state.json").write_text('{"global_step"')
    (tmp_path / "checkpoint-6" / "trainer_state.json").unlink()
    resumed = start()
    resumed.train(resume_from_checkpoint=True)
    assert_close(resumed.model.state_dict(), expected, atol=0, rtol=0)


def test_a_damaged_or_foreign_checkpoint_is_named(tmp_path):
    def start(**options):
        model = tiny_model(**{"num_labels": 30, **options})
        return trainer(model, tmp_path, rows(30, 16), max_steps=2, save_strategy="steps")

    start().train()
    with pytest.raises(ValueError, match="config.json is another model's: radices"):
        start(radices=[3, 10]).train(resume_from_checkpoint=True)
    with pytest.raises(ValueError, match="label names differ"):
        start(label_names=list(map(str, range(30)))).train(resume_from_checkpoint=True)
    for name in ("model.safetensors", "optimizer.pt"):
        (tmp_path / "checkpoint-2" / name).write_bytes(b"cut")
        with pytest.raises(ValueError, match=f"{name} is missing.* truncated"):
            start().train(resume_from_checkpoint=True)
    shutil.rmtree(tmp_path / "checkpoint-2")
    with pytest.raises(ValueError, match="no whole checkpoint"):
        start().train(resume_from_checkpoint=True)


def test_mixed_precision_with_row_updates(tmp_path, backbone):
    data = rows(4000, 64)
    training = trainer(load(backbone, num_labels=4000), tmp_path, data, data, max_steps=8, bf16=True, max_grad_norm=0)
    training.train()
    assert training.evaluate()["eval_accuracy"] > 0.9


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_half_precision_checkpoint_trains_as_its_fp32_copy_does(tmp_path, backbone, dtype):
    tf.AutoModel.from_pretrained(backbone, dtype=dtype).save_pretrained(tmp_path / "half")
    half = load(tmp_path / "half", num_labels=30)
    full = load(tmp_path / "half", num_labels=30, dtype=torch.float32)
    assert half.dtype == dtype
    for model in (full, half):
        training = trainer(model, tmp_path, rows(30, 64), max_steps=4)
        training.train()
    training.save_model()
    assert_close(load(tmp_path).state_dict(), full.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("steps", [1, 6])
def test_a_diverged_run_is_an_error_and_replaces_no_model(tmp_path, backbone, steps):
    model = load(backbone, num_labels=30)
    model.save_pretrained(tmp_path)
    training = trainer(model, tmp_path, rows(30, 64), max_steps=steps, learning_rate=1e30, logging_steps=1)
    for call in (training.train, training.save_model):
        with pytest.raises(ValueError, match="training diverged: at step [12] "):
            call()
    assert load(tmp_path)(**batch()).logits.isfinite().all()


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


@pytest.mark.parametrize(("best", "calibrate"), [(True, False), (False, False), (True, True)])
def test_the_card_gives_only_the_saved_weights_metrics(tmp_path, backbone, best, calibrate):
    options = {"eval_strategy": "steps", "save_strategy": "steps", "eval_steps": 2, "save_steps": 2, "max_steps": 6}
    options |= {"load_best_model_at_end": best, "metric_for_best_model": "loss", "greater_is_better": True}
    training = trainer(load(backbone, num_labels=30), tmp_path, rows(30, 64), rows(30, 64), **options)
    training.args.calibrate = calibrate
    training.train()
    if not best:
        training.args.eval_strategy = "no"
        training.train()
    training.save_model()
    shown = re.findall(r"\| loss \| ([\d.]+)", (tmp_path / "README.md").read_text())
    assert training.state.best_global_step != 6
    if best and not calibrate:
        assert shown == [str(round(training.evaluate()["eval_loss"], 4))]
    else:
        assert shown == []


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


def test_sample_weights_that_a_loss_function_cannot_see_are_refused(tmp_path):
    training = trainer(
        tiny_model(num_labels=3), tmp_path, [{**example, "sample_weights": 2.0} for example in rows(3, 8)]
    )
    training.compute_loss_func = lambda output, labels, **_: torch.nn.functional.cross_entropy(output.logits, labels)
    with pytest.raises(ValueError, match="compute_loss_func is not given"):
        training.train()
