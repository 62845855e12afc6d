"""Small tools for any `nn.Module`: evaluation mode, autocast and broadcasting."""

import contextlib
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor, nn


def without_autocast(like: Tensor) -> contextlib.AbstractContextManager[object]:
    """A head computes in its weights' dtype: autocast would copy every row on every call, and blur the logits."""
    device = "cpu" if like.is_cpu else like.device.type
    casting = not like.is_meta and torch.is_autocast_enabled(device)
    return torch.autocast(device, enabled=False) if casting else contextlib.nullcontext()


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Put a model in evaluation mode for a while, and then each of its modules back as it was."""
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
        sent = tensor.detach().cuda() if dist.get_backend() == "nccl" else tensor.detach()
        dist.broadcast(sent, src=0)
        tensor.detach().copy_(sent)
