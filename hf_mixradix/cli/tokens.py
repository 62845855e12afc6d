"""Noticing texts that a tokenizer cannot spell."""

from collections.abc import Sequence
from typing import Any

from .console import say

SAMPLE_TEXTS = 1000
MOST_UNKNOWN = 0.05


def mention_unknown(tokenizer: Any, texts: Sequence[str]) -> None:
    """Say so if the tokenizer cannot spell much of the texts, as with a script that it was not made for."""
    sample = [texts[index] for index in range(0, len(texts), len(texts) // SAMPLE_TEXTS + 1)]
    rows = tokenizer(sample, add_special_tokens=False, truncation=True)["input_ids"] if sample else []
    unknown, total = sum(ids.count(tokenizer.unk_token_id) for ids in rows), sum(map(len, rows))
    if unknown > MOST_UNKNOWN * total:
        say(
            f"Warning: {unknown / total:.0%} of the tokens are {tokenizer.unk_token}, which all look alike. "
            "Train on texts in this language, with a --model that can read it, such as ngrams or "
            "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2."
        )
