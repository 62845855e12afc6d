"""Texts and labels from a file or a data set, one row at a time. Every cell stays text."""

import json
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple

from .columns import Columns, Names
from .console import say
from .formats.detect import open_source
from .formats.source import Fault, Reading, Source

MAX_CELL = 100_000
"""Characters."""
SHOWN_ROWS = 100
"""For each kind of fault."""
UNSEEN_MARKS = str.maketrans("\xa0\u2007\u202f", "   ", "\u200b\u2060\ufeff")
"""No-break spaces, and spaces of no width."""


class Row(NamedTuple):
    number: int
    text: str
    label: str = ""


class Table:
    """The rows of a file, or of standard input for `-`. Reading them says which columns and how many rows were used.

    Bad rows raise one ValueError, at the end. If they are skipped and no label is needed, each gives an empty text,
    so that later rows keep their places.
    """

    def __init__(self, path: Path, columns: Columns, reading: Reading = Reading()) -> None:  # noqa: B008
        self.path, self.columns, self.reading = path, columns, reading
        self.name = "standard input" if str(path) == "-" else str(path)
        self.names: Mapping[str, list[str]] = {}
        """The columns that were found, once reading has begun."""

    def remembering(self, names: Names | None) -> "Table":
        """Return this table, looking first for the columns that a model was trained with."""
        return Table(self.path, Columns(self.columns.asked, names), self.reading)

    def __iter__(self) -> Iterator[Row]:
        with open_source(self.path, self.columns, self.reading, self.name) as source:
            self.names = source.names
            yield from checked_rows(source, self.name, "label" in self.columns.asked, self.reading.skip_bad_rows)


def checked_rows(source: Source, name: str, is_labelled: bool, skip_bad_rows: bool) -> Iterator[Row]:
    used = [f"{role} from {' + '.join(map(repr, names))}" for role, names in source.names.items()]
    say(f"Reading {name}: {', '.join(filter(None, [source.how, *used]))}.")
    count, empty, faults = 0, 0, defaultdict(list)
    for number, cells in source.records:
        row = cells if cells is None or isinstance(cells, Fault) else _row(number, cells, is_labelled)
        if row is None:
            empty += 1
        elif isinstance(row, Fault):
            faults[row.problem].append(number)
            if skip_bad_rows and not is_labelled:
                yield Row(number, "")
        elif skip_bad_rows or not faults:
            count += 1
            yield row
    bad = sum(map(len, faults.values()))
    listing = "".join(f"\n  {_places(source.unit, numbers)} {problem}" for problem, numbers in faults.items())
    if bad and not skip_bad_rows:
        raise ValueError(f"{name} has {bad:,} bad row(s); mend them, or pass --skip-bad-rows:{listing}")
    passed = f", and passed over {empty:,} empty one(s)" if empty else ""
    say(f"Read {count:,} row(s) of {name}{passed}." + (f" Skipped {bad:,} bad row(s):{listing}" if bad else ""))


def _places(unit: str, numbers: list[int]) -> str:
    more = f" and {len(numbers) - SHOWN_ROWS:,} more" if len(numbers) > SHOWN_ROWS else ""
    shown = ", ".join(map(str, numbers[:SHOWN_ROWS])) + more
    return f"each of {unit}s {shown}" if len(numbers) > 1 else f"{unit} {shown}"


def plain_label(name: str) -> str:
    """Return one spelling for labels that look the same, such as an accented letter as one character or as two."""
    return unicodedata.normalize("NFC", name.translate(UNSEEN_MARKS)).strip()


def _row(number: int, cells: Sequence[Any], is_labelled: bool) -> Row | Fault:
    texts = []
    for index, cell in enumerate(cells, 1):
        text = _as_text(cell, "label" if is_labelled and index == len(cells) else "text")
        if isinstance(text, Fault):
            return text
        texts.append(text)
    label = plain_label(texts.pop()) if is_labelled else ""
    row = Row(number, " ".join(filter(None, texts)), label)
    if is_labelled and not (label and row.text.strip()):
        return Fault(f"has no {'text' if label else 'label'}; fill it in, or remove the row")
    return row


def _as_text(cell: Any, role: str) -> str | Fault:
    if isinstance(cell, str):
        if len(cell) > MAX_CELL:
            return Fault(f"has a {role} past the limit of {MAX_CELL:,} characters; shorten it")
        # A text that was cut in the middle of an emoji holds half a surrogate pair, which no tokenizer takes.
        return cell.encode("utf-16", "surrogatepass").decode("utf-16", "replace").replace("\r\n", "\n")
    if isinstance(cell, Fault):
        return cell
    if isinstance(cell, list) and role == "label":
        return Fault("has a list of labels, but the model learns one label a row; keep one")
    if not isinstance(cell, int | float | Decimal | None):
        return Fault(f"has a {type(cell).__name__} as its {role}; store it as text")
    if cell is None or cell != cell:
        return ""
    return json.dumps(cell) if isinstance(cell, bool) else str(cell).removesuffix(".0")
