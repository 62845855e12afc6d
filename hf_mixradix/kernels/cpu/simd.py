"""Vectors of 16 floats for Numba, and the product of 16 four-bit rows with some queries.

Numba vectorises only long loops, and never uses a processor's byte products. These few operations are therefore
written as LLVM instructions, which LLVM fits to whatever registers the processor has.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.extending import models, overload, register_model

from ..reference import NO_LABEL

intrinsic: Any = extending.intrinsic  # Its own annotations count the typing context as an argument.

LANES = 16
STEP = 32
"""A row's width is padded to a multiple of this."""

_I1, _I8, _I16, _I32, _I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
_FLOATS, _WORDS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(_I32, LANES)
_STRICT = ("contract",)
"""Numba lets LLVM reorder any operation that has no flags of its own."""
_FAST = ("contract", "reassoc", "nnan", "nsz")


class _Vector(types.Type):
    pass


_vector = _Vector("vector16")


@register_model(_Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _FLOATS)


def _call(builder: Any, name: str, result: Any, *args: Any, **options: Any) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args, **options)


def _shuffled(builder: Any, first: Any, second: Any, lanes: Any) -> Any:
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(_I32, len(lanes)), list(lanes)))


def _repeated(builder: Any, value: Any) -> Any:
    one = builder.insert_element(ir.Constant(ir.VectorType(value.type, 1), None), value, _I32(0))
    return _shuffled(builder, one, one, [0] * LANES)


def _spread(builder: Any, value: Any) -> Any:
    return value if isinstance(value.type, ir.VectorType) else _repeated(builder, value)


def _operand(given: Any) -> Any:
    return _vector if given == _vector else types.float32


def _pointer(context: Any, builder: Any, array_type: Any, array: Any, index: Any, pointee: Any) -> Any:
    data = context.make_array(array_type)(context, builder, array).data
    return builder.bitcast(builder.gep(data, [index]), pointee.as_pointer())


@intrinsic
def load(typing: Any, array: Any, index: Any) -> Any:
    """Return 16 entries of a contiguous float32 array, from the flat `index` on."""

    def code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_pointer(context, builder, array, args[0], args[1], _FLOATS), align=4)

    return _vector(array, types.intp), code


@intrinsic
def load_bytes(typing: Any, array: Any, index: Any) -> Any:
    """Do `load` for an int8 array."""

    def code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        place = _pointer(context, builder, array, args[0], args[1], ir.VectorType(_I8, LANES))
        return builder.sitofp(builder.load(place, align=1), _FLOATS)

    return _vector(array, types.intp), code


@intrinsic
def load_halves(typing: Any, array: Any, index: Any) -> Any:
    """Return the 16 bfloat16 numbers that lie in 8 entries of a float32 array."""

    def code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        place = _pointer(context, builder, array, args[0], args[1], ir.VectorType(_I16, LANES))
        return builder.bitcast(builder.shl(builder.zext(builder.load(place, align=2), _WORDS), _WORDS(16)), _FLOATS)

    return _vector(array, types.intp), code


@intrinsic
def store(typing: Any, array: Any, index: Any, vector: Any) -> Any:
    """Write a vector where `load` would read it."""

    def code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[2], _pointer(context, builder, array, args[0], args[1], _FLOATS), align=4)

    return types.none(array, types.intp, _vector), code


@intrinsic
def prefetch(typing: Any, array: Any, index: Any) -> Any:
    """Ask for the cache line of an array's flat `index`. An index out of bounds does no harm."""

    def code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        place = _pointer(context, builder, array, args[0], args[1], _I8)
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), place, _I32(0), _I32(3), _I32(1))

    return types.none(array, types.intp), code


@intrinsic
def largest(typing: Any, vector: Any) -> Any:
    def code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _call(builder, "llvm.vector.reduce.fmax.v16f32", ir.FloatType(), *args, fastmath=_FAST)

    return types.float32(_vector), code


@intrinsic
def total(typing: Any, vector: Any) -> Any:
    def code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _call(
            builder, "llvm.vector.reduce.fadd.v16f32", ir.FloatType(), ir.FloatType()(0), *args, fastmath=_FAST
        )

    return types.float32(_vector), code


@intrinsic
def above(typing: Any, vector: Any, bar: Any) -> Any:
    """Return the lanes that exceed a number or another vector, as the bits of an integer."""

    def code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.zext(builder.bitcast(builder.fcmp_ordered(">", args[0], _spread(builder, args[1])), _I16), _I64)

    return types.int64(_vector, _operand(bar)), code


@intrinsic
def only(typing: Any, vector: Any, bits: Any) -> Any:
    """Return a vector with `NO_LABEL` in the lanes whose bits are not set."""

    def code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kept = builder.bitcast(builder.trunc(args[1], _I16), ir.VectorType(_I1, LANES))
        return builder.select(kept, args[0], _FLOATS(NO_LABEL))

    return _vector(_vector, types.int64), code


@intrinsic
def first_bit(typing: Any, bits: Any) -> Any:
    return types.int64(types.int64), lambda context, builder, signature, args: builder.cttz(args[0], _I1(0))


@intrinsic
def count_bits(typing: Any, bits: Any) -> Any:
    return types.int64(types.int64), lambda context, builder, signature, args: builder.ctpop(args[0])


