"""Finishing a model: everything that is fitted on held-out examples once its weights are learnt.

The Trainer, `fit`, `update`, `compress` and `calibrate` all end in `finish`.
"""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from ..backbones.batches import LABEL_COLUMNS, Collator, Example, Examples, is_read_once, row_count, shuffled_rows
from ..heads.labels import IGNORED
from ..heads.promises import Calibration
from ..heads.settle import BeamReport, record_search
from ..heads.state import IndexState
from ..heads.tree.earlier import EarlierLogits
from ..models.network import MixedRadixNetwork
from .calibration import Evidence, Fold, check_can_calibrate, check_not_learnt, fit_calibration, with_cascade
from .dataset_encoder import DatasetEncoder
from .encoded import EncodedExamples
from .hybrid import choose_mix
from .int8 import check_int8, record_int8
from .learnt import earlier_logits, without_contradicted
from .metrics import rank_labels
from .rulings import not_ruled
from .sampling import random_sample
from .text_blending import blend_texts

# How many held-out examples each step reads, at most. Chosen by hand: more would not change what it fits.
CALIBRATION_EXAMPLES = 2**15
MIX_EXAMPLES = 4096
BLEND_EXAMPLES = 2048
SEARCH_EXAMPLES = 2048
SEARCH_FEATURES = 4 * SEARCH_EXAMPLES
"""For a model that labels each position."""

LEAST_BEAM = 16
"""The narrowest fixed beam that finishing considers."""
CONFIDENCE = 0.95


@torch.no_grad()
def finish(
    model: MixedRadixNetwork,
    held_out: EncodedExamples | None,
    *,
    train: Examples | None = None,
    like: MixedRadixNetwork | None = None,
    evidence: Evidence | None = None,
    repeats: EncodedExamples | None = None,
    learnt: Tensor | None = None,
    tune_search: bool = True,
    calibrate: bool = True,
    int8: bool = False,
    confidence: float = CONFIDENCE,
    collator: Collator | None = None,
    batch_size: int = 32,
    least_beam: int = LEAST_BEAM,
) -> None:
    """Mix, blend, tune the search, calibrate and measure, as far as each applies. Call it on all processes.

    Args:
        held_out: Examples that training did not see. Without labels they only tune the search.
        train: The data set that the model has just been trained on. Only with it are n-grams mixed, and label texts
            blended. Without `held_out`, it tunes the search too.
        like, evidence: In place of `held_out`, for a model that has learnt every example: one that was trained alike
            and finished, whose mix, blend and search it takes; and the folds that calibrate it.
        repeats, confidence: As for `calibrate`.
        learnt: `[n]`: which held-out examples repeat a correction that was just learnt and recorded.
        int8: Check on `held_out` whether the backbone can be served in int8. A model that is, is always checked again.
        collator, batch_size: For reading `train`.
    """
    labels = None if held_out is None else held_out.labels
    if train is not None and model.ngrams and held_out is not None and labels is not None:
        choose_mix(model, *_subsample(MIX_EXAMPLES, held_out.features(model), labels))
    if like is not None and like.ngrams and model.ngrams:
        model.ngrams.mix.copy_(like.ngrams.mix)
    features = None if held_out is None else held_out.features(model)
    labelled = None if features is None or labels is None else (features, labels)
    encoder = DatasetEncoder(model, collator, batch_size, progress=False)

    if train is not None and blends_texts(model):
        sample = None if labelled is None else _subsample(BLEND_EXAMPLES, *labelled)
        blend_texts(encoder, train, sample, None if like is None else like.fitted.blend)
    if tune_search and has_search_to_tune(model):
        if like is not None and like.fitted.search is not None:
            model.head.scorer.state.declare(IndexState.FRESH, model.head.is_trained)
            record_search(model.head.scorer, like.fitted.search)
        else:
            _tune_search(encoder, features, train, least_beam)
    if calibrate and held_out is not None and labelled is not None:
        kept = not_ruled(model, held_out)
        unruled = held_out.sample(kept)
        fold = held_out_fold(model, unruled, labelled[0][kept], None if learnt is None else learnt[kept])
        evidence = Evidence([fold], _fold_of_repeats(model, repeats), unruled.independence)
    if evidence is not None:
        evidence = with_cascade(model, evidence)
        calibration = fit_calibration(model, evidence, confidence)
        model.record_metrics({**model.fitted.metrics, **evidence.rankings().metrics(calibration.levels)})
        if held_out is not None and (int8 or model.head.fitted.int8 is not None):
            record_int8(model, check_int8(model, held_out))


