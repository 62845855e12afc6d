"""What a writer is given."""

import functools
import json
import pickle
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ..reading import whole_characters

ABSENT = ...
"""In a column, for a JSON object that lacks the key."""


class Block(NamedTuple):
    inputs: dict[str, list[Any]]
    """The input's columns, by their names in the output. Those of a JSON file may differ from block to block."""
    own: dict[str, list[Any]]
    """`text` and `decision`, where they apply."""
    labels: Any
    scores: Any
    """`[rows, k]` arrays, as in `Shortlists`."""


@dataclass(frozen=True)
class OutputColumns:
    """What all the blocks of one output share."""

    described: Callable[[int], dict[str, str]]
    """A prediction's fields for a label id, but for its score."""
    texts: Mapping[str, str]
    multi_label: bool
    k: int
    types: Mapping[str, Any]
    """The Arrow types that the input states, by output name."""

    @functools.cached_property
    def fields(self) -> list[str]:
        return list(self.described(0))

    @functools.cached_property
    def ranked_names(self) -> list[str]:
        """The shortlist's columns in a spreadsheet."""
        ranks = ["", *(f"_{rank}" for rank in range(2, self.k + 1))]
        return [f"{name}{rank}" for rank in ranks for name in (*self.fields, "score")]


def spooled(blocks: Iterable[Block], folder: Path, note: Callable[[Block], None]) -> Iterator[Block]:
    """Show every block to `note` before yielding the first, since a header depends on the last row too.

    Each then has all the columns, with None in a cell that was absent.
    """
    names: dict[str, Any] = {}
    with tempfile.TemporaryFile(dir=folder) as spool:
        for block in blocks:
            for name, cells in block.inputs.items():
                cells[:] = [None if cell is ABSENT else cell for cell in cells]
                names[name] = None
            note(block)
            pickle.dump(block, spool)
        end = spool.tell()
        spool.seek(0)
        while spool.tell() < end:
            block = pickle.load(spool)
            yield block._replace(inputs={name: block.inputs.get(name, [None] * len(block.labels)) for name in names})


def cell_text(cell: Any) -> str:
    """Return any value as text that UTF-8 can hold."""
    if isinstance(cell, list | tuple | dict | bool):
        cell = json.dumps(cell, ensure_ascii=False, default=cell_text)
    return cell.hex() if isinstance(cell, bytes) else whole_characters(str(cell))
