"""Sharing row gradients between processes, at a cost that grows with the batch and not with the labels."""

from collections.abc import Collection

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from ..backbones.ngrams.table import NgramTable
from ..heads.head import MixedRadixClassificationHead
from ..kernels.reference import gradient_rows, sparse_rows


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def take_out_of_ddp(model: nn.Module, rows: Collection[Tensor]) -> None:
    """Tell DDP to leave the rows, and the tables that it would send again on every step; make them equal now."""
    if any(isinstance(module, nn.parallel.DistributedDataParallel) for module in model.modules()):
        raise ValueError("build RowAdamW before DDP wraps the model, so that the label rows can stay outside it")
    owners = [module for module in model.modules() if isinstance(module, MixedRadixClassificationHead | NgramTable)]
    left_out = {*rows, *(buffer for owner in owners for buffer in owner.buffers())}
    tensors = {
        name: tensor for name, tensor in (*model.named_parameters(), *model.named_buffers()) if tensor in left_out
    }
    names = [*getattr(model, "_ddp_params_and_buffers_to_ignore", ()), *tensors]
    nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, names)
    for owner in owners:
        owner.broadcast()


def average_over_processes(grad: Tensor) -> tuple[Tensor, int]:
    """Return the mean of all processes' gradients, and the bytes that this one contributed."""
    world = dist.get_world_size()
    rows, values = gradient_rows(grad)
    if rows is None:
        dist.all_reduce(grad)
        return grad.div_(world), grad.nbytes
    most = rows.new_tensor(len(rows))
    dist.all_reduce(most, dist.ReduceOp.MAX)
    spare = int(most) - len(rows)  # Padding adds zeros to a row that is there anyway.
    rows, values = torch.cat([rows, rows[-1:].expand(spare)]), F.pad(values, (0, 0) * (values.ndim - 1) + (0, spare))
    all_rows, all_values = (part.new_empty(world, *part.shape) for part in (rows, values))
    dist.all_gather(list(all_rows), rows)
    dist.all_gather(list(all_values), values)
    touched, members = all_rows.unique(return_inverse=True)
    # One process at a time, so that every process adds in the same order and ends with the same weights.
    total = values.new_zeros(len(touched), *values.shape[1:])
    for where, part in zip(members, all_values, strict=True):
        total.index_add_(0, where, part)
    return sparse_rows(touched, total.div_(world), len(grad)), rows.nbytes + values.nbytes
