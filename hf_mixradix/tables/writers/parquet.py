"""Parquet, with the shortlist as a list of structs."""

import functools
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from .block import Block, OutputColumns, cell_text, spooled

UNFIT = (pa.ArrowException, OverflowError, UnicodeError, TypeError)


def _common_type(earlier: Any, cells: list[Any]) -> Any:
    """Return a type for these cells and earlier ones: text, if no other holds them all as they are."""
    kinds = {
        float if isinstance(cell, float) or type(cell) is int else type(cell) for cell in cells if cell is not None
    }
    if len(kinds) > 1:  # Arrow would take a number among dates for one more date.
        return pa.string()
    try:
        found = pa.array(cells).type
        schemas = [pa.schema([("column", kind)]) for kind in (earlier, found)]
        kind = pa.unify_schemas(schemas, promote_options="permissive")[0].type
    except UNFIT:
        return pa.string()
    return pa.string() if "struct<>" in str(kind) else kind  # Parquet has no struct without fields.


def _array(cells: list[Any], kind: Any) -> Any:
    if kind == pa.string():
        cells = [None if cell is None else cell_text(cell) for cell in cells]
    return pa.array(cells, kind)


def write_parquet(blocks: Iterable[Block], layout: OutputColumns, path: Path) -> None:
    types: dict[str, Any] = {"text": pa.string()}
    described = functools.cache(layout.described)

    def note(block: Block) -> None:
        for name, cells in block.inputs.items():
            types[name] = layout.types.get(name) or _common_type(types.get(name, pa.null()), cells)
        if "decision" in block.own:
            types["decision"] = pa.list_(pa.string()) if layout.multi_label else pa.string()

    def table(block: Block) -> Any:
        found = block.labels >= 0
        labels = list(map(described, block.labels[found].tolist()))
        fields = [pa.array([label[name] for label in labels], pa.string()) for name in layout.fields]
        items = pa.StructArray.from_arrays([*fields, pa.array(block.scores[found])], [*layout.fields, "score"])
        shortlists = pa.ListArray.from_arrays(np.append(0, found.sum(1).cumsum()).astype(np.int32), items)
        columns = {name: _array(cells, types[name]) for name, cells in (block.inputs | block.own).items()}
        return pa.table({**columns, "predictions": shortlists})

    tables = map(table, spooled(blocks, path.parent, note))
    first = next(tables)
    with pyarrow.parquet.ParquetWriter(path, first.schema) as writer:
        writer.write_table(first)
        for part in tables:
            writer.write_table(part)