@intrinsic
def exp(typing: Any, vector: Any) -> Any:
    """Return e^x, within a few millionths, for x clamped between -60 and 0. NaN stays NaN."""

    def code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        x = builder.select(builder.fcmp_ordered("<", args[0], _FLOATS(-60)), _FLOATS(-60), args[0])
        x = builder.fmul(
            builder.select(builder.fcmp_ordered(">", x, _FLOATS(0)), _FLOATS(0), x), _FLOATS(1 / math.log(2))
        )
        # Adding this rounds x to a whole number, and leaves that in the low bits as a float's exponent.
        rounder = _FLOATS(1.5 * 2**23 + 127)
        whole = builder.fadd(x, rounder, flags=_STRICT)
        rest, series = (
            builder.fsub(x, builder.fsub(whole, rounder, flags=_STRICT), flags=_STRICT),
            _FLOATS(math.log(2) ** 5 / 120),
        )
        for power in range(4, -1, -1):
            term = _FLOATS(math.log(2) ** power / math.factorial(power))
            series = _call(builder, "llvm.fmuladd.v16f32", _FLOATS, series, rest, term)
        return builder.fmul(series, builder.bitcast(builder.shl(builder.bitcast(whole, _WORDS), _WORDS(23)), _FLOATS))

    return _vector(_vector), code


def _define(function: Callable[..., Any], instruction: Callable[..., Any]) -> None:
    """Let `function` take a vector, and another vector or a number."""

    @intrinsic
    def apply(typing: Any, first: Any, second: Any) -> Any:
        def code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return instruction(builder, args[0], _spread(builder, args[1]))

        return _vector(_vector, _operand(second)), code

    overload(function)(lambda first, second: (lambda first, second: apply(first, second)) if first == _vector else None)


_define(operator.add, lambda builder, a, b: builder.fadd(a, b, flags=_STRICT))
_define(operator.sub, lambda builder, a, b: builder.fsub(a, b, flags=_STRICT))
_define(operator.mul, lambda builder, a, b: builder.fmul(a, b, flags=_STRICT))
_define(max, lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b))


def _with_vnni(builder: Any, sums: Any, nibbles: Any, query: Any) -> Any:
    return _call(builder, "llvm.x86.avx512.vpdpbusd.512", _WORDS, sums, nibbles, query)


def _with_avx2(builder: Any, sums: Any, nibbles: Any, query: Any) -> Any:
    halves, shorts = [], ir.VectorType(_I16, 16)
    for lanes in (range(8), range(8, 16)):
        pair = (builder.bitcast(_shuffled(builder, v, v, lanes), ir.VectorType(_I8, 32)) for v in (nibbles, query))
        pairs = _call(builder, "llvm.x86.avx2.pmadd.ub.sw", shorts, *pair)
        halves.append(_call(builder, "llvm.x86.avx2.pmadd.wd", ir.VectorType(_I32, 8), pairs, shorts(1)))
    return builder.add(sums, _shuffled(builder, halves[0], halves[1], range(LANES)))


def _portably(builder: Any, sums: Any, nibbles: Any, query: Any) -> Any:
    shorts = ir.VectorType(_I16, 2 * LANES)
    nibbles, query, eight = builder.bitcast(nibbles, shorts), builder.bitcast(query, shorts), shorts(8)
    even = builder.mul(builder.and_(nibbles, shorts(15)), builder.ashr(builder.shl(query, eight), eight))
    odd = builder.mul(builder.lshr(nibbles, eight), builder.ashr(query, eight))
    pairs, sixteen = builder.bitcast(builder.add(even, odd), _WORDS), _WORDS(16)
    return builder.add(
        sums, builder.add(builder.ashr(builder.shl(pairs, sixteen), sixteen), builder.ashr(pairs, sixteen))
    )


@intrinsic
def products(typing: Any, codes: Any, tile: Any, queries: Any, examples: Any) -> Any:
    """Return the products of a tile's 16 rows with the query of each of a tuple of examples.

    Args:
        codes: uint8 `[tiles, width / 8, 16, 4]`. A row's four bytes hold eight columns: four in the low halves, and
            the next four in the high halves.
        queries: int8 `[examples, width]`.
    """

    def code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        features = context.codegen().magic_tuple()[2].split(",")
        add = _with_vnni if "+avx512vnni" in features else _with_avx2 if "+avx2" in features else _portably
        width = builder.extract_value(context.make_array(queries)(context, builder, args[2]).shape, 1)
        first_byte = builder.mul(builder.mul(args[1], width), width.type(LANES // 2))
        rows = _pointer(context, builder, codes, args[0], first_byte, _WORDS)
        starts = [builder.mul(example, width) for example in cgutils.unpack_tuple(builder, args[3])]
        inputs = [_pointer(context, builder, queries, args[2], start, _I32) for start in starts]
        # Separate sums let the processor overlap the products.
        sums = [[cgutils.alloca_once_value(builder, _WORDS(0)) for _ in range(8 // len(inputs))] for _ in inputs]
        with cgutils.for_range(builder, builder.udiv(width, width.type(STEP))) as loop:
            for part in range(STEP // 4):
                word = builder.add(builder.mul(loop.index, width.type(STEP // 4)), width.type(part))
                both = builder.load(builder.gep(rows, [builder.lshr(word, width.type(1))]), align=1)
                nibbles = builder.and_(builder.lshr(both, _WORDS(part % 2 * 4)), _WORDS(0x0F0F0F0F))
                for query, own in zip(inputs, sums, strict=True):
                    columns, partial = builder.load(builder.gep(query, [word]), align=1), own[part % len(own)]
                    builder.store(add(builder, builder.load(partial), nibbles, _repeated(builder, columns)), partial)
        totals = [builder.sitofp(functools.reduce(builder.add, map(builder.load, own)), _FLOATS) for own in sums]
        return context.make_tuple(builder, signature.return_type, totals)

    return types.UniTuple(_vector, len(examples))(
        codes, types.intp, queries, types.UniTuple(types.intp, len(examples))
    ), code
