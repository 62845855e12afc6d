"""Several labels an example. Inside the package they are `[..., most]` distinct ids, padded with -100."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .labels import IGNORED, checked_labels, require


def checked_sets(labels: Any, examples: Sequence[int] | None, count: int) -> Tensor:
    """Return padded ids for padded ids, lists of ids or multi-hot rows, or raise a ValueError that names the fault.

    The result is never `count` wide, so it cannot be taken for multi-hot rows when it is checked again.

    Args:
        examples: The features' leading dimensions. None is one dimension of any size.
    """
    if not isinstance(labels, Tensor):
        labels = _stacked(labels, count)
    examples = labels.shape[:1] if examples is None else examples
    labels = labels.unsqueeze(-1) if labels.shape == tuple(examples) else labels
    if labels.shape[:-1] != tuple(examples):
        raise ValueError(
            f"labels has shape {tuple(labels.shape)}, but the features need a list of ids or a multi-hot row for each "
            f"example in shape {tuple(examples)}"
        )
    if _reads_as_multi_hot(labels, count):
        found = labels.to(torch.uint8).topk(int(labels.count_nonzero(-1).max()))
        labels = found.indices.masked_fill(found.values == 0, IGNORED)
    labels = checked_labels(labels, None, (count,)).sort(descending=True).values
    repeats = labels == F.pad(labels, (1, 0), value=IGNORED)[..., :-1]
    width = labels.shape[-1]
    return F.pad(labels.masked_fill(repeats, IGNORED), (0, width in (0, count)), value=IGNORED)


def _reads_as_multi_hot(labels: Tensor, count: int) -> bool:
    """Floats and booleans are. So are integers that are all 0 or 1, since as ids they would repeat."""
    width, certain = labels.shape[-1], labels.is_floating_point() or labels.dtype == torch.bool
    if not labels.numel() or (not certain and width <= 2 and width != count):
        return False
    binary = ((labels == 0) | (labels == 1)).all()
    if width != count:
        require(
            ~binary & (not certain),
            f"labels holds rows of {width} floats, or zeros and ones, but a multi-hot row needs one for each of the "
            f"{count} labels; ids must be integers, each given once",
        )
        return False
    if certain:
        require(binary, "multi-hot labels must be 0 or 1; soft labels are not supported, and ids must be integers")
    elif not binary and max((labels == value).sum(-1).max() for value in (0, 1)) > 1:
        raise ValueError(
            f"labels looks multi-hot, but holds other values than 0 and 1; a multi-hot row cannot skip a label with "
            f"{IGNORED}, so give it the weight 0 in sample_weights, or give ids"
        )
    elif count == 2 and binary:
        raise ValueError(
            "with two labels, a row of two integers could be ids or multi-hot; give names, floats for multi-hot, "
            f"or ids followed by {IGNORED}"
        )
    return bool(certain or binary)


def _stacked(rows: Any, count: int) -> Tensor:
    """Return one tensor for rows of any lengths, each of which is read by itself."""
    try:
        arrays = [np.atleast_1d(row.numpy(force=True) if isinstance(row, Tensor) else row) for row in rows]
    except (TypeError, ValueError):
        arrays = [np.array([None])]
    if any(row.ndim > 1 or (row.size and row.dtype.kind not in "biuf") for row in arrays):
        raise ValueError(
            f"labels must hold a list of ids, or a multi-hot row, for each example, but is {rows!r:.80}; "
            "names need a model's label_names"
        )
    for index, row in enumerate(arrays):
        if row.size and (row.dtype.kind in "bf" or row.size == count or (0 <= row[-1] <= row.max() <= 1)):
            arrays[index] = row.nonzero()[0] if _reads_as_multi_hot(torch.tensor(row), count) else row
    stacked = np.full((len(arrays), max(map(len, arrays), default=0) + 1), IGNORED)
    for place, row in zip(stacked, arrays, strict=True):
        place[: len(row)] = row
    return torch.from_numpy(stacked)


def is_multi_hot(row: Any, count: int) -> bool:
    """Whether one example's labels, which `checked_sets` has accepted, were a multi-hot row."""
    return np.shape(row) == (count,) and set(row.tolist() if hasattr(row, "tolist") else row) <= {0, 1}


def multi_hot(sets: Tensor, count: int) -> Tensor:
    """Return `[n, count]` floats for `[n, most]` padded ids."""
    return torch.zeros(len(sets), count, device=sets.device).scatter_add_(1, sets.clamp_min(0), (sets >= 0).float())


def joined_labels(parts: Sequence[Tensor]) -> Tensor:
    """Concatenate batches of `[n]` labels, or of `[n, most]` sets of any widths."""
    if parts[0].ndim == 1:
        return torch.cat(list(parts))
    width = max(part.shape[1] for part in parts)
    return torch.cat([F.pad(part, (0, width - part.shape[1]), value=IGNORED) for part in parts])
