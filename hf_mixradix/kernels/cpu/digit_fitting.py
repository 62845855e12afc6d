"""Fits a residual product quantiser to a table's rows, on a CPU. It uses no global random state.

A row is split into *subspaces* of 16 columns. Each *stage* gives every subspace a one-byte code (a digit of radix 256)
that names one of 256 *centroids*, and a subspace is decoded as the sum of its stages' centroids. Rows may have
different numbers of stages. A stage costs half a bit a weight, and leaves a little over half of the squared error.

A subspace is exactly one SIMD vector, so the kernels read it with `load`, which takes an index into the flat array.
"""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from numpy import float32
from torch import Tensor

from ..digit_format import CENTROIDS, ROWS_PER_START, SUBSPACE_WIDTH
from ..reference import BLOCK
from ..types import Digits
from .compiling import Array, compiled, in_threads, not_inlined, view
from .heap import replace_min
from .simd import LANES, above, count_bits, first_bit, load, store, total

INT8_MAX = 127

# Chosen by hand.
TRAINING_ROWS = 64 * CENTROIDS
"""How many rows each stage's centroids are fitted on."""
DEEP_ROWS = 16 * CENTROIDS
"""Under a metric, so many of them are given every stage, but at most a quarter."""
STAGE_ITERATIONS = 2
"""K-means iterations for each stage by itself."""
JOINT_ITERATIONS = 4
"""Further iterations that refine all stages together."""
JOINT_BEAM = 4
"""The encoder's beam width during the joint iterations."""
FINAL_BEAM = 8
"""Its beam width for the codes that are kept."""
OVER_RELAXATION = 1.7
"""In all joint iterations but the last, a centroid moves by this many times its mean residual, to converge sooner."""
MIN_ALIGNMENT = 0.1
"""A lower bound on the dot product of a unit row with its reconstruction, which the row's scale is divided by."""
CODES_ENCODED_PER_MICROSECOND = 20
CODES_UPDATED_PER_MICROSECOND = 200
"""Rough throughputs, which decide how many threads are worth using."""


