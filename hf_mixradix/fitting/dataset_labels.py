"""Reading and checking a data set's labels, without running the backbone.

A *table* is a `datasets.Dataset` whose label column can be read apart from its inputs; see `is_table`.
"""

import itertools
from collections.abc import Mapping
from typing import TYPE_CHECKING, cast

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from ..backbones.batches import Batch, Example, Examples, is_batch, label_column
from ..heads.label_sets import checked_sets, joined_labels
from ..heads.labels import IGNORED, checked_labels
from ..kernels.reference import BLOCK
from ..models.network import MixedRadixNetwork
from .collator import check_not_removed, checked_weights

if TYPE_CHECKING:
    import datasets

MAX_BLOCK_EXAMPLES = 4096
"""A table's label column is read at most this many examples at a time."""


def check_class_names(model: MixedRadixNetwork, dataset: object) -> None:
    """Refuse a `ClassLabel` column whose ids name other labels than the model's do."""
    while not hasattr(dataset, "features") and hasattr(dataset, "dataset"):  # A DataLoader or a Subset.
        dataset = dataset.dataset
    features = getattr(dataset, "features", None)
    model_names = model.config.names
    if not isinstance(features, Mapping) or not model_names:
        return
    column = label_column(features)
    if column is None:
        return
    feature = getattr(features[column], "feature", features[column])  # A list of labels wraps its `ClassLabel`.
    model_names.check_same_ids(getattr(feature, "names", ()), "the data set", "the model")


def table_labels(model: MixedRadixNetwork, dataset: Examples) -> Tensor:
    """Check a table's whole label column, and return its ids.

    They are `[examples]`, or `[examples, max labels]` for a multi-label model. If the model labels each position, they
    are `[positions]`, one example's after another's. A soft label gives its likeliest id.
    """
    table = cast("datasets.Dataset", dataset)
    check_class_names(model, table)
    column = label_column(table.column_names)
    only_labels = table.select_columns(column).with_format(None)
    # A multi-hot vector or a soft label has a value for every label, so fewer of those fit in a block.
    values_per_example = max(1, np.size(only_labels[:1][column]))
    block_size = max(1, min(MAX_BLOCK_EXAMPLES, BLOCK // values_per_example))

    blocks = []
    for block in only_labels.iter(block_size):
        values = block[column]
        if model.is_per_position and isinstance(values[0], list):
            values = list(itertools.chain.from_iterable(values))
        blocks.append(model.head.checked_labels(model.batch_ids(values), [len(values)]))
    labels = joined_labels(blocks) if blocks else torch.zeros(0, dtype=torch.long)
    check_not_removed(labels, model.removed_ids, model.config.labels_by_id)
    return labels


def weighted_table_labels(model: MixedRadixNetwork, dataset: Examples) -> Tensor:
    """Return `table_labels`, with -100 for the examples whose weight is 0, since those are to teach nothing."""
    table = cast("datasets.Dataset", dataset)
    labels = table_labels(model, table)
    if "sample_weights" in table.column_names and not model.is_per_position:
        weights = checked_weights(table.with_format(None)["sample_weights"][:])
        labels[weights.ravel() == 0] = IGNORED
    return labels


def is_labelled(labels: Tensor) -> Tensor:
    """Return an `[n]` mask of the examples that have a label, for `[n]` or `[n, max labels]` ids."""
    is_real = labels != IGNORED
    return is_real.any(1) if labels.ndim == 2 else is_real


def label_counts(labels: Tensor, num_labels: int) -> Tensor:
    """Return `[num_labels + 1]` counts: how many examples have each label, and last, how many have any."""
    counts = labels[labels != IGNORED].bincount(minlength=num_labels + 1).cpu()
    counts[-1] = is_labelled(labels).sum()
    return counts


class ItemLabelReader:
    """Reads the labels of one item of a data set at a time, as Python lists. An item is an example or a batch."""

    def __init__(self, model: MixedRadixNetwork) -> None:
        self.to_ids = model.batch_ids
        self.shape = model.head.plan.shape
        self.num_labels = model.head.num_labels
        self.multi_label = model.head.plan.multi_label
        self.per_position = model.is_per_position

    def __call__(self, item: Example | Batch, column: str) -> list[list[int]]:
        """Return the label ids of each example in the item, or of each position if the model labels those.

        The list is empty for a label of -100, and for an example whose weight is 0.
        """
        batched = is_batch(item)
        labels = item[column]
        if self.multi_label:
            id_lists = self._label_sets(self.to_ids(labels if batched else [labels]))
        else:
            id_lists = [[label] for label in self._single_labels(self.to_ids(labels), batched)]
        if "sample_weights" in item and not self.per_position:
            weights = checked_weights(item["sample_weights"]).ravel()
            id_lists = [ids if weight else [] for ids, weight in zip(id_lists, weights, strict=True)]
        return [[label for label in ids if label != IGNORED] for ids in id_lists]

    def _single_labels(self, labels: ArrayLike, batched: bool) -> list[int]:
        # The usual example has one valid id, and making a tensor to check it would be slow.
        if type(labels) is int and 0 <= labels < self.num_labels:
            return [labels]
        if isinstance(labels, Tensor):
            labels = labels.cpu()
        leading_dims = 1 if batched else 0
        if self.per_position:
            leading_dims += 1
        return checked_labels(labels, np.shape(labels)[:leading_dims], self.shape).flatten().tolist()

    def _label_sets(self, examples: object) -> list[list[int]]:
        # The usual item is one example with a list of valid ids, and making a tensor to check it would be slow.
        if type(examples) is list and len(examples) == 1:
            ids = examples[0].tolist() if isinstance(examples[0], Tensor) else examples[0]
            if self._is_id_list(ids):
                return [sorted(set(ids))]
        return checked_sets(examples, None, self.num_labels).tolist()

    def _is_id_list(self, values: object) -> bool:
        """Whether this is a list of valid ids that cannot be a multi-hot vector."""
        if type(values) is not list or not all(type(value) is int for value in values):
            return False
        in_range = all(0 <= value < self.num_labels or value == IGNORED for value in values)
        return in_range and not set(values) <= {0, 1}
