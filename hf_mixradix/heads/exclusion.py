"""Leaving a few labels out of each example's top k, such as a user's earlier items. They are given by id."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ..kernels.devices import is_transformed
from .labels import IGNORED, require
from .scorer import TopK


def checked_exclusions(exclude: object, examples: Sequence[int], num_labels: int) -> Tensor:
    """Check ids that broadcast to `[*examples, m]`, and return them as `[n, m]`. They may repeat, or be -100."""
    if not isinstance(exclude, Tensor) or exclude.dtype not in (torch.int64, torch.int32) or not exclude.ndim:
        raise ValueError(f"exclude is {exclude!r:.60}, but must be a LongTensor of label ids, padded with {IGNORED}")
    shape = (*examples, exclude.shape[-1])
    if exclude.shape != shape:
        sizes = zip(exclude.shape[::-1], shape[::-1], strict=False)
        if exclude.ndim > len(shape) or any(size not in (1, needed) for size, needed in sizes):
            raise ValueError(f"exclude has shape {tuple(exclude.shape)}, which does not broadcast to {shape}")
        exclude = exclude.expand(shape)
    if exclude.ndim != 2:
        exclude = exclude.unsqueeze(0).flatten(0, -2)
    _check_ids(exclude, num_labels)
    return exclude.long()


def _check_ids(exclude: Tensor, num_labels: int) -> None:
    in_numpy = exclude.is_cpu and not torch.compiler.is_compiling() and not is_transformed()
    ids = exclude.numpy() if in_numpy else exclude  # Torch would take a good share of a search's time.
    is_valid = ((ids == IGNORED) | ((ids >= 0) & (ids < num_labels))).all()
    if not in_numpy or not is_valid:
        message = f"exclude must hold label ids from 0 to {num_labels - 1}, or {IGNORED} as padding"
        require(torch.as_tensor(is_valid), message)


def allowed_mask(excluded: Tensor, num_labels: int) -> Tensor:
    """Return the `[n, labels]` mask that forbids `[n, m]` ids."""
    allowed = excluded.new_ones((excluded.shape[0], num_labels + 1), dtype=torch.bool)
    columns = excluded.where(excluded >= 0, num_labels)  # Padding goes to a spare column.
    return allowed.scatter_(1, columns, False)[:, :-1]


def distinct(excluded: Tensor) -> tuple[Tensor, Tensor]:
    """Return `[n, m]` ids sorted and with 0 for padding, and flags that are true once for each real id."""
    ids = excluded.sort(1).values
    is_new = ids != F.pad(ids, (1, 0), value=IGNORED)[:, :-1]
    return ids.clamp_min(0), is_new


def without_excluded(best: TopK, k: int, excluded: Tensor, excluded_log_probs: Tensor) -> TopK:
    """Return the best `k` of a top `k + m` that are not among `[n, m]` ids, renormalised without those."""
    excluded, order = excluded.sort(1)
    _, is_counted = distinct(excluded)
    excluded_mass = excluded_log_probs.gather(1, order).exp().where(is_counted, 0).sum(1, keepdim=True)

    positions = torch.searchsorted(excluded, best.labels.contiguous()).clamp_max(excluded.shape[1] - 1)
    is_excluded = excluded.gather(1, positions) == best.labels
    log_probs = best.log_probs.masked_fill(is_excluded, -torch.inf)
    # Where the excluded labels hold nearly all of the mass, what they leave is lost in rounding.
    normalisers = torch.log1p(-excluded_mass.clamp_max(1)).maximum(log_probs.logsumexp(1, keepdim=True))
    require(~normalisers.isneginf().any(), "for some example, exclude leaves no label")
    log_probs, columns = log_probs.topk(k)
    return type(best)(log_probs - normalisers, best.labels.gather(1, columns))
