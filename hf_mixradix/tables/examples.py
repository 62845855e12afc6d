"""Labelled rows, held as one Arrow table: a few bytes a row beside the texts, and no Python object for any."""

import hashlib
import itertools
import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from .reading import InputTable, Row

BLOCK_ROWS = 8192


@dataclass(frozen=True)
class Column(Sequence[Any]):
    """An Arrow column that gives Python values as they are asked for. A slice is a list."""

    array: Any

    def __len__(self) -> int:
        return len(self.array)

    def __getitem__(self, index: Any) -> Any:
        return self.array[index].to_pylist() if isinstance(index, slice) else self.array[index].as_py()

    def __iter__(self) -> Iterator[Any]:
        blocks = (self[start : start + BLOCK_ROWS] for start in range(0, len(self), BLOCK_ROWS))
        return itertools.chain.from_iterable(blocks)


@dataclass(frozen=True)
class Examples:
    table: Any
    """The columns are `text`, and `label`: a string, or a list of them if rows have any number."""
    are_images: bool = False
    """If so, `text` holds their paths."""

    @classmethod
    def read(cls, table: InputTable) -> "Examples":
        return replace(cls.of(table, bool(table.reading.multi_label)), are_images=table.path.is_dir())

    @classmethod
    def of(cls, rows: Iterable[Row], multi_label: bool = False) -> "Examples":
        import pyarrow as pa  # It takes longer to import than the command's help may.

        def as_lists(values: Iterable[Any]) -> Any:
            return pa.array([[one] if isinstance(one, str) else one for one in values], pa.list_(pa.string()))

        rows = iter(rows)
        texts: list[Any] = []
        labels: list[Any] = []
        while block := list(itertools.islice(rows, BLOCK_ROWS)):
            found = [row.label for row in block]
            if not multi_label and list in map(type, found):
                multi_label, labels = True, [as_lists(earlier.to_pylist()) for earlier in labels]
            texts.append(pa.array([row.text for row in block], pa.large_string()))
            labels.append(as_lists(found) if multi_label else pa.array(found, pa.string()))
        kind = pa.list_(pa.string()) if multi_label else pa.string()
        return cls(
            pa.table({"text": pa.chunked_array(texts, pa.large_string()), "label": pa.chunked_array(labels, kind)})
        )

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, rows: slice) -> "Examples":
        return replace(self, table=self.table[rows])

    def __iter__(self) -> Iterator[Row]:
        return map(Row, itertools.count(), self.texts, self.labels)

    @property
    def texts(self) -> Column:
        return Column(self.table["text"])

    @property
    def labels(self) -> Column:
        return Column(self.table["label"])

    @property
    def multi_label(self) -> bool:
        return bool(self.table["label"].type != "string")

    def counts(self) -> Counter[str]:
        """Return each label's number of rows."""
        return Counter(itertools.chain.from_iterable(self.labels) if self.multi_label else self.labels)

    def take(self, indices: Any) -> "Examples":
        return replace(self, table=self.table.take(indices) if len(indices) else self.table.schema.empty_table())

    def without(self, dropped: Any) -> "Examples":
        """Return the rows at which a boolean array is false."""
        return replace(self, table=self.table.filter(~dropped))

    def digest(self) -> str:
        digest = hashlib.sha256()
        for start in range(0, len(self), BLOCK_ROWS):
            digest.update(json.dumps(self[start : start + BLOCK_ROWS].table.to_pydict()).encode())
        return digest.hexdigest()
