"""Rows kept as one sign bit a weight, and their products with a query, by table lookups.

Four columns' signs are a *code* from 0 to 15. A query gets a table for each four columns, with its product for each
code, rounded to a byte. A row's product is the sum of its codes' entries, and one byte shuffle looks up 64 of them.
This is the *fast scan* of product quantisation.
"""

import functools
from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.cpu import CPUContext
from numba.core.typing import Signature
from numpy import float32
from torch import Tensor

from .compiling import Array, aligned, not_inlined
from .llvm import FLOATS, INT8, INT16, INTS, VECTOR, Lowering, Values, call, intrinsic, pointer_into, shuffle

COLUMNS_PER_CODE = 4
CODES = 2**COLUMNS_PER_CODE
BLOCK_COLUMNS = 32
BLOCK_BYTES = 64
"""A block is one vector register: the codes of 16 rows in 32 columns."""
_MAX_ENTRY = 127
_MAX_SUM = 2**16 - 1
"""Two entries are summed in a byte, and all of a row's in 16 bits."""

_BYTES = ir.VectorType(INT8, BLOCK_BYTES)
_PAIRS = ir.VectorType(INT16, BLOCK_BYTES // 2)
_CODE_SIGNS = np.array([[1 if code >> bit & 1 else -1 for code in range(CODES)] for bit in range(4)], float32)


def empty_signs(count: int, width: int) -> Array:
    """Return room for `count` tiles of 16 rows."""
    blocks = -(-width // BLOCK_COLUMNS)
    return aligned(count, blocks, BLOCK_BYTES, dtype=np.uint8)


def pack_signs(rows: Tensor, tiles: Array) -> None:
    """Write the signs of `[tiles, 16, width]` rows to `tiles`.

    A block's first four codes are in the low nibbles of its four quarters, and the others in the high nibbles. Within a
    quarter, the rows 0 to 7 have the even bytes, and the rows 8 to 15 the odd ones.
    """
    bits = F.pad((rows > 0).to(torch.uint8), (0, -rows.shape[2] % BLOCK_COLUMNS))
    codes = sum(bits[..., bit::COLUMNS_PER_CODE] << bit for bit in range(COLUMNS_PER_CODE))
    nibbles = torch.as_tensor(codes).view(len(rows), 2, 8, -1, 2, 4)  # [tiles, parity, row, block, nibble, quarter]
    packed = nibbles[..., 0, :] | nibbles[..., 1, :] << 4
    torch.from_numpy(tiles).copy_(packed.permute(0, 3, 4, 2, 1).flatten(2))


@not_inlined
def fill_lookup_tables(query: Array, tables: Array) -> tuple[float32, float32]:
    """Write the uint8 `[padded width / 4, 16]` tables of a query that is padded with zeros.

    Returns:
        A correction and a scale. The query's product with a row's signs is `(sign_products + correction) * scale`.
    """
    largest = float32(1e-30)
    for table in range(len(tables)):
        magnitude = float32(0)
        for bit in range(COLUMNS_PER_CODE):
            magnitude += abs(query[table * COLUMNS_PER_CODE + bit])
        largest = max(largest, magnitude)
    middle = float32(min(_MAX_ENTRY, _MAX_SUM // len(tables)) // 2)
    inverse_scale = middle / largest
    for table in range(len(tables)):
        first = table * COLUMNS_PER_CODE
        a = query[first] * inverse_scale
        b = query[first + 1] * inverse_scale
        c = query[first + 2] * inverse_scale
        d = query[first + 3] * inverse_scale
        for code in range(CODES):
            product = a * _CODE_SIGNS[0, code] + b * _CODE_SIGNS[1, code] + c * _CODE_SIGNS[2, code]
            tables[table, code] = np.int32(product + d * _CODE_SIGNS[3, code] + middle + float32(0.5))
    return -middle * float32(len(tables)), float32(1) / inverse_scale


# Each `_look_up_*` takes 64 codes, and four tables side by side: one for each quarter of the codes.


def _look_up_avx512(builder: ir.IRBuilder, tables: ir.Value, codes: ir.Value) -> ir.Value:
    return call(builder, "llvm.x86.avx512.pshuf.b.512", _BYTES, tables, codes)


def _look_up_avx2(builder: ir.IRBuilder, tables: ir.Value, codes: ir.Value) -> ir.Value:
    halves = []
    for half in (range(32), range(32, 64)):
        arguments = shuffle(builder, tables, tables, half), shuffle(builder, codes, codes, half)
        halves.append(call(builder, "llvm.x86.avx2.pshuf.b", ir.VectorType(INT8, 32), *arguments))
    return shuffle(builder, halves[0], halves[1], range(BLOCK_BYTES))


def _look_up_portably(builder: ir.IRBuilder, tables: ir.Value, codes: ir.Value) -> ir.Value:
    entries = _BYTES(0)
    for code in range(CODES):
        candidates = shuffle(builder, tables, tables, [byte - byte % CODES + code for byte in range(BLOCK_BYTES)])
        entries = builder.select(builder.icmp_unsigned("==", codes, _BYTES(code)), candidates, entries)
    return entries


def _fastest_look_up(context: CPUContext) -> Callable[..., ir.Value]:
    _, _, feature_list = context.codegen().magic_tuple()
    features = feature_list.split(",")
    if "+avx512bw" in features:
        return _look_up_avx512
    if "+avx2" in features:
        return _look_up_avx2
    return _look_up_portably


def _emit_loop(
    context: CPUContext, builder: ir.IRBuilder, tile: ir.Value, tables: ir.Value, blocks: ir.Value
) -> ir.Value:
    """Return the sum of each row's entries, given pointers to the tile and to the tables."""
    look_up = _fastest_look_up(context)
    pair_sums = cgutils.alloca_once_value(builder, _PAIRS(0))
    odd_sums = cgutils.alloca_once_value(builder, _PAIRS(0))
    with cgutils.for_range(builder, blocks) as loop:
        packed = builder.load(builder.gep(tile, [loop.index]), align=1)
        block_tables = builder.gep(tables, [builder.add(loop.index, loop.index)])
        low_tables = builder.load(block_tables, align=1)
        high_tables = builder.load(builder.gep(block_tables, [blocks.type(1)]), align=1)
        low = look_up(builder, low_tables, builder.and_(packed, _BYTES(CODES - 1)))
        high = look_up(builder, high_tables, builder.lshr(packed, _BYTES(COLUMNS_PER_CODE)))
        pairs = builder.bitcast(builder.add(low, high), _PAIRS)
        builder.store(builder.add(builder.load(pair_sums), pairs), pair_sums)
        builder.store(builder.add(builder.load(odd_sums), builder.lshr(pairs, _PAIRS(8))), odd_sums)

    # A pair is its even byte plus 256 times its odd one, so the even bytes need no sum of their own.
    odd = builder.load(odd_sums)
    even = builder.sub(builder.load(pair_sums), builder.shl(odd, _PAIRS(8)))
    quarters = [shuffle(builder, even, odd, [*range(at, at + 8), *range(at + 32, at + 40)]) for at in range(0, 32, 8)]
    return builder.sitofp(builder.zext(functools.reduce(builder.add, quarters), INTS), FLOATS)


@intrinsic
def sign_products(typing_context: object, tiles: types.Array, tile: types.Integer, tables: types.Array) -> Lowering:
    """Return a vector with the sum of the entries of `tables`, for each of the 16 rows of `tiles[tile]`."""

    def emit(context: CPUContext, builder: ir.IRBuilder, signature: Signature, args: Values) -> ir.Value:
        blocks = builder.extract_value(context.make_array(tiles)(context, builder, args[0]).shape, 1)
        first_byte = builder.mul(builder.mul(args[1], blocks), blocks.type(BLOCK_BYTES))
        tile_pointer = pointer_into(context, builder, tiles, args[0], first_byte, _BYTES)
        tables_pointer = pointer_into(context, builder, tables, args[2], blocks.type(0), _BYTES)
        return _emit_loop(context, builder, tile_pointer, tables_pointer, blocks)

    return VECTOR(tiles, types.intp, tables), emit
