"""The chain over ordered labels. Its state is complex numbers: `[..., width]` holds the real parts, then the imaginary.

Each number starts as the amplitude of one wave over the labels. A digit turns it by the wave's phase between the
middle of the prefix and the middle of the child, so every prefix sees the same waves from its own middle. What the head
learns at one angle then holds at all the others. The turns and the weights are only started so, and are trained.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ..options import HeadPlan

GAIN = 0.1
"""The state is read at this scale, by weights as much larger, so that Adam changes them slowly. Otherwise they drop the
short waves before the backbone has learnt to supply them."""
SHORTEST_WAVE = 24
"""In labels, unless there are so few that all the longer waves are taken."""
BLUR = 0.3
"""A digit starts by reading the waves blurred over this share of its labels, since shorter ones say little about it."""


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
        for depth, radix in enumerate(run):
            stride, digits = (
                math.prod(run[depth + 1 :]),
                torch.arange(radix, dtype=torch.float64, device="cpu")[:, None],
            )
            steps = F.pad(stride * waves, (int(share[0]), plan.width // 2 - 1 - int(share[-1])))
            phases.append((digits - (radix - 1) / 2) * steps)
            # The last of the coarsest digits may have fewer labels than codes. It is read at the middle of its labels.
            unused = (digits + 1 - size / stride).clamp(0, 1) * (depth == 0)
            reading = torch.view_as_real((1j * (phases[-1] - unused / 2 * steps) - (BLUR * steps) ** 2 / 2).exp())
            readings.append((reading - reading.mean(0)).mT.flatten(1))
    phase = torch.cat(phases)
    return torch.cat(readings) * 2 / (GAIN * plan.width**0.5), torch.cat([phase.cos(), -phase.sin()], dim=1)


def _frequencies(period: int, count: int) -> Tensor:
    """Return the radians a label of `count` waves, each of which fits a whole number of times in `period` labels."""
    places = torch.arange(count, dtype=torch.float64, device="cpu")
    cycles = torch.maximum(1 + places % (period // 2), (period / SHORTEST_WAVE) ** ((1 + places) / count))
    return 2 * math.pi * cycles.round() / period
