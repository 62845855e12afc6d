"""Small tools for any `nn.Module`: evaluation mode, autocast and broadcasting."""

import contextlib
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor, nn


def without_autocast(like: Tensor) -> contextlib.AbstractContextManager[object]:
    """Return a context in which autocast is off for a tensor's device.

    A head computes in its weights' dtype. Autocast would copy every row on every call, and round the logits.
    """
    device_type = "cpu" if like.is_cpu else like.device.type  # `is_cpu` is quicker than `device`.
    if not like.is_meta and torch.is_autocast_enabled(device_type):
        return torch.autocast(device_type, enabled=False)
    return contextlib.nullcontext()


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Put a model in evaluation mode for a block, and then restore each submodule's own mode."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, mode in modes.items():
            module.train(mode)


def broadcast_tensors(module: nn.Module) -> None:
    """Overwrite a module's parameters and buffers with the first process's."""
    for tensor in (*module.parameters(), *module.buffers()):
        sent = tensor.detach()
        if dist.get_backend() == "nccl":  # It sends only what is on a GPU.
            sent = sent.cuda()
        dist.broadcast(sent, src=0)
        tensor.detach().copy_(sent)
