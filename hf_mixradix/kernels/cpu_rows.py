"""Training's work on chosen fp32 rows, in Numba. Each function does what its namesake in `reference` does.

The rows lie scattered through memory, so the time goes in waiting for them. These kernels ask for each row early.
"""

import numpy as np
import torch
from numpy import float32
from torch import Tensor

from .compiling import Array, compiled, dot, in_threads, inlined, view
from .reference import NO_LABEL, update_rows
from .simd import LANES, prefetch

__all__ = ["chosen_logits", "query_gradients", "update_rows"]

AHEAD = 4
VALUES_PER_MICROSECOND = 4000


def chosen_logits(queries: Tensor, weight: Tensor, bias: Tensor, ids: Tensor) -> Tensor:
    logits, work = np.empty(ids.shape, float32), ids.numel() * weight.shape[1] / VALUES_PER_MICROSECOND
    in_threads(_chosen_logits, (view(queries), view(ids.int()), logits), view(weight), view(bias), microseconds=work)
    return torch.from_numpy(logits)


def query_gradients(weight: Tensor, ids: Tensor, grad: Tensor) -> Tensor:
    sums, work = np.zeros((len(ids), weight.shape[1]), float32), ids.numel() * weight.shape[1] / VALUES_PER_MICROSECOND
    in_threads(_query_gradients, (view(grad), view(ids.int()), sums), view(weight), microseconds=work)
    return torch.from_numpy(sums)


@inlined
def _fetch_ahead(weight: Array, ids: Array, e: int, place: int) -> None:
    first = ids[e, min(place + AHEAD, ids.shape[1] - 1)] * weight.shape[1]
    for column in range(0, weight.shape[1], LANES):
        prefetch(weight, first + column)


@compiled
def _chosen_logits(queries: Array, ids: Array, logits: Array, weight: Array, bias: Array) -> None:
    for e in range(len(ids)):
        for place in range(ids.shape[1]):
            _fetch_ahead(weight, ids, e, place)
            row = ids[e, place]
            logits[e, place] = dot(weight, row, queries, e) + bias[row] if 0 <= row < len(weight) else NO_LABEL


@compiled
def _query_gradients(grad: Array, ids: Array, sums: Array, weight: Array) -> None:
    for e in range(len(ids)):
        for place in range(ids.shape[1]):
            _fetch_ahead(weight, ids, e, place)
            row, factor = ids[e, place], grad[e, place]
            for column in range(weight.shape[1] if 0 <= row < len(weight) else 0):
                sums[e, column] += factor * weight[row, column]
