"""The rotary chain over ordered labels: its complex product, and its Fourier initialisation.

The state is complex: `[..., width]` holds the real parts, and then the imaginary parts. Each number starts as the
coefficient of one sinusoid over the labels. Choosing a digit rotates it by the sinusoid's phase between the centre of
the prefix and the centre of the child, as a rotary position embedding would. So every prefix sees the same sinusoids
relative to its own centre, and what the head learns at one angle holds at all the others.

This is only how the rotations and the weights start. Both are trained.
"""

import itertools
import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ..options import HeadPlan

# Chosen by hand. Saved weights depend on it, so it cannot change.
GAIN = 0.1
"""The state is multiplied by this before the output weights, which start larger by the same factor, so that Adam
changes them slowly. Otherwise they drop the high frequencies before the backbone has learnt to supply them."""

# Tuned on the validation drawings of `benchmarks.rotation`.
SHORTEST_WAVELENGTH = 11
"""In labels. Shorter ones are used only if there are so few labels that the longer ones run out."""


def rotate(state: Tensor, rotations: Tensor) -> Tensor:
    """Return the complex product. It is written with real numbers, which every dtype, device and exporter has."""
    real, imaginary = state.chunk(2, dim=-1)
    cos, sin = rotations.chunk(2, dim=-1)
    new_real = torch.addcmul(real * cos, imaginary, -sin)
    new_imaginary = torch.addcmul(real * sin, imaginary, cos)
    return torch.cat([new_real, new_imaginary], dim=-1)


def rotary_init(plan: HeadPlan) -> tuple[Tensor, Tensor]:
    """Return the initial output weights and rotations, both `[digits, width]`.

    A grid's components divide the `width / 2` complex numbers between them.
    """
    num_complex = plan.width // 2
    component_slots = torch.arange(num_complex, device="cpu").tensor_split(len(plan.shape))
    weights = []
    phases = []
    for size, order, radices, slots in zip(plan.shape, plan.orders, plan.runs, component_slots, strict=True):
        period = 2 * size if order == "linear" else size  # The two ends of a line must not meet.
        frequencies = _frequencies(period, len(slots))
        # A frequency of 0 leaves the other components' numbers as they are.
        frequencies = F.pad(frequencies, (int(slots[0]), num_complex - 1 - int(slots[-1])))
        for level in range(len(radices)):
            level_weights, level_phases = _start_level(size, radices, level, frequencies)
            weights.append(level_weights)
            phases.append(level_phases)

    weight = torch.cat(weights) * 2 / (GAIN * plan.width**0.5)
    phase = torch.cat(phases)
    return weight, torch.cat([phase.cos(), -phase.sin()], dim=1)


def _start_level(size: int, radices: tuple[int, ...], level: int, frequencies: Tensor) -> tuple[Tensor, Tensor]:
    """Return the `[radix, width]` weights and the `[radix, width / 2]` phases of one level of a component.

    A digit's weights read each sinusoid's mean over the labels below that digit.

    Args:
        size: How many values the component has.
        radices: The component's, most significant first.
    """
    radix = radices[level]
    stride = math.prod(radices[level + 1 :])
    digits = torch.arange(radix, device="cpu").double()[:, None]
    phases = (digits - (radix - 1) / 2) * stride * frequencies

    # The codes past `size` have no label, so the first level's last digit may cover fewer than `stride` labels.
    unused_codes = torch.zeros_like(digits)
    if level == 0:
        unused_codes = stride * (digits + 1 - size / stride).clamp(0, 1)
    # The mean of a sinusoid over consecutive labels is its value at their centre, times the Dirichlet kernel.
    dirichlet = ((stride - unused_codes) * frequencies / math.tau).sinc() / (frequencies / math.tau).sinc()
    centre_phases = phases - unused_codes / 2 * frequencies
    means = torch.view_as_real(dirichlet * (1j * centre_phases).exp())  # [radix, width / 2, 2]
    centred = means - means.mean(0)
    return centred.mT.flatten(1), phases


def _frequencies(period: int, count: int) -> Tensor:
    """Return `count` frequencies, in radians a label, each with a whole number of cycles in `period` labels.

    Round numbers of cycles come first: 1 to 8, 10, 12, 14, 16, 20, 24 and so on. They reach the high frequencies in
    few steps, and include those of whatever repeats in each half or quarter of the period.
    """
    round_numbers = {odd << shift for odd in (1, 3, 5, 7) for shift in range(period.bit_length())}
    preferred = {number for number in round_numbers if number * SHORTEST_WAVELENGTH <= period}
    cycles = sorted(preferred)

    surplus = len(cycles) - count
    if surplus > 0:
        # The skips grow quadratically, so that mostly high frequencies are left out.
        skips = [round(surplus * (index / (count - 1)) ** 2) for index in range(count)]
        cycles = [cycles[index + skip] for index, skip in enumerate(skips)]
    else:
        others = (number for number in itertools.count(1) if number not in preferred)
        cycles += itertools.islice(others, count - len(cycles))

    nyquist = period // 2
    wrapped = [1 + (number - 1) % nyquist for number in cycles]
    return torch.tensor([math.tau * number / period for number in wrapped], dtype=torch.float64, device="cpu")
