"""Measuring and calibrating a model that has no validation set, and yet letting it learn every example.

Each fold's model is trained without some examples drawn at random, and scores those. The final model is trained on
all, and takes the folds' calibration. It has seen more, so that errs on the safe side. A backbone is fine-tuned only
once, without the one fold that then measures it; the head, and any n-grams, still learn every example.

A validation set that has copies of training examples is one such fold, whose model is trained without those.
"""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from transformers import set_seed

from ..backbones.ngrams.model import NgramModel
from ..fitting.calibration import Evidence, Fold
from ..fitting.finishing import finish
from ..fitting.int8 import check_int8, record_int8
from ..fitting.metrics import Rankings
from ..fitting.repeats import distinct_share
from ..fitting.rulings import rulings_of_texts
from ..messages import say, worded
from ..tables.examples import Examples
from ..tasks.base import MixedRadixModel
from .copies import originals
from .data import TrainingData
from .dataset import ExampleDataset
from .first_model import first_model
from .held_out import HeldOut
from .hyperparameters import hyperparameters, is_fine_tuning
from .options import FitOptions
from .splitting import MIN_EXAMPLES, Ids, Mask, folds, text_hashes
from .stages import (
    MAX_HYBRID_EXAMPLES,
    Candidates,
    Trained,
    better_candidate,
    for_frozen_stage,
    train_and_validate,
    tries_hybrid,
    with_fresh_head,
)
from .trainer_run import TrainingSet, precomputed, run_trainer

NEW_TEXT_ACCURACY = "new_text_accuracy"
"""The metric of the measured examples whose text their fold's model had not seen."""
UNSEEN_LABEL_COVERAGE = "unseen_label_decided_at_0.9"
"""Of the measured examples whose label their fold's model had no example of, the share that it would decide."""
MIN_TO_REPORT = 20
"""Fewer such examples give neither metric."""

# Chosen by hand.
MAX_TIED = 8
"""The outcomes of a label with more examples count as independent."""


class Refitter:
    """Trains what is cheap to train again, on any part of the examples: n-grams, or a head on a frozen backbone."""

    def __init__(self, model: MixedRadixModel, options: FitOptions, data: TrainingData, with_tokens: bool) -> None:
        self.model = model
        self.options = options
        self.data = data
        self.features = None
        if isinstance(model.backbone, NgramModel):
            # A fold's model must be trained as the final one is, for its temperature to carry over.
            settings = hyperparameters(model, options, len(data.train))
            self.options = replace(options, batch_size=settings["per_device_train_batch_size"])
        else:
            reader = with_fresh_head(model, options, ngrams=True) if with_tokens else model
            self.features = precomputed(reader, ExampleDataset(data.train, model))

    def training_set(self, model: MixedRadixModel, kept: Mask) -> TrainingSet:
        if self.features is None:
            return ExampleDataset(self.data.train.filter(kept), model)
        return [self.features[index] for index in np.flatnonzero(kept).tolist()]

    def trained(self, kept: Mask, hybrid: bool, title: str, held_out: HeldOut | None = None) -> MixedRadixModel:
        """Return a new model that has learnt the `kept` examples. Only with `held_out` is it finished."""
        set_seed(self.options.seed)
        if self.features is None:
            model = first_model(self.options, replace(self.data, train=self.data.train.filter(kept)))
        else:
            model = with_fresh_head(self.model, self.options, ngrams=hybrid)
        run_trainer(model, self.options, self.training_set(model, kept), held_out, title)
        return model


