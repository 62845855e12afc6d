"""TF-IDF n-gram features from character ids, in plain torch, which runs on every device and exports.

The features are character n-grams within a word, words, and pairs of adjacent words. Each is identified by its *key*,
a tabulation hash: the sum of one random code for each (character, position). A hash table maps a key to its row in the
embedding table.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

# Saved models depend on all of these.
PAD = 0
"""The id of padding. It is read as a space, so neither its amount nor its side matters."""
SPACE = 1
UNKNOWN = 2
LONGEST = 4
"""The length of the longest character n-gram, counting the spaces around its word."""
WORD_PLACES = 16
"""A word's hash has codes for this many positions, and reuses them in longer words."""
KEYS = 2**48
"""The modulus of the hash."""
PAIR_FACTOR = 8191
"""A word pair's key is `first * PAIR_FACTOR + second`."""
BUCKET_SIZE = 8
"""The most keys in one bucket of the hash table."""
WORD_WEIGHT = 0.5
"""The L2 norm of a text's word and word-pair weights. That of its character n-gram weights is 1. Chosen by hand."""

LIMB = 2**16
"""A code has three limbs, or digits in this base. Those of a word of 32,768 letters still add up within 32 bits."""


class Vocabulary(NamedTuple):
    """The hash function, and the hash table of the known n-grams."""

    codes: Tensor
    """`[characters, LONGEST + WORD_PLACES]` random codes below `KEYS`: for character n-grams first, then for words."""
    keys: Tensor
    """`[rows]`, sorted by bucket. A key's bucket is `key % buckets`."""
    starts: Tensor
    """`[buckets + 1]`: each bucket's first row."""
    idf: Tensor
    """`[rows]` inverse document frequencies."""


def weighted_rows(ids: Tensor, vocabulary: Vocabulary) -> tuple[Tensor, Tensor]:
    """Return the `[n, m]` distinct rows of the known n-grams in `[n, length]` character ids, and their fp32 weights.

    Padding has the row -1 and the weight 0.
    """
    character_keys, word_keys = ngram_keys(ids, vocabulary.codes)
    character_rows, character_weights = _rows_and_unit_weights(character_keys, vocabulary)
    word_rows, word_weights = _rows_and_unit_weights(word_keys, vocabulary)
    rows = torch.cat([character_rows, word_rows], 1)
    weights = torch.cat([character_weights, WORD_WEIGHT * word_weights], 1)
    return rows, weights


def _rows_and_unit_weights(keys: Tensor, vocabulary: Vocabulary) -> tuple[Tensor, Tensor]:
    rows = without_repeats(_look_up(keys, vocabulary))
    idf = vocabulary.idf[rows.clamp_min(0)].float().masked_fill(rows < 0, 0)
    return rows, F.normalize(idf, dim=1)


def _look_up(keys: Tensor, vocabulary: Vocabulary) -> Tensor:
    """Return the row of each key, or -1 if it is unknown or padding."""
    num_buckets = len(vocabulary.starts) - 1
    bucket_starts = vocabulary.starts[keys % num_buckets].long()
    # A compressed table keeps only a key's low 32 bits. Those may equal the padding's -1, so padding is noted first.
    is_key = keys >= 0
    keys = keys.to(vocabulary.keys.dtype)
    rows = torch.full_like(bucket_starts, -1)
    for probe in range(BUCKET_SIZE):
        candidates = (bucket_starts + probe).clamp_max(len(vocabulary.keys) - 1)
        rows = candidates.where(_take(vocabulary.keys, candidates) == keys, rows)
    return rows.where(is_key, -1)


def _take(values: Tensor, indices: Tensor) -> Tensor:
    """Return `values[indices]`, by the operator that ONNX Runtime does soonest."""
    return values.gather(0, indices.flatten()).view_as(indices)


def without_repeats(values: Tensor) -> Tensor:
    """Sort each example's `[n, m]` values, and replace every repeat by -1."""
    ordered = values.sort(1).values
    previous = F.pad(ordered, (1, 0), value=-1)[:, :-1]
    return ordered.where(ordered != previous, -1)


def ngram_keys(ids: Tensor, codes: Tensor) -> tuple[Tensor, Tensor]:
    """Hash `[n, length]` character ids.

    Returns:
        The keys of the character n-grams, and those of the words and word pairs. Each is `[n, m]`, padded with -1.
    """
    padded = F.pad(ids.long().clamp_min(SPACE), (1, LONGEST), value=SPACE)
    # `shifted[offset][:, start]` is the character at `offset` in the n-gram that begins at `start`.
    shifted = [padded[:, offset : offset - LONGEST] for offset in range(LONGEST)]
    is_letter = [characters != SPACE for characters in shifted]
    return _character_keys(shifted, is_letter, codes), _word_keys(shifted[1], is_letter[1], is_letter[0], codes)


def _character_keys(shifted: list[Tensor], is_letter: list[Tensor], codes: Tensor) -> Tensor:
    """Return the keys of the n-grams of every length that have a letter, and no space but at their ends."""
    hashes = torch.zeros_like(shifted[0])
    keys = []
    for last, characters in enumerate(shifted):
        hashes = hashes + codes[:, last][characters]
        if last < 2:
            within_word = is_letter[0] | is_letter[last]
        else:
            within_word = is_letter[1]
            for inner in is_letter[2:last]:
                within_word = within_word & inner
        keys.append(torch.where(within_word, hashes % KEYS, -1))
    return torch.cat(keys, 1)


def _word_keys(characters: Tensor, is_letter: Tensor, follows_letter: Tensor, codes: Tensor) -> Tensor:
    """Return the keys of the words, and after them those of the pairs of adjacent words."""
    zeros = torch.zeros_like(characters)
    positions = torch.arange(characters.shape[1], device=characters.device)
    starts_word = (is_letter & ~follows_letter).long()
    word_index = (starts_word.cumsum(1) - 1).clamp_min(0)
    word_starts = zeros.scatter_add(1, word_index, positions * starts_word)
    position_in_word = (positions - word_starts.gather(1, word_index)) % WORD_PLACES

    letter_codes = codes[characters, LONGEST + position_in_word].masked_fill(~is_letter, 0)
    words = _sums_by_index(letter_codes, word_index) % KEYS
    next_words = F.pad(words, (0, 1))[:, 1:]
    pairs = (words * PAIR_FACTOR + next_words) % KEYS

    num_words = starts_word.sum(1, keepdim=True)
    words = words.where(positions < num_words, -1)
    pairs = pairs.where(positions + 1 < num_words, -1)
    return torch.cat([words, pairs], 1)


def _sums_by_index(codes: Tensor, index: Tensor) -> Tensor:
    """Do `scatter_add` for `[n, m]` 48-bit codes. MPS adds in 32 bits before torch 2.13, so this goes limb by limb."""
    zeros = torch.zeros_like(codes)
    sums = zeros
    for place in (1, LIMB, LIMB**2):
        limbs = codes // place % LIMB
        sums = sums + zeros.scatter_add(1, index, limbs) * place
    return sums
