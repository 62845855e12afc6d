"""The two stages of training: the model itself, and then a hybrid head on its frozen backbone and n-grams.

Trained together from the start, n-grams soon memorise the examples, and leave the backbone little to learn.
"""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ..backbones.ngrams.model import NgramModel
from ..fitting.label_texts import LabelTexts
from ..messages import say
from ..tasks.base import MixedRadixModel
from .data import TrainingData
from .dataset import ExampleDataset
from .held_out import HeldOut
from .options import FitOptions
from .trainer_run import TrainingSet, precomputed, run_trainer

# Chosen by hand.
MIN_HELD_OUT_TO_COMPARE = 100
"""With fewer held-out examples, two models cannot be told apart."""

MAX_HYBRID_EXAMPLES = 1_000_000
"""A limit on memory, which holds the backbone's features for all the training examples."""


class Candidates(NamedTuple):
    plain: MixedRadixModel
    hybrid: MixedRadixModel | None
    held_out: HeldOut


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
    hybrid = _hybrid_of(model, options) if _tries_hybrid(model, options, data) else None

    train: TrainingSet = inputs
    if options.freeze_backbone:
        train = precomputed(hybrid or model, inputs)
    elif hybrid is not None:
        say("Fine-tuning comes first. Adding n-grams then takes about half as long.")
    run_trainer(model, options, train, held_out, "Training", checkpoint_folder, resume)

    if hybrid is not None:
        if not options.freeze_backbone:
            train = precomputed(hybrid, inputs)
            # The user's settings were meant for fine-tuning.
            options = replace(options, freeze_backbone=True, epochs=None, batch_size=None, learning_rate=None)
        run_trainer(hybrid, options, train, held_out, "Adding n-grams")
    return Candidates(model, hybrid, held_out)


def _tries_hybrid(model: MixedRadixModel, options: FitOptions, data: TrainingData) -> bool:
    if model.head.is_trained or isinstance(model.backbone, NgramModel):
        return False
    if options.ngrams is not None:
        return options.ngrams
    if data.are_images:
        return False
    return len(data.held_out) >= MIN_HELD_OUT_TO_COMPARE and 0 < len(data.train) <= MAX_HYBRID_EXAMPLES


def _hybrid_of(model: MixedRadixModel, options: FitOptions) -> MixedRadixModel:
    hybrid = model.with_new_head(ngrams=True, kind=options.kind, rank=options.rank)
    if model.reads_label_texts:
        hybrid.label_text_cache = LabelTexts.of(model)  # Shared, so that the frozen backbone reads them once.
    return hybrid
