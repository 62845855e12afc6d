"""Turning the rows of any kind of data set into padded batches, with little padding."""

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset, IterableDataset

from ..heads.labels import IGNORED
from .inspection import INPUT_RANKS

Example: TypeAlias = Mapping[str, Any]
"""One item of a data set: its columns by name, such as `input_ids` and `labels`."""
Batch: TypeAlias = Mapping[str, Any]
"""A model's inputs for several examples, by name. Each tensor is `[batch, ...]`."""
Examples: TypeAlias = Iterable[Example] | Dataset[Example]
"""A data set: a list, a `datasets.Dataset`, a torch `Dataset`, a stream, or a `DataLoader`, whose items are batches."""
Collator: TypeAlias = Callable[[list[Example]], Batch]

LABEL_COLUMNS = ("labels", "label", "label_ids")
MOST_MEL_BINS = 256
"""One spectrogram has the name and the rank of a batch of waves, but those are longer than this."""
ROWS_AT_ONCE = 64
"""These are asked for in one call, if the data set offers that, as a DataLoader would."""
SORTED_BATCHES = 32
"""Rows are sorted by length this many batches at a time."""


def label_column(columns: Iterable[str]) -> str | None:
    return next((name for name in LABEL_COLUMNS if name in columns), None)


def is_table(dataset: Any) -> bool:
    """Whether this is a `datasets.Dataset` with a label column that can be read without its other columns."""
    return (
        hasattr(dataset, "select_columns")
        and not is_stream(dataset)
        and dataset.format["type"] != "custom"
        and label_column(dataset.column_names) is not None
    )


def is_stream(dataset: Any) -> bool:
    return isinstance(dataset, IterableDataset | DataLoader) or not hasattr(dataset, "__len__")


def is_read_once(dataset: Any) -> bool:
    """Whether this is a stream whose rows are gone once read."""
    return is_stream(dataset) and not isinstance(dataset, DataLoader) and iter(dataset) is iter(dataset)


def row_count(dataset: Any) -> int | None:
    """Return the number of rows, or None for a stream that does not say."""
    rows = dataset.dataset if isinstance(dataset, DataLoader) else dataset
    return len(rows) if hasattr(rows, "__len__") else None


def shuffled_rows(dataset: Any, limit: int) -> Iterator[Any]:
    """Yield at most `limit` rows: a stream's first, or others in a fixed random order."""
    if is_stream(dataset):
        return itertools.islice(dataset, limit)
    order = np.random.default_rng(0).choice(len(dataset), min(limit, len(dataset)), replace=False)
    if not hasattr(dataset, "__getitems__"):
        return (dataset[int(index)] for index in order)
    blocks = np.split(order, range(ROWS_AT_ONCE, len(order), ROWS_AT_ONCE))
    return (row for block in blocks if len(block) for row in dataset.__getitems__(block.tolist()))


def is_batch(item: Any) -> bool:
    """Whether an item of a data set is already a batch, as a DataLoader's are, and not a row."""
    inputs = item.items() if isinstance(item, Mapping) else ()
    ranked = {
        name: value for name, value in inputs if isinstance(value, Tensor) and value.ndim == INPUT_RANKS.get(name)
    }
    return any(name != "input_values" or value.shape[1] > MOST_MEL_BINS for name, value in ranked.items())


def own_values(item: Mapping[str, Any], name: str) -> list[Tensor]:
    """Return a column's value for each row of an item, which is a row or a batch. Tokens lose their padding."""
    values = torch.as_tensor(item[name]) if is_batch(item) else torch.as_tensor(item[name])[None]
    if name != "input_ids" or "attention_mask" not in item:
        return list(values)
    masks = torch.as_tensor(item["attention_mask"]).view_as(values).bool()
    return [row[mask] for row, mask in zip(values, masks, strict=True)]


def padded(rows: list[Any], input_names: Collection[str], pad_token_id: int) -> dict[str, Tensor]:
    """Return a batch of the rows' labels and of their entries named in `input_names`, padded on the right."""
    if not isinstance(rows[0], Mapping) or not rows[0].keys() & INPUT_RANKS:
        found = list(rows[0]) if isinstance(rows[0], Mapping) else type(rows[0]).__name__
        raise ValueError(f"a row is {found}, but must be a dict of model inputs; preprocess it, or pass data_collator")
    columns = {name: name for name in rows[0] if name in input_names} | {"labels": label_column(rows[0])}
    pad = {"labels": IGNORED, "input_ids": pad_token_id}
    batch = {name: _stacked([row[key] for row in rows], pad.get(name, 0)) for name, key in columns.items() if key}
    if "input_ids" in batch and "attention_mask" in input_names and "attention_mask" not in batch:
        lengths = torch.tensor([len(row["input_ids"]) for row in rows])
        batch["attention_mask"] = (torch.arange(batch["input_ids"].shape[1]) < lengths[:, None]).long()
    return batch


def _stacked(values: list[Any], pad: int) -> Tensor:
    if {type(value) for value in values} == {int}:
        return torch.tensor(values)
    if all(type(row) is list and row and type(row[0]) is int for row in values):  # A tensor for each would be slow.
        lengths = np.array(list(map(len, values)))
        flat = np.array(list(itertools.chain.from_iterable(values)))
        stacked = np.full((len(values), lengths.max()), pad, flat.dtype)
        stacked[np.arange(lengths.max()) < lengths[:, None]] = flat
        return torch.from_numpy(stacked)
    tensors = list(map(torch.as_tensor, values))
    return pad_sequence(tensors, True, pad) if tensors[0].ndim else torch.stack(tensors)


class PendingBatch(NamedTuple):
    """Rows, and where each came in the data set. Calling it collates them, so a process can skip another's batch."""

    positions: tuple[int, ...]
    rows: tuple[Any, ...]
    collator: Collator

    def __call__(self) -> Any:
        return self.rows[0] if is_batch(self.rows[0]) else self.collator(list(self.rows))


def batches(items: Iterable[Any], collator: Collator, size: int, max_tokens: int = 2**62) -> Iterator[PendingBatch]:
    """Yield batches of rows of similar length, of at most `size` rows and `max_tokens`; a longer row goes alone."""
    numbered = enumerate(items)
    for first in numbered:
        ahead = 1 if is_batch(first[1]) else size * (SORTED_BATCHES if _length(first) else 1)
        waiting = sorted([first, *itertools.islice(numbered, ahead - 1)], key=_length, reverse=True)
        while waiting:
            count = min(size, max(1, max_tokens // max(1, _length(waiting[0]))))
            positions, rows = zip(*waiting[:count], strict=True)
            yield PendingBatch(positions, rows, collator)
            del waiting[:count]


def _length(numbered: tuple[int, Any]) -> int:
    return len(numbered[1].get("input_ids", ())) if isinstance(numbered[1], Mapping) else 0
