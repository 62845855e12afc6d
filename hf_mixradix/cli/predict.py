"""`predict`: one output row for each input row, in order, with all of the input's columns."""

import itertools
import sys
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..messages import progress, say
from ..serving.predictor import ROWS_AT_ONCE, Predictor
from ..tables.files import replacing, replacing_path
from ..tables.formats.source import Fault, Source
from ..tables.reading import InputTable, Row
from ..tables.writers.block import ABSENT, Block, OutputColumns
from ..tables.writers.json_lines import write_json_lines
from ..tables.writers.spreadsheets import write_csv, write_workbook
from .predictor import check_texts, table_for

SCORE_DIGITS = 5


class _Inputs:
    """Gives the input's columns their names in the output: their own, unless the output needs one for itself."""

    def __init__(self, source: Source, reserved: Collection[str]) -> None:
        # A column called `text` that is the whole text is the output's own.
        self.header, self.reserved = (
            source.header,
            set(reserved) - ({"text"} if source.names.get("text") == ["text"] else set()),
        )
        self.taken = {*reserved, *source.header}
        self.by_key: dict[str, str] = {}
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

    def _named(self, name: str) -> str:
        if name not in self.by_key:
            clashes = name in self.reserved or (name in self.taken and name not in self.header)
            self.by_key[name] = self._free(name) if clashes else name
            if clashes:
                say(f"The column {name!r} is written as {self.by_key[name]!r}, since the output has its own.")
        return self.by_key[name]

    def columns(self, rows: Sequence[Row]) -> dict[str, list[Any]]:
        wholes: list[Any] = [row.raw for row in rows]
        if wholes and isinstance(wholes[0], dict):
            names = {key: self._named(key) for key in dict.fromkeys(itertools.chain(*wholes))}
            return {name: [row.get(key, ABSENT) for row in wholes] for key, name in names.items()}
        # The header's own row fills in for columns that no row of this block reaches.
        columns = zip(self.by_place, itertools.zip_longest(self.header, *wholes), strict=False)
        return {
            name: [cell.shown if isinstance(cell, Fault) else cell for cell in cells[1:]] for name, cells in columns
        }


def _parts(rows: Iterator[Row]) -> Iterator[list[Row]]:
    """Yield runs of rows. A file with none gives one empty run, so that its output has a header."""
    yield list(itertools.islice(rows, ROWS_AT_ONCE))
    yield from iter(lambda: list(itertools.islice(rows, ROWS_AT_ONCE)), [])


def predict_file(
    predictor: Predictor, table: InputTable, output: Path | None, top_k: int, precision: float | None, back_off: bool
) -> None:
    table, k = table_for(predictor, table), min(top_k, predictor.model.head.num_labels)
    decide = None if precision is None else _promise(predictor, precision, back_off)
    parts = _parts(iter(table))
    first = next(parts)
    check_texts(predictor, [row.text for row in first])
    suffix, types = output.suffix.lower() if output else ".jsonl", dict[str, Any]()
    layout = OutputColumns(predictor.described, predictor.texts, predictor.multi_label, k, types)
    is_flat = suffix in (".csv", ".xlsx")
    decision = ["decision", *["decision_text"] * is_flat] * (precision is not None)
    inputs = _Inputs(table.source, {"text", *decision, *(layout.ranked_names if is_flat else ["predictions"])})
    types |= {name: table.source.types[key] for key, name in inputs.by_key.items() if key in table.source.types}

    def block(rows: Sequence[Row]) -> Block:
        texts = [row.text for row in rows]
        labels, scores = predictor.shortlists(features := predictor.features(texts), k)
        columns = inputs.columns(rows)
        if "text" in columns:  # A row that was skipped has no text for the model, but a person still needs it.
            texts = [
                text or (cell if isinstance(cell, str) else "")
                for text, cell in zip(texts, columns.pop("text"), strict=True)
            ]
        own = {} if predictor.reads_images else {"text": texts}
        own |= {"decision": decide(features)} if decide else {}
        counts.update(rows=len(rows), decided=sum(one is not None for one in own.get("decision", ())))
        bar.update(len(rows))
        return Block(columns, own, labels, _rounded(scores))

    counts: Counter[str] = Counter()
    with progress(" rows") as bar:
        _write(map(block, itertools.chain([first], parts)), layout, output, suffix)
    if decide and counts["rows"]:
        say(f"Decided {counts['decided']:,} of {counts['rows']:,} rows ({counts['decided'] / counts['rows']:.0%}).")


def _promise(predictor: Predictor, precision: float, back_off: bool) -> Callable[[Any], list[Any]]:
    decide, calibration = predictor.decider(precision, back_off), predictor.model.calibration
    level = calibration.level(precision)
    say(
        f"Deciding from a score of {level.threshold:.3g}. With {calibration.confidence:.0%} confidence, at least "
        f"{100 * level.precision:g}% of the decisions are right on rows like the {calibration.rows:,} that were held "
        f"out, of which {level.coverage + back_off * level.parent_coverage:.0%} got one."
    )
    if back_off and level.parent_threshold is None:
        say("The held-out rows do not show that precision for parents, so no decision backs off.")
    return decide


def _rounded(scores: Any) -> Any:
    scale = 10 ** (SCORE_DIGITS - 1 - np.floor(np.log10(scores.clip(1e-300))))
    return (scores * scale).round() / scale


def _write(blocks: Iterable[Block], layout: OutputColumns, output: Path | None, suffix: str) -> None:
    if output is None:
        write_json_lines(blocks, layout, sys.stdout)
    elif suffix == ".jsonl":
        with replacing(output) as file:
            write_json_lines(blocks, layout, file)
    else:
        with replacing_path(output) as partial:
            if suffix == ".parquet":
                from ..tables.writers.parquet import write_parquet  # Arrow takes a while to import.

                write_parquet(blocks, layout, partial)
            else:
                (write_csv if suffix == ".csv" else write_workbook)(blocks, layout, partial)
