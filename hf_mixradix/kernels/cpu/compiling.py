"""What the Numba kernels share: decorators that compile them, views of tensors, and threads."""

import ctypes
import math
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import numba
import numpy as np
import torch
from numba.extending import overload
from numpy import float32
from numpy.typing import DTypeLike
from torch import Tensor

from ..forking import openmp
from .cache import KernelCache

# Chosen by hand.
MICROSECONDS_PER_THREAD = 100
"""Less work than this is not worth another thread."""

CACHE_LINE = 64
"""In bytes."""

Array = Any
"""A NumPy array. Numba compiles a kernel for each dtype that it is given, under rules that mypy does not know."""
Kernel = Any
"""A function that Numba compiles on first use."""

_HELPER_OPTIONS: dict[str, Any] = {
    "fastmath": {"reassoc", "contract"},
    "error_model": "numpy",
    # Without reference counts, passing an array costs nothing.
    "_nrt": False,
    # Only kernels call a helper, so wrappers for Python would just take time to compile.
    "no_cpython_wrapper": True,
    "no_cfunc_wrapper": True,
}
_BIT_PATTERN_DTYPES = {torch.bfloat16: torch.int16, torch.float16: torch.uint16}
"""Numba has no 16-bit floats, so these integer types stand for them."""

_OpenMPTask = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_openmp_parallel = getattr(openmp, "GOMP_parallel", None)
"""Runs a task on torch's own OpenMP threads. They spin between operations, so threads of ours would wait for a core."""


def compiled(function: Callable[..., object], **options: Any) -> Kernel:
    """Compile a kernel that Python calls, and cache it on disk for later processes."""
    kernel: Kernel = numba.njit(function, nogil=True, error_model="numpy", **options)
    kernel._cache = KernelCache(function)
    return kernel


def lean(function: Callable[..., object]) -> Kernel:
    """Like `compiled`, for a kernel that allocates nothing. It is quicker to call, since it counts no references."""
    return compiled(function, _nrt=False, no_cfunc_wrapper=True)


def inlined(function: Callable[..., object]) -> Kernel:
    """Compile a helper that only kernels call, and inline it there. It cannot allocate."""
    return numba.njit(function, forceinline=True, **_HELPER_OPTIONS)


def not_inlined(function: Callable[..., object]) -> Kernel:
    """Like `inlined`, for a helper that is too large to copy to each place that uses it."""
    return numba.njit(function, **_HELPER_OPTIONS)


def in_threads(kernel: Callable[..., None], parts: Sequence[Array], *shared: Any, microseconds: float) -> None:
    """Call `kernel(*parts, *shared)`, on as many threads as torch may use and the work is worth.

    Args:
        parts: Arrays of one length, which are split between the threads along their first axis.
        shared: Arguments that every thread gets whole.
        microseconds: Roughly how long one thread would take.
    """
    count = len(parts[0])
    threads = min(count, int(microseconds / MICROSECONDS_PER_THREAD), torch.get_num_threads())
    if threads < 2 or _openmp_parallel is None:
        kernel(*parts, *shared)
        return

    chunk_size = math.ceil(count / threads)
    starts = iter(range(0, count, chunk_size))  # The threads share this iterator, so each chunk is taken once.
    errors = []

    def run_chunks(_: object) -> None:
        try:
            for start in starts:
                chunks = [part[start : start + chunk_size] for part in parts]
                kernel(*chunks, *shared)
        except BaseException as error:
            errors.append(error)

    # An empty call compiles the kernel here, since compiling needs more stack than OpenMP's threads may have.
    empty_chunks = [part[:0] for part in parts]
    kernel(*empty_chunks, *shared)
    _openmp_parallel(_OpenMPTask(run_chunks), None, torch.get_num_threads(), 0)
    if errors:
        raise errors[0]


def view(tensor: Tensor) -> Array:
    """Return an array that shares a contiguous tensor's memory. Read 16-bit floats from it with `as_float32`."""
    dtype = _BIT_PATTERN_DTYPES.get(tensor.dtype, tensor.dtype)
    # Unlike `numpy()`, this leaves the storage resizable, as FSDP needs it.
    array = np.from_dlpack(tensor.detach().contiguous().view(dtype))
    if array.flags.writeable:
        return array
    # Older NumPy makes the array read-only.
    writable_interface = array.__array_interface__ | {"data": (array.ctypes.data, False)}
    return np.asarray(SimpleNamespace(__array_interface__=writable_interface, owner=array))


def aligned(*shape: int, dtype: DTypeLike = float32) -> Array:
    """Return an empty array that starts on a cache line, since a vector across two is read half as fast."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.empty(size + CACHE_LINE, np.uint8)  # NumPy asks for huge pages, which make scattered reads cheaper.
    start = -memory.ctypes.data % CACHE_LINE
    return memory[start : start + size].view(dtype).reshape(shape)


def as_float32(stored: float) -> float32:
    """Return an entry of a `view` as a float32."""
    raise TypeError("only a kernel can call this")


@overload(as_float32)
def _as_float32_by_type(stored: Any) -> Callable[..., float32]:
    # Numba wants the same annotation on `stored` here, where it is a type, and below, where it is a value.
    def from_bfloat16(stored: Any) -> float32:
        return np.int32(stored << 16).view(float32)

    def from_float16(stored: Any) -> float32:
        sign = (stored & 0x8000) << 16
        exponent_and_mantissa = (stored & 0x7FFF) << 13
        # The factor turns float16's exponent bias, 15, into float32's, 127.
        return np.uint32(sign | exponent_and_mantissa).view(float32) * float32(2.0**112)

    def from_other(stored: Any) -> float32:
        return float32(stored)

    if stored == numba.int16:
        return from_bfloat16
    if stored == numba.uint16:
        return from_float16
    return from_other


@inlined
def dot(matrix: Array, row: int, vectors: Array, vector: int) -> float32:
    """Return `matrix[row] @ vectors[vector]`, for a `view` of any dtype and float32 vectors."""
    result = float32(0)
    for column in range(matrix.shape[1]):
        result += as_float32(matrix[row, column]) * vectors[vector, column]
    return result
