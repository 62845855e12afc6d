"""CSV and TSV."""

import csv
import itertools
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from typing import Any

from ..columns import Columns
from .grid import Line, best_header, header_score, read_grid, top_rows
from .lines import MAX_LINE, TOP_LINES
from .source import Fault, Reading, Source

DELIMITERS = {",": "commas", ";": "semicolons", "\t": "tabs", "|": "bars"}
BROKEN = Fault("has a broken quotation; mend it, or pass --no-quotes if quotation marks are ordinary characters")
MERGED = Fault(
    "could be a row, or part of one quoted cell; pass --quotes if it is quoted, "
    "or --no-quotes if quotation marks are ordinary characters"
)


def _records(lines: Iterable[str], delimiter: str, quotes: bool | None) -> Iterator[Line]:
    source, number = iter(lines), 1
    taken: list[str] = []
    again: deque[str] = deque()

    def feed() -> Iterator[str]:
        while line := again.popleft() if again else next(source, ""):
            taken.append(line)
            yield line

    csv.field_size_limit(MAX_LINE)
    dialect: dict[str, Any] = {"delimiter": delimiter, "strict": True, "skipinitialspace": delimiter != "\t"}
    dialect["quoting"] = csv.QUOTE_NONE if quotes is False else csv.QUOTE_MINIMAL
    # Many programs write tabs and bars with no quoting at all, and then two stray marks look like one long cell.
    in_doubt = quotes is None and delimiter in "\t|"
    while True:
        try:
            for cells in csv.reader(feed(), **dialect):
                merged = in_doubt and len(taken) > 1 and all(line.count(delimiter) == len(cells) - 1 for line in taken)
                yield number, MERGED if merged else cells
                if merged:
                    yield from ((number + line, MERGED) for line in range(1, len(taken)))
                number += len(taken)
                taken.clear()
            return
        except csv.Error:
            # Only the first line is at fault, so those that its quotation swallowed are read again.
            yield number, BROKEN
            number += 1
            again.extendleft(reversed(taken[1:]))
            taken.clear()


def headers(lines: list[str], columns: Columns, reading: Reading) -> dict[str, tuple[int, list[str]]]:
    """Return the header's line and cells under each delimiter, the likeliest first."""
    found = {}
    for delimiter in dict.fromkeys(["\t" if reading.format == "tsv" else ",", *DELIMITERS]):
        if top := top_rows(_records(lines, delimiter, reading.quotes)):
            number = reading.header_row or best_header(top, columns)
            found[delimiter] = number, top.get(number, [])
    return dict(sorted(found.items(), key=lambda item: header_score(item[1][1], columns), reverse=True))


def _delimiter(lines: list[str], columns: Columns, reading: Reading, name: str) -> str:
    """Return the delimiter under which the header names most or, with no names to go by, the rows are even."""
    default = "\t" if reading.format == "tsv" else ","
    if reading.header_row != 0 and not columns.by_number:
        return next(iter(headers(lines, columns, reading)), default)
    even = []
    for delimiter in DELIMITERS:
        widths = Counter(len(cells) for _, cells in _records(lines, delimiter, reading.quotes) if type(cells) is list)
        if any(width > 1 and 2 * count > widths.total() - widths[0] for width, count in widths.items()):
            even.append(delimiter)
    if len(even) > 1 and "\t" not in even:
        raise ValueError(f"{name} could be split at {' or '.join(map(DELIMITERS.__getitem__, even))}; pass --delimiter")
    return "\t" if "\t" in even else next(iter(even), default)


def read_delimited(lines: Iterator[str], columns: Columns, reading: Reading, name: str) -> Source:
    top = list(itertools.islice(lines, TOP_LINES))
    delimiter = reading.delimiter or _delimiter(top, columns, reading, name)
    records = _records(itertools.chain(top, lines), delimiter, reading.quotes)
    source = read_grid(records, columns, reading.header_row, name, "line")
    return source._replace(how=f"split at {DELIMITERS.get(delimiter, repr(delimiter))}, {source.how}")
