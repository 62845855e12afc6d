"""The one place that chooses how a tree finds its best labels. The batch has no say, so no example affects another."""

import enum

import torch
from torch import Tensor

from ...kernels.devices import has_triton
from ..options import HeadPlan
from ..scorer import Scorer
from ..state import IndexState

# Chosen by hand. `benchmarks.speed` times both sides of them on a CPU.
LABELS_PER_RESULT = 128
"""With fewer labels than this for each of the `k`, scoring them all is as quick as a search."""
SMALL_LABELS = 5000
SMALL_LABELS_FOR_LARGE_K = 2**18
"""Up to here a CPU scores every label in one compiled function, since torch's many calls would take longer."""

# Chosen by hand. The GPU's have not been measured on one.
UNSETTLED_BEAM = 64
"""An exported graph has no adaptive search, so its beam is wide unless one was measured."""
GPU_FULL_SCAN_LABELS = 2**15
GPU_FULL_SCAN_LABELS_WHILE_STALE = 2**18
"""Up to here a GPU scores every label, to spare choosing groups, or summarising them again after each step."""

# Chosen on n-gram models of tib and icd10cm.
NORMALISER_K = 10
"""A search for this many labels scores enough of them exactly for a close normaliser."""

# Chosen on wordnet and on 120,000 synthetic labels at width 384, and on a million at width 64.
CASCADE_MIN_K = 40
CASCADE_MIN_WEIGHTS = 2**23
"""From here on the adaptive search would end in a full scan, of a copy that is too large for a core's own cache.
Fitting asks for 32 labels, and is spared a second index."""
CASCADE_MIN_WIDTH = 128
"""At width 64, one bit a weight saved too little: a batch's full scan was quicker."""
CASCADE_MAX_LABELS_PER_RESULT = 2**14
"""The cascade scores every group's direction, where the adaptive search can pass over whole regions."""

# What the Triton kernels can hold.
GPU_MAX_K = 14
GPU_MAX_LABELS = 2**24


class Method(enum.Enum):
    EXACT = "score every label, in torch"
    SMALL = "score every label exactly, in a kernel"
    BEAM = "follow the routing with a fixed beam, in torch"
    ADAPTIVE = "score as many groups as each query needs, in a kernel"
    CASCADE = "score groups from one bit a weight until they add nothing, in a CPU kernel"
    FULL_SCAN = "score every group, in a kernel"


def fixed_beam(tree: Scorer, k: int) -> int:
    settings = tree.state.current.search
    settled = settings.beam_width if settings else UNSETTLED_BEAM
    return max(k, tree.chosen_beam or settled)


def choose(tree: Scorer, like: Tensor, k: int, full_scan: bool, masked: bool, exporting: bool) -> Method:
    """Return the method for a tree's top `k`, from its state as last refreshed.

    Args:
        like: Has the device and dtype of the weights.
        full_scan: Pass over no group, even if a beam was set.
        masked: Only some labels are allowed.
    """
    plan, state = tree.plan, tree.state
    if not state.stores_weights:
        return Method.EXACT
    is_fresh = state.index is IndexState.FRESH
    has_chosen_beam = tree.chosen_beam is not None and not full_scan
    beam_pays = plan.search_pays(fixed_beam(tree, k))
    if is_fresh and beam_pays and (has_chosen_beam or exporting) and not masked and not full_scan:
        return Method.BEAM
    too_few_to_search = plan.num_labels <= max(plan.default_beam, LABELS_PER_RESULT * k)
    if exporting or not plan.routed or too_few_to_search or (has_chosen_beam and not beam_pays):
        return Method.SMALL if _has_small_kernel(plan, like, k) else Method.EXACT

    is_placed = state.index is not IndexState.ABSENT
    settings = state.current.search
    if like.is_cpu and is_placed:
        # The adaptive search is made for normalised queries. For others it must have been measured.
        can_adapt = plan.options.normalize or (is_fresh and settings is not None and beam_pays)
    elif not masked and _has_gpu_kernel(plan, like, k):
        least = GPU_FULL_SCAN_LABELS if is_fresh else GPU_FULL_SCAN_LABELS_WHILE_STALE
        can_adapt = is_placed and plan.options.normalize and plan.num_labels > least
    else:
        return Method.EXACT
    must_scan = full_scan or (settings is not None and settings.full_scan)
    if must_scan or not can_adapt:
        return Method.FULL_SCAN
    return Method.CASCADE if like.is_cpu and _cascade_pays(plan, k) else Method.ADAPTIVE


def _cascade_pays(plan: HeadPlan, k: int) -> bool:
    is_large = plan.num_labels * plan.width >= CASCADE_MIN_WEIGHTS and plan.width >= CASCADE_MIN_WIDTH
    wants_many = k >= CASCADE_MIN_K and k * CASCADE_MAX_LABELS_PER_RESULT >= plan.num_labels
    return plan.options.normalize and is_large and wants_many


def _has_small_kernel(plan: HeadPlan, like: Tensor, k: int) -> bool:
    if not like.is_cpu or like.dtype == torch.float64 or plan.options.digit_sizes or torch.compiler.is_compiling():
        return False
    return plan.num_labels <= max(SMALL_LABELS, min(LABELS_PER_RESULT * k, SMALL_LABELS_FOR_LARGE_K))


def _has_gpu_kernel(plan: HeadPlan, like: Tensor, k: int) -> bool:
    fits = k <= GPU_MAX_K and plan.num_labels <= GPU_MAX_LABELS and not plan.options.digit_sizes
    return fits and like.dtype != torch.float64 and has_triton(like.device)
