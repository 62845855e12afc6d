"""Running a model's backbone over a data set, or over a sample of it that has a few rows of every label."""

import math
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..backbones.batches import (
    is_batch,
    is_table,
    label_column,
    row_count,
    shuffled_rows,
)
from ..codes.clustering import rank_among_equals
from ..heads.label_sets import checked_sets
from ..heads.labels import IGNORED, checked_labels
from .collator import checked_weights
from .dataset_encoder import MAX_SAMPLE_VALUES, DatasetEncoder
from .dataset_labels import check_class_names, table_labels

MAX_PER_LABEL = 32
USUAL_SAMPLE = 2**18
LEAST_SCAN = 2**16
PATIENCE = 2**18
"""Labels that are read from a stream before it may be left with some still unseen."""
MAX_SCAN = 2**26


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


def labelled_sample(encoder: DatasetEncoder, dataset: Any) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return `[n, hidden]` features and their labels, a bounded number for each label, and counts.

    A tree gets `[labels + 1]` counts: how many of the examples read had each label, and how many had any.
    """
    model, head = encoder.model, encoder.model.head
    limit = MAX_SAMPLE_VALUES // head.hidden_size
    quota = max(2, min(MAX_PER_LABEL, USUAL_SAMPLE // head.num_labels))
    quota = max(1, min(quota, limit // head.num_labels))
    usual = min(limit, max(LEAST_SCAN, 2 * quota * head.num_labels))
    rows: Iterable[Any]
    seen: Counter[int] = Counter()  # The key -1 counts the examples.
    check_class_names(model, dataset)
    every = _table_labels(encoder, dataset) if is_table(dataset) else None
    if model.can_generate():  # Its rows are trained, so it needs typical inputs, and not one of every token.
        rows, limit = shuffled_rows(dataset, usual), usual
    elif every is not None and not model.is_per_position:
        order = torch.randperm(len(every), generator=torch.Generator().manual_seed(0))
        order = order[_is_labelled(_within_quota(every[order], quota))]
        rows = dataset.select(order[:limit].sort().values.tolist())
    else:
        rows = _covering(encoder, dataset, quota, usual, seen)

    features, labels = encoder.features(rows, limit, "Placing labels")
    if labels is None:
        raise ValueError("placing labels needs examples with a column named labels, label or label_ids")
    counts = _counts(encoder, labels if every is None else every, seen) if head.plan.has_rows else None
    if head.plan.multi_label or not head.is_trained:  # Routing is best fitted to labels as often as they come.
        labels = _within_quota(labels, quota)
    kept = _is_labelled(labels)
    return (features, labels, counts) if kept.all() else (features[kept], labels[kept], counts)


def random_sample(encoder: DatasetEncoder, dataset: Any, rows: int, argument: str) -> tuple[Tensor, Tensor]:
    """Return the features of some rows drawn at random, and their `[n, most]` labels, padded with -100."""
    check_class_names(encoder.model, dataset)
    features, labels = encoder.features(shuffled_rows(dataset, rows), rows)
    if labels is None:
        raise ValueError(f"{argument} needs a column named labels, label or label_ids")
    return features, labels.view(len(labels), -1)


def count_labels(encoder: DatasetEncoder, dataset: Any) -> Tensor:
    """Return the counts that `labelled` would, without running the backbone."""
    if is_table(dataset):
        return _counts(encoder, _table_labels(encoder, dataset), Counter())
    seen: Counter[int] = Counter()
    deque(_covering(encoder, dataset, 1, LEAST_SCAN, seen), maxlen=0)
    return _counts(encoder, torch.zeros(0, dtype=torch.long), seen)


def _table_labels(encoder: DatasetEncoder, dataset: Any) -> Tensor:
    """Return a table's labels, but for those of rows that have the weight 0."""
    labels = table_labels(encoder.model, dataset)
    if "sample_weights" in dataset.column_names and not encoder.model.is_per_position:
        labels[checked_weights(dataset.with_format(None)["sample_weights"][:]).ravel() == 0] = IGNORED
    return labels


def _counts(encoder: DatasetEncoder, labels: Tensor, seen: Counter[int]) -> Tensor:
    counts = torch.zeros(encoder.model.head.num_labels + 1, dtype=torch.long)
    if seen:
        counts[list(seen)] = torch.tensor(list(seen.values()))
    else:
        counts += labels[labels != IGNORED].bincount(minlength=len(counts))
        counts[-1] = _is_labelled(labels).sum()
    return counts


def _covering(encoder: DatasetEncoder, dataset: Any, quota: int, usual: int, seen: Counter[int]) -> Iterator[Any]:
    """Yield up to `quota` examples of each label, reading on until the rarest have come, and count them in `seen`.

    A row with a label at every position is taken whole: any until `usual` labels are read, and then only one
    that has a new label. A stream of no known length may be endless, so it is left once new labels have long
    stopped coming, unless it is sorted, when they may still lie ahead.
    """
    model, batch_ids, count = encoder.model, encoder.model.batch_ids, encoder.model.head.num_labels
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
