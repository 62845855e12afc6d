"""Triton kernels for CUDA GPUs. They are opt-in, and are reached only through `kernels.devices.gpu_kernels`."""

from . import rows
from .digits import LARGEST_LEVEL, Chain
from .search import GroupSearch

__all__ = ["LARGEST_LEVEL", "Chain", "GroupSearch", "rows"]
