"""Reading texts and labels from a file or a data set, one row at a time, and reporting the bad rows."""

import json
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

from ..messages import say
from .columns import Columns, Names
from .formats.detect import is_standard_input, open_source
from .formats.images import IMAGE_COLUMN
from .formats.source import Fault, JsonNumber, RawRow, Reading, Source
from .label_lists import parse_list_literal, split_labels

MAX_CELL = 100_000
"""The limit on the characters of one text or label."""
SHOWN_ROWS = 100
"""A message lists at most this many kinds of fault, and this many rows for each."""
SEPARATOR_KEY = "label_separator"
"""A saved model keeps its label separator under this key, among its column names."""
NO_LABEL = Fault("has no label; fill it in, or remove the row")
NO_TEXT = Fault("has no text; fill it in, or remove the row")

_NO_BREAK_SPACES = "\xa0\u2007\u202f"
_ZERO_WIDTH_SPACES = "\u200b\u2060\ufeff"
_PLAIN_SPACES = str.maketrans(_NO_BREAK_SPACES, " " * len(_NO_BREAK_SPACES), _ZERO_WIDTH_SPACES)
_MULTI_HOT_VALUES = frozenset({"0", "1", "0.0", "1.0", "true", "false"})


class Row(NamedTuple):
    number: int
    """Its line, row or item in the file, from 1."""
    text: str
    """The text, or an image's path."""
    label: str | list[str] = ""
    """A list in a multi-label table, and "" if no label was asked for."""
    raw: RawRow = ()
    """All its cells, as they were read."""


class InputTable:
    """The rows of one file or several, of folders of images, or of standard input for the path `-`.

    Iterating reads each file in turn, and tells the user which columns and how many rows were used. See `checked_rows`.

    Args:
        sift: Given each file's source and name, it returns the part that is to be read.
    """

    def __init__(
        self,
        paths: Path | Sequence[Path],
        columns: Columns,
        reading: Reading = Reading(),  # noqa: B008
        sift: Callable[[Source, str], Source] = lambda source, _: source,
    ) -> None:
        self.sift = sift
        self.paths = [paths] if isinstance(paths, Path) else list(paths)
        _check_read_together(self.paths)
        self.path = self.paths[0]
        self.columns = columns
        self.reading = reading
        self.name = " + ".join(map(name_of, self.paths))
        self.source = Source((), "", "")
        """What the reader found in the first file. It is empty until iteration begins."""

    @property
    def short_name(self) -> str:
        """The name without folders, which are private and have no place in a model card."""
        return " + ".join(Path(name_of(path)).name for path in self.paths)

    def remembering(self, names: Names | None, multi_label: bool) -> "InputTable":
        """Return this table, set to be read as a model's training file was. Options that the user gave still win.

        Args:
            names: The training table's `to_remember`.
            multi_label: Whether the model is multi-label.
        """
        separator = self.reading.label_separator
        saved_separators = names.get(SEPARATOR_KEY) if names else None
        if saved_separators and not separator:
            separator = saved_separators[0]
        if separator and not multi_label:
            raise ValueError(f"--label-separator is {separator!r}, but the model has one label a row; leave it out")
        columns = replace(self.columns, remembered=names)
        reading = replace(self.reading, multi_label=multi_label, label_separator=separator or None)
        return InputTable(self.paths, columns, reading, self.sift)

    @property
    def to_remember(self) -> Mapping[str, list[str]]:
        """The column names and the label separator, to be saved with a model that is trained on this table."""
        names = dict(self.source.names)
        if self.reading.label_separator:
            names[SEPARATOR_KEY] = [self.reading.label_separator]
        return names

    def __iter__(self) -> Iterator[Row]:
        if len(self.paths) > 1:
            yield from self._rows_of_several()
            return
        with open_source(self.path, self.columns, self.reading, self.name) as source:
            self.source = source
            yield from checked_rows(self.sift(source, self.name), self.name, self.columns.needs_labels, self.reading)

    def _rows_of_several(self) -> Iterator[Row]:
        """Yield the rows with their `raw` cells by name, since each file may have its own columns and types."""
        columns = self.columns
        reading = self.reading
        for path in self.paths:
            name = name_of(path)
            with open_source(path, columns, reading, name) as source:
                header = distinct_names(source.header)
                if path == self.path:
                    self.source = source._replace(header=header, types={})
                    columns = replace(columns, remembered=columns.remembered or source.names)
                for row in checked_rows(self.sift(source, name), name, columns.needs_labels, reading):
                    if isinstance(row.label, list):
                        reading = replace(reading, multi_label=True)
                    if columns.others:
                        row = row._replace(raw=_cells_by_name(row.raw, header, path))
                    yield row


