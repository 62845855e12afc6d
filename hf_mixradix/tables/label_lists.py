"""Cells that hold several labels: splitting them, and noticing them in a table that is read as single-label."""

import ast
import json
import re
import warnings
from collections.abc import Collection
from typing import NamedTuple


class _Separator(NamedTuple):
    """Something that people put between labels, and the evidence that it takes to suspect it."""

    pattern: str
    min_share: float
    """Of the labels that contain it, the share that must look joined."""
    is_common: bool
    """Whether single labels often contain it too."""


# Chosen by hand.
_SEPARATORS = (
    _Separator(r"[;|\n]", min_share=0.0, is_common=False),
    _Separator(r",(?! )", min_share=0.02, is_common=False),
    _Separator(",", min_share=0.5, is_common=True),
    _Separator("[/+&]", min_share=0.5, is_common=True),
    _Separator(" ", min_share=0.5, is_common=True),
)

# Limits on error messages.
SHOWN_LABELS = 3
SHOWN_LABEL_LENGTH = 60

# The quantifiers are possessive (`*+`), so a long cell that is no list fails without backtracking.
_SINGLE_QUOTED = r"'(?:[^'\\]|\\.)*+'"
_DOUBLE_QUOTED = r'"(?:[^"\\]|\\.)*+"'
_NUMBER = r"[+-]?\d[\d.]*+"
_ITEM = re.compile(f"{_SINGLE_QUOTED}|{_DOUBLE_QUOTED}|{_NUMBER}")
_AFTER_ITEM = r"\s*+,\s*+|\s++|(?=.$)"  # A comma, the space that NumPy writes, or the closing bracket.
_ITEMS = rf"\s*+(?:(?:{_ITEM.pattern})(?:{_AFTER_ITEM}))*+"
_EMPTY_OR_QUOTED = r"""(?=.\s*['")}])"""  # A tuple or a set must start with a string, since `(1)` could be a label.
_LIST_LITERAL = re.compile(rf"\[{_ITEMS}\]|{_EMPTY_OR_QUOTED}(?:\({_ITEMS}\)|\{{{_ITEMS}\}})")
_BRACKETED = re.compile(r"\[[^][]*\]|\{[^{}]*\}")
_RESEMBLES_LIST = re.compile(r"""\[.*(,|['"\d]\s+['"\d]).*\]|[({]\s*['"].*,.*['"]\s*[)}]""", re.DOTALL)
"""Brackets around several items, which unlike those of `_LIST_LITERAL` need not be well formed."""


def parse_list_literal(cell: str) -> list[str] | None:
    """Return the items of a list as Python, NumPy or JSON writes one, or None for any other cell."""
    if not _LIST_LITERAL.fullmatch(cell):
        return None
    return [_unquote(item) if item[0] in "'\"" else item for item in _ITEM.findall(cell)]


def _unquote(item: str) -> str:
    """Return a string literal's value, with JSON's or Python's escapes resolved."""
    if "\\" not in item:
        return item[1:-1]
    for parse in (json.loads, ast.literal_eval):
        try:
            with warnings.catch_warnings(action="ignore"):  # Python warns of a backslash that starts no escape.
                return str(parse(item))
        except (ValueError, SyntaxError):
            continue
    return item[1:-1]


def split_labels(cell: str, separator: str | None) -> list[str]:
    """Return the labels in a cell of a multi-label table."""
    items = parse_list_literal(cell)
    if items is not None:
        return items
    if separator is None:
        return [cell]
    if _BRACKETED.fullmatch(cell):
        cell = cell[1:-1]
    return cell.split(separator)


def check_single_labels(labels: Collection[str]) -> None:
    """Raise if some of a table's distinct labels look like several in one cell, which would be learnt as one class."""
    suspects = _suspected_lists(labels)
    if suspects:
        shown = ", ".join(repr(label[:SHOWN_LABEL_LENGTH]) for label in sorted(suspects)[:SHOWN_LABELS])
        raise ValueError(
            f"{len(suspects):,} of the {len(labels):,} different label cells could each hold several labels, such as "
            f"{shown}. If they do, say what parts them, as in --label-separator ';'. If each cell is one label, "
            "pass --whole-labels"
        )


def _suspected_lists(labels: Collection[str]) -> list[str]:
    bracketed = [label for label in labels if _RESEMBLES_LIST.fullmatch(label)]
    if bracketed:
        return bracketed
    for separator in _SEPARATORS:
        joined = _joined_by(separator, labels)
        if joined:
            return joined
    return []


def _joined_by(separator: _Separator, labels: Collection[str]) -> list[str]:
    """Return the labels that seem to be other labels joined by this separator.

    A part is likely to be a label if it also fills a cell alone, or if it comes first in one cell and later in another.
    The steps of a category path such as `Home|Kitchen|Knives` do neither.
    """
    parts_by_label = {}
    for label in labels:
        stripped = map(str.strip, re.split(separator.pattern, label))
        parts = [part for part in stripped if part]
        if len(set(parts)) > 1:
            parts_by_label[label] = parts

    standalone = set(labels)
    first_parts = {parts[0] for parts in parts_by_label.values()}
    later_parts = {part for parts in parts_by_label.values() for part in parts[1:] if part != parts[0]}
    reordered = first_parts & later_parts

    def looks_joined(parts: list[str]) -> bool:
        if separator.pattern == " ":  # Words change places in ordinary phrases too, so one is not enough.
            return all(part in standalone or part in reordered for part in parts)
        if not reordered.isdisjoint(parts):
            return True
        if separator.is_common:
            return all(part in standalone for part in parts)
        return any(part in standalone for part in parts)

    joined = [label for label, parts in parts_by_label.items() if looks_joined(parts)]
    if len(joined) < separator.min_share * len(parts_by_label):
        return []
    return joined
