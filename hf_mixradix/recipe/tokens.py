"""Noticing texts that a tokenizer maps to its unknown token."""

from collections.abc import Sequence

from transformers import PreTrainedTokenizerBase

from ..backbones.ngrams.tokenizer import NgramTokenizer
from ..messages import option_name, warn

# Chosen by hand.
SAMPLE_TEXTS = 1000
MAX_UNKNOWN_SHARE = 0.05

MULTILINGUAL_MODELS = "ngrams or sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"


def unknown_share(tokenizer: PreTrainedTokenizerBase, texts: Sequence[str]) -> float:
    """Return the share of unknown tokens, in an evenly spaced sample of the texts."""
    stride = len(texts) // SAMPLE_TEXTS + 1
    sample = [texts[index] for index in range(0, len(texts), stride)]
    if not sample:
        return 0.0
    token_ids = tokenizer(sample, add_special_tokens=False, truncation=True)["input_ids"]
    unknown = sum(ids.count(tokenizer.unk_token_id) for ids in token_ids)
    total = sum(len(ids) for ids in token_ids)
    return unknown / max(1, total)


def warn_of_unknown_tokens(tokenizer: PreTrainedTokenizerBase, texts: Sequence[str]) -> None:
    """Warn if many tokens are unknown, as with a script that the tokenizer was not made for."""
    share = unknown_share(tokenizer, texts)
    if share <= MAX_UNKNOWN_SHARE:
        return
    advice = "Train on texts in this language"
    if not isinstance(tokenizer, NgramTokenizer):
        advice += f", with a {option_name('model')} that can read it, such as {MULTILINGUAL_MODELS}"
    warn(f"Warning: {share:.0%} of the tokens are {tokenizer.unk_token}, which all look alike. {advice}.")
