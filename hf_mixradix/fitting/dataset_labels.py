"""Reading and checking the labels of a data set."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..backbones.batches import (
    label_column,
)
from ..heads.label_sets import joined_labels
from ..kernels.reference import BLOCK
from ..models.network import MixedRadixNetwork
from .collator import check_not_removed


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
