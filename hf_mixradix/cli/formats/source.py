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


@dataclass(frozen=True)
class Fault:
    """Stands for a cell, or a whole row, that cannot be read."""

    problem: str
    """Completes "line 3 ...", and gives the way out."""

    def __str__(self) -> str:
        return f"<{self.problem.partition(';')[0]}>"


Record = tuple[int, Sequence[Any] | Fault | None]
"""A row's number and cells. None is an empty row, which is passed over."""


class Source(NamedTuple):
    records: Iterable[Record]
    """Of the chosen cells: the text's, then the label's if one is needed."""
    unit: str
    """What a record's number counts."""
    how: str
    """The choices made, for the user to check."""
    names: Mapping[str, list[str]] = {}
    """Each role's columns, if they have names."""


def chosen(header: Sequence[str], found: Mapping[str, list[int]]) -> tuple[list[int], dict[str, list[str]]]:
    """Return the columns of `Columns.find` in a record's order, and their names by role."""
    names = {role: [header[index] for index in indices] for role, indices in found.items()}
    return [index for indices in found.values() for index in indices], names
