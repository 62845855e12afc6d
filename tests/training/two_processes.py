"""Runs training cases and saves each process's results. `test_distributed.py` runs it with one process and with two."""

import os
import sys
from pathlib import Path

import torch
import transformers as tf
from accelerate.state import AcceleratorState, DistributedType, PartialState
from torch.distributed.fsdp import FSDPModule

import hf_mixradix as mr
from hf_mixradix.backbones.ngrams import hybrid as beside
from tests.helpers import WORDS, comparable_state, rows, trainer

CASES = {
    "tree": {"num_labels": 30},
    "large tree": {"num_labels": 4000},
    "large tree, warm-up": {"num_labels": 4000, "radices": [8, 8, 70]},
    "chained": {"num_labels": 30, "kind": "chained"},
    "independent": {"num_labels": 30, "kind": "independent", "class_weights": torch.arange(30) % 3 + 1},
    "n-grams": {"num_labels": 30},
    "n-grams beside": {"num_labels": 30, "ngrams": True},
    "multi-label": {"num_labels": 4000, "problem_type": "multi_label_classification"},
}


SHARDED = ["large tree", "chained"]


def allow_fsdp_on_cpus():
    """Accelerate turns FSDP into DDP on CPUs, although torch can shard there."""
    start = AcceleratorState.__init__

    def start_with_fsdp(self, *args, fsdp_plugin=None, **kwargs):
        start(self, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin is not None:
            self.distributed_type = PartialState().distributed_type = DistributedType.FSDP
            self.fsdp_plugin = fsdp_plugin

    AcceleratorState.__init__ = start_with_fsdp


def run(folder, name, world, resume=None, **options):
    torch.manual_seed(0)
    model = mr.MixedRadixForSequenceClassification.from_pretrained(folder / "backbone", **CASES[name])
    if name == "n-grams":  # Each of the rows' token ids is read as a character.
        characters = [chr(0x4E00 + index) for index in range(len(WORDS))]
        model = type(model).from_backbone(mr.fit_ngrams(characters, hidden_size=16, dropout=0)[0], **CASES[name])
        if int(os.environ.get("RANK", 0)):
            model.backbone.table.weight.data.normal_()  # The first process's start must replace it.
    # 43 rows leave a short last batch, and the ignored labels fall unevenly on the processes.
    data = [
        {**row, "labels": -100} if index % 8 < 3 else row for index, row in enumerate(rows(model.config.num_labels, 43))
    ]
    if name == "multi-label":
        data = [{**row, "labels": [row["labels"], 7, 9][: index % 4]} for index, row in enumerate(data)]
    training = trainer(
        model,
        folder / f"out{world}",
        data,
        data[:21],
        per_device_train_batch_size=8 // world,
        per_device_eval_batch_size=8,
        gradient_accumulation_steps=2,
        num_train_epochs=2,
        train_sampling_strategy="sequential",
        activation_checkpointing=name != "n-grams",
        adam_epsilon=1e-3,
        logging_steps=1,
        save_strategy="epoch",
        placement_warmup_steps=1 if "warm-up" in name else None,
        **options,
    )
    assert training.args.world_size == world
    training.evaluate()
    training.train(resume)
    wrapper = FSDPModule if options.get("fsdp") else torch.nn.parallel.DistributedDataParallel
    assert isinstance(training.model_wrapped, wrapper) == (world > 1)
    logs = [
        {key: entry[key] for key in entry if "loss" in key} for entry in training.state.log_history if "loss" in entry
    ]
    metrics = {key: value for key, value in training.evaluate().items() if key.endswith(("loss", "accuracy", "_at_5"))}
    training.save_model()
    training.accelerator.wait_for_everyone()
    saved = mr.MixedRadixForSequenceClassification.from_pretrained(training.args.output_dir)
    return {
        "weights": comparable_state(saved if wrapper is FSDPModule else model),
        "logs": logs,
        "metrics": metrics,
    }


if __name__ == "__main__":
    tf.logging.disable_progress_bar()
    beside.FEATURE_DROPOUT = mr.NgramConfig.dropout = 0  # Each process would draw its own.
    folder, world = Path(sys.argv[1]), int(os.environ.get("WORLD_SIZE", 1))
    results = {name: run(folder, name, world) for name in CASES}
    allow_fsdp_on_cpus()
    for name in SHARDED:
        options = {"row_updates": False, "settle_beam": False, "calibrate": False, "fsdp": world > 1 or None}
        results[f"{name} with FSDP2"] = run(folder, name, world, **options)
    results["FSDP2, resumed"] = run(folder, name, world, str(folder / f"out{world}/checkpoint-3"), **options)
    torch.save(results, folder / f"{world}-{os.environ.get('RANK', 0)}.pt")
