"""Writing one output row for each input row, in order: the input's columns, and then the predictions."""

import itertools
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...messages import progress
from ..columns import MODEL_DECISION
from ..files import replacing, replacing_path
from ..formats.source import Source
from ..reading import InputTable, Row
from .block import Block, Decision, OutputColumns
from .input_columns import InputColumns
from .json_lines import write_json_lines
from .spreadsheets import write_csv, write_workbook

SCORE_DIGITS = 5
"""Scores are rounded to this many significant digits."""
_TINY_SCORE = 1e-300
"""Stands in for a score of zero, which has no logarithm."""
_FLAT_SUFFIXES = (".csv", ".xlsx")
"""The formats that have a column for each field of each prediction, in place of one nested column."""


class Predictions(NamedTuple):
    """A model's output for a batch of rows. The fields are those of `Block`."""

    labels: NDArray[np.int64]
    scores: NDArray[np.float64]
    decisions: Sequence[Decision] | None = None
    notes: Mapping[str, Sequence[object]] = {}


@dataclass
class RowCounts:
    written: int = 0
    decided: int = 0


class InputBatches:
    """A table's rows in batches, to be iterated once.

    The first batch is read at once, so the header is known, and any error in it raised, before an output is opened.
    For a table with no rows that batch is empty, so that the output still gets a header.
    """

    def __init__(self, table: InputTable, batch_size: int) -> None:
        self._rows = iter(table)
        self._batch_size = batch_size
        self.first = self._read_batch()
        self.source = table.source

    def __iter__(self) -> Iterator[list[Row]]:
        yield self.first
        while batch := self._read_batch():
            yield batch

    def _read_batch(self) -> list[Row]:
        return list(itertools.islice(self._rows, self._batch_size))


def write_predictions(
    batches: InputBatches, predict: Callable[[list[str]], Predictions], columns: OutputColumns, path: Path | None
) -> RowCounts:
    """Write each input row with its predictions. The file appears only once it is complete.

    Args:
        predict: Called with each batch's texts, or its images' paths.
        path: Its suffix chooses the format: .jsonl, .csv, .parquet or .xlsx. None means JSON Lines on standard output.
    """
    inputs = InputColumns(batches.source, _reserved_names(columns, path))
    counts = RowCounts()

    def blocks() -> Iterator[Block]:
        for rows in batches:
            block = _make_block(rows, predict, inputs, columns.has_text)
            counts.written += len(rows)
            if block.decisions is not None:
                counts.decided += len(rows) - block.decisions.count(None)
            bar.update(len(rows))
            yield block

    with progress(" rows") as bar:
        _write(blocks(), columns, inputs, path)
    return counts


def write_annotated(source: Source, rows: Sequence[Row], notes: Mapping[str, Sequence[object]], path: Path) -> None:
    """Write the rows' own columns and then the `notes`, with no predictions."""
    inputs = InputColumns(source, notes)
    columns = OutputColumns(lambda _: {}, {}, 0, False, has_text=False, has_decision=False, notes=list(notes))
    no_labels = np.zeros((len(rows), 0), np.int64)
    block = Block(inputs.gather([row.raw for row in rows]), None, None, no_labels, no_labels.astype(float), notes)
    _write([block], columns, inputs, path)


def _reserved_names(columns: OutputColumns, path: Path | None) -> set[str]:
    """Return the column names that the output needs for itself."""
    is_flat = path is not None and path.suffix.lower() in _FLAT_SUFFIXES
    names = {"text", *columns.notes}
    names.update(columns.flat_names if is_flat else ["predictions"])
    if columns.has_decision:
        names.add("decision")
        if is_flat:
            names |= {"decision_text", MODEL_DECISION}
    return names


def _make_block(
    rows: Sequence[Row], predict: Callable[[list[str]], Predictions], inputs: InputColumns, has_text: bool
) -> Block:
    texts = [row.text for row in rows]
    predictions = predict(texts)
    input_cells = inputs.gather([row.raw for row in rows])

    # The input's `text` column is merged into the output's. A skipped row gave the model no text, but keeps its own.
    original_texts = input_cells.pop("text", None)
    if original_texts is not None:
        pairs = zip(texts, original_texts, strict=True)
        texts = [original if not text and isinstance(original, str) else text for text, original in pairs]

    scores = round_scores(predictions.scores)
    shown_texts = texts if has_text else None
    return Block(input_cells, shown_texts, predictions.decisions, predictions.labels, scores, predictions.notes)


def round_scores(scores: NDArray[np.float64]) -> NDArray[np.float64]:
    exponents = np.floor(np.log10(scores.clip(min=_TINY_SCORE)))
    scale = 10 ** (SCORE_DIGITS - 1 - exponents)
    return (scores * scale).round() / scale


def _write(blocks: Iterable[Block], columns: OutputColumns, inputs: InputColumns, path: Path | None) -> None:
    if path is None:
        write_json_lines(blocks, columns, sys.stdout)
        return

    suffix = path.suffix.lower()
    if suffix == ".jsonl":
        with replacing(path) as file:
            write_json_lines(blocks, columns, file)
    elif suffix == ".csv":
        with replacing_path(path) as partial:
            write_csv(blocks, columns, partial)
    elif suffix == ".xlsx":
        with replacing_path(path) as partial:
            write_workbook(blocks, columns, partial)
    elif suffix == ".parquet":
        from .parquet import write_parquet  # Arrow is slow to import.

        with replacing_path(path) as partial:
            write_parquet(blocks, columns, inputs.arrow_types, partial)
    else:
        raise ValueError(f"the output is {path}, but must end in .jsonl, .csv, .parquet or .xlsx")
