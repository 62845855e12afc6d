"""Choosing the rows that measure a model, so that they are new to it and no label misses them much."""

import hashlib
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..tables.examples import Examples
from ..tables.reading import Row

SHARE = 0.1
MOST_HELD = 5000
MOST_REPEATS = 20_000
LEAST_ROWS = 50
KEPT_TEXTS = 2
"""For each label."""


def text_key(row: Row) -> str:
    """Texts that differ only in case, spacing or closing punctuation are repeats."""
    return " ".join(row.text.casefold().split()).rstrip(".!? ")


def _keys(examples: Examples) -> NDArray[np.int64]:
    """Return a number for each row that its repeats share. It differs between processes, so it must order nothing."""

    def image_key(row: Row) -> bytes:
        return hashlib.sha256(Path(row.text).read_bytes()).digest()

    keys: Any = map(image_key if examples.are_images else text_key, examples)
    return np.fromiter(map(hash, keys), np.int64, len(examples))


def repeated_rows(examples: Examples, others: Examples) -> int:
    return int(np.isin(_keys(examples), _keys(others)).sum())


def hold_out(examples: Examples, seed: int, at_random: bool = False) -> tuple[Examples, Examples]:
    """Return the training rows, and one row for each text that was taken out of them with all its repeats.

    With several labels a row, most rows have a rare one, and sparing those would leave rows unlike new ones. So these
    texts are drawn at random, as they are with `at_random`, but from the least repeated: a common one must be learnt.
    """
    if len(examples) < LEAST_ROWS:
        return examples, examples.take([])
    text_of, row_of = _texts(examples, seed)
    share = min(SHARE, MOST_HELD / len(row_of))
    if at_random or examples.multi_label:
        held = np.bincount(text_of).argsort(kind="stable")[: round(share * len(row_of))]
    else:
        chunks = examples.table["label"].dictionary_encode().chunks
        held = _by_label(np.concatenate([chunk.indices.to_numpy() for chunk in chunks]), text_of, row_of, share)
    # Taking rows by their indices would first join the table's pieces, in one more copy.
    others = np.ones(len(examples), bool)
    others[row_of[held]] = False
    return examples.without(np.isin(text_of, held)), examples.without(others)


def sample_of_repeats(train: Examples, held: int, seed: int) -> Examples:
    """Return rows that repeat a training text: as many as would come with `held` new texts, in the file's own mix."""
    _, firsts = np.unique(_keys(train), return_index=True)
    repeats = np.random.default_rng(abs(seed)).permutation(np.delete(np.arange(len(train)), firsts))
    return train.take(repeats[: min(MOST_REPEATS, held * len(repeats) // max(1, len(firsts)))])


def _texts(examples: Examples, seed: int) -> tuple[NDArray[Any], NDArray[Any]]:
    """Number the different texts at random. Return each row's text, and a random row of each text."""
    order = np.random.default_rng(abs(seed)).permutation(len(examples))
    _, firsts, found = np.unique(_keys(examples)[order], return_index=True, return_inverse=True)
    text_of = np.empty_like(order)
    text_of[order] = firsts.argsort().argsort()[found]
    return text_of, order[np.sort(firsts)]


def _by_label(labels: NDArray[Any], text_of: NDArray[Any], row_of: NDArray[Any], share: float) -> NDArray[Any]:
    """Return the texts to hold. Each label gives up its own share, and its rarest: new texts are like those.

    Args:
        labels, text_of: `[rows]` ids.
        row_of: `[texts]`, the row that stands for each.
    """
    count = labels.max() + 1
    pair_texts, pair_labels = np.divmod(np.unique(text_of * count + labels), count)
    texts = np.bincount(pair_labels)
    spare = np.minimum(np.ceil(SHARE * texts), texts - KEPT_TEXTS)
    owners = labels[row_of]
    owned = np.bincount(owners, minlength=count)
    wanted = np.diff(np.floor(0.5 + share * np.cumsum(owned * (spare > 0))), prepend=0)
    ranked = np.lexsort((np.bincount(text_of), owners))
    ranks = np.arange(len(ranked)) - (np.cumsum(owned) - owned)[owners[ranked]]
    held = []
    for text in ranked[ranks < wanted[owners[ranked]]]:
        its = pair_labels[slice(*pair_texts.searchsorted([text, text + 1]))]
        if (spare[its] > 0).all():
            spare[its] -= 1
            held.append(text)
    return np.array(held, np.int64)