def name_of(path: Path) -> str:
    """Return what messages call a file."""
    return "standard input" if is_standard_input(path) else str(path)


def distinct_names(header: Sequence[str]) -> list[str]:
    """Give a column with no name or a repeated one its position, as in `column_1` or `note_8`."""
    names = []
    for index, name in enumerate(header):
        if not name or name in header[:index]:
            name = f"{name or 'column'}_{index + 1}"
            while name in header:
                name = f"input_{name}"
        names.append(name)
    return names


def _check_read_together(paths: list[Path]) -> None:
    resolved = [path.resolve() for path in paths]
    for index, path in enumerate(paths):
        if resolved[index] in resolved[:index]:
            raise ValueError(f"{name_of(path)} is given twice, which would repeat its rows; give it once")
        if path.is_dir() != paths[0].is_dir():
            raise ValueError(f"{paths[0]} and {path} cannot be read together; give only files, or only folders")


def _cells_by_name(raw: RawRow, header: list[str], path: Path) -> dict[str, object]:
    if isinstance(raw, dict):
        return raw
    if header == [IMAGE_COLUMN] and raw and path.is_dir():  # Two folders may each have an image of this name.
        return {IMAGE_COLUMN: f"{path.as_posix()}/{raw[0]}"}
    cells = (cell.shown if isinstance(cell, Fault) else cell for cell in raw)
    return dict(zip(header, cells, strict=False))


def checked_rows(source: Source, name: str, is_labelled: bool, reading: Reading) -> Iterator[Row]:
    """Yield a source's usable rows, and tell the user what was read.

    Bad rows raise one ValueError, at the end, unless `reading.skip_bad_rows` is set. A skipped row of an unlabelled
    table is yielded with an empty text, so that later rows keep their positions.

    A table may turn out to be multi-label partway through. The rows before that point have a string as their label.
    """
    _say_what_is_read(source, name)
    skip_bad_rows = reading.skip_bad_rows
    label_parser = _LabelParser(reading) if is_labelled else None
    report = _Report(name, source.unit)
    # These are bad rows unless the table turns out to be multi-label.
    rows_without_label: list[Row] = []

    for number, cells, raw in source.records:
        if cells is None:
            report.empty_rows += 1
            continue
        row = cells if isinstance(cells, Fault) else _parse_row(number, cells, raw, label_parser)
        if isinstance(row, Fault):
            report.faults[row.problem].append(number)
            if skip_bad_rows and not is_labelled:
                yield Row(number, "", "", raw)
        elif is_labelled and row.label == "":
            rows_without_label.append(row)
        elif skip_bad_rows or not report.faults:
            report.good_rows += 1
            if row.label == []:
                report.empty_label_sets += 1
            yield row

    multi_label = label_parser is not None and bool(label_parser.multi_label)
    if multi_label:
        report.good_rows += len(rows_without_label)
        report.empty_label_sets += len(rows_without_label)
        for unlabelled in rows_without_label:
            yield unlabelled._replace(label=[])
    elif rows_without_label:
        report.faults[NO_LABEL.problem] = [unlabelled.number for unlabelled in rows_without_label]

    if report.faults and not skip_bad_rows:
        raise ValueError(report.error_message())
    say(report.summary(multi_label))


def as_text(cell: object, role: str) -> str | Fault:
    """Return a cell as text, or the reason why it cannot be a text or a label. An empty cell gives ""."""
    if isinstance(cell, str):
        if len(cell) > MAX_CELL:
            return Fault(f"has a {role} past the limit of {MAX_CELL:,} characters; shorten it")
        return replace_lone_surrogates(cell).replace("\r\n", "\n")
    if isinstance(cell, Fault):
        return cell
    if isinstance(cell, JsonNumber):  # 1.10 is a code, but 1.0 is the number 1.
        return re.sub(r"\.0+$", "", str(cell))
    if cell is None:
        return ""
    if isinstance(cell, bool):
        return json.dumps(cell)
    if isinstance(cell, int | float | Decimal):
        is_nan = cell != cell
        return "" if is_nan else str(cell).removesuffix(".0")
    return Fault(f"has a {type(cell).__name__} as its {role}; store it as text")


def replace_lone_surrogates(text: str) -> str:
    """Replace unpaired surrogates, which UTF-8 cannot encode. A text that was cut inside an emoji has one."""
    if text.isascii():
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def plain_label(name: str) -> str:
    """Return one spelling for labels that look the same: Unicode NFC, with plain spaces and none at the ends."""
    if not name.isascii():
        name = unicodedata.normalize("NFC", name.translate(_PLAIN_SPACES))
    return name.strip()


