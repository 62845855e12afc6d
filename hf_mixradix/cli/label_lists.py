"""Noticing label cells that hold several labels, which must never be learnt as one."""

import re
from collections.abc import Collection

_LIST = re.compile(r"""\[.*(,|['"\d]\s+['"\d]).*\]|[({]\s*['"].*,.*['"]\s*[)}]""", re.DOTALL)
MARKS = {r"[;|\n]": 0.0, r",(?! )": 0.02, ",": 0.5, "[/+&]": 0.5, " ": 0.5}
"""Separators, with the share of the cells that hold one which must look joined. Some are usual in single labels."""


def _joined(labels: Collection[str], mark: str) -> list[str]:
    """Return the labels that this mark seems to have joined from others."""
    split = {label: [*filter(None, map(str.strip, re.split(mark, label)))] for label in labels}
    split = {label: parts for label, parts in split.items() if len(set(parts)) > 1}
    # A tag is also a label alone, or comes first in one cell and later in another. The levels of a path do not.
    later = {part for parts in split.values() for part in parts[1:] if part != parts[0]}
    alone, moved = set(labels), later & {parts[0] for parts in split.values()}

    def looks_joined(parts: list[str]) -> bool:
        if mark == " ":  # Words move about in phrases too.
            return all(part in alone or part in moved for part in parts)
        return not moved.isdisjoint(parts) or (any if MARKS[mark] < 0.5 else all)(part in alone for part in parts)

    found = [label for label, parts in split.items() if looks_joined(parts)]
    return found if len(found) >= MARKS[mark] * len(split) else []


def check_single_labels(labels: Collection[str]) -> None:
    found = [label for label in labels if _LIST.fullmatch(label)]
    for mark in MARKS:
        found = found or _joined(labels, mark)
    if found:
        shown = ", ".join(repr(label[:60]) for label in sorted(found)[:3])
        raise ValueError(
            f"{len(found):,} of the {len(labels):,} different label cells could each hold several labels, such as "
            f"{shown}, but the model learns one label a row. Keep one in each cell or, if each cell is one label, "
            "pass --whole-labels"
        )
