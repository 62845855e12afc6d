"""The search on a CPU, as one compiled function.

A *prefilter*, a four-bit copy of the rows, gives each label of a group a rough logit and a margin of error. Only a
label whose margin reaches the best `k` so far is scored again from its live row. `bounds` explains which groups are
scored at all.
"""

import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy import float32
from torch import Tensor

from .bounds import (
    DEVIATIONS,
    FIRST_GROUPS,
    LEAST_K,
    LIFT,
    MOST_WANTED,
    Found,
    Rows,
    Weights,
    sample_of,
    summaries,
    without_strays,
)
from .compiling import Array, compiled, dot, in_threads, inlined, number, view
from .reference import NO_LABEL, SCALE, SHORTEST
from .simd import LANES, STEP, largest, load, products, store, total

MARGIN = 4.0
"""A rough logit's margin, in standard deviations of its rounding error."""
OUTLIER = 10.0
MOST_OUTLIERS = 8
"""A language model's features have a few huge columns, whose rounding would swamp the rest. Those that are this many
times the median in the typical query are kept in fp32. The summaries leave them out, so every group is then scored."""
EXAMPLES_AT_ONCE = 64
"""These share each read of a group, which is then in the cache for all but the first."""
FOUND, GAVE_UP, EDITED = range(3)
"""How an example ended: with its labels, as too costly or not finite, or at a row that differs from its copy."""

_STEP, _ALONG, _OFFSET, _LENGTH, _CHECK, _OUTLIERS = range(6)
_SCALE, _ZERO, _SHIFT, _SPREAD, _BEST, _MASS, _BUDGET = range(7)


