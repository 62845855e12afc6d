"""Texts and labels from a file or a data set, one row at a time. Every cell stays text."""

import json
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple

from ..messages import say
from .columns import Columns, Names
from .formats.detect import open_source
from .formats.source import Fault, Number, Reading, Source, Whole
from .label_lists import split_labels, written_list

MAX_CELL = 100_000
"""Characters."""
SHOWN_ROWS = 100
"""For each kind of fault."""
UNSEEN_MARKS = str.maketrans("\xa0\u2007\u202f", "   ", "\u200b\u2060\ufeff")
"""No-break spaces, and spaces of no width."""
NO_LABEL = Fault("has no label; fill it in, or remove the row")
SEPARATOR = "label_separator"
"""Its key among the names that a model remembers."""


class Row(NamedTuple):
    number: int
    text: str
    """Or an image's path."""
    label: Any = ""
    """A string, or a list of them in a multi-label table."""
    whole: Whole = ()


class InputTable:
    """The rows of a file, or of standard input for `-`. Reading them says which columns and how many rows were used.

    Bad rows raise one ValueError, at the end. If they are skipped and no label is needed, each gives an empty text,
    so that later rows keep their places.
    """

    def __init__(self, path: Path, columns: Columns, reading: Reading = Reading()) -> None:  # noqa: B008
        self.path, self.columns, self.reading = path, columns, reading
        self.name = "standard input" if str(path) == "-" else str(path)
        self.source = Source((), "", "")
        """What was found, once reading has begun."""

    def remembering(self, names: Names | None, multi_label: bool) -> "InputTable":
        """Return this table, to be read as a model's training rows were unless a flag says otherwise."""
        separator = self.reading.label_separator or next(iter((names or {}).get(SEPARATOR) or ()), None)
        if separator and not multi_label:
            raise ValueError(f"--label-separator is {separator!r}, but the model has one label a row; leave it out")
        reading = replace(self.reading, multi_label=multi_label, label_separator=separator)
        return InputTable(self.path, replace(self.columns, remembered=names), reading)

    @property
    def to_remember(self) -> Mapping[str, list[str]]:
        return {**self.source.names, **({SEPARATOR: [mark]} if (mark := self.reading.label_separator) else {})}

    def __iter__(self) -> Iterator[Row]:
        with open_source(self.path, self.columns, self.reading, self.name) as self.source:
            yield from checked_rows(self.source, self.name, "label" in self.columns.asked, self.reading)


class _Labels:
    """Reads label cells. Unless it is told, a list shows that rows have several labels, as does a first written one."""

    def __init__(self, reading: Reading) -> None:
        self.separator, self.is_first = reading.label_separator, True
        self.several = True if self.separator else reading.multi_label

    def __call__(self, cell: Any) -> str | list[str] | Fault:
        if isinstance(cell, list):
            if self.several is False and len(cell) > 1:
                return Fault("has a list of labels, where one label a row is needed; keep one")
            if self.several is False:
                return self(next(iter(cell), None))
            self.several = True
            return self._listed(cell)
        text = as_text(cell, "label")
        if isinstance(text, Fault):
            return text
        text = plain_label(text)
        if text and self.is_first and self.several is None:
            self.is_first, self.several = False, written_list(text) is not None or None
        return self._listed(split_labels(text, self.separator)) if self.several else text

    @staticmethod
    def _listed(cells: Sequence[Any]) -> list[str] | Fault:
        labels = []
        for cell in cells:
            if isinstance(text := as_text(cell, "label"), Fault):
                return text
            labels.append(plain_label(text))
        if len(labels) > 2 and set(labels) <= {"0", "1", "0.0", "1.0", "true", "false"}:
            return Fault("has a 0 or 1 for every label; list the names of those that it has")
        return list(dict.fromkeys(filter(None, labels)))


