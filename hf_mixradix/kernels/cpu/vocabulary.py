"""Scoring and searching a vocabulary of digits. A token's logit is its bias plus one logit for each of its digits.

The search is an inverted multi-index. Tokens that share their first two digits, their last one and roughly their bias
form a *cell*, and the sum of those logits is its *estimate*. Cells are scored from the highest estimate down, until the
spread of the scored tokens around their estimates says that few of the best can be left.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from numpy import float32
from torch import Tensor

from .compiling import Array, compiled, in_threads, inlined, view

# Chosen by hand. `benchmarks.many_tokens` measures the outcome.
LEADING_AXES = 2
BIAS_STEP = 2.0
"""The biases within a cell differ by less than this."""
MAX_BIAS_STEPS = 31
BINS = 256
"""The estimates are sorted only this finely."""
FIRST_TOKENS = 2**14
GROWTH = 2
"""The first round scores this many tokens, and each later one multiplies their number by this."""
MISSED_SHARE = 0.005
"""Of the `k` best, as the spread predicts it."""
TOKENS_PER_MICROSECOND = 200


@inlined
def _logit(codes: Array, token: int, digit_logits: Array, radix: int, axes: int) -> float32:
    """Sum the logits of a token's first `axes` digits, and that of its last, which takes two bytes."""
    last_axis = codes.shape[1] - 2
    row = np.uintp(token)
    last_digit = codes[row, np.uintp(last_axis)] + 256 * codes[row, np.uintp(last_axis + 1)]
    total = digit_logits[np.uintp(last_axis * radix + last_digit)]
    for axis in range(axes):
        total += digit_logits[np.uintp(axis * radix + codes[row, np.uintp(axis)])]
    return total


@compiled
def _logits(digit_logits: Array, out: Array, codes: Array, bias: Array, radix: int, axes: int) -> None:
    for query in range(len(out)):
        for token in range(len(codes)):
            out[query, token] = bias[token] + _logit(codes, token, digit_logits[query], radix, axes)


def token_logits(digit_logits: Tensor, codes: Tensor, bias: Tensor, radix: int) -> Tensor:
    """Return the fp32 `[n, tokens]` logits, from fp32 `[n, digits]` ones and uint8 `[tokens, axes + 2]` codes."""
    out = torch.empty(len(digit_logits), len(codes))
    shared = view(codes), view(bias.float()), radix, codes.shape[1] - 2
    in_threads(_logits, (view(digit_logits), view(out)), *shared, microseconds=out.numel() / TOKENS_PER_MICROSECOND)
    return out


@compiled
def _bin_cells(estimates: Array, top: float32, bins_per_nat: float32, starts: Array, bins: Array, sizes: Array) -> None:
    """Give each cell its bin, from 0 for the `top` estimate, and count each bin's tokens."""
    for cell in range(len(estimates)):
        bins[cell] = min(float32(BINS - 1), (top - estimates[cell]) * bins_per_nat)
    for cell in range(len(estimates)):
        sizes[bins[cell]] += starts[cell + 1] - starts[cell]


@compiled
def _score_cells(
    cells: Array, starts: Array, codes: Array, bias: Array, digit_logits: Array, radix: int, logits: Array, rows: Array
) -> None:
    found = 0
    for cell in cells:
        for row in range(starts[cell], starts[cell + 1]):
            logits[found] = bias[row] + _logit(codes, row, digit_logits, radix, codes.shape[1] - 2)
            rows[found] = row
            found += 1


class Found(NamedTuple):
    logits: Array
    tokens: Array
    """Both are `[k]`, best first."""
    normaliser: float
    """An estimate of the logsumexp over all tokens that are not excluded."""


