"""Labelled examples, held as one Arrow table: a few bytes each on top of the texts, and no Python objects."""

import hashlib
import itertools
import json
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Generic, TypeVar, overload

import numpy as np
from numpy.typing import NDArray

from .reading import InputTable, Row

if TYPE_CHECKING:
    import pyarrow as pa

BLOCK_ROWS = 8192
"""Examples that are converted between Arrow and Python at a time."""

Label = str | list[str]
"""An example's label; or all its labels, in multi-label data."""
Value = TypeVar("Value")


@dataclass(frozen=True)
class Column(Sequence[Value], Generic[Value]):
    """An Arrow column that gives Python values as they are asked for. A slice is a list."""

    array: "pa.ChunkedArray"

    def __len__(self) -> int:
        return len(self.array)

    @overload
    def __getitem__(self, index: int) -> Value: ...

    @overload
    def __getitem__(self, index: slice) -> list[Value]: ...

    def __getitem__(self, index: int | slice) -> Value | list[Value]:
        if isinstance(index, slice):
            return self.array[index].to_pylist()
        return self.array[index].as_py()

    def __iter__(self) -> Iterator[Value]:
        blocks = (self[start : start + BLOCK_ROWS] for start in range(0, len(self), BLOCK_ROWS))
        return itertools.chain.from_iterable(blocks)


@dataclass(frozen=True)
class Examples:
    """Texts or images, with their labels."""

    table: "pa.Table"
    """The columns are `text` and `label`. A label is a string, or in multi-label data a list of strings."""
    are_images: bool = False
    """If so, `text` holds their paths."""

    @classmethod
    def read(cls, table: InputTable) -> "Examples":
        examples = cls.of(table, multi_label=bool(table.reading.multi_label))
        return replace(examples, are_images=table.path.is_dir())

    @classmethod
    def of(cls, rows: Iterable[Row], multi_label: bool = False) -> "Examples":
        """Collect rows. If any of them has a list of labels, the data is multi-label."""
        import pyarrow as pa  # It takes longer to import than the command's help may.

        pending = iter(rows)
        text_chunks = []
        label_chunks: list[pa.Array] = []
        while block := list(itertools.islice(pending, BLOCK_ROWS)):
            labels = [row.label for row in block]
            if not multi_label and list in map(type, labels):
                multi_label = True
                label_chunks = [_label_array(chunk.to_pylist(), multi_label) for chunk in label_chunks]
            text_chunks.append(pa.array([row.text for row in block], pa.large_string()))
            label_chunks.append(_label_array(labels, multi_label))
        columns = {
            "text": pa.chunked_array(text_chunks, pa.large_string()),
            "label": pa.chunked_array(label_chunks, _label_type(multi_label)),
        }
        return cls(pa.table(columns))

    def __len__(self) -> int:
        return len(self.table)

    def __iter__(self) -> Iterator[Row]:
        return map(Row, itertools.count(), self.texts, self.labels)

    @property
    def texts(self) -> Column[str]:
        return Column(self.table["text"])

    @property
    def labels(self) -> Column[Label]:
        return Column(self.table["label"])

    @property
    def multi_label(self) -> bool:
        return bool(self.table["label"].type != "string")

    def counts(self) -> Counter[str]:
        """Return each label's number of examples."""
        if self.multi_label:
            return Counter(itertools.chain.from_iterable(self.labels))
        return Counter(Column[str](self.table["label"]))

    def take(self, indices: Sequence[int] | NDArray[np.int64]) -> "Examples":
        if len(indices) == 0:
            return replace(self, table=self.table.schema.empty_table())
        return replace(self, table=self.table.take(indices))

    def filter(self, kept: NDArray[np.bool_]) -> "Examples":
        """Return the examples at which `kept` is true. Unlike `take`, this does not first join the table's chunks."""
        return replace(self, table=self.table.filter(kept))

    def has_label_in(self, names: Collection[str]) -> NDArray[np.bool_]:
        """Return, for each example, whether it has one of these labels."""
        names = set(names)
        found = (label in names if isinstance(label, str) else not names.isdisjoint(label) for label in self.labels)
        return np.fromiter(found, bool, len(self))

    def without(self, names: Collection[str]) -> "Examples":
        """Return the examples that have none of these labels."""
        return self.filter(~self.has_label_in(names)) if names else self

    def with_labels(self, labels: Sequence[Label]) -> "Examples":
        return replace(self, table=self.table.set_column(1, "label", _label_array(list(labels), self.multi_label)))

    def followed_by(self, other: "Examples") -> "Examples":
        import pyarrow as pa

        return replace(self, table=pa.concat_tables([self.table, other.table]))

    def digest(self) -> str:
        """Return a SHA-256 of the texts and labels, in order."""
        digest = hashlib.sha256()
        for start in range(0, len(self), BLOCK_ROWS):
            block = self.table[start : start + BLOCK_ROWS]
            digest.update(json.dumps(block.to_pydict()).encode())
        return digest.hexdigest()


def _label_type(multi_label: bool) -> "pa.DataType":
    import pyarrow as pa

    return pa.list_(pa.string()) if multi_label else pa.string()


def _label_array(labels: list[Label], multi_label: bool) -> "pa.Array":
    import pyarrow as pa

    if multi_label:
        labels = [[label] if isinstance(label, str) else label for label in labels]
    return pa.array(labels, _label_type(multi_label))
