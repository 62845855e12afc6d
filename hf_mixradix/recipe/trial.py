"""Choosing between n-grams and a backbone when the user names no model: by a short trial, and again after training."""

import zlib
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import AutoTokenizer, set_seed

from ..codes.clustering import rank_among_equals
from ..fitting.metrics import mean_or_zero
from ..messages import say, warn, worded
from ..tables.examples import Examples
from .data import TrainingData
from .first_model import first_model
from .options import DEFAULT_IMAGE_MODEL, DEFAULT_MODEL, MULTILINGUAL_MODEL, NGRAMS, FitOptions
from .splitting import MIN_EXAMPLES, hold_out_texts
from .stages import Trained, is_worth_its_cost, train_candidates
from .tokens import reads_better, unknown_share

# Chosen by hand.
TRIAL_EXAMPLES = 6000
TRIAL_LABELS = 50
"""The trial has at least this many labels, where the data has them."""
MAX_TRIAL_HELD_OUT = 1500
MIN_TRIAL_HELD_OUT = 300
FAR_BEHIND = 0.05
SMALL_GAIN = 0.01
"""A frozen backbone that trails n-grams by the first, and adds less than the second to them, is not worth its time."""
UNREADABLE_SHARE = 0.2
"""With no examples for a trial, the share of unknown tokens that rules the backbone out."""


def choose_model(options: FitOptions, data: TrainingData) -> str:
    """Return the `model` for a run that names none."""
    backbone = default_backbone(data)
    if data.are_images or options.asks_for_backbone:
        return backbone
    if len(data.train) == 0 or (len(data.held_out) == 0 and len(data.train) < MIN_EXAMPLES):
        is_unreadable = unknown_share(AutoTokenizer.from_pretrained(backbone), _texts_of(data)) > UNREADABLE_SHARE
        return NGRAMS if is_unreadable else backbone
    return _choose_by_trial(backbone, options, _trial_data(data, options.seed))


def _texts_of(data: TrainingData) -> Sequence[str]:
    return data.train.texts if len(data.train) else list((data.label_texts or {}).values())


def default_backbone(data: TrainingData) -> str:
    """Return the backbone for images or for English; or the multilingual one, if it reads the texts better."""
    if data.are_images:
        return DEFAULT_IMAGE_MODEL
    english = AutoTokenizer.from_pretrained(DEFAULT_MODEL)
    try:
        multilingual = AutoTokenizer.from_pretrained(MULTILINGUAL_MODEL)
    except OSError:  # A machine with no network may have been given the English backbone alone.
        warn(f"{MULTILINGUAL_MODEL} cannot be loaded, so the texts are taken for English.")
        return DEFAULT_MODEL
    return MULTILINGUAL_MODEL if reads_better(multilingual, english, _texts_of(data)) else DEFAULT_MODEL


def _choose_by_trial(backbone: str, options: FitOptions, data: TrainingData) -> str:
    size = f"{len(data.train):,} {worded('examples', 'rows')}"
    say(f"Trying n-grams and {backbone} on {size}. {worded('Naming a model', '--model')} skips this.")
    defaults = replace(options, epochs=None, batch_size=None, learning_rate=None, rank=None)
    set_seed(options.seed)
    (ngrams,) = _accuracies(replace(defaults, model=NGRAMS), data)
    frozen, hybrid = _accuracies(replace(defaults, model=backbone, freeze_backbone=True, ngrams=True), data)
    is_backbone_useless = frozen < ngrams - FAR_BEHIND and hybrid < ngrams + SMALL_GAIN
    choice = NGRAMS if is_backbone_useless else backbone
    say(f"N-grams got {ngrams:.0%} right, the frozen backbone {frozen:.0%}, and both {hybrid:.0%}. Training {choice}.")
    return choice


def _accuracies(options: FitOptions, data: TrainingData) -> list[float]:
    """Return the held-out accuracy of the plain model, and of the hybrid one if there is one."""
    plain, hybrid, held_out = train_candidates(first_model(options, data), options, data)
    return [held_out.accuracy(model) for model in (plain, hybrid) if model is not None]


def ngram_options(options: FitOptions) -> FitOptions:
    """Return the options for n-grams alone, without the user's settings that were meant for a backbone."""
    return replace(options, model=NGRAMS, epochs=None, batch_size=None, learning_rate=None, max_length=None)


def ngrams_do_as_well(trained: Trained, options: FitOptions) -> bool:
    """Whether n-grams alone, on the same examples, come within noise of a model that has a backbone."""
    if trained.split.are_images or not trained.can_be_compared:
        return False
    options = ngram_options(options)
    set_seed(options.seed)
    ngrams, _, held_out = train_candidates(first_model(options, trained.split), options, trained.split)
    hits = held_out.hits(ngrams)
    keeps_backbone = is_worth_its_cost(trained.hits, hits)
    accuracies = f"{mean_or_zero(hits):.1%} right with n-grams alone, and {mean_or_zero(trained.hits):.1%} with"
    say(f"{accuracies} the backbone. Keeping {'the backbone' if keeps_backbone else 'n-grams alone'}.")
    return not keeps_backbone


def _trial_data(data: TrainingData, seed: int) -> TrainingData:
    """Return a sample of the data, without label texts."""
    random = np.random.default_rng(seed)
    order = random.permutation(len(data.train))
    if not data.multi_label:
        order = _grouped_by_label(data.train, order)
    train = data.train.take(np.sort(order[:TRIAL_EXAMPLES]))
    sampled_labels = train.counts().keys()

    held_out = data.held_out
    if not data.multi_label:
        held_out = held_out.filter(np.array([label in sampled_labels for label in held_out.labels], bool))
    if len(held_out) == 0 or len(held_out) < min(len(data.held_out), MIN_TRIAL_HELD_OUT):
        train, held_out = hold_out_texts(train, seed)
    held_out = held_out.take(random.permutation(len(held_out))[:MAX_TRIAL_HELD_OUT])

    names = sorted({*sampled_labels, *data.label_names[:2]})  # A head needs two labels.
    return TrainingData(train, held_out, names)


def _grouped_by_label(examples: Examples, order: NDArray[np.int64]) -> NDArray[np.int64]:
    """Sort shuffled indices label by label, so that the first ones are whole labels': n-grams gain most from many each.

    A checksum of its name gives each label its place, and a label with very many examples keeps only some.
    """
    checksums = [zlib.crc32(str(label).encode()) for label in examples.labels]
    distinct, label_ids = np.unique(checksums, return_inverse=True)
    label_ids = label_ids[order]
    quota = TRIAL_EXAMPLES // min(TRIAL_LABELS, len(distinct))
    within_quota = rank_among_equals(torch.from_numpy(label_ids)).numpy() < quota
    return order[within_quota][label_ids[within_quota].argsort(kind="stable")]
