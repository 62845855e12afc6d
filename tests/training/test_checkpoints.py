"""Resuming, and what the Trainer saves or refuses to save."""

import copy
import re
import shutil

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
    rows,
    tiny_model,
    tokenizer,
    trainer,
)
from tests.training.tiny_models import images, load, vision_model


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


@pytest.mark.parametrize(("best", "calibrate"), [(True, False), (False, False), (True, True)])
def test_the_card_gives_only_the_saved_weights_metrics(tmp_path, backbone, best, calibrate):
    options = {"eval_strategy": "steps", "save_strategy": "steps", "eval_steps": 2, "save_steps": 2, "max_steps": 6}
    options |= {"load_best_model_at_end": best, "metric_for_best_model": "loss", "greater_is_better": True}
    training = trainer(load(backbone, num_labels=30), tmp_path, rows(30, 64), rows(30, 64, 1), **options)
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


def test_a_loaded_tree_counts_its_labels_again_and_leaves_no_counts_to_another_model(tmp_path):
    options = {"max_steps": 1, "save_strategy": "steps", "save_steps": 1}
    trainer(tiny_model(num_labels=4000), tmp_path, rows(4000, 8), **options).train()
    checkpoint = tmp_path / "checkpoint-1"
    loaded = type(tiny_model(num_labels=3)).from_pretrained(checkpoint)
    examples = rows(4000, 8, seed=1)
    trainer(loaded, tmp_path, examples, **options).train()
    frequencies = loaded.head.tree.sampler.frequencies
    assert frequencies[examples[0]["labels"]] > frequencies.min()

    assert (checkpoint / "label_frequencies.safetensors").exists()
    trainer(tiny_model(num_labels=3), tmp_path, rows(3, 8), **options).train()
    assert not (checkpoint / "label_frequencies.safetensors").exists()
