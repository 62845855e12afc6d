"""Accuracy at each level of a code book, from its broadest groups down."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from ..codes.taxonomy import ancestors


class LevelAccuracy(NamedTuple):
    level: int
    """From 1, the broadest."""
    rows: int
    """Those that are coded at least this far."""
    accuracy: float


def level_accuracies(
    answers: Iterable[tuple[str | None, tuple[str, ...]]], parents: Mapping[str, str], unknown: Collection[str]
) -> list[LevelAccuracy]:
    """Measure pairs of a first label and the right codes. It is right at a level if it shares one's node there.

    Args:
        unknown: Codes that have no place in the book. They are wrong at every level.
    """
    depth = 1 + max(len(ancestors(name, parents)) for name in parents)

    def path(name: str) -> list[str]:
        return [name] * depth if name in unknown else [name, *ancestors(name, parents)][::-1]

    rows: Counter[int] = Counter()
    hits: Counter[int] = Counter()
    for (given, right), count in Counter(answers).items():
        given_nodes = set() if given is None else set(enumerate(path(given), 1))
        right_nodes = {node for name in right for node in enumerate(path(name), 1)}
        rows.update(dict.fromkeys({level for level, _ in right_nodes}, count))
        hits.update(dict.fromkeys({level for level, _ in right_nodes & given_nodes}, count))
    return [LevelAccuracy(level, rows[level], hits[level] / rows[level]) for level in sorted(rows)]
