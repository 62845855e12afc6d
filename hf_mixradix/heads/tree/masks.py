"""Checking the masks that a tree takes, which are True for each label that is allowed."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..labels import mask_broadcasts


def flat_mask(mask: object, examples: Sequence[int], num_labels: int) -> Tensor:
    """Check a mask that broadcasts to `[*examples, labels]`, and return it as `[1 or n, labels]`."""
    shape = (*examples, num_labels)
    if not isinstance(mask, Tensor) or mask.dtype != torch.bool or not mask_broadcasts(mask, shape):
        raise ValueError(f"mask must be a bool tensor that broadcasts to shape {shape}, with every label")
    if mask.ndim == len(shape) == 2:
        return mask
    if mask.numel() != num_labels:  # One mask for all examples is not copied for each.
        mask = mask.expand(shape)
    return mask.reshape(-1, num_labels)
