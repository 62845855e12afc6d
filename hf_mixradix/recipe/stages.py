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
from ..fitting.label_texts import LabelTexts
from ..messages import say
from .data import DEFAULT_IMAGE_MODEL, DEFAULT_MODEL, NGRAMS, TrainingData, TrainOptions
from .first_model import first_model
from .holdout import hold_out
from .tokens import unknown_share
from .trainer_run import EncodedRows, fit, precomputed
from .validation import Validation

TRIAL_ROWS, TRIAL_HELD_OUT = 6000, 1500
FAR_BEHIND, SMALL_GAIN = 0.05, 0.01
"""A frozen backbone that trails n-grams by the first, and adds less than the second to them, is not worth its time."""
UNREADABLE = 0.2
"""With no rows to try on, the share of unknown tokens that rules the backbone out."""
LEAST_TO_COMPARE = 100
"""Held-out rows. With fewer, two models are not compared."""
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
    runs = (stages(first_model(trial, small), trial, small) for trial in trials)
    ngrams, frozen, both = (held.accuracy(one) for models, held in runs for one in models)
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


def stages(
    model: Any, options: TrainOptions, data: TrainingData, folder: Path | None = None
) -> tuple[list[Any], Validation]:
    """Train a model, and then if n-grams may help it, a second head over its frozen backbone and those.

    Trained together from the start, n-grams soon know the rows by heart, and leave the backbone little to learn.
    """
    rows: Any = EncodedRows(data.train, model.processing_class)
    held, both = Validation(model, data.validation), None
    if _tries_ngrams(model, options, data):
        both = model.with_new_head(ngrams=True, kind=options.kind, rank=options.rank)
        both.texts_read = LabelTexts.of(model) if model.reads_label_texts else None
    if options.freeze_backbone:
        rows, held = precomputed(both or model, rows), held.precompute(both or model)
    elif both:
        say("Fine-tuning comes first. Adding n-grams then takes about half as long.")
    fit(model, options, (rows, held.known), "Training", folder)
    if not options.freeze_backbone:
        rows, held = both and precomputed(both, rows), held.precompute(both or model)
        options = replace(options, freeze_backbone=True, epochs=None, batch_size=None, learning_rate=None)
    if both:
        fit(both, options, (rows, held.known), "Adding n-grams")
    return [model, both] if both else [model], held


def _tries_ngrams(model: Any, options: TrainOptions, data: TrainingData) -> bool:
    if model.head.is_trained:
        return False
    if options.ngrams is not None:
        return options.ngrams and not isinstance(model.backbone, NgramModel)
    is_other = data.train.are_images or isinstance(model.backbone, NgramModel)
    return not is_other and len(data.validation) >= LEAST_TO_COMPARE and 0 < len(data.train) <= MOST_WITH_BOTH
