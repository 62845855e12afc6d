"""Rows of cells, as in CSV and xlsx: where the header is, and what lies below it."""

import itertools
from collections.abc import Iterable, Iterator
from statistics import mode

from ..columns import USUAL_NAMES, Columns, folded, is_id
from .source import Cells, Fault, Record, Source, chosen

TOP_ROWS = 50
"""The header is looked for in this many."""
NO_HEADER = "give the columns by number, as in --text-column 1"
Line = tuple[int, Cells]
"""A row's number and all its cells."""
Top = dict[int, list[str]]
"""The first rows that hold anything, by number, without their trailing empty cells."""


def _trimmed(cells: Cells) -> list[str]:
    cells = [cells] if isinstance(cells, Fault) else cells or ()
    texts = ["" if cell is None else str(cell).strip() for cell in cells]
    while texts and not texts[-1]:
        texts.pop()
    return texts


def top_rows(records: Iterable[Line]) -> Top:
    filled = ((number, row) for number, cells in records if (row := _trimmed(cells)))
    return dict(itertools.islice(filled, TOP_ROWS))


def best_header(top: Top, columns: Columns) -> int:
    """Return the number of the row that names the columns best, among those with only titles above them."""

    def is_title(row: list[str], header: list[str]) -> bool:
        narrower = len(row) < len(header) or sum(map(bool, row)) == 1 < sum(map(bool, header))
        return narrower or (len(row) == 2 and columns.roles_named(header, usual=False) == 2)

    def could_be(number: int) -> bool:
        above = [top[other] for other in top if other < number]
        set_apart = number - 1 not in top and columns.roles_named(top[number]) > 0
        return all(is_title(row, top[number]) or (set_apart and not columns.roles_named(row)) for row in above)

    return max(filter(could_be, top), key=lambda number: header_score(top[number], columns))


def header_score(row: list[str], columns: Columns) -> tuple[int, int, bool]:
    return columns.roles_named(row), columns.roles_named(row, usual=False), sum(map(bool, row)) > 1


def _may_be_data(header: list[str], below: list[list[str]], columns: Columns) -> bool:
    """Whether the one usual name in a two-column header may be a label, as in `what time is it,question`."""
    if len(header) != 2 or columns.roles_named(header) != 1 or columns.roles_named(header, usual=False):
        return False
    known = columns.roles_named(header[1:])
    cells, others = ([row[index] for row in below if len(row) == 2] for index in (known, 1 - known))
    like_texts = len(set(others)) == len(others) and len("".join(others)) > len("".join(cells))
    swapped = like_texts and folded(header[known]) in USUAL_NAMES["text"]
    return not is_id(header[1 - known]) and (header[known] in cells or swapped)


def _header_row(top: Top, columns: Columns, where: str) -> int:
    """Return the header's number, or 0 for none. Stop if the first row could be either header or data."""
    number = min(top) if columns.by_number else best_header(top, columns)
    row = top[number]
    if columns.by_number:
        unflagged = Columns({}, columns.remembered)
        if unflagged.roles_named(row) < 2 and not unflagged.roles_named(row, usual=False):
            return 0
    elif not _may_be_data(row, [top[other] for other in top if other > number], columns):
        return number
    raise ValueError(
        f"{where} {number}, {row[:6]!r:.200}, could be the header or data. If it is the header, pass "
        f"--header-row {number}; if there is none, pass --header-row 0 and {NO_HEADER}"
    )


def read_grid(records: Iterable[Line], columns: Columns, header_row: int | None, name: str, unit: str) -> Source:
    records, ahead = itertools.tee(records)
    top = top_rows(record for record in ahead if record[0] >= (header_row or 0))
    if not top or (header_row and header_row not in top):
        raise ValueError(f"{name} has no {unit} for --header-row {header_row}" if header_row else f"{name} is empty")
    start = _header_row(top, columns, f"{name}, {unit}") if header_row is None else header_row
    if start:
        header = top[start]
        advice = f". If the header is another {unit}, pass --header-row; if there is none, {NO_HEADER}"
        found = columns.find(header, f"{name}, {unit} {start}", advice)
    else:
        header = [str(number + 1) for number in range(mode(map(len, top.values())))]
        advice = ". With no header, columns go by their numbers from 1; if there is one, pass --header-row"
        found = Columns({"text": "1"} if len(header) == len(columns.asked) == 1 else columns.asked).find(
            header, name, advice
        )
    indices, names = chosen(header, found)
    below = _below((record for record in records if record[0] > start), header, indices, bool(start))
    if start:
        return Source(below, unit, f"header in {unit} {start}", names, header)
    how = "no header, " + ", ".join(f"{role} in column {'+'.join(names[role])}" for role in names)
    return Source(below, unit, how, header=[""] * len(header))


def _below(records: Iterable[Line], header: list[str], indices: list[int], is_named: bool) -> Iterator[Record]:
    # In a lone column of texts an empty row is an empty text, unless it only pads the end of the file.
    lone = sum(map(bool, header)) == len(indices) == 1
    too_wide = Fault(f"has more cells than the table's {len(header)}; quote a text that holds the separator")
    waiting: list[int] = []
    for number, cells in records:
        row = _trimmed(cells)
        if not (row or (lone and cells)):
            waiting.append(number)
            continue
        if waiting:
            yield from ((empty, [""] if lone else None, ()) for empty in waiting)
            waiting = []
        if cells is None or isinstance(cells, Fault):
            yield number, cells, ()
        elif len(row) > len(header):
            yield number, too_wide, cells
        elif is_named and row == header and not lone:
            yield number, Fault("repeats the header; remove it"), cells
        else:
            yield number, [cells[index] if index < len(cells) else None for index in indices], cells
