"""Reading examples from any kind of data set, and collating them into batches with little padding."""

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence, Sized
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset, IterableDataset

from ..heads.labels import IGNORED
from .inspection import INPUT_RANKS

if TYPE_CHECKING:
    import datasets

Example: TypeAlias = Mapping[str, Any]
"""One item of a data set: its columns by name, such as `input_ids` and `labels`."""
Batch: TypeAlias = Mapping[str, Any]
"""A model's inputs for several examples, by name. Each tensor is `[batch, ...]`."""
Examples: TypeAlias = Iterable[Example] | Dataset[Example]
"""A data set: a list, a `datasets.Dataset`, a torch `Dataset`, a stream, or a `DataLoader`, whose items are batches."""
Collator: TypeAlias = Callable[[list[Any]], Batch]
"""Makes a batch of a list of examples. Each collator decides which type of example it takes."""

LABEL_COLUMNS = ("labels", "label", "label_ids")

# Chosen by hand.
MAX_MEL_BINS = 256
"""A spectrogram `[frames, bins]` has the name and the rank of a batch of waveforms, but those are wider than this."""
FETCH_SIZE = 64
"""Examples fetched in one `__getitems__` call, if the data set has that method, as a DataLoader would do."""
SORT_WINDOW = 32
"""Examples are sorted by length this many batches at a time."""


def label_column(columns: Iterable[str]) -> str | None:
    """Return the name of the column that holds the labels, if there is one."""
    return next((name for name in LABEL_COLUMNS if name in columns), None)


def is_table(dataset: object) -> bool:
    """Whether this is a `datasets.Dataset` with a label column that can be read without its other columns."""
    if is_stream(dataset) or not hasattr(dataset, "select_columns"):
        return False
    table = cast("datasets.Dataset", dataset)
    has_transform = table.format["type"] == "custom"
    return not has_transform and label_column(table.column_names) is not None


def is_stream(dataset: object) -> bool:
    """Whether the data set can only be iterated over, and not indexed."""
    return isinstance(dataset, IterableDataset | DataLoader) or not hasattr(dataset, "__len__")


def is_read_once(dataset: object) -> bool:
    """Whether this is a stream, such as a generator, whose examples are gone once read."""
    if not is_stream(dataset) or isinstance(dataset, DataLoader):
        return False
    return isinstance(dataset, Iterable) and iter(dataset) is iter(dataset)


def row_count(dataset: object) -> int | None:
    """Return the number of examples, or None for a stream that does not say."""
    if isinstance(dataset, DataLoader):
        dataset = dataset.dataset
    return len(dataset) if isinstance(dataset, Sized) else None


def shuffled_rows(dataset: Examples, limit: int) -> Iterator[Example]:
    """Yield at most `limit` examples, in a fixed random order. A stream gives its first ones, in its own order."""
    if isinstance(dataset, Mapping):
        raise ValueError(
            f"the examples are a mapping of {', '.join(map(str, dataset))}, but must be a list or a data set with an "
            "item for each example; datasets.Dataset.from_dict makes one from columns"
        )
    if is_stream(dataset):
        return itertools.islice(cast(Iterable[Example], dataset), limit)
    examples = cast(Sequence[Example], dataset)
    count = min(limit, len(examples))
    order: list[int] = np.random.default_rng(0).choice(len(examples), count, replace=False).tolist()
    if not hasattr(examples, "__getitems__"):
        return (examples[index] for index in order)
    blocks = (order[start : start + FETCH_SIZE] for start in range(0, count, FETCH_SIZE))
    return itertools.chain.from_iterable(map(examples.__getitems__, blocks))


def is_batch(item: object) -> bool:
    """Whether an item of a data set is already a batch, as a DataLoader's items are, and not one example."""
    if not isinstance(item, Mapping):
        return False
    for name, value in item.items():
        if not isinstance(value, Tensor) or value.ndim != INPUT_RANKS.get(name):
            continue
        is_spectrogram = name == "input_values" and value.shape[1] <= MAX_MEL_BINS
        if not is_spectrogram:
            return True
    return False


