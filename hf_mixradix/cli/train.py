"""`train`: choosing the settings for a data set's size, and running the Trainer."""

import hashlib
import json
import math
import shutil
from collections import Counter
from collections.abc import Mapping
from typing import Any

import click
import torch
from huggingface_hub import create_repo
from transformers import AutoTokenizer, default_data_collator, set_seed

from ..models import MixedRadixForSequenceClassification
from ..training.arguments import MixedRadixTrainingArguments
from ..training.trainer import MixedRadixTrainer
from .predictor import RECORD_FILE, quiet_libraries
from .tables import Row
from .tokens import mention_unknown, prepare_tokenizer
from .training_data import TrainingData, TrainOptions

LARGE_BACKBONE = 50_000_000
LEAST_STEPS = 30
RUN_FILE = "unfinished_run.json"


def _settings(options: TrainOptions, rows: int, backbone_size: int) -> dict[str, Any]:
    largest = 256 if options.freeze_backbone else 64
    batch = options.batch_size or min(largest, max(8, 2 ** round(math.log2(rows**0.5 / 2))))
    usual = (3 if options.freeze_backbone else 2) * (2 if rows < 20_000 else 1)
    return {
        "per_device_train_batch_size": batch,
        "per_device_eval_batch_size": largest,
        "num_train_epochs": options.epochs or max(usual, math.ceil(LEAST_STEPS * batch / rows)),
        "learning_rate": (1e-4 if backbone_size < LARGE_BACKBONE else 3e-5)
        if options.learning_rate is None
        else options.learning_rate,
        "train_sampling_strategy": "random" if options.freeze_backbone else "group_by_length",
    }


def _check_same_run(options: TrainOptions, data: TrainingData, settings: dict[str, Any], is_main: bool) -> None:
    """Record what a run trains on, since a checkpoint continues only that."""
    digest = hashlib.sha256()
    for row in data.train:
        digest.update(json.dumps([row.text, row.label]).encode())
    run = {"training rows": digest.hexdigest(), "seed": options.seed, "max_length": options.max_length, **settings}
    path = options.output_dir / RUN_FILE
    if options.resume:
        saved = json.loads(path.read_bytes()) if path.exists() else run
        if changed := [name for name in run if saved.get(name) != run[name]]:
            raise ValueError(
                f"--resume needs the interrupted run's file and flags, but these differ: {', '.join(changed)}"
            )
    elif is_main:
        _remove_checkpoints(options)
        path.write_text(json.dumps(run))


def _remove_checkpoints(options: TrainOptions) -> None:
    for checkpoint in options.output_dir.glob("checkpoint-*"):
        if checkpoint.name.removeprefix("checkpoint-").isdigit():
            shutil.rmtree(checkpoint)


def _summary(data: TrainingData, counts: Mapping[str, int], results: Mapping[str, float]) -> str:
    summary, held = f"{len(counts):,} labels from {len(data.train):,} rows", len(data.validation)
    if not held:
        return f"{summary}; too few different texts to hold any out"
    summary += f"; {results['accuracy']:.1%} right on {held:,} held-out rows"
    if unseen := sum(row.label not in counts for row in data.validation):
        summary += f", of which {unseen:,} have a label that training lacks and count as wrong"
    if unmeasured := len(counts.keys() - {row.label for row in data.validation}):
        summary += f"; {unmeasured:,} labels have no row among them"
    return summary


def train_model(options: TrainOptions, data: TrainingData) -> None:
    quiet_libraries()
    repo = options.push_to_hub and create_repo(options.push_to_hub, private=options.private, exist_ok=True).repo_id
    set_seed(options.seed)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    counts = Counter(row.label for row in data.train)
    names = sorted(counts)
    model = MixedRadixForSequenceClassification.from_pretrained(
        options.model, label_names=names, kind=options.kind, rank=options.rank
    )
    prepare_tokenizer(tokenizer, model, options.max_length)
    mention_unknown(tokenizer, [row.text for row in data.train])
    known = [row for row in data.validation if row.label in counts]

    settings = _settings(options, len(data.train), model.backbone.num_parameters())
    args = MixedRadixTrainingArguments(
        str(options.output_dir),
        seed=options.seed,
        save_steps=0.2,
        save_total_limit=1,
        logging_steps=0.1,
        report_to="none",
        use_cpu=not torch.accelerator.is_available(),
        **settings,
    )
    options.output_dir.mkdir(parents=True, exist_ok=True)
    _check_same_run(options, data, settings, args.should_save)

    def encoded(rows: list[Row]) -> Any:
        found = []
        for start in range(0, len(rows), 4096):
            part = rows[start : start + 4096]
            inputs = tokenizer([row.text for row in part], truncation=True)
            found += [
                {**dict(zip(inputs, values, strict=True)), "labels": row.label}
                for row, *values in zip(part, *inputs.values(), strict=True)
            ]
        return (
            model.to(args.device).precompute_features(found, batch_size=128)
            if options.freeze_backbone and found
            else found
        )

    model.backbone.requires_grad_(not options.freeze_backbone)
    model.freeze_unused()
    collator = default_data_collator if options.freeze_backbone else None
    trainer = MixedRadixTrainer(model, args, collator, encoded(data.train), encoded(known) or None, tokenizer)
    trainer.train(resume_from_checkpoint=options.resume)
    if known:
        trainer.evaluate()
        # As in `evaluate`, a row whose label the model lacks counts as wrong.
        share = len(known) / len(data.validation)
        model.results = {name: value * share if "accuracy" in name else value for name, value in model.results.items()}
    trainer.save_model()
    if not args.should_save:
        return
    record = {"columns": data.columns, "counts": [counts[name] for name in names]}
    (options.output_dir / RECORD_FILE).write_text(json.dumps(record))
    trainer.create_model_card(dataset=data.origin)
    _remove_checkpoints(options)
    (options.output_dir / RUN_FILE).unlink(missing_ok=True)
    click.echo(f"Saved {options.output_dir}: {_summary(data, counts, model.results)}.")
    if repo:
        trainer.core.push_to_hub(repo)