class CellIndex:
    """A copy of the `live` tokens' codes and biases, sorted by cell. It is built for one revision of the table."""

    def __init__(self, codes: Tensor, bias: Tensor, live: Tensor, radix: int) -> None:
        self.radix = radix
        self.leading_axes = min(LEADING_AXES, codes.shape[1] - 2)
        biases = view(bias.float())
        keys = np.minimum((biases.max() - biases) / BIAS_STEP, MAX_BIAS_STEPS).astype(np.int64)
        for column in (-1, -2, *range(self.leading_axes)):
            keys *= 256
            keys += view(codes)[:, column]
        keys[~view(live)] = np.iinfo(np.int64).max
        self.tokens = np.argsort(keys)[: int(live.sum())].astype(np.int32)
        self.codes = view(codes)[self.tokens]
        self.bias = biases[self.tokens]

        firsts = np.flatnonzero(np.diff(keys[self.tokens], prepend=-1))
        self.starts = np.append(firsts, len(self.tokens)).astype(np.int32)
        self.cell_codes = self.codes[firsts]
        self.cell_bias = np.maximum.reduceat(self.bias, firsts)

    def search(self, digit_logits: Array, k: int, excluded: Array) -> Found:
        """Return the best `k` tokens for one query's finite `[digits]` logits, without some `[m]` ids.

        There must be at least `k + m` tokens.
        """
        estimates = np.empty((1, len(self.cell_bias)), float32)
        _logits(digit_logits[None], estimates, self.cell_codes, self.cell_bias, self.radix, self.leading_axes)
        estimates = estimates[0]
        top = estimates.max()
        bin_width = max(float(top - estimates.min()) / BINS, 1e-6)
        bins = np.empty(len(estimates), np.uint8)
        sizes = np.zeros(BINS, np.int64)
        _bin_cells(estimates, top, float32(1 / bin_width), self.starts, bins, sizes)
        bin_estimates = top - bin_width * (np.arange(BINS) + 0.5)
        totals = sizes.cumsum()

        wanted = k + len(excluded)
        best_logits = np.empty(0, float32)
        best_rows = np.empty(0, np.int32)
        log_mass = -math.inf
        done = 0
        budget = max(FIRST_TOKENS, wanted)
        while done < BINS and sizes[done:].any():
            end = min(BINS, 1 + int(np.searchsorted(totals, budget)))
            cells = np.flatnonzero((bins >= done) & (bins < end))
            logits = np.empty(sizes[done:end].sum(), float32)
            rows = np.empty(len(logits), np.int32)
            _score_cells(cells, self.starts, self.codes, self.bias, digit_logits, self.radix, logits, rows)
            best_logits, best_rows = _largest(np.append(best_logits, logits), np.append(best_rows, rows), wanted)
            round_mass = _logsumexp(logits)
            log_mass = np.logaddexp(log_mass, round_mass)

            # The cells that are left are taken to differ from their estimates as those of this round did.
            errors = logits - estimates[cells].repeat(self.starts[cells + 1] - self.starts[cells])
            mass_ratio = round_mass - _logsumexp(bin_estimates[done:end], sizes[done:end])
            done = end
            budget = GROWTH * totals[end - 1]
            margins = (best_logits.min() - bin_estimates[done:] - errors.mean()) / max(errors.std(), 1e-6)
            expected_misses = sizes[done:] @ torch.special.ndtr(torch.from_numpy(-margins)).numpy()
            if expected_misses < MISSED_SHARE * k:
                break
        if sizes[done:].any():
            log_mass = np.logaddexp(log_mass, mass_ratio + _logsumexp(bin_estimates[done:], sizes[done:]))
        return _without(excluded, best_logits, self.tokens[best_rows], float(log_mass), k)


def _largest(logits: Array, rows: Array, count: int) -> tuple[Array, Array]:
    kept = np.argpartition(logits, -count)[-count:]
    return logits[kept], rows[kept]


def _logsumexp(values: Array, counts: Array | float = 1.0) -> float:
    top = values.max()
    return float(top + np.log(max((np.exp(values - top) * counts).sum(), 1e-300)))


def _without(excluded: Array, logits: Array, tokens: Array, log_mass: float, k: int) -> Found:
    """Drop the excluded tokens from the best ones, and their mass from the normaliser. The others' is slight."""
    is_excluded = (tokens[:, None] == excluded).any(1)
    kept = np.flatnonzero(~is_excluded)
    best_first = kept[np.argsort(-logits[kept])[:k]]
    share_left = 1 - np.exp(logits[is_excluded] - log_mass).sum()
    normaliser = max(log_mass + math.log(max(share_left, 1e-30)), _logsumexp(logits[kept]))
    return Found(logits[best_first], tokens[best_first], normaliser)