def column_values(item: Example | Batch, name: str) -> list[Tensor]:
    """Return column `name` of an example or a batch, as one tensor for each example. `input_ids` lose their padding."""
    values = torch.as_tensor(item[name])
    if not is_batch(item):
        values = values.unsqueeze(0)
    if name != "input_ids" or "attention_mask" not in item:
        return list(values)
    masks = torch.as_tensor(item["attention_mask"]).view_as(values).bool()
    return [ids[mask] for ids, mask in zip(values, masks, strict=True)]


def padded(examples: Sequence[Example], input_names: Collection[str], pad_token_id: int) -> dict[str, Tensor]:
    """Collate the examples' labels and the columns in `input_names` into a batch, padded on the right."""
    first = examples[0]
    _check_has_model_input(first)
    columns = {name: name for name in first if name in input_names and name not in LABEL_COLUMNS}
    labels = label_column(first)
    if labels is not None:
        columns["labels"] = labels

    pad_values = {"labels": IGNORED, "shift_labels": IGNORED, "input_ids": pad_token_id}
    batch = {}
    for name, column in columns.items():
        values = [example[column] for example in examples]
        batch[name] = _pad_and_stack(values, pad_values.get(name, 0))

    if "input_ids" in batch and "attention_mask" in input_names and "attention_mask" not in batch:
        lengths = torch.tensor([len(example["input_ids"]) for example in examples])
        positions = torch.arange(batch["input_ids"].shape[1])
        batch["attention_mask"] = (positions < lengths[:, None]).long()
    return batch


def _check_has_model_input(example: object) -> None:
    if isinstance(example, Mapping) and example.keys() & INPUT_RANKS:
        return
    found = list(example) if isinstance(example, Mapping) else type(example).__name__
    raise ValueError(f"an example is {found}, but must be a dict of model inputs; preprocess it, or pass data_collator")


def _pad_and_stack(values: Sequence[object], pad_value: int) -> Tensor:
    """Return `[batch, ...]` for one value an example: a number, a list, an array or a tensor."""
    if all(type(value) is int for value in values):
        return torch.tensor(values)
    int_lists = [value for value in values if type(value) is list and value and type(value[0]) is int]
    if len(int_lists) == len(values):
        return _pad_int_lists(int_lists, pad_value)
    tensors = [torch.as_tensor(value) for value in values]
    if tensors[0].ndim == 0:
        return torch.stack(tensors)
    return pad_sequence(tensors, batch_first=True, padding_value=pad_value)


def _pad_int_lists(lists: Sequence[list[int]], pad_value: int) -> Tensor:
    """Return `[batch, longest]` through one flat array, since making a tensor for each list is slow."""
    lengths = np.array(list(map(len, lists)))
    longest = lengths.max()
    flat = np.array(list(itertools.chain.from_iterable(lists)))
    stacked = np.full((len(lists), longest), pad_value, flat.dtype)
    stacked[np.arange(longest) < lengths[:, None]] = flat
    return torch.from_numpy(stacked)


class PendingBatch(NamedTuple):
    """Examples that are collated only when this is called, so that a process can cheaply skip another's batch."""

    positions: tuple[int, ...]
    """Each example's index in the order of reading."""
    rows: tuple[Example, ...]
    """The examples, or one item that is already a batch."""
    collator: Collator

    def __call__(self) -> Batch:
        if is_batch(self.rows[0]):
            return self.rows[0]
        return self.collator(list(self.rows))


def batches(items: Iterable[Example], collator: Collator, size: int) -> Iterator[PendingBatch]:
    """Group examples of similar length into batches of at most `size`. A ready-made batch passes through."""
    numbered = enumerate(items)
    for first_position, first in numbered:
        rest = itertools.islice(numbered, _window_size(first, size) - 1)
        window = [(first_position, first), *rest]
        window.sort(key=lambda entry: _token_count(entry[1]), reverse=True)
        for start in range(0, len(window), size):
            positions, examples = zip(*window[start : start + size], strict=True)
            yield PendingBatch(positions, examples, collator)


def _window_size(first: Example, batch_size: int) -> int:
    """Return how many items to read and sort together, judging by the first of them."""
    if is_batch(first):
        return 1
    if _token_count(first) == 0:  # Only texts are sorted, so other inputs need no reading ahead.
        return batch_size
    return batch_size * SORT_WINDOW


def _token_count(example: object) -> int:
    return len(example.get("input_ids", ())) if isinstance(example, Mapping) else 0
