"""Making a batch from labelled rows, and checking its labels while they are still on the host."""

import random
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import (
    DataCollatorForLanguageModeling,
    DataCollatorForSeq2Seq,
    DataCollatorForTokenClassification,
    DataCollatorWithPadding,
    default_data_collator,
)

from ..backbones.batches import LABEL_COLUMNS, Collator, label_column, padded
from ..heads.label_sets import checked_sets, is_multi_hot, multi_hot
from ..heads.labels import checked_labels
from ..models.network import MixedRadixNetwork

PAD_LABELS = (DataCollatorForLanguageModeling, DataCollatorForSeq2Seq, DataCollatorForTokenClassification)
"""These pad each row's labels, but not a weight for each label."""


def checked_weights(weights: Any) -> np.ndarray:
    """Return `sample_weights` on the host, as floats."""
    values = np.array(weights.float().numpy(force=True) if isinstance(weights, torch.Tensor) else weights, np.float32)
    if (wrong := ~(np.isfinite(values) & (values >= 0))).any():
        found = "a missing value" if np.isnan(first := values[wrong].flat[0]) else first
        raise ValueError(f"sample_weights holds {found}, but each must be a finite number of 0 or more")
    return values


def check_not_removed(labels: torch.Tensor, removed: torch.Tensor, names: Mapping[int, str]) -> None:
    if len(removed) and len(found := labels[torch.isin(labels, removed)]):
        raise ValueError(
            f"a row has the label {names[int(found[0])]!r}, which was removed; drop it from the rows, "
            "or bring it back with add_labels"
        )


def _takes_names(collator: Collator, rows: list[Any]) -> bool:
    """Try the collator on named rows. Any random draws are undone, since a resumed run tries it at another step."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            return label_column(collator([{**row} for row in rows])) is not None
    except Exception:  # Each collator that needs ids fails in its own way.
        return False
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


class LabelCollator:
    """Wraps a collator so that rows may give labels by name, and so that a wrong id is a ValueError on any device.

    A GPU would find that id with a device assert, which ends the process's use of it. This holds no weights, since
    a DataLoader may copy it to its workers.
    """

    def __init__(self, collator: Collator, model: MixedRadixNetwork) -> None:
        self.collator, self.label_ids = collator, model.label_ids
        self.shape, self.dimensions = model.label_shape, 1 + model.is_per_position
        self.multi_label, self.batch_ids = model.head.plan.multi_label, model.batch_ids
        self.removed, self.names = model.removed_ids, model.config.labels_by_id
        self.takes_names: bool | None = None
        """Whether the collator reads names itself, as one written for the stock Trainer must. None until it is seen."""

    def __call__(self, rows: list[Any]) -> Any:
        first = rows[0] if rows and isinstance(rows[0], Mapping) else {}
        if "sample_weights" in first:
            checked_weights(np.concatenate([np.ravel(row["sample_weights"]) for row in rows]))
        column = label_column(first)
        if self.multi_label and column is not None:
            return self._from_sets(rows, column)
        batch = self._collated(rows) if column is None else self._from_labelled(rows, column)
        for name in (*LABEL_COLUMNS, "shift_labels") if isinstance(batch, Mapping) else ():
            self._check_ids(batch.get(name))
        return batch

    def _from_sets(self, rows: list[Any], column: str) -> Any:
        """Return a batch whose labels are padded ids, or floats if the rows were multi-hot, as a stock loss needs."""
        (count,), given = self.shape, [row[column] for row in rows]
        sets = checked_sets(self.batch_ids(given), None, count)
        check_not_removed(sets, self.removed, self.names)
        if getattr(self.collator, "__module__", "").startswith(("transformers.", "hf_mixradix.")):
            batch = self._collated([{name: row[name] for name in row if name != column} for row in rows])
            batch["labels"] = multi_hot(sets, count) if all(is_multi_hot(row, count) for row in given) else sets
            return batch
        # A user's own collator may read the labels, or reorder the rows. It gets them as they are until it fails.
        if self.takes_names is not False:
            try:
                batch, self.takes_names = self._collated([{**row} for row in rows]), True
            except Exception:  # Each collator that needs lists of one length fails in its own way.
                self.takes_names = False
        if not self.takes_names:
            batch = self._collated([{**row, column: ids} for row, ids in zip(rows, sets.tolist(), strict=True)])
        if (found := label_column(batch)) is not None:
            labels = batch.pop(found)
            is_hot = isinstance(labels, torch.Tensor) and labels.is_floating_point() and labels.numel()
            batch["labels"] = labels if is_hot else checked_sets(self.batch_ids(labels), None, count)
        return batch

    def _from_labelled(self, rows: list[Any], column: str) -> Any:
        ids = [self.label_ids(row[column]) for row in rows]
        if self.takes_names is None and any(isinstance(row[column], str) for row in rows):
            self.takes_names = _takes_names(self.collator, rows)
        if not self.takes_names:
            return self._collated([{**row, column: label} for row, label in zip(rows, ids, strict=True)])
        batch = self._collated(rows)
        column = str(label_column(batch))
        labels = batch[column] = torch.as_tensor(self.label_ids(batch[column]))
        if labels.shape == (len(rows),) and sorted(labels.tolist()) != sorted(ids):
            raise ValueError("data_collator gives the label names other ids than the model does; use model.label_ids")
        return batch

    def _collated(self, rows: list[Any]) -> Any:
        collator = self.collator
        # The collator that a Trainer makes for its tokenizer would ask precomputed rows for tokens to pad.
        if isinstance(collator, DataCollatorWithPadding) and "features" in rows[0]:
            names = (*rows[0], "attention_mask")
            return padded(rows, names, 0) if "input_ids" in rows[0] else default_data_collator(rows)
        if not (isinstance(collator, PAD_LABELS) and isinstance(rows[0], dict)):
            return collator(rows)
        if not np.ndim(rows[0].get("sample_weights", 1)):
            return collator(rows)
        batch = collator([{name: row[name] for name in row if name != "sample_weights"} for row in rows])
        weights = [torch.as_tensor(row["sample_weights"], dtype=torch.float32) for row in rows]
        longest = torch.zeros(batch["input_ids"].shape[1])
        batch["sample_weights"] = pad_sequence([longest, *weights], True, 0, collator.tokenizer.padding_side)[1:]
        return batch

    def _check_ids(self, labels: Any) -> None:
        """Check values alone. The head refuses a wrong shape or dtype, and a loss of the user's own may take them."""
        if isinstance(labels, torch.Tensor) and not labels.is_floating_point() and labels.dtype != torch.bool:
            is_grid = labels.shape[self.dimensions :] == (len(self.shape),)
            ids = checked_labels(labels.cpu(), labels.shape[:-1] if is_grid else None, self.shape)
            check_not_removed(ids, self.removed, self.names)


def padding_collator(model: MixedRadixNetwork) -> Collator:
    """Return a collator that keeps the model's inputs, pads them on the right, and takes labels by name."""
    pad = getattr(model.config.get_text_config(), "pad_token_id", None) or 0
    return LabelCollator(lambda rows: padded(rows, model.input_names, pad), model)
