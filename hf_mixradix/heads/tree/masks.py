"""Checking the masks that a tree takes, which are True for each label that is allowed."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..labels import mask_broadcasts, require
from .tree import Tree


def flat_mask(tree: Tree, mask: object, examples: Sequence[int]) -> Tensor:
    """Check a mask that broadcasts to `[*examples, labels]`, and return it as `[1 or n, labels]`."""
    num_labels = tree.plan.num_labels
    shape = (*examples, num_labels)
    if not isinstance(mask, Tensor) or mask.dtype != torch.bool or not mask_broadcasts(mask, shape):
        raise ValueError(f"mask must be a bool tensor that broadcasts to shape {shape}, with every label")
    if mask.numel() != num_labels:  # One mask for all examples is not copied for each.
        mask = mask.expand(shape)
    flat = mask.reshape(-1, num_labels).to(tree.centre.device)
    if not tree.plan.multi_label:
        require((flat & tree.live).any(1).all(), "for some example, mask allows no label that the head has")
    return flat
