"""Drawing a sample of a data set: a stratified one, with a few examples of every label, or a random one."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor

from ..backbones.batches import Batch, Example, Examples, is_table, label_column, row_count, shuffled_rows
from ..codes.clustering import rank_among_equals
from ..heads.labels import IGNORED
from ..models.network import MixedRadixNetwork
from .dataset_encoder import MAX_SAMPLE_VALUES, DatasetEncoder
from .dataset_labels import ItemLabelReader, check_class_names, is_labelled, label_counts, weighted_table_labels

if TYPE_CHECKING:
    import datasets

# Chosen by hand.
TARGET_SAMPLE_SIZE = 2**18
MIN_PER_LABEL = 2
MAX_PER_LABEL = 32
"""The labels share the target size equally, within these bounds. A label's share is its *quota*."""
MIN_READ = 2**16
"""At least this many examples are read, if the data set has them and memory allows."""
PATIENCE = 2**18
PATIENCE_FACTOR = 4
"""A stream may be left with labels unseen after this many examples, and this multiple of those to its newest label."""
MAX_RUNS_PER_LABEL = 2
"""A stream counts as sorted by label while it has at most this many runs of equal labels for each label seen."""

MAX_READ = 2**26
"""The most items that are read from any data set."""


def labelled_sample(encoder: DatasetEncoder, dataset: Examples) -> tuple[Tensor, Tensor, Tensor | None]:
    """Encode a stratified sample, which has a bounded number of examples of each label.

    Returns:
        `[n, hidden]` features; their `[n]` or `[n, max labels]` ids; and for a tree, `[num_labels + 1]` counts: how
        many of the examples read had each label, and last, how many had any.
    """
    model = encoder.model
    head = model.head
    limit = MAX_SAMPLE_VALUES // head.hidden_size
    quota = _quota(head.num_labels, limit)
    min_read = min(limit, max(MIN_READ, 2 * quota * head.num_labels))
    check_class_names(model, dataset)
    all_labels = weighted_table_labels(model, dataset) if is_table(dataset) else None

    tally = _LabelTally(head.num_labels, 1 if model.is_per_position else quota)
    examples: Examples
    if model.can_generate():  # Its rows are trained, so it needs typical inputs, and not one of every token.
        examples = shuffled_rows(dataset, min_read)
        limit = min_read
    elif all_labels is not None and not model.is_per_position:
        examples = _stratified_table(dataset, all_labels, quota, limit)
    else:
        examples = _stratified_stream(model, dataset, tally, min_read)
    features, labels = encoder.features(examples, limit, "Placing labels")
    if labels is None:
        raise ValueError("placing labels needs examples with a column named labels, label or label_ids")

    if not head.plan.has_rows:
        counts = None
    elif tally.num_labelled:
        counts = tally.counts()
    else:
        counts = label_counts(labels if all_labels is None else all_labels, head.num_labels)

    # A trained head keeps the surplus, since routing is best fitted to labels as often as they come.
    if head.plan.multi_label or not head.is_trained:
        labels = _within_quota(labels, quota)
    kept = is_labelled(labels)
    if kept.all():  # Indexing would copy the features.
        return features, labels, counts
    return features[kept], labels[kept], counts


def random_sample(encoder: DatasetEncoder, dataset: Examples, size: int, argument: str) -> tuple[Tensor, Tensor]:
    """Encode up to `size` random examples. Return `[n, hidden]` features, and `[n, max labels]` ids padded with -100.

    Args:
        argument: What the user calls the data set, for an error's message.
    """
    check_class_names(encoder.model, dataset)
    features, labels = encoder.features(shuffled_rows(dataset, size), size)
    if labels is None:
        raise ValueError(f"{argument} needs a column named labels, label or label_ids")
    return features, labels.view(len(labels), -1)


def count_labels(model: MixedRadixNetwork, dataset: Examples) -> Tensor:
    """Return counts like those of `labelled_sample`, without running the backbone."""
    num_labels = model.head.num_labels
    if is_table(dataset):
        return label_counts(weighted_table_labels(model, dataset), num_labels)
    tally = _LabelTally(num_labels, quota=1)
    for _ in _stratified_stream(model, dataset, tally, MIN_READ):
        pass
    return tally.counts()


