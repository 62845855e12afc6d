"""Reading texts and labels from files as people save them, one row at a time. Every cell stays text."""

import contextlib
import csv
import gzip
import itertools
import json
import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from .columns import Columns

MAX_CELL = 100_000
MAX_LINE = 1_000_000
"""Characters."""
HEADER_SEARCH = 30
DELIMITERS = {".csv": ",;\t|", ".tsv": "\t,;|", ".txt": "\t,;|"}
Numbered = tuple[int, Sequence[Any]]


class Row(NamedTuple):
    place: str
    text: str
    label: str = ""


class Table:
    """The rows of a file. Only wholly empty rows are passed over."""

    def __init__(self, path: Path, columns: Columns, encoding: str = "utf-8-sig") -> None:
        self.path, self.columns, self.encoding = path, columns, encoding
        self.zipped = path.suffix.lower() == ".gz"
        self.suffix = (path.with_suffix("") if self.zipped else path).suffix.lower()
        self.names: dict[str, str] = {}
        """The columns that were found, once reading has begun."""

    def __iter__(self) -> Iterator[Row]:
        readers = {
            ".jsonl": self._json,
            ".json": self._json,
            ".ndjson": self._json,
            **dict.fromkeys(DELIMITERS, self._csv),
        }
        readers |= {} if self.zipped else {".parquet": self._parquet, ".xlsx": self._workbook}
        if self.suffix not in readers:
            raise ValueError(f"{self.path} is not a known kind of file; save it as one of {', '.join(readers)}")
        try:
            for place, cells in readers[self.suffix]():
                yield checked_row(place, cells)
        except UnicodeError as error:
            raise ValueError(
                f"{self.path} is not {self.encoding.removesuffix('-sig')} text ({error}); save it as UTF-8, or name "
                "its encoding, such as --encoding cp1252 or --encoding utf-16"
            ) from error
        except (EOFError, gzip.BadGzipFile, zlib.error, zipfile.BadZipFile, LookupError) as error:
            raise ValueError(f"{self.path} cannot be read as {self.path.suffix}: {error}") from error

    def _find(self, header: Sequence[str], where: str) -> list[int]:
        indices = self.columns.find(header, where)
        self.names = {role: header[index] for role, index in zip(self.columns.asked, indices, strict=True)}
        return indices

    def _lines(self) -> Iterator[str]:
        with (gzip.open if self.zipped else open)(self.path, "rt", encoding=self.encoding, newline="") as file:
            for number, line in enumerate(iter(lambda: str(file.readline(MAX_LINE + 1)), ""), 1):
                if len(line) > MAX_LINE:
                    raise ValueError(f"{self.path}, line {number} is past the limit of {MAX_LINE:,} characters")
                if "\0" in line:
                    raise UnicodeError(f"line {number} holds a zero byte")
                yield line

    def _json(self) -> Iterator[tuple[str, Sequence[Any]]]:
        keys: list[str] = []
        indices: list[int] = []
        for number, line in enumerate(self._lines(), 1):
            place = f"{self.path}, line {number}"
            if not line.strip():
                continue
            try:
                record = json.loads(line, parse_float=str, parse_int=str, parse_constant=lambda _: None)
            except (ValueError, RecursionError) as error:
                raise ValueError(f"{place} is not JSON ({error}); JSON Lines has one object on each line") from error
            if not isinstance(record, dict):
                raise ValueError(f"{place} is not a JSON object; JSON Lines has one object on each line")
            if list(record) != keys:
                # Later lines must use the first one's columns, whatever else they hold.
                keys = list(record)
                indices = Columns(dict(self.names)).find(keys, place) if self.names else self._find(keys, place)
            yield place, [record[keys[index]] for index in indices]

    def _parquet(self) -> Iterator[tuple[str, Sequence[Any]]]:
        import pyarrow.parquet

        with pyarrow.parquet.ParquetFile(self.path) as file:
            self._find(file.schema_arrow.names, str(self.path))
            names, numbers = list(self.names.values()), itertools.count(1)
            for batch in file.iter_batches(4096, columns=names):
                for cells in zip(*(batch[name].to_pylist() for name in names), strict=True):
                    yield f"{self.path}, row {next(numbers)}", cells

    def _records(self, delimiter: str, strict: bool) -> Iterator[Numbered]:
        csv.field_size_limit(MAX_LINE)
        reader, start = (
            csv.reader(self._lines(), delimiter=delimiter, strict=strict, skipinitialspace=delimiter != "\t"),
            1,
        )
        try:
            for cells in reader:
                yield start, cells
                start = reader.line_num + 1
        except csv.Error as error:
            raise ValueError(f"{self.path}, line {start}: {error}; check the quotation marks in this row") from error

    def _csv(self) -> Iterator[tuple[str, Sequence[Any]]]:
        def score(delimiter: str) -> tuple[int, int]:
            with contextlib.closing(self._records(delimiter, strict=False)) as records:  # type: ignore[type-var]
                return self._best_header(list(itertools.islice(_filled(records), HEADER_SEARCH)))[0]

        return self._below_header(
            self._records(max(DELIMITERS[self.suffix], key=score), strict=True), f"{self.path}, line"
        )

    def _workbook(self) -> Iterator[tuple[str, Sequence[Any]]]:
        import openpyxl

        def records(sheet: Any) -> Iterator[Numbered]:
            sheet.reset_dimensions()  # Some programs state a smaller size than they write.
            return ((number, [_shown(cell) for cell in row]) for number, row in enumerate(sheet.iter_rows(), 1))

        with contextlib.closing(openpyxl.load_workbook(self.path, read_only=True, data_only=True)) as book:
            tops = {sheet: list(itertools.islice(_filled(records(sheet)), HEADER_SEARCH)) for sheet in book.worksheets}
            roles = {sheet: self._best_header(top)[0][0] for sheet, top in tops.items()}
            sheets = [sheet for sheet in roles if roles[sheet] == max(roles.values())]
            if len(sheets) > 1 and roles[sheets[0]]:
                raise ValueError(f"{self.path} has a table on each of the sheets {[s.title for s in sheets]}; keep one")
            yield from self._below_header(records(sheets[0]), f"{self.path}, row")

    def _best_header(self, top: Sequence[Numbered]) -> tuple[tuple[int, int], int]:
        """Return the header's score (roles named, cells filled) and its index; failing that, the widest row's."""
        widths = [sum(bool(str(cell).strip()) for cell in cells) for _, cells in top]
        for index, (_, cells) in enumerate(top):
            roles = self.columns.roles_named(list(map(str, cells)))
            # One name may be a piece of data, so then only a title, which is narrower, may stand above it.
            if roles == 2 or (roles and max(widths[:index], default=0) < widths[index]):
                return (roles, widths[index]), index
        return (0, max(widths, default=0)), widths.index(max(widths)) if widths else 0

    def _below_header(self, records: Iterable[Numbered], where: str) -> Iterator[tuple[str, Sequence[Any]]]:
        rows = _filled(records)
        top = list(itertools.islice(rows, HEADER_SEARCH))
        if not top:
            raise ValueError(f"{self.path} is empty")
        first = self._best_header(top)[1]
        header = list(map(str, top[first][1]))
        indices = self._find(header, f"{where} {top[first][0]}")
        width = max(index for index, name in enumerate(header) if name.strip()) + 1
        for number, cells in itertools.chain(top[first + 1 :], rows):
            if any(str(cell).strip() for cell in cells[width:]):
                raise ValueError(
                    f"{where} {number} has more cells than the header; quote a text that holds the separator"
                )
            if list(cells[:width]) == header[:width] and width > 1:
                raise ValueError(f"{where} {number} repeats the header; remove it")
            yield f"{where} {number}", [cells[index] if index < len(cells) else None for index in indices]