class _LabelParser:
    """Parses a table's label cells in order, and infers whether the table is multi-label if nobody said so.

    It is multi-label once any cell is a list, or if its first filled cell is a list literal such as `['a', 'b']`.
    """

    def __init__(self, reading: Reading) -> None:
        self.separator = reading.label_separator
        self.multi_label = True if self.separator else reading.multi_label
        """None while it is not known."""
        self.has_seen_label = False

    def parse(self, cell: object) -> str | list[str] | Fault:
        if isinstance(cell, list):
            return self._parse_list(cell)
        text = as_text(cell, "label")
        if isinstance(text, Fault):
            return text
        label = plain_label(text)

        if label and not self.has_seen_label:
            self.has_seen_label = True
            if self.multi_label is None and parse_list_literal(label) is not None:
                self.multi_label = True
        if self.multi_label:
            return _distinct_labels(split_labels(label, self.separator))
        return label

    def _parse_list(self, items: Sequence[object]) -> str | list[str] | Fault:
        if self.multi_label is not False:
            self.multi_label = True
            return _distinct_labels(items)
        if len(items) > 1:
            return Fault("has a list of labels, where one label a row is needed; keep one")
        return self.parse(items[0] if items else None)


def _distinct_labels(items: Sequence[object]) -> list[str] | Fault:
    """Return one row's labels in order, without repeats or empty ones."""
    labels = []
    for item in items:
        text = as_text(item, "label")
        if isinstance(text, Fault):
            return text
        labels.append(plain_label(text))
    if len(labels) > 2 and _MULTI_HOT_VALUES.issuperset(labels):
        return Fault("has a 0 or 1 for every label; list the names of those that it has")
    return list(dict.fromkeys(filter(None, labels)))


def _parse_row(number: int, cells: Sequence[object], raw: RawRow, label_parser: _LabelParser | None) -> Row | Fault:
    """Join a record's text cells and, with a `label_parser`, parse its last cell as the label."""
    text_cells = cells if label_parser is None else cells[:-1]
    parts = []
    for cell in text_cells:
        part = as_text(cell, "text")
        if isinstance(part, Fault):
            return part
        if part:
            parts.append(part)
    text = " ".join(parts)
    if label_parser is None:
        return Row(number, text, "", raw)

    label = label_parser.parse(cells[-1])
    if isinstance(label, Fault):
        return label
    if not text.strip():
        return NO_LABEL if label == "" else NO_TEXT
    return Row(number, text, label, raw)


def _say_what_is_read(source: Source, name: str) -> None:
    details = [source.description] if source.description else []
    for role, column_names in source.names.items():
        details.append(f"{role} from {' + '.join(map(repr, column_names))}")
    say(f"Reading {name}: {', '.join(details)}.")


class _Report:
    """Counts the rows of one table, and words the outcome."""

    def __init__(self, name: str, unit: str) -> None:
        self.name = name
        self.unit = unit
        self.good_rows = 0
        self.empty_rows = 0
        self.empty_label_sets = 0
        self.faults: defaultdict[str, list[int]] = defaultdict(list)
        """The numbers of the bad rows, by their problem."""

    @property
    def bad_rows(self) -> int:
        return sum(len(numbers) for numbers in self.faults.values())

    def error_message(self) -> str:
        return f"{self.name} has {self.bad_rows:,} bad row(s); mend them, or pass --skip-bad-rows:{self._list_faults()}"

    def summary(self, multi_label: bool) -> str:
        message = f"Read {self.good_rows:,} row(s) of {self.name}"
        if multi_label:
            message += f" as multi-label, {self.empty_label_sets:,} with no label"
        if self.empty_rows:
            message += f", and passed over {self.empty_rows:,} empty one(s)"
        message += "."
        if self.faults:
            message += f" Skipped {self.bad_rows:,} bad row(s):{self._list_faults()}"
        return message

    def _list_faults(self) -> str:
        """Return an indented line for each problem, in the order in which they first occur."""
        problems = sorted(self.faults, key=lambda problem: self.faults[problem][0])
        return "".join(f"\n  {self._list_rows(self.faults[problem])} {problem}" for problem in problems[:SHOWN_ROWS])

    def _list_rows(self, numbers: list[int]) -> str:
        if len(numbers) == 1:
            return f"{self.unit} {numbers[0]}"
        shown = ", ".join(map(str, numbers[:SHOWN_ROWS]))
        if len(numbers) > SHOWN_ROWS:
            shown += f" and {len(numbers) - SHOWN_ROWS:,} more"
        return f"each of {self.unit}s {shown}"