def train_cross_fitted(
    model: MixedRadixModel, options: FitOptions, data: TrainingData, checkpoint_folder: Path | None, resume: bool
) -> Trained:
    """Return a finished model. `model` is trained first, and only that run writes checkpoints."""
    fine_tunes = is_fine_tuning(model, options)
    hashes = text_hashes(data.train)
    # A guessed label may have come from a measured example, so no fold's model learns it.
    is_coded = np.arange(len(data.train)) < len(data.train) - data.guessed
    masks, measured = _folds(model, data, is_coded, hashes, options)
    learnt = [is_coded & ~mask for mask in masks]
    first_fold = replace(data, train=data.train.filter(learnt[0]), held_out=measured[0], guessed=0)
    if fine_tunes and len(data.train) > MAX_HYBRID_EXAMPLES:  # Their features would not fit, and a fold is little lost.
        return train_and_validate(model, options, first_fold, checkpoint_folder, resume)
    may_be_hybrid = tries_hybrid(model, options, first_fold)
    everything = np.ones(len(data.train), bool)
    if fine_tunes:
        inputs = ExampleDataset(first_fold.train, model)
        run_trainer(model, options, inputs, None, "Training", checkpoint_folder, resume)
        refitter = Refitter(model, for_frozen_stage(options), data, may_be_hybrid)
    else:
        refitter = Refitter(model, options, data, may_be_hybrid)
        inputs_or_features = refitter.training_set(model, everything)
        run_trainer(model, options, inputs_or_features, None, "Training", checkpoint_folder, resume)

    count = sum(map(len, measured))
    say(f"Measuring on {count:,} {worded('examples', 'rows')}, with {len(masks)} model(s) that have not seen them.")
    held_out = HeldOut(first_fold.held_out)
    plain = refitter.trained(learnt[0], False, "Measuring", held_out)
    hybrid = refitter.trained(learnt[0], True, "Measuring with n-grams", held_out) if may_be_hybrid else None
    example = better_candidate(Candidates(plain, hybrid, held_out), options)
    is_hybrid = example is hybrid
    scored = [_fold_of(example, held_out)]
    for kept, examples in zip(learnt[1:], measured[1:], strict=True):
        fold_model = refitter.trained(kept, is_hybrid, "Measuring")
        finish(fold_model, None, train=refitter.training_set(fold_model, kept), like=example)
        scored.append(_fold_of(fold_model, HeldOut(examples)))

    if fine_tunes or is_hybrid:
        model = refitter.trained(everything, is_hybrid, "Learning every row")
    independence = distinct_share(np.concatenate([text_hashes(examples) for examples in measured]))
    if data.copied is None:
        independence /= _design_effect(data.train, measured)
    evidence = Evidence(scored, independence=independence)
    finish(model, None, train=refitter.training_set(model, everything), like=example, evidence=evidence)
    # The fold's model has the same backbone and, since calibration, the same temperature.
    record_int8(model, check_int8(example, held_out.encoded(example)))
    if data.copied is None:
        _record_novelty(model, data, masks, hashes, evidence.rankings())
    return Trained(model, first_fold, held_out.hits(example))


def _folds(
    model: MixedRadixModel, data: TrainingData, is_coded: Mask, hashes: Ids, options: FitOptions
) -> tuple[list[Mask], list[Examples]]:
    """Return, for each fold, the training examples that it holds out, and the examples that measure it."""
    if data.copied is not None:
        return [np.pad(data.copied, (0, data.guessed))], [data.held_out]
    # Rulings will answer some texts, so those must not vouch for the model.
    can_measure = is_coded.copy()
    can_measure[list(rulings_of_texts(model, data.train.texts))] = False
    if can_measure.sum() < MIN_EXAMPLES:
        can_measure = is_coded
    sources = originals(data.train.filter(can_measure), hashes[can_measure])  # Copies are held out together.
    masks = []
    for fold in folds(int(sources.max()) + 1, options.seed, single=is_fine_tuning(model, options)):
        mask = can_measure.copy()
        mask[can_measure] = fold[sources]
        masks.append(mask)
    return masks, [data.train.filter(mask) for mask in masks]


def _design_effect(train: Examples, measured: list[Examples]) -> float:
    """Return by how much the folds' outcomes vary more than independent ones would.

    A label's only two examples are each scored by a model that learnt the other, so both tend to be right or both
    wrong, and they count as one. The tie weakens as the label has more examples, or fewer of them are measured.
    """
    if len(measured) == 1 or train.multi_label:
        return 1.0
    sizes = np.array([size for size in train.counts().values() if size > 1])
    if not len(sizes):
        return 1.0
    measured_share = sum(map(len, measured)) / len(train)
    ties = np.where(sizes <= MAX_TIED, 1 / (sizes - 1), 0)
    return 1 + measured_share * float(np.average(ties, weights=sizes))


def _fold_of(model: MixedRadixModel, held_out: HeldOut) -> Fold:
    encoded = held_out.encoded(model)
    return Fold(model.head, encoded.features(model), encoded.required_labels("held_out"))


def _record_novelty(
    model: MixedRadixModel, data: TrainingData, masks: list[Mask], hashes: Ids, ranked: Rankings
) -> None:
    """Add the metrics of the measured examples whose text, or whose label, was new to their fold's model."""
    metrics = dict(model.fitted.metrics)
    is_new_text = torch.from_numpy(np.concatenate([~np.isin(hashes[mask], hashes[~mask]) for mask in masks]))
    is_new_text &= ranked.is_labelled
    if is_new_text.sum() >= MIN_TO_REPORT:
        metrics[NEW_TEXT_ACCURACY] = float(ranked.hits[is_new_text, 0].double().mean())

    levels = model.calibration.levels if model.calibration else []
    level = next((level for level in levels if level.precision == 0.9), None)
    if level is not None and not data.multi_label and not data.label_texts:
        is_new_label = torch.tensor([is_new for mask in masks for is_new in _has_new_label(data, mask)])
        if is_new_label.sum() >= MIN_TO_REPORT:
            metrics[UNSEEN_LABEL_COVERAGE] = float((ranked.top_scores[is_new_label] >= level.threshold).double().mean())
    model.record_metrics(metrics)


def _has_new_label(data: TrainingData, mask: Mask) -> list[bool]:
    known = data.train.filter(~mask).counts()
    return [label not in known for label in data.train.filter(mask).labels]
