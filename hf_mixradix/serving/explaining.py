"""Finding the words that count most for an answer, by reading the text again without each."""

import itertools
import re
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from ..heads.head import MixedRadixClassificationHead

SHOWN_WORDS = 3

# Chosen by hand.
MAX_TRIED_WORDS = 32
"""A text with more distinct words is narrowed down first, by leaving out whole spans of them."""
SPANS = 16
KEPT_SPANS = 4
MAX_LOGITS = 2**24
"""The texts that are scored at once have at most so many between them."""
MAX_TEXTS = 1024

_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED}]|[^\s{_UNSPACED},;:()\[\]\"/!?、。，]+")  # noqa: RUF001
"""Chinese and Japanese have no spaces, so each of their characters counts as a word."""

Features = Callable[[list[str]], Tensor]
Trial = tuple[str, int]
"""A text, and the label whose score is wanted."""


def explanations(
    features: Features, head: MixedRadixClassificationHead, texts: Sequence[str], labels: Sequence[int]
) -> list[list[str]]:
    """Return, for each text, the words whose removal lowers its label's score most. A label of -1 gets none."""
    words = [_likely_words(features, head, *trial) for trial in zip(texts, labels, strict=True)]
    trials = (
        (_without(text, removed), label)
        for text, label, own in zip(texts, labels, words, strict=True)
        if own
        for removed in ([], *([word] for word in own))
    )
    scores = iter(_log_odds(features, head, trials))
    explained = []
    for own in words:
        whole = next(scores) if own else 0.0
        drops = {word: whole - next(scores) for word in own}
        counted = [word for word in own if drops[word] > 0]
        explained.append(sorted(counted, key=drops.__getitem__, reverse=True)[:SHOWN_WORDS])
    return explained


def _likely_words(features: Features, head: MixedRadixClassificationHead, text: str, label: int) -> list[str]:
    """Return a text's distinct words; or of many, those in the spans that count most."""
    if label < 0:
        return []
    spellings: dict[str, str] = {}
    for word in _WORD.findall(text):
        spellings.setdefault(_key(word), word.rstrip(".") or word)
    words = list(spellings.values())
    while len(words) > MAX_TRIED_WORDS:
        bounds = [len(words) * index // SPANS for index in range(SPANS + 1)]
        spans = [words[start:end] for start, end in itertools.pairwise(bounds)]
        scores = _log_odds(features, head, ((_without(text, span), label) for span in spans))
        lowest = sorted(range(SPANS), key=scores.__getitem__)[:KEPT_SPANS]
        words = [word for index in lowest for word in spans[index]]
    return words


def _key(word: str) -> str:
    return word.rstrip(".").casefold()


def _without(text: str, words: list[str]) -> str:
    """Return the text without these words, wherever and in whatever case it has them."""
    keys = set(map(_key, words))
    shorter = _WORD.sub(lambda match: "" if _key(match[0]) in keys else match[0], text)
    return " ".join(shorter.split())


@torch.no_grad()
def _log_odds(features: Features, head: MixedRadixClassificationHead, trials: Iterable[Trial]) -> list[float]:
    """Return each label's log-odds, which still differ where probabilities round to 1; -inf for an unreadable text."""
    remaining = iter(trials)
    size = min(MAX_TEXTS, max(1, MAX_LOGITS // head.num_labels))
    found = []
    while block := list(itertools.islice(remaining, size)):
        texts, labels = zip(*block, strict=True)
        inputs = features(list(texts))
        logits = head.logits(inputs)
        columns = torch.tensor(labels, device=logits.device)[:, None]
        odds = logits.gather(1, columns)[:, 0]
        if not head.plan.multi_label:
            odds = odds - logits.scatter(1, columns, -torch.inf).logsumexp(1)
        found += odds.where(inputs.any(1), -torch.inf).tolist()
    return found
