"""Writing CSV and xlsx, with a column for each field of each prediction. No cell ever becomes a formula."""

import csv
import datetime
import functools
import itertools
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ...messages import say
from ..columns import MODEL_DECISION
from ..formats.source import JsonNumber
from .block import Block, OutputColumns, cell_text, spooled

if TYPE_CHECKING:
    from openpyxl import Workbook

# Chosen by hand.
TEXT_COLUMN_WIDTH = 36
OTHER_COLUMN_WIDTH = 14

# Excel's limits.
SHEET_ROWS = 2**20
SHEET_COLUMNS = 2**14
CELL_CHARACTERS = 2**15 - 1
"""In UTF-16 code units."""
NUMBER_DIGITS = 15
FIRST_YEAR = 1900

SHOWN_CELL_LENGTH = 40
"""An error message quotes this many characters of a cell."""
_TEXT_FORMAT = "@"

_SIGNS_OR_SIGNED_NUMBER = r"([+-]+|[+-]\d+([.,]\d+)?)\Z"
_FORMULA_START = re.compile(rf"(?!{_SIGNS_OR_SIGNED_NUMBER})([\t\r]|\s*[=+@-])")
_CONTROL = "\x00-\x08\x0b-\x1f\ufffe\uffff"
_NEEDS_XLSX_ESCAPE = re.compile(f"[{_CONTROL}]|_(?=x[0-9A-Fa-f]{{4}}[_{_CONTROL}])")
"""A character that XML cannot hold, or an underscore that would be read as the start of an escape, as in `_x000D_`."""


def write_csv(blocks: Iterable[Block], columns: OutputColumns, path: Path) -> None:
    # Without the byte order mark, Excel would misread every accented letter.
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        rows = _flat_rows(spooled(blocks, path.parent), columns, _csv_value)
        csv.writer(file, quoting=csv.QUOTE_NONNUMERIC).writerows(rows)


def write_workbook(blocks: Iterable[Block], columns: OutputColumns, path: Path) -> None:
    """Write an xlsx file. Rows that do not fit on one sheet continue on further sheets, each with the header."""
    import openpyxl  # It is slow to import.

    rows = _flat_rows(spooled(blocks, path.parent, _check_cell_lengths), columns, _xlsx_value)
    header = next(rows)
    if len(header) > SHEET_COLUMNS:
        raise ValueError(f"the output has {len(header):,} columns, but xlsx holds {SHEET_COLUMNS:,}; lower --top-k")

    workbook = openpyxl.Workbook(write_only=True)
    rows_per_sheet = SHEET_ROWS - 1
    _add_sheet(workbook, "predictions", header, itertools.islice(rows, rows_per_sheet))
    num_sheets = 1
    for first_row in rows:
        num_sheets += 1
        sheet_rows = itertools.chain([first_row], itertools.islice(rows, rows_per_sheet - 1))
        _add_sheet(workbook, f"predictions {num_sheets}", header, sheet_rows)
    workbook.save(path)
    if num_sheets > 1:
        say(f"The rows fill {num_sheets} sheets, since one holds {rows_per_sheet:,}.")


def _flat_rows(
    blocks: Iterable[Block], columns: OutputColumns, convert: Callable[[object], object]
) -> Iterator[Sequence[object]]:
    """Yield the header and then the rows. `convert` makes a cell safe for the format."""

    @functools.cache
    def label_field(name: str, label: int) -> object:
        if label < 0:
            return None
        return convert(columns.describe_label(label)[name])

    for index, block in enumerate(blocks):
        plain_columns = block._replace(notes={}).plain_columns()
        if block.decisions is not None and columns.label_texts and not columns.multi_label:
            plain_columns["decision_text"] = [
                columns.label_texts.get(decision) if isinstance(decision, str) else None for decision in block.decisions
            ]
        for name, notes in block.notes.items():
            plain_columns[name] = [", ".join(note) if isinstance(note, list) else note for note in notes]
        last_columns = {} if block.decisions is None else {MODEL_DECISION: block.decisions}
        if index == 0:
            yield [convert(name) for name in (*plain_columns, *columns.flat_names, *last_columns)]

        cells_by_column: list[Iterable[object]] = [map(convert, cells) for cells in plain_columns.values()]
        labels_by_rank = block.labels.T.tolist()  # [k, rows]
        scores_by_rank = block.scores.T.tolist()
        for labels, scores in zip(labels_by_rank, scores_by_rank, strict=True):
            for name in columns.label_fields:
                cells_by_column.append(map(label_field, itertools.repeat(name), labels))
            cells_by_column.append([None if label < 0 else score for label, score in zip(labels, scores, strict=True)])
        cells_by_column += [map(convert, cells) for cells in last_columns.values()]
        yield from zip(*cells_by_column, strict=True)


