"""Running a model's backbone over a data set, or over a sample of it that has a few rows of every label."""

import itertools
import math
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from tqdm.auto import tqdm

from ..backbones.batch_norm import batch_norms, estimate_statistics
from ..backbones.batches import (
    Batch,
    Collator,
    Examples,
    batches,
    is_batch,
    is_read_once,
    is_table,
    label_column,
    padded,
    row_count,
    shuffled_rows,
)
from ..codes.clustering import rank_among_equals
from ..heads.label_sets import checked_sets, joined_labels
from ..heads.labels import IGNORED, checked_labels
from ..heads.torch_utils import evaluating
from ..kernels.reference import BLOCK
from ..models.network import MixedRadixNetwork
from .collator import LabelCollator, check_not_removed, checked_weights

UNLIMITED = 2**62
MAX_PER_LABEL = 32
USUAL_SAMPLE = 2**18
MAX_SAMPLE_VALUES = 2**30
"""Feature values in a sample: 4 GiB."""
LEAST_SCAN = 2**16
PATIENCE = 2**18
"""Labels that are read from a stream before it may be left with some still unseen."""
MAX_SCAN = 2**26
STATISTICS_BATCHES = 32


def check_class_names(model: MixedRadixNetwork, dataset: Any) -> None:
    """Refuse a `ClassLabel` column, in a table, a stream or a loader of one, whose ids name other labels."""
    while not hasattr(dataset, "features") and hasattr(dataset, "dataset"):
        dataset = dataset.dataset
    features = getattr(dataset, "features", None)
    if isinstance(features, Mapping) and (column := label_column(features)) and (own := model.config.names):
        feature = getattr(features[column], "feature", features[column])
        own.check_same_ids(getattr(feature, "names", ()), "the data set", "the model")