class Prefilter:
    """A tree's search over one version of its rows.

    Args:
        groups: `[groups, 16 or 32]` labels, padded with -1.
        live: The tensors that exact logits are computed from.
    """

    def __init__(self, rows: Rows, groups: Tensor, typical_query: Tensor, live: Weights) -> None:
        mean_row, width = sample_of(rows).mean(0), len(typical_query)
        groups = without_strays(rows, groups, mean_row)
        groups = F.pad(groups, (0, 0, 0, -len(groups) % LANES), value=-1)
        probe = torch.randn(width, generator=torch.Generator().manual_seed(0))
        tiles, sizes = groups.numel() // LANES, abs(typical_query.numpy(force=True))
        largest_first = np.argsort(-sizes)[:MOST_OUTLIERS]
        outliers = torch.from_numpy(largest_first[sizes[largest_first] > OUTLIER * np.median(sizes)])
        ordinary = torch.ones(width).index_fill_(0, outliers, 0)
        # NumPy asks for huge pages, which make scattered reads cheaper.
        codes = _aligned((tiles, -(-width // STEP) * STEP // 8, LANES, 4))
        terms, direction_codes, group_terms, done = torch.empty(tiles, _OUTLIERS + len(outliers), LANES), [], [], 0
        for summary, weights, offsets in summaries(rows, groups, mean_row, typical_query):
            rounded, direction_steps = _rounded(summary.directions * ordinary)
            directions = rounded * direction_steps[:, None]
            direction_codes.append(_packed(rounded))
            group_terms.append(torch.stack([direction_steps, *summary[1:]]))
            checks, exact = weights @ probe + offsets + mean_row @ probe, weights[..., outliers].unbind(2)
            along = torch.bmm(weights.index_fill_(2, outliers, 0), directions.unsqueeze(2)).squeeze(2)
            lengths = weights.norm(dim=2)
            # What a row shares with its group is known already, so the bits go to the rest.
            rounded, steps = _rounded(weights.addcmul_(along.unsqueeze(2), directions.unsqueeze(1), value=-1))
            part = slice(done, done := done + offsets.numel() // LANES)
            torch.from_numpy(codes[part]).copy_(_packed(rounded.flatten(0, 1)))
            own = (steps, along, offsets, lengths, checks, *exact)
            terms[part] = torch.stack([term.reshape(-1, LANES) for term in own], 1)
        vectors = torch.stack([typical_query, mean_row, probe + typical_query, ordinary])
        copies = (groups, terms, torch.cat(direction_codes), torch.cat(group_terms, 1), vectors, outliers)
        self.arrays = (*map(view, live), codes, *(tensor.contiguous().numpy() for tensor in copies))
        self.num_labels, self.must_scan = len(rows.bias), len(outliers) > 0
        self.is_finite = bool(np.isfinite(terms.numpy()).all())

    def search(self, features: Tensor, k: int, scan: bool) -> Found:
        """Return the best `k` labels for `[n, hidden]` features.

        Args:
            scan: Score every group.
        """
        inputs = features.float().contiguous().numpy(force=True)
        scan = scan or self.must_scan
        n, kept = len(inputs), k if scan else max(k, LEAST_K)
        parts = inputs, np.empty((n, kept), float32), np.empty((n, kept), np.int64), np.zeros(n, np.uint8)
        normalisers = np.empty(n, float32)
        if self.is_finite:
            work = n * (15 + self.num_labels / (500 if scan else 2500))
            in_threads(_search, (*parts, normalisers), scan, *self.arrays, microseconds=work)
        else:
            parts[3].fill(GAVE_UP)
        log_probs, labels = (torch.from_numpy(np.ascontiguousarray(part[:, :k])) for part in parts[1:3])
        endings = parts[3]
        if not np.count_nonzero(endings):
            return Found(log_probs, labels, torch.from_numpy(normalisers))
        return Found(log_probs, labels, *map(torch.from_numpy, (normalisers, endings.nonzero()[0])), EDITED in endings)


def _aligned(shape: tuple[int, ...]) -> Array:
    memory = np.empty(math.prod(shape) + 64, np.uint8)
    return memory[-memory.ctypes.data % 64 :][: math.prod(shape)].reshape(shape)


def _rounded(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Return `[..., width]` rows as whole numbers from -7 to 7, and the step of each."""
    steps = rows.abs().amax(-1) / 7
    return (rows / steps.clamp_min(1e-30).unsqueeze(-1)).round_(), steps


def _packed(rounded: Tensor) -> Tensor:
    """Return `[rows, width]` whole numbers in the layout of `simd.products`, each raised by 8."""
    nibbles = F.pad(rounded.to(torch.int8) + 8, (0, -rounded.shape[1] % STEP)).view(torch.int32)
    words = nibbles[:, ::2] | nibbles[:, 1::2] << 4
    return words.unflatten(0, (-1, LANES)).mT.contiguous().unsqueeze(3).view(torch.uint8)


@inlined
def _exp(x: Any) -> Any:
    """Return e^x for x up to 0, within a thousandth down to -10, from operations that vectorise."""
    x = max(x, float32(-60)) * float32(1 / 64)
    x = ((((x * float32(1 / 24) + float32(1 / 6)) * x + float32(0.5)) * x) + float32(1)) * x + float32(1)
    for _ in range(6):
        x = x * x
    return x


@inlined
def _sift(scores: Array, ids: Array, row: int, size: int, score: float32, new: int) -> None:
    """Replace the least entry of the heap in the first `size` columns of a row."""
    place = 0
    while 2 * place + 1 < size:
        left = 2 * place + 1
        child = left + (scores[row, min(left + 1, size - 1)] < scores[row, left])
        if scores[row, child] >= score:
            break
        scores[row, place], ids[row, place] = scores[row, child], ids[row, child]
        place = child
    scores[row, place], ids[row, place] = score, new


@inlined
def _sort(scores: Array, ids: Array, row: int) -> None:
    """Turn a heap into a list, best first."""
    for size in range(scores.shape[1] - 1, 0, -1):
        score, last = scores[row, size], ids[row, size]
        scores[row, size], ids[row, size] = scores[row, 0], ids[row, 0]
        _sift(scores, ids, row, size, score, last)


@inlined
def _project(features: Array, centre: Array, projection: Array, centred: Array, queries: Array) -> None:
    """Do `reference.project`, or copy the features if there is no projection."""
    for e in range(len(features)):
        for column in range(features.shape[1]):
            if len(projection):
                centred[e, column] = features[e, column] - number(centre[column])
            else:
                queries[e, column] = features[e, column]
    for column in range(len(projection)):
        for e in range(len(features)):
            queries[e, column] = dot(projection, column, centred, e)
    for e in range(len(features) if len(projection) else 0):
        factor = float32(SCALE / max(math.sqrt(dot(queries, e, queries, e)), SHORTEST))
        for column in range(queries.shape[1]):
            queries[e, column] *= factor


@inlined
def _round_query(queries: Array, e: int, vectors: Array, rounded: Array, state: Array) -> None:
    """Write a query, less the typical one, as int8, and the numbers that go with it."""
    width, extent, squares, shift, whole = queries.shape[1], float32(1e-30), float32(0), float32(0), 0
    for column in range(width):
        value = queries[e, column] - vectors[0, column]
        shift, value = shift + value * vectors[1, column], value * vectors[3, column]
        extent, squares = max(extent, abs(value)), squares + value * value
    for column in range(width):
        value = (queries[e, column] - vectors[0, column]) * vectors[3, column]
        rounded[e, column] = np.int8(np.rint(value * (float32(127) / extent)))
        whole += rounded[e, column]
    state[e, _SCALE], state[e, _ZERO], state[e, _SHIFT] = extent / 127, -8 * whole, shift
    state[e, _SPREAD], state[e, _BEST], state[e, _MASS] = math.sqrt(squares / width), NO_LABEL, 0


@inlined
def _score_group(group: int, e: int, direction: float32, found: Any, query: Any, live: Any, copy: Any) -> None:
    """Score a group's labels for one example, keep the best, and add up their probability."""
    (scores, labels, endings), (queries, rounded, state, lanes) = found, query
    (rows, scales, bias), (codes, groups, terms, vectors, outliers) = live, copy
    scale, deviations = state[e, _SCALE], float32(MARGIN / math.sqrt(12))
    per_step, per_length = deviations * state[e, _SPREAD] * math.sqrt(float32(queries.shape[1])), deviations * scale
    tiles = groups.shape[1] // LANES
    for tile in range(group * tiles, (group + 1) * tiles):
        at = tile * terms.shape[1] * LANES
        steps = load(terms, at + _STEP * LANES)
        rough = (products(codes, tile, rounded, e) + state[e, _ZERO]) * steps * scale
        rough = rough + load(terms, at + _ALONG * LANES) * direction + load(terms, at + _OFFSET * LANES)
        for place in range(len(outliers)):
            value = queries[e, outliers[place]] - vectors[0, outliers[place]]
            rough = rough + load(terms, at + (_OUTLIERS + place) * LANES) * value
        most = rough + steps * per_step + load(terms, at + _LENGTH * LANES) * per_length
        if largest(most) > scores[e, 0]:
            store(lanes, 0, rough)
            store(lanes, LANES, most)
            while True:
                lane = 0
                for other in range(1, LANES):
                    lane = other if lanes[1, other] > lanes[1, lane] else lane
                label = groups[group, tile % tiles * LANES + lane]
                if label < 0 or not lanes[1, lane] > scores[e, 0]:
                    break
                factor, own = number(scales[label, 0]) if len(scales) else float32(1), number(bias[label])
                check, copied = dot(rows, label, vectors, 2) * factor + own, terms[tile, _CHECK, lane]
                if abs(check - copied) > 1e-3 * (abs(copied) + terms[tile, _LENGTH, lane]) + 1e-5:
                    endings[e] = EDITED
                logit = dot(rows, label, queries, e) * factor + own - state[e, _SHIFT]
                lanes[0, lane], lanes[1, lane] = logit, NO_LABEL
                state[e, _BUDGET] -= 1
                if logit > scores[e, 0]:
                    _sift(scores, labels, e, scores.shape[1], logit, label)
                if logit > state[e, _BEST]:
                    state[e, _MASS] *= _exp(state[e, _BEST] - logit)
                    state[e, _BEST] = logit
            rough = load(lanes, 0)
        state[e, _MASS] += total(_exp(rough + -state[e, _BEST]))


@inlined
def _is_near(score: float32, bar: float32, summary: Array, group: int) -> Any:
    gap = bar - summary[2, group]
    return (gap <= 0) | (score > summary[1, group] * gap)


@inlined
def _choose_groups(directions: Array, wanted: Array, e: int, bar: float32, state: Array, summary: Array) -> None:
    """Unmark the groups that should hold no label above `bar`, and add an estimate of their probability."""
    spread, best, mass, near = state[e, _SPREAD], state[e, _BEST], float32(0), 0
    reach, half_variance = float32(DEVIATIONS) * spread, spread * spread / float32(2)
    for group in range(directions.shape[1]):
        near += _is_near(directions[e, group] + reach, bar, summary, group)
    if near > MOST_WANTED * directions.shape[1]:
        return
    for group in range(directions.shape[1]):
        is_open, is_near = wanted[e, group], _is_near(directions[e, group] + reach, bar, summary, group)
        estimate = summary[3, group] * directions[e, group] + summary[4, group] + summary[5, group] * half_variance
        mass += _exp(min(estimate - best, float32(0))) if is_open & ~is_near else float32(0)
        wanted[e, group] = is_open & is_near
    state[e, _MASS] += mass


@compiled
def _search(
    features: Array,
    all_scores: Array,
    all_labels: Array,
    all_endings: Array,
    normalisers: Array,
    scan: bool,
    centre: Array,
    projection: Array,
    rows: Array,
    scales: Array,
    bias: Array,
    codes: Array,
    groups: Array,
    terms: Array,
    direction_codes: Array,
    summary: Array,
    vectors: Array,
    outliers: Array,
) -> None:
    count, k = len(groups), all_scores.shape[1]
    firsts = min(count, FIRST_GROUPS + k // 4)
    size = max(1, min(len(features), EXAMPLES_AT_ONCE, 2**21 // count))
    centred, queries = np.empty((size, features.shape[1]), float32), np.empty((size, rows.shape[1]), float32)
    rounded, state = np.empty((size, 8 * codes.shape[1]), np.int8), np.empty((size, 7), float32)
    directions, wanted = np.empty((size, count), float32), np.empty((size, count), np.bool_)
    first_scores = np.empty((1, firsts), float32)
    first_groups = np.empty((1, firsts), np.int64)
    query, live = (queries, rounded, state, np.empty((2, LANES), float32)), (rows, scales, bias)
    copy = codes, groups, terms, vectors, outliers
    for start in range(0, len(features), size):
        part = slice(start, start + size)
        found = scores, labels, endings = all_scores[part], all_labels[part], all_endings[part]
        examples = len(scores)
        _project(features[part], centre, projection, centred, queries)
        for e in range(examples):
            for column in range(queries.shape[1], rounded.shape[1]):
                rounded[e, column] = 0
            _round_query(queries, e, vectors, rounded, state)
            state[e, _BUDGET] = len(rows) // 4 if math.isfinite(state[e, _SPREAD] + state[e, _SHIFT]) else -1
        for tile in range(count // LANES):
            for e in range(examples):
                whole = products(direction_codes, tile, rounded, e) + state[e, _ZERO]
                store(directions, e * count + tile * LANES, whole * load(summary, tile * LANES) * state[e, _SCALE])
        for e in range(examples):
            for place in range(k):
                scores[e, place], labels[e, place] = NO_LABEL, -1
            for place in range(firsts):
                first_scores[0, place], first_groups[0, place] = NO_LABEL / 2, -1
            for group in range(count):
                wanted[e, group] = True
                promise = directions[e, group] * summary[3, group] + summary[4, group]
                if promise > first_scores[0, 0]:
                    _sift(first_scores, first_groups, 0, firsts, promise, group)
            _sort(first_scores, first_groups, 0)
            for place in range(firsts):
                first = first_groups[0, place]
                if first >= 0 and state[e, _BUDGET] >= 0:
                    _score_group(first, e, directions[e, first], found, query, live, copy)
                    wanted[e, first] = False
            if not scan:
                lift = min((state[e, _BEST] - scores[e, 0]) / 2, LIFT / k * state[e, _SPREAD])
                _choose_groups(directions, wanted, e, float32(scores[e, 0] + lift), state, summary)
        for group in range(count):
            for e in range(examples):
                if wanted[e, group] and state[e, _BUDGET] >= 0:
                    _score_group(group, e, directions[e, group], found, query, live, copy)
        for e in range(examples):
            _sort(scores, labels, e)
            normaliser = state[e, _BEST] + math.log(state[e, _MASS])
            normalisers[start + e] = normaliser + state[e, _SHIFT]
            for place in range(k):
                scores[e, place] -= normaliser
            if endings[e] == FOUND and (state[e, _BUDGET] < 0 or labels[e, k - 1] < 0 or not math.isfinite(normaliser)):
                endings[e] = GAVE_UP
