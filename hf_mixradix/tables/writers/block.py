"""What the writers share. Each takes a stream of `Block`s, and holds only one in memory at a time."""

import functools
import json
import pickle
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..reading import replace_lone_surrogates

ABSENT = ...
"""The cell of a JSON object that lacks the key, which differs from a null."""

Decision = str | list[str] | None
"""A label; a list of them, from a multi-label model; or None for a row that is left to a person."""


class Block(NamedTuple):
    """Consecutive rows of the output, by column."""

    inputs: dict[str, list[object]]
    """The input's columns, by their names in the output. Those of a JSON file may differ from block to block."""
    texts: Sequence[str] | None
    """What the model read, or None for images."""
    decisions: Sequence[Decision] | None
    """None if no decisions were asked for."""
    labels: NDArray[np.int64]
    """`[rows, k]` label ids, best first. A row with fewer predictions is padded with -1."""
    scores: NDArray[np.float64]
    """`[rows, k]` probabilities."""
    notes: Mapping[str, Sequence[object]]
    """The columns that `OutputColumns.notes` names."""

    def plain_columns(self) -> dict[str, Sequence[object]]:
        """Return the columns that come before the predictions, in order."""
        columns: dict[str, Sequence[object]] = dict(self.inputs)
        if self.texts is not None:
            columns["text"] = self.texts
        if self.decisions is not None:
            columns["decision"] = self.decisions
        return columns | dict(self.notes)


@dataclass(frozen=True)
class OutputColumns:
    """Describes the columns that the model adds to each row."""

    describe_label: Callable[[int], dict[str, str]]
    """Returns the fields of a prediction, other than its score, for a label id."""
    label_texts: Mapping[str, str]
    """By label name. Empty if the model has none."""
    k: int
    """The most predictions that a row has. With 0, there is no column for them."""
    multi_label: bool
    has_text: bool
    """False for images."""
    has_decision: bool
    notes: Sequence[str] = ()
    """Further columns, which follow the decision. They hold texts; but `score` numbers, and `explanation` lists."""

    @functools.cached_property
    def label_fields(self) -> list[str]:
        """The keys of what `describe_label` returns."""
        return list(self.describe_label(0))

    @functools.cached_property
    def flat_names(self) -> list[str]:
        """The predictions' columns in a spreadsheet: `label`, `score`, `label_2`, `score_2` and so on."""
        fields = [*self.label_fields, "score"]
        later_ranks = [f"{field}_{rank}" for rank in range(2, self.k + 1) for field in fields]
        return fields + later_ranks if self.k else []


def spooled(
    blocks: Iterable[Block],
    folder: Path,
    inspect: Callable[[Block], None] | None = None,
    review: Callable[[Block], None] | None = None,
) -> Iterator[Block]:
    """Yield the blocks with the same input columns in each, and with None for `ABSENT`.

    The last row can still add a column to the header, so all the blocks first go to a temporary file in `folder`.
    `inspect` sees each one on its way there. After that `review` sees each one again, before the first is yielded.
    """
    names: dict[str, None] = {}  # An ordered set.
    num_blocks = 0
    with tempfile.TemporaryFile(dir=folder) as spool:
        for block in blocks:
            for name, cells in block.inputs.items():
                cells[:] = [None if cell is ABSENT else cell for cell in cells]
                names[name] = None
            if inspect is not None:
                inspect(block)
            pickle.dump(block, spool)
            num_blocks += 1

        if review is not None:
            spool.seek(0)
            for _ in range(num_blocks):
                review(pickle.load(spool))

        spool.seek(0)
        for _ in range(num_blocks):
            block = pickle.load(spool)
            empty_column: list[object] = [None] * len(block.labels)
            yield block._replace(inputs={name: block.inputs.get(name, empty_column) for name in names})


def cell_text(cell: object) -> str:
    """Return any value as text that UTF-8 can encode: containers and booleans as JSON, and bytes in hexadecimal."""
    if isinstance(cell, bytes):
        return cell.hex()
    if isinstance(cell, list | tuple | dict | bool):
        cell = json.dumps(cell, ensure_ascii=False, default=cell_text)
    return replace_lone_surrogates(str(cell))