def table_labels(model: MixedRadixNetwork, dataset: Any) -> Tensor:
    """Check a table's whole label column, and return its ids: each row's, or all positions' one after another."""
    column = label_column(dataset.column_names)
    check_class_names(model, dataset)
    found, head = [], model.head
    for block in (
        dataset.select_columns(column).with_format(None).iter(max(1, min(4096, BLOCK // _first_width(dataset, column))))
    ):
        values = block[column]
        if model.is_per_position and isinstance(values[0], list):
            values = list(itertools.chain.from_iterable(values))
        found.append(head.checked_labels(model.batch_ids(values), [len(values)]))
    labels = joined_labels(found) if found else torch.zeros(0, dtype=torch.long)
    check_not_removed(labels, model.removed_ids, model.config.labels_by_id)
    return labels


def _first_width(dataset: Any, column: str | None) -> int:
    """Return how many values the first row's label has, since a multi-hot row may have very many."""
    return max(1, np.size(dataset.select_columns(column).with_format(None)[:1][column]))


def _within_quota(labels: Tensor, quota: int) -> Tensor:
    """Return `[n]` or `[n, most]` labels with only the first `quota` examples of each, and the others ignored."""
    real = labels[labels != IGNORED]
    return labels.masked_scatter(labels != IGNORED, real.masked_fill(rank_among_equals(real) >= quota, IGNORED))


def _is_labelled(labels: Tensor) -> Tensor:
    return (labels != IGNORED).any(1) if labels.ndim == 2 else labels != IGNORED


def _flat_ids(labels: Any, dimensions: int, shape: Sequence[int]) -> list[int]:
    if type(labels) is int and 0 <= labels < math.prod(shape):  # The usual row, for which a tensor would be slow.
        return [labels]
    labels = labels.cpu() if isinstance(labels, Tensor) else labels
    return checked_labels(labels, np.shape(labels)[:dimensions], shape).flatten().tolist()


def _listed_sets(rows: Any, count: int) -> list[Any]:
    if type(rows) is list and len(rows) == 1:  # Checking the usual row as a tensor would be slow.
        row = rows[0].tolist() if isinstance(rows[0], Tensor) else rows[0]
        is_ids = type(row) is list and all(
            type(label) is int and (0 <= label < count or label == IGNORED) for label in row
        )
        if is_ids and not set(row) <= {0, 1}:
            return [sorted(set(row))]
    return checked_sets(rows, None, count).tolist()


def padding_collator(model: MixedRadixNetwork) -> Collator:
    """Return a collator that keeps the model's inputs, pads them on the right, and takes labels by name."""
    pad = getattr(model.config.get_text_config(), "pad_token_id", None) or 0
    return LabelCollator(lambda rows: padded(rows, model.input_names, pad), model)


@dataclass
class DatasetEncoder:
    """Runs a model's backbone over rows. With several processes, each takes a share and all get the whole."""

    model: MixedRadixNetwork
    collator: Collator | None = None
    batch_size: int = 32
    progress: bool = True
    max_tokens: int = 2**62
    """Batches of long texts are made smaller, to stay within this many tokens."""
    ngrams: bool = True
    """Whether the features include those of any n-grams beside the backbone."""

    @torch.no_grad()
    def estimate_batch_norm(self, dataset: Any) -> None:
        """Make BatchNorm layers that training will update give, in evaluation mode, what they will give in training."""
        model = self.model
        if model.config.freeze_batch_norm or not batch_norms(model.backbone) or is_read_once(dataset):
            return
        rows = shuffled_rows(dataset, STATISTICS_BATCHES * self.batch_size)
        pending = batches(rows, self.collator or padding_collator(model), self.batch_size)
        usable = (batch for batch in pending if len(batch.rows) > 1 or is_batch(batch.rows[0]))
        with evaluating(model):
            passes = (model.examples(batch()) for batch in itertools.islice(usable, STATISTICS_BATCHES))
            estimate_statistics(model.backbone, passes)

    def labelled(self, dataset: Any) -> tuple[Tensor, Tensor, Tensor | None]:
        """Return `[n, hidden]` features and their labels, a bounded number for each label, and counts.

        A tree gets `[labels + 1]` counts: how many of the examples read had each label, and how many had any.
        """
        model, head = self.model, self.model.head
        limit = MAX_SAMPLE_VALUES // head.hidden_size
        quota = max(2, min(MAX_PER_LABEL, USUAL_SAMPLE // head.num_labels))
        quota = max(1, min(quota, limit // head.num_labels))
        usual = min(limit, max(LEAST_SCAN, 2 * quota * head.num_labels))
        rows: Iterable[Any]
        seen: Counter[int] = Counter()  # The key -1 counts the examples.
        check_class_names(model, dataset)
        every = self._table_labels(dataset) if is_table(dataset) else None
        if model.can_generate():  # Its rows are trained, so it needs typical inputs, and not one of every token.
            rows, limit = shuffled_rows(dataset, usual), usual
        elif every is not None and not model.is_per_position:
            order = torch.randperm(len(every), generator=torch.Generator().manual_seed(0))
            order = order[_is_labelled(_within_quota(every[order], quota))]
            rows = dataset.select(order[:limit].sort().values.tolist())
        else:
            rows = self._covering(dataset, quota, usual, seen)

        features, labels = self.features(rows, limit, "Placing labels")
        if labels is None:
            raise ValueError("placing labels needs examples with a column named labels, label or label_ids")
        counts = self._counts(labels if every is None else every, seen) if head.plan.has_rows else None
        if head.plan.multi_label or not head.is_trained:  # Routing is best fitted to labels as often as they come.
            labels = _within_quota(labels, quota)
        kept = _is_labelled(labels)
        return (features, labels, counts) if kept.all() else (features[kept], labels[kept], counts)

    def sample(self, dataset: Any, rows: int, argument: str) -> tuple[Tensor, Tensor]:
        """Return the features of some rows drawn at random, and their `[n, most]` labels, padded with -100."""
        check_class_names(self.model, dataset)
        features, labels = self.features(shuffled_rows(dataset, rows), rows)
        if labels is None:
            raise ValueError(f"{argument} needs a column named labels, label or label_ids")
        return features, labels.view(len(labels), -1)

    def counts(self, dataset: Any) -> Tensor:
        """Return the counts that `labelled` would, without running the backbone."""
        if is_table(dataset):
            return self._counts(self._table_labels(dataset), Counter())
        seen: Counter[int] = Counter()
        deque(self._covering(dataset, 1, LEAST_SCAN, seen), maxlen=0)
        return self._counts(torch.zeros(0, dtype=torch.long), seen)

    def _table_labels(self, dataset: Any) -> Tensor:
        """Return a table's labels, but for those of rows that have the weight 0."""
        labels = table_labels(self.model, dataset)
        if "sample_weights" in dataset.column_names and not self.model.is_per_position:
            labels[checked_weights(dataset.with_format(None)["sample_weights"][:]).ravel() == 0] = IGNORED
        return labels

    def _counts(self, labels: Tensor, seen: Counter[int]) -> Tensor:
        counts = torch.zeros(self.model.head.num_labels + 1, dtype=torch.long)
        if seen:
            counts[list(seen)] = torch.tensor(list(seen.values()))
        else:
            counts += labels[labels != IGNORED].bincount(minlength=len(counts))
            counts[-1] = _is_labelled(labels).sum()
        return counts

    def _covering(self, dataset: Any, quota: int, usual: int, seen: Counter[int]) -> Iterator[Any]:
        """Yield up to `quota` examples of each label, reading on until the rarest have come, and count them in `seen`.

        A row with a label at every position is taken whole: any until `usual` labels are read, and then only one
        that has a new label. A stream of no known length may be endless, so it is left once new labels have long
        stopped coming, unless it is sorted, when they may still lie ahead.
        """
        model, batch_ids, count = self.model, self.model.batch_ids, self.model.head.num_labels
        shape, read, last_new, changes = model.head.plan.shape, 0, 0, 0
        previous, enough = None, 1 if model.is_per_position else quota
        endless = row_count(dataset) is None
        satisfied: set[int] = set()
        for item in shuffled_rows(dataset, MAX_SCAN):
            if not isinstance(item, Mapping) or (column := label_column(item)) is None:
                yield item  # Its collator may know how to find its label.
                if (read := read + 1) >= usual:
                    return
                continue
            batched, wanted, given = is_batch(item), [], item[column]
            if model.head.plan.multi_label:
                sets = _listed_sets(batch_ids(given if batched else [given]), count)
            else:
                sets = [[label] for label in _flat_ids(batch_ids(given), batched + model.is_per_position, shape)]
            if "sample_weights" in item and not model.is_per_position:  # An example of weight 0 is to teach nothing.
                weights = checked_weights(item["sample_weights"]).ravel()
                sets = [ids if weight else [] for ids, weight in zip(sets, weights, strict=True)]
            for ids in ([label for label in ids if label != IGNORED] for ids in sets):
                wanted.append(any(seen[label] < enough for label in ids))
                seen.update([*ids, -1] if ids else ())
                last_new = read if any(seen[label] == 1 for label in ids) else last_new
                satisfied.update(label for label in ids if seen[label] == enough)
                read, changes, previous = read + 1, changes + (ids != previous), ids
            if all(wanted) or (model.is_per_position and (any(wanted) or read <= usual)):
                yield item
            elif any(wanted):
                tensors = {name: value for name, value in item.items() if isinstance(value, Tensor)}
                yield {**item, **{name: value[wanted] for name, value in tensors.items() if len(value) == len(wanted)}}
            exhausted = endless and read > max(PATIENCE, 4 * last_new) and changes > 2 * len(seen)
            if exhausted or (len(satisfied) == count and read >= usual):
                return

    def features(
        self, examples: Examples, limit: int = UNLIMITED, title: str = "", size: int | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """Return `[n, hidden]` features on the CPU, and their labels if there are some. See `map`."""

        def read(batch: Batch) -> tuple[dict[str, Tensor], Tensor | None]:
            features, labels = self.model.examples(batch, self.ngrams)
            return {"features": features}, labels

        outputs, order, labels = self.map(read, examples, limit, title, size)
        features = torch.cat([output["features"] for output in outputs])
        outputs.clear()
        return features[order], labels

    @torch.no_grad()
    def map(
        self,
        read: Callable[[Batch], tuple[dict[str, Tensor], Tensor | None]],
        examples: Examples,
        limit: int = UNLIMITED,
        title: str = "",
        size: int | None = None,
    ) -> tuple[list[dict[str, Tensor]], Tensor, Tensor | None]:
        """Call `read` on batches of examples of similar length, in evaluation mode, stopping near `limit` outputs.

        Args:
            read: Returns some `[outputs, ...]` tensors on the CPU, and their labels or None. There is an output for
                each example, or for each of its positions.
            size: The number of examples, for the progress bar, if they are a stream.

        Returns:
            Each batch's tensors; the indices that put their concatenation in the examples' order, in which a batch's
            positions stay together; and the labels in that order.
        """
        rank = dist.get_rank() if dist.is_initialized() else 0
        world = dist.get_world_size() if dist.is_initialized() else 1
        size = size or row_count(examples)
        total = math.ceil(size / self.batch_size) if size else None
        pending = batches(examples, self.collator or padding_collator(self.model), self.batch_size, self.max_tokens)
        found: list[tuple[Tensor, dict[str, Tensor], Any]] = []
        count = 0
        with evaluating(self.model), tqdm(pending, title, total, disable=not self.progress or rank > 0) as progress:
            for batch in itertools.islice(progress, rank, None, world):
                tensors, labels = read(batch())
                outputs = len(next(iter(tensors.values())))
                positions = torch.tensor(batch.positions)
                found.append(
                    (positions if len(positions) == outputs else positions[:1].repeat(outputs), tensors, labels)
                )
                count += outputs * world
                if count >= limit:
                    break
        if world > 1:
            shares: list[Any] = [None] * world
            dist.all_gather_object(shares, found)
            found = list(itertools.chain(*shares))
        if not found:
            raise ValueError("the data set has no usable rows")
        order = torch.cat([positions for positions, _, _ in found]).argsort(stable=True)
        labels = None if found[0][2] is None else joined_labels([part for _, _, part in found])[order]
        return [tensors for _, tensors, _ in found], order, labels