def blends_texts(model: MixedRadixNetwork) -> bool:
    return model.reads_label_texts and model.head.tree.rows.weight.requires_grad


def has_search_to_tune(model: MixedRadixNetwork) -> bool:
    return model.head.plan.routed and model.head.is_placed


def encode_held_out(
    model: MixedRadixNetwork,
    held_out: Examples | EncodedExamples,
    collator: Collator | None,
    batch_size: int,
    to_calibrate: bool = True,
) -> EncodedExamples:
    """Run the backbone over as many held-out examples as `finish` can use, unless that has been done."""
    if isinstance(held_out, EncodedExamples):
        return held_out
    if model.is_per_position:
        return EncodedExamples.of(model, held_out, collator, batch_size, sample=SEARCH_EXAMPLES, limit=SEARCH_FEATURES)
    count = CALIBRATION_EXAMPLES if to_calibrate else MIX_EXAMPLES
    return EncodedExamples.of(model, held_out, collator, batch_size, sample=count, limit=count)


def _subsample(count: int, *tensors: Tensor) -> tuple[Tensor, ...]:
    """Return the same `count` rows of each tensor, drawn at random; or all, if there are no more."""
    if len(tensors[0]) <= count:
        return tensors
    drawn = torch.randperm(len(tensors[0]), generator=torch.Generator().manual_seed(0))[:count]
    return tuple(tensor[drawn] for tensor in tensors)


def _tune_search(encoder: DatasetEncoder, features: Tensor | None, train: Examples | None, least_beam: int) -> None:
    model = encoder.model
    if features is not None:
        (features,) = _subsample(SEARCH_FEATURES if model.is_per_position else SEARCH_EXAMPLES, features)
        model.head.settle_beam(features, least=least_beam)
    elif train is not None and not is_read_once(train) and next(shuffled_rows(train, 1), None) is not None:
        # Training inputs are easy to route, so they can only show that a beam is too narrow.
        least = max(least_beam, model.head.plan.default_beam)
        settle_beam(model, train, encoder.collator, batch_size=encoder.batch_size, least=least)


def held_out_fold(
    model: MixedRadixNetwork, held_out: EncodedExamples, features: Tensor, learnt: Tensor | None = None
) -> Fold:
    """Return the examples and their `features` as a fold, which scores any corrections as before they were learnt."""
    labels = held_out.required_labels("held_out")
    earlier = earlier_logits(model, held_out.hashes, learnt)
    if earlier is not None:
        earlier = without_contradicted(earlier, rank_labels(model.head, features, labels))
    return _fold_of(model, features, labels, "held_out", earlier)


def _fold_of_repeats(model: MixedRadixNetwork, repeats: EncodedExamples | None) -> Fold | None:
    if repeats is None or not len(repeats):
        return None
    return _fold_of(model, repeats.features(model), repeats.required_labels("repeats"), "repeats")


def _fold_of(
    model: MixedRadixNetwork, features: Tensor, labels: Tensor, argument: str, earlier: EarlierLogits | None = None
) -> Fold:
    """Leave out the examples whose label is to be ignored. A multi-label example counts even if it has none."""
    kept = torch.arange(len(labels))
    if not model.head.plan.multi_label:
        kept = kept[labels[:, 0] != IGNORED]
    (kept,) = _subsample(CALIBRATION_EXAMPLES, kept)
    features = features[kept]
    labels = labels[kept]
    labels = labels.masked_fill(torch.isin(labels, model.removed_ids.cpu()), model.head.num_labels)  # It lacks those.
    if not len(labels):
        raise ValueError(f"every label of {argument} is {IGNORED}, so there is nothing to calibrate on")
    if not features.isfinite().all():
        raise ValueError(f"the model gives NaN or infinite features for {argument}, so it cannot be calibrated")
    if earlier is None or not earlier.is_learnt[kept].any():
        return Fold(model.head, features, labels)
    return Fold(model.head, features, labels, earlier.select(kept))


