"""Types and small builders for writing Numba intrinsics as LLVM instructions."""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.datamodel import DataModelManager
from numba.core.typing import Signature

LANES = 16
"""The numbers in one vector."""

INT1, INT8, INT16, INT32, INT64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
FLOATS = ir.VectorType(ir.FloatType(), LANES)
INTS = ir.VectorType(INT32, LANES)

Values = Sequence[ir.Value]
Lowering = tuple[Signature, Callable[..., ir.Value]]
"""What an intrinsic returns, given the types of its arguments: its signature, and a function that emits its code."""

intrinsic: Any = extending.intrinsic  # Its own annotations count the typing context as an argument.


class VectorType(types.Type):
    """Numba's type for `FLOATS`."""


VECTOR = VectorType("vector16")


@extending.register_model(VectorType)
class _VectorModel(extending.models.PrimitiveModel):
    def __init__(self, manager: DataModelManager, numba_type: VectorType) -> None:
        super().__init__(manager, numba_type, FLOATS)


def call(builder: ir.IRBuilder, name: str, result_type: ir.Type, *args: ir.Value, **options: Any) -> ir.Value:
    """Call one of LLVM's own intrinsics by name."""
    function_type = ir.FunctionType(result_type, [argument.type for argument in args])
    function = cgutils.get_or_insert_function(builder.module, function_type, name)
    return builder.call(function, args, **options)


def shuffle(builder: ir.IRBuilder, first: ir.Value, second: ir.Value, lanes: Sequence[int]) -> ir.Value:
    """Return the given lanes of the concatenation of two vectors."""
    indices = ir.Constant(ir.VectorType(INT32, len(lanes)), list(lanes))
    return builder.shuffle_vector(first, second, indices)


def broadcast(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    """Return a vector with a scalar in every lane. A vector is returned as it is."""
    if isinstance(value.type, ir.VectorType):
        return value
    undefined = ir.Constant(ir.VectorType(value.type, 1), None)
    one_lane = builder.insert_element(undefined, value, INT32(0))
    return shuffle(builder, one_lane, one_lane, [0] * LANES)


def pointer_into(
    context: BaseContext,
    builder: ir.IRBuilder,
    array_type: types.Array,
    array: ir.Value,
    index: ir.Value,
    pointee: ir.Type,
) -> ir.Value:
    """Return the address of a contiguous array's flat `index`, as a pointer to `pointee`."""
    data = context.make_array(array_type)(context, builder, array).data
    return builder.bitcast(builder.gep(data, [index]), pointee.as_pointer())
