"""What the Numba kernels share: compiling, reading tensors of any dtype, and threads."""

import ctypes
import math
import os
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import numba
import numpy as np
import torch
from numba.extending import overload
from numpy import float32
from torch import Tensor

Array = Any  # A NumPy array, which Numba types for itself.
MICROSECONDS_PER_THREAD = 100
"""Less work than this is not worth another thread."""

# Without reference counts, passing an array costs nothing. Wrappers for Python would only take time to compile.
_PART: dict[str, Any] = {"fastmath": {"reassoc", "contract"}, "error_model": "numpy", "_nrt": False}
_PART |= {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
_Task = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_in_parallel = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
"""Runs a task on torch's own OpenMP threads. They spin between operations, so threads of ours would wait for a core."""
_process = os.getpid()


def in_threads(kernel: Callable[..., None], parts: Sequence[Array], *shared: Any, microseconds: float) -> None:
    """Call `kernel(*parts, *shared)`, with the rows of `parts` dealt to as many threads as torch may use."""
    count = len(parts[0])
    threads = min(count, int(microseconds / MICROSECONDS_PER_THREAD), torch.get_num_threads())
    if threads < 2 or _in_parallel is None or os.getpid() != _process:  # OpenMP's threads do not survive a fork.
        return kernel(*parts, *shared)
    size, errors = -(-count // threads), []
    starts = iter(range(0, count, size))

    def task(_: object) -> None:
        try:
            for start in starts:
                kernel(*(part[start : start + size] for part in parts), *shared)
        except BaseException as error:
            errors.append(error)

    kernel(*(part[:0] for part in parts), *shared)  # Compiling needs more stack than those threads may have.
    _in_parallel(_Task(task), None, torch.get_num_threads(), 0)
    if errors:
        raise errors[0]


def view(tensor: Tensor) -> Array:
    """Share a tensor's memory. Numba has no 16-bit floats, so two integer types stand for them."""
    bits = {torch.bfloat16: torch.int16, torch.float16: torch.uint16}.get(tensor.dtype, tensor.dtype)
    # Unlike `numpy()`, this leaves the storage resizable, as FSDP needs it.
    array = np.from_dlpack(tensor.detach().contiguous().view(bits))
    if array.flags.writeable:
        return array
    interface = array.__array_interface__ | {"data": (array.ctypes.data, False)}  # Older NumPy makes it read-only.
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=array))


def inlined(function: Any) -> Any:
    """Compile a part of a kernel."""
    return numba.njit(function, forceinline=True, **_PART)


def called(function: Any) -> Any:
    """Compile a part of a kernel that is too large to copy to each place that uses it."""
    return numba.njit(function, **_PART)


def number(stored: Any) -> Any:
    """Return an entry of a `view` as a float32."""


@overload(number)
def _number_by_type(stored: Any) -> Any:
    def bfloat16(stored: Any) -> Any:
        return np.int32(stored << 16).view(float32)

    def float16(stored: Any) -> Any:
        return np.uint32((stored & 0x8000) << 16 | (stored & 0x7FFF) << 13).view(float32) * float32(2.0**112)

    def other(stored: Any) -> Any:
        return float32(stored)

    return {numba.int16: bfloat16, numba.uint16: float16}.get(stored, other)


@inlined
def dot(matrix: Array, row: int, vectors: Array, vector: int) -> float32:
    result = float32(0)
    for column in range(matrix.shape[1]):
        result += number(matrix[row, column]) * vectors[vector, column]
    return result


def compiled(function: Any, **options: Any) -> Any:
    """Compile on first use, and keep the result on disk for later processes."""
    try:
        return numba.njit(function, nogil=True, error_model="numpy", cache=True, **options)
    except RuntimeError:  # Neither the installation nor the user's cache folder can be written.
        return numba.njit(function, nogil=True, error_model="numpy", **options)


def lean(function: Any) -> Any:
    """Compile a kernel that allocates nothing. It is quicker to call, since it counts no references."""
    return compiled(function, _nrt=False, no_cfunc_wrapper=True)


def aligned(*shape: int, dtype: Any = float32) -> Array:
    """Return an empty array that starts on a cache line, since a vector across two is read half as fast."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.empty(size + 64, np.uint8)  # NumPy asks for huge pages, which make scattered reads cheaper.
    return memory[-memory.ctypes.data % 64 :][:size].view(dtype).reshape(shape)
