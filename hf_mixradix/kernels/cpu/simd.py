"""SIMD vectors of 16 floats for Numba kernels.

Numba vectorises only long loops. These few operations are therefore written as LLVM instructions, which LLVM fits to
whatever registers the processor has. A kernel calls them without their first argument, Numba's typing context. Vectors
also take `+`, `-`, `*` and `max`, with a vector or a number on the right.

A *lane mask* is an integer whose bit i stands for lane i.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core.base import BaseContext
from numba.core.typing import Signature
from numba.extending import overload

from ..reference import NO_LABEL
from .llvm import (
    FLOATS,
    INT1,
    INT8,
    INT16,
    INT32,
    INT64,
    INTS,
    LANES,
    VECTOR,
    Lowering,
    Values,
    broadcast,
    call,
    intrinsic,
    pointer_into,
)

Vector = Any
"""16 float32 numbers. It exists only inside a kernel."""

_IN_ORDER = ("contract",)
"""Flags that keep operations in order. Numba lets LLVM reorder any operation that has no flags of its own."""
_ANY_ORDER = ("contract", "reassoc", "nnan", "nsz")

_EXP_LOWEST_INPUT = -60
_EXP_DEGREE = 5
_MANTISSA_BITS = 23
_EXPONENT_BIAS = 127


def _vector_or_float(operand: types.Type) -> types.Type:
    return VECTOR if operand == VECTOR else types.float32


@intrinsic
def load(typing_context: object, array: types.Array, index: types.Integer) -> Lowering:
    """Return 16 entries of a contiguous float32 array, from the flat `index` on."""

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Values) -> ir.Value:
        address = pointer_into(context, builder, array, args[0], args[1], FLOATS)
        return builder.load(address, align=4)

    return VECTOR(array, types.intp), emit


@intrinsic
def load_int8(typing_context: object, array: types.Array, index: types.Integer) -> Lowering:
    """Like `load`, for an int8 array."""

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Values) -> ir.Value:
        address = pointer_into(context, builder, array, args[0], args[1], ir.VectorType(INT8, LANES))
        return builder.sitofp(builder.load(address, align=1), FLOATS)

    return VECTOR(array, types.intp), emit


@intrinsic
def load_bfloat16(typing_context: object, array: types.Array, index: types.Integer) -> Lowering:
    """Return the 16 bfloat16 numbers that lie in 8 entries of a float32 array, from the flat `index` on."""

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Values) -> ir.Value:
        address = pointer_into(context, builder, array, args[0], args[1], ir.VectorType(INT16, LANES))
        bits = builder.zext(builder.load(address, align=2), INTS)
        return builder.bitcast(builder.shl(bits, INTS(16)), FLOATS)

    return VECTOR(array, types.intp), emit


@intrinsic
def store(typing_context: object, array: types.Array, index: types.Integer, vector: types.Type) -> Lowering:
    """Write a vector where `load` would read it."""

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Values) -> None:
        address = pointer_into(context, builder, array, args[0], args[1], FLOATS)
        builder.store(args[2], address, align=4)

    return types.none(array, types.intp, VECTOR), emit


@intrinsic
def prefetch(typing_context: object, array: types.Array, index: types.Integer) -> Lowering:
    """Ask for the cache line of an array's flat `index`. An index out of bounds does no harm."""

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Values) -> None:
        address = pointer_into(context, builder, array, args[0], args[1], INT8)
        for_reading = INT32(0)
        highest_locality = INT32(3)
        data_cache = INT32(1)
        call(builder, "llvm.prefetch.p0", ir.VoidType(), address, for_reading, highest_locality, data_cache)

    return types.none(array, types.intp), emit


@intrinsic
def total(typing_context: object, vector: types.Type) -> Lowering:
    """Return the sum of a vector's lanes."""

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Values) -> ir.Value:
        scalar = ir.FloatType()
        return call(builder, "llvm.vector.reduce.fadd.v16f32", scalar, scalar(0), args[0], fastmath=_ANY_ORDER)

    return types.float32(VECTOR), emit


