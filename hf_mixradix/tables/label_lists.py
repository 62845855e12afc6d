"""Label cells that hold several labels: splitting them, and never learning one as a single label."""

import ast
import json
import re
import warnings
from collections.abc import Collection

_LIST = re.compile(r"""\[.*(,|['"\d]\s+['"\d]).*\]|[({]\s*['"].*,.*['"]\s*[)}]""", re.DOTALL)
MARKS = {r"[;|\n]": 0.0, r",(?! )": 0.02, ",": 0.5, "[/+&]": 0.5, " ": 0.5}
"""Separators, with the share of the cells that hold one which must look joined. Some are usual in single labels."""
_ITEM = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|[+-]?\d[\d.]*+""")
_ITEMS = rf"\s*+(?:(?:{_ITEM.pattern})(?:\s*+,\s*+|\s++|(?=.$)))*+"
_WRITTEN_LIST = re.compile(rf"""\[{_ITEMS}\]|(?=.\s*['")}}])(?:\({_ITEMS}\)|\{{{_ITEMS}\}})""")


def written_list(cell: str) -> list[str] | None:
    """Return the items of a list as Python, NumPy or JSON writes one, or None for any other cell."""
    if not _WRITTEN_LIST.fullmatch(cell):
        return None
    return [_unquoted(item) if item[0] in "'\"" else item for item in _ITEM.findall(cell)]


def _unquoted(item: str) -> str:
    for parse in (json.loads, ast.literal_eval) if "\\" in item else ():
        try:
            with warnings.catch_warnings(action="ignore"):  # Python warns of a backslash that starts no escape.
                return str(parse(item))
        except (ValueError, SyntaxError):
            continue
    return item[1:-1]


def split_labels(cell: str, separator: str | None) -> list[str]:
    """Return the labels of a cell that is known to hold any number."""
    if (items := written_list(cell)) is not None:
        return items
    if separator is None:
        return [cell]
    inside = re.fullmatch(r"\[([^][]*)\]|\{([^{}]*)\}", cell)
    return (inside[0][1:-1] if inside else cell).split(separator)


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
            f"{shown}. If they do, say what parts them, as in --label-separator ';'. If each cell is one label, "
            "pass --whole-labels"
        )
