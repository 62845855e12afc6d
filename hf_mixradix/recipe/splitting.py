"""Splitting examples: into the folds that measure a model, and by their texts for the trial."""

import hashlib
import math
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ..tables.examples import Examples

MIN_EXAMPLES = 50
"""Fewer are not measured."""

# Chosen by hand, so that a fold's model is about a point behind the final one, and sampling adds less than that.
# `benchmarks.promises` measures the outcome.
FOLD_SHARE = 1 / 8
MAX_FOLD_SIZE = 8000
ENOUGH_MEASURED = 3500
"""No more folds are trained once they hold this many examples."""
SINGLE_FOLD_SHARE = 1 / 5
SINGLE_FOLD_SIZE = 1000
"""Where only one fold can be afforded, it grows towards this size, up to that share."""
TRIAL_SHARE = 0.1

Ids = NDArray[np.int64]
Mask = NDArray[np.bool_]


def normalised(text: str) -> str:
    """Texts that differ only in case, spacing or closing punctuation count as repeats."""
    return " ".join(text.casefold().split()).rstrip(".!? ")


def _image_digest(path: str) -> bytes:
    return hashlib.sha256(Path(path).read_bytes()).digest()


def text_hashes(examples: Examples) -> Ids:
    """Return `[examples]` numbers that repeats share. They differ between processes, so they must order nothing."""
    key = _image_digest if examples.are_images else normalised
    keys: Iterable[object] = map(key, examples.texts)
    return np.fromiter(map(hash, keys), np.int64, len(examples))


def count_repeated(examples: Examples, others: Examples) -> int:
    """Return how many of the examples repeat a text of `others`."""
    return int(np.isin(text_hashes(examples), text_hashes(others)).sum())


def folds(count: int, seed: int, single: bool = False) -> list[Mask]:
    """Return disjoint `[count]` masks of the examples that each fold holds out.

    They are drawn at random, whatever their labels and repeats, so that a fold is like the examples that will arrive.
    """
    size = min(MAX_FOLD_SIZE, math.ceil(FOLD_SHARE * count))
    if single:
        size = max(size, min(SINGLE_FOLD_SIZE, math.ceil(SINGLE_FOLD_SHARE * count)))
    places = np.random.default_rng(seed).permutation(count)
    starts = [0] if single else range(0, min(count, ENOUGH_MEASURED), size)
    return [(start <= places) & (places < start + size) for start in starts]


def hold_out_texts(examples: Examples, seed: int) -> tuple[Examples, Examples]:
    """Return the examples without a tenth of their texts, and one example of each of those. The rarest go first."""
    shuffled = np.random.default_rng(seed).permutation(len(examples))
    hashes = text_hashes(examples)
    _, first_places, repeats = np.unique(hashes[shuffled], return_index=True, return_counts=True)
    rarest_first = first_places[np.lexsort((first_places, repeats))]
    held = shuffled[rarest_first[: math.ceil(TRIAL_SHARE * len(rarest_first))]]
    return examples.filter(~np.isin(hashes, hashes[held])), examples.take(np.sort(held))
