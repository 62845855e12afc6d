"""Finding the training examples whose label is likely to be wrong, from models that have not seen them."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import set_seed

from ..fitting.finishing import finish
from ..messages import option_name, worded
from .copies import originals
from .cross_fitting import Refitter
from .data import TrainingData
from .first_model import first_model, is_saved_model
from .fit import Labels, Texts, checked_data, restoring_random_state
from .held_out import HeldOut
from .options import NGRAMS, FitOptions
from .splitting import MIN_EXAMPLES, Ids, text_hashes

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
    model: str | None = None,
    seed: int = FitOptions.seed,
) -> Doubts:
    """Score how likely each label is to be wrong, and suggest one, as `hf-mixradix audit` does.

    Args:
        texts, labels, label_texts: As for `fit`, with one label a text.
        model: A backbone to read the texts beside n-grams, which finds more and takes longer. It is not fine-tuned.
    """
    data = checked_data(texts, labels, None, label_texts, None)
    with restoring_random_state():
        return doubts_of(data, out_of_fold(data, FitOptions(model=model, seed=seed)))


def doubts_of(data: TrainingData, blocks: Iterator[ScoredBlock]) -> Doubts:
    """Weigh each label's probability against the chance that a slip gave that label."""
    names = data.label_names
    ids = {name: label for label, name in enumerate(names)}
    log_slip = math.log(WRONG_SHARE / (1 - WRONG_SHARE) / len(names))
    doubts = Doubts([None] * len(data.train), np.zeros(len(data.train)))
    for indices, log_probs, is_readable in blocks:
        own = torch.tensor([ids[str(label)] for label in data.train.take(indices).labels])
        doubts.scores[indices] = (log_slip - log_probs.gather(1, own[:, None])[:, 0].double()).sigmoid().numpy()
        for index, label in zip(indices[is_readable.numpy()], log_probs.argmax(1)[is_readable].tolist(), strict=True):
            doubts.suggestions[index] = names[label]
    return doubts


def out_of_fold(data: TrainingData, options: FitOptions) -> Iterator[ScoredBlock]:
    """Score every example with a calibrated model that was trained on the other folds."""
    _check(data, options)
    has_backbone = options.model not in (None, NGRAMS)
    options = replace(options, model=options.model or NGRAMS, freeze_backbone=has_backbone)
    is_hybrid = has_backbone and not data.are_images
    set_seed(options.seed)
    refitter = Refitter(first_model(options, data), options, data, is_hybrid)
    sources = originals(data.train, text_hashes(data.train))  # Copies are held out together.
    folds = np.random.default_rng(options.seed).permutation(sources.max() + 1)[sources] % FOLDS
    block_size = max(1, MAX_LOGITS // len(data.label_names))
    for fold in range(FOLDS):
        held_out = HeldOut(data.train.filter(folds == fold))
        model = refitter.trained(folds != fold, is_hybrid, f"Fold {fold + 1} of {FOLDS}", held_out)
        encoded = held_out.encoded(model)
        finish(model, encoded, tune_search=False)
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
