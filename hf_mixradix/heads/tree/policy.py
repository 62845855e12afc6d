"""The one place that chooses how a tree finds its best labels."""

import enum

import torch

from ..options import HeadPlan
from ..scorer import IndexState, SearchState

UNSETTLED_BEAM = 64
"""An exported graph cannot widen its beam, so it starts wide unless one was measured."""
LABELS_PER_RESULT = 128
"""With fewer labels than this for each of the `k`, scoring them all is as quick as a search."""


class Method(enum.Enum):
    EXACT = "score every label"
    BEAM = "follow the routing with a fixed beam, in plain torch"
    WIDEN = "let a kernel score as many groups as each query needs"
    SCAN = "let a kernel score every group"


def fixed_beam(state: SearchState, k: int) -> int:
    return max(k, state.chosen_beam or state.settled_beam or UNSETTLED_BEAM)


def choose(plan: HeadPlan, state: SearchState, device: torch.device, k: int, exporting: bool = False) -> Method:
    """Return the method for the top `k`. It does not depend on the batch, so neither does an example's result."""
    chosen, beam_pays = state.chosen_beam is not None, plan.search_pays(fixed_beam(state, k))
    if state.index == IndexState.ABSENT or not plan.routed or (chosen and not beam_pays):
        return Method.EXACT
    if state.is_fresh and beam_pays and (chosen or exporting):
        return Method.BEAM
    if exporting or device.type != "cpu" or plan.num_labels <= max(plan.default_beam, LABELS_PER_RESULT * k):
        return Method.EXACT
    # Widening is made for normalised queries. For others it must have been measured, on these weights.
    measured = state.is_fresh and state.settled_beam and beam_pays
    return Method.WIDEN if not state.scans and (plan.options.normalize or measured) else Method.SCAN
