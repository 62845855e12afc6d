"""Parquet files and the splits of a `datasets` data set."""

import json
from collections.abc import Callable, Iterable
from typing import Any, BinaryIO

from ..columns import Columns
from .source import Source, chosen

BATCH_ROWS = 4096


def read_parquet(file: BinaryIO, columns: Columns, name: str) -> Source:
    import pyarrow.parquet

    try:
        table = pyarrow.parquet.ParquetFile(file)
    except pyarrow.ArrowException as error:
        raise ValueError(f"{name} cannot be read as Parquet: {error}") from error
    return _read(table.schema_arrow, lambda keys: table.iter_batches(BATCH_ROWS, columns=keys), columns, name)


def read_split(split: Any, columns: Columns, name: str) -> Source:
    def batches(keys: list[str]) -> Iterable[Any]:
        return split.select_columns(keys).with_format("arrow").iter(BATCH_ROWS)

    return _read(split.features.arrow_schema, batches, columns, name)


def _read(schema: Any, batches: Callable[[list[str]], Iterable[Any]], columns: Columns, name: str) -> Source:
    indices, names = chosen(schema.names, columns.find(schema.names, name))
    keys = schema.names if columns.others else [schema.names[index] for index in indices]
    indices = [keys.index(schema.names[index]) for index in indices]
    classes = _class_names(schema)

    def cells(batch: Any, key: str) -> list[Any]:
        column = batch[key]
        # Widened as it is, a float32 1.1 would be the label 1.100000023841858.
        values = (column.cast("string").cast("double") if column.type == "float32" else column).to_pylist()
        return _named(values, classes[key]) if key in classes else values

    rows = (row for batch in batches(keys) for row in zip(*(cells(batch, key) for key in keys), strict=True))
    records = ((number, [row[index] for index in indices], row) for number, row in enumerate(rows, 1))
    types = {field.name: field.type for field in schema if field.name not in classes}
    return Source(records, "row", "", names, keys, types)


def _class_names(schema: Any) -> dict[str, dict[int, str | None]]:
    """`datasets` stores a ClassLabel, or a list of them, as ids with -1 for none, and the names in the schema."""
    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    items = {key: kind[0] if isinstance(kind, list) else kind.get("feature", kind) for key, kind in features.items()}
    return {
        key: {-1: None, **dict(enumerate(item["names"]))}
        for key, item in items.items()
        if isinstance(item, dict) and item.get("_type") == "ClassLabel"
    }


def _named(values: list[Any], names: dict[int, str | None]) -> list[Any]:
    return [_named(value, names) if isinstance(value, list) else names.get(value, value) for value in values]
