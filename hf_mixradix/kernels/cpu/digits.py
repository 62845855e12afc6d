"""Top-k search and sampling for the digit heads on a CPU, each as one Numba kernel.

Both compute in fp32 what `heads.digits` computes in torch. The search is best-first, and stops at the `k`-th label.
Extending a prefix only lowers its probability, so this finds the labels that a beam search finds, without scoring most
of the beam.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy import float32
from torch import Tensor

from ..reference import BLOCK
from .compiling import Array, compiled, dot, in_threads, inlined, view
from .digit_steps import (
    FIRST_ROW,
    NUM_FIELDS,
    NUM_PREFIXES,
    RADIX,
    TABLE_ADDRESS,
    advance_state,
    max_logit,
    write_children,
    write_logits,
)

# Chosen by hand: rough costs, which decide how many threads are worth using.
PRODUCTS_PER_MICROSECOND = 8000
PREFIXES_SCORED_PER_LEVEL = 8
DIGITS_SAMPLED_PER_MICROSECOND = 10


class DigitKernels:
    """The kernels of one digit head. They read its tensors in place if those are contiguous and fp32.

    Args:
        weights: The `[width, hidden]` projection, `[width]` offset, `[digits, width]` weight, `[digits]` bias and
            `[digits before the last level, 2 * width]` moves. Those that the head lacks are None.
        levels: For each level, the columns of `digit_steps` from `RADIX` to `IS_GRAY`.
        tables: Each level's table of children; none for a grid.
        gain: The factor of a rotary chain's weight; 0 for the other kinds.
    """

    def __init__(
        self, weights: Sequence[Tensor | None], levels: Sequence[Sequence[int]], tables: Sequence[Tensor], gain: float
    ) -> None:
        projection, offset, weight, bias, moves = (
            _view_or_empty(tensor, ndim) for tensor, ndim in zip(weights, (2, 1, 2, 1, 2), strict=True)
        )
        self.tables = [view(table.int()) for table in tables]
        """Kept alive here, since the kernels get only their addresses."""
        self.num_levels = len(levels)
        self.input_layer = projection, offset
        self.decoder = weight, bias, moves, _level_table(levels, self.tables), gain

        products = projection.size + PREFIXES_SCORED_PER_LEVEL * weight.size
        self.search_microseconds = products / PRODUCTS_PER_MICROSECOND
        max_radix = max(level[RADIX] for level in levels)
        self.widest_beam = BLOCK // (len(levels) * max_radix)
        """A wider beam would need too much scratch memory."""

    def search(self, features: Tensor, k: int, beam: int) -> tuple[Tensor, Tensor]:
        """Return the `[n, k]` best log-probabilities and labels. Non-finite features get NaN log-probabilities."""
        inputs = _float32_array(features)
        n = len(inputs)
        log_probs = np.empty((n, k), float32)
        labels = np.empty((n, k), np.int64)
        per_example = inputs, log_probs, labels
        microseconds = n * self.search_microseconds
        in_threads(_search, per_example, beam, *self.input_layer, *self.decoder, microseconds=microseconds)
        return torch.from_numpy(log_probs), torch.from_numpy(labels)

    def sample(self, states: Tensor, shape: tuple[int, ...], temperature: float) -> Tensor:
        """Sample labels of a `shape` that ends with the examples' shape, given their `[n, 1, width]` root states."""
        labels = np.arange(math.prod(shape))
        uniforms = torch.rand(len(labels), self.num_levels, dtype=torch.float64, device="cpu").numpy()
        roots = _float32_array(states)
        microseconds = uniforms.size / DIGITS_SAMPLED_PER_MICROSECOND
        shared = roots, float(temperature), *self.decoder
        in_threads(_sample_labels, (uniforms, labels), *shared, microseconds=microseconds)
        return torch.from_numpy(labels.reshape(shape))


def _view_or_empty(tensor: Tensor | None, ndim: int) -> Array:
    if tensor is None:
        return np.empty((0,) * ndim, float32)
    return view(tensor.float())


def _level_table(levels: Sequence[Sequence[int]], tables: Sequence[Array]) -> Array:
    """Return the `levels` table that `digit_steps` describes."""
    result = np.zeros((len(levels), NUM_FIELDS), np.int64)
    result[:, :FIRST_ROW] = levels
    result[1:, FIRST_ROW] = np.cumsum(result[:-1, RADIX])
    # Numba would compile again for each length of a tuple of arrays, so it gets their addresses.
    result[: len(tables), TABLE_ADDRESS] = [table.ctypes.data for table in tables]
    return result


def _float32_array(tensor: Tensor) -> Array:
    if tensor.dtype != torch.float32:
        tensor = tensor.float()
    return np.ascontiguousarray(tensor.numpy(force=True))


@inlined
def _heap_push(heap: Array, free: int, entry: int) -> None:
    """Insert an entry in a min-heap, by sifting it up from the free leaf at index `free`."""
    while free and heap[(free - 1) >> 1] > entry:
        parent = (free - 1) >> 1
        heap[free] = heap[parent]
        free = parent
    heap[free] = entry


@inlined
def _heap_pop(heap: Array, new_size: int) -> int:
    """Remove and return the smallest entry of a min-heap of `new_size + 1` entries."""
    smallest = heap[0]
    free = 0
    while 2 * free + 1 < new_size:
        right_is_smaller = heap[2 * free + 2] < heap[2 * free + 1]
        smaller_child = 2 * free + 1 + right_is_smaller  # A branch here would often be mispredicted.
        heap[free] = heap[smaller_child]
        free = smaller_child
    _heap_push(heap, free, heap[new_size])
    return smallest