def checked_rows(source: Source, name: str, is_labelled: bool, reading: Reading) -> Iterator[Row]:
    """Yield the usable rows. Those before the first that shows a table to be multi-label have a string as label."""
    used = [f"{role} from {' + '.join(map(repr, names))}" for role, names in source.names.items()]
    say(f"Reading {name}: {', '.join(filter(None, [source.how, *used]))}.")
    count, empty, bare, faults, skips = 0, 0, 0, defaultdict(list), reading.skip_bad_rows
    labels = _Labels(reading)
    unlabelled: list[Row] = []  # They are bad only if no later row has several labels.
    for number, cells, whole in source.records:
        if cells is None:
            empty += 1
            continue
        row = cells if isinstance(cells, Fault) else _row(number, cells, whole, labels if is_labelled else None)
        if isinstance(row, Fault):
            faults[row.problem].append(number)
            if skips and not is_labelled:
                yield Row(number, "", "", whole)
        elif is_labelled and row.label == "":
            unlabelled.append(row)
        elif skips or not faults:
            count, bare = count + 1, bare + (row.label == [])
            yield row
    if labels.several:
        count += len(unlabelled)
        yield from (row._replace(label=[]) for row in unlabelled)
    elif unlabelled:
        faults[NO_LABEL.problem] = [row.number for row in unlabelled]
    bad, in_order = sum(map(len, faults.values())), sorted(faults.items(), key=lambda fault: fault[1][0])
    listing = "".join(f"\n  {_places(source.unit, numbers)} {problem}" for problem, numbers in in_order[:SHOWN_ROWS])
    if bad and not skips:
        raise ValueError(f"{name} has {bad:,} bad row(s); mend them, or pass --skip-bad-rows:{listing}")
    notes = f" as multi-label, {bare + len(unlabelled):,} with no label" if is_labelled and labels.several else ""
    notes += f", and passed over {empty:,} empty one(s)" if empty else ""
    say(f"Read {count:,} row(s) of {name}{notes}." + (f" Skipped {bad:,} bad row(s):{listing}" if bad else ""))


def _places(unit: str, numbers: list[int]) -> str:
    more = f" and {len(numbers) - SHOWN_ROWS:,} more" if len(numbers) > SHOWN_ROWS else ""
    shown = ", ".join(map(str, numbers[:SHOWN_ROWS])) + more
    return f"each of {unit}s {shown}" if len(numbers) > 1 else f"{unit} {shown}"


def plain_label(name: str) -> str:
    """Return one spelling for labels that look the same, such as an accented letter as one character or as two."""
    return (name if name.isascii() else unicodedata.normalize("NFC", name.translate(UNSEEN_MARKS))).strip()


def _row(number: int, cells: Sequence[Any], whole: Whole, labels: _Labels | None) -> Row | Fault:
    texts = []
    for cell in cells[:-1] if labels else cells:
        if isinstance(text := as_text(cell, "text"), Fault):
            return text
        texts.append(text)
    text, label = " ".join(filter(None, texts)), labels(cells[-1]) if labels else ""
    if isinstance(label, Fault):
        return label
    if labels and not text.strip():
        return NO_LABEL if label == "" else Fault("has no text; fill it in, or remove the row")
    return Row(number, text, label, whole)


def as_text(cell: Any, role: str) -> str | Fault:
    if isinstance(cell, str):
        if len(cell) > MAX_CELL:
            return Fault(f"has a {role} past the limit of {MAX_CELL:,} characters; shorten it")
        return whole_characters(cell).replace("\r\n", "\n")
    if isinstance(cell, Fault):
        return cell
    if isinstance(cell, Number):  # 1.10 is a code, but 1.0 is the number 1.
        return re.sub(r"\.0+$", "", str(cell))
    if not isinstance(cell, int | float | Decimal | None):
        return Fault(f"has a {type(cell).__name__} as its {role}; store it as text")
    if cell is None or cell != cell:
        return ""
    return json.dumps(cell) if isinstance(cell, bool) else str(cell).removesuffix(".0")


def whole_characters(text: str) -> str:
    """Replace the half of a surrogate pair that a text holds if it was cut in an emoji, since UTF-8 has none."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
