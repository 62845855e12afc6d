"""Turning a grid of cells, from a CSV file or a sheet, into records."""

import itertools
import statistics
from collections.abc import Iterable, Iterator
from dataclasses import replace

from ..columns import Columns
from .header import NO_HEADER, NO_HEADER_ADVICE, NumberedRow, count_filled, find_header, top_rows, trimmed_texts
from .source import Fault, Record, Selection, Source

REPEATED_HEADER = Fault("repeats the header; remove it")


def read_grid(rows: Iterable[NumberedRow], columns: Columns, header_row: int | None, name: str, unit: str) -> Source:
    """Find the header and the columns, and return the rows below the header.

    Args:
        header_row: The header's row number, `NO_HEADER`, or None to detect it.
        name: What messages call the file.
        unit: What messages call a row.
    """
    rows, lookahead = itertools.tee(rows)
    first_number = 0 if header_row is None else header_row
    top = top_rows((number, cells) for number, cells in lookahead if number >= first_number)
    if header_row and header_row not in top:
        raise ValueError(f"{name} has no {unit} for --header-row {header_row}")
    if not top:
        raise ValueError(f"{name} is empty")

    # A sheet's rows may differ in width. In a CSV file, a wider row shows a missing quotation.
    is_sheet = unit == "row"
    if header_row is None:
        header_row = find_header(top, columns, f"{name}, {unit}")
    if header_row == NO_HEADER:
        widths = [len(row) for row in top.values()]
        width = max(widths if is_sheet else statistics.multimode(widths))
        return _read_without_header(rows, width, columns, name, unit)

    header = top[header_row]
    if is_sheet:  # Its last columns may have no names.
        width = statistics.mode(len(row) for number, row in top.items() if number >= header_row)
        header = header + [""] * (width - len(header))
    advice = f". If the header is another {unit}, pass --header-row; if there is none, {NO_HEADER_ADVICE}"
    selection = Selection.of(header, columns.find(header, f"{name}, {unit} {header_row}", advice))
    records = _records(rows, header_row, header, selection.indices)
    return Source(records, unit, f"header in {unit} {header_row}", selection.names, header)


def _read_without_header(rows: Iterable[NumberedRow], width: int, columns: Columns, name: str, unit: str) -> Source:
    numbers = [str(number) for number in range(1, width + 1)]
    asked = columns.asked
    if width == 1 and len(asked) == 1:
        asked = {"text": "1"}
    advice = ". With no header, columns go by their numbers from 1; if there is one, pass --header-row"
    selection = Selection.of(numbers, replace(columns, asked=asked, remembered=None).find(numbers, name, advice))

    records = _records(rows, NO_HEADER, numbers, selection.indices)
    places = [f"{role} in column {'+'.join(chosen)}" for role, chosen in selection.names.items() if chosen]
    return Source(records, unit, ", ".join(["no header", *places]), header=[""] * width)


def _records(rows: Iterable[NumberedRow], header_row: int, header: list[str], indices: list[int]) -> Iterator[Record]:
    """Yield the rows below the header, with the cells at `indices` selected."""
    # In a file of one column of texts, an empty row is an empty text.
    is_single_column = count_filled(header) == 1 and len(indices) == 1
    empty_row_cells = [""] if is_single_column else None
    may_repeat_header = header_row != NO_HEADER and not is_single_column
    too_wide = Fault(f"has more cells than the table's {len(header)}; quote a text that holds the separator")
    # Empty rows are held back until a filled one follows, so that those at the end of the file are dropped.
    pending_empty: list[int] = []

    for number, cells in rows:
        if number <= header_row:
            continue
        texts = trimmed_texts(cells)
        if not texts and not (is_single_column and cells):
            pending_empty.append(number)
            continue
        if pending_empty:
            for empty_number in pending_empty:
                yield empty_number, empty_row_cells, ()
            pending_empty.clear()

        if cells is None or isinstance(cells, Fault):
            yield number, cells, ()
        elif len(texts) > len(header):
            yield number, too_wide, cells
        elif may_repeat_header and texts == header:
            yield number, REPEATED_HEADER, cells
        else:
            yield number, [cells[index] if index < len(cells) else None for index in indices], cells
