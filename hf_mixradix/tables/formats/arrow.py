"""Reading Arrow data: Parquet files, and the splits of a `datasets` data set."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import IO, TYPE_CHECKING

from ..columns import Columns
from .source import Record, Selection, Source

if TYPE_CHECKING:
    import datasets
    import pyarrow as pa

# Chosen by hand.
BATCH_ROWS = 4096

UNLABELLED_ID = -1
"""The id that `datasets` stores in a ClassLabel column for an example with no label."""

ClassNames = dict[object, str | None]
"""The names of a ClassLabel's ids."""
BatchReader = Callable[[list[str]], Iterable["pa.RecordBatch | pa.Table"]]
"""Reads the named columns, a batch of rows at a time."""


def read_parquet(file: IO[bytes], columns: Columns, name: str) -> Source:
    import pyarrow.parquet  # Arrow is slow to import.

    try:
        parquet = pyarrow.parquet.ParquetFile(file)
    except pyarrow.ArrowException as error:
        raise ValueError(f"{name} cannot be read as Parquet: {error}") from error

    def read_batches(column_names: list[str]) -> Iterable["pa.RecordBatch"]:
        return parquet.iter_batches(BATCH_ROWS, columns=column_names)

    return _read_arrow(parquet.schema_arrow, read_batches, columns, name)


def read_split(split: "datasets.Dataset", columns: Columns, name: str) -> Source:
    def read_batches(column_names: list[str]) -> Iterable["pa.Table"]:
        return split.select_columns(column_names).with_format("arrow").iter(BATCH_ROWS)

    return _read_arrow(split.features.arrow_schema, read_batches, columns, name)


def _read_arrow(schema: "pa.Schema", read_batches: BatchReader, columns: Columns, name: str) -> Source:
    selection = Selection.of(schema.names, columns.find(schema.names, name))
    selected = [schema.names[index] for index in selection.indices]
    header = schema.names if columns.others else selected
    positions = [header.index(column) for column in selected]
    class_names = _class_names(schema)

    rows = _rows(read_batches(header), header, class_names)
    types = {field.name: field.type for field in schema if field.name not in class_names}
    return Source(_records(rows, positions), "row", "", selection.names, header, types)


def _records(rows: Iterable[Sequence[object]], positions: list[int]) -> Iterator[Record]:
    for number, row in enumerate(rows, 1):
        yield number, [row[position] for position in positions], row


def _rows(
    batches: Iterable["pa.RecordBatch | pa.Table"], header: list[str], class_names: Mapping[str, ClassNames]
) -> Iterator[Sequence[object]]:
    for batch in batches:
        values = [_python_values(batch[column], class_names.get(column)) for column in header]
        yield from zip(*values, strict=True)


def _python_values(column: "pa.Array | pa.ChunkedArray", class_names: ClassNames | None) -> list[object]:
    if column.type == "float32":
        # Cast directly to a double, the label 1.1 would become 1.100000023841858.
        column = column.cast("string").cast("double")
    values = column.to_pylist()
    if class_names is None:
        return values
    return _ids_to_names(values, class_names)


def _ids_to_names(values: list[object], names: ClassNames) -> list[object]:
    return [_ids_to_names(value, names) if isinstance(value, list) else names.get(value, value) for value in values]


def _class_names(schema: "pa.Schema") -> dict[str, ClassNames]:
    """Return the names for each column that is a ClassLabel, or a list of them. `datasets` keeps them in the schema."""
    if not schema.metadata or b"huggingface" not in schema.metadata:
        return {}
    metadata = json.loads(schema.metadata[b"huggingface"])
    features = metadata.get("info", {}).get("features", {})

    class_names: dict[str, ClassNames] = {}
    for column, feature in features.items():
        # A list is written either as `[item]` or as `{"feature": item}`.
        item = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
        if isinstance(item, dict) and item.get("_type") == "ClassLabel":
            names: ClassNames = dict(enumerate(item["names"]))
            names[UNLABELLED_ID] = None
            class_names[column] = names
    return class_names
