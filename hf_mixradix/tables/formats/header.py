"""Finding the header among the first rows of a CSV file or a sheet, which may have titles above it."""

import itertools
from collections.abc import Iterable
from typing import NamedTuple

from ..columns import USUAL_NAMES, Columns, fold_name, is_id_column
from .source import Cells, Fault

# Chosen by hand.
TOP_ROWS = 50
"""The header is looked for in this many non-empty rows."""

# Limits on error messages.
SHOWN_CELLS = 6
SHOWN_ROW_LENGTH = 200

NO_HEADER = 0
"""The header's row number in a file that has none."""
NO_HEADER_ADVICE = "give the columns by number, as in --text-column 1"

NumberedRow = tuple[int, Cells]
"""A row's number, from 1, and all its cells."""
TopRows = dict[int, list[str]]
"""The first non-empty rows by number, each as `trimmed_texts` gives it."""


class HeaderScore(NamedTuple):
    """How much a row looks like a header. Scores compare field by field, and higher is likelier."""

    roles: int
    roles_without_guessing: int
    has_several_cells: bool


def trimmed_texts(cells: Cells) -> list[str]:
    """Return a row's cells as stripped strings, without the empty ones at its end."""
    if cells is None:
        return []
    if isinstance(cells, Fault):
        return [str(cells)]
    texts = ["" if cell is None else str(cell).strip() for cell in cells]
    while texts and not texts[-1]:
        texts.pop()
    return texts


def count_filled(row: list[str]) -> int:
    return len(row) - row.count("")


def top_rows(rows: Iterable[NumberedRow]) -> TopRows:
    trimmed = ((number, trimmed_texts(cells)) for number, cells in rows)
    filled = ((number, texts) for number, texts in trimmed if texts)
    return dict(itertools.islice(filled, TOP_ROWS))


def header_score(row: list[str], columns: Columns) -> HeaderScore:
    return HeaderScore(columns.count_roles(row), columns.count_roles(row, guess=False), count_filled(row) > 1)


def likeliest_header(top: TopRows, columns: Columns) -> int:
    """Return the number of the row with the best `header_score`, among those with no data above them."""
    candidates = [number for number in top if _has_only_titles_above(number, top, columns)]
    return max(candidates, key=lambda number: header_score(top[number], columns))


def find_header(top: TopRows, columns: Columns, where: str) -> int:
    """Return the header's row number, or `NO_HEADER`. Raise if that row could just as well be data."""
    if columns.by_number:
        # Column numbers say that there is no header, so only a row that clearly is one contradicts them.
        number = min(top)
        by_name = Columns({}, columns.remembered)
        if by_name.count_roles(top[number]) < 2 and by_name.count_roles(top[number], guess=False) == 0:
            return NO_HEADER
    else:
        number = likeliest_header(top, columns)
        rows_below = [row for other, row in top.items() if other > number]
        is_header = columns.is_header(top[number], rows_below)
        if is_header is False:
            return NO_HEADER
        if is_header and not _may_be_data(top[number], rows_below, columns):
            return number

    shown = repr(top[number][:SHOWN_CELLS])[:SHOWN_ROW_LENGTH]
    raise ValueError(
        f"{where} {number}, {shown}, could be the header or data. If it is the header, pass "
        f"--header-row {number}; if there is none, pass --header-row 0 and {NO_HEADER_ADVICE}"
    )


def _has_only_titles_above(number: int, top: TopRows, columns: Columns) -> bool:
    header = top[number]
    follows_empty_row = number - 1 not in top
    # An empty row sets a header apart from a preamble of any shape, as long as the preamble names no column.
    is_set_apart = follows_empty_row and columns.count_roles(header) > 0
    rows_above = [row for other, row in top.items() if other < number]
    for row in rows_above:
        if _is_title(row, header, columns):
            continue
        if not is_set_apart or columns.count_roles(row) > 0:
            return False
    return True


def _is_title(row: list[str], header: list[str], columns: Columns) -> bool:
    """Whether a row above `header` has the shape of a title or a note, and not that of the table's data."""
    if len(row) < len(header):
        return True
    if count_filled(row) == 1 and count_filled(header) > 1:
        return True
    # A note such as `Exported,May` is as wide as a two-column table, so the header must be beyond doubt.
    return len(row) == 2 and columns.count_roles(header, guess=False) == 2


def _may_be_data(header: list[str], rows_below: list[list[str]], columns: Columns) -> bool:
    """Whether the one guessed name in a two-column header may really be a label, as in `what time is it,question`."""
    rests_on_one_guess = columns.count_roles(header) == 1 and columns.count_roles(header, guess=False) == 0
    if len(header) != 2 or not rests_on_one_guess:
        return False

    guessed = 1 if columns.count_roles(header[1:]) else 0
    other = 1 - guessed
    if is_id_column(header[other]):
        return False

    pairs = [row for row in rows_below if len(row) == 2]
    guessed_cells = [row[guessed] for row in pairs]
    other_cells = [row[other] for row in pairs]
    if header[guessed] in guessed_cells:
        return True

    # A name that suggests texts is suspect if the other column is the one that looks like texts.
    others_are_distinct = len(set(other_cells)) == len(other_cells)
    others_are_longer = sum(map(len, other_cells)) > sum(map(len, guessed_cells))
    return fold_name(header[guessed]) in USUAL_NAMES["text"] and others_are_distinct and others_are_longer
