"""What a reader is told, and what it returns."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple


@dataclass(frozen=True)
class Reading:
    """The flags that say how to read a file. None leaves a choice to the file, which must then allow only one."""

    format: str | None = None
    encoding: str = "utf-8"
    sheet: str | None = None
    header_row: int | None = None
    delimiter: str | None = None
    quotes: bool | None = None
    skip_bad_rows: bool = False
    label_separator: str | None = None
    multi_label: bool | None = None


@dataclass(frozen=True)
class Fault:
    """Stands for a cell, or a whole row, that cannot be read."""

    problem: str
    """Completes "line 3 ...", and gives the way out."""
    shown: Any = None
    """What a spreadsheet shows in the cell."""

    def __str__(self) -> str:
        return f"<{self.problem.partition(';')[0]}>"


class Number(float):
    """A JSON number that prints as it was written, so that the code 1.10 is not 1.1."""

    def __init__(self, text: str) -> None:
        self.text = text

    def __str__(self) -> str:
        return self.text


Cells = Sequence[Any] | Fault | None
"""None is an empty row, which is passed over."""
Whole = Sequence[Any] | dict[str, Any]
"""All that a row holds: in the header's order, or by name if each row has its own names."""
Record = tuple[int, Cells, Whole]
"""A row's number; its text's cells, then its label's if one is needed; and the whole row."""


class Source(NamedTuple):
    records: Iterable[Record]
    unit: str
    """What a record's number counts."""
    how: str
    """The choices made, for the user to check."""
    names: Mapping[str, list[str]] = {}
    """Each role's columns, if they have names."""
    header: Sequence[str] = ()
    types: Mapping[str, Any] = {}
    """The columns' Arrow types, if the file states them."""


def chosen(header: Sequence[str], found: Mapping[str, list[int]]) -> tuple[list[int], dict[str, list[str]]]:
    """Return the columns of `Columns.find` in a record's order, and their names by role."""
    names = {role: [header[index] for index in indices] for role, indices in found.items()}
    return [index for indices in found.values() for index in indices], names
