"""Samples a chained digit head's labels, or scores given ones, in one Triton kernel and without gradients."""

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

# Chosen by hand.
LARGEST_LEVEL = 2**13
"""The most weights, `radix * width`, that a level may have, since one program holds them all."""

# The columns of `Chain.axes`. A grid has several components, and each component has one or more levels.
RADIX = tl.constexpr(0)
GRID_PARENTS = tl.constexpr(1)
"""How many prefixes the level's component has on the level above."""
GRID_PREFIXES = tl.constexpr(2)
"""And how many it has on this level."""
DIGIT_STRIDE = tl.constexpr(3)
"""The digit's place value within its component."""
COMPONENT_SIZE = tl.constexpr(4)
COMPONENT_STRIDE = tl.constexpr(5)
"""The component's place value within a label id."""
NUM_FIELDS = tl.constexpr(6)

SQRT_HALF = tl.constexpr(0.5**0.5)


class Chain:
    """The kernel of one head whose labels lie in a grid. It reads the head's contiguous fp32 tensors in place.

    Args:
        weights: The `[digits, width]` weight, `[digits]` bias and `[digits before the last level, 2 * width]` moves.
        axes: `[levels, NUM_FIELDS]`: each level's radix, and then the fields of its axis in the `GridLayout`.
        radix: The largest radix.
        gain: The factor of a rotary chain's weight; 0 for a plain chain.
    """

    widest_beam = 0
    """This kernel does not search."""

    def __init__(self, weights: Sequence[Tensor], axes: Tensor, radix: int, gain: float) -> None:
        self.weight, self.bias, self.moves = (tensor.detach() for tensor in weights)
        self.axes = axes
        width = self.weight.shape[1]
        self.constants = {
            "LEVELS": len(axes),
            "GAIN": gain,
            "WIDTH": width,
            "BLOCK_DIGITS": triton.next_power_of_2(radix),
            "BLOCK_HALF": triton.next_power_of_2((width + 1) // 2),
        }

    def sample(self, states: Tensor, shape: tuple[int, ...], temperature: float) -> Tensor:
        """Sample labels of a `shape` that ends with the examples' shape, given their `[n, 1, width]` root states."""
        labels = states.new_empty(shape, dtype=torch.long)
        uniforms = torch.rand(math.prod(shape), len(self.axes), dtype=torch.float32, device=states.device)
        self._launch(states, labels, uniforms, None, temperature)
        return labels

    def log_probs(self, states: Tensor, labels: Tensor, temperature: float) -> Tensor:
        """Return the log-probabilities of labels whose shape ends with the examples' shape."""
        log_probs = states.new_empty(labels.shape)
        self._launch(states, labels.contiguous(), None, log_probs, temperature)
        return log_probs

    def _launch(
        self, states: Tensor, labels: Tensor, uniforms: Tensor | None, log_probs: Tensor | None, temperature: float
    ) -> None:
        batch = states.contiguous(), len(states), labels, uniforms, log_probs, float(temperature)
        _walk[(labels.numel(),)](*batch, self.weight, self.bias, self.moves, self.axes, **self.constants)


@triton.jit
def _load_halves(rows: tl.tensor, WIDTH: tl.constexpr, BLOCK_HALF: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Load the two halves of some rows. In a rotary chain they are the real and the imaginary parts."""
    columns = tl.arange(0, BLOCK_HALF)[None, :]
    first = tl.load(rows + columns, mask=columns < WIDTH // 2, other=0)
    second = tl.load(rows + WIDTH // 2 + columns, mask=columns < WIDTH - WIDTH // 2, other=0)
    return first, second


@triton.jit
def _activate(state: tl.tensor, GAIN: tl.constexpr) -> tl.tensor:
    """Apply GELU in a plain chain, and the gain in a rotary one."""
    return state * (1 + tl.erf(state * SQRT_HALF)) / 2 if GAIN == 0 else state * GAIN


@triton.jit(do_not_specialize=["n"])
def _walk(
    states: tl.tensor,
    n: int,
    labels: tl.tensor,
    uniforms: tl.tensor,
    log_probs: tl.tensor,
    temperature: float,
    weight: tl.tensor,
    bias: tl.tensor,
    moves: tl.tensor,
    axes: tl.tensor,
    LEVELS: tl.constexpr,
    GAIN: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_DIGITS: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
) -> None:
    """Decode one label a program. Given `uniforms` it samples the label, and otherwise writes its log-probability."""
    sample = tl.program_id(0).to(tl.int64)
    digits = tl.arange(0, BLOCK_DIGITS)
    state_re, state_im = _load_halves(states + sample % n * WIDTH, WIDTH, BLOCK_HALF)
    prefix = tl.zeros([], tl.int64)
    first_row = tl.zeros([], tl.int64)
    log_prob = tl.zeros([], tl.float32)
    for level in range(LEVELS):
        axis = axes + NUM_FIELDS * level
        radix = tl.load(axis + RADIX)
        grid_parents = tl.load(axis + GRID_PARENTS)
        grid_prefixes = tl.load(axis + GRID_PREFIXES)
        first_child = prefix % grid_parents * radix
        num_children = tl.minimum(radix, grid_prefixes - first_child)  # The others lead to no label.

        rows = first_row + tl.minimum(digits, num_children - 1)[:, None]
        weight_re, weight_im = _load_halves(weight + rows * WIDTH, WIDTH, BLOCK_HALF)
        logits = tl.sum(weight_re * _activate(state_re, GAIN) + weight_im * _activate(state_im, GAIN), 1)
        logits += tl.load(bias + first_row + digits, mask=digits < num_children, other=float("-inf"))
        logits = (logits - tl.max(logits)) / temperature
        masses = tl.exp(logits)

        if uniforms is None:
            component = tl.load(labels + sample) // tl.load(axis + COMPONENT_STRIDE) % tl.load(axis + COMPONENT_SIZE)
            digit = component // tl.load(axis + DIGIT_STRIDE) % radix
            log_prob += tl.sum(tl.where(digits == digit, logits, 0)) - tl.log(tl.sum(masses))
        else:
            is_passed = tl.cumsum(masses) <= tl.load(uniforms + sample * LEVELS + level) * tl.sum(masses)
            digit = tl.minimum(tl.sum(is_passed.to(tl.int64)), num_children - 1)

        move_row = tl.where(level + 1 < LEVELS, first_row + digit, 0)  # The last level has no moves.
        move = moves + move_row * 2 * WIDTH
        scale_re, scale_im = _load_halves(move, WIDTH, BLOCK_HALF)
        shift_re, shift_im = _load_halves(move + WIDTH, WIDTH, BLOCK_HALF)
        if GAIN == 0:
            state_re = state_re * scale_re + shift_re
            state_im = state_im * scale_im + shift_im
        else:
            next_re = state_re * scale_re - state_im * scale_im + shift_re
            state_im = state_re * scale_im + state_im * scale_re + shift_im
            state_re = next_re
        prefix = prefix // grid_parents * grid_prefixes + first_child + digit
        first_row += radix

    if uniforms is None:
        tl.store(log_probs + sample, log_prob)
    else:
        tl.store(labels + sample, prefix)
