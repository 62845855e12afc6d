"""Vectors of 16 floats for Numba, and the product of 16 four-bit rows with a query.

Numba vectorises only long loops, and never uses a processor's byte products. These few operations are therefore
written as LLVM instructions, which LLVM fits to whatever registers the processor has.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.extending import models, overload, register_model

intrinsic: Any = extending.intrinsic  # Its own annotations count the typing context as an argument.

LANES = 16
STEP = 32
"""A row's width is padded to a multiple of this."""

_I8, _I16, _I32 = (ir.IntType(bits) for bits in (8, 16, 32))
_FLOATS, _WORDS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(_I32, LANES)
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


def _define(function: Callable[..., Any], instruction: Callable[..., Any]) -> None:
    """Let `function` take a vector, and another vector or a number."""

    @intrinsic
    def apply(typing: Any, first: Any, second: Any) -> Any:
        def code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return instruction(builder, args[0], args[1] if second == _vector else _repeated(builder, args[1]))

        return _vector(_vector, _vector if second == _vector else types.float32), code

    overload(function)(lambda first, second: (lambda first, second: apply(first, second)) if first == _vector else None)


_define(operator.add, lambda builder, a, b: builder.fadd(a, b, flags=("contract",)))
_define(operator.mul, lambda builder, a, b: builder.fmul(a, b, flags=("contract",)))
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
def products(typing: Any, codes: Any, tile: Any, queries: Any, example: Any) -> Any:
    """Return the products of a tile's 16 rows with an example's query.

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
        query = _pointer(context, builder, queries, args[2], builder.mul(args[3], width), _I32)
        # Separate sums let the processor overlap the products.
        sums = [cgutils.alloca_once_value(builder, _WORDS(0)) for _ in range(STEP // 4)]
        with cgutils.for_range(builder, builder.udiv(width, width.type(STEP))) as loop:
            for part, partial in enumerate(sums):
                word = builder.add(builder.mul(loop.index, width.type(len(sums))), width.type(part))
                both = builder.load(builder.gep(rows, [builder.lshr(word, width.type(1))]), align=1)
                nibbles = builder.and_(builder.lshr(both, _WORDS(part % 2 * 4)), _WORDS(0x0F0F0F0F))
                columns = _repeated(builder, builder.load(builder.gep(query, [word]), align=1))
                builder.store(add(builder, builder.load(partial), nibbles, columns), partial)
        result = _WORDS(0)
        for partial in sums:
            result = builder.add(result, builder.load(partial))
        return builder.sitofp(result, _FLOATS)

    return _vector(codes, types.intp, queries, types.intp), code
