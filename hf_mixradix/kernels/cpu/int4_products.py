"""The dot products of 16 four-bit rows with a few int8 queries.

Numba never uses a processor's byte products, so this is written as LLVM instructions: for AVX-512 VNNI, for AVX2, and
for any other processor. Each `_accumulate_*` takes 16 lanes of four weights and of four query values, one byte each,
and adds each lane's dot product to its int32 sum.
"""

import functools
from collections.abc import Callable

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.cpu import CPUContext
from numba.core.typing import Signature

from .llvm import (
    FLOATS,
    INT8,
    INT16,
    INT32,
    INTS,
    LANES,
    VECTOR,
    Lowering,
    Values,
    broadcast,
    call,
    intrinsic,
    pointer_into,
    shuffle,
)

# Chosen by hand.
ACCUMULATORS = 8
"""Separate sums, shared out among the queries. They let the processor overlap the products."""

COLUMNS_PER_LOOP = 32
"""The loop is unrolled over this many columns, so a row's width is padded to a multiple of it."""
COLUMNS_PER_WORD = 4
"""The columns that one instruction multiplies: one for each byte of a 32-bit word."""
_LOW_NIBBLES = 0x0F0F0F0F


def _accumulate_vnni(builder: ir.IRBuilder, sums: ir.Value, weights: ir.Value, query: ir.Value) -> ir.Value:
    return call(builder, "llvm.x86.avx512.vpdpbusd.512", INTS, sums, weights, query)


def _accumulate_avx2(builder: ir.IRBuilder, sums: ir.Value, weights: ir.Value, query: ir.Value) -> ir.Value:
    # A register has 256 bits, so it holds half of the lanes.
    int8s, int16s, int32s = ir.VectorType(INT8, 32), ir.VectorType(INT16, 16), ir.VectorType(INT32, 8)
    halves = []
    for lanes in (range(8), range(8, 16)):
        weight_bytes = builder.bitcast(shuffle(builder, weights, weights, lanes), int8s)
        query_bytes = builder.bitcast(shuffle(builder, query, query, lanes), int8s)
        pair_sums = call(builder, "llvm.x86.avx2.pmadd.ub.sw", int16s, weight_bytes, query_bytes)
        halves.append(call(builder, "llvm.x86.avx2.pmadd.wd", int32s, pair_sums, int16s(1)))
    return builder.add(sums, shuffle(builder, halves[0], halves[1], range(LANES)))


def _accumulate_portably(builder: ir.IRBuilder, sums: ir.Value, weights: ir.Value, query: ir.Value) -> ir.Value:
    int16s = ir.VectorType(INT16, 2 * LANES)
    weights = builder.bitcast(weights, int16s)
    query = builder.bitcast(query, int16s)

    # A shift to the left and back extends the sign of a number's low half.
    even_weights = builder.and_(weights, int16s(0x0F))
    even_query = builder.ashr(builder.shl(query, int16s(8)), int16s(8))
    even_products = builder.mul(even_weights, even_query)
    odd_weights = builder.lshr(weights, int16s(8))
    odd_query = builder.ashr(query, int16s(8))
    odd_products = builder.mul(odd_weights, odd_query)

    pair_sums = builder.bitcast(builder.add(even_products, odd_products), INTS)
    low_pairs = builder.ashr(builder.shl(pair_sums, INTS(16)), INTS(16))
    high_pairs = builder.ashr(pair_sums, INTS(16))
    return builder.add(sums, builder.add(low_pairs, high_pairs))


def _fastest_accumulate(context: CPUContext) -> Callable[..., ir.Value]:
    """Return the `_accumulate_*` for the processor that Numba is compiling for."""
    _, _, feature_list = context.codegen().magic_tuple()
    features = feature_list.split(",")
    if "+avx512vnni" in features:
        return _accumulate_vnni
    if "+avx2" in features:
        return _accumulate_avx2
    return _accumulate_portably


def _emit_loop(
    context: CPUContext, builder: ir.IRBuilder, tile: ir.Value, queries: Values, width: ir.Value
) -> list[ir.Value]:
    """Return a vector of products for each query, given pointers to the tile and to the queries."""
    accumulate = _fastest_accumulate(context)
    constant = width.type
    words_per_loop = COLUMNS_PER_LOOP // COLUMNS_PER_WORD
    sums_per_query = ACCUMULATORS // len(queries)
    sums = [[cgutils.alloca_once_value(builder, INTS(0)) for _ in range(sums_per_query)] for _ in queries]

    with cgutils.for_range(builder, builder.udiv(width, constant(COLUMNS_PER_LOOP))) as loop:
        for unrolled in range(words_per_loop):
            word = builder.add(builder.mul(loop.index, constant(words_per_loop)), constant(unrolled))
            # One word of a row goes with two of a query: first its low nibbles, and then its high ones.
            packed = builder.load(builder.gep(tile, [builder.lshr(word, constant(1))]), align=1)
            shift = 4 * (unrolled % 2)
            weights = builder.and_(builder.lshr(packed, INTS(shift)), INTS(_LOW_NIBBLES))
            for query, query_sums in zip(queries, sums, strict=True):
                query_word = builder.load(builder.gep(query, [word]), align=1)
                accumulator = query_sums[unrolled % sums_per_query]
                updated = accumulate(builder, builder.load(accumulator), weights, broadcast(builder, query_word))
                builder.store(updated, accumulator)

    totals = [functools.reduce(builder.add, map(builder.load, query_sums)) for query_sums in sums]
    return [builder.sitofp(total, FLOATS) for total in totals]


@intrinsic
def tile_products(
    typing_context: object, tiles: types.Array, tile: types.Integer, queries: types.Array, examples: types.UniTuple
) -> Lowering:
    """Return a tuple of vectors: the products of the 16 rows of `tiles[tile]` with each of a few queries.

    Args:
        tiles: uint8 `[tiles, width / 8, 16, 4]`. A row's four bytes hold eight columns: four in the low nibbles, and
            the next four in the high nibbles.
        queries: int8 `[examples, width]`.
        examples: A tuple of indices into `queries`.
    """

    def emit(context: CPUContext, builder: ir.IRBuilder, signature: Signature, args: Values) -> ir.Value:
        tiles_value, tile_value, queries_value, examples_value = args
        queries_shape = context.make_array(queries)(context, builder, queries_value).shape
        width = builder.extract_value(queries_shape, 1)
        bytes_per_column = width.type(LANES // 2)
        first_byte = builder.mul(builder.mul(tile_value, width), bytes_per_column)
        tile_pointer = pointer_into(context, builder, tiles, tiles_value, first_byte, INTS)
        query_pointers = [
            pointer_into(context, builder, queries, queries_value, builder.mul(example, width), INT32)
            for example in cgutils.unpack_tuple(builder, examples_value)
        ]
        products = _emit_loop(context, builder, tile_pointer, query_pointers, width)
        return context.make_tuple(builder, signature.return_type, products)

    result_type = types.UniTuple(VECTOR, len(examples))
    return result_type(tiles, types.intp, queries, types.UniTuple(types.intp, len(examples))), emit
