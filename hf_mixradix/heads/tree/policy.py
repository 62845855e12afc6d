"""The one place that chooses how a tree finds its best labels."""

import enum

import torch
from torch import Tensor

from ...kernels.devices import has_triton, is_transformed
from ..options import HeadPlan
from ..scorer import IndexState, SearchState
from .index import Index

UNSETTLED_BEAM = 64
"""An exported graph cannot widen its beam, so it starts wide unless one was measured."""
LABELS_PER_RESULT = 128
"""With fewer labels than this for each of the `k`, scoring them all is as quick as a search."""
COMPILED_LABELS = 5000
COMPILED_LABELS_FOR_LARGE_K = 2**18
"""Up to here a CPU scores every label in one compiled function, since torch's many calls would take longer."""
GPU_RESULTS = 14
GPU_LABELS = 2**24
"""The largest `k` and label count that the GPU's kernels hold."""
GPU_SCANNED = 2**15
GPU_SCANNED_WHILE_TRAINING = 2**18
"""Up to here a GPU scores every label, to spare choosing groups or summarising them again. Neither is measured yet."""


class Method(enum.Enum):
    EXACT = "score every label"
    SMALL = "let a kernel score every label exactly"
    BEAM = "follow the routing with a fixed beam, in plain torch"
    WIDEN = "let a kernel score as many groups as each query needs"
    SCAN = "let a kernel score every group"


def fixed_beam(state: SearchState, k: int) -> int:
    return max(k, state.chosen_beam or state.settled_beam or UNSETTLED_BEAM)


def choose(
    plan: HeadPlan,
    index: Index,
    like: Tensor,
    k: int,
    scan: bool = False,
    masked: bool = False,
    exporting: bool = False,
) -> Method:
    """Return the method for a tree's top `k`, for weights with the device and dtype of `like`.

    It does not depend on the batch, so neither does an example's result.

    Args:
        scan: Pass over no group, unless a beam was set.
        masked: Only some labels are allowed.
    """
    if torch.compiler.is_compiling():
        method = _search(plan, index.state, like, k, scan, masked, exporting) if index.sees_weights else Method.EXACT
        return Method.EXACT if method is Method.SMALL else method
    if is_transformed() or not (like.is_cpu or plan.routed):
        return Method.EXACT
    state = index.review()
    if not index.sees_weights:
        return Method.EXACT
    if not like.is_cpu:
        return _search(plan, state, like, k, scan, masked, exporting)
    # Choosing would take a tenth of a search's time.
    key = k, scan, masked, exporting, state.index, state.chosen_beam, state.settled_beam, state.scans
    return index.kept(key, _search, plan, state, like, k, scan, masked, exporting)


def _search(
    plan: HeadPlan, state: SearchState, like: Tensor, k: int, scan: bool, masked: bool, exporting: bool
) -> Method:
    count, placed = plan.num_labels, state.index != IndexState.ABSENT
    chosen, beam_pays = state.chosen_beam is not None, plan.search_pays(fixed_beam(state, k))
    few = count <= COMPILED_LABELS or count <= min(LABELS_PER_RESULT * k, COMPILED_LABELS_FOR_LARGE_K)
    small = few and like.is_cpu and like.dtype != torch.float64 and not plan.options.digit_sizes
    if state.is_fresh and beam_pays and (chosen or exporting) and not masked:
        return Method.BEAM
    if (
        exporting
        or not plan.routed
        or (chosen and not beam_pays)
        or count <= max(plan.default_beam, LABELS_PER_RESULT * k)
    ):
        return Method.SMALL if small else Method.EXACT
    if like.is_cpu and placed:
        # Widening is made for normalised queries. For others it must have been measured, on these weights.
        widens = plan.options.normalize or (state.is_fresh and state.settled_beam and beam_pays)
    elif (
        not (masked or plan.options.digit_sizes)
        and k <= GPU_RESULTS
        and count <= GPU_LABELS
        and like.dtype != torch.float64
        and has_triton(like.device)
    ):
        widens = (
            placed
            and plan.options.normalize
            and count > (GPU_SCANNED if state.is_fresh else GPU_SCANNED_WHILE_TRAINING)
        )
    else:
        return Method.EXACT
    return Method.WIDEN if widens and not (scan or state.scans) else Method.SCAN
