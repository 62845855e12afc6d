"""One decoding step of a digit head, in Numba: the parts that the search and the sampler in `digits` share.

A *level* is one digit position, the most significant first. `levels` is an int64 `[levels, NUM_FIELDS]` table whose
columns are named below. `states` and `children` have one *slot* for each prefix that is being extended.
"""

from collections.abc import Callable, Sequence

import numpy as np
from llvmlite import ir
from numba import types
from numba.core.base import BaseContext
from numba.core.typing import Signature
from numpy import float32

from .compiling import Array, dot, inlined
from .simd import intrinsic

RADIX = 0
NUM_PREFIXES = 1
GRID_PARENTS = 2
"""In a grid, how many prefixes this level's component has on the level above."""
GRID_PREFIXES = 3
"""And how many it has on this level."""
IS_GRAY = 4
"""1 if digits count backwards under odd prefixes, as in a Gray code."""
FIRST_ROW = 5
"""The row of the level's digit 0 in the weight, bias and moves."""
TABLE_ADDRESS = 6
"""The address of the level's int32 `[parents, radix]` table of children; 0 in a grid."""
NUM_FIELDS = 7

Decoder = tuple[Array, Array, Array, Array, float]
"""The weight, bias, moves, levels and gain; see `digits.DigitKernels`."""


@intrinsic
def _load_int32(typing_context: object, address: types.Type) -> tuple[Signature, Callable[..., ir.Value]]:
    """Read the int32 at a raw address."""

    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
    ) -> ir.Value:
        pointer_type = context.get_value_type(types.int32).as_pointer()
        return builder.load(builder.inttoptr(args[0], pointer_type))

    return types.int32(types.int64), generate


@inlined
def write_children(levels: Array, level: int, prefix: int, children: Array, slot: int) -> None:
    """Write the prefix that each digit leads to from `prefix`. One with no label below it is negative."""
    radix = levels[level, RADIX]
    grid_parents = levels[level, GRID_PARENTS]
    grid_prefixes = levels[level, GRID_PREFIXES]
    if levels[level, TABLE_ADDRESS]:
        for digit in range(radix):
            child = _load_int32(levels[level, TABLE_ADDRESS] + 4 * (prefix * radix + digit))
            children[slot, digit] = child if child < levels[level, NUM_PREFIXES] else -1
        return

    # A grid's prefix is the value of its finished components, and then a prefix within the current one.
    if prefix < grid_parents:  # This saves a division.
        finished = 0
        parent = prefix
    else:
        finished, parent = divmod(prefix, grid_parents)
    counts_backwards = levels[level, IS_GRAY] & parent
    for digit in range(radix):
        offset = radix - 1 - digit if counts_backwards else digit
        within_component = parent * radix + offset
        has_label = within_component < grid_prefixes
        children[slot, digit] = finished * grid_prefixes + within_component if has_label else -1


@inlined
def _gelu(x: float32) -> float32:
    """GELU by formula 7.1.28 of Abramowitz and Stegun, which vectorises where `math.erf` does not."""
    t = abs(x) * float32(0.5**0.5)
    series = float32(0.0000430638)
    for coefficient in (0.0002765672, 0.0001520143, 0.0092705272, 0.0422820123, 0.0705230784, 1.0):
        series = series * t + float32(coefficient)
    for _ in range(4):  # The 16th power.
        series *= series
    return max(x, float32(0)) - abs(x) * float32(0.5) / series


@inlined
def write_logits(decoder: Decoder, level: int, states: Array, slot: int, logits: Array) -> None:
    """Write the logits of a level's digits for one state. The last slot of `states` is scratch space."""
    weight, bias, moves, levels, gain = decoder
    start = levels[level, FIRST_ROW]
    end = start + levels[level, RADIX]
    if not moves.shape[1]:
        # Independent digits have the same logits under any prefix, so the root writes those of every level.
        start = 0
        end = len(weight) if level == 0 else 0
    elif not gain:
        scratch_slot = len(states) - 1
        for column in range(states.shape[1]):
            states[scratch_slot, column] = _gelu(states[slot, column])
        slot = scratch_slot
    scale = float32(gain) if gain else float32(1)
    for row in range(start, end):
        logits[row] = dot(weight, row, states, slot) * scale + bias[row]


@inlined
def max_logit(levels: Array, level: int, logits: Array, children: Array, slot: int) -> float32:
    """Return the largest logit among the digits that lead to a label."""
    best = float32(-np.inf)
    for digit in range(levels[level, RADIX]):
        logit = logits[levels[level, FIRST_ROW] + digit] if children[slot, digit] >= 0 else best
        best = max(best, logit)
    return best


@inlined
def advance_state(decoder: Decoder, level: int, digit: int, states: Array, source: int, target: int) -> None:
    """Apply a digit's affine move: `states[target] = states[source] * scale + shift`.

    A row of `moves` is the scale and then the shift. In a rotary chain these and the state are complex, with the real
    parts in their first halves.
    """
    _, _, moves, levels, gain = decoder
    row = levels[level, FIRST_ROW] + digit
    width = np.uint64(moves.shape[1] // 2)  # Numba would check a signed index for counting from the end.
    if gain:
        half = width // np.uint64(2)
        for column in range(half):
            real = states[source, column]
            imag = states[source, half + column]
            scale_real = moves[row, column]
            scale_imag = moves[row, half + column]
            states[target, column] = real * scale_real - imag * scale_imag + moves[row, width + column]
            states[target, half + column] = real * scale_imag + imag * scale_real + moves[row, width + half + column]
    else:
        for column in range(width):
            states[target, column] = states[source, column] * moves[row, column] + moves[row, width + column]
