"""Finding a text's n-grams from its character ids, in plain torch, which runs on every device and exports.

An n-gram is known by its *key*: the sum of a random code for each of its characters and that character's place.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

PAD, SPACE, UNKNOWN = 0, 1, 2
"""Character ids. Padding reads as spaces, so neither its amount nor its side matters."""
LONGEST = 4
"""Characters in a character n-gram, counting the spaces around its word."""
WORD_PLACES = 16
"""The codes for a word's characters repeat after this many places."""
KEYS = 2**48
PAIR_FACTOR = 8191
BUCKET_SIZE = 8
WORD_WEIGHT = 0.5
"""The length of a text's word weights, where that of its character weights is 1."""


class Vocabulary(NamedTuple):
    codes: Tensor
    """`[characters, LONGEST + WORD_PLACES]`, below `KEYS`."""
    keys: Tensor
    """`[rows]`, in the order of their buckets. A key's bucket is its remainder by the number of buckets."""
    starts: Tensor
    """`[buckets + 1]`: each bucket's first row."""
    idf: Tensor
    """`[rows]`."""


def ngram_keys(ids: Tensor, codes: Tensor) -> tuple[Tensor, Tensor]:
    """Return the keys of the character n-grams of `[n, length]` ids, and of their words and word pairs; -1 is none."""
    padded = F.pad(ids.long().clamp_min(SPACE), (1, LONGEST), value=SPACE)
    shifted = [padded[:, place : place - LONGEST] for place in range(LONGEST)]
    letters = [part != SPACE for part in shifted]
    total, found = torch.zeros_like(shifted[0]), []
    for place, part in enumerate(shifted):
        total = total + codes[:, place][part]
        within_word = letters[0] | letters[place] if place < 2 else letters[1]
        for inner in letters[2:place]:
            within_word = within_word & inner
        found.append(torch.where(within_word, total % KEYS, -1))

    characters, letter, zeros = shifted[1], letters[1].long(), torch.zeros_like(total)
    at, first = torch.arange(total.shape[1], device=ids.device), (letters[1] & ~letters[0]).long()
    word = (first.cumsum(1) - 1).clamp_min(0)
    place_in_word = (at - zeros.scatter_add(1, word, at * first).gather(1, word)) % WORD_PLACES
    words = zeros.scatter_add(1, word, codes[characters, LONGEST + place_in_word] * letter) % KEYS
    pairs = (words * PAIR_FACTOR + F.pad(words, (0, 1))[:, 1:]) % KEYS
    count = first.sum(1, keepdim=True)
    return torch.cat(found, 1), torch.cat([words.where(at < count, -1), pairs.where(at + 1 < count, -1)], 1)


def without_repeats(values: Tensor) -> Tensor:
    """Return each row of `[n, m]` values sorted, with -1 in place of every repeat."""
    ordered = values.sort(1).values
    return ordered.where(ordered != F.pad(ordered, (1, 0), value=-1)[:, :-1], -1)


def _rows_of(keys: Tensor, vocabulary: Vocabulary) -> Tensor:
    first, rows = vocabulary.starts[keys % (len(vocabulary.starts) - 1)].long(), torch.full_like(keys, -1)
    # A compressed table keeps the low 32 bits. No key is -1, though its low bits may be.
    real, keys = keys >= 0, keys.to(vocabulary.keys.dtype)
    for step in range(BUCKET_SIZE):
        row = (first + step).clamp_max(len(vocabulary.keys) - 1)
        rows = row.where(vocabulary.keys[row] == keys, rows)
    return rows.where(real, -1)


def weighted_rows(ids: Tensor, vocabulary: Vocabulary) -> tuple[Tensor, Tensor]:
    """Return the `[n, m]` distinct rows of each text's known n-grams, and their fp32 weights; -1 is none, at 0."""
    rows, weights = [], []
    for keys, length in zip(ngram_keys(ids, vocabulary.codes), (1.0, WORD_WEIGHT), strict=True):
        rows.append(without_repeats(_rows_of(keys, vocabulary)))
        weights.append(length * F.normalize(vocabulary.idf[rows[-1].clamp_min(0)].float() * (rows[-1] >= 0), dim=1))
    return torch.cat(rows, 1), torch.cat(weights, 1)
