"""Noticing texts that a tokenizer cannot spell."""

from collections.abc import Sequence
from typing import Any

from ..backbones.ngrams.tokenizer import NgramTokenizer
from ..messages import say

SAMPLE_TEXTS = 1000
MOST_UNKNOWN = 0.05
READERS = "ngrams or sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"


def unknown_share(tokenizer: Any, texts: Sequence[str]) -> float:
    """Return the share of the texts' tokens that the tokenizer cannot spell."""
    sample = [texts[index] for index in range(0, len(texts), len(texts) // SAMPLE_TEXTS + 1)]
    rows = tokenizer(sample, add_special_tokens=False, truncation=True)["input_ids"] if sample else []
    return float(sum(ids.count(tokenizer.unk_token_id) for ids in rows) / max(1, sum(map(len, rows))))


def mention_unknown(tokenizer: Any, texts: Sequence[str]) -> None:
    """Say so if the tokenizer cannot spell much of the texts, as with a script that it was not made for."""
    if (share := unknown_share(tokenizer, texts)) > MOST_UNKNOWN:
        others = (
            "" if isinstance(tokenizer, NgramTokenizer) else f", with a --model that can read it, such as {READERS}"
        )
        say(
            f"Warning: {share:.0%} of the tokens are {tokenizer.unk_token}, which all look alike. "
            f"Train on texts in this language{others}."
        )
