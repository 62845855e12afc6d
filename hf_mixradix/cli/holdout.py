"""Choosing the rows that measure a model, so that they are new to it and no label misses them much."""

import math
import random
from collections import Counter, defaultdict

from .tables import Row

SHARE = 0.1
MOST_HELD = 5000
LEAST_ROWS = 50
KEPT_TEXTS = 2
"""For each label."""


def text_key(row: Row) -> str:
    """Texts that differ only in case, spacing or closing punctuation are repeats."""
    return " ".join(row.text.casefold().split()).rstrip(".!? ")


def hold_out(rows: list[Row], seed: int) -> tuple[list[Row], list[Row]]:
    """Return the training rows, and one row for each text that was taken out of them with all its repeats.

    Each label gives up its own share of its texts, and its rarest: new texts are like those, and it needs the others.
    """
    if len(rows) < LEAST_ROWS:
        return rows, []
    repeats, texts_of = defaultdict(list), defaultdict(list)
    for row in random.Random(seed).sample(rows, len(rows)):
        repeats[text_key(row)].append(row)
    for text, same in repeats.items():
        texts_of[same[0].label].append(text)
    counts = Counter(label for same in repeats.values() for label in {row.label for row in same})
    spare = {label: min(math.ceil(SHARE * count), count - KEPT_TEXTS) for label, count in counts.items()}
    share, owed, held = min(SHARE, MOST_HELD / len(repeats)), 0.5, {}
    for label, texts in texts_of.items():
        wanted, owed = divmod(owed + share * len(texts), 1) if spare[label] > 0 else (0, owed)
        for text in sorted(texts, key=lambda text: len(repeats[text]))[: int(wanted)]:
            labels = {row.label for row in repeats[text]}
            if all(spare[other] > 0 for other in labels):
                spare.update({other: spare[other] - 1 for other in labels})
                held[text] = repeats[text][0]
    return [row for row in rows if text_key(row) not in held], sorted(held.values())
