"""Checking labels, and moving between label ids and the components of a grid."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..codes.radix import checked_integers

IGNORED = -100


def constant(values: tuple[Any, ...], like: Tensor) -> Tensor:
    """Return whole numbers as a tensor on the device of another. They are sent there once, since sending waits."""
    return like.new_tensor(values) if like.is_cpu or torch.compiler.is_compiling() else _sent(values, like.device)


@functools.cache
def _sent(values: tuple[Any, ...], device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor(values, device=device)


def is_unseen(tensor: Tensor) -> bool:
    """Whether a tensor's values should not be read: that would wait for a GPU, or they do not exist yet."""
    return tensor.is_cuda or tensor.is_meta or torch.compiler.is_compiling()


def require(condition: Tensor, message: str) -> None:
    """Raise a ValueError unless `condition` holds. A GPU checks it by itself, so that nothing waits for it."""
    if is_unseen(condition):
        torch._assert_async(condition, message)
    elif not condition.numpy(force=True):
        raise ValueError(message)


def split_components(labels: Tensor, shape: Sequence[int]) -> Tensor:
    """Return the `[..., components]` indices of `[...]` row-major ids."""
    return labels.unsqueeze(-1) // _strides(shape, labels) % constant(tuple(shape), labels)


def join_components(components: Tensor, shape: Sequence[int]) -> Tensor:
    """Return the `[...]` row-major ids of `[..., components]` indices."""
    return (components * _strides(shape, components)).sum(-1)


def _strides(shape: Sequence[int], like: Tensor) -> Tensor:
    return constant(tuple(math.prod(shape[component + 1 :]) for component in range(len(shape))), like)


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
            f"labels must be integer ids, but is {labels!r:.80}; names need a model's label_names, and several "
            "labels an example need problem_type='multi_label_classification'"
        ) from error
    count, given = math.prod(shape), tuple(labels.shape)
    examples = given if examples is None else tuple(examples)
    if given not in (examples, (*examples, 1), (*examples, len(shape))):
        hint = "; multi-hot rows need problem_type='multi_label_classification'" if given == (*examples, count) else ""
        raise ValueError(
            f"labels has shape {given}, but the features need one label id each, in shape {examples}{hint}"
        )
    labels = checked_integers("labels", labels)
    if given != examples and given[-1] > 1:
        for component, (values, size) in enumerate(zip(labels.unbind(-1), shape, strict=True)):
            _check_range(values, size, f" for component {component}, which has {size} values (0 to {size - 1})")
        return join_components(labels, shape).masked_fill((labels == IGNORED).any(-1), IGNORED)
    allowed = f", but this head has {count} labels (0 to {count - 1}); use {IGNORED} for positions to skip"
    _check_range(labels, count, allowed)
    return labels.reshape(examples)


def _check_range(labels: Tensor, count: int, allowed: str) -> None:
    outside = ((labels < 0) | (labels >= count)) & (labels != IGNORED)
    wrong = ["a wrong id"] if is_unseen(labels) else labels.numpy(force=True)[outside.numpy(force=True)]
    if len(wrong):
        require(~outside.any(), f"labels holds {wrong[0]}{allowed}")


def counted_rows(labels: Tensor) -> Tensor | None:
    """Return the rows of `[n]` labels that are not ignored; None if that is all of them, or would take a wait."""
    if not labels.is_cpu or torch.compiler.is_compiling():
        return None
    rows = np.flatnonzero(labels.numpy() != IGNORED)
    return None if len(rows) == len(labels) else torch.from_numpy(rows)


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
