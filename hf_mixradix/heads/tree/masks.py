"""Checking the masks that a tree takes: true for each label that is allowed."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..labels import require
from .weights import TreeWeights


def flat_mask(tree: TreeWeights, mask: Any, examples: Sequence[int]) -> Tensor:
    """Return a mask that broadcasts over the examples as `[1 or n, labels]`."""
    shape = (*examples, tree.plan.num_labels)
    sizes = zip(getattr(mask, "shape", ())[-2::-1], shape[-2::-1], strict=False)
    if not (
        isinstance(mask, Tensor)
        and (mask.dtype, mask.shape[-1:]) == (torch.bool, shape[-1:])
        and mask.ndim <= len(shape)
        and all(own in (1, wanted) for own, wanted in sizes)
    ):
        raise ValueError(f"mask must be a bool tensor that broadcasts to shape {shape}, with every label")
    mask = (mask if mask.numel() == shape[-1] else mask.expand(shape)).reshape(-1, shape[-1]).to(tree.centre.device)
    if not tree.plan.multi_label:
        require((mask & tree.live).any(1).all(), "for some example, mask allows no label that the head has")
    return mask
