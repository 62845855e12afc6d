"""Finding the training examples whose label is likely to be wrong, from models that have not seen them."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import set_seed

from ..codes.taxonomy import ancestors
from ..fitting.finishing import finish
from ..messages import option_name, worded
from ..tables.examples import Examples
from .copies import originals
from .cross_fitting import Refitter
from .data import TrainingData
from .first_model import first_model, is_saved_model
from .fit import Labels, Texts, checked_data, restoring_random_state
from .held_out import HeldOut
from .inputs import read_examples
from .options import NGRAMS, FitOptions
from .splitting import MIN_EXAMPLES, Ids, text_hashes
from .trial import default_backbone

# Chosen by hand.
FOLDS = 5
WRONG_SHARE = 0.05
"""The share of wrong labels that a score assumes. The order does not depend on it."""
MAX_LOGITS = 2**24
"""The examples that are scored at once have at most so many between them."""


class Doubts(NamedTuple):
    """For each example, in order."""

    suggestions: list[str | None]
    """The likeliest label, which may be its own; None for a text with no known n-gram."""
    scores: NDArray[np.float64]
    """From 0 to 1: how likely its own label is to be wrong."""


class ScoredBlock(NamedTuple):
    indices: Ids
    log_probs: Tensor
    """`[n, labels]`, from a model that has not learnt these examples."""
    is_readable: Tensor


def audit(
    texts: Texts,
    labels: Labels,
    *,
    label_texts: Mapping[str, str] | None = None,
    label_parents: Mapping[str, str | None] | None = None,
    model: str | None = None,
    seed: int = FitOptions.seed,
) -> Doubts:
    """Score how likely each label is to be wrong, and suggest one, as `hf-mixradix audit` does.

    Args:
        texts, labels, label_texts, label_parents: As for `fit`, with one label a text.
        model: The frozen backbone that reads the texts beside n-grams; by default one for their language. "ngrams"
            is quicker and needs no download, but finds less.
    """
    examples = read_examples(texts, labels).examples
    inputs = map(Path, examples.texts) if examples.are_images else examples.texts
    data = checked_data(list(inputs), list(examples.labels), None, label_texts, label_parents)
    with restoring_random_state():
        return doubts_of(examples, data, out_of_fold(examples, data, FitOptions(model=model, seed=seed)))


def doubts_of(examples: Examples, data: TrainingData, blocks: Iterator[ScoredBlock]) -> Doubts:
    """Weigh the probability of each example's label, or of its group, against the chance that a slip gave that."""
    names = data.label_names
    members = {name: [label] for label, name in enumerate(names)}
    groups = examples.counts().keys() - members.keys()
    for label, name in enumerate(names):
        for group in groups.intersection(ancestors(name, data.label_parents or {})):
            members.setdefault(group, []).append(label)
    log_slip = math.log(WRONG_SHARE / (1 - WRONG_SHARE) / len(names))
    doubts = Doubts([None] * len(examples), np.zeros(len(examples)))
    for indices, log_probs, is_readable in blocks:
        own = [members[str(code)] for code in examples.take(indices).labels]
        means = [
            np.logaddexp.reduce(row[ids]) - math.log(len(ids)) for row, ids in zip(log_probs.numpy(), own, strict=True)
        ]
        doubts.scores[indices] = (log_slip - torch.tensor(means, dtype=torch.float64)).sigmoid().numpy()
        for index, label in zip(indices[is_readable.numpy()], log_probs.argmax(1)[is_readable].tolist(), strict=True):
            doubts.suggestions[index] = names[label]
    return doubts


def out_of_fold(examples: Examples, data: TrainingData, options: FitOptions) -> Iterator[ScoredBlock]:
    """Score every example with a calibrated model that was trained on the other folds.

    Args:
        data: Made from the examples. Those that it has as `grouped` are scored, and not learnt.
    """
    _check(data, options)
    has_backbone = options.model != NGRAMS
    options = replace(options, model=options.model or default_backbone(data), freeze_backbone=has_backbone)
    is_hybrid = has_backbone and not data.are_images
    set_seed(options.seed)
    refitter = Refitter(first_model(options, data), options, data, is_hybrid)
    is_coded = examples.has_label_in(data.label_names)
    sources = originals(examples, text_hashes(examples))  # Copies are held out together.
    folds = np.random.default_rng(options.seed).permutation(sources.max() + 1)[sources] % FOLDS
    block_size = max(1, MAX_LOGITS // len(data.label_names))
    for fold in range(FOLDS):
        held_out = HeldOut(examples.filter(folds == fold))
        model = refitter.trained(folds[is_coded] != fold, is_hybrid, f"Fold {fold + 1} of {FOLDS}", held_out)
        encoded = held_out.encoded(model)
        finish(model, encoded.select(torch.from_numpy(is_coded[folds == fold])), tune_search=False)
        all_indices = torch.from_numpy(np.flatnonzero(folds == fold))
        blocks = zip(all_indices.split(block_size), encoded.features(model).split(block_size), strict=True)
        for indices, features in blocks:
            with torch.no_grad():
                log_probs = model.head.log_probs(features.to(model.head.device)).cpu()
            yield ScoredBlock(indices.numpy(), log_probs, features.any(1))


def _check(data: TrainingData, options: FitOptions) -> None:
    items = worded("examples", "rows")
    if data.multi_label:
        raise ValueError(f"an audit needs one label each, but these {items} have several")
    if len(data.train) < MIN_EXAMPLES:
        raise ValueError(f"an audit needs at least {MIN_EXAMPLES} {items}, but there are {len(data.train)}")
    if options.model is not None and is_saved_model(options.model):
        raise ValueError(f"{option_name('model')} is a trained model, which may have learnt these; name its backbone")
