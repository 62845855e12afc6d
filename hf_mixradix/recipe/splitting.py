"""Choosing the held-out examples, so that they are new to the model and no label is left short of training data."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ..tables.examples import Examples

# Chosen by hand.
HELD_OUT_SHARE = 0.1
MAX_HELD_OUT = 5000
MAX_REPEATS = 20_000
MIN_EXAMPLES = 50
"""Nothing is held out of fewer."""
KEPT_TEXTS = 2
"""The distinct texts that each label keeps for training."""

Ids = NDArray[np.int64]


def normalised(text: str) -> str:
    """Texts that differ only in case, spacing or closing punctuation count as repeats."""
    return " ".join(text.casefold().split()).rstrip(".!? ")


def _image_digest(path: str) -> bytes:
    return hashlib.sha256(Path(path).read_bytes()).digest()


def _hashes(examples: Examples) -> Ids:
    """Return `[examples]` numbers that repeats share. They differ between processes, so they must order nothing."""
    key = _image_digest if examples.are_images else normalised
    keys: Iterable[object] = map(key, examples.texts)
    return np.fromiter(map(hash, keys), np.int64, len(examples))


def count_distinct(examples: Examples) -> int:
    return len(np.unique(_hashes(examples)))


def count_repeated(examples: Examples, others: Examples) -> int:
    """Return how many of the examples repeat a text of `others`."""
    return int(np.isin(_hashes(examples), _hashes(others)).sum())


def hold_out(examples: Examples, seed: int, at_random: bool = False) -> tuple[Examples, Examples]:
    """Return the training examples, and one example of each text that was taken out of them with all its repeats.

    The split is stratified by label. In multi-label data, though, most examples have a rare label, and sparing those
    would leave a sample unlike new inputs. So there, and with `at_random`, the texts are drawn at random, but from the
    least repeated: a common text must be learnt.
    """
    if len(examples) < MIN_EXAMPLES:
        return examples, examples.take([])
    text_ids, representatives = _distinct_texts(examples, seed)
    num_texts = len(representatives)
    share = min(HELD_OUT_SHARE, MAX_HELD_OUT / num_texts)
    if at_random or examples.multi_label:
        rarest_first = np.bincount(text_ids).argsort(kind="stable")
        held_texts = rarest_first[: round(share * num_texts)]
    else:
        held_texts = _stratified_texts(_label_ids(examples), text_ids, representatives, share)
    is_training = ~np.isin(text_ids, held_texts)
    is_held_out = np.zeros(len(examples), bool)
    is_held_out[representatives[held_texts]] = True
    return examples.filter(is_training), examples.filter(is_held_out)


def sample_of_repeats(train: Examples, num_held_out: int, seed: int) -> Examples:
    """Return examples that repeat a training text: as many as the data's own mix has for `num_held_out` new texts."""
    _, first_occurrences = np.unique(_hashes(train), return_index=True)
    repeats = np.delete(np.arange(len(train)), first_occurrences)
    count = num_held_out * len(repeats) // max(1, len(first_occurrences))
    shuffled = np.random.default_rng(seed).permutation(repeats)
    return train.take(shuffled[: min(MAX_REPEATS, count)])


def _distinct_texts(examples: Examples, seed: int) -> tuple[Ids, Ids]:
    """Number the distinct texts in a random order.

    Returns:
        `[examples]` text ids, and for each text the index of a random one of its examples, `[texts]`.
    """
    shuffled = np.random.default_rng(seed).permutation(len(examples))
    _, first_positions, hash_ranks = np.unique(_hashes(examples)[shuffled], return_index=True, return_inverse=True)
    # Number them by first appearance in the shuffle, which unlike their hashes is the same in every process.
    appearance_ranks = first_positions.argsort().argsort()
    text_ids = np.empty_like(shuffled)
    text_ids[shuffled] = appearance_ranks[hash_ranks]
    return text_ids, shuffled[np.sort(first_positions)]


def _label_ids(examples: Examples) -> Ids:
    """Return `[examples]` ids of single labels, numbered by first appearance."""
    chunks = examples.table["label"].dictionary_encode().chunks
    return np.concatenate([chunk.indices.to_numpy() for chunk in chunks])


def _stratified_texts(label_ids: Ids, text_ids: Ids, representatives: Ids, share: float) -> Ids:
    """Return the texts to hold out. Each label gives up `share` of its texts, and its rarest: new texts are like those.

    Args:
        label_ids, text_ids: `[examples]`.
        representatives: `[texts]`, the example that stands for each.
    """
    num_labels = label_ids.max() + 1
    # The distinct (text, label) pairs, sorted by text. A text may come with several labels.
    pair_texts, pair_labels = np.divmod(np.unique(text_ids * num_labels + label_ids), num_labels)
    texts_per_label = np.bincount(pair_labels)
    spare = np.minimum(np.ceil(HELD_OUT_SHARE * texts_per_label), texts_per_label - KEPT_TEXTS)

    held = []
    for text in _candidates(label_ids[representatives], np.bincount(text_ids), spare > 0, share):
        start, end = pair_texts.searchsorted([text, text + 1])
        its_labels = pair_labels[start:end]
        if (spare[its_labels] > 0).all():
            spare[its_labels] -= 1
            held.append(text)
    return np.array(held, np.int64)


def _candidates(text_labels: Ids, frequencies: Ids, can_spare: NDArray[np.bool_], share: float) -> Ids:
    """Return the rarest `share` of each label's texts.

    Args:
        text_labels, frequencies: `[texts]`, each text's label and its number of examples.
        can_spare: `[labels]`.
    """
    sizes = np.bincount(text_labels, minlength=len(can_spare))
    # Rounding the running total lets labels that are too small for a whole text take turns.
    running_total = np.floor(0.5 + share * np.cumsum(np.where(can_spare, sizes, 0)))
    quotas = np.diff(running_total, prepend=0)
    ordered = np.lexsort((frequencies, text_labels))
    ordered_labels = text_labels[ordered]
    label_starts = np.cumsum(sizes) - sizes
    ranks_in_label = np.arange(len(ordered)) - label_starts[ordered_labels]
    return ordered[ranks_in_label < quotas[ordered_labels]]
