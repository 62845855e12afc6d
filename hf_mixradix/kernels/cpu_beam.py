"""A tree's fixed beam on a CPU, as one compiled function. It finds what an exported graph does."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy import float32
from torch import Tensor

from .bounds import Weights
from .compiling import Array, aligned, called, lean, view
from .cpu_exact import Scores, finish, logit, multiply_rows, project
from .cpu_tables import prefetch_row, row_dot, viewed
from .heap import sift
from .reference import NO_LABEL


class Beam(Scores):
    """The best labels, at most `width` of them, below the `width` best prefixes of each level.

    Args:
        levels: The weights of each routing level, and last of the labels.
        children: For each level, the `[prefixes above, radix]` rows, padded with -1.
        sampled: The labels that stand for those outside the beam.
        cap: A sampled logit counts as at most this many standard deviations above their mean.
    """

    def __init__(
        self, levels: Sequence[Weights], children: Sequence[Tensor], width: int, sampled: range, cap: float
    ) -> None:
        super().__init__(levels[-1])
        self.kernel, self.beam, self.sampled = _follow, width, len(sampled)
        self.copy = (
            tuple(Weights(*map(viewed, level)) for level in levels),
            tuple(map(view, children)),
            sampled.step,
            cap,
        )

    def new_work(self, size: int, k: int, scan: bool) -> Any:
        inputs = aligned(size, len(self.live.centre)), aligned(size, self.width)
        heaps = aligned(1, self.beam), np.empty((1, self.beam), np.int64)
        candidates = self.beam * max(table.shape[1] for table in self.copy[1][1:])
        logits = (
            aligned(size, len(self.copy[0][0].bias)),
            aligned(size, self.sampled),
            aligned(candidates + self.sampled),
        )
        return *inputs, *logits, np.empty(candidates, np.int64), *heaps

    def microseconds(self, scan: bool) -> float:
        return 5.0 * self.beam


@called
def _keep(logits: Array, found: Array, count: int, scores: Array, ids: Array, size: int) -> None:
    for place in range(size):
        scores[0, place], ids[0, place] = -np.inf, -1
    for place in range(count):
        if logits[place] > scores[0, 0] and found[place] >= 0:
            sift(scores, ids, 0, size, logits[place], found[place])


@called
def _score_children(
    parents: Array, table: Array, level: Any, queries: Array, e: int, logits: Array, found: Array
) -> int:
    count = 0
    for parent in parents:
        for digit in range(table.shape[1] if 0 <= parent < len(table) else 0):
            found[count] = table[parent, digit]
            count += 0 <= table[parent, digit] < len(level.bias)
    for place in range(count):
        prefetch_row(level.rows, found[min(place + 4, count - 1)])
        logits[place] = logit(row_dot(level.rows, found[place], queries, e), level, found[place])
    return count


@called
def _normaliser(logits: Array, found: Array, count: int, sample: Array, labels: int, step: int, cap: float) -> Any:
    """Do as `objective.candidate_log_probs`, for the first `count` logits."""
    lives, mean, squares = 0, 0.0, 0.0
    for value in sample:
        if value > NO_LABEL / 2:
            lives, mean, squares = lives + 1, mean + value, squares + float(value) * value
    mean, weight = mean / max(lives, 1), math.log(labels / len(sample))
    highest = mean + cap * math.sqrt(max(squares / max(lives, 1) - mean * mean, 0))
    for place in range(len(sample)):
        logits[count + place] = min(sample[place], highest) + weight
    for place in range(count):
        if found[place] % step == 0:
            logits[count + found[place] // step] = NO_LABEL
    best, mass = float32(NO_LABEL), 0.0
    for place in range(count + len(sample)):
        best = max(best, logits[place])
    for place in range(count + len(sample)):
        mass += math.exp(logits[place] - best)
    return best + math.log(mass)


@lean
def _follow(
    features: Array,
    rows: Array,
    log_probs: Array,
    labels: Array,
    normalisers: Array,
    endings: Array,
    masks: Array,
    haste: float,
    scan: bool,
    work: Any,
    live: Any,
    copy: Any,
) -> None:
    (centred, queries, tops, samples, logits, found, scores, ids), (levels, children, step, cap) = work, copy
    k, width = labels.shape[1], scores.shape[1]
    for start in range(0, len(features), len(queries)):
        n = min(len(queries), len(features) - start)
        project(features[start : start + n], live, centred, queries)
        multiply_rows(levels[0].rows, queries, n, tops)
        for place in range(samples.shape[1]):
            for e in range(n):
                samples[e, place] = logit(row_dot(live.rows, place * step, queries, e), live, place * step)
        for e in range(n):
            for prefix in range(tops.shape[1]):
                tops[e, prefix] = logit(tops[e, prefix], levels[0], prefix)
            _keep(tops[e], children[0][0], min(tops.shape[1], children[0].shape[1]), scores, ids, width)
            count = 0
            for level in range(1, len(levels)):
                count = _score_children(ids[0], children[level], levels[level], queries, e, logits, found)
                _keep(logits, found, count, scores, ids, width if level + 1 < len(levels) else k)
            normalisers[start + e] = _normaliser(logits, found, count, samples[e], len(live.bias), step, cap)
            finish(scores[:, :k], ids[:, :k], 0, normalisers[start + e], log_probs[start + e], labels[start + e])
