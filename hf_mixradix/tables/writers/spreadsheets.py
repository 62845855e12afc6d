"""CSV and xlsx, with one column for each field of each prediction. No cell becomes a formula."""

import csv
import datetime
import functools
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from ...messages import say
from ..formats.source import JsonNumber
from .block import Block, OutputColumns, cell_text, spooled

SHEET_ROWS, SHEET_COLUMNS, CELL_CHARACTERS, NUMBER_DIGITS = 2**20, 2**14, 2**15 - 1, 15
"""Excel's limits."""
_FORMULA = re.compile(r"(?!([+-]+|[+-]\d+([.,]\d+)?)\Z)([\t\r]|\s*[=+@-])")
_NOT_XML = re.compile("[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}[_\x00-\x08\x0b-\x1f\ufffe\uffff])")


def _rows(blocks: Iterable[Block], layout: OutputColumns, safe: Callable[[Any], Any]) -> Iterator[Iterable[Any]]:
    """Yield the header, and then the rows."""

    @functools.cache
    def field(name: str, label: int) -> Any:
        return None if label < 0 else safe(layout.described(label)[name])

    for index, block in enumerate(blocks):
        named = block.inputs | block.own
        if "decision" in block.own and layout.texts and not layout.multi_label:
            named["decision_text"] = list(map(layout.texts.get, block.own["decision"]))
        if index == 0:
            yield list(map(safe, [*named, *layout.ranked_names]))
        columns: list[Any] = [map(safe, cells) for cells in named.values()]
        for labels, scores in zip(block.labels.T.tolist(), block.scores.T.tolist(), strict=True):
            columns += [map(field, itertools.repeat(name), labels) for name in layout.fields]
            columns.append([None if label < 0 else score for label, score in zip(labels, scores, strict=True)])
        yield from zip(*columns, strict=True)


def _csv_cell(cell: Any) -> Any:
    """Put a ' before text that a spreadsheet would calculate. A signed number, such as the label -1, is no formula."""
    if cell is None or type(cell) in (int, float, JsonNumber):
        return cell
    text = cell if type(cell) is str and cell.isascii() else cell_text(cell)
    return f"'{text}" if _FORMULA.match(text) else text


def write_csv(blocks: Iterable[Block], layout: OutputColumns, path: Path) -> None:
    # Without the byte order mark, Excel would misread every accented letter.
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        rows = _rows(spooled(blocks, path.parent, lambda _: None), layout, _csv_cell)
        csv.writer(file, quoting=csv.QUOTE_NONNUMERIC).writerows(rows)


def _xlsx_cell(cell: Any) -> Any:
    """Return a number or a date if Excel would show the same one, and otherwise text with its escapes."""
    if type(cell) is int:
        is_native = abs(cell) < 10**NUMBER_DIGITS
    elif isinstance(cell, float):  # NaN and the infinities fail, as does the JSON number 1.10.
        is_native = abs(cell) < float("inf") and str(cell) == repr(float(cell))
    elif isinstance(cell, datetime.date | datetime.time):
        is_native = getattr(cell, "tzinfo", None) is None and getattr(cell, "year", 1900) >= 1900
    else:
        is_native = cell is None or isinstance(cell, bool)
    if is_native:
        return float(cell) if isinstance(cell, float) else cell
    text = _NOT_XML.sub(lambda found: f"_x{ord(found[0]):04X}_", cell_text(cell))
    if len(text) > CELL_CHARACTERS // 2 and len(text.encode("utf-16-le")) > 2 * CELL_CHARACTERS:
        raise ValueError(
            f"the cell that starts {text[:40]!r} is past xlsx's limit of {CELL_CHARACTERS:,} characters; "
            "shorten it, or write .csv, .jsonl or .parquet"
        )
    return text


def write_workbook(blocks: Iterable[Block], layout: OutputColumns, path: Path) -> None:
    import openpyxl
    from openpyxl.cell import WriteOnlyCell
    from openpyxl.utils import get_column_letter

    def check(block: Block) -> None:
        """Meet a cell that is too long when it is read, and not after the last prediction."""
        for cell in itertools.chain(*block.inputs.values(), *block.own.values()):
            _xlsx_cell(cell)

    def typed(sheet: Any, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        cell = WriteOnlyCell(sheet, value)
        # openpyxl takes =1+1 for a formula and #N/A for an error. The format keeps 007 as it is when it is edited.
        cell.data_type, cell.number_format = "s", "@"
        return cell

    rows = _rows(spooled(blocks, path.parent, check), layout, _xlsx_cell)
    header, book = list(next(rows)), openpyxl.Workbook(write_only=True)
    if len(header) > SHEET_COLUMNS:
        raise ValueError(f"the output has {len(header):,} columns, but xlsx holds {SHEET_COLUMNS:,}; lower --top-k")
    for number in itertools.count(1):
        first = list(itertools.islice(rows, 1))
        if number > 1 and not first:
            break
        sheet = book.create_sheet("predictions" if number == 1 else f"predictions {number}")
        sheet.freeze_panes = "A2"
        for index, name in enumerate(header, 1):
            column = sheet.column_dimensions[get_column_letter(index)]
            column.width = 36 if "text" in name else 14
            column.number_format = "@" if name == "decision" else "General"  # For the codes that people fill in.
        for row in itertools.chain([header], first, itertools.islice(rows, SHEET_ROWS - 2)):
            sheet.append([typed(sheet, value) for value in row])
    book.save(path)
    if number > 2:
        say(f"The rows fill {number - 1} sheets, since one holds {SHEET_ROWS - 1:,}.")