@intrinsic
def above(typing_context: object, vector: types.Type, threshold: types.Type) -> Lowering:
    """Return the lane mask of `vector > threshold`, for a number or another vector."""

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Values) -> ir.Value:
        is_above = builder.fcmp_ordered(">", args[0], broadcast(builder, args[1]))
        return builder.zext(builder.bitcast(is_above, INT16), INT64)

    return types.int64(VECTOR, _vector_or_float(threshold)), emit


@intrinsic
def keep_lanes(typing_context: object, vector: types.Type, lane_mask: types.Integer) -> Lowering:
    """Return a vector with `NO_LABEL` in the lanes that are not in the mask."""

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Values) -> ir.Value:
        is_kept = builder.bitcast(builder.trunc(args[1], INT16), ir.VectorType(INT1, LANES))
        return builder.select(is_kept, args[0], FLOATS(NO_LABEL))

    return VECTOR(VECTOR, types.int64), emit


@intrinsic
def first_bit(typing_context: object, lane_mask: types.Integer) -> Lowering:
    """Return the lowest lane in a mask. `mask &= mask - 1` then removes it."""

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Values) -> ir.Value:
        return builder.cttz(args[0], INT1(0))

    return types.int64(types.int64), emit


@intrinsic
def count_bits(typing_context: object, lane_mask: types.Integer) -> Lowering:
    """Return how many lanes are in a mask."""

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Values) -> ir.Value:
        return builder.ctpop(args[0])

    return types.int64(types.int64), emit


@intrinsic
def exp(typing_context: object, vector: types.Type) -> Lowering:
    """Return e^x, within a few millionths, for x clamped between -60 and 0. NaN stays NaN."""

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Values) -> ir.Value:
        x = args[0]
        lowest, highest = FLOATS(_EXP_LOWEST_INPUT), FLOATS(0)
        x = builder.select(builder.fcmp_ordered("<", x, lowest), lowest, x)
        x = builder.select(builder.fcmp_ordered(">", x, highest), highest, x)

        # e^x = 2^power = 2^integer * 2^fraction.
        power = builder.fmul(x, FLOATS(1 / math.log(2)))
        # Adding this rounds the power to an integer, and leaves that in the low bits as a float's biased exponent.
        rounder = FLOATS(1.5 * 2**_MANTISSA_BITS + _EXPONENT_BIAS)
        shifted = builder.fadd(power, rounder, flags=_IN_ORDER)
        integer = builder.fsub(shifted, rounder, flags=_IN_ORDER)
        fraction = builder.fsub(power, integer, flags=_IN_ORDER)

        # The Taylor series of 2^fraction, by Horner's rule.
        coefficients = [math.log(2) ** degree / math.factorial(degree) for degree in range(_EXP_DEGREE, -1, -1)]
        series = FLOATS(coefficients[0])
        for coefficient in coefficients[1:]:
            series = call(builder, "llvm.fmuladd.v16f32", FLOATS, series, fraction, FLOATS(coefficient))

        exponent_bits = builder.shl(builder.bitcast(shifted, INTS), INTS(_MANTISSA_BITS))
        return builder.fmul(series, builder.bitcast(exponent_bits, FLOATS))

    return VECTOR(VECTOR), emit


def _overload_for_vectors(function: Callable[..., object], instruction: Callable[..., ir.Value]) -> None:
    """Let a binary `function` take a vector, and another vector or a number."""

    @intrinsic
    def apply(typing_context: object, first: types.Type, second: types.Type) -> Lowering:
        def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Values) -> ir.Value:
            return instruction(builder, args[0], broadcast(builder, args[1]))

        return VECTOR(VECTOR, _vector_or_float(second)), emit

    @overload(function)
    def select_implementation(first: object, second: object) -> Callable[..., Vector] | None:
        def implementation(first: object, second: object) -> Vector:
            return apply(first, second)

        return implementation if first == VECTOR else None


_overload_for_vectors(operator.add, lambda builder, a, b: builder.fadd(a, b, flags=_IN_ORDER))
_overload_for_vectors(operator.sub, lambda builder, a, b: builder.fsub(a, b, flags=_IN_ORDER))
_overload_for_vectors(operator.mul, lambda builder, a, b: builder.fmul(a, b, flags=_IN_ORDER))
_overload_for_vectors(max, lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b))
