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
SUM_TOLERANCE = 0.02
"""How far from 1 the sum of a soft label may be. Rounding to bfloat16 moves it by up to 0.004."""

MULTI_HOT_HINT = "multi-hot rows need problem_type='multi_label_classification'"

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
        labels: Ids; indices with the components on a last dimension; or soft labels, which give their likeliest id.
        examples: The features' leading dimensions; None accepts ids of any shape.
        shape: The components' sizes.
    """
    ids = label_tensor(labels)
    num_labels = math.prod(shape)
    if examples is not None and is_soft(ids, examples, num_labels):
        probabilities, is_ignored = checked_soft_labels(ids)
        return probabilities.argmax(-1).masked_fill(is_ignored, IGNORED)
    given = tuple(ids.shape)
    expected = given if examples is None else tuple(examples)
    if given not in (expected, (*expected, 1), (*expected, len(shape))):
        message = f"labels has shape {given}, but the features need one label id each, in shape {expected}"
        if given == (*expected, num_labels):
            message += f"; soft labels must be floats, and {MULTI_HOT_HINT}"
        raise ValueError(message)
    ids = checked_integers("labels", ids)

    has_components = given != expected and given[-1] > 1
    if has_components:
        return _checked_components(ids, shape)
    allowed = f", but this head has {num_labels} labels (0 to {num_labels - 1}); use {IGNORED} for positions to skip"
    _check_range(ids, num_labels, allowed)
    return ids.reshape(expected)


def is_soft(labels: Tensor, examples: Sequence[int], num_labels: int) -> bool:
    """Whether these are *soft labels*: `[*examples, num_labels]` floats, with a probability for each label."""
    return labels.is_floating_point() and labels.shape == (*examples, num_labels)


def checked_soft_labels(labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return fp32 `[..., labels]` probabilities, and a `[...]` mask of the examples to skip, which are all -100."""
    probabilities = labels.float()
    lowest = probabilities.detach().amin(-1)
    sums = probabilities.detach().sum(-1)
    is_ignored = (lowest == IGNORED) & (sums / labels.shape[-1] < IGNORED + SUM_TOLERANCE)
    is_distribution = (lowest >= 0) & ((sums - 1).abs() <= SUM_TOLERANCE)
    is_wrong = ~(is_distribution | is_ignored)
    allowed = (
        f"soft labels must be probabilities that sum to 1, or all {IGNORED} for an example to skip; logits need a "
        f"softmax, and {MULTI_HOT_HINT}"
    )
    if _is_unreadable(labels):
        require(~is_wrong.any(), allowed)
    elif is_wrong.numpy(force=True).any():
        found = f"sums to {float(sums[is_wrong][0]):.4g} and whose least value is {float(lowest[is_wrong][0]):.4g}"
        raise ValueError(f"labels holds a row that {found}, but {allowed}")
    return probabilities, is_ignored


def label_tensor(labels: object) -> Tensor:
    """Return labels as a tensor, unchecked."""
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


def few_labels(probabilities: Tensor, most: int) -> tuple[Tensor, Tensor, Tensor] | None:
    """Split `[n, labels]` soft labels into those that are spread over at most `most` labels, and the rest.

    Returns:
        The `[m]` examples and `[m]` ids of the former's nonzero entries, and the indices of the other examples. None if
        there are no such entries, or if they cannot be read without waiting for a device.
    """
    if not probabilities.is_cpu or torch.compiler.is_compiling():
        return None
    is_nonzero = probabilities.numpy(force=True) != 0
    others = np.flatnonzero([np.count_nonzero(row) > most for row in is_nonzero])
    is_nonzero[others] = False
    examples, ids = np.divmod(np.flatnonzero(is_nonzero), probabilities.shape[1])
    if not len(ids):
        return None
    return torch.from_numpy(examples), torch.from_numpy(ids), torch.from_numpy(others)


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
