"""Turning the labels that a caller allows, given as names or as booleans, into the bool tensor that a head takes."""

import copy
from collections import deque
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..models.names import IdToLabel, LabelNames, LabelToId, names_to_ids
from ..models.network import MixedRadixNetwork

OneMask: TypeAlias = Collection[str] | Collection[bool] | Tensor
"""The names of the labels that are allowed, or a boolean for each label."""
LabelMask: TypeAlias = OneMask | Collection[OneMask | None]
"""One mask for all inputs, or one for each, where None allows every label."""

# Chosen by hand.
REMEMBERED_MASKS = 16
MIN_REMEMBERED_ENTRIES = 64
"""A shorter mask takes no longer to convert than to look up."""


class _Conversion(NamedTuple):
    names: LabelNames | None
    entries: Collection[object]
    """A copy, since the caller may change a list or a set between calls. That of a set is a list."""
    allowed: NDArray[np.bool_]


_recent: deque[_Conversion] = deque(maxlen=REMEMBERED_MASKS)


def label_mask(model: MixedRadixNetwork, mask: LabelMask, count: int) -> Tensor:
    """Return a `[1 or count, labels]` bool tensor on the CPU, for `count` inputs. It may be shared: do not write to it.

    Labels that were removed are not taken out, since the head never gives them.
    """
    labels = model.config.labels_by_id
    entries = _entries(mask)
    if not _is_nested(entries):
        allowed = _one_mask(labels, entries)[None]
    elif isinstance(entries, np.ndarray) and entries.shape[1] == len(labels):
        allowed = entries if len(entries) == 1 else masks_by_input(entries, count)
    else:
        allowed = _stacked(labels, masks_by_input(entries, count))
    allows_some = np.count_nonzero(allowed) if len(allowed) == 1 else np.logical_or.reduce(allowed, 1).all()
    if not allows_some:
        raise ValueError("mask allows no label; give each input at least one, or None for all")
    return torch.from_numpy(allowed)


def is_per_input(mask: Any) -> bool:
    """Whether this is a mask for each input, and not one for all. `[1, labels]` booleans are one for all."""
    if getattr(mask, "ndim", None) == 2:
        return len(mask) != 1
    return _is_nested(mask)


def masks_by_input(masks: object, count: int) -> Any:
    """Return a mask for each of `count` inputs as a list or an array, which can be sliced as the inputs are."""
    entries = _entries(masks)
    if isinstance(entries, set | frozenset):
        raise ValueError("mask is a set of masks, which has no order; give a list, with one for each input")
    if len(entries) != count:
        raise ValueError(f"mask holds {len(entries)} masks, for {count} inputs; give one for all, or one for each")
    return entries


def _is_nested(mask: object) -> bool:
    if isinstance(mask, (np.ndarray, Tensor)) and (mask.ndim != 1 or mask.dtype != object):
        return mask.ndim > 1
    if not isinstance(mask, Collection) or not len(mask):
        return False
    first = next(iter(mask))
    return first is None or (isinstance(first, Collection) and not isinstance(first, str))


def _entries(mask: Any) -> Any:
    """Return a mask as a bool array that torch can share, or else as a list, a tuple or a set."""
    if isinstance(mask, (list, tuple, set, frozenset)):
        return mask
    if isinstance(mask, Tensor) and mask.dtype is torch.bool and mask.ndim in (1, 2):  # It needs no other check.
        return mask.contiguous().numpy(force=True)
    if isinstance(mask, str | Mapping) or not isinstance(mask, Collection) or getattr(mask, "ndim", 1) not in (1, 2):
        raise ValueError(f"mask is {mask!r:.60}, but must be a list of label names, or a boolean for each label")
    if not hasattr(mask, "__array__"):
        return list(mask)
    array = mask.numpy(force=True) if isinstance(mask, Tensor) else np.asarray(mask)
    if array.dtype != bool:
        return array.tolist()
    names = np.asarray(getattr(mask, "axes", [()])[-1])  # A pandas object's booleans go by these, and not by position.
    if len(names) and isinstance(names[0], str):
        return names[array].tolist() if array.ndim == 1 else [names[row].tolist() for row in array]
    return array if array.flags.carray else array.copy()


def _stacked(labels: IdToLabel, masks: Collection[object]) -> NDArray[np.bool_]:
    """Return `[masks, labels]` booleans. A mask that several inputs share is converted once."""
    allowed = np.empty((len(masks), len(labels)), bool)
    masks = list(masks)  # This keeps an array's rows alive, so that no two have the same `id`.
    first_indices: dict[int, int] = {}
    for index, mask in enumerate(masks):
        first = first_indices.setdefault(id(mask), index)
        if first < index:
            allowed[index] = allowed[first]
        elif mask is None:
            allowed[index] = True
        else:
            allowed[index] = _one_mask(labels, _entries(mask))
    return allowed


def _one_mask(labels: IdToLabel, entries: Any) -> NDArray[np.bool_]:
    """Return `[labels]` booleans."""
    if isinstance(entries, np.ndarray):
        if entries.shape != (len(labels),):
            raise ValueError(
                f"mask has {entries.shape[-1]} booleans, but must have one for each of {len(labels)} labels"
            )
        return entries
    if len(entries) < MIN_REMEMBERED_ENTRIES or _is_nested(entries):  # Arrays within a list cannot be compared.
        return _converted(labels, entries)

    # Comparing a list with a recent one is many times quicker than converting it again, or than comparing sets.
    if isinstance(entries, set):
        entries = list(entries)
    for known in _recent.copy():  # Another thread may add to it.
        same_labels = known.names is labels.names and len(known.allowed) == len(labels)
        if same_labels and (known.entries is entries or known.entries == entries):
            return known.allowed
    entries = copy.copy(entries)
    allowed = _converted(labels, entries)
    _recent.appendleft(_Conversion(labels.names, entries, allowed))
    return allowed


def _converted(labels: IdToLabel, entries: Collection[Any]) -> NDArray[np.bool_]:
    num_labels = len(labels)
    types = set(map(type, entries))
    if all(issubclass(one, str) for one in types):
        allowed = np.zeros(num_labels, bool)
        allowed[_ids(labels, entries)] = True
        return allowed
    if types <= {bool, np.bool_} and isinstance(entries, list | tuple) and len(entries) == num_labels:
        return np.fromiter(entries, bool, num_labels)
    raise ValueError(
        f"mask is {entries!r:.60}, but must be some label names, or a boolean for each of the {num_labels}"
    )


def _ids(labels: IdToLabel, allowed_names: Collection[str]) -> NDArray[np.intp]:
    names = labels.names
    if names is None or names.repeated:
        return np.array(names_to_ids(list(allowed_names), LabelToId(labels)), np.intp)
    try:
        return np.fromiter(map(names.ids.__getitem__, allowed_names), np.intp, len(allowed_names))
    except KeyError as error:
        raise ValueError(f"mask holds {error}, which is not one of the model's label_names") from None
