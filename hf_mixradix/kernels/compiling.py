"""What the Numba kernels share: compiling, reading tensors of any dtype, and threads."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numba
import numpy as np
import torch
from numba.extending import overload
from numpy import float32
from torch import Tensor

Array = Any  # A NumPy array, which Numba types for itself.
MICROSECONDS_PER_THREAD = 400
"""Less work than this is not worth starting a thread for."""


def in_threads(kernel: Callable[..., None], parts: Sequence[Array], *shared: Any, microseconds: float) -> None:
    """Call `kernel(*parts, *shared)`, with the rows of `parts` dealt to as many threads as torch may use."""
    threads = min(len(parts[0]), int(microseconds / MICROSECONDS_PER_THREAD), torch.get_num_threads())
    if threads < 2:
        return kernel(*parts, *shared)
    # Threads that last one call are safe beside forks, and beside other callers.
    own, *others = zip(*(np.array_split(part, threads) for part in parts), strict=True)
    with ThreadPoolExecutor(threads - 1) as pool:
        jobs = [pool.submit(kernel, *share, *shared) for share in others]
        kernel(*own, *shared)
    for job in jobs:
        job.result()


def view(tensor: Tensor) -> Array:
    """Share a tensor's memory. Numba has no 16-bit floats, so two integer types stand for them."""
    bits = {torch.bfloat16: torch.int16, torch.float16: torch.uint16}.get(tensor.dtype, tensor.dtype)
    # Unlike `numpy()`, this leaves the storage resizable, as FSDP needs it.
    return np.from_dlpack(tensor.detach().contiguous().view(bits))


def inlined(function: Any) -> Any:
    """Compile a part of a kernel."""
    # Without reference counts, passing an array costs nothing.
    options: dict[str, Any] = {"fastmath": {"reassoc", "contract"}, "error_model": "numpy", "_nrt": False}
    return numba.njit(function, forceinline=True, **options)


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


def compiled(function: Any) -> Any:
    """Compile on first use, and keep the result on disk for later processes."""
    try:
        return numba.njit(function, nogil=True, error_model="numpy", cache=True)
    except RuntimeError:  # Neither the installation nor the user's cache folder can be written.
        return numba.njit(function, nogil=True, error_model="numpy")
