"""Making a batch from labelled examples, and checking its labels while they are still on the CPU."""

import contextlib
import math
import random
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias, cast

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import (
    DataCollatorForLanguageModeling,
    DataCollatorForSeq2Seq,
    DataCollatorForTokenClassification,
    DataCollatorWithPadding,
    default_data_collator,
)

from ..backbones.batches import LABEL_COLUMNS, Batch, Collator, Example, label_column, padded
from ..heads.label_sets import checked_sets, is_multi_hot, multi_hot
from ..heads.labels import IGNORED, checked_labels, checked_soft_labels, is_soft
from ..models.network import MixedRadixNetwork

TokenLabelCollator: TypeAlias = (
    DataCollatorForLanguageModeling | DataCollatorForSeq2Seq | DataCollatorForTokenClassification
)
"""These pad an id for each token, but not a weight or a soft label for each."""
_EditableBatch: TypeAlias = dict[str, Any]
"""What a collator returns: a dict, or a `BatchEncoding`, which acts as one."""


def checked_weights(weights: ArrayLike) -> NDArray[np.float32]:
    """Return `sample_weights` as an array, or raise a ValueError if one is negative, infinite or missing."""
    if isinstance(weights, Tensor):
        weights = weights.float().numpy(force=True)
    values = np.array(weights, np.float32)
    is_valid = np.isfinite(values) & (values >= 0)
    if not is_valid.all():
        first = values[~is_valid].flat[0]
        found = "a missing value" if np.isnan(first) else first
        raise ValueError(f"sample_weights holds {found}, but each must be a finite number of 0 or more")
    return values


def check_not_removed(labels: Tensor, removed: Tensor, names: Mapping[int, str]) -> None:
    """Refuse label ids that are among the `removed` ones."""
    if not len(removed):
        return
    found = labels[torch.isin(labels, removed)]
    if len(found):
        raise ValueError(
            f"an example has the label {names[int(found[0])]!r}, which was removed; drop it from the examples, "
            "or bring it back with add_labels"
        )


def pad_token_id(model: MixedRadixNetwork) -> int:
    """Return the backbone's padding token, or 0 if it has none: the attention mask hides it either way."""
    token = getattr(model.config.get_text_config(), "pad_token_id", None)
    return 0 if token is None else token


def padding_collator(model: MixedRadixNetwork) -> Collator:
    """Return a collator that keeps the model's inputs, pads them on the right, and takes labels by name."""
    return LabelCollator(_PadRight(model.input_names, pad_token_id(model)), model)


@dataclass(frozen=True)
class _PadRight:
    """A class, and not a `functools.partial`, so that `_is_library_collator` knows it."""

    input_names: tuple[str, ...]
    pad_token_id: int

    def __call__(self, examples: list[Example]) -> Batch:
        return padded(examples, self.input_names, self.pad_token_id)


