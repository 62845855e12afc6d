"""The chain over ordered labels. Its state is complex numbers: `[..., width]` holds the real parts, then the imaginary.

Each number starts as the amplitude of one wave over the labels. A digit turns it by the wave's phase between the
middle of the prefix and the middle of the child, so every prefix sees the same waves from its own middle. What the head
learns at one angle then holds at all the others. The turns and the weights are only started so, and are trained.
"""

import itertools
import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ..options import HeadPlan

GAIN = 0.1
"""The state is read at this scale, by weights as much larger, so that Adam changes them slowly. Otherwise they drop the
short waves before the backbone has learnt to supply them."""
SHORTEST_WAVE = 11
"""In labels, unless there are so few that all the longer waves are taken."""


def turned(state: Tensor, turns: Tensor) -> Tensor:
    """Return the complex product. It is written with real numbers, which every dtype, device and exporter has."""
    (x, y), (a, b) = state.chunk(2, dim=-1), turns.chunk(2, dim=-1)
    return torch.cat([torch.addcmul(x * a, y, -b), torch.addcmul(x * b, y, a)], dim=-1)


def rotary_start(plan: HeadPlan) -> tuple[Tensor, Tensor]:
    """Return the `[digits, width]` weights and turns that a chain starts with. A grid's components share the waves."""
    shares = torch.arange(plan.width // 2, device="cpu").tensor_split(len(plan.shape))
    readings, phases = [], []
    for size, order, run, share in zip(plan.shape, plan.orders, plan.runs, shares, strict=True):
        waves = _frequencies(2 * size if order == "linear" else size, len(share))  # A line's ends must not meet.
        waves = F.pad(waves, (int(share[0]), plan.width // 2 - 1 - int(share[-1])))
        for depth, radix in enumerate(run):
            stride, digits = math.prod(run[depth + 1 :]), torch.arange(radix, device="cpu").double()[:, None]
            phases.append((digits - (radix - 1) / 2) * stride * waves)
            # A digit reads each wave's mean over its labels. The last of the coarsest may have fewer than its codes.
            unused = stride * (digits + 1 - size / stride).clamp(0, 1) * (depth == 0)
            mean = ((stride - unused) * waves / math.tau).sinc() / (waves / math.tau).sinc()
            reading = torch.view_as_real(mean * (1j * (phases[-1] - unused / 2 * waves)).exp())
            readings.append((reading - reading.mean(0)).mT.flatten(1))
    phase = torch.cat(phases)
    return torch.cat(readings) * 2 / (GAIN * plan.width**0.5), torch.cat([phase.cos(), -phase.sin()], dim=1)


def _frequencies(period: int, count: int) -> Tensor:
    """Return the radians a label of `count` waves, each of which fits a whole number of times in `period` labels.

    Round numbers of cycles come first: 1 to 8, 10, 12, 14, 16, 20, 24 and so on. They reach the short waves in few
    steps, and include those of whatever repeats in each half or quarter of the period.
    """
    rounds = {odd << shift for odd in (1, 3, 5, 7) for shift in range(period.bit_length())}
    cycles = sorted(each for each in rounds if each * SHORTEST_WAVE <= period)
    if (spare := len(cycles) - count) > 0:  # Those that are left out lie mostly among the short ones.
        cycles = [cycles[place + round(spare * (place / (count - 1)) ** 2)] for place in range(count)]
    others = (each for each in itertools.count(1) if each not in rounds or each * SHORTEST_WAVE > period)
    cycles += itertools.islice(others, count - len(cycles))
    waves = [math.tau * (1 + (each - 1) % (period // 2)) / period for each in cycles]
    return torch.tensor(waves, dtype=torch.float64, device="cpu")
