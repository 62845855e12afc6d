"""Writing rows as digits of radix 256, on a CPU. It uses no global random state.

A row is cut into *parts* of 16 columns. A *pass* gives each part one digit, which names one of 256 *centres*, and a
part is the sum of its passes' centres. Each pass costs half a bit a weight, and leaves a little over half of the
squared error.
"""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from numpy import float32
from torch import Tensor

from ..bounds import PART, RADIX, RUN, Digits
from ..reference import BLOCK
from .compiling import Array, called, compiled, in_threads, view
from .heap import sift
from .simd import LANES, above, count_bits, first_bit, load, store, total

SAMPLE = 64 * RADIX
"""The rows that each pass's centres are fitted on."""
FIRST_ROUNDS, JOINT_ROUNDS = 2, 4
"""Of choosing digits and moving the centres: for each pass by itself, and then for all together."""
JOINT_BEAM, LAST_BEAM = 4, 8
"""How many choices of a part's first digits are followed up, in those last rounds and in the end."""
OVERSHOOT = 1.7
"""Centres move this many times as far as their points ask, which saves rounds."""


def fit_digits(read: Callable[[Tensor], Tensor], width: int, passes: Tensor) -> tuple[Digits, Tensor]:
    """Return the digits of rows that get `[n]` passes each, and their `[n, 1]` scales. `read` gives rows for ids."""
    parts, most, starts = -(-width // PART), int(passes.max()), F.pad(passes.cumsum(0), (1, 0))
    digits, scales = torch.empty(int(starts[-1]), parts, dtype=torch.uint8), torch.empty(len(passes), 1)

    def directions(rows: Tensor) -> Tensor:
        return F.pad(F.normalize(rows), (0, -width % PART)).view(len(rows), parts, PART)

    # A sample in which every pass has its share of rows.
    order = torch.randperm(len(passes), generator=torch.Generator().manual_seed(0))
    ids = order[torch.cat([(passes[order] > turn).nonzero()[:SAMPLE, 0] for turn in range(most)]).unique()]
    values = _fitted_centres(directions(read(ids)), passes[ids])
    steps = values.abs().amax((2, 3), keepdim=True) / 127
    centres = (values / steps.clamp_min(1e-30)).round().to(torch.int8)
    for ids in torch.arange(len(passes)).split(max(1, BLOCK // 4 // width)):
        wanted = directions(rows := read(ids))
        found, left = _written(wanted, passes[ids], centres * steps, LAST_BEAM)
        digits[starts[ids[0]] : starts[ids[-1] + 1]] = found[torch.arange(most) < passes[ids, None]]
        # A query that a row wins points along it, so the scale leaves no error in that direction.
        scales[ids, 0] = rows.norm(dim=1) / (wanted * (wanted - left)).sum((1, 2)).clamp_min(0.1)
    offsets = starts - starts[::RUN].repeat_interleave(RUN)[: len(starts)]
    return Digits(digits, starts[::RUN].int(), offsets.byte(), centres, steps.flatten(1)), scales


def _fitted_centres(points: Tensor, passes: Tensor) -> Tensor:
    """Return `[most passes, parts, 256, 16]` centres for `[n, parts, 16]` points in a random order."""
    centres, left = torch.empty(int(passes.max()), points.shape[1], RADIX, PART), points.clone()
    for turn, own in enumerate(centres.split(1)):
        ids = (passes > turn).nonzero()[:, 0]
        # A point that started a centre has little left, so each pass starts from others.
        own[0] = left[ids[torch.arange(turn * RADIX, (turn + 1) * RADIX) % len(ids)]].transpose(0, 1) / 2
        for _ in range(FIRST_ROUNDS):
            rest = _improve(own, left[ids], torch.ones_like(ids), 1, 1.0)
        left[ids] = rest
    for rounds_left in reversed(range(JOINT_ROUNDS)):
        _improve(centres, points, passes, JOINT_BEAM, OVERSHOOT if rounds_left else 1.0)
    return centres


def _improve(centres: Tensor, points: Tensor, passes: Tensor, beam: int, rate: float) -> Tensor:
    """Move each centre towards the points that choose it, and return what is then left of them."""
    digits, left = _written(points, passes, centres, beam)
    shared = map(view, (centres, left, digits, passes))
    in_threads(_move, (np.arange(points.shape[1]),), *shared, rate, microseconds=digits.numel() / 200)
    return left


def _written(points: Tensor, passes: Tensor, centres: Tensor, beam: int) -> tuple[Tensor, Tensor]:
    """Return the `[n, most passes, parts]` digits of `[n, parts, 16]` points, and what those leave of the points."""
    digits, left = torch.empty(len(points), *centres.shape[:2], dtype=torch.uint8), points.clone()
    terms = torch.cat([centres, centres.square().sum(3, keepdim=True) / -2], 3).mT
    parts = view(left), view(passes), view(digits)
    in_threads(_choose_digits, parts, view(centres), view(terms), beam, microseconds=beam * digits.numel() / 20)
    return digits, left


@compiled
def _move(parts: Array, centres: Array, left: Array, digits: Array, passes: Array, rate: float) -> None:
    for part in parts:
        for turn in range(len(centres)):
            sums, counts = np.zeros((RADIX, PART), float32), np.zeros(RADIX, float32)
            rows = (passes > turn).nonzero()[0]
            for row in rows:
                digit, at = digits[row, turn, part], (row * left.shape[1] + part) * PART
                store(sums, digit * PART, load(sums, digit * PART) + load(left, at))
                counts[digit] += 1
            for digit in range(RADIX):
                store(sums, digit * PART, load(sums, digit * PART) * (rate / max(counts[digit], 1)))
                at = ((turn * left.shape[1] + part) * RADIX + digit) * PART
                store(centres, at, load(centres, at) + load(sums, digit * PART))
            for row in rows:
                at = (row * left.shape[1] + part) * PART
                store(left, at, load(left, at) - load(sums, digits[row, turn, part] * PART))


@called
def _score(rests: Array, terms: Array, scores: Array, lanes: Array, wanted: int) -> float32:
    """Write less half the squared distance of each rest from each centre. Return a bar that `wanted` of those pass.

    Args:
        terms: `[17, 256]`: the centres' columns, and less half their squared lengths.
    """
    highest, bar = load(terms, 0) * float32(0) - float32(np.inf), float32(-np.inf)
    for rest in range(len(rests)):
        own = total(load(rests, rest * PART) * load(rests, rest * PART)) / float32(2)
        for first in range(0, RADIX, 2 * LANES):
            one, two = load(terms, PART * RADIX + first) - own, load(terms, PART * RADIX + first + LANES) - own
            for column in range(PART):
                one = one + load(terms, column * RADIX + first) * rests[rest, column]
                two = two + load(terms, column * RADIX + first + LANES) * rests[rest, column]
            store(scores, rest * RADIX + first, one)
            store(scores, rest * RADIX + first + LANES, two)
            highest = max(highest, max(one, two))
    store(lanes, 0, highest)
    for lane in range(LANES):
        bar = max(bar, lanes[lane] if count_bits(above(highest, lanes[lane])) >= wanted else bar)
    return bar


@compiled
def _choose_digits(left: Array, passes: Array, digits: Array, centres: Array, terms: Array, beam: int) -> None:
    """Search for each part's digits with a beam, and take their centres from what is `left` of it."""
    scores, lanes = np.empty(beam * RADIX, float32), np.empty(LANES, float32)
    best, rests = np.empty((len(centres), beam), float32), np.empty((len(centres) + 1, beam, PART), float32)
    choices = np.zeros((len(centres), beam), np.int64)  # Each is a place in the last pass's beam, and a digit.
    for part in range(left.shape[1]):
        for row in range(len(left)):
            store(rests, 0, load(left, (row * left.shape[1] + part) * PART))
            size, place = 1, 0
            for turn in range(passes[row]):
                kept = beam if turn + 1 < passes[row] else 1
                bar, best[turn] = _score(rests[turn, :size], terms[turn, part], scores, lanes, kept), -np.inf
                for first in range(0, size * RADIX, LANES):
                    bits = above(load(scores, first), bar)
                    while bits:
                        choice, bits = first + first_bit(bits), bits & (bits - 1)
                        if scores[choice] > best[turn, 0]:
                            sift(best, choices, turn, kept, scores[choice], choice)
                for new in range(kept):
                    old, digit = divmod(choices[turn, new], RADIX)
                    centre = load(centres, ((turn * left.shape[1] + part) * RADIX + digit) * PART)
                    store(rests, ((turn + 1) * beam + new) * PART, load(rests, (turn * beam + old) * PART) - centre)
                size = kept
            store(left, (row * left.shape[1] + part) * PART, load(rests, passes[row] * beam * PART))
            for turn in range(passes[row] - 1, -1, -1):
                place, digits[row, turn, part] = divmod(choices[turn, place], RADIX)
