"""The epochs, batch size and learning rates that suit a model and a number of examples."""

import math
from typing import NamedTuple, NotRequired, TypedDict

from ..backbones.ngrams.model import NgramModel
from ..tasks.base import MixedRadixModel
from ..training.optimizer import head_learning_rate
from .options import FitOptions

# Chosen by hand.
MIN_STEPS = 30
MIN_BATCH_SIZE = 8
SMALL_DATASET = 20_000
LARGE_DATASET = 100_000
"""In examples. From each size on a backbone trains for fewer epochs, and from the second n-grams do."""
FINE_TUNING_EPOCHS = {"small": 4, "medium": 3, "large": 2}
FINE_TUNING_MAX_BATCH_SIZE = 64
FINE_TUNING_RATES = {"small": 1e-4, "large": 3e-5}
LARGE_BACKBONE = 50_000_000
"""In parameters."""
SHALLOW_EPOCHS = {"small": 6, "large": 4}
SHALLOW_MAX_BATCH_SIZE = 256
"""Shallow training is that of n-grams, or of a head on a frozen backbone."""
NGRAM_STEPS_PER_EPOCH = 100

# Tuned on the validation examples of onet, where it and a third epoch gain most of a point.
FULL_BATCH_RATE_FACTOR = 2
"""A small backbone's rate is this much higher from `SMALL_DATASET` examples on, where its batches are the largest."""

# Tuned on 400 to 4,000 examples of banking77, onet, icd10cm and wordnet: from this many on, batches of this size are as
# accurate as smaller ones, and over twice as fast.
NGRAM_EXAMPLES_FOR_LARGE_BATCHES = 1200
NGRAM_LARGE_BATCH_SIZE = 128

# Tuned on the validation examples of tib, and a few settings on those of wiki_categories (docs/text-benchmarks.md).
MULTI_LABEL_EPOCHS = 3
MULTI_LABEL_STEPS_PER_EPOCH = 300
MULTI_LABEL_HEAD_RATE_FACTOR = 0.5


class Hyperparameters(TypedDict):
    """The training arguments that decide what is learnt."""

    per_device_train_batch_size: int
    per_device_eval_batch_size: int
    num_train_epochs: float
    learning_rate: NotRequired[float]
    head_learning_rate: NotRequired[float]
    ngram_learning_rate: NotRequired[float | None]
    train_sampling_strategy: NotRequired[str]


class _Schedule(NamedTuple):
    epochs: int
    ideal_batch_size: float
    max_batch_size: int


def is_fine_tuning(model: MixedRadixModel, options: FitOptions) -> bool:
    """Whether a deep backbone is trained, and not only n-grams or a head."""
    return not options.freeze_backbone and not isinstance(model.backbone, NgramModel)


def hyperparameters(model: MixedRadixModel, options: FitOptions, num_examples: int) -> Hyperparameters:
    """Return the user's choices, with defaults for the rest."""
    num_examples = max(1, num_examples)
    fine_tunes = is_fine_tuning(model, options)
    schedule = _fine_tuning_schedule(num_examples) if fine_tunes else _shallow_schedule(model, num_examples)

    batch_size = options.batch_size
    if batch_size is None:
        power_of_two = 2 ** round(math.log2(schedule.ideal_batch_size))
        batch_size = min(schedule.max_batch_size, max(MIN_BATCH_SIZE, power_of_two))
    epochs = options.epochs
    if epochs is None:
        epochs = max(schedule.epochs, math.ceil(MIN_STEPS * batch_size / num_examples))
    chosen = Hyperparameters(
        per_device_train_batch_size=batch_size,
        per_device_eval_batch_size=schedule.max_batch_size,
        num_train_epochs=epochs,
    )

    if fine_tunes:
        chosen["learning_rate"] = _fine_tuning_rate(model, options, num_examples)
        chosen["train_sampling_strategy"] = "group_by_length" if model.modality == "text" else "random"
    else:
        chosen["ngram_learning_rate"] = options.learning_rate
    if isinstance(model.backbone, NgramModel) and model.head.plan.multi_label:
        # Most of its labels are rare, and their rows soon overfit.
        chosen["head_learning_rate"] = MULTI_LABEL_HEAD_RATE_FACTOR * head_learning_rate(model.head, batch_size)
    return chosen


def _fine_tuning_schedule(num_examples: int) -> _Schedule:
    size = "small" if num_examples < SMALL_DATASET else "medium" if num_examples < LARGE_DATASET else "large"
    return _Schedule(FINE_TUNING_EPOCHS[size], math.sqrt(num_examples) / 2, FINE_TUNING_MAX_BATCH_SIZE)


def _shallow_schedule(model: MixedRadixModel, num_examples: int) -> _Schedule:
    if model.head.plan.multi_label and num_examples >= SMALL_DATASET:
        # Each example teaches several labels.
        return _Schedule(MULTI_LABEL_EPOCHS, num_examples / MULTI_LABEL_STEPS_PER_EPOCH, SHALLOW_MAX_BATCH_SIZE)
    if isinstance(model.backbone, NgramModel):
        size = "small" if num_examples < LARGE_DATASET else "large"
        batch_size = num_examples / NGRAM_STEPS_PER_EPOCH
        is_plain = not model.head.plan.multi_label and not model.reads_label_texts
        if is_plain and num_examples >= NGRAM_EXAMPLES_FOR_LARGE_BATCHES:
            batch_size = max(batch_size, NGRAM_LARGE_BATCH_SIZE)
        return _Schedule(SHALLOW_EPOCHS[size], batch_size, SHALLOW_MAX_BATCH_SIZE)
    # A hybrid head learns each of its parts from only some of the examples.
    size = "small" if num_examples < (LARGE_DATASET if model.config.ngrams else SMALL_DATASET) else "large"
    return _Schedule(SHALLOW_EPOCHS[size], math.sqrt(num_examples), SHALLOW_MAX_BATCH_SIZE)


def _fine_tuning_rate(model: MixedRadixModel, options: FitOptions, num_examples: int) -> float:
    if options.learning_rate is not None:
        return options.learning_rate
    if model.backbone.num_parameters() >= LARGE_BACKBONE:
        return FINE_TUNING_RATES["large"]
    # Only texts were measured.
    has_full_batches = num_examples >= SMALL_DATASET and model.modality == "text"
    return FINE_TUNING_RATES["small"] * (FULL_BATCH_RATE_FACTOR if has_full_batches else 1)
