"""The masks that a tree takes, which are True for each label that is allowed, and its ids of excluded labels."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ...kernels.devices import is_transformed
from ..exclusion import distinct
from ..labels import mask_broadcasts, require
from .weights import TreeWeights

NO_LABEL_ALLOWED = "for some example, mask allows no label that the head has, or exclude takes them all"


def flat_mask(mask: object, examples: Sequence[int], num_labels: int) -> Tensor:
    """Check a mask that broadcasts to `[*examples, labels]`, and return it as `[1 or n, labels]`."""
    shape = (*examples, num_labels)
    if isinstance(mask, Tensor) and mask.dtype is torch.bool and len(shape) == 2 and mask.shape == shape:
        return mask  # Even the check below would be a noticeable share of a search's time.
    if not isinstance(mask, Tensor) or mask.dtype != torch.bool or not mask_broadcasts(mask, shape):
        raise ValueError(f"mask must be a bool tensor that broadcasts to shape {shape}, with every label")
    if mask.ndim == len(shape) == 2:
        return mask
    if mask.numel() != num_labels:  # One mask for all examples is not copied for each.
        mask = mask.expand(shape)
    return mask.reshape(-1, num_labels)


def of_examples(mask: Tensor | None, examples: Tensor | slice) -> Tensor | None:
    """Return what belongs to some examples, of `[1 or n, ...]` masks or excluded ids."""
    if mask is None or mask.shape[0] == 1:
        return mask
    return mask[examples]


def count_allowed(tree: TreeWeights, mask: Tensor | None, excluded: Tensor | None, is_exact: bool = True) -> Tensor:
    """Return the `[1 or n]` numbers of labels that are allowed and were not removed, and check that none is 0.

    The tree's state must have been refreshed.

    Args:
        mask, excluded: `[1 or n, labels]` and `[n, m]`, on the tree's device.
        is_exact: If not, the counts may include excluded labels.
    """
    given = excluded if mask is None else mask
    if given is None or not given.is_cpu or torch.compiler.is_compiling() or is_transformed():
        live = tree.live
        counts = (live[None] if mask is None else mask & live).sum(1)
    else:  # Torch would take longer to count than a search takes.
        live, live_count = tree.state.cached("live", _live_labels, tree)
        if mask is None:
            numbers = [live_count]
        elif live_count == len(live):
            numbers = [int(np.count_nonzero(allowed)) for allowed in mask.numpy()]
        else:
            numbers = [int(np.count_nonzero(allowed & live.numpy())) for allowed in mask.numpy()]
        counts = torch.from_numpy(np.array(numbers, np.int64))
        max_excluded = 0 if excluded is None else excluded.shape[1]
        if min(numbers, default=1) > max_excluded and (excluded is None or not is_exact):
            return counts

    if excluded is not None:
        ids, is_counted = distinct(excluded)
        is_counted &= live[ids]
        if mask is not None:
            is_counted &= mask.expand(ids.shape[0], -1).gather(1, ids)
        counts = counts - is_counted.sum(1)
    require(counts.all(), NO_LABEL_ALLOWED)
    return counts


def _live_labels(tree: TreeWeights) -> tuple[Tensor, int]:
    live = tree.live
    return live, int(live.sum())
