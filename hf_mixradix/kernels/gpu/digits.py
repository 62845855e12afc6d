"""A chain's walk down a grid as one Triton kernel, which samples labels or scores given ones, without gradients."""

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

LARGEST_LEVEL = 2**13
"""The weights of one level that a program can hold."""


class Chain:
    """The kernel over one head's contiguous fp32 tensors, which it reads in place.

    Args:
        weights: The weight, bias and moves.
        axes: `[levels, 6]`: each level's radix, and then the fields of its axis in the `GridLayout`.
        radix: The largest of those.
        gain: What a rotary chain multiplies its weights by; 0 for a plain one.
    """

    widest_beam = 0
    """It does not search."""

    def __init__(self, weights: Sequence[Tensor], axes: Tensor, radix: int, gain: float) -> None:
        self.tensors, width = (*(weight.detach() for weight in weights), axes), weights[0].shape[1]
        self.depth, blocks = len(axes), map(triton.next_power_of_2, (radix, (width + 1) // 2))
        self.sizes = self.depth, gain, width, *blocks

    def sample(self, states: Tensor, shape: tuple[int, ...], temperature: float) -> Tensor:
        """Return labels of a `shape` that ends with the examples', for the `[n, 1, width]` states of the root."""
        labels = states.new_empty(shape, dtype=torch.long)
        draws = torch.rand(math.prod(shape), self.depth, dtype=torch.float32, device=states.device)
        self._launch(states, labels, draws, None, temperature)
        return labels

    def log_probs(self, states: Tensor, labels: Tensor, temperature: float) -> Tensor:
        """Return the log-probabilities of labels whose shape ends with the examples'."""
        log_probs = states.new_empty(labels.shape)
        self._launch(states, labels.contiguous(), None, log_probs, temperature)
        return log_probs

    def _launch(
        self, states: Tensor, labels: Tensor, draws: Tensor | None, log_probs: Tensor | None, temperature: float
    ) -> None:
        given = states.contiguous(), len(states), labels, draws, log_probs, float(temperature)
        _walk[(labels.numel(),)](*given, *self.tensors, *self.sizes)


@triton.jit
def _halves(rows: tl.tensor, WIDTH: tl.constexpr, HALF: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Load the two halves of some rows. Those of a rotary chain are the real parts, and the imaginary."""
    columns = tl.arange(0, HALF)[None, :]
    first = tl.load(rows + columns, columns < WIDTH // 2, 0)
    return first, tl.load(rows + WIDTH // 2 + columns, columns < WIDTH - WIDTH // 2, 0)


@triton.jit
def _read(x: tl.tensor, GAIN: tl.constexpr) -> tl.tensor:
    return x * (1 + tl.erf(x * 0.7071067811865476)) / 2 if GAIN == 0 else x * GAIN


@triton.jit(do_not_specialize=["n"])
def _walk(
    states: tl.tensor,
    n: int,
    labels: tl.tensor,
    draws: tl.tensor,
    log_probs: tl.tensor,
    temperature: float,
    weight: tl.tensor,
    bias: tl.tensor,
    moves: tl.tensor,
    axes: tl.tensor,
    LEVELS: tl.constexpr,
    GAIN: tl.constexpr,
    WIDTH: tl.constexpr,
    RADIX: tl.constexpr,
    HALF: tl.constexpr,
) -> None:
    """Follow one path. Given `draws` it writes the label, and otherwise the label's log-probability."""
    path, digits = tl.program_id(0).to(tl.int64), tl.arange(0, RADIX)
    x, y = _halves(states + path % n * WIDTH, WIDTH, HALF)
    prefix, first, total = path * 0, path * 0, tl.zeros([], tl.float32)
    for level in range(LEVELS):
        axis = axes + 6 * level
        radix, above, here = tl.load(axis), tl.load(axis + 1), tl.load(axis + 2)
        eldest = prefix % above * radix
        count = tl.minimum(radix, here - eldest)  # The children that have a label.
        left, right = _halves(weight + (first + tl.minimum(digits, count - 1)[:, None]) * WIDTH, WIDTH, HALF)
        logits = tl.sum(left * _read(x, GAIN) + right * _read(y, GAIN), 1)
        logits += tl.load(bias + first + digits, digits < count, float("-inf"))
        logits = (logits - tl.max(logits)) / temperature
        masses = tl.exp(logits)
        if draws is None:
            digit = tl.load(labels + path) // tl.load(axis + 5) % tl.load(axis + 4) // tl.load(axis + 3) % radix
            total += tl.sum(tl.where(digits == digit, logits, 0)) - tl.log(tl.sum(masses))
        else:
            passed = tl.cumsum(masses) <= tl.load(draws + path * LEVELS + level) * tl.sum(masses)
            digit = tl.minimum(tl.sum(passed.to(tl.int64)), count - 1)
        move = moves + tl.where(level + 1 < LEVELS, first + digit, 0) * 2 * WIDTH  # The last level has none.
        a, b = _halves(move, WIDTH, HALF)
        c, d = _halves(move + WIDTH, WIDTH, HALF)
        if GAIN == 0:
            x, y = x * a + c, y * b + d
        else:
            x, y = x * a - y * b + c, x * b + y * a + d
        prefix, first = prefix // above * here + eldest + digit, first + radix
    if draws is None:
        tl.store(log_probs + path, total)
    else:
        tl.store(labels + path, prefix)
