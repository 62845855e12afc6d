"""xlsx: choosing a sheet, and reading its cells as they are shown."""

import re
import warnings
import zipfile
from collections.abc import Iterator
from typing import Any, BinaryIO

from ..columns import Columns
from .grid import Line, Top, read_grid, top_rows
from .source import Fault, Reading, Source

UNCALCULATED = "has a formula with no stored result; open the file in a spreadsheet, recalculate and save it"


def read_workbook(file: BinaryIO, columns: Columns, reading: Reading, name: str) -> Source:
    import openpyxl

    try:
        with warnings.catch_warnings(action="ignore"):  # They are about styles, and what saving would lose.
            # openpyxl gives either a formula or its result.
            results, formulas = (openpyxl.load_workbook(file, read_only=True, data_only=only) for only in (True, False))
        # Programs that cannot calculate store 0 and set this flag, which openpyxl reports even when it is absent.
        is_stale = b'fullCalcOnLoad="1"' in zipfile.ZipFile(file).read("xl/workbook.xml")
    except (zipfile.BadZipFile, KeyError, SyntaxError) as error:
        raise ValueError(f"{name} cannot be read as xlsx ({error}); unpack an archive, or name its --format") from error

    def records(title: str) -> Iterator[Line]:
        sheets = results[title], formulas[title]
        for sheet in sheets:
            sheet.reset_dimensions()  # Some programs state a smaller size than they write.
        for number, rows in enumerate(zip(*(sheet.iter_rows() for sheet in sheets), strict=True), 1):
            cells = [_shown(cell, entry, is_stale) for cell, entry in zip(*rows, strict=True)]
            yield number, cells if any(cell not in ("", None) for cell in cells) else None

    titles = [sheet.title for sheet in results.worksheets]
    if reading.sheet is not None and reading.sheet not in titles:
        raise ValueError(f"--sheet is {reading.sheet!r}, but {name} has the sheets {titles}")
    visible = [title for title in titles if results[title].sheet_state == "visible"] or titles
    title = reading.sheet or _only_table({title: top_rows(records(title)) for title in visible}, columns, name)
    source = read_grid(records(title), columns, reading.header_row, name, "row")
    return source._replace(how=f"sheet {title!r}, {source.how}")


def _only_table(tops: dict[str, Top], columns: Columns, name: str) -> str:
    """Return the one sheet that could hold the rows: it is wide and long enough, and has any columns named by flag."""

    def could_hold(top: Top) -> bool:
        roles = [role for role in columns.asked if columns.asked[role] and not columns.by_number]
        named = any(all(columns.matches(role, row) for role in roles) for row in top.values())
        return named and sum(len(row) >= len(columns.asked) for row in top.values()) > 1

    titles = [title for title in tops if could_hold(tops[title])] or [title for title in tops if tops[title]]
    if len(titles) > 1:
        raise ValueError(f"{name} could be read from each of the sheets {titles}; choose one with --sheet")
    return next(iter(titles or tops))


def _shown(cell: Any, entry: Any, is_stale: bool) -> Any:
    """Return a cell's value, given it with its result and as it was entered."""
    from openpyxl.utils.escape import unescape

    value = cell.value
    if cell.data_type == "e":
        return Fault(f"has the error {value} in a cell; mend its formula", value)
    if entry.data_type == "f" and cell.data_type == "n" and (value is None or (is_stale and value == 0)):
        return Fault(UNCALCULATED, getattr(entry.value, "text", entry.value))
    if isinstance(value, str):
        return unescape(value)
    if type(value) in (int, float):
        return _formatted(value, cell.number_format)
    return value


def _formatted(value: float, number_format: str) -> str | float:
    """Return a code as it is shown, if its format is zeros and punctuation: 007, 1.10 and 01-1011 are not numbers."""
    if digits := re.fullmatch(r"0+(?:\.(0+))?", number_format):
        text = f"{value:0{len(digits[0])}.{len(digits[1] or '')}f}"
        return text if float(text) == value else value
    if re.fullmatch(r'(0|[- ]|\\[^0]|"[^"0]*")+', number_format) and "0" in number_format and value == abs(int(value)):
        first, *rest = re.sub(r'["\\]', "", number_format).split("0")
        text = f"{int(value):0{len(rest)}}"
        extra = len(text) - len(rest)
        return first + text[:extra] + "".join(digit + after for digit, after in zip(text[extra:], rest, strict=True))
    return value
