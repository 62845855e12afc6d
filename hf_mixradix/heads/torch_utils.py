"""Small tools for any `nn.Module`: evaluation mode, autocast and broadcasting."""

import contextlib
from collections.abc import Iterator
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

Module = TypeVar("Module", bound=nn.Module)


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


def without_training_mode(model: Module) -> Module:
    """Return a model, or a view of it, in evaluation mode.

    Switching the mode for a call and back would turn dropout on under another thread's call, so this never does.
    """
    if any(_is_bound_to_itself(module) for module in model.modules() if module is not model):
        return model.eval()
    return _evaluation_view(model)


def _is_bound_to_itself(module: nn.Module) -> bool:
    """Compiling, or a device map, replaces `forward` by a function that would run the original in place of a view."""
    return "forward" in vars(module) or module._compiled_call_impl is not None


def _evaluation_view(module: Module) -> Module:
    """Return a twin in evaluation mode, which shares the module's weights, buffers, hooks and every other attribute."""
    children = {name: None if child is None else _evaluation_view(child) for name, child in module._modules.items()}
    view = object.__new__(type(module))
    vars(view).update(vars(module), training=False, _modules=children)
    return view


def broadcast_tensors(module: nn.Module) -> None:
    """Overwrite a module's parameters and buffers with the first process's."""
    for tensor in (*module.parameters(), *module.buffers()):
        sent = tensor.detach()
        if dist.get_backend() == "nccl":  # It sends only what is on a GPU.
            sent = sent.cuda()
        dist.broadcast(sent, src=0)
        tensor.detach().copy_(sent)