def _quota(num_labels: int, limit: int) -> int:
    """Return how many examples to take of each label, in a sample of at most `limit`."""
    wanted = max(MIN_PER_LABEL, min(MAX_PER_LABEL, TARGET_SAMPLE_SIZE // num_labels))
    return max(1, min(wanted, limit // num_labels))


def _within_quota(labels: Tensor, quota: int) -> Tensor:
    """Return `[n]` or `[n, max labels]` ids, with -100 in place of all but each label's first `quota` occurrences."""
    is_real = labels != IGNORED
    real = labels[is_real]
    is_surplus = rank_among_equals(real) >= quota
    return labels.masked_scatter(is_real, real.masked_fill(is_surplus, IGNORED))


def _stratified_table(dataset: Examples, labels: Tensor, quota: int, limit: int) -> Examples:
    """Select `quota` random examples of each label from a table whose `labels` are known, in the table's order."""
    shuffled = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    is_needed = is_labelled(_within_quota(labels[shuffled], quota))
    chosen = shuffled[is_needed][:limit]
    return cast("datasets.Dataset", dataset).select(chosen.sort().values.tolist())


class _LabelTally:
    """Counts labels as a data set is read. For a model that labels each position, a position counts as an example."""

    def __init__(self, num_labels: int, quota: int) -> None:
        self.num_labels = num_labels
        self.quota = quota
        self.per_label: Counter[int] = Counter()
        self.num_read = 0
        self.num_labelled = 0
        self.num_full_quotas = 0
        self.newest_label_at = 0
        """How many examples had been read when a label was last seen for the first time."""
        self.num_runs = 0
        """The number of runs of consecutive examples that have the same labels."""
        self.previous_ids: list[int] | None = None

    def add(self, ids: list[int]) -> bool:
        """Count one example's distinct label ids, and return whether any of them was still short of its quota."""
        is_needed = False
        for label in ids:
            self.per_label[label] += 1
            count = self.per_label[label]
            if count <= self.quota:
                is_needed = True
            if count == self.quota:
                self.num_full_quotas += 1
            if count == 1:
                self.newest_label_at = self.num_read
        if ids:
            self.num_labelled += 1
        if ids != self.previous_ids:
            self.num_runs += 1
        self.previous_ids = ids
        self.num_read += 1
        return is_needed

    def has_every_quota(self) -> bool:
        return self.num_full_quotas == self.num_labels

    def expects_no_new_labels(self) -> bool:
        """Whether new labels have long stopped coming. In data that is sorted by label, they may still lie ahead."""
        if self.num_read <= max(PATIENCE, PATIENCE_FACTOR * self.newest_label_at):
            return False
        labels_seen = len(self.per_label)
        if labels_seen:
            labels_seen += 1  # Allow for runs of examples that have no label.
        return self.num_runs > MAX_RUNS_PER_LABEL * labels_seen

    def counts(self) -> Tensor:
        """Return `[num_labels + 1]` counts, as `label_counts` does."""
        counts = torch.zeros(self.num_labels + 1, dtype=torch.long)
        counts[list(self.per_label)] = torch.tensor(list(self.per_label.values()), dtype=torch.long)
        counts[-1] = self.num_labelled
        return counts


def _stratified_stream(
    model: MixedRadixNetwork, dataset: Examples, tally: _LabelTally, min_read: int
) -> Iterator[Example | Batch]:
    """Read a data set item by item, count its labels in `tally`, and yield the examples that the quotas need.

    Reading stops once every label has its quota and `min_read` examples have been read. A stream of unknown length
    may be endless, so it is also left once new labels have stopped coming.

    A sequence that has a label at each position is taken whole: any sequence until `min_read` positions have been
    read, and after that only one that is needed.
    """
    read_labels = ItemLabelReader(model)
    may_be_endless = row_count(dataset) is None
    for item in shuffled_rows(dataset, MAX_READ):
        column = label_column(item) if isinstance(item, Mapping) else None
        if column is None:  # Only its collator may know how to find its label, so it is taken as it comes.
            yield item
            tally.num_read += 1
            if tally.num_read >= min_read:
                return
            continue

        needed = [tally.add(ids) for ids in read_labels(item, column)]
        if all(needed):
            yield item
        elif read_labels.per_position:
            if any(needed) or tally.num_read <= min_read:
                yield item
        elif any(needed):
            yield _select_from_batch(item, needed)

        if tally.has_every_quota() and tally.num_read >= min_read:
            return
        if may_be_endless and tally.expects_no_new_labels():
            return


def _select_from_batch(batch: Batch, kept: list[bool]) -> Batch:
    """Return the batch with only the `kept` examples, in every tensor that has an entry for each example."""
    selected = dict(batch)
    for name, values in batch.items():
        if isinstance(values, Tensor) and len(values) == len(kept):
            selected[name] = values[kept]
    return selected
