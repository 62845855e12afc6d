"""Making an n-gram backbone for some texts: choosing its characters and n-grams, and weighing them."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ...codes.clustering import rank_among_equals
from ...codes.planner import whole_number
from ...kernels.ngrams import BUCKET_SIZE, KEYS, LONGEST, WORD_PLACES, Vocabulary, ngram_keys, without_repeats
from .model import NgramConfig, NgramModel
from .table import BUCKETS_PER_ROW
from .tokenizer import NgramTokenizer

MAX_NGRAMS = 2**18
MANY_TEXTS = 10_000
"""Among this many, an n-gram of one text only lets the model learn that text by heart."""
SENTENCE_WORDS = 7
"""Texts of this many words on average have most of an alphabet's short runs, which then only blur what they say."""
UNSPACED = "\N{THAI CHARACTER KO KAI}"
"""Scripts with no spaces, or with a character for a syllable, lie from here on. Their short runs are always kept."""
CANDIDATES = 16
"""For each n-gram that may be kept, this many are counted. Past that, the rarest so far are forgotten."""
TEXTS_AT_ONCE = 8192
CHARACTERS_AT_ONCE = 2**15


def fit_ngrams(
    texts: Iterable[str],
    max_ngrams: int = MAX_NGRAMS,
    min_count: int | None = None,
    *,
    label_texts: Any = (),
    **options: Any,
) -> tuple[NgramModel, NgramTokenizer]:
    """Return an untrained backbone that knows the n-grams of `texts`, and its tokenizer.

    Args:
        texts: The training texts: a list, a data set's column, or anything else that can be read twice.
        max_ngrams: The table's rows, at most. The n-grams that are in the most texts get them.
        min_count: The texts that an n-gram must be in. The default is 2, or 1 for fewer than 10,000 texts.
        label_texts: Each counts as two texts, since a word that no other text has may be all that names its label.
        **options: `NgramConfig`'s `hidden_size` and `dropout`.
    """
    if unknown := options.keys() - {"hidden_size", "dropout"}:
        raise TypeError(f"fit_ngrams got unexpected keyword arguments: {', '.join(sorted(unknown))}")
    NgramConfig(num_ngrams=whole_number("max_ngrams", max_ngrams, 1), **options)  # Refused before any text is read.
    pairs = label_texts.items() if isinstance(label_texts, Mapping) else (("", text) for text in label_texts)
    label_texts = [text if isinstance(text, str) and text.strip() else str(name) for name, text in pairs]
    characters, rows, words = _measured(texts)
    total, is_sentences = rows + 2 * len(label_texts), words > SENTENCE_WORDS * rows
    min_count = 1 + (rows >= MANY_TEXTS) if min_count is None else whole_number("min_count", min_count, 1)
    tokenizer = NgramTokenizer.of_characters(characters.union(*label_texts), is_sentences)
    codes = torch.randint(KEYS, (len(tokenizer), LONGEST + WORD_PLACES), generator=torch.Generator().manual_seed(0))
    keys, counts = np.zeros(0, np.int64), np.zeros(0, np.int64)
    has_short_runs = torch.full((len(codes),), not is_sentences)
    has_short_runs[[at for one, at in tokenizer.get_vocab().items() if one >= UNSPACED]] = True
    unread = itertools.chain(texts, label_texts, label_texts)
    while part := list(itertools.islice(unread, TEXTS_AT_ONCE)):
        found = np.concatenate([_keys(ids, codes, has_short_runs) for ids in _batches(part, tokenizer)])
        keys, counts = _commonest(*_counted(keys, counts, found), CANDIDATES * max_ngrams)
    if not (usable := int((counts >= min_count).sum())):
        raise ValueError(
            f"texts holds {total} text(s), and no n-gram is in {min_count} of them; pass more, or lower min_count"
        )
    keys, counts = _commonest(keys, counts, min(usable, max_ngrams))
    vocabulary = _vocabulary(codes, torch.from_numpy(keys), torch.from_numpy(counts), total)
    model = NgramModel(NgramConfig(vocab_size=len(codes), num_ngrams=len(vocabulary.keys), **options))
    for buffer, values in zip(model.table.vocabulary, vocabulary, strict=True):
        buffer.copy_(values)
    return model.eval(), tokenizer


def _measured(texts: Iterable[str]) -> tuple[set[str], int, int]:
    """Return the characters of the texts, how many texts there are, and how many words."""
    if isinstance(texts, str | Iterator):
        raise ValueError(f"texts is a {type(texts).__name__}, but must be texts that can be read twice, such as a list")
    found: set[str] = set()
    total = words = 0
    for total, text in enumerate(texts, 1):
        if not isinstance(text, str):
            raise ValueError(f"texts holds {text!r:.60} at position {total - 1}, but must hold only strings")
        found.update(text)
        words += len(text.split())
    return found, total, words


def _batches(texts: list[str], tokenizer: NgramTokenizer) -> Iterator[Tensor]:
    waiting = sorted(map(str, texts), key=len, reverse=True)
    while waiting:
        count = 1 + CHARACTERS_AT_ONCE // (1 + len(waiting[0]))
        yield tokenizer(waiting[:count], padding=True, truncation=True, return_tensors="pt")["input_ids"]
        del waiting[:count]


def _keys(ids: Tensor, codes: Tensor, has_short_runs: Tensor) -> np.ndarray:
    """Return each n-gram's key once for each text that has it. A short run needs a character that `has_short_runs`."""
    runs, words = ngram_keys(ids, codes)
    runs = runs.view(len(ids), LONGEST, -1)
    marks = F.pad(has_short_runs[ids], (1, LONGEST))
    for place in range(LONGEST - 1):
        runs[:, place].masked_fill_(~marks.unfold(1, place + 1, 1)[:, : runs.shape[2]].any(2), -1)
    keys = without_repeats(torch.cat([runs.flatten(1), words], 1)).numpy()
    return keys[keys >= 0]


def _counted(keys: np.ndarray, counts: np.ndarray, found: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Add the keys that were `found` to ascending `keys` and their counts."""
    found, times = np.unique(found, return_counts=True)
    at = keys.searchsorted(found)
    old = np.append(keys, -1)[at] == found
    counts[at[old]] += times[old]
    return np.insert(keys, at[~old], found[~old]), np.insert(counts, at[~old], times[~old])


def _commonest(keys: np.ndarray, counts: np.ndarray, limit: int) -> tuple[np.ndarray, np.ndarray]:
    if len(keys) <= limit:
        return keys, counts
    kept = np.sort(np.argsort(-counts, kind="stable")[:limit])
    return keys[kept], counts[kept]


def _vocabulary(codes: Tensor, keys: Tensor, counts: Tensor, texts: int) -> Vocabulary:
    buckets = BUCKETS_PER_ROW * len(keys)
    if not (fits := rank_among_equals(keys % buckets) < BUCKET_SIZE).all():  # Very rare.
        return _vocabulary(codes, keys[fits], counts[fits], texts)
    homes, order = (keys % buckets).sort(stable=True)
    starts = torch.searchsorted(homes, torch.arange(buckets + 1))
    return Vocabulary(codes, keys[order], starts, 1 + ((1 + texts) / (1 + counts[order])).log())
