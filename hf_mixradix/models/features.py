"""Drawing a bounded sample of a data set, as batches and then as features."""

import itertools
import random
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, IterableDataset
from tqdm.auto import tqdm

from ..backbones.inspection import INPUT_RANKS
from ..codes.clustering import rank_among_equals
from ..heads.labels import IGNORED, checked_labels
from ..heads.scorer import evaluating

if TYPE_CHECKING:
    from .base import MixedRadixModel

Row = Mapping[str, Any]
Collator = Callable[[list[Any]], Any]
LABEL_COLUMNS = ("labels", "label", "label_ids")
MAX_PER_LABEL = 32
USUAL_SAMPLE = 2**18
MAX_SAMPLE_VALUES = 2**30
"""Feature values in a sample: 4 GiB."""
LEAST_SCAN = 2**16
SORTED_BATCHES = 32
"""Rows are sorted by length this many batches at a time, to save padding."""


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


def table_labels(model: "MixedRadixModel", dataset: Any) -> Tensor:
    """Check a table's whole label column, and return its ids: one a row, or all positions' one after another."""
    column = label_column(dataset.column_names)
    feature, own = dataset.features[column], model.config.names
    if own and (moved := own.first_moved(getattr(getattr(feature, "feature", feature), "names", ()))):
        index, name = moved
        raise ValueError(
            f"the data set gives {name!r} the id {index}, but the model's label_names give {own.ids[name]}"
        )
    found = [torch.zeros(0, dtype=torch.long)]
    for block in dataset.select_columns(column).with_format(None).iter(4096):
        values = block[column]
        if model.is_per_position and isinstance(values[0], list):
            values = list(itertools.chain.from_iterable(values))
        found.append(checked_labels(model.label_ids(values), [len(values)], model.head.plan.shape))
    return torch.cat(found)


class NamedLabelCollator:
    """Turns label names into ids, and then collates."""

    def __init__(self, collator: Collator, label_ids: Callable[[Any], Any]) -> None:
        self.collator, self.label_ids = collator, label_ids

    def __call__(self, rows: list[Any]) -> Any:
        column = label_column(rows[0]) if rows and isinstance(rows[0], Mapping) else None
        if column is not None:
            rows = [{**row, column: self.label_ids(row[column])} for row in rows]
        return self.collator(rows)

    @property
    def tokenizer(self) -> Any:
        """The Trainer saves a collator's tokenizer."""
        return getattr(self.collator, "tokenizer", None)


def padding_collator(model: "MixedRadixModel") -> Collator:
    """Return a collator that keeps the model's inputs, and pads them on the right."""
    pad = {"labels": IGNORED, "input_ids": getattr(model.config.get_text_config(), "pad_token_id", None) or 0}

    def collate(rows: list[Row]) -> dict[str, Tensor]:
        if not isinstance(rows[0], Mapping) or not rows[0].keys() & INPUT_RANKS:
            found = list(rows[0]) if isinstance(rows[0], Mapping) else type(rows[0]).__name__
            raise ValueError(
                f"a row is {found}, but must be a dict of model inputs; preprocess it, or pass data_collator"
            )
        columns = {name: name for name in rows[0] if name in model.input_names} | {"labels": label_column(rows[0])}
        tensors = {name: [torch.as_tensor(row[key]) for row in rows] for name, key in columns.items() if key}
        if "input_ids" in tensors and "attention_mask" in model.input_names:
            tensors.setdefault("attention_mask", [torch.ones_like(ids) for ids in tensors["input_ids"]])
        return {
            name: pad_sequence(values, True, pad.get(name, 0)) if values[0].ndim else torch.stack(values)
            for name, values in tensors.items()
        }

    return NamedLabelCollator(collate, model.label_ids)


def shuffled_rows(dataset: Any, limit: int) -> Iterator[Any]:
    """Yield at most `limit` rows: a stream's first, or others in a fixed random order."""
    if is_stream(dataset):
        return itertools.islice(dataset, limit)
    return (dataset[index] for index in random.Random(0).sample(range(len(dataset)), min(limit, len(dataset))))


def _is_batch(item: Any) -> bool:
    inputs = item.items() if isinstance(item, Mapping) else ()
    return any(isinstance(value, Tensor) and value.ndim == INPUT_RANKS.get(name) for name, value in inputs)


def _length(row: Any) -> int:
    return len(row.get("input_ids", ())) if isinstance(row, Mapping) else 0


