"""Making an n-gram backbone for some texts: choosing its characters and n-grams, and computing their IDF."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from ...codes.planner import whole_number
from ...kernels.ngrams import KEYS, LONGEST, WORD_PLACES, Vocabulary, ngram_keys, without_repeats
from .model import MIN_WIDTH, NgramConfig, NgramModel, NgramOptions
from .table import BUCKETS_PER_ROW, hash_table_order
from .tokenizer import NgramTokenizer

FIRST_UNSPACED_CHARACTER = "\N{THAI CHARACTER KO KAI}"
"""Scripts with no spaces, or with a character for each syllable, lie from here on in Unicode."""

# Chosen by hand.
MAX_NGRAMS = 2**18
MANY_TEXTS = 10_000
"""From this many texts on, an n-gram that occurs in one text only lets the model memorise that text."""
SENTENCE_WORDS = 7
"""Texts that average more words are sentences. Each has most of an alphabet's short n-grams, which only add noise."""
LABEL_TEXT_REPEATS = 2
"""A label's text counts as this many texts, so that its n-grams pass the default `min_count`."""
CANDIDATES_PER_NGRAM = 16
"""For each n-gram that may be kept, this many are counted. Past that, the rarest so far are forgotten."""
TEXTS_PER_CHUNK = 8192
CHARACTERS_PER_BATCH = 2**15

# Tuned on 10 topics of wiki_categories, as written and respelt in Chinese characters.
ROWS_PER_COLUMN = 2**10
"""By default, n-grams of one text fill a table only up to this many rows for each column. A narrow table is for few
labels, which the commoner n-grams tell apart as well."""


class _TextStatistics(NamedTuple):
    characters: set[str]
    num_texts: int
    num_words: int


class _NgramCounts(NamedTuple):
    keys: NDArray[np.int64]
    """`[ngrams]`, ascending."""
    counts: NDArray[np.int64]
    """`[ngrams]`: the document frequency, which is the number of texts that hold the n-gram."""


def fit_ngrams(
    texts: Iterable[str],
    max_ngrams: int = MAX_NGRAMS,
    min_count: int | None = None,
    *,
    label_texts: Iterable[str | None] | Mapping[str, str | None] | None = None,
    **options: Any,
) -> tuple[NgramModel, NgramTokenizer]:
    """Return an untrained backbone that knows the n-grams of `texts`, and its tokenizer.

    Args:
        texts: The training texts: a list, a data set's column, or anything else that can be read twice.
        max_ngrams: The most n-grams to keep. Those that occur in the most texts are kept.
        min_count: The number of texts that an n-gram must occur in. The default is 2, or 1 for fewer than 10,000 texts.
            By that default, n-grams of one text fill the table only up to 1,024 times `hidden_size` rows, or 65,536.
        label_texts: The labels' descriptions, as a list or as a mapping from their names. Each counts as two texts,
            since a word that no training text has may be all that identifies its label.
        **options: `NgramConfig`'s `hidden_size` and `dropout`.
    """
    _check_options(max_ngrams, options)
    descriptions = _label_descriptions(label_texts) * LABEL_TEXT_REPEATS
    statistics = _text_statistics(texts)
    max_rare_rows = max_ngrams
    if min_count is None:
        width = options.get("hidden_size", NgramConfig.hidden_size)
        max_rare_rows = ROWS_PER_COLUMN * max(width, MIN_WIDTH)
        min_count = 2 if statistics.num_texts >= MANY_TEXTS else 1
    min_count = whole_number("min_count", min_count, 1)

    are_sentences = statistics.num_words > SENTENCE_WORDS * statistics.num_texts
    tokenizer = NgramTokenizer.of_characters(statistics.characters.union(*descriptions), are_sentences)
    generator = torch.Generator().manual_seed(0)
    codes = torch.randint(KEYS, (len(tokenizer), LONGEST + WORD_PLACES), generator=generator)

    all_texts = itertools.chain(texts, descriptions)
    num_texts = statistics.num_texts + len(descriptions)
    candidates = _count_ngrams(all_texts, tokenizer, codes, are_sentences, CANDIDATES_PER_NGRAM * max_ngrams)
    num_frequent = int((candidates.counts >= min_count).sum())
    if num_frequent == 0:
        raise ValueError(
            f"texts holds {num_texts} text(s), and no n-gram is in {min_count} of them; pass more, or lower min_count"
        )
    num_shared = int((candidates.counts > 1).sum())
    chosen = _most_frequent(candidates, min(num_frequent, max_ngrams, max(num_shared, max_rare_rows)))
    vocabulary = _build_vocabulary(codes, chosen, num_texts)

    model = NgramModel(NgramConfig(vocab_size=len(codes), num_ngrams=len(vocabulary.keys), **options))
    for buffer, values in zip(model.table.vocabulary, vocabulary, strict=True):
        buffer.copy_(values)
    return model.eval(), tokenizer


def _check_options(max_ngrams: int, options: Mapping[str, Any]) -> None:
    """Refuse bad options before any text is read."""
    unknown = options.keys() - NgramOptions.__annotations__.keys()
    if unknown:
        raise TypeError(f"fit_ngrams got unexpected keyword arguments: {', '.join(sorted(unknown))}")
    NgramConfig(num_ngrams=whole_number("max_ngrams", max_ngrams, 1), **options)  # It checks its fields.


