"""Multi-label targets. Inside the package they are *sets*: `[..., max labels]` distinct ids, padded with -100."""

from collections.abc import Iterable, Sequence
from typing import cast

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from .labels import IGNORED, checked_labels, require


def checked_sets(labels: object, examples: Sequence[int] | None, count: int) -> Tensor:
    """Return sets for padded ids, lists of ids or multi-hot vectors, or raise a ValueError that names the fault.

    The result is never `count` wide, so it cannot be taken for multi-hot vectors when it is checked again.

    Args:
        examples: The features' leading dimensions. None is one dimension of any size.
        count: The number of labels.
    """
    ids = labels if isinstance(labels, Tensor) else _padded(labels, count)
    batch_shape = tuple(ids.shape[:1] if examples is None else examples)
    if ids.shape == batch_shape:
        ids = ids.unsqueeze(-1)
    if ids.shape[:-1] != batch_shape:
        raise ValueError(
            f"labels has shape {tuple(ids.shape)}, but the features need a list of ids or a multi-hot row for each "
            f"example in shape {batch_shape}"
        )
    if _reads_as_multi_hot(ids, count):
        ids = _ids_of_multi_hot(ids)
    sets = _without_repeats(checked_labels(ids, None, (count,)))
    if sets.shape[-1] in (0, count):
        sets = F.pad(sets, (0, 1), value=IGNORED)
    return sets


def _ids_of_multi_hot(vectors: Tensor) -> Tensor:
    max_labels = int(vectors.count_nonzero(-1).max())
    values, ids = vectors.to(torch.uint8).topk(max_labels)
    return ids.masked_fill(values == 0, IGNORED)


def _without_repeats(ids: Tensor) -> Tensor:
    """Sort each example's ids in descending order, and replace each repeat by padding."""
    ids = ids.sort(descending=True).values
    previous = F.pad(ids, (1, 0), value=IGNORED)[..., :-1]
    return ids.masked_fill(ids == previous, IGNORED)


def _reads_as_multi_hot(labels: Tensor, count: int) -> bool:
    """Tell multi-hot vectors from ids, and refuse what is neither, or could be both.

    Floats and booleans are multi-hot. So are integers that are all 0 or 1, since as ids they would repeat.
    """
    width = labels.shape[-1]
    is_integer = not labels.is_floating_point() and labels.dtype != torch.bool
    if not labels.numel():
        return False
    if is_integer and width <= 2 and width != count:  # The ids 0 and 1 need not repeat.
        return False
    is_binary = ((labels == 0) | (labels == 1)).all()

    if width != count:
        are_ids = ~is_binary if is_integer else torch.zeros_like(is_binary)
        require(
            are_ids,
            f"labels holds rows of {width} floats, or zeros and ones, but a multi-hot row needs one for each of the "
            f"{count} labels; ids must be integers, each given once",
        )
        return False
    if not is_integer:
        require(is_binary, "multi-hot labels must be 0 or 1; soft labels are not supported, and ids must be integers")
        return True
    if is_binary:
        if count == 2:
            raise ValueError(
                "with two labels, a row of two integers could be ids or multi-hot; give names, floats for multi-hot, "
                f"or ids followed by {IGNORED}"
            )
        return True
    if any((labels == value).sum(-1).max() > 1 for value in (0, 1)):
        raise ValueError(
            f"labels looks multi-hot, but holds other values than 0 and 1; a multi-hot row cannot skip a label with "
            f"{IGNORED}, so give it the weight 0 in sample_weights, or give ids"
        )
    return False


def _padded(labels: object, count: int) -> Tensor:
    """Return `[n, max labels + 1]` padded ids. Each example may have ids of any number, or a multi-hot vector."""
    arrays = _numeric_arrays(labels)
    if arrays is None:
        raise ValueError(
            f"labels must hold a list of ids, or a multi-hot row, for each example, but is {labels!r:.80}; "
            "names need a model's label_names"
        )
    id_lists: list[NDArray[np.number]] = []
    for array in arrays:
        if _may_be_multi_hot(array, count) and _reads_as_multi_hot(torch.tensor(array), count):
            id_lists.append(array.nonzero()[0])
        else:
            id_lists.append(array)
    # With a last column of padding, the result cannot read as all zeros and ones.
    width = max(map(len, id_lists), default=0) + 1
    padded = np.full((len(id_lists), width), IGNORED)
    for example, ids in enumerate(id_lists):
        padded[example, : len(ids)] = ids
    return torch.from_numpy(padded)


def _numeric_arrays(labels: object) -> list[NDArray[np.number]] | None:
    """Return a 1-D array for each example, or None if the labels are anything but numbers in that shape."""
    arrays = []
    try:
        for example in cast(Iterable[ArrayLike], labels):
            values = example.numpy(force=True) if isinstance(example, Tensor) else example
            arrays.append(np.atleast_1d(values))
    except (TypeError, ValueError):
        return None
    if any(array.ndim > 1 or (array.size and array.dtype.kind not in "biuf") for array in arrays):
        return None
    return arrays


def _may_be_multi_hot(array: NDArray[np.number], count: int) -> bool:
    """A quick test, which spares most lists of ids the tensor operations of `_reads_as_multi_hot`."""
    if not array.size:
        return False
    return bool(array.dtype.kind in "bf" or array.size == count or 0 <= array[-1] <= array.max() <= 1)


def is_multi_hot(labels: ArrayLike, count: int) -> bool:
    """Whether one example's labels, which `checked_sets` has accepted, were a multi-hot vector."""
    if np.shape(labels) != (count,):
        return False
    values = labels.tolist() if hasattr(labels, "tolist") else labels
    return set(cast(Iterable[float], values)) <= {0, 1}


def multi_hot(sets: Tensor, count: int) -> Tensor:
    """Return `[n, count]` floats for `[n, max labels]` sets."""
    vectors = torch.zeros(len(sets), count, device=sets.device)
    return vectors.scatter_add_(1, sets.clamp_min(0), (sets >= 0).float())


def joined_labels(batches: Sequence[Tensor]) -> Tensor:
    """Concatenate batches of `[n]` labels, or of `[n, max labels]` sets of any widths."""
    if batches[0].ndim == 1:
        return torch.cat(list(batches))
    width = max(batch.shape[1] for batch in batches)
    return torch.cat([F.pad(batch, (0, width - batch.shape[1]), value=IGNORED) for batch in batches])