def batches(items: Iterable[Any], collator: Collator, batch_size: int) -> Iterator[Callable[[], Any]]:
    """Yield a function that makes each batch, so that a process collates only its own. Batches pass through."""
    items = iter(items)
    for first in items:
        if _is_batch(first):
            yield lambda first=first: first  # type: ignore[misc]
            continue
        held = SORTED_BATCHES if _length(first) else 1
        rows = sorted([first, *itertools.islice(items, batch_size * held - 1)], key=_length)
        for start in range(0, len(rows), batch_size):
            yield lambda rows=rows[start : start + batch_size]: collator(rows)  # type: ignore[misc]


class Sampler:
    """Runs a model's backbone over rows. With several processes, each takes a share and all get the whole."""

    def __init__(
        self,
        model: "MixedRadixModel",
        collator: Collator | None = None,
        batch_size: int = 32,
        progress: bool = True,
    ) -> None:
        self.model, self.batch_size = model, batch_size
        self.collator = collator or padding_collator(model)
        distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        self.rank, self.world = (
            (torch.distributed.get_rank(), torch.distributed.get_world_size()) if distributed else (0, 1)
        )
        self.progress = progress and self.rank == 0

    def labelled(self, dataset: Any) -> tuple[Tensor, Tensor, Tensor | None]:
        """Return `[n, hidden]` features and `[n]` labels, a bounded number for each label, and label counts."""
        head = self.model.head
        quota = max(2, min(MAX_PER_LABEL, USUAL_SAMPLE // head.num_labels))
        limit = min(max(LEAST_SCAN, 2 * quota * head.num_labels), MAX_SAMPLE_VALUES // head.hidden_size)
        rows: Iterable[Any]
        seen: Counter[int] = Counter()
        every = table_labels(self.model, dataset) if is_table(dataset) else None
        if every is not None and not self.model.is_per_position:
            order = torch.randperm(len(every), generator=torch.Generator().manual_seed(0))
            order = order[(rank_among_equals(every[order]) < quota) & (every[order] != IGNORED)]
            rows = dataset.select(order[:limit].sort().values.tolist())
        else:
            rows = self._within_quota(shuffled_rows(dataset, limit), quota, seen)

        features, labels = self.features(rows, limit, "Placing labels")
        if labels is None:
            raise ValueError(f"placing labels needs examples with one of the columns {', '.join(LABEL_COLUMNS)}")
        counts = None
        if head.plan.has_rows:
            every = every if every is not None else torch.tensor(list(seen.elements())) if seen else labels
            counts = every[every != IGNORED].bincount(minlength=head.num_labels)
        kept = labels != IGNORED
        if not head.is_trained:  # A trained head's routing is fitted to labels as often as they come.
            kept &= rank_among_equals(labels) < quota
        return (features, labels, counts) if kept.all() else (features[kept], labels[kept], counts)

    def _within_quota(self, rows: Iterable[Any], quota: int, seen: Counter[int]) -> Iterator[Any]:
        shape = self.model.head.plan.shape
        for row in rows:
            column = label_column(row) if isinstance(row, Mapping) else None
            if column is None or self.model.is_per_position or _is_batch(row):
                yield row
                continue
            label = int(checked_labels(self.model.label_ids(row[column]), (), shape))
            seen[label] += 1
            if label != IGNORED and seen[label] <= quota:
                yield row

    @torch.no_grad()
    def features(self, rows: Iterable[Any], limit: int, title: str) -> tuple[Tensor, Tensor | None]:
        """Return about `limit` features at most, on the CPU, and their labels if the rows have some."""
        model, found, count = self.model, [], 0
        total = -(-len(rows) // self.batch_size) if isinstance(rows, Sequence) or is_table(rows) else None  # type: ignore[arg-type]
        made = tqdm(
            batches(rows, self.collator, self.batch_size), title, total, unit="batch", disable=not self.progress
        )
        with evaluating(model), made:
            for index, make in enumerate(made):
                if index % self.world == self.rank:
                    found.append((index, *model.examples(make())))
                    count += len(found[-1][1]) * self.world
                if count >= limit:
                    break
        if self.world > 1:
            shares: list[Any] = [None] * self.world
            torch.distributed.all_gather_object(shares, found)
            found = sorted(itertools.chain(*shares), key=lambda item: item[0])
        if not found:
            raise ValueError("the data set has no usable rows")
        labels = None if found[0][2] is None else torch.cat([item[2] for item in found])  # type: ignore[misc]
        return torch.cat([item[1] for item in found]), labels