def calibrate(
    model: MixedRadixNetwork,
    held_out: Examples,
    data_collator: Collator | None = None,
    *,
    others: Examples | None = None,
    repeats: Examples | None = None,
    confidence: float = CONFIDENCE,
    batch_size: int = 32,
) -> Calibration:
    """Make a tree's scores true probabilities, and find the thresholds for `decide`. Both are saved.

    With several processes, call it on all of them.

    Args:
        held_out: Labelled examples that training did not see, drawn as new inputs will be. Any that `update` has
            learnt are scored as they were before.
        others: Examples from the same draw whose label the model lacks. Any label column is ignored.
        repeats: Labelled examples with inputs that training saw, if `held_out` has none and such will come. A promise
            must then hold both with and without them.
        confidence: The chance that a promised precision holds.
    """
    check_can_calibrate(model, confidence)
    encoded = encode_held_out(model, held_out, data_collator, batch_size)
    encoded.required_labels("held_out")
    check_not_learnt(model, encoded)
    if others is not None and row_count(others) != 0:
        # If the held-out examples were sampled, these are sampled at the same rate.
        share = min(1.0, CALIBRATION_EXAMPLES / (row_count(held_out) or 1))
        count = math.ceil(share * (row_count(others) or CALIBRATION_EXAMPLES))
        inputs = map(_without_labels, shuffled_rows(others, count))
        unknown = EncodedExamples.of(model, inputs, data_collator, batch_size)
        encoded = encoded.followed_by(unknown.with_labels(torch.full((len(unknown),), model.head.num_labels)))
    repeated = None
    if repeats is not None and row_count(repeats) != 0:
        repeated = encode_held_out(model, repeats, data_collator, batch_size)
    finish(model, encoded, repeats=repeated, tune_search=False, confidence=confidence)
    calibration = model.fitted.calibration
    assert calibration is not None
    return calibration


def _without_labels(item: Example) -> Example:
    if not isinstance(item, Mapping):  # Only its collator knows what it holds.
        return item
    return {name: value for name, value in item.items() if name not in LABEL_COLUMNS}


def settle_beam(
    model: MixedRadixNetwork,
    dataset: Examples,
    data_collator: Collator | None = None,
    *,
    batch_size: int = 32,
    agreement: float | None = None,
    least: int = 1,
) -> BeamReport:
    """Tune the search on inputs not used in training. `agreement` and `least` are as for the head's `settle_beam`."""
    encoder = DatasetEncoder(model, data_collator, batch_size, progress=False)
    features, _ = encoder.features(shuffled_rows(dataset, SEARCH_EXAMPLES), SEARCH_FEATURES)
    return model.head.settle_beam(features, agreement=agreement, least=least)


def blend_label_texts(
    model: MixedRadixNetwork,
    dataset: Examples,
    held_out: Examples | None = None,
    data_collator: Collator | None = None,
    *,
    batch_size: int = 32,
) -> None:
    """Put the labels' texts into the trained rows, as `MixedRadixTrainer` does after its last step.

    With several processes, call it on all of them.

    Args:
        dataset: The training set, which says how many examples each label had.
        held_out: Labelled examples that training did not see, on which the texts' share is chosen.
    """
    if not model.reads_label_texts:
        raise ValueError("blend_label_texts needs label_texts, and a new tree head that labels whole texts")
    encoder = DatasetEncoder(model, data_collator, batch_size, progress=False)
    sample = None if held_out is None else random_sample(encoder, held_out, BLEND_EXAMPLES, "held_out")
    blend_texts(encoder, dataset, sample)