class LabelCollator:
    """Wraps a collator so that examples may give labels by name, and so that a wrong id is a ValueError on any device.

    A GPU would find that id with a device-side assert, after which the process cannot use it. This class holds no
    weights, since a DataLoader may copy it to its workers.
    """

    def __init__(self, collator: Collator, model: MixedRadixNetwork) -> None:
        self.collator = collator
        self.label_ids = model.label_ids
        self.batch_ids = model.batch_ids
        self.label_shape = model.label_shape
        self.leading_dims = 2 if model.is_per_position else 1
        """A batch's label ids are `[batch, length]` or `[batch]`."""
        self.multi_label = model.head.plan.multi_label
        self.removed_ids = model.removed_ids
        self.label_names = model.config.labels_by_id
        self.takes_raw_labels: bool | None = None
        """Whether the collator reads names or lists itself, as one for the stock Trainer must. None until tried."""

    def __call__(self, examples: list[Example]) -> _EditableBatch:
        column = None
        if examples and isinstance(examples[0], Mapping):
            if "sample_weights" in examples[0]:
                checked_weights(np.concatenate([np.ravel(example["sample_weights"]) for example in examples]))
            column = label_column(examples[0])

        if column is None:
            batch = self._collate(examples)
        elif self.multi_label:
            return self._collate_multi_label(examples, column)
        else:
            batch = self._collate_single_label(examples, column)
        if isinstance(batch, Mapping):
            for name in (*LABEL_COLUMNS, "shift_labels"):
                self._check_ids(batch.get(name))
        return batch

    def _collate_single_label(self, examples: list[Example], column: str) -> _EditableBatch:
        ids = [self.label_ids(example[column]) for example in examples]
        if self.takes_raw_labels is None and any(isinstance(example[column], str) for example in examples):
            self.takes_raw_labels = _accepts_names(self.collator, examples)
        if not self.takes_raw_labels:
            return self._collate(_with_column(examples, column, ids))

        # The collator either passes the names on, or looks them up itself. It may also reorder the examples.
        batch = self._collate(examples)
        batch_column = str(label_column(batch))
        labels = torch.as_tensor(self.label_ids(batch[batch_column]))
        if labels.shape == (len(examples),) and sorted(labels.tolist()) != sorted(ids):
            raise ValueError("data_collator gives the label names other ids than the model does; use model.label_ids")
        batch[batch_column] = labels
        return batch

    def _collate_multi_label(self, examples: list[Example], column: str) -> _EditableBatch:
        """Return a batch whose labels are padded ids; or floats if they were multi-hot, as a stock loss needs."""
        (num_labels,) = self.label_shape
        raw_labels = [example[column] for example in examples]
        sets = checked_sets(self.batch_ids(raw_labels), None, num_labels)
        check_not_removed(sets, self.removed_ids, self.label_names)

        if _is_library_collator(self.collator):
            batch = self._collate(_without_columns(examples, [column]))
            were_multi_hot = all(is_multi_hot(labels, num_labels) for labels in raw_labels)
            batch["labels"] = multi_hot(sets, num_labels) if were_multi_hot else sets
            return batch

        batch = self._collate_sets_with_custom_collator(examples, column, sets)
        batch_column = label_column(batch)
        if batch_column is not None:
            labels = batch.pop(batch_column)
            are_multi_hot = isinstance(labels, Tensor) and labels.is_floating_point() and labels.numel() > 0
            batch["labels"] = labels if are_multi_hot else checked_sets(self.batch_ids(labels), None, num_labels)
        return batch

    def _collate_sets_with_custom_collator(self, examples: list[Example], column: str, sets: Tensor) -> _EditableBatch:
        """A user's collator may read the labels, or reorder the examples. It gets them raw until it first fails."""
        if self.takes_raw_labels is not False:
            try:
                batch = self._collate([dict(example) for example in examples])
            except Exception:  # Each collator that needs lists of one length fails in its own way.
                self.takes_raw_labels = False
            else:
                self.takes_raw_labels = True
                return batch
        return self._collate(_with_column(examples, column, sets.tolist()))

    def _collate(self, examples: list[Example]) -> _EditableBatch:
        """Call the wrapped collator, but for the two kinds of example that a stock one cannot take."""
        collator = self.collator
        if isinstance(collator, DataCollatorWithPadding) and "features" in examples[0]:
            return _collate_precomputed(examples)
        if isinstance(collator, TokenLabelCollator) and (padding := _float_token_columns(examples[0])):
            return _collate_with_float_columns(collator, examples, padding)
        return cast(_EditableBatch, collator(examples))

    def _check_ids(self, labels: object) -> None:
        """Check values alone. The head refuses a wrong shape or dtype, and a loss of the user's own may take them."""
        if not isinstance(labels, Tensor) or labels.dtype == torch.bool:
            return
        if labels.is_floating_point():
            self._check_soft_labels(labels)
            return
        has_components = labels.shape[self.leading_dims :] == (len(self.label_shape),)
        batch_shape = labels.shape[:-1] if has_components else None
        ids = checked_labels(labels.cpu(), batch_shape, self.label_shape)
        check_not_removed(ids, self.removed_ids, self.label_names)

    def _check_soft_labels(self, labels: Tensor) -> None:
        if not is_soft(labels, labels.shape[: self.leading_dims], math.prod(self.label_shape)):
            return
        probabilities, _ = checked_soft_labels(labels.cpu())
        is_given = probabilities.flatten(0, -2)[:, self.removed_ids].gt(0).any(0)
        check_not_removed(self.removed_ids[is_given], self.removed_ids, self.label_names)


def _with_column(examples: list[Example], column: str, values: list[object]) -> list[Example]:
    return [{**example, column: value} for example, value in zip(examples, values, strict=True)]


def _without_columns(examples: list[Example], columns: Container[str]) -> list[Example]:
    return [{name: example[name] for name in example if name not in columns} for example in examples]


def _is_library_collator(collator: Collator) -> bool:
    """Whether the collator is Transformers' or ours, which neither need the labels nor reorder the examples."""
    return getattr(collator, "__module__", "").startswith(("transformers.", "hf_mixradix."))


def _accepts_names(collator: Collator, examples: list[Example]) -> bool:
    """Try the collator on copies of examples whose labels are names."""
    try:
        with _random_state_restored():  # A resumed run makes this trial at another step.
            batch = collator([dict(example) for example in examples])
        return label_column(batch) is not None
    except Exception:  # Each collator that needs ids fails in its own way.
        return False


@contextlib.contextmanager
def _random_state_restored() -> Iterator[None]:
    """Undo the block's draws from the global generators of Python, NumPy and torch's CPU."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def _collate_precomputed(examples: list[Example]) -> _EditableBatch:
    """Collate examples of `precompute_features`. The collator that a Trainer makes would ask them for tokens to pad."""
    if "input_ids" not in examples[0]:
        return default_data_collator(examples)
    return padded(examples, (*examples[0], "attention_mask"), 0)


def _float_token_columns(example: object) -> dict[str, int]:
    """Return the columns that hold a weight or a soft label for each token, each with the value that pads it."""
    if not isinstance(example, dict):
        return {}
    padding = {}
    if "sample_weights" in example and np.ndim(example["sample_weights"]) > 0:
        padding["sample_weights"] = 0
    column = label_column(example)
    if column is not None and np.ndim(example[column]) == 2 and torch.as_tensor(example[column]).is_floating_point():
        padding[column] = IGNORED
    return padding


def _collate_with_float_columns(
    collator: TokenLabelCollator, examples: list[Example], padding: dict[str, int]
) -> _EditableBatch:
    """Collate without the columns in `padding`, and then pad those as the tokens were padded."""
    batch = collator(_without_columns(examples, padding))
    side = collator.tokenizer.padding_side
    for column, pad_value in padding.items():
        values = [torch.as_tensor(example[column], dtype=torch.float32) for example in examples]
        # The collator may pad beyond the longest example, so a dummy sequence sets the length.
        dummy = torch.zeros(batch["input_ids"].shape[1], *values[0].shape[1:])
        stacked = pad_sequence([dummy, *values], batch_first=True, padding_value=pad_value, padding_side=side)
        batch["labels" if column in LABEL_COLUMNS else column] = stacked[1:]
    return batch
