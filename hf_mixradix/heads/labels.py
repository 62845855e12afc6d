"""Checking labels, and moving between label ids and the components of a grid."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..codes.radix import checked_integers

IGNORED = -100


def split_components(labels: Tensor, shape: Sequence[int]) -> Tensor:
    """Return the `[..., components]` indices of `[...]` row-major ids."""
    return labels.unsqueeze(-1) // _strides(shape, labels) % labels.new_tensor(shape)


def join_components(components: Tensor, shape: Sequence[int]) -> Tensor:
    """Return the `[...]` row-major ids of `[..., components]` indices."""
    return (components * _strides(shape, components)).sum(-1)


def _strides(shape: Sequence[int], like: Tensor) -> Tensor:
    return like.new_tensor([math.prod(shape[component + 1 :]) for component in range(len(shape))])


def checked_labels(labels: Any, examples: Sequence[int] | None, shape: Sequence[int]) -> Tensor:
    """Return label ids of shape `examples`, each real or -100, or raise a ValueError that names the fault.

    Args:
        labels: Ids, or indices with the components on a last dimension.
        examples: The features' leading dimensions; None accepts ids of any shape.
        shape: The components' sizes.
    """
    try:
        labels = torch.as_tensor(labels)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(
            f"labels must be integer ids, but is {labels!r:.80}; names need a model's label_names"
        ) from error
    count, given = math.prod(shape), tuple(labels.shape)
    examples = given if examples is None else tuple(examples)
    if given not in (examples, (*examples, 1), (*examples, len(shape))):
        hint = "; multi-hot and soft labels are not supported" if given == (*examples, count) else ""
        raise ValueError(
            f"labels has shape {given}, but the features need one label id each, in shape {examples}{hint}"
        )
    labels = checked_integers("labels", labels)
    if given != examples and given[-1] > 1:
        outside = ((labels < 0) | (labels >= labels.new_tensor(shape))) & (labels != IGNORED)
        if outside.any():
            component = int(outside.nonzero()[0, -1])
            raise ValueError(
                f"labels holds {int(labels[outside][0])} for component {component}, "
                f"which has {shape[component]} values (0 to {shape[component] - 1})"
            )
        return join_components(labels, shape).masked_fill((labels == IGNORED).any(-1), IGNORED)
    outside = ((labels < 0) | (labels >= count)) & (labels != IGNORED)
    if outside.any():
        raise ValueError(
            f"labels holds {int(labels[outside][0])}, but this head has {count} labels (0 to {count - 1}); "
            f"use {IGNORED} for positions to skip"
        )
    return labels.reshape(examples)


def neighbours(labels: Tensor, shape: Sequence[int], orders: Sequence[str | None]) -> Tensor:
    """Return the `[n, 2 * ordered components]` labels one step away; at a linear end, the label itself."""
    components, found = split_components(labels, shape), []
    for index, (size, order) in enumerate(zip(shape, orders, strict=True)):
        for step in (-1, 1) if order else ():
            moved = components.clone()
            value = components[:, index] + step
            moved[:, index] = value % size if order == "circular" else value.clamp(0, size - 1)
            found.append(join_components(moved, shape))
    return torch.stack(found, dim=1)
