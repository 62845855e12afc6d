"""Reading the `status` tensor of a head that was saved in format 1 or 2."""

from collections.abc import Sequence

from ..kernels.reference import NO_LABEL
from .fitted import Fitted, SearchSettings
from .scorer import Scorer
from .state import IndexState

OLD_STATUS_SIZE = 3
STARTED = 3
"""The index state of a tree that was placed and not yet trained."""
LARGEST_INITIAL_WEIGHT = 0.008


def read_old_status(scorer: Scorer, status: Sequence[int]) -> None:
    """Give a loaded scorer the state and the search settings of `[index state, settled beam, packed bits]`."""
    old_index, beam_width, bits = status
    index = IndexState.FRESH if old_index == STARTED else IndexState(old_index)
    scorer.state.declare(index, _was_trained(scorer, old_index))
    if beam_width and index is not IndexState.STALE:
        search = SearchSettings(beam_width, full_scan=bool(bits & 1), early_stop=bits >> 1 & 7)
        scorer.state.record_fitted(Fitted(blend=scorer.state.current.blend, search=search))


def _was_trained(scorer: Scorer, old_index: int) -> bool:
    """Those formats say so only of a placed tree. Otherwise biases tell, since they start at zero."""
    tensors = scorer.state_dict()
    if not scorer.plan.has_rows:
        return bool(tensors["bias"].any())
    if old_index != IndexState.ABSENT:
        return old_index != STARTED
    bias = tensors["rows.bias"].float()
    return bool(bias[bias > NO_LABEL / 2].any() or tensors["rows.weight"].abs().max() > LARGEST_INITIAL_WEIGHT)
