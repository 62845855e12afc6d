"""Counting repeated inputs by their hashes. Nothing here needs torch."""

import math

import numpy as np
from numpy.typing import NDArray

# Chosen by hand. They find no copies in banking77, onet, icd10cm, geonames or wordnet, nor in the long tails and heavy
# repeats that `benchmarks.promises` draws from those.
STANDARD_ERRORS = 3
"""A count within this many of what chance would give is put down to chance."""
MIN_TEXTS = 10
"""Fewer texts show no pattern."""
MIN_COPIED_SHARE = 0.02
"""Fewer copies among the validation examples hardly raise the accuracy."""

Hashes = NDArray[np.int64]
"""`[examples]` numbers that repeats share."""


def distinct_share(hashes: Hashes) -> float:
    """Return the share of the examples that a promise counts as independent draws."""
    return len(np.unique(hashes)) / max(1, len(hashes))


def occurrences(hashes: Hashes) -> NDArray[np.int64]:
    """Return, for each entry, how many equal ones come before it."""
    order = np.argsort(hashes, kind="stable")
    earlier = np.empty_like(order)
    earlier[order] = np.arange(len(order)) - np.searchsorted(hashes[order], hashes[order])
    return earlier


def least_copies(sample_size: int) -> float:
    """Return how many of a held-out sample must be copies for that to matter."""
    return max(MIN_TEXTS, MIN_COPIED_SHARE * sample_size)


def has_copies(theirs: Hashes, own: Hashes) -> bool:
    """Whether a held-out sample repeats the training examples, `own`, more often than chance explains."""
    return _lacks_new_texts(theirs, own) and not _repeats_itself_more(theirs, own)


def _lacks_new_texts(theirs: Hashes, own: Hashes) -> bool:
    """Whether a sample has fewer new texts than the Good-Turing estimate: the share of `own` that come only once."""
    chance = np.count_nonzero(np.unique(own, return_counts=True)[1] == 1) / len(own)
    missing = chance * len(theirs) - np.count_nonzero(~np.isin(theirs, own))
    # A text that comes twice adds two to the count or none, which can double the variance.
    variance = 2 * len(theirs) * chance * (1 - chance) * (1 + len(theirs) / len(own))
    return bool(missing > max(least_copies(len(theirs)), STANDARD_ERRORS * math.sqrt(variance)))


def _repeats_itself_more(theirs: Hashes, own: Hashes) -> bool:
    """Whether a sample has more repeats than as many of `own` do, as real traffic has beside a deduplicated file."""
    size = min(len(theirs), len(own))
    random = np.random.default_rng(0)
    their_repeats, own_repeats = (size - len(np.unique(random.choice(each, size, False))) for each in (theirs, own))
    is_repeated_file = np.gcd.reduce(np.unique(theirs, return_counts=True)[1]) > 1
    return not is_repeated_file and their_repeats - own_repeats > STANDARD_ERRORS * math.sqrt(
        their_repeats + own_repeats
    )
