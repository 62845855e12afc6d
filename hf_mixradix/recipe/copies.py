"""Telling examples that someone copied from texts that repeat by themselves.

A text that recurs will recur again, so it may be scored by a model that has learnt it. A copy may not.
"""

import math

import numpy as np

from ..fitting.repeats import MIN_TEXTS, STANDARD_ERRORS, has_copies, least_copies, occurrences
from ..tables.examples import Examples
from .splitting import MIN_EXAMPLES, Ids, Mask, text_hashes

# Chosen by hand. They find no copies in banking77, onet, icd10cm, geonames or wordnet, nor in the long tails and heavy
# repeats that `benchmarks.promises` draws from those.
FLOOR_RATIO = 4
"""In a long tail, the lowest count is shared by fewer than this many times the labels that a somewhat higher one is."""
FEW_REPEATED = 0.1
"""Labels with a smaller share of repeated texts were not oversampled."""
PEAK_RATIO = 2
"""A count is a peak if it passes its bound by this factor. A list of all texts, joined to real traffic, stays below."""


def originals(examples: Examples, hashes: Ids) -> Ids:
    """Return `[examples]` numbers from 0, which an example shares with the copies that were made of it."""
    _, firsts, texts, repeats = np.unique(hashes, return_index=True, return_inverse=True, return_counts=True)
    if len(repeats) < MIN_EXAMPLES or repeats.max() == 1:
        return np.arange(len(hashes))
    copies = _copies_by_text(_label_numbers(examples), firsts, repeats)
    if copies.max() == 1:
        return np.arange(len(hashes))
    return np.unique(firsts[texts] * len(texts) + occurrences(hashes) // copies[texts], return_inverse=True)[1]


def _label_numbers(examples: Examples) -> Ids:
    """Number the examples' labels, or their sets of labels, from 0."""
    keys = (label if isinstance(label, str) else frozenset(label) for label in examples.labels)
    numbers: dict[object, int] = {}
    return np.fromiter((numbers.setdefault(key, len(numbers)) for key in keys), np.int64, len(examples))


def _copies_by_text(labels: Ids, firsts: Ids, repeats: Ids) -> Ids:
    """Return `[texts]`: how many of a text's examples stand for one original.

    Args:
        labels: `[examples]`, from `_label_numbers`.
        firsts, repeats: `[texts]`: each one's first example, and its number of examples.
    """
    sizes = np.bincount(labels)
    labels_of_texts = labels[firsts]
    text_counts = np.bincount(labels_of_texts, minlength=len(sizes))
    repeated_counts = np.bincount(labels_of_texts[repeats > 1], minlength=len(sizes))

    # Among natural repeats some texts come once, so their counts have no common factor.
    factors = np.zeros_like(sizes)
    np.gcd.at(factors, labels_of_texts, repeats)
    factors = np.where(text_counts >= MIN_TEXTS, factors, np.gcd.reduce(repeats))
    copies = factors[labels_of_texts]
    is_oversampled = _is_at_floor(sizes) | _is_rare_and_repeated(text_counts, repeated_counts)
    is_one_original = is_oversampled[labels_of_texts] | _is_at_peak(np.maximum(1, repeats // copies))
    return np.where(is_one_original, repeats, copies)


def _is_at_peak(repeats: Ids) -> Mask:
    """Return the texts whose count is too common beside the counts next to it, as two is where two exports overlap.

    If texts arrive independently, at whatever rates, the numbers `f[k]` of those that come `k` times follow a mixture
    of Poisson distributions, for which `f[k] ** 2 <= (k + 1) / k * f[k - 1] * f[k + 1]`.
    """
    roots = np.sqrt(np.bincount(repeats, minlength=repeats.max() + 2))
    margin = STANDARD_ERRORS / 2  # The root of a count has a standard error of a half.
    least = np.maximum(0, roots - margin) ** 2
    most = (roots + margin) ** 2
    bounds = (repeats + 1) / repeats * most[repeats - 1] * most[repeats + 1]
    return (repeats > 1) & (least[repeats] ** 2 > PEAK_RATIO * bounds)


def _is_at_floor(sizes: Ids) -> Mask:
    """Return which labels were filled up to a least number of examples, given `[labels]` such numbers."""
    floor = sizes.min()
    is_at_floor = sizes == floor
    expected = FLOOR_RATIO * np.count_nonzero((floor < sizes) & (sizes <= 2 * floor)) / floor
    is_crowded = is_at_floor.sum() > max(2, expected + STANDARD_ERRORS * math.sqrt(expected))
    return is_at_floor & (is_crowded or is_at_floor.all())


def _is_rare_and_repeated(text_counts: Ids, repeated_counts: Ids) -> Mask:
    """Return the labels with the fewest texts, if most of those texts repeat while hardly any others do."""
    most_texts = text_counts[2 * repeated_counts > text_counts].max(initial=0)
    is_rare = text_counts <= most_texts
    rare_repeated = repeated_counts[is_rare].sum()
    other_texts = text_counts[~is_rare].sum()
    mostly_repeat = rare_repeated >= MIN_TEXTS and 2 * rare_repeated > text_counts[is_rare].sum()
    others_do_not = other_texts >= MIN_EXAMPLES and repeated_counts[~is_rare].sum() < FEW_REPEATED * other_texts
    return is_rare & (mostly_repeat and others_do_not)


def copied_to(validation: Examples, train: Examples) -> Mask:
    """Return `[train]`: the examples that validation has copies of. There are none if its repeats look natural."""
    import pyarrow as pa  # It takes longer to import than the command's help may.

    own = text_hashes(train)
    theirs = text_hashes(validation)
    is_copied = np.zeros(len(train), bool)
    least = least_copies(len(validation))
    if np.isin(theirs, own).sum() < least:
        return is_copied

    # The examples may have been oversampled, and then split.
    both = Examples(pa.concat_tables([train.table, validation.table]))
    own_sources, their_sources = np.split(originals(both, np.concatenate([own, theirs])), [len(train)])
    if np.isin(their_sources, own_sources).sum() >= least:
        is_copied |= np.isin(own_sources, their_sources)

    # Copies within the training examples would make any number of repeats look natural, so each original counts once.
    sources = originals(train, own)
    distinct = own[np.unique(sources, return_index=True)[1]]
    if has_copies(theirs, distinct):
        ordered = np.sort(theirs)
        their_counts = np.searchsorted(ordered, distinct, "right") - np.searchsorted(ordered, distinct)
        is_copied |= (occurrences(distinct) < their_counts)[sources]
    return is_copied
