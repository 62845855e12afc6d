"""Writing Parquet, with each row's predictions as a list of structs."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from .block import Block, OutputColumns, cell_text, spooled

_CONVERSION_ERRORS = (pa.ArrowException, OverflowError, UnicodeError, TypeError)
_OTHER_TYPES = {"score": pa.float64(), "explanation": pa.list_(pa.string())}
"""The notes that are no texts."""


def write_parquet(
    blocks: Iterable[Block], columns: OutputColumns, declared_types: Mapping[str, pa.DataType], path: Path
) -> None:
    """Write at least one block. An input column that is not in `declared_types` gets a type that fits all its cells."""
    types = {name: _OTHER_TYPES.get(name, pa.string()) for name in ("text", *columns.notes)}
    if columns.has_decision:
        types["decision"] = pa.list_(pa.string()) if columns.multi_label else pa.string()
    describe_label = functools.cache(columns.describe_label)

    def infer_types(block: Block) -> None:
        for name, cells in block.inputs.items():
            if name in declared_types:
                types[name] = declared_types[name]
            else:
                types[name] = _widen_type(types.get(name, pa.null()), cells)

    def check_types(block: Block) -> None:
        # A type that was widened for other blocks may not hold this one: a double has no integers past 2**53.
        for name, cells in block.inputs.items():
            if name not in declared_types and not _holds(types[name], cells):
                types[name] = pa.string()

    def to_table(block: Block) -> pa.Table:
        arrays = {name: _to_array(cells, types[name]) for name, cells in block.plain_columns().items()}
        if columns.k:
            arrays["predictions"] = _predictions_array(block, columns.label_fields, describe_label)
        return pa.table(arrays)

    # `spooled` shows every block to both functions before it yields the first.
    tables = map(to_table, spooled(blocks, path.parent, infer_types, check_types))
    first = next(tables)
    with pyarrow.parquet.ParquetWriter(path, first.schema) as writer:
        writer.write_table(first)
        for table in tables:
            writer.write_table(table)


def _widen_type(earlier: pa.DataType, cells: list[object]) -> pa.DataType:
    """Return a type for both these cells and those of type `earlier`: text, if no other holds them all unchanged."""
    if _mixes_types(cells):  # Arrow would take a number among dates for one more date.
        return pa.string()
    try:
        schemas = [pa.schema([("column", arrow_type)]) for arrow_type in (earlier, pa.array(cells).type)]
        unified = pa.unify_schemas(schemas, promote_options="permissive").field("column").type
    except _CONVERSION_ERRORS:
        return pa.string()
    if "struct<>" in str(unified):  # Parquet cannot store a struct with no fields.
        return pa.string()
    return unified


def _holds(arrow_type: pa.DataType, cells: list[object]) -> bool:
    if arrow_type == pa.string():
        return True
    try:
        pa.array(cells, arrow_type)
    except _CONVERSION_ERRORS:
        return False
    return True


def _mixes_types(cells: list[object]) -> bool:
    """Whether the filled cells are of several Python types. Integers and floats count as one."""
    python_types = {type(cell) for cell in cells if cell is not None}
    merged = {float if kind is int or issubclass(kind, float) else kind for kind in python_types}
    return len(merged) > 1


def _to_array(cells: Sequence[object], arrow_type: pa.DataType) -> pa.Array:
    if arrow_type == pa.string():
        cells = [None if cell is None else cell_text(cell) for cell in cells]
    return pa.array(cells, arrow_type)


def _predictions_array(
    block: Block, label_fields: list[str], describe_label: Callable[[int], dict[str, str]]
) -> pa.ListArray:
    is_prediction = block.labels >= 0  # [rows, k]
    descriptions = list(map(describe_label, block.labels[is_prediction].tolist()))
    fields = [pa.array([description[name] for description in descriptions], pa.string()) for name in label_fields]
    scores = pa.array(block.scores[is_prediction])
    structs = pa.StructArray.from_arrays([*fields, scores], [*label_fields, "score"])

    row_ends = is_prediction.sum(axis=1).cumsum()
    offsets = np.append(0, row_ends).astype(np.int32)
    return pa.ListArray.from_arrays(offsets, structs)
