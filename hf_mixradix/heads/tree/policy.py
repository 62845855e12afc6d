"""The one place that chooses how a tree finds its best labels."""

import enum

import torch
from torch import Tensor

from ...kernels.devices import has_triton
from ..options import HeadPlan
from ..scorer import IndexState, SearchState

UNSETTLED_BEAM = 64
"""An exported graph cannot widen its beam, so it starts wide unless one was measured."""
LABELS_PER_RESULT = 128
"""With fewer labels than this for each of the `k`, scoring them all is as quick as a search."""
GPU_RESULTS = 14
GPU_LABELS = 2**24
"""The largest `k` and label count that the GPU's kernels hold."""
GPU_SCANNED = 2**15
GPU_SCANNED_WHILE_TRAINING = 2**18
"""Up to here a GPU scores every label, to spare choosing groups or summarising them again. Neither is measured yet."""


class Method(enum.Enum):
    EXACT = "score every label"
    BEAM = "follow the routing with a fixed beam, in plain torch"
    WIDEN = "let a kernel score as many groups as each query needs"
    SCAN = "let a kernel score every group"


def fixed_beam(state: SearchState, k: int) -> int:
    return max(k, state.chosen_beam or state.settled_beam or UNSETTLED_BEAM)


def choose(plan: HeadPlan, state: SearchState, like: Tensor, k: int, exporting: bool = False) -> Method:
    """Return the method for the top `k` of a routed tree, for weights with the device and dtype of `like`.

    It does not depend on the batch, so neither does an example's result.
    """
    count, placed = plan.num_labels, state.index != IndexState.ABSENT
    chosen, beam_pays = state.chosen_beam is not None, plan.search_pays(fixed_beam(state, k))
    if state.is_fresh and beam_pays and (chosen or exporting):
        return Method.BEAM
    if exporting or (chosen and not beam_pays) or count <= max(plan.default_beam, LABELS_PER_RESULT * k):
        return Method.EXACT
    if like.is_cpu and placed:
        # Widening is made for normalised queries. For others it must have been measured, on these weights.
        widens = plan.options.normalize or (state.is_fresh and state.settled_beam and beam_pays)
    elif k <= GPU_RESULTS and count <= GPU_LABELS and like.dtype != torch.float64 and has_triton(like.device):
        widens = (
            placed
            and plan.options.normalize
            and count > (GPU_SCANNED if state.is_fresh else GPU_SCANNED_WHILE_TRAINING)
        )
    else:
        return Method.EXACT
    return Method.WIDEN if widens and not state.scans else Method.SCAN
