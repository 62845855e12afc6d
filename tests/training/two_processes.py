"""Runs training cases and saves each process's results. `test_distributed.py` runs it with one process and with two."""

import os
import sys
from pathlib import Path

import torch
import transformers as tf

import hf_mixradix as mr
from tests.helpers import rows, trainer

CASES = {
    "tree": {"num_labels": 30},
    "large tree": {"num_labels": 4000},
    "large tree, warm-up": {"num_labels": 4000, "radices": [8, 8, 70]},
    "chained": {"num_labels": 30, "kind": "chained"},
    "independent": {"num_labels": 30, "kind": "independent", "class_weights": torch.arange(30) % 3 + 1},
}


def run(folder, name, world):
    torch.manual_seed(0)
    model = mr.MixedRadixForSequenceClassification.from_pretrained(folder / "backbone", **CASES[name])
    # 43 rows leave a short last batch, and the ignored labels fall unevenly on the processes.
    data = [
        {**row, "labels": -100} if index % 8 < 3 else row for index, row in enumerate(rows(model.config.num_labels, 43))
    ]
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
        activation_checkpointing=True,
        adam_epsilon=1e-3,
        logging_steps=1,
        save_strategy="epoch",
        placement_warmup_steps=1 if "warm-up" in name else None,
    )
    assert training.args.world_size == world
    training.evaluate()
    training.train()
    assert isinstance(training.model_wrapped, torch.nn.parallel.DistributedDataParallel) == (world > 1)
    logs = [
        {key: entry[key] for key in entry if "loss" in key} for entry in training.state.log_history if "loss" in entry
    ]
    metrics = {key: value for key, value in training.evaluate().items() if key.endswith(("loss", "accuracy"))}
    return {"weights": model.state_dict(), "logs": logs, "metrics": metrics}


if __name__ == "__main__":
    tf.logging.disable_progress_bar()
    folder, world = Path(sys.argv[1]), int(os.environ.get("WORLD_SIZE", 1))
    torch.save({name: run(folder, name, world) for name in CASES}, folder / f"{world}-{os.environ.get('RANK', 0)}.pt")
