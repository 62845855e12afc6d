"""The two stages of training: the model itself, and then a hybrid head on its frozen backbone and n-grams.

Trained together from the start, n-grams soon memorise the examples, and leave the backbone little to learn.
"""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from ..backbones.ngrams.model import NgramModel
from ..fitting.cascade import can_cascade
from ..fitting.finishing import finish
from ..fitting.label_texts import LabelTexts
from ..fitting.metrics import mean_or_zero
from ..messages import say
from ..tasks.base import MixedRadixModel
from .data import TrainingData
from .dataset import ExampleDataset
from .held_out import HeldOut
from .options import MULTILINGUAL_MODEL, FitOptions
from .trainer_run import TrainingSet, precomputed, run_trainer

# Chosen by hand.
MIN_HELD_OUT_TO_COMPARE = 100
"""With fewer held-out examples, two models cannot be told apart."""

MAX_FORGONE_GAIN = 0.01
"""A dearer model that gains more accuracy than this is kept, however few examples show it."""

MAX_HYBRID_EXAMPLES = 1_000_000
"""A limit on memory, which holds the backbone's features for all the training examples."""

# Tuned on the validation examples of onet, where it gains over a point.
PART_DROPOUT = (0.4, 0.2)
"""A tuned backbone knows its training examples, so the n-grams learn little unless they must often do without it."""


class Candidates(NamedTuple):
    plain: MixedRadixModel
    hybrid: MixedRadixModel | None
    held_out: HeldOut


class Trained(NamedTuple):
    """A finished model, and how it was measured, so that another can be measured alike."""

    model: MixedRadixModel
    split: TrainingData
    hits: Tensor
    """`HeldOut.hits` of `split.held_out`, for this model or one like it that learnt only `split.train`."""

    @property
    def can_be_compared(self) -> bool:
        return len(self.hits) >= MIN_HELD_OUT_TO_COMPARE


def train_candidates(
    model: MixedRadixModel,
    options: FitOptions,
    data: TrainingData,
    checkpoint_folder: Path | None = None,
    resume: bool = False,
) -> Candidates:
    """Train `model`, and a hybrid one if n-grams may help. Only the first stage writes checkpoints."""
    inputs = ExampleDataset(data.train, model)
    held_out = HeldOut(data.held_out)
    hybrid = with_fresh_head(model, options, ngrams=True) if tries_hybrid(model, options, data) else None

    train: TrainingSet = inputs
    if options.freeze_backbone:
        train = precomputed(hybrid or model, inputs)
    elif hybrid is not None:
        say("Fine-tuning comes first. Adding n-grams then takes about half as long.")
    run_trainer(model, options, train, held_out, "Training", checkpoint_folder, resume)

    if hybrid is not None:
        if not options.freeze_backbone:
            train = precomputed(hybrid, inputs)
            options = for_frozen_stage(options)
        run_trainer(hybrid, options, train, held_out, "Adding n-grams")
    return Candidates(model, hybrid, held_out)


def tries_hybrid(model: MixedRadixModel, options: FitOptions, data: TrainingData) -> bool:
    if model.head.is_trained or isinstance(model.backbone, NgramModel):
        return False
    if options.ngrams is not None:
        return options.ngrams
    if data.are_images:
        return False
    return len(data.held_out) >= MIN_HELD_OUT_TO_COMPARE and 0 < len(data.train) <= MAX_HYBRID_EXAMPLES


def with_fresh_head(model: MixedRadixModel, options: FitOptions, ngrams: bool) -> MixedRadixModel:
    """Return a model with an untrained head on the same backbone, which is to stay frozen."""
    has_batch_norm = model.config.freeze_batch_norm is not None
    fresh = model.with_new_head(
        ngrams=ngrams, kind=options.kind, rank=options.rank, freeze_batch_norm=has_batch_norm or None
    )
    if fresh.ngrams is not None and not fresh.head.plan.multi_label:
        fresh.ngrams.part_dropout = PART_DROPOUT
    if model.reads_label_texts:
        fresh.label_text_cache = LabelTexts.of(model)  # Shared, so that the frozen backbone reads them once.
    return fresh


def for_frozen_stage(options: FitOptions) -> FitOptions:
    """Leave out the user's settings, which were meant for fine-tuning."""
    return replace(options, freeze_backbone=True, epochs=None, batch_size=None, learning_rate=None)


def is_worth_its_cost(hits: Tensor, cheaper_hits: Tensor) -> bool:
    """Whether a model gains more than noise over a cheaper one, given which of the same examples each got right."""
    differences = hits.float() - cheaper_hits.float()
    standard_error = float(differences.norm())
    return float(differences.sum()) > min(standard_error, MAX_FORGONE_GAIN * len(hits))


def better_candidate(candidates: Candidates, options: FitOptions) -> MixedRadixModel:
    plain, hybrid, held_out = candidates
    if hybrid is None:
        return plain
    plain_hits = held_out.hits(plain)
    hybrid_hits = held_out.hits(hybrid)
    # Without n-grams, that backbone loses 5 points on MELO's titles from another source. Held-out rows do not show it.
    needs_ngrams = options.ngrams or options.model == MULTILINGUAL_MODEL
    if can_cascade(hybrid):  # It is then the quicker of the two.
        keeps_hybrid = needs_ngrams or not is_worth_its_cost(plain_hits, hybrid_hits)
    else:
        keeps_hybrid = needs_ngrams or is_worth_its_cost(hybrid_hits, plain_hits)
    if len(held_out):
        accuracies = f"{mean_or_zero(plain_hits):.1%} right without n-grams, and {mean_or_zero(hybrid_hits):.1%} with"
        say(f"{accuracies}. Keeping the model {'with' if keeps_hybrid else 'without'}.")
    return hybrid if keeps_hybrid else plain


def train_and_validate(
    model: MixedRadixModel, options: FitOptions, data: TrainingData, checkpoint_folder: Path | None, resume: bool
) -> Trained:
    """Return the better candidate, calibrated on the validation set if there is one."""
    candidates = train_candidates(model, options, data, checkpoint_folder, resume)
    model = better_candidate(candidates, options)
    hits = candidates.held_out.hits(model)
    if len(data.held_out):
        finish(model, candidates.held_out.encoded(model), tune_search=False, int8=True)
    return Trained(model, data, hits)
