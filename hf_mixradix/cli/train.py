"""`train`: choosing the settings for a data set's size, running the Trainer, and saving what it made."""

import contextlib
import hashlib
import json
import math
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click
import torch
from huggingface_hub import create_repo
from transformers import default_data_collator, set_seed
from transformers.trainer import TRAINING_ARGS_NAME

from ..backbones.ngrams.model import NgramModel
from ..hub.staging import staged
from ..hub.upload import upload
from ..models.features import padding_collator
from ..models.saving import write_card
from ..training.arguments import MixedRadixTrainingArguments
from ..training.trainer import MixedRadixTrainer
from .files import replacing
from .first_model import fingerprint, first_model
from .holdout import KEPT_TEXTS, LEAST_ROWS, text_key
from .predictor import RECORD_FILE, quiet_libraries
from .runs import RUN_FILE, interrupted_run_folder, new_run_folder, remove_runs
from .tables import Row
from .tokens import mention_unknown, prepare_tokenizer
from .training_data import DEFAULT_MODEL, USUAL_LENGTH, TrainingData, TrainOptions

LARGE_BACKBONE = 50_000_000
LEAST_STEPS = 30
NGRAM_EPOCHS = 4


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


def _ngram_settings(options: TrainOptions, rows: int) -> dict[str, Any]:
    batch = options.batch_size or min(256, max(8, 2 ** round(math.log2(rows / 100))))
    return {
        "per_device_train_batch_size": batch,
        "per_device_eval_batch_size": 256,
        "num_train_epochs": options.epochs or max(NGRAM_EPOCHS, math.ceil(LEAST_STEPS * batch / rows)),
        "ngram_learning_rate": options.learning_rate,
    }


def _identity(options: TrainOptions, rows: list[Row], backbone: str, settings: dict[str, Any]) -> dict[str, Any]:
    """Return what a run trains on, since a checkpoint continues only that."""
    digest = hashlib.sha256()
    for row in rows:
        digest.update(json.dumps([row.text, row.label]).encode())
    flags = {name: getattr(options, name) for name in ("seed", "max_length", "freeze_backbone", "kind", "rank")}
    return {"training rows": digest.hexdigest(), "model": backbone, **flags, **settings}


def _why_unmeasured(data: TrainingData) -> str:
    if len(data.train) < LEAST_ROWS:
        return f"nothing is held out of fewer than {LEAST_ROWS} rows"
    texts = len(set(map(text_key, data.train)))
    return f"none of their {texts:,} different texts could be held out, since each label keeps {KEPT_TEXTS}"


def _summary(data: TrainingData, counts: Mapping[str, int], results: Mapping[str, float]) -> str:
    summary, held = f"{len(counts):,} labels from {len(data.train):,} rows", len(data.validation)
    if not held:
        return f"{summary}; {_why_unmeasured(data)}, so accuracy was not measured (--validation-file would do so)"
    summary += f"; {results['accuracy']:.1%} right on {held:,} held-out rows"
    if unseen := sum(row.label not in counts for row in data.validation):
        summary += f", of which {unseen:,} have a label that training lacks and count as wrong"
    if unmeasured := len(counts.keys() - {row.label for row in data.validation}):
        summary += f"; {unmeasured:,} labels have no row among them"
    return summary


def _trained(options: TrainOptions, data: TrainingData, names: list[str]) -> MixedRadixTrainer:
    set_seed(options.seed)
    texts = [row.text for row in data.train]
    model, tokenizer = first_model(options.model or DEFAULT_MODEL, texts, names, kind=options.kind, rank=options.rank)
    ngrams = isinstance(model.backbone, NgramModel)
    prepare_tokenizer(tokenizer, model.backbone.base_model, options.max_length or (None if ngrams else USUAL_LENGTH))
    mention_unknown(tokenizer, texts)

    rows = len(texts)
    settings = _ngram_settings(options, rows) if ngrams else _settings(options, rows, model.backbone.num_parameters())
    run = _identity(options, data.train, fingerprint(model, tokenizer), settings)
    folder = interrupted_run_folder(options.output_dir, run) if options.resume else new_run_folder(options.output_dir)
    args = MixedRadixTrainingArguments(
        str(folder),
        seed=options.seed,
        save_steps=0.2,
        save_total_limit=1,
        logging_steps=0.1,
        report_to="none",
        use_cpu=not torch.accelerator.is_available(),
        **settings,
    )
    if args.should_save and not options.resume:
        with replacing(folder / RUN_FILE) as file:
            json.dump(run, file)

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

    known = [row for row in data.validation if row.label in model.config.label2id]
    model.backbone.requires_grad_(not options.freeze_backbone)
    model.freeze_unused()
    collator = default_data_collator if options.freeze_backbone else padding_collator(model) if ngrams else None
    trainer = MixedRadixTrainer(model, args, collator, encoded(data.train), encoded(known) or None, tokenizer)
    trainer.train(resume_from_checkpoint=options.resume)
    if known:
        trainer.evaluate()
        # As in `evaluate`, a row whose label the model lacks counts as wrong.
        share = len(known) / len(data.validation)
        model.results = {name: value * share if "accuracy" in name else value for name, value in model.results.items()}
    return trainer


def train_model(options: TrainOptions, data: TrainingData) -> None:
    quiet_libraries()
    # Made first, so that a wrong name or token costs no training. None follows the organisation's own visibility.
    private = options.private or None
    repo = options.push_to_hub and create_repo(options.push_to_hub, private=private, exist_ok=True).repo_id
    counts, folder = Counter(row.label for row in data.train), options.output_dir
    trainer = _trained(options, data, sorted(counts))
    model, saves = trainer.core, trainer.args.should_save
    with staged(folder) if saves else contextlib.nullcontext(folder) as staging:
        trainer.save_model(str(staging))
        if not saves:
            return
        record = {"columns": data.columns, "counts": [counts[name] for name in model.config.id2label.values()]}
        (staging / RECORD_FILE).write_text(json.dumps(record))
        write_card(model, staging, repo or str(folder), dataset=data.origin)
        files = [path.name for path in staging.iterdir() if path.name != TRAINING_ARGS_NAME]
    remove_runs(folder, Path(options.model or DEFAULT_MODEL))
    click.echo(f"Saved {folder}: {_summary(data, counts, model.results)}.")
    if repo:
        upload(folder, repo, allow_patterns=files, commit_message="Upload model")
