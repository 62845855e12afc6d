"""Reading xlsx: choosing a sheet, and taking its cells as a spreadsheet shows them."""

import re
import warnings
import zipfile
from collections.abc import Iterator
from typing import IO, TYPE_CHECKING

from ..columns import Columns
from .grid import read_grid
from .header import NumberedRow, TopRows, top_rows
from .source import Fault, Reading, Source

if TYPE_CHECKING:
    from openpyxl.cell.read_only import ReadOnlyCell

UNCALCULATED = "has a formula with no stored result; open the file in a spreadsheet, recalculate and save it"

# The values of openpyxl's `data_type`.
_ERROR = "e"
_FORMULA = "f"
_NUMERIC = "n"

_ZERO_PADDED_FORMAT = re.compile(r"0+(?:\.(?P<decimals>0+))?")
"""A number format such as `000` or `0.00`."""
_PUNCTUATED_FORMAT = re.compile(r'(0|[- ]|\\[^0]|"[^"0]*")+')
"""A number format of zeros and literal characters, such as `00-0000`."""


def read_workbook(file: IO[bytes], columns: Columns, reading: Reading, name: str) -> Source:
    workbook = _Workbook(file, name)
    if reading.sheet is None:
        title = _choose_sheet(workbook, columns, name)
    elif reading.sheet in workbook.titles:
        title = reading.sheet
    else:
        raise ValueError(f"--sheet is {reading.sheet!r}, but {name} has the sheets {workbook.titles}")
    source = read_grid(workbook.rows(title), columns, reading.header_row, name, "row")
    return source._replace(description=f"sheet {title!r}, {source.description}")


class _Workbook:
    """An xlsx file. It is opened twice, since openpyxl gives either the formulas or their stored results."""

    def __init__(self, file: IO[bytes], name: str) -> None:
        import openpyxl  # It is slow to import.

        try:
            with warnings.catch_warnings(action="ignore"):  # They are about styles, and what saving would lose.
                self.results = openpyxl.load_workbook(file, read_only=True, data_only=True)
                self.formulas = openpyxl.load_workbook(file, read_only=True, data_only=False)
            settings = zipfile.ZipFile(file).read("xl/workbook.xml")
        except (zipfile.BadZipFile, KeyError, SyntaxError) as error:
            message = f"{name} cannot be read as xlsx ({error}); unpack an archive, or name its --format"
            raise ValueError(message) from error
        # Programs that cannot calculate store 0 and set this flag, which openpyxl reports even when it is absent.
        self.needs_recalculation = b'fullCalcOnLoad="1"' in settings
        self.titles: list[str] = [sheet.title for sheet in self.results.worksheets]

    def visible_titles(self) -> list[str]:
        """Return the titles of the visible sheets, or of all if every sheet is hidden."""
        visible = [title for title in self.titles if self.results[title].sheet_state == "visible"]
        return visible if visible else self.titles

    def rows(self, title: str) -> Iterator[NumberedRow]:
        results = self.results[title]
        formulas = self.formulas[title]
        # Some programs declare a smaller sheet than they write.
        results.reset_dimensions()
        formulas.reset_dimensions()
        row_pairs = zip(results.iter_rows(), formulas.iter_rows(), strict=True)
        for number, (result_row, formula_row) in enumerate(row_pairs, 1):
            cells = [self._value(result, entry) for result, entry in zip(result_row, formula_row, strict=True)]
            is_filled = any(cell not in ("", None) for cell in cells)
            yield number, cells if is_filled else None

    def _value(self, result: "ReadOnlyCell", entry: "ReadOnlyCell") -> object:
        """Return what a cell shows, from its stored `result` and the `entry` that was typed into it."""
        from openpyxl.utils.escape import unescape

        value = result.value
        if result.data_type == _ERROR:
            return Fault(f"has the error {value} in a cell; mend its formula", value)
        if entry.data_type == _FORMULA and result.data_type == _NUMERIC:
            is_placeholder = self.needs_recalculation and value == 0
            if value is None or is_placeholder:
                formula = getattr(entry.value, "text", entry.value)  # An array formula is an object.
                return Fault(UNCALCULATED, formula)
        if isinstance(value, str):
            return unescape(value)
        if type(value) in (int, float):
            return _apply_code_format(value, result.number_format)
        return value


def _choose_sheet(workbook: _Workbook, columns: Columns, name: str) -> str:
    """Return the title of the only visible sheet that could hold the table, or raise if several could."""
    tops = {title: top_rows(workbook.rows(title)) for title in workbook.visible_titles()}
    candidates = [title for title, top in tops.items() if _could_hold_table(top, columns)]
    if not candidates:
        candidates = [title for title, top in tops.items() if top]
    if len(candidates) > 1:
        raise ValueError(f"{name} could be read from each of the sheets {candidates}; choose one with --sheet")
    if candidates:
        return candidates[0]
    return next(iter(tops))


def _could_hold_table(top: TopRows, columns: Columns) -> bool:
    """Whether a sheet has two rows that are wide enough, and one with all the columns that the user named."""
    wide_rows = [row for row in top.values() if len(row) >= len(columns.asked)]
    if len(wide_rows) < 2:
        return False
    if columns.by_number:
        return True
    named_roles = [role for role, names in columns.asked.items() if names]
    return any(all(columns.candidates(role, row) for role in named_roles) for row in top.values())


def _apply_code_format(value: float, number_format: str) -> str | float:
    """Return a number as the text that is shown, if its format makes it a code such as 007, 1.10 or 01-1011."""
    padded = _ZERO_PADDED_FORMAT.fullmatch(number_format)
    if padded:
        num_decimals = len(padded["decimals"]) if padded["decimals"] else 0
        text = f"{value:0{len(number_format)}.{num_decimals}f}"
        is_exact = float(text) == value
        return text if is_exact else value

    is_punctuated = "0" in number_format and _PUNCTUATED_FORMAT.fullmatch(number_format)
    if is_punctuated and value >= 0 and value == int(value):
        return _fill_digits(int(value), number_format)
    return value


def _fill_digits(value: int, number_format: str) -> str:
    """Put a number's digits in place of a format's zeros. Any extra digits go before the first zero, as in Excel."""
    unescaped = re.sub(r'["\\]', "", number_format)
    prefix, *literals = unescaped.split("0")  # `literals` holds what follows each zero.
    digits = str(value).zfill(len(literals))
    num_extra = len(digits) - len(literals)
    filled = [digit + literal for digit, literal in zip(digits[num_extra:], literals, strict=True)]
    return prefix + digits[:num_extra] + "".join(filled)
