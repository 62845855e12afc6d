"""Reading CSV and TSV, and detecting their delimiter."""

import csv
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ..columns import Columns
from .grid import read_grid
from .header import NumberedRow, header_score, likeliest_header, top_rows
from .lines import MAX_LINE, peek_lines
from .source import Fault, Reading, Source

DELIMITERS = {",": "commas", ";": "semicolons", "\t": "tabs", "|": "bars"}
"""Those that are detected, with their names in messages."""
BROKEN_QUOTE = Fault("has a broken quotation; mend it, or pass --no-quotes if quotation marks are ordinary characters")
AMBIGUOUS_QUOTE = Fault(
    "could be a row, or part of one quoted cell; pass --quotes if it is quoted, "
    "or --no-quotes if quotation marks are ordinary characters"
)


class HeaderGuess(NamedTuple):
    delimiter: str
    line_number: int
    cells: list[str]


def read_delimited(lines: Iterator[str], columns: Columns, reading: Reading, name: str) -> Source:
    top, lines = peek_lines(lines)
    delimiter = reading.delimiter
    if not delimiter:
        delimiter = _detect_delimiter(top, columns, reading, name)
    rows = _parse_rows(lines, delimiter, reading.quotes)
    source = read_grid(rows, columns, reading.header_row, name, "line")
    delimiter_name = DELIMITERS.get(delimiter, repr(delimiter))
    return source._replace(description=f"split at {delimiter_name}, {source.description}")


def guess_header(lines: list[str], columns: Columns, reading: Reading) -> HeaderGuess:
    """Try each delimiter on a file's first lines, and return the best header. Blank lines give one with no cells."""
    default = _default_delimiter(reading)
    others = [delimiter for delimiter in DELIMITERS if delimiter != default]
    guesses = []
    for delimiter in [default, *others]:  # The first wins a tie.
        top = top_rows(_parse_rows(lines, delimiter, reading.quotes))
        if top:
            number = reading.header_row if reading.header_row else likeliest_header(top, columns)
            guesses.append(HeaderGuess(delimiter, number, top.get(number, [])))
    if not guesses:
        return HeaderGuess(default, 0, [])
    return max(guesses, key=lambda guess: header_score(guess.cells, columns))


def _default_delimiter(reading: Reading) -> str:
    return "\t" if reading.format == "tsv" else ","


def _detect_delimiter(lines: list[str], columns: Columns, reading: Reading, name: str) -> str:
    """Return the delimiter that gives the best header or, if there are no names to go by, rows of equal width."""
    if reading.header_row != 0 and not columns.by_number:
        header = guess_header(lines, columns, reading)
        if columns.count_roles(header.cells) > 0:
            return header.delimiter

    candidates = [delimiter for delimiter in DELIMITERS if _splits_evenly(lines, delimiter, reading.quotes)]
    if not candidates:
        return _default_delimiter(reading)
    if "\t" in candidates:
        return "\t"
    if len(candidates) > 1:
        choices = " or ".join(DELIMITERS[delimiter] for delimiter in candidates)
        raise ValueError(f"{name} could be split at {choices}; pass --delimiter")
    return candidates[0]


def _splits_evenly(lines: list[str], delimiter: str, quotes: bool | None) -> bool:
    """Whether more than half of the non-empty rows get the same number of cells, and at least two."""
    rows = _parse_rows(lines, delimiter, quotes)
    rows_by_width = Counter(len(cells) for _, cells in rows if isinstance(cells, list) and cells)
    return any(width > 1 and count > rows_by_width.total() / 2 for width, count in rows_by_width.items())


def _parse_rows(lines: Iterable[str], delimiter: str, quotes: bool | None) -> Iterator[NumberedRow]:
    """Yield each row with the number of its first line. A quoting error gives a `Fault`, and parsing goes on."""
    unread = iter(lines)
    to_reread: deque[str] = deque()
    row_lines: list[str] = []  # The lines that the parser has consumed for the current row.

    def feed_parser() -> Iterator[str]:
        while True:
            line = to_reread.popleft() if to_reread else next(unread, "")
            if not line:
                return
            row_lines.append(line)
            yield line

    csv.field_size_limit(MAX_LINE)
    # Many programs write tabs and bars with no quoting at all. Two stray quotation marks then look like one long cell.
    may_be_unquoted = quotes is None and delimiter in "\t|"
    number = 1
    while True:
        try:
            for cells in _csv_reader(feed_parser(), delimiter, quotes):
                if may_be_unquoted and len(row_lines) > 1 and _are_whole_rows(row_lines, delimiter, len(cells)):
                    for offset in range(len(row_lines)):
                        yield number + offset, AMBIGUOUS_QUOTE
                else:
                    yield number, cells
                number += len(row_lines)
                row_lines.clear()
            return
        except csv.Error:
            # Only the row's first line is at fault, so the lines that its open quotation swallowed are parsed again.
            yield number, BROKEN_QUOTE
            number += 1
            to_reread.extendleft(reversed(row_lines[1:]))
            row_lines.clear()


def _csv_reader(lines: Iterable[str], delimiter: str, quotes: bool | None) -> Iterator[list[str]]:
    return csv.reader(
        lines,
        delimiter=delimiter,
        quoting=csv.QUOTE_NONE if quotes is False else csv.QUOTE_MINIMAL,
        skipinitialspace=delimiter != "\t",
        strict=True,
    )


def _are_whole_rows(lines: list[str], delimiter: str, width: int) -> bool:
    """Whether each line has exactly the delimiters of a row of `width` cells."""
    return all(line.count(delimiter) == width - 1 for line in lines)