def _csv_value(cell: object) -> object:
    """Put a ' before text that a spreadsheet would calculate. A signed number, such as the label -1, is no formula."""
    if cell is None or type(cell) in (int, float, JsonNumber):
        return cell
    # Most cells are ASCII strings, which `cell_text` would only return, more slowly.
    text = cell if type(cell) is str and cell.isascii() else cell_text(cell)
    return f"'{text}" if _FORMULA_START.match(text) else text


def without_csv_guard(cell: object) -> object:
    """Take off the ' that a CSV file's cell got, if it did."""
    is_guarded = isinstance(cell, str) and cell.startswith("'") and _FORMULA_START.match(cell[1:])
    return str(cell)[1:] if is_guarded else cell


def _xlsx_value(cell: object) -> object:
    """Return a number, date or boolean as it is if Excel would show the same value, and anything else as text."""
    if not isinstance(cell, str) and _excel_keeps(cell):
        return float(cell) if isinstance(cell, JsonNumber) else cell

    text = _NEEDS_XLSX_ESCAPE.sub(_xlsx_escape, cell_text(cell))
    # A character takes two UTF-16 code units at most, so a shorter text need not be encoded to be measured.
    if len(text) > CELL_CHARACTERS // 2 and len(text.encode("utf-16-le")) // 2 > CELL_CHARACTERS:
        raise ValueError(
            f"the cell that starts {text[:SHOWN_CELL_LENGTH]!r} is past xlsx's limit of {CELL_CHARACTERS:,} "
            "characters; shorten it, or write .csv, .jsonl or .parquet"
        )
    return text


def _excel_keeps(cell: object) -> bool:
    """Whether Excel has a type of its own that holds this value unchanged."""
    if cell is None or isinstance(cell, bool):
        return True
    if isinstance(cell, int):
        return abs(cell) < 10**NUMBER_DIGITS
    if isinstance(cell, float):
        prints_the_same = str(cell) == repr(float(cell))  # The JSON number 1.10 does not.
        return math.isfinite(cell) and prints_the_same
    if isinstance(cell, datetime.datetime | datetime.time):
        # Excel rounds to milliseconds, which would carry 23:59:59.999999 into the next day.
        has_whole_milliseconds = cell.microsecond % 1000 == 0
        if cell.tzinfo is not None or not has_whole_milliseconds:
            return False
    if isinstance(cell, datetime.date):
        return cell.year >= FIRST_YEAR
    return isinstance(cell, datetime.time)


def _xlsx_escape(match: re.Match[str]) -> str:
    return f"_x{ord(match[0]):04X}_"


def _check_cell_lengths(block: Block) -> None:
    """Raise for a cell that is too long as soon as it is read, and not after the last prediction."""
    for cells in block.plain_columns().values():
        for cell in cells:
            _xlsx_value(cell)


def _add_sheet(workbook: "Workbook", title: str, header: Sequence[object], rows: Iterable[Sequence[object]]) -> None:
    from openpyxl.cell import WriteOnlyCell
    from openpyxl.utils import get_column_letter

    sheet = workbook.create_sheet(title)
    sheet.freeze_panes = "A2"
    for number, name in enumerate(header, 1):
        column = sheet.column_dimensions[get_column_letter(number)]
        column.width = TEXT_COLUMN_WIDTH if "text" in str(name) or name == "explanation" else OTHER_COLUMN_WIDTH
        # People type codes into the empty cells of `decision`, and those must keep their leading zeros.
        column.number_format = _TEXT_FORMAT if name == "decision" else "General"
        column.hidden = name == MODEL_DECISION

    def text_cell(text: str) -> object:
        cell = WriteOnlyCell(sheet, text)
        cell.data_type = "s"  # openpyxl would take =1+1 for a formula, and #N/A for an error.
        cell.number_format = _TEXT_FORMAT  # 007 then stays as it is when the cell is edited.
        return cell

    for row in itertools.chain([header], rows):
        sheet.append([text_cell(value) if isinstance(value, str) else value for value in row])
