"""Top-k search and sampling for the digit heads on a CPU, each as one compiled function.

Both do what `heads.digits.walk` does, in fp32. The search takes prefixes best first, and stops at the `k`-th label. A
path's probability only falls, so this finds the labels of a beam search, without scoring most of its beam.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy import float32
from torch import Tensor

from ..reference import BLOCK
from .compiling import Array, compiled, dot, in_threads, inlined, view
from .digit_steps import _COUNT, _FIRST, _RADIX, _TABLE, _advance, _best, _children, _score


class Digits:
    """The kernels over one head's tensors, which they read in place if those are contiguous and fp32.

    Args:
        weights: The projection, offset, weight, bias and moves; None for those that the kind lacks.
        levels: For each level its radix and prefix count, then a grid axis's `above` and `here`, and `gray`.
        tables: Each level's children, if the placement is not a grid's.
        gain: What a rotary chain multiplies its weights by; 0 for the other kinds.
    """

    def __init__(
        self, weights: Sequence[Tensor | None], levels: Sequence[Sequence[int]], tables: Sequence[Tensor], gain: float
    ) -> None:
        arrays = [
            np.empty((0,) * dimensions, float32) if tensor is None else view(tensor.float())
            for tensor, dimensions in zip(weights, (2, 1, 2, 1, 2), strict=True)
        ]
        self.tables = [view(table.int()) for table in tables]
        steps, radices = np.zeros((len(levels), 7), np.int64), [level[_RADIX] for level in levels]
        steps[:, :_FIRST], steps[1:, _FIRST] = levels, np.cumsum(radices[:-1])
        # Numba would compile again for each number of arrays in a tuple, so it gets their addresses.
        steps[: len(tables), _TABLE] = [table.ctypes.data for table in self.tables]
        self.front, self.chain, self.depth = tuple(arrays[:2]), (*arrays[2:], steps, gain), len(levels)
        self.microseconds = (arrays[0].size + 8 * arrays[2].size) / 8000
        self.widest_beam = BLOCK // (len(levels) * max(radices))
        """A wider one would hold too many scores."""

    def search(self, features: Tensor, k: int, beam: int) -> tuple[Tensor, Tensor]:
        """Return the `[n, k]` best log-probabilities and labels. Features that are not finite get NaN for the first."""
        inputs = _floats(features)
        parts = inputs, np.empty((len(inputs), k), float32), np.empty((len(inputs), k), np.int64)
        in_threads(_search, parts, beam, *self.front, *self.chain, microseconds=len(inputs) * self.microseconds)
        return torch.from_numpy(parts[1]), torch.from_numpy(parts[2])

    def sample(self, states: Tensor, shape: tuple[int, ...], temperature: float) -> Tensor:
        """Return labels of a `shape` that ends with the examples', for the `[n, 1, width]` states of the root."""
        labels = np.arange(math.prod(shape))
        draws = torch.rand(len(labels), self.depth, dtype=torch.float64, device="cpu").numpy()
        in_threads(
            _draw, (draws, labels), _floats(states), float(temperature), *self.chain, microseconds=draws.size / 10
        )
        return torch.from_numpy(labels.reshape(shape))


def _floats(tensor: Tensor) -> Array:
    return np.ascontiguousarray((tensor if tensor.dtype == torch.float32 else tensor.float()).numpy(force=True))


@inlined
def _push(heap: Array, place: int, entry: int) -> None:
    """Fill a free place at the bottom of a heap whose least entry is first."""
    while place and heap[(place - 1) >> 1] > entry:
        heap[place] = heap[(place - 1) >> 1]
        place = (place - 1) >> 1
    heap[place] = entry


@inlined
def _pop(heap: Array, size: int) -> Any:
    """Remove the least entry, leaving `size` of them."""
    least, place = heap[0], 0
    while 2 * place + 1 < size:
        child = 2 * place + 1 + (heap[2 * place + 2] < heap[2 * place + 1])
        heap[place], place = heap[child], child
    _push(heap, place, heap[size])
    return least


