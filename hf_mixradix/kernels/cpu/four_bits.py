"""Symmetric quantisation of rows to four bits and of queries to eight, for fast approximate dot products.

A *tile* is 16 quantised rows, interleaved so that one vector operation serves them all. With `product` from
`tile_products`, `row @ query` is about `(product + correction) * row_scale * query_scale`.
"""

import math

import numpy as np
import torch
import torch.nn.functional as F
from numpy import float32
from torch import Tensor

from .compiling import Array, aligned, inlined, not_inlined
from .int4_products import COLUMNS_PER_LOOP, tile_products
from .simd import LANES, store

INT4_MAX = 7
INT8_MAX = 127
ZERO_POINT = 8
"""Added to each four-bit weight, since the processor multiplies unsigned bytes with signed ones."""
COLUMNS_PER_PACKED_WORD = 8
"""The four-bit weights in 32 bits."""
_SMALLEST_SCALE = 1e-30


def empty_tiles(count: int, width: int) -> Array:
    """Return room for `count` tiles, in the layout of `tile_products`."""
    padding = -width % COLUMNS_PER_LOOP
    return aligned(count, (width + padding) // COLUMNS_PER_PACKED_WORD, LANES, 4, dtype=np.uint8)


def quantise_rows(rows: Tensor, dtype: torch.dtype = torch.float32) -> tuple[Tensor, Tensor]:
    """Return `[..., width]` rows rounded to integers from -7 to 7, still as floats, and `[...]` scales in `dtype`."""
    scales = (rows.abs().amax(-1) / INT4_MAX).to(dtype)
    quantised = (rows / scales.clamp_min(_SMALLEST_SCALE).unsqueeze(-1)).round_()
    return quantised, scales


def pack(quantised: Tensor, tiles: Array) -> None:
    """Write `[16 * len(tiles), width]` quantised rows to `tiles`."""
    padding = -quantised.shape[1] % COLUMNS_PER_LOOP
    unsigned = F.pad(quantised.to(torch.int8) + ZERO_POINT, (0, padding))
    words = unsigned.view(torch.int32)  # Four columns each.
    packed = words[:, ::2] | words[:, 1::2] << 4  # Eight columns each.
    interleaved = packed.unflatten(0, (-1, LANES)).mT  # [tiles, width / 8, 16]
    torch.from_numpy(tiles).view(torch.int32).squeeze(3).copy_(interleaved)


@inlined
def quantise_query(query: Array, out: Array) -> tuple[float32, float32, float32]:
    """Write a `[width]` query to the int8 `[padded width]` array `out`.

    Returns:
        Its scale; the correction that removes the rows' zero point from a product; and its norm.
    """
    largest_bits = np.int32(0)
    squared_norm = float32(0)
    for column in range(len(query)):
        # Floats of one sign are ordered as their bits are, and a maximum of integers vectorises.
        largest_bits = max(largest_bits, float32(abs(query[column])).view(np.int32))
        squared_norm += query[column] * query[column]
    largest = np.int32(largest_bits).view(float32)
    scale = max(largest, float32(_SMALLEST_SCALE)) / float32(INT8_MAX)

    inverse_scale = float32(1) / scale
    quantised_sum = np.int32(0)
    for column in range(len(query)):
        out[column] = np.int8(np.rint(query[column] * inverse_scale))
        quantised_sum = np.int32(quantised_sum + out[column])
    for column in range(len(query), len(out)):
        out[column] = 0
    return scale, float32(-ZERO_POINT * quantised_sum), float32(math.sqrt(squared_norm))


@not_inlined
def multiply_tile(tiles: Array, tile: int, queries: Array, examples: Array, out: Array) -> None:
    """Write the products of `tiles[tile]` with `queries[examples]` to `[len(examples), 16]` `out`."""
    # Four queries at a time share the work of unpacking the tile.
    in_fours = len(examples) // 4 * 4
    for i in range(0, in_fours, 4):
        four_examples = (examples[i], examples[i + 1], examples[i + 2], examples[i + 3])
        products = tile_products(tiles, tile, queries, four_examples)
        store(out, i * LANES, products[0])
        store(out, (i + 1) * LANES, products[1])
        store(out, (i + 2) * LANES, products[2])
        store(out, (i + 3) * LANES, products[3])
    for i in range(in_fours, len(examples)):
        store(out, i * LANES, tile_products(tiles, tile, queries, (examples[i],))[0])
