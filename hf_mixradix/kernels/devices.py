"""Which kernels a device has."""

import functools
import importlib
import logging
import os
from types import ModuleType

import torch
from torch import Tensor

from . import reference

logger = logging.getLogger(__name__)

GPU_KERNELS = os.environ.get("HF_MIXRADIX_GPU_KERNELS", "0") == "1"
"""Whether a GPU uses the Triton kernels. If not, it runs plain torch."""


@torch.compiler.assume_constant_result
def has_triton(device: torch.device) -> bool:
    """Whether this is a GPU that the Triton kernels run on. They launch on the current one."""
    return (
        GPU_KERNELS
        and device.type == "cuda"
        and device.index == torch.cuda.current_device()
        and _runs_triton(device.index)
    )


@functools.cache
def _runs_triton(index: int) -> bool:
    if torch.version.hip or torch.cuda.get_device_capability(index) < (8, 0):
        return False
    try:
        importlib.import_module("triton").runtime.driver.active.get_current_target()
    except Exception as error:  # It is missing, or finds no C compiler to build its launcher with.
        logger.warning("Triton does not run here (%s), so the head uses plain torch, which is slower.", error)
        return False
    return True


def is_transformed() -> bool:
    """Whether the tracer or `torch.func` is following the operations. Neither can see into a kernel."""
    return torch.jit.is_tracing() or torch._C._functorch.peek_interpreter_stack() is not None


def gpu_kernels() -> ModuleType:
    """Return the `kernels.gpu` package, the only way in to the Triton kernels. Check `has_triton` first."""
    return importlib.import_module(".gpu", __package__)


def row_kernels(weight: Tensor) -> ModuleType:
    """Return the module whose `chosen_logits`, `query_gradients`, `row_gradients` and `update_rows` suit a table."""
    if weight.is_cuda and weight.dtype != torch.float64 and has_triton(weight.device):
        rows: ModuleType = gpu_kernels().rows
        return rows
    if weight.is_cpu and weight.dtype == torch.float32:
        return importlib.import_module(".cpu.rows", __package__)
    return reference
