"""Averaging row gradients over processes, at a cost that grows with the batch and not with the number of labels."""

from collections.abc import Collection

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ..backbones.ngrams.table import NgramTable
from ..heads.head import MixedRadixClassificationHead
from ..kernels.reference import gradient_rows, sparse_rows


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def take_out_of_ddp(model: nn.Module, row_parameters: Collection[Tensor]) -> None:
    """Make DDP ignore the rows, and the buffers of heads and n-gram tables, which it would broadcast on every step.

    DDP then skips its first broadcast of them too, so that is done here.
    """
    if any(isinstance(module, DistributedDataParallel) for module in model.modules()):
        raise ValueError("build RowAdamW before DDP wraps the model, so that the label rows can stay outside it")
    owners = [module for module in model.modules() if isinstance(module, MixedRadixClassificationHead | NgramTable)]
    ignored = set(row_parameters)
    for owner in owners:
        ignored.update(owner.buffers())

    names = list(getattr(model, "_ddp_params_and_buffers_to_ignore", ()))
    for name, tensor in [*model.named_parameters(remove_duplicate=False), *model.named_buffers()]:
        if tensor in ignored:
            names.append(name)
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, names)
    for owner in owners:
        owner.broadcast()


def average_over_processes(grad: Tensor) -> tuple[Tensor, int]:
    """Return the mean of all processes' gradients, dense or sparse, and the number of bytes that this one sent."""
    processes = dist.get_world_size()
    rows, values = gradient_rows(grad)
    if rows is None:
        dist.all_reduce(grad)
        return grad.div_(processes), grad.nbytes

    rows, values = _padded_to_longest(rows, values)
    all_rows = _all_gather(rows)  # [processes, n]
    all_values = _all_gather(values)  # [processes, n, ...]
    distinct_rows, all_slots = all_rows.unique(return_inverse=True)
    total = values.new_zeros(len(distinct_rows), *values.shape[1:])
    # One process's share at a time, so that all of them add in the same order and end with the same weights.
    for slots, share in zip(all_slots, all_values, strict=True):
        total.index_add_(0, slots, share)
    average = sparse_rows(distinct_rows, total.div_(processes), len(grad))
    return average, rows.nbytes + values.nbytes


def _padded_to_longest(rows: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """Pad `[n]` row ids and their `[n, ...]` values to the largest `n` of any process, as `all_gather` requires.

    The padding adds zeros to the last row, so no row is updated because of it.
    """
    longest = rows.new_tensor(len(rows))
    dist.all_reduce(longest, dist.ReduceOp.MAX)
    padding = int(longest) - len(rows)
    padded_rows = torch.cat([rows, rows[-1:].expand(padding)])
    padded_values = torch.cat([values, values.new_zeros(padding, *values.shape[1:])])
    return padded_rows, padded_values


def _all_gather(tensor: Tensor) -> Tensor:
    """Return every process's tensor, as `[processes, ...]`."""
    gathered = tensor.new_empty(dist.get_world_size(), *tensor.shape)
    dist.all_gather(list(gathered), tensor)
    return gathered