def fit_digits(
    read: Callable[[Tensor], Tensor], width: int, stages: Tensor, metric: Tensor | None = None
) -> tuple[Digits, Tensor]:
    """Quantise a table's rows, and return them with their `[rows, 1]` scales.

    Args:
        read: Returns the `[m, width]` rows of `[m]` ids.
        stages: `[rows]`: how many stages each row gets.
        metric: `[width, width]`, positive definite: a row's error `e` costs `e @ metric @ e`. With it, the rows
            themselves are quantised, and their scales are 1. Without it, their directions are.
    """
    quantiser = _DirectionQuantiser() if metric is None else _MetricQuantiser(metric)
    sample = _training_sample(stages)
    centroids = quantiser.fit(read(sample), stages[sample])
    centroid_scales = centroids.abs().amax((2, 3), keepdim=True) / INT8_MAX
    int8_centroids = (centroids / centroid_scales.clamp_min(1e-30)).round().to(torch.int8)
    rounded_centroids = int8_centroids * centroid_scales

    max_stages, num_subspaces = centroids.shape[:2]
    starts = F.pad(stages.cumsum(0), (1, 0))
    codes = torch.empty(int(starts[-1]), num_subspaces, dtype=torch.uint8)
    scales = torch.empty(len(stages), 1)
    chunk_rows = max(1, BLOCK // 4 // width)
    for ids in torch.arange(len(stages)).split(chunk_rows):
        padded_codes, scales[ids, 0] = quantiser.encode(read(ids), stages[ids], rounded_centroids)
        has_stage = torch.arange(max_stages) < stages[ids, None]
        codes[starts[ids[0]] : starts[ids[-1] + 1]] = padded_codes[has_stage]

    run_starts = starts[::ROWS_PER_START]
    offsets = starts - run_starts.repeat_interleave(ROWS_PER_START)[: len(starts)]
    return Digits(codes, run_starts.int(), offsets.byte(), int8_centroids, centroid_scales.flatten(1)), scales


class _DirectionQuantiser:
    """Quantises the directions of `[n, width]` rows, and gives each a scale."""

    def fit(self, rows: Tensor, stages: Tensor) -> Tensor:
        """Return `[max stages, subspaces, 256, 16]` centroids."""
        return _fit_centroids(_subvectors(F.normalize(rows)), stages)

    def encode(self, rows: Tensor, stages: Tensor, centroids: Tensor) -> tuple[Tensor, Tensor]:
        """Return `[n, max stages, subspaces]` codes and `[n]` scales."""
        points = _subvectors(F.normalize(rows))
        codes, residuals = _encode(points, stages, centroids, FINAL_BEAM)
        # The queries that a row wins point along it, so its scale is chosen to leave no error in that direction.
        alignment = (points * (points - residuals)).sum((1, 2))
        return codes, rows.norm(dim=1) / alignment.clamp_min(MIN_ALIGNMENT)


class _MetricQuantiser:
    """Quantises rows a subspace at a time, and has the later subspaces make up for each one's error, as GPTQ does.

    Its methods are those of `_DirectionQuantiser`.
    """

    def __init__(self, metric: Tensor) -> None:
        padded = torch.block_diag(metric.double(), torch.eye(-len(metric) % SUBSPACE_WIDTH, dtype=torch.double))
        factor = torch.linalg.cholesky(padded.inverse(), upper=True)
        num_subspaces = len(factor) // SUBSPACE_WIDTH
        blocks = factor.view(num_subspaces, SUBSPACE_WIDTH, num_subspaces, SUBSPACE_WIDTH)
        diagonal_blocks = blocks.diagonal(dim1=0, dim2=2).permute(2, 0, 1)
        self.feedback = factor.float().view(num_subspaces, SUBSPACE_WIDTH, -1)
        """`[subspaces, 16, width]`: how a subspace's whitened error shifts the columns after it."""
        self.whitening = diagonal_blocks.inverse().float()
        """`[subspaces, 16, 16]`: after it, a subspace's error costs its squared length."""

    def fit(self, rows: Tensor, stages: Tensor) -> Tensor:
        # Centroids would memorise the few rows that have the last stages, and miss them once feedback has moved them.
        stages = stages.clone()
        stages[: min(DEEP_ROWS, len(rows) // 4)] = stages.max()
        points = _subvectors(rows)
        mean = points.mean(0)  # The centroids are seeded around zero.
        whitened = torch.einsum("nsi,sij->nsj", points - mean, self.whitening).contiguous()
        centroids = _fit_centroids(whitened, stages) @ self.whitening.inverse()
        centroids[0] += mean[:, None]  # Every row has the first stage.
        return centroids

    def encode(self, rows: Tensor, stages: Tensor, centroids: Tensor) -> tuple[Tensor, Tensor]:
        targets = _subvectors(rows).flatten(1).clone()
        codes = []
        for subspace, whitening in enumerate(self.whitening):
            end = (subspace + 1) * SUBSPACE_WIDTH
            points = targets[:, end - SUBSPACE_WIDTH : end] @ whitening
            codebooks = centroids[:, subspace, None] @ whitening
            subspace_codes, residuals = _encode(points[:, None], stages, codebooks, FINAL_BEAM)
            targets[:, end:].addmm_(residuals[:, 0], self.feedback[subspace, :, end:], alpha=-1)
            codes.append(subspace_codes)
        return torch.cat(codes, dim=2), torch.ones(len(rows))


def _training_sample(stages: Tensor) -> Tensor:
    """Return row ids in a random order, with `TRAINING_ROWS` for each stage that so many rows have."""
    order = torch.randperm(len(stages), generator=torch.Generator().manual_seed(0))
    shuffled_stages = stages[order]
    positions = [(shuffled_stages > stage).nonzero()[:TRAINING_ROWS, 0] for stage in range(int(stages.max()))]
    return order[torch.cat(positions).unique()]


def _subvectors(rows: Tensor) -> Tensor:
    """Split `[n, width]` rows into `[n, subspaces, 16]`, padded with zeros."""
    padded = F.pad(rows, (0, -rows.shape[1] % SUBSPACE_WIDTH))
    return padded.view(len(rows), padded.shape[1] // SUBSPACE_WIDTH, SUBSPACE_WIDTH)


def _fit_centroids(points: Tensor, stages: Tensor) -> Tensor:
    """Return `[max stages, subspaces, 256, 16]` centroids for `[n, subspaces, 16]` points that are in random order."""
    centroids = torch.empty(int(stages.max()), points.shape[1], CENTROIDS, SUBSPACE_WIDTH)
    residuals = points.clone()
    for stage, stage_centroids in enumerate(centroids.split(1)):
        ids = (stages > stage).nonzero()[:, 0]
        # A point that seeded a centroid has a small residual, so each stage is seeded from other points.
        seeds = ids[torch.arange(stage * CENTROIDS, (stage + 1) * CENTROIDS) % len(ids)]
        stage_centroids[0] = residuals[seeds].transpose(0, 1) / 2
        one_stage = torch.ones_like(ids)
        for _ in range(STAGE_ITERATIONS):
            next_residuals = _kmeans_iteration(stage_centroids, residuals[ids], one_stage, beam=1, relaxation=1.0)
        residuals[ids] = next_residuals

    for _ in range(JOINT_ITERATIONS - 1):
        _kmeans_iteration(centroids, points, stages, JOINT_BEAM, OVER_RELAXATION)
    _kmeans_iteration(centroids, points, stages, JOINT_BEAM, relaxation=1.0)
    return centroids


def _kmeans_iteration(centroids: Tensor, points: Tensor, stages: Tensor, beam: int, relaxation: float) -> Tensor:
    """Encode the points, update the centroids in place, and return the new residuals."""
    codes, residuals = _encode(points, stages, centroids, beam)
    subspaces = np.arange(points.shape[1])
    shared = view(centroids), view(residuals), view(codes), view(stages), relaxation
    in_threads(_update_centroids, (subspaces,), *shared, microseconds=codes.numel() / CODES_UPDATED_PER_MICROSECOND)
    return residuals


def _encode(points: Tensor, stages: Tensor, centroids: Tensor, beam: int) -> tuple[Tensor, Tensor]:
    """Encode `[n, subspaces, 16]` points, and return their `[n, max stages, subspaces]` codes and their residuals."""
    codes = torch.empty(len(points), *centroids.shape[:2], dtype=torch.uint8)
    residuals = points.clone()
    centroid_biases = centroids.square().sum(3, keepdim=True) / -2
    augmented = torch.cat([centroids, centroid_biases], 3).mT
    per_point = view(residuals), view(stages), view(codes)
    microseconds = beam * codes.numel() / CODES_ENCODED_PER_MICROSECOND
    in_threads(_beam_encode, per_point, view(centroids), view(augmented), beam, microseconds=microseconds)
    return codes, residuals


@compiled
def _update_centroids(
    subspaces: Array, centroids: Array, residuals: Array, codes: Array, stages: Array, relaxation: float
) -> None:
    """Move each centroid by `relaxation` times its points' mean residual, a stage at a time, and update those."""
    num_subspaces = residuals.shape[1]
    for subspace in subspaces:
        for stage in range(len(centroids)):
            shifts = np.zeros((CENTROIDS, SUBSPACE_WIDTH), float32)
            counts = np.zeros(CENTROIDS, float32)
            rows = (stages > stage).nonzero()[0]
            for row in rows:
                code = codes[row, stage, subspace]
                residual_at = (row * num_subspaces + subspace) * SUBSPACE_WIDTH
                store(shifts, code * SUBSPACE_WIDTH, load(shifts, code * SUBSPACE_WIDTH) + load(residuals, residual_at))
                counts[code] += 1
            for code in range(CENTROIDS):
                shift = load(shifts, code * SUBSPACE_WIDTH) * (relaxation / max(counts[code], 1))
                store(shifts, code * SUBSPACE_WIDTH, shift)
                centroid_at = ((stage * num_subspaces + subspace) * CENTROIDS + code) * SUBSPACE_WIDTH
                store(centroids, centroid_at, load(centroids, centroid_at) + load(shifts, code * SUBSPACE_WIDTH))
            for row in rows:
                shift = load(shifts, codes[row, stage, subspace] * SUBSPACE_WIDTH)
                residual_at = (row * num_subspaces + subspace) * SUBSPACE_WIDTH
                store(residuals, residual_at, load(residuals, residual_at) - shift)


@not_inlined
def _score_centroids(residuals: Array, augmented: Array, scores: Array, lanes: Array, num_kept: int) -> float32:
    """Score each residual against each centroid, and return a threshold that at least `num_kept` scores exceed.

    Args:
        residuals: `[beam, 16]`.
        augmented: `[17, 256]`: the transposed centroids, and then `-|centroid|^2 / 2`.
        scores: The flat `[beam * 256]` output: `-|residual - centroid|^2 / 2`.
        lanes: Scratch space for one vector.
    """
    lane_maxima = load(augmented, 0) * float32(0) - float32(np.inf)
    for entry in range(len(residuals)):
        residual = load(residuals, entry * SUBSPACE_WIDTH)
        half_square = total(residual * residual) / float32(2)
        for code in range(0, CENTROIDS, 2 * LANES):  # Two independent sums hide the latency of each other's additions.
            low = load(augmented, SUBSPACE_WIDTH * CENTROIDS + code) - half_square
            high = load(augmented, SUBSPACE_WIDTH * CENTROIDS + code + LANES) - half_square
            for column in range(SUBSPACE_WIDTH):
                low = low + load(augmented, column * CENTROIDS + code) * residuals[entry, column]
                high = high + load(augmented, column * CENTROIDS + code + LANES) * residuals[entry, column]
            store(scores, entry * CENTROIDS + code, low)
            store(scores, entry * CENTROIDS + code + LANES, high)
            lane_maxima = max(lane_maxima, max(low, high))

    store(lanes, 0, lane_maxima)
    threshold = float32(-np.inf)
    for lane in range(LANES):
        num_higher = count_bits(above(lane_maxima, lanes[lane]))
        candidate = lanes[lane] if num_higher >= num_kept else threshold
        threshold = max(threshold, candidate)
    return threshold


@compiled
def _beam_encode(residuals: Array, stages: Array, codes: Array, centroids: Array, augmented: Array, beam: int) -> None:
    """Choose each subspace's codes by a beam search over the stages. `residuals` holds the points on entry."""
    max_stages = len(centroids)
    num_subspaces = residuals.shape[1]
    scores = np.empty(beam * CENTROIDS, float32)
    lanes = np.empty(LANES, float32)
    beam_scores = np.empty((max_stages, beam), float32)  # A min-heap for each stage.
    beam_residuals = np.empty((max_stages + 1, beam, SUBSPACE_WIDTH), float32)
    back_pointers = np.zeros((max_stages, beam), np.int64)  # Each is `parent entry * CENTROIDS + code`.
    for subspace in range(num_subspaces):
        for row in range(len(residuals)):
            residual_at = (row * num_subspaces + subspace) * SUBSPACE_WIDTH
            store(beam_residuals, 0, load(residuals, residual_at))
            beam_size = 1
            for stage in range(stages[row]):
                num_kept = beam if stage + 1 < stages[row] else 1
                parents = beam_residuals[stage, :beam_size]
                threshold = _score_centroids(parents, augmented[stage, subspace], scores, lanes, num_kept)

                beam_scores[stage] = -np.inf
                for start in range(0, beam_size * CENTROIDS, LANES):
                    passing = above(load(scores, start), threshold)
                    while passing:
                        candidate = start + first_bit(passing)
                        passing &= passing - 1  # Clears that bit.
                        if scores[candidate] > beam_scores[stage, 0]:
                            replace_min(beam_scores, back_pointers, stage, num_kept, scores[candidate], candidate)

                for entry in range(num_kept):
                    parent, code = divmod(back_pointers[stage, entry], CENTROIDS)
                    centroid = load(centroids, ((stage * num_subspaces + subspace) * CENTROIDS + code) * SUBSPACE_WIDTH)
                    parent_residual = load(beam_residuals, (stage * beam + parent) * SUBSPACE_WIDTH)
                    store(beam_residuals, ((stage + 1) * beam + entry) * SUBSPACE_WIDTH, parent_residual - centroid)
                beam_size = num_kept

            # The last stage kept only the best entry. Follow it back to the first stage.
            store(residuals, residual_at, load(beam_residuals, stages[row] * beam * SUBSPACE_WIDTH))
            entry = 0
            for stage in range(stages[row] - 1, -1, -1):
                entry, code = divmod(back_pointers[stage, entry], CENTROIDS)
                codes[row, stage, subspace] = code
