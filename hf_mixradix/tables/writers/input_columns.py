"""Copying the input's columns to the output, under names that clash with nothing."""

import itertools
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

from ...messages import say
from ..formats.source import Fault, RawRow, Source
from ..reading import distinct_names
from .block import ABSENT

if TYPE_CHECKING:
    import pyarrow as pa


class InputColumns:
    """Names the input's columns in the output, and gathers their cells.

    A column keeps its name if it can. One that has a `reserved` name, which the output needs for itself, gets the
    prefix `input_`. One with no name or a repeated name gets its position, as in `column_1` or `note_8`.
    """

    def __init__(self, source: Source, reserved: Collection[str]) -> None:
        self._header = distinct_names(source.header)
        self._taken = {*reserved, *self._header}
        self._reserved = set(reserved)
        if source.names.get("text") == ["text"]:  # That column is the output's own `text`, so the two do not clash.
            self._reserved.discard("text")
        self._output_names: dict[str, str] = {}
        self._names_by_position = [self._output_name(name) for name in self._header]
        self.arrow_types: dict[str, pa.DataType] = {
            output_name: source.types[name] for name, output_name in self._output_names.items() if name in source.types
        }
        """The types that the input declares, by output name."""

    def gather(self, rows: Sequence[RawRow]) -> dict[str, list[object]]:
        """Return the rows' cells as columns, by output name."""
        json_objects = [row for row in rows if isinstance(row, dict)]
        if json_objects:
            return self._gather_by_key(json_objects)
        return self._gather_by_position(rows)

    def _gather_by_key(self, json_objects: Sequence[dict[str, object]]) -> dict[str, list[object]]:
        keys = dict.fromkeys(itertools.chain.from_iterable(json_objects))
        return {self._output_name(key): [row.get(key, ABSENT) for row in json_objects] for key in keys}

    def _gather_by_position(self, rows: Sequence[RawRow]) -> dict[str, list[object]]:
        # The header is transposed along with the rows, so that a column appears even if every row is too short for it.
        transposed = itertools.zip_longest(self._header, *rows)
        columns = {}
        for name, header_and_cells in zip(self._names_by_position, transposed, strict=False):
            columns[name] = [cell.shown if isinstance(cell, Fault) else cell for cell in header_and_cells[1:]]
        return columns

    def _output_name(self, name: str) -> str:
        if name in self._output_names:
            return self._output_names[name]

        # A JSON key that first appears late in the file may find its name given to a renamed column.
        was_given_away = name in self._taken and name not in self._header
        output_name = name
        if name in self._reserved or was_given_away:
            output_name = self._claim(name)
            say(f"The column {name!r} is written as {output_name!r}, since the output has its own.")
        self._output_names[name] = output_name
        return output_name

    def _claim(self, name: str) -> str:
        """Prefix a name until it is free, and mark it as taken."""
        while name in self._taken:
            name = f"input_{name}"
        self._taken.add(name)
        return name
