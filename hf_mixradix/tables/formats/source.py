"""The types that all readers share: their options, and what they return."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    import pyarrow as pa


@dataclass(frozen=True)
class Reading:
    """Options for reading a file. One that is None is inferred, and the reader raises if the file is ambiguous."""

    format: str | None = None
    encoding: str = "utf-8"
    sheet: str | None = None
    header_row: int | None = None
    """Counts from 1; 0 means that there is no header."""
    delimiter: str | None = None
    quotes: bool | None = None
    """Whether quotation marks quote a cell, or are ordinary characters."""
    skip_bad_rows: bool = False
    label_separator: str | None = None
    multi_label: bool | None = None


@dataclass(frozen=True)
class Fault:
    """Takes the place of a cell or a row that cannot be read, so that all bad rows can be reported together."""

    problem: str
    """Completes the sentence "line 3 ...". The remedy follows a semicolon."""
    shown: object = None
    """What a spreadsheet shows in the cell."""

    def __str__(self) -> str:
        without_remedy = self.problem.partition(";")[0]
        return f"<{without_remedy}>"


class JsonNumber(float):
    """A JSON number that prints as it was written, so that the code 1.10 does not become 1.1."""

    def __init__(self, text: str) -> None:
        self.text = text

    def __str__(self) -> str:
        return self.text


Cells = Sequence[object] | Fault | None
"""The cells of one row, the reason why it is unreadable, or None if it is empty."""
RawRow = Sequence[object] | dict[str, object]
"""All the cells of one row: in the header's order or, for a JSON object, by key."""
Record = tuple[int, Cells, RawRow]
"""A row's number; its selected cells, which are the text's and then the label's if one is needed; and all its cells."""


class Source(NamedTuple):
    """An open table: its records, which are read lazily, and what the reader found out about it."""

    records: Iterable[Record]
    unit: str
    """What a record's number counts, such as "line" or "row"."""
    description: str
    """The choices that the reader made, for the user to check."""
    names: Mapping[str, list[str]] = {}
    """The names of each role's columns, if the file names them."""
    header: Sequence[str] = ()
    """The names of all the columns of a `RawRow`."""
    types: Mapping[str, "pa.DataType"] = {}
    """The columns' Arrow types, if the file declares them."""


class Selection(NamedTuple):
    """The columns that a reader takes from each row."""

    indices: list[int]
    """In the order of a record's cells."""
    names: dict[str, list[str]]
    """By role."""

    @classmethod
    def of(cls, header: Sequence[str], indices_by_role: Mapping[str, list[int]]) -> "Selection":
        """Build one from the result of `Columns.find`."""
        flat = [index for indices in indices_by_role.values() for index in indices]
        names = {role: [header[index] for index in indices] for role, indices in indices_by_role.items()}
        return cls(flat, names)
