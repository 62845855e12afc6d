"""The public head: it checks input, and hands the work to one of the three kinds."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..codes.clustering import taxonomy_digits
from ..codes.planner import whole_number
from ..codes.radix import MixedRadix
from .digit_sizes import DEFAULT_BITS, checked_bits
from .digits.kinds import Chained, Independent
from .distribution import LabelDistribution, Mask
from .fitted import Fitted
from .label_sets import checked_sets
from .labels import IGNORED, checked_labels
from .layout import TableLayout
from .limits import MAX_SCORES, check_size
from .loss import Loss, checked_weights
from .options import HeadOptions, plan_head
from .scorer import Scorer, Searched, TopK
from .settle import BeamReport, settle
from .state import IndexState
from .status import SavedHead
from .torch_utils import without_autocast
from .tree.compressing import compressed_tables
from .tree.masks import flat_mask
from .tree.policy import Method
from .tree.table import Int8Table
from .tree.tree import Tree

KIND_CLASSES: dict[str | None, type[Scorer]] = {"tree": Tree, "chained": Chained, "independent": Independent}


class HeadOutput(NamedTuple):
    loss: Tensor | None = None
    axis_losses: Tensor | None = None
    """`[axes]`, in the order of `radices`, before `axis_weights`. Without those they sum to `loss`."""
    label_losses: Tensor | None = None
    """`[..., axes]`: each label's own losses, unweighted and detached; 0 where it is ignored."""
    logits: Tensor | None = None
    """`[..., labels]` log-probabilities; from a multi-label head, each label's own log-odds."""
    top_log_probs: Tensor | None = None
    top_labels: Tensor | None = None


