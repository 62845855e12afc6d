"""Checking labels and masks, and converting between label ids and the components of a grid."""

import functools
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..codes.radix import checked_integers

IGNORED = -100
"""The label of a position that the loss skips, as in `F.cross_entropy`."""

Integers = tuple[int, ...] | tuple[tuple[int, ...], ...]


def constant(values: Integers, like: Tensor) -> Tensor:
    """Return integers as a tensor on the device of `like`. A GPU's is cached, since copying to it synchronises."""
    if like.is_cpu or torch.compiler.is_compiling():
        return like.new_tensor(values)
    return _cached_constant(values, like.device)


@functools.cache
def _cached_constant(values: Integers, device: torch.device) -> Tensor:
    with torch.inference_mode(False):  # Later calls may need gradients.
        return torch.tensor(values, device=device)


def _is_unreadable(tensor: Tensor) -> bool:
    """Whether reading a tensor's values would wait for a GPU, or they do not exist yet."""
    return tensor.is_cuda or tensor.is_meta or torch.compiler.is_compiling()


def require(condition: Tensor, message: str) -> None:
    """Raise a ValueError unless `condition` holds. On a GPU it is a device-side assert, so that nothing waits."""
    if _is_unreadable(condition):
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
    strides = tuple(math.prod(shape[component + 1 :]) for component in range(len(shape)))
    return constant(strides, like)


def checked_labels(labels: object, examples: Sequence[int] | None, shape: Sequence[int]) -> Tensor:
    """Return label ids of shape `examples`, each valid or -100, or raise a ValueError that names the fault.

    Args:
        labels: Ids, or indices with the components on a last dimension.
        examples: The features' leading dimensions; None accepts ids of any shape.
        shape: The components' sizes.
    """
    ids = _as_tensor(labels)
    num_labels = math.prod(shape)
    given = tuple(ids.shape)
    expected = given if examples is None else tuple(examples)
    if given not in (expected, (*expected, 1), (*expected, len(shape))):
        message = f"labels has shape {given}, but the features need one label id each, in shape {expected}"
        if given == (*expected, num_labels):
            message += "; multi-hot rows need problem_type='multi_label_classification'"
        raise ValueError(message)
    ids = checked_integers("labels", ids)

    has_components = given != expected and given[-1] > 1
    if has_components:
        return _checked_components(ids, shape)
    allowed = f", but this head has {num_labels} labels (0 to {num_labels - 1}); use {IGNORED} for positions to skip"
    _check_range(ids, num_labels, allowed)
    return ids.reshape(expected)


def _as_tensor(labels: object) -> Tensor:
    try:
        return torch.as_tensor(labels)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(
            f"labels must be integer ids, but is {labels!r:.80}; names need a model's label_names, and several "
            "labels an example need problem_type='multi_label_classification'"
        ) from error


def _checked_components(components: Tensor, shape: Sequence[int]) -> Tensor:
    """Return the ids of `[..., components]` indices. A label is ignored if any of its components is."""
    for component, (values, size) in enumerate(zip(components.unbind(-1), shape, strict=True)):
        _check_range(values, size, f" for component {component}, which has {size} values (0 to {size - 1})")
    ignored = (components == IGNORED).any(-1)
    return join_components(components, shape).masked_fill(ignored, IGNORED)


def _check_range(labels: Tensor, count: int, allowed: str) -> None:
    """Refuse labels outside `range(count)`, other than -100. `allowed` ends the error's message."""
    outside = ((labels < 0) | (labels >= count)) & (labels != IGNORED)
    if _is_unreadable(labels):
        require(~outside.any(), f"labels holds a wrong id{allowed}")
        return
    wrong = labels.numpy(force=True)[outside.numpy(force=True)]
    if len(wrong):
        raise ValueError(f"labels holds {wrong[0]}{allowed}")


def mask_broadcasts(mask: Tensor, shape: tuple[int, ...]) -> bool:
    """Whether a mask broadcasts to `shape`, and has the whole of its last dimension."""
    if mask.shape[-1:] != shape[-1:] or mask.ndim > len(shape):
        return False
    sizes = zip(mask.shape[::-1], shape[::-1], strict=False)
    return all(size in (1, needed) for size, needed in sizes)


def labelled_examples(labels: Tensor) -> Tensor | None:
    """Return the indices of the `[n]` labels that are not ignored.

    The result is None if that is all of them, or if the labels cannot be read without waiting for a device.
    """
    if not labels.is_cpu or torch.compiler.is_compiling():
        return None
    indices = np.flatnonzero(labels.numpy() != IGNORED)
    if len(indices) == len(labels):
        return None
    return torch.from_numpy(indices)


def neighbours(labels: Tensor, shape: Sequence[int], orders: Sequence[str | None]) -> Tensor:
    """Return the `[n, 2 * ordered components]` labels one step from `[n]` labels; past a linear end, the label."""
    components = split_components(labels, shape)
    found = []
    for component, (size, order) in enumerate(zip(shape, orders, strict=True)):
        if order is None:
            continue
        for step in (-1, 1):
            values = components[:, component] + step
            moved = components.clone()
            moved[:, component] = values % size if order == "circular" else values.clamp(0, size - 1)
            found.append(join_components(moved, shape))
    return torch.stack(found, dim=1)