@compiled
def _search(
    features: Array,
    log_probs: Array,
    labels: Array,
    beam: int,
    projection: Array,
    offset: Array,
    weight: Array,
    bias: Array,
    moves: Array,
    levels: Array,
    gain: float,
) -> None:
    """Write each example's `[k]` best log-probabilities and labels. At most `beam` prefixes a level are expanded.

    Each expanded prefix gets a slot, and its children go on a min-heap as int64 entries. The high 32 bits of an entry
    are the child's fp32 cost, its negative log-probability, which is never negative and so sorts as an integer. Below
    that are the parent's slot and then the digit.
    """
    decoder = weight, bias, moves, levels, gain
    k = labels.shape[1]
    num_slots = 1
    digit_bits = 0
    for level in range(len(levels)):
        if level > 0:
            num_slots += min(beam, levels[level - 1, NUM_PREFIXES])
        while (1 << digit_bits) < levels[level, RADIX]:
            digit_bits += 1
    states = np.empty((num_slots + 1, weight.shape[1]), float32)
    logits = np.empty(len(weight), float32)
    children = np.empty((num_slots, 1 << digit_bits), np.int64)
    heap = np.empty(num_slots << digit_bits, np.int64)
    slot_levels = np.empty(num_slots, np.int64)
    beam_left = np.empty(len(levels), np.int64)

    for example in range(len(features)):
        for column in range(states.shape[1]):
            value = dot(projection, column, features, example) if len(projection) else features[example, column]
            states[0, column] = value + offset[column] if len(offset) else value
        for level in range(len(levels)):
            beam_left[level] = min(beam, levels[level, NUM_PREFIXES])

        slot = 0
        level = 0
        prefix = 0  # The prefix to expand next, or -1 for none.
        cost = float32(0)
        heap_size = 0
        found = 0
        while found < k:
            if prefix >= 0:
                # Expand the prefix: take a softmax over its children, and push them.
                slot_levels[slot] = level
                first_row = levels[level, FIRST_ROW]
                write_children(levels, level, prefix, children, slot)
                write_logits(decoder, level, states, slot, logits)
                best = max_logit(levels, level, logits, children, slot)
                sum_exp = float32(0)
                for digit in range(levels[level, RADIX]):
                    # Adding a zero is faster here than an `if` statement.
                    has_label = children[slot, digit] >= 0
                    sum_exp += math.exp(logits[first_row + digit] - best) if has_label else float32(0)
                if not sum_exp >= 1:  # A logit is NaN, or the prefix has no child.
                    break
                cost += math.log(sum_exp)
                for digit in range(levels[level, RADIX]):
                    if children[slot, digit] >= 0:
                        child_cost = float32(cost + (best - logits[first_row + digit]))
                        cost_bits = np.int64(child_cost.view(np.int32))
                        _heap_push(heap, heap_size, (cost_bits << 32) | (slot << digit_bits) | digit)
                        heap_size += 1

            # The cheapest entry is the next label, or the next prefix if its level's beam has room.
            if not heap_size:
                break
            heap_size -= 1
            entry = _heap_pop(heap, heap_size)
            cost = np.int32(entry >> 32).view(float32)
            parent = (entry & 0xFFFFFFFF) >> digit_bits
            digit = entry % (1 << digit_bits)
            level = slot_levels[parent]
            prefix = -1
            if level == len(levels) - 1:
                log_probs[example, found] = -cost
                labels[example, found] = children[parent, digit]
                found += 1
            elif beam_left[level]:
                beam_left[level] -= 1
                slot += 1
                advance_state(decoder, level, digit, states, parent, slot)
                level += 1
                prefix = children[parent, digit]

        if found < k:
            for rank in range(k):
                log_probs[example, rank] = np.nan
                labels[example, rank] = rank


@compiled
def _sample_labels(
    uniforms: Array,
    labels: Array,
    roots: Array,
    temperature: float,
    weight: Array,
    bias: Array,
    moves: Array,
    levels: Array,
    gain: float,
) -> None:
    """Sample labels digit by digit, by inverting each digit's cumulative distribution.

    Args:
        uniforms: `[samples, levels]` uniform draws.
        labels: The `[samples]` output. On entry it holds each sample's index in the whole result, from which a thread
            that has only a slice can tell the sample's example.
        roots: `[n, 1, width]` root states.
    """
    decoder = weight, bias, moves, levels, gain
    states = np.empty((3, weight.shape[1]), float32)  # Two slots take turns, and the third is scratch space.
    logits = np.empty(len(bias), float32)
    children = np.empty((1, len(bias)), np.int64)
    mass_before = np.empty(len(bias))
    for sample in range(len(labels)):
        example = labels[sample] % len(roots)
        for column in range(states.shape[1]):
            states[0, column] = roots[example, 0, column]
        prefix = 0
        for level in range(len(levels)):
            slot = level % 2
            write_children(levels, level, prefix, children, 0)
            write_logits(decoder, level, states, slot, logits)
            best = max_logit(levels, level, logits, children, 0)
            total_mass = 0.0
            for digit in range(levels[level, RADIX]):
                mass_before[digit] = total_mass
                if children[0, digit] >= 0:
                    logit = logits[levels[level, FIRST_ROW] + digit]
                    total_mass += math.exp(float32((logit - best) / temperature))

            chosen = 0
            for digit in range(levels[level, RADIX]):
                # Written with `not` so that NaN masses still choose a real child.
                if children[0, digit] >= 0 and not mass_before[digit] > uniforms[sample, level] * total_mass:
                    chosen = digit
            prefix = max(children[0, chosen], 0)
            if level + 1 < len(levels):
                advance_state(decoder, level, chosen, states, slot, 1 - slot)
        labels[sample] = prefix