def _filled(records: Iterable[Numbered]) -> Iterator[Numbered]:
    return (record for record in records if any(str(cell).strip() for cell in record[1]))


def _shown(cell: Any) -> Any:
    """Return a number as the sheet shows it, where its format is plain digits: 007 and 1.10 are not 7 and 1.1."""
    value = cell.value
    if type(value) in (int, float) and (digits := re.fullmatch(r"0+(?:\.(0+))?", cell.number_format)):
        text = f"{value:0{len(digits[0])}.{len(digits[1] or '')}f}"
        return text if float(text) == value else value
    return "" if value is None else value


def checked_row(place: str, cells: Sequence[Any]) -> Row:
    """Return a row from its text and, if it needs one, its label."""
    texts = []
    for role, cell in zip(("text", "label"), cells, strict=False):
        if not isinstance(cell, str | int | float | None):
            raise ValueError(f"{place}: the {role} is a {type(cell).__name__}, but must be one piece of text")
        text = "" if cell is None or cell != cell else cell if isinstance(cell, str) else json.dumps(cell)
        if len(text) > MAX_CELL:
            raise ValueError(f"{place}: the {role} is past the limit of {MAX_CELL:,} characters")
        if len(cells) > 1 and not text.strip():
            raise ValueError(f"{place} has no {role}; fill it in, or remove the row")
        texts.append(text.replace("\r\n", "\n"))
    return Row(place, texts[0], *(label.replace("\xa0", " ").strip() for label in texts[1:]))
