"""The public head's attributes: its sizes, its state, and the settings that can change after it is built."""

from collections.abc import Sequence

from torch import Tensor

from ..codes.planner import whole_number
from ..codes.radix import MixedRadix
from .fitted import Fitted
from .loss import Loss, checked_weights
from .scorer import Scorer
from .state import IndexState
from .status import SavedHead
from .tree.policy import Method
from .tree.tree import Tree

LossWeights = Sequence[float] | Tensor | None


class HeadProperties(SavedHead):
    """The base of `MixedRadixClassificationHead`. Its state lives in the scorer, and its loss settings in a `Loss`."""

    def __init__(self, scorer: Scorer) -> None:
        super().__init__(scorer)
        plan = scorer.plan
        self.hidden_size = plan.hidden_size
        self.num_labels = plan.num_labels
        self.kind = plan.options.kind
        self.radices = plan.radices
        self.code = MixedRadix(plan.radices)
        self.adopted = False
        """Whether the rows are those of a converted model's output layer."""
        self._loss = Loss(plan.options.label_smoothing)

    def extra_repr(self) -> str:
        return f"{self.hidden_size}, {self.num_labels}, kind={self.kind!r}, radices={self.radices}"

    @property
    def tree(self) -> Tree:
        """The scorer, for what only a tree can do."""
        if not isinstance(self.scorer, Tree):
            raise ValueError(f"this needs a tree, which has a row for each label, but the head's kind is {self.kind!r}")
        return self.scorer

    @property
    def is_placed(self) -> bool:
        return self.scorer.state.index is not IndexState.ABSENT

    @property
    def is_trained(self) -> bool:
        """Whether the weights hold something learnt, which `place_labels` keeps."""
        if self.adopted:
            return True
        self.scorer.state.refresh()
        return self.scorer.state.is_trained

    @property
    def index_state(self) -> str:
        """`absent` before placement, `stale` if a tree's weights changed since placing or settling, or `fresh`."""
        self.scorer.state.refresh()
        return self.scorer.state.index.name.lower()

    @property
    def fitted(self) -> Fitted:
        """What was fitted to the head's present weights. A model's own `fitted` also checks its backbone's."""
        return self._scorer.state.fitted

    def clear_fitted(self) -> None:
        """Forget the search settings, the calibration and the metrics."""
        self.scorer.state.record_fitted(self.fitted.after_head_change())
        self.scorer.state.was_calibrated = False

    @property
    def chosen_beam(self) -> int | None:
        """The `beam_width` that the user set, if any."""
        return self.scorer.chosen_beam

    @property
    def beam_width(self) -> int:
        """The fixed beam: the one that was set, or else the settled or default one."""
        return self.scorer.beam_width

    @beam_width.setter
    def beam_width(self, width: int | None) -> None:
        self.scorer.chosen_beam = None if width is None else whole_number("beam_width", width, 1)

    @property
    def beam_in_use(self) -> int:
        """`beam_width`, or the label count if `topk` scores every label on this device."""
        if self.plan.has_rows and self.tree.method(1) is Method.EXACT:
            return self.num_labels
        return self.beam_width

    @property
    def outputs_scored(self) -> int:
        """How many logits one prediction takes with a fixed beam."""
        beam = self.beam_width if self.is_placed else self.num_labels
        return self.plan.outputs_scored(beam)

    @property
    def label_smoothing(self) -> float:
        return self._loss.smoothing

    @label_smoothing.setter
    def label_smoothing(self, share: float) -> None:
        self._loss.smoothing = share

    @property
    def class_weights(self) -> Tensor | None:
        """`[labels]` weights of the loss."""
        return self._loss.class_weights

    @class_weights.setter
    def class_weights(self, weights: LossWeights) -> None:
        self._loss.class_weights = checked_weights("class_weights", weights, self.num_labels, "label")

    @property
    def axis_weights(self) -> Tensor | None:
        """`[axes]` weights of the loss, in the order of `radices`."""
        return self._loss.axis_weights

    @axis_weights.setter
    def axis_weights(self, weights: LossWeights) -> None:
        self._loss.axis_weights = checked_weights("axis_weights", weights, len(self.radices), f"axis of {self.radices}")
