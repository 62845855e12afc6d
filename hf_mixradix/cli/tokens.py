"""Fitting a tokenizer to its model, and to the user's texts."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from ..backbones.inspection import max_length
from .console import say

LONGEST = 4096
"""Tokens, for a model that states no limit."""
SAMPLE_TEXTS = 1000
MOST_UNKNOWN = 0.05


def prepare_tokenizer(tokenizer: Any, backbone: nn.Module, longest: int | None = None) -> None:
    """Give the tokenizer a padding token, and no more length than the backbone has positions for."""
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    limits = [limit for limit in (longest, max_length(backbone)) if limit and limit > 0]
    tokenizer.model_max_length = min(tokenizer.model_max_length, *(limits or [LONGEST]))


def mention_unknown(tokenizer: Any, texts: Sequence[str]) -> None:
    """Say so if the tokenizer cannot spell much of the texts, as with a script that it was not made for."""
    sample = list(texts[:: len(texts) // SAMPLE_TEXTS + 1])
    rows = tokenizer(sample, add_special_tokens=False, truncation=True)["input_ids"] if sample else []
    unknown, total = sum(ids.count(tokenizer.unk_token_id) for ids in rows), sum(map(len, rows))
    if unknown > MOST_UNKNOWN * total:
        say(
            f"Warning: {unknown / total:.0%} of the tokens are {tokenizer.unk_token}, which all look alike. "
            "Train on texts in this language, with a --model that can read it, such as ngrams or "
            "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2."
        )
