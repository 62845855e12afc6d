"""Rows in four bits and queries in eight, whose products a processor finds quickly and roughly."""

import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy import float32
from torch import Tensor

from .compiling import Array, aligned, called, inlined
from .simd import LANES, STEP, products, store


def new_tiles(count: int, width: int) -> Array:
    """Return room for `count` tiles of 16 rows."""
    return aligned(count, -(-width // STEP) * STEP // 8, LANES, 4, dtype=np.uint8)


def rounded(rows: Tensor, dtype: torch.dtype = torch.float32) -> tuple[Tensor, Tensor]:
    """Return `[..., width]` rows as whole numbers from -7 to 7, and the step of each, in `dtype`."""
    steps = (rows.abs().amax(-1) / 7).to(dtype)
    return (rows / steps.clamp_min(1e-30).unsqueeze(-1)).round_(), steps


def pack(whole: Tensor, tiles: Array) -> None:
    """Write `[16 * tiles, width]` whole numbers in the layout of `simd.products`, each raised by 8."""
    nibbles = F.pad(whole.to(torch.int8) + 8, (0, -whole.shape[1] % STEP)).view(torch.int32)
    words = nibbles[:, ::2] | nibbles[:, 1::2] << 4
    torch.from_numpy(tiles).view(torch.int32).squeeze(3).copy_(words.unflatten(0, (-1, LANES)).mT)


@inlined
def round_query(values: Array, query: Array) -> tuple[float32, float32, float32]:
    """Write `[width]` values as the int8 `query`. Return its step, the sum that undoes the rows' 8, and its length."""
    bits, squares, whole = np.int32(0), float32(0), np.int32(0)
    for column in range(len(values)):
        # Floats of one sign are ordered as their bits are, and a maximum of integers vectorises.
        bits = max(bits, float32(abs(values[column])).view(np.int32))
        squares += values[column] * values[column]
    step = max(np.int32(bits).view(float32), float32(1e-30)) / float32(127)
    factor = float32(1) / step
    for column in range(len(values)):
        query[column] = np.int8(np.rint(values[column] * factor))
        whole = np.int32(whole + query[column])
    for column in range(len(values), len(query)):
        query[column] = 0
    return step, float32(-8 * whole), float32(math.sqrt(squares))


@called
def multiply_tile(codes: Array, tile: int, queries: Array, examples: Any, out: Array) -> None:
    """Write a tile's products with some examples' queries to the rows of `[examples, 16]` `out`."""
    fours = len(examples) // 4 * 4
    for i in range(0, fours, 4):
        found = products(codes, tile, queries, (examples[i], examples[i + 1], examples[i + 2], examples[i + 3]))
        store(out, i * LANES, found[0])
        store(out, (i + 1) * LANES, found[1])
        store(out, (i + 2) * LANES, found[2])
        store(out, (i + 3) * LANES, found[3])
    for i in range(fours, len(examples)):
        store(out, i * LANES, products(codes, tile, queries, (examples[i],))[0])
