"""What `train` trains: n-grams alone, a backbone, or the two under one head, whichever held-out rows favour."""

import zlib
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoTokenizer, set_seed

from ..backbones.ngrams.model import NgramModel
from ..codes.clustering import rank_among_equals
from ..predicting.evaluation import evaluate
from ..predicting.predictor import Predictor
from .console import say
from .examples import Examples
from .first_model import first_model
from .fitting import EncodedRows, fit, precomputed
from .holdout import hold_out
from .tokens import unknown_share
from .training_data import DEFAULT_IMAGE_MODEL, DEFAULT_MODEL, NGRAMS, TrainingData, TrainOptions

TRIAL_ROWS, TRIAL_HELD_OUT = 6000, 1500
FAR_BEHIND, SMALL_GAIN = 0.05, 0.01
"""A frozen backbone that trails n-grams by the first, and adds less than the second to them, is not worth its time."""
UNREADABLE = 0.2
"""With no rows to try on, the share of unknown tokens that rules the backbone out."""
LEAST_TO_COMPARE, COMPARED_ROWS = 100, 8000
"""The least and the most held-out rows on which two models are compared."""
MOST_WITH_BOTH = 1_000_000
"""Training rows. The backbone's features for them all are held in memory."""


def chosen_model(options: TrainOptions, data: TrainingData) -> str:
    """Return the `--model` for a run that names none, from a short trial on some of the rows."""
    if data.train.are_images:
        return DEFAULT_IMAGE_MODEL
    if options.ngrams is not None or options.freeze_backbone:
        return DEFAULT_MODEL
    if not (len(data.validation) and len(data.train)):
        texts = data.train.texts or list((data.label_texts or {}).values())
        return (
            NGRAMS if unknown_share(AutoTokenizer.from_pretrained(DEFAULT_MODEL), texts) > UNREADABLE else DEFAULT_MODEL
        )
    small = _trial_data(data, options.seed)
    say(f"Trying n-grams and {DEFAULT_MODEL} on {len(small.train):,} rows. --model skips this.")
    plain = replace(options, epochs=None, batch_size=None, learning_rate=None, rank=None, resume=False)
    trials = replace(plain, model=NGRAMS), replace(plain, model=DEFAULT_MODEL, freeze_backbone=True, ngrams=True)
    set_seed(options.seed)
    models = (one for trial in trials for one in stages(first_model(trial, small), trial, small))
    ngrams, frozen, both = (score(one, small.validation) for one in models)
    choice = NGRAMS if frozen < ngrams - FAR_BEHIND and both < ngrams + SMALL_GAIN else DEFAULT_MODEL
    say(f"N-grams got {ngrams:.0%} right, the frozen backbone {frozen:.0%}, and both {both:.0%}. Training {choice}.")
    return choice


def _trial_data(data: TrainingData, seed: int) -> TrainingData:
    """Return some of the rows. With one label a row they are whole labels', since n-grams gain most from many each."""
    random = np.random.default_rng(abs(seed))
    order = random.permutation(len(data.train))
    if not data.multi_label:
        ids = np.unique(list(map(zlib.crc32, map(str.encode, data.train.labels))), return_inverse=True)[1][order]
        kept = rank_among_equals(torch.from_numpy(ids)).numpy() < max(TRIAL_ROWS // 50, TRIAL_ROWS // (ids.max() + 1))
        order = order[kept][ids[kept].argsort(kind="stable")]
    train = data.train.take(np.sort(order[:TRIAL_ROWS]))
    counts = train.counts()
    held = data.validation.without(
        np.array([not data.multi_label and one not in counts for one in data.validation.labels])
    )
    if len(held) < min(len(data.validation), TRIAL_ROWS // 20):
        train, held = hold_out(train, seed, at_random=True)
    held = held.take(random.permutation(len(held))[:TRIAL_HELD_OUT])
    names = sorted({*counts, *data.label_names[:2]})
    return data._replace(train=train, validation=held, label_names=names, label_texts=None, label_parents=None)


def stages(model: Any, options: TrainOptions, data: TrainingData, folder: Path | None = None) -> list[Any]:
    """Train a model, and then if n-grams may help it, a second head over its frozen backbone and those.

    Trained together from the start, n-grams soon know the rows by heart, and leave the backbone little to learn.
    """
    rows: list[Any] = [EncodedRows(part, model.processing_class) for part in (data.train, known_rows(model, data))]
    both = (
        model.with_new_head(ngrams=True, kind=options.kind, rank=options.rank)
        if _tries_ngrams(model, options, data)
        else None
    )
    if options.freeze_backbone:
        rows = [precomputed(both or model, part) for part in rows]
    elif both:
        say("Fine-tuning comes first. Adding n-grams then takes about half as long.")
    fit(model, options, rows, "Training", folder)
    if both:
        rows = rows if options.freeze_backbone else [precomputed(both, part) for part in rows]
        frozen = replace(options, freeze_backbone=True, epochs=None, batch_size=None, learning_rate=None)
        fit(both, options if options.freeze_backbone else frozen, rows, "Adding n-grams")
    return [model, both] if both else [model]


def _tries_ngrams(model: Any, options: TrainOptions, data: TrainingData) -> bool:
    if model.head.is_trained:
        return False
    if options.ngrams is not None:
        return options.ngrams and not isinstance(model.backbone, NgramModel)
    is_other = data.train.are_images or isinstance(model.backbone, NgramModel)
    return not is_other and len(data.validation) >= LEAST_TO_COMPARE and 0 < len(data.train) <= MOST_WITH_BOTH


def live_labels(model: Any) -> set[str]:
    names = model.config.id2label
    return set(names.values()) - {names[index] for index in model.removed_ids.tolist()}


def known_rows(model: Any, data: TrainingData) -> Examples:
    """Return the held-out rows without the labels that the model lacks. A row's only label takes the row with it."""
    held, ids = data.validation, live_labels(model)
    if not data.multi_label:
        return held.without(np.array([label not in ids for label in held.labels], bool))
    rows = (row._replace(label=[label for label in row.label if label in ids]) for row in held)
    return replace(Examples.of(rows, multi_label=True), are_images=held.are_images)


def held_out_metrics(model: Any, held: Examples) -> dict[str, Any]:
    return evaluate(Predictor(model), held.texts, held.labels).metrics if len(held) else {}


def top_accuracy(metrics: dict[str, Any]) -> float:
    return float(metrics.get("accuracy", metrics.get("precision_at_1", 0)))


def score(model: Any, held: Examples) -> float:
    """Return the share of held-out rows whose top label is right."""
    return top_accuracy(held_out_metrics(model, held.take(np.arange(0, len(held), len(held) // COMPARED_ROWS + 1))))