@compiled
def _search(
    features: Array,
    scores: Array,
    labels: Array,
    beam: int,
    projection: Array,
    offset: Array,
    weight: Array,
    bias: Array,
    moves: Array,
    steps: Array,
    gain: float,
) -> None:
    # Each prefix whose children are scored gets a slot. An entry of the heap is one of those children: the bits of its
    # cost, which is minus its log-probability and so sorts as an integer, above its slot and its digit.
    chain, slots, bits = (weight, bias, moves, steps, gain), 1, 0
    for level in range(len(steps)):
        slots += min(beam, steps[level - 1, _COUNT]) if level else 0
        while 1 << bits < steps[level, _RADIX]:
            bits += 1
    states, logits = np.empty((slots + 1, weight.shape[1]), float32), np.empty(len(weight), float32)
    children, heap = np.empty((slots, 1 << bits), np.int64), np.empty(slots << bits, np.int64)
    level_of, room = np.empty(slots, np.int64), np.empty(len(steps), np.int64)
    for e in range(len(features)):
        for column in range(states.shape[1]):
            value = dot(projection, column, features, e) if len(projection) else features[e, column]
            states[0, column] = value + offset[column] if len(offset) else value
        for level in range(len(steps)):
            room[level] = min(beam, steps[level, _COUNT])
        slot, level, prefix, cost, size, found = 0, 0, 0, float32(0), 0, 0
        while found < labels.shape[1]:
            if prefix >= 0:
                level_of[slot], first, mass = level, steps[level, _FIRST], float32(0)
                _children(steps, level, prefix, children, slot)
                _score(chain, level, states, slot, logits)
                best = _best(steps, level, logits, children, slot)
                for digit in range(steps[level, _RADIX]):
                    mass += math.exp(logits[first + digit] - best) if children[slot, digit] >= 0 else float32(0)
                if not mass >= 1:
                    break
                cost += math.log(mass)
                for digit in range(steps[level, _RADIX]):
                    if children[slot, digit] >= 0:
                        own = np.int64(float32(cost + (best - logits[first + digit])).view(np.int32))
                        _push(heap, size, own << 32 | slot << bits | digit)
                        size += 1
            if not size:
                break
            size -= 1
            entry, prefix = _pop(heap, size), -1
            cost, parent, digit = np.int32(entry >> 32).view(float32), (entry & 0xFFFFFFFF) >> bits, entry % (1 << bits)
            level = level_of[parent]
            if level == len(steps) - 1:
                scores[e, found], labels[e, found] = -cost, children[parent, digit]
                found += 1
            elif room[level]:
                room[level] -= 1
                slot += 1
                _advance(chain, level, digit, states, parent, slot)
                level, prefix = level + 1, children[parent, digit]
        for place in range(labels.shape[1] if found < labels.shape[1] else 0):
            scores[e, place], labels[e, place] = np.nan, place


@compiled
def _draw(
    draws: Array,
    labels: Array,
    roots: Array,
    temperature: float,
    weight: Array,
    bias: Array,
    moves: Array,
    steps: Array,
    gain: float,
) -> None:
    """Replace each of the `labels`, which come as their own places in the whole result, by a sample."""
    chain, states = (weight, bias, moves, steps, gain), np.empty((3, weight.shape[1]), float32)
    logits, children, masses = np.empty(len(bias), float32), np.empty((1, len(bias)), np.int64), np.empty(len(bias))
    for path in range(len(labels)):
        example, prefix = labels[path] % len(roots), 0
        for column in range(states.shape[1]):
            states[0, column] = roots[example, 0, column]
        for level in range(len(steps)):
            _children(steps, level, prefix, children, 0)
            _score(chain, level, states, level % 2, logits)
            best, total, pick = _best(steps, level, logits, children, 0), 0.0, 0
            for digit in range(steps[level, _RADIX]):
                masses[digit] = total
                if children[0, digit] >= 0:
                    total += math.exp(float32((logits[steps[level, _FIRST] + digit] - best) / temperature))
            for digit in range(steps[level, _RADIX]):
                if children[0, digit] >= 0 and not masses[digit] > draws[path, level] * total:
                    pick = digit
            prefix = max(children[0, pick], 0)
            if level + 1 < len(steps):
                _advance(chain, level, pick, states, level % 2, 1 - level % 2)
        labels[path] = prefix