def resolve_taxonomy(options: HeadOptions, num_labels: int | None) -> tuple[HeadOptions, Tensor | None]:
    """If `placement` is a taxonomy, return the options that describe its shape, and each label's code."""
    paths = options.placement
    if paths is None or isinstance(paths, str):
        return options, None
    if not hasattr(paths, "__len__") or len(paths) != num_labels or len(paths) < 2:
        raise ValueError(
            f"a taxonomy needs one path for each of the {num_labels} labels, but placement is {paths!r:.80}"
        )
    digits = taxonomy_digits(paths)
    code = MixedRadix((digits.amax(0) + 1).tolist())
    if options.radices is not None and tuple(options.radices) != code.radices:
        raise ValueError(f"radices is {options.radices}, but the taxonomy needs {code.radices}; leave radices out")
    codes = code.from_digits(digits)
    counts = tuple(len((codes // stride).unique()) for stride in code.strides[::-1])
    return replace(options, placement="taxonomy", radices=code.radices, prefix_counts=counts), codes


class MixedRadixClassificationHead(SavedHead):
    """A classifier that predicts a label as mixed-radix digits.

    Args:
        class_weights: `[labels]` weights of the loss, as in `F.cross_entropy`.
        axis_weights: A weight for each axis's loss, in the order of `radices`.
        **options: The fields of `HeadOptions`.

    `class_weights`, `axis_weights`, `label_smoothing` and `beam_width` can also be set afterwards.
    """

    def __init__(
        self,
        hidden_size: int,
        num_labels: int | None = None,
        *,
        class_weights: Sequence[float] | Tensor | None = None,
        axis_weights: Sequence[float] | Tensor | None = None,
        **options: Any,
    ) -> None:
        given, codes = resolve_taxonomy(HeadOptions(**options), num_labels)
        plan = plan_head(hidden_size, num_labels, given)
        super().__init__(KIND_CLASSES[plan.options.kind](plan))
        self.hidden_size, self.num_labels = self.plan.hidden_size, self.plan.num_labels
        self.kind, self.radices = self.plan.options.kind, self.plan.radices
        self.code = MixedRadix(self.radices)
        self._loss = Loss(given.label_smoothing)
        self.class_weights, self.axis_weights = class_weights, axis_weights
        self.adopted = False
        """Whether the rows are those of a converted model's output layer."""
        if not self.status.is_meta:
            with torch.no_grad():
                self.scorer.reset_parameters()
            if isinstance(self.scorer.layout, TableLayout):
                self.scorer.layout.place(self.scorer.first_codes() if codes is None else codes)
            self.scorer.state.declare(IndexState.ABSENT, is_trained=False)

    def extra_repr(self) -> str:
        return f"{self.hidden_size}, {self.num_labels}, kind={self.kind!r}, radices={self.radices}"

    @property
    def tree(self) -> Tree:
        """The scorer, for what only a tree can do."""
        if not isinstance(self.scorer, Tree):
            raise ValueError(f"this needs a tree, which has a row for each label, but the head's kind is {self.kind!r}")
        return self.scorer

    @property
    def outputs_scored(self) -> int:
        """How many logits one prediction takes with a fixed beam."""
        return self.plan.outputs_scored(self.beam_width if self.is_placed else self.num_labels)

    def adopt(self, layer: nn.Linear | None) -> None:
        """Take the place of a model's output layer, whose own weights become the rows; None if they load later."""
        self.adopted = True
        if layer is not None:
            rows = self.tree.rows
            rows.weight, rows.bias = cast(nn.Parameter, layer.weight), rows.bias if layer.bias is None else layer.bias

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
        return self.num_labels if self.plan.has_rows and self.tree.method(1) is Method.EXACT else self.beam_width

    @property
    def label_smoothing(self) -> float:
        return self._loss.smoothing

    @label_smoothing.setter
    def label_smoothing(self, share: float) -> None:
        self._loss.smoothing = share

    @property
    def class_weights(self) -> Any:
        return self._loss.class_weights

    @class_weights.setter
    def class_weights(self, weights: Any) -> None:
        self._loss.class_weights = checked_weights("class_weights", weights, self.num_labels, "label")

    @property
    def axis_weights(self) -> Any:
        return self._loss.axis_weights

    @axis_weights.setter
    def axis_weights(self, weights: Any) -> None:
        self._loss.axis_weights = checked_weights("axis_weights", weights, len(self.radices), f"axis of {self.radices}")

    def checked_labels(self, labels: Any, examples: Sequence[int]) -> Tensor:
        """Return the ids that `forward` would read for examples of this shape: one each, or a padded set each."""
        if self.plan.multi_label:
            return checked_sets(labels, examples, self.num_labels)
        return checked_labels(labels, examples, self.plan.shape)

    def digits(self, labels: Tensor) -> Tensor:
        """Return the `[..., axes]` digits that `[...]` labels are placed at, least significant first."""
        return self.scorer.layout.digits(checked_labels(labels, None, self.plan.shape).clamp_min(0)).flip(-1)

    def forward(
        self,
        features: Tensor,
        labels: Tensor | None = None,
        *,
        top_k: int | None = None,
        logits: bool | None = None,
        num_items_in_batch: Tensor | float | None = None,
        sample_weights: Tensor | None = None,
        reduction: str = "mean",
        texts: tuple[Tensor, Tensor] | None = None,
    ) -> HeadOutput:
        """Return the loss if there are labels, the best labels if `top_k` is given, and otherwise all scores.

        Args:
            features: `[..., hidden]`.
            labels: `[...]` ids, or `[..., components]` with `label_shape`. -100 is ignored. A multi-label head takes
                `[..., most]` ids padded with -100, a list of ids for each example, or `[..., labels]` multi-hot rows.
            logits: Whether to return all scores, whatever else is returned.
            num_items_in_batch: Divide the summed loss by this, so that accumulated batches add up.
            sample_weights: `[...]` factors of the examples' losses. The mean's divisor stays as it is.
            reduction: `mean`, `sum`, or `none` for a `[...]` loss, as in `F.cross_entropy`.
            texts: `[m]` label ids and the `[m, hidden]` features of their texts. A tree's mean loss then has a term
                that matches each example with its labels' texts, which `axis_losses` leave out.
        """
        wanted = labels is None and top_k is None if logits is None else logits
        scores = self.logits(features) if wanted else None
        best = () if top_k is None else self.topk(features, top_k)
        if labels is None:
            return HeadOutput(None, None, None, scores, *best)
        if self.training:
            self.plan.check_trainable()
        loss, axes, each = self._loss(
            self.scorer,
            self._flat(features),
            features.shape[:-1],
            labels,
            reduction,
            sample_weights=sample_weights,
            log_probs=None if self.plan.multi_label else scores,
            total=num_items_in_batch,
        )
        if texts is not None:
            ids, own = self.checked_labels(labels, features.shape[:-1]), (texts[0], self._flat(texts[1]))
            loss = loss + self._loss.text_loss(
                self.tree, self._flat(features), ids, own, sample_weights, num_items_in_batch
            )
        return HeadOutput(loss, axes, each, scores, *best)

    def example_weights(self, labels: Tensor) -> Tensor:
        """Return the weight of each label id in the loss: 0 where it is ignored."""
        return self._loss.example_weights(labels)

    def log_probs(self, features: Tensor, mask: Mask | None = None) -> Tensor:
        """Return the exact fp32 `[..., labels]` log-probabilities for `[..., hidden]` features."""
        logits = self.logits(features, mask)
        return F.logsigmoid(logits) if self.plan.multi_label else logits

    def logits(self, features: Tensor, mask: Mask | None = None) -> Tensor:
        """Return `log_probs`; for a multi-label head, each label's own log-odds. Those that `mask` forbids are -inf."""
        if mask is not None and not self.plan.multi_label:
            if self.plan.has_rows and isinstance(mask, Tensor):
                flat_mask(self.tree, mask, features.shape[:-1])
            return self.distribution(features, mask=mask).logits
        flat = self._flat(features)
        if not torch.compiler.is_compiling():
            check_size("The number of scores", len(flat) * self.num_labels, MAX_SCORES, "use top_k or a smaller batch")
            if not len(flat):
                return flat.new_zeros(*features.shape[:-1], self.num_labels, dtype=torch.float32)
        with without_autocast(flat):
            logits = self.tree.log_odds(flat) if self.plan.multi_label else self.scorer.log_probs(flat)
        if mask is not None:
            logits = logits.masked_fill(~flat_mask(self.tree, mask, features.shape[:-1]), -torch.inf)
        return logits.view(*features.shape[:-1], self.num_labels)

    def topk(self, features: Tensor, k: int = 1, *, exact: bool = False, mask: Mask | None = None) -> TopK:
        """Return the `k` likeliest labels, best first, without gradients. The result's `exact` says how.

        Args:
            features: `[..., hidden]`.
            exact: Score every label instead of searching.
            mask: As for `distribution`. If fewer than `k` labels are allowed, the rest have -inf.
        """
        flat, k = self._flat(features), whole_number("k", k, 1, self.num_labels)
        shape = (*features.shape[:-1], k)
        if not torch.compiler.is_compiling():
            check_size("The number of scores", flat.shape[0] * k, MAX_SCORES, "use a smaller k or batch")
            if not flat.shape[0]:
                return TopK(flat.new_zeros(shape, dtype=torch.float32), flat.new_zeros(shape, dtype=torch.long))
        scorer = self._scorer
        if mask is not None and not (scorer.plan.multi_label or (scorer.plan.has_rows and isinstance(mask, Tensor))):
            with torch.no_grad():
                found = self.distribution(features, mask=mask)
            exact = exact or found.is_listed
            return (TopK if exact else Searched)(*found.topk(k, None if exact else self.beam_width))
        with without_autocast(flat):
            mask = mask if mask is None else flat_mask(self.tree, mask, shape[:-1])
            if scorer.plan.multi_label:
                best = self.tree.top_odds(flat, k, exact, mask)
            else:
                best = scorer.topk(flat, k, exact) if mask is None else self.tree.topk(flat, k, exact, mask=mask)
        return best if features.ndim == 2 else type(best)(best.log_probs.view(shape), best.labels.view(shape))

    def distribution(
        self, features: Tensor, *, temperature: float = 1.0, mask: Mask | None = None
    ) -> LabelDistribution:
        """Return the distribution over label ids for `[..., hidden]` features.

        Args:
            mask: True where a label is allowed. Either a `[..., labels]` tensor, or a list with an entry for each
                component of `label_shape`: None, a `[..., values]` tensor, or a function that returns one from
                the earlier components' `[paths, ..., components so far]` values.
        """
        if self.plan.multi_label:
            raise ValueError(
                "a multi-label head has no distribution over one label; use Bernoulli(logits=head.logits(x))"
            )
        return LabelDistribution(self._scorer, self._flat(features), features.shape[:-1], temperature, mask)

    @torch.no_grad()
    def place_labels(
        self, features: Tensor, labels: Tensor, *, counts: Tensor | None = None, restart: bool | None = None
    ) -> None:
        """Place similar labels together, in place. An untrained tree also starts its weights from the features.

        A trained tree keeps its scores and fits its routing. A trained head of another kind stays as it is.

        Args:
            features: `[n, hidden]`, on any device.
            labels: As for `forward`.
            counts: `[labels]` frequencies in the whole data set, if these examples are a sample of it.
            restart: Whether to treat the head as untrained. The default is `not is_trained`.
        """
        self.plan.check_trainable()
        flat = self._checked(features).detach().reshape(-1, self.hidden_size)
        labels = self.checked_labels(labels, features.shape[:-1]).to(flat.device)
        labels = labels.reshape(len(flat), labels.shape[-1] if self.plan.multi_label else 1)
        if labels.shape[1] > 1 or (labels == IGNORED).any():
            flat = flat[(labels != IGNORED).nonzero()[:, 0]]
        labels = labels[labels != IGNORED]
        if not len(labels):
            raise ValueError("place_labels needs at least one labelled example")
        if not all(extreme.isfinite() for extreme in flat.aminmax()):
            raise ValueError("features holds NaN or infinite values, so the labels cannot be placed")
        with without_autocast(self.status):
            self.scorer.place(flat, labels, counts, not self.is_trained if restart is None else restart)

    @torch.no_grad()
    def settle_beam(self, features: Tensor, *, agreement: float | None = None, least: int = 1) -> BeamReport:
        """Measure the search on `[n, hidden]` features not used in training, and adopt the narrowest good beam.

        A tree's routing is fresh afterwards, so that `beam_width` and exported graphs can follow it.

        Args:
            agreement: Ask instead that the search finds the exact top label this often.
            least: The narrowest beam to consider.
        """
        flat = self._flat(features.to(self.status.device))
        with without_autocast(flat):
            return settle(self.scorer, flat, agreement, least)

    @torch.no_grad()
    def quantize(self) -> None:
        """Hold a trained tree's rows as int8, in a quarter of the bytes. It can then predict, but not learn."""
        if not self.plan.options.quantized:
            self.check_compressible()
            self.tree.replace_tables([Int8Table.of(table) for table in self.tree.tables])

    @torch.no_grad()
    def compress(self, bits: float = DEFAULT_BITS) -> None:
        """Write a trained tree's rows as digits, with `bits` a weight on average. It can then predict, but not learn.

        A tree of few labels is quantized instead.
        """
        bits = checked_bits(bits)
        self.check_compressible()
        if self.plan.takes_digits:
            self.tree.replace_tables(*compressed_tables(self.tree, bits))
        else:
            self.quantize()

    def check_compressible(self) -> None:
        if not self.plan.has_rows or self.adopted:
            raise ValueError(
                "quantize and compress are for trees with rows of their own, not for other kinds or converted models"
            )
        self.plan.check_trainable()

    def _checked(self, features: Tensor) -> Tensor:
        if not isinstance(features, Tensor) or features.shape[-1:] != (self.hidden_size,):
            found = tuple(features.shape) if isinstance(features, Tensor) else type(features).__name__
            raise ValueError(f"features is {found}, but must be a tensor of shape [..., {self.hidden_size}]")
        return features

    def _flat(self, features: Tensor) -> Tensor:
        flat = features if self._checked(features).ndim == 2 else features.reshape(-1, self.hidden_size)
        return flat if flat.dtype is (dtype := self._scorer.dtype) else flat.to(dtype)
