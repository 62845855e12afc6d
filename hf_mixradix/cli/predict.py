"""`predict`: one output row for each input row, in order, with all of the input's columns."""

import itertools
import sys
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from ..predicting.predictor import ROWS_AT_ONCE, Predictor
from .console import progress, say
from .files import replacing, replacing_path
from .formats.source import Fault, Source
from .predictor import check_texts, table_for
from .tables import Row, Table
from .writers.block import ABSENT, Block, Layout
from .writers.json_lines import write_json_lines
from .writers.spreadsheets import write_csv, write_workbook


class _Inputs:
    """Gives the input's columns their names in the output: their own, unless the output needs one for itself."""

    def __init__(self, source: Source, reserved: Collection[str]) -> None:
        self.header, self.reserved = source.header, reserved
        self.taken = {*reserved, *source.header}
        # The output's own `text` stands for a column of that name that is the whole text.
        self.merged = "text" if source.names.get("text") == ["text"] else None
        self.by_key: dict[str, str | None] = {}
        self.by_place = [
            self._named(name)
            if name and name not in self.header[:index]
            else self._free(f"{name or 'column'}_{index + 1}")
            for index, name in enumerate(self.header)
        ]

    def _free(self, name: str) -> str:
        while name in self.taken:
            name = f"input_{name}"
        self.taken.add(name)
        return name

    def _named(self, name: str) -> str | None:
        if name not in self.by_key:
            clashes = name in self.reserved or (name in self.taken and name not in self.header)
            self.by_key[name] = None if name == self.merged else self._free(name) if clashes else name
            if self.by_key[name] not in (name, None):
                say(f"The column {name!r} is written as {self.by_key[name]!r}, since the output has its own.")
        return self.by_key[name]

    def columns(self, rows: Sequence[Row]) -> dict[str, list[Any]]:
        wholes: list[Any] = [row.whole for row in rows]
        if wholes and isinstance(wholes[0], dict):
            names = {key: self._named(key) for key in dict.fromkeys(itertools.chain(*wholes))}
            return {name: [row.get(key, ABSENT) for row in wholes] for key, name in names.items() if name is not None}
        # The header's own row fills in for columns that no row of this block reaches.
        columns = zip(self.by_place, itertools.zip_longest(self.header, *wholes), strict=False)
        return {
            name: [cell.shown if isinstance(cell, Fault) else cell for cell in cells[1:]]
            for name, cells in columns
            if name is not None
        }


def _parts(rows: Iterator[Row]) -> Iterator[list[Row]]:
    """Yield runs of rows. A file with none gives one empty run, so that its output has a header."""
    yield list(itertools.islice(rows, ROWS_AT_ONCE))
    yield from iter(lambda: list(itertools.islice(rows, ROWS_AT_ONCE)), [])


def predict_file(
    predictor: Predictor, table: Table, output: Path | None, top_k: int, precision: float | None, back_off: bool
) -> None:
    table, k = table_for(predictor, table), min(top_k, predictor.model.head.num_labels)
    parts = _parts(iter(table))
    first = next(parts)
    check_texts(predictor, [row.text for row in first])
    suffix, types = output.suffix.lower() if output else ".jsonl", dict[str, Any]()
    layout = Layout(predictor.described, predictor.texts, predictor.multi_label, k, types)
    is_flat = suffix in (".csv", ".xlsx")
    decision = ["decision", *["decision_text"] * is_flat] * (precision is not None)
    inputs = _Inputs(table.source, {"text", *decision, *(layout.ranked_names if is_flat else ["predictions"])})
    types |= {
        name: table.source.types[key] for key, name in inputs.by_key.items() if name and key in table.source.types
    }

    def blocks() -> Iterator[Block]:
        with progress(" rows") as bar:
            for rows in itertools.chain([first], parts):
                texts = [row.text for row in rows]
                labels, scores, decisions = predictor.answers(predictor.features(texts), k, precision, back_off)
                own = {"text": None if predictor.reads_images else texts, "decision": decisions}
                yield Block(
                    inputs.columns(rows),
                    {name: cells for name, cells in own.items() if cells is not None},
                    labels,
                    scores,
                )
                bar.update(len(rows))

    _write(blocks(), layout, output, suffix)


def _write(blocks: Iterable[Block], layout: Layout, output: Path | None, suffix: str) -> None:
    if output is None:
        write_json_lines(blocks, layout, sys.stdout)
    elif suffix == ".jsonl":
        with replacing(output) as file:
            write_json_lines(blocks, layout, file)
    else:
        with replacing_path(output) as partial:
            if suffix == ".parquet":
                from .writers.parquet import write_parquet  # Arrow takes a while to import.

                write_parquet(blocks, layout, partial)
            else:
                (write_csv if suffix == ".csv" else write_workbook)(blocks, layout, partial)
