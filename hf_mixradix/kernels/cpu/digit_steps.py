"""One step down a digit head's levels, in Numba."""

from typing import Any

import numpy as np
from numba import types
from numpy import float32

from .compiling import Array, dot, inlined
from .simd import intrinsic

_RADIX, _COUNT, _ABOVE, _HERE, _GRAY, _FIRST, _TABLE = range(7)


@intrinsic
def _int32_at(typing: Any, address: Any) -> Any:
    def code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(builder.inttoptr(args[0], context.get_value_type(types.int32).as_pointer()))

    return types.int32(types.int64), code


@inlined
def _children(steps: Array, level: int, prefix: int, children: Array, slot: int) -> None:
    """Do `Layout.below` for one prefix. A child with no label is negative."""
    radix, above, here = steps[level, _RADIX], steps[level, _ABOVE], steps[level, _HERE]
    if steps[level, _TABLE]:
        for digit in range(radix):
            child = _int32_at(steps[level, _TABLE] + 4 * (prefix * radix + digit))
            children[slot, digit] = child if child < steps[level, _COUNT] else -1
        return
    earlier, within = (0, prefix) if prefix < above else divmod(prefix, above)
    backwards = steps[level, _GRAY] & within
    for digit in range(radix):
        own = within * radix + (radix - 1 - digit if backwards else digit)
        children[slot, digit] = earlier * here + own if own < here else -1


@inlined
def _gelu(x: float32) -> float32:
    """Formula 7.1.28 of Abramowitz and Stegun, which vectorises where `math.erf` does not."""
    t, series = abs(x) * float32(0.5**0.5), float32(0.0000430638)
    for factor in (0.0002765672, 0.0001520143, 0.0092705272, 0.0422820123, 0.0705230784, 1.0):
        series = series * t + float32(factor)
    for _ in range(4):
        series *= series
    return max(x, float32(0)) - abs(x) * float32(0.5) / series


@inlined
def _score(chain: Any, level: int, states: Array, slot: int, logits: Array) -> None:
    """Write the logits of a level's digits. With no moves they are the same under any prefix: the root writes all."""
    weight, bias, moves, steps, gain = chain
    first, last = steps[level, _FIRST], steps[level, _FIRST] + steps[level, _RADIX]
    if not moves.shape[1]:
        first, last = 0, 0 if level else len(weight)
    elif not gain:
        for column in range(states.shape[1]):
            states[len(states) - 1, column] = _gelu(states[slot, column])
        slot = len(states) - 1
    for row in range(first, last):
        logits[row] = dot(weight, row, states, slot) * float32(gain or 1.0) + bias[row]


@inlined
def _advance(chain: Any, level: int, digit: int, states: Array, old: int, new: int) -> None:
    """Do `Chained.advance` from one row of `states` to another."""
    _, _, moves, steps, gain = chain
    row, width = steps[level, _FIRST] + digit, np.uint64(moves.shape[1] // 2)
    if gain:
        half = width // np.uint64(2)
        for real in range(half):
            x, y, a, b = states[old, real], states[old, half + real], moves[row, real], moves[row, half + real]
            states[new, real] = x * a - y * b + moves[row, width + real]
            states[new, half + real] = x * b + y * a + moves[row, width + half + real]
    else:
        for column in range(width):
            states[new, column] = states[old, column] * moves[row, column] + moves[row, width + column]


@inlined
def _best(steps: Array, level: int, logits: Array, children: Array, slot: int) -> float32:
    best = float32(-np.inf)
    for digit in range(steps[level, _RADIX]):
        best = max(best, logits[steps[level, _FIRST] + digit] if children[slot, digit] >= 0 else best)
    return best
