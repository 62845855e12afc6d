"""Chooses between the torch, Numba and Triton kernels for a device."""

import functools
import logging
import os
from types import ModuleType
from typing import Protocol

import torch
from torch import Tensor

from . import reference

logger = logging.getLogger(__name__)

GPU_KERNELS = os.environ.get("HF_MIXRADIX_GPU_KERNELS", "0") == "1"
"""Whether a GPU uses the Triton kernels. If not, it runs plain torch."""
MIN_COMPUTE_CAPABILITY = (8, 0)


class RowKernels(Protocol):
    """A module of training kernels that touch only some rows of a table. `reference` documents each function."""

    def largest(self, values: Tensor, k: int) -> Tensor: ...

    def chosen_logits(self, queries: Tensor, weight: Tensor, bias: Tensor, ids: Tensor) -> Tensor: ...

    def query_gradients(self, weight: Tensor, ids: Tensor, grad: Tensor) -> Tensor: ...

    def row_gradients(
        self, queries: Tensor, rows: Tensor, grad: Tensor, count: int, sparse: bool
    ) -> tuple[Tensor, Tensor]: ...

    def update_rows(self, weights: Tensor, rows: Tensor | None, values: Tensor, step: reference.RowStep) -> None: ...


def row_kernels(weight: Tensor) -> RowKernels:
    """Return the fastest row kernels that support the device and dtype of `weight`."""
    if weight.is_cuda and weight.dtype != torch.float64 and has_triton(weight.device):
        return gpu_kernels().rows
    if weight.is_cpu and weight.dtype == torch.float32:
        from .cpu import rows  # Numba is slow to import.

        return rows
    return reference


def gpu_kernels() -> ModuleType:
    """Return the `kernels.gpu` package, the only way in to the Triton kernels. Check `has_triton` first."""
    from . import gpu  # Triton is optional.

    return gpu


@torch.compiler.assume_constant_result
def has_triton(device: torch.device) -> bool:
    """Whether the Triton kernels are enabled and can run on `device`."""
    if not GPU_KERNELS or device.type != "cuda":
        return False
    # Triton always launches on the current device.
    return device.index == torch.cuda.current_device() and _supports_triton(device.index)


@functools.cache
def _supports_triton(device_index: int) -> bool:
    if torch.version.hip or torch.cuda.get_device_capability(device_index) < MIN_COMPUTE_CAPABILITY:
        return False
    try:
        import triton

        triton.runtime.driver.active.get_current_target()
    except Exception as error:  # Triton is missing, or finds no C compiler to build its launcher with.
        logger.warning("Triton does not run here (%s), so the head uses plain torch, which is slower.", error)
        return False
    return True


def is_transformed() -> bool:
    """Whether `torch.jit.trace` or a `torch.func` transform is active. Neither can see inside a compiled kernel."""
    return torch.jit.is_tracing() or torch._C._functorch.peek_interpreter_stack() is not None
