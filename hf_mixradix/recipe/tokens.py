"""How well a tokenizer reads some texts: how many of their tokens are unknown, and how many they take."""

from collections.abc import Sequence

from transformers import PreTrainedTokenizerBase

from ..backbones.ngrams.tokenizer import NgramTokenizer
from ..messages import option_name, warn
from .options import MULTILINGUAL_MODEL, NGRAMS

# Chosen by hand.
SAMPLE_TEXTS = 1000
SAMPLE_CHARACTERS = 200
MAX_UNKNOWN_SHARE = 0.05

# Measured on the benchmarks' sets: 0.82 to 0.96 in English, 1.19 in tib's mix, and 1.34 or more in German and Polish.
MAX_TOKEN_RATIO = 1.1
"""A tokenizer that takes this many times as many tokens as another was not made for the texts' language."""


def _spaced_sample(texts: Sequence[str]) -> list[str]:
    stride = len(texts) // SAMPLE_TEXTS + 1
    return [texts[index] for index in range(0, len(texts), stride)]


def _tokens(tokenizer: PreTrainedTokenizerBase, texts: list[str]) -> list[int]:
    if not texts:
        return []
    token_ids = tokenizer(texts, add_special_tokens=False, truncation=True)["input_ids"]
    return [token for ids in token_ids for token in ids]


def unknown_share(tokenizer: PreTrainedTokenizerBase, texts: Sequence[str]) -> float:
    """Return the share of unknown tokens, in an evenly spaced sample of the texts."""
    tokens = _tokens(tokenizer, _spaced_sample(texts))
    return tokens.count(tokenizer.unk_token_id) / max(1, len(tokens))


def reads_better(tokenizer: PreTrainedTokenizerBase, other: PreTrainedTokenizerBase, texts: Sequence[str]) -> bool:
    """Whether `tokenizer` knows clearly more of the texts than `other` does, or needs clearly fewer tokens."""
    if unknown_share(other, texts) > unknown_share(tokenizer, texts) + MAX_UNKNOWN_SHARE:
        return True
    # A cased tokenizer splits capitals finely in any language, and truncation would hide a difference.
    sample = [text[:SAMPLE_CHARACTERS].lower() for text in _spaced_sample(texts)]
    return len(_tokens(other, sample)) > MAX_TOKEN_RATIO * len(_tokens(tokenizer, sample))


def warn_of_unknown_tokens(tokenizer: PreTrainedTokenizerBase, texts: Sequence[str]) -> None:
    """Warn if many tokens are unknown, as with a script that the tokenizer was not made for."""
    share = unknown_share(tokenizer, texts)
    if share <= MAX_UNKNOWN_SHARE:
        return
    advice = "Train on texts in this language"
    if not isinstance(tokenizer, NgramTokenizer):
        advice += f", with a {option_name('model')} that can read it, such as {NGRAMS} or {MULTILINGUAL_MODEL}"
    warn(f"Warning: {share:.0%} of the tokens are {tokenizer.unk_token}, which all look alike. {advice}.")