def _label_descriptions(label_texts: Iterable[str | None] | Mapping[str, str | None] | None) -> list[str]:
    """Return a text for each label. One that is missing or blank is replaced by the label's name, if that is known."""
    if label_texts is None:
        return []
    if isinstance(label_texts, str):
        raise ValueError(
            f"label_texts is a str, {label_texts!r:.60}, but must be a list of texts or a mapping from label names to "
            "texts; put a single text in a list"
        )
    if isinstance(label_texts, Mapping):
        return [_text_or(text, str(name)) for name, text in label_texts.items()]
    return [_text_or(text, "") for text in label_texts]


def _text_or(text: object, fallback: str) -> str:
    return text if isinstance(text, str) and text.strip() else fallback


def _text_statistics(texts: Iterable[str]) -> _TextStatistics:
    """Read the texts for the first time, and refuse anything but strings."""
    if isinstance(texts, str):
        raise ValueError(f"texts is a str, {texts!r:.60}, but must be a list of texts; put a single text in a list")
    if isinstance(texts, Iterator):
        raise ValueError(f"texts is a {type(texts).__name__}, but must be texts that can be read twice, such as a list")
    characters: set[str] = set()
    num_texts = 0
    num_words = 0
    for position, text in enumerate(texts):
        if not isinstance(text, str):
            raise ValueError(f"texts holds {text!r:.60} at position {position}, but must hold only strings")
        characters.update(text)
        num_texts += 1
        num_words += len(text.split())
    return _TextStatistics(characters, num_texts, num_words)


def _count_ngrams(
    texts: Iterator[str], tokenizer: NgramTokenizer, codes: Tensor, are_sentences: bool, limit: int
) -> _NgramCounts:
    """Count the texts that each n-gram occurs in, keeping only the `limit` most frequent after each chunk of texts."""
    allows_short = _allows_short_ngrams(tokenizer, are_sentences)
    counted = _NgramCounts(keys=np.zeros(0, np.int64), counts=np.zeros(0, np.int64))
    while chunk := list(itertools.islice(texts, TEXTS_PER_CHUNK)):
        keys = [_distinct_keys(ids, codes, allows_short) for ids in _tokenized_batches(chunk, tokenizer)]
        counted = _add_occurrences(counted, np.concatenate(keys))
        counted = _most_frequent(counted, limit)
    return counted


def _allows_short_ngrams(tokenizer: NgramTokenizer, are_sentences: bool) -> Tensor:
    """Return a `[characters]` mask. A character n-gram shorter than `LONGEST` is kept only if it holds one of these."""
    allowed = torch.full((len(tokenizer),), not are_sentences)
    unspaced_ids = [index for token, index in tokenizer.get_vocab().items() if token >= FIRST_UNSPACED_CHARACTER]
    allowed[unspaced_ids] = True
    return allowed


def _tokenized_batches(texts: list[str], tokenizer: NgramTokenizer) -> Iterator[Tensor]:
    """Yield `[batch, length]` character ids, with texts of similar length together."""
    remaining = sorted(map(str, texts), key=len, reverse=True)  # The tokenizer's fast path takes no subclass of str.
    while remaining:
        longest = len(remaining[0])
        count = 1 + CHARACTERS_PER_BATCH // (1 + longest)
        yield tokenizer(remaining[:count], padding=True, truncation=True, return_tensors="pt")["input_ids"]
        del remaining[:count]


def _distinct_keys(ids: Tensor, codes: Tensor, allows_short: Tensor) -> NDArray[np.int64]:
    """Return the n-gram keys of `[batch, length]` character ids, flat, with each key once for each text that has it."""
    character_keys, word_keys = ngram_keys(ids, codes)
    character_keys = character_keys.view(len(ids), LONGEST, -1)  # [batch, n-gram length - 1, start]
    num_starts = character_keys.shape[2]

    allowed_characters = F.pad(allows_short[ids], (1, LONGEST))  # Padded as `ngram_keys` pads the ids.
    for length in range(1, LONGEST):
        windows = allowed_characters.unfold(1, length, 1)[:, :num_starts]  # [batch, start, length]
        character_keys[:, length - 1].masked_fill_(~windows.any(2), -1)

    all_keys = torch.cat([character_keys.flatten(1), word_keys], dim=1)
    keys = without_repeats(all_keys).numpy()
    return keys[keys >= 0]


def _add_occurrences(counted: _NgramCounts, occurrences: NDArray[np.int64]) -> _NgramCounts:
    """Merge a flat array of keys into the counts, which are changed in place."""
    keys, counts = np.unique(occurrences, return_counts=True)
    positions = counted.keys.searchsorted(keys)
    is_known = np.append(counted.keys, -1)[positions] == keys  # A position may lie just past the end.
    counted.counts[positions[is_known]] += counts[is_known]
    is_new = ~is_known
    return _NgramCounts(
        keys=np.insert(counted.keys, positions[is_new], keys[is_new]),
        counts=np.insert(counted.counts, positions[is_new], counts[is_new]),
    )


def _most_frequent(counted: _NgramCounts, limit: int) -> _NgramCounts:
    if len(counted.keys) <= limit:
        return counted
    by_frequency = np.argsort(-counted.counts, kind="stable")
    kept = np.sort(by_frequency[:limit])
    return _NgramCounts(counted.keys[kept], counted.counts[kept])


def _build_vocabulary(codes: Tensor, counted: _NgramCounts, num_texts: int) -> Vocabulary:
    """Return the hash table of the counted n-grams, with their smoothed IDF."""
    keys = torch.from_numpy(counted.keys)
    counts = torch.from_numpy(counted.counts)
    kept, bucket_starts = hash_table_order(keys, BUCKETS_PER_ROW)
    idf = 1 + ((1 + num_texts) / (1 + counts[kept])).log()
    return Vocabulary(codes, keys[kept], bucket_starts, idf)
