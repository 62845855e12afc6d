"""The public head: it checks input, and hands the work to one of the three kinds."""

from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..codes.planner import whole_number
from .digit_sizes import DEFAULT_BITS, checked_bits
from .digits.kinds import Chained, Independent
from .distribution import LabelDistribution, Mask
from .exclusion import checked_exclusions, without_excluded
from .label_sets import checked_sets
from .labels import IGNORED, checked_labels
from .layout import TableLayout
from .limits import MAX_SCORES, check_size
from .options import HeadOptions, plan_head
from .properties import HeadProperties, LossWeights
from .scorer import Scorer, Searched, TopK
from .settle import BeamReport, settle
from .state import IndexState
from .taxonomy import resolve_taxonomy
from .torch_utils import without_autocast
from .tree.compressing import compressed_tables
from .tree.masks import flat_mask
from .tree.table import Int8Table
from .tree.tree import Tree
from .tree.vocabulary_tree import VocabularyTree

__all__ = ["HeadOutput", "MixedRadixClassificationHead", "resolve_taxonomy"]

KIND_CLASSES: dict[str | None, type[Scorer]] = {"tree": Tree, "chained": Chained, "independent": Independent}


class HeadOutput(NamedTuple):
    """What `forward` returns. A field that was not asked for is None."""

    loss: Tensor | None = None
    axis_losses: Tensor | None = None
    """`[axes]`, in the order of `radices`, before `axis_weights`. Without those they sum to `loss`."""
    label_losses: Tensor | None = None
    """`[..., axes]`: each label's own losses, unweighted and detached; 0 where it is ignored."""
    logits: Tensor | None = None
    """`[..., labels]` log-probabilities; from a multi-label head, each label's own log-odds."""
    top_log_probs: Tensor | None = None
    top_labels: Tensor | None = None
    """Both are `[..., top_k]`, best first."""


class MixedRadixClassificationHead(HeadProperties):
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
        class_weights: LossWeights = None,
        axis_weights: LossWeights = None,
        **options: Any,
    ) -> None:
        resolved_options, taxonomy_codes = resolve_taxonomy(HeadOptions(**options), num_labels)
        plan = plan_head(hidden_size, num_labels, resolved_options)
        scorer_class = VocabularyTree if plan.options.vocabulary else KIND_CLASSES[plan.options.kind]
        scorer = scorer_class(plan)
        super().__init__(scorer)
        self.class_weights = class_weights
        self.axis_weights = axis_weights
        if self.status.is_meta:  # The weights will be loaded.
            return
        with torch.no_grad():
            scorer.reset_parameters()
        if isinstance(scorer.layout, TableLayout):
            scorer.layout.place(scorer.initial_codes() if taxonomy_codes is None else taxonomy_codes)
        scorer.state.declare(IndexState.ABSENT, is_trained=False)

    def adopt(self, layer: nn.Linear | None) -> None:
        """Take the place of a model's output layer, whose own weights become the rows; None if they load later."""
        self.adopted = True
        if layer is None:
            return
        rows = self.tree.rows
        rows.weight = cast(nn.Parameter, layer.weight)
        if layer.bias is not None:
            rows.bias = layer.bias

    def checked_labels(self, labels: object, examples: Sequence[int]) -> Tensor:
        """Return the ids that `forward` would read for examples of this shape: one each, or a padded set each."""
        if self.plan.multi_label:
            return checked_sets(labels, examples, self.num_labels)
        return checked_labels(labels, examples, self.plan.shape)

    def digits(self, labels: Tensor) -> Tensor:
        """Return the `[..., axes]` digits that `[...]` labels are placed at, least significant first."""
        ids = checked_labels(labels, None, self.plan.shape).clamp_min(0)
        return self.scorer.layout.digits(ids).flip(-1)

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
            labels: `[...]` ids, or `[..., components]` with `label_shape`. -100 is ignored. Floats `[..., labels]`
                are soft labels: probabilities, or all -100. A multi-label head takes `[..., max labels]` ids padded
                with -100, a list of ids for each example, or `[..., labels]` multi-hot.
            logits: Whether to return all scores, whatever else is returned.
            num_items_in_batch: Divide the summed loss by this, so that accumulated batches add up.
            sample_weights: `[...]` factors of the examples' losses. The mean's divisor stays as it is.
            reduction: `mean`, `sum`, or `none` for a `[...]` loss, as in `F.cross_entropy`.
            texts: `[m]` label ids and the `[m, hidden]` features of their texts. A tree's mean loss then has a
                contrastive term between examples and their labels' texts, which `axis_losses` leave out.
        """
        if logits is None:
            logits = labels is None and top_k is None
        scores = self.logits(features) if logits else None
        best = () if top_k is None else self.topk(features, top_k)
        if labels is None:
            return HeadOutput(None, None, None, scores, *best)
        if self.training:
            self.plan.check_trainable()
        batch_shape = features.shape[:-1]
        loss, axis_losses, label_losses = self._loss(
            self.scorer,
            self._flat(features),
            batch_shape,
            labels,
            reduction,
            sample_weights=sample_weights,
            log_probs=None if self.plan.multi_label else scores,
            total=num_items_in_batch,
        )
        if texts is not None:
            ids = self.checked_labels(labels, batch_shape)
            flat_texts = (texts[0], self._flat(texts[1]))
            loss = loss + self._loss.text_loss(
                self.tree, self._flat(features), ids, flat_texts, sample_weights, num_items_in_batch
            )
        return HeadOutput(loss, axis_losses, label_losses, scores, *best)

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
            if self._is_tree_mask(mask):
                allowed = flat_mask(mask, features.shape[:-1], self.num_labels)
                self.tree.count_allowed(allowed.to(self.device))  # For its check, which knows of removed labels.
            return self.distribution(features, mask=mask).logits
        flat = self._flat(features)
        shape = (*features.shape[:-1], self.num_labels)
        if not torch.compiler.is_compiling():
            check_size("The number of scores", len(flat) * self.num_labels, MAX_SCORES, "use top_k or a smaller batch")
            if not len(flat):
                return flat.new_zeros(shape, dtype=torch.float32)
        with without_autocast(flat):
            logits = self.tree.log_odds(flat) if self.plan.multi_label else self.scorer.log_probs(flat)
        if mask is not None:
            allowed = flat_mask(mask, shape[:-1], self.num_labels).to(logits.device)
            logits = logits.masked_fill(~allowed, -torch.inf)
        return logits.view(shape)

    def topk(
        self,
        features: Tensor,
        k: int = 1,
        *,
        exact: bool = False,
        full_scan: bool = False,
        mask: Mask | None = None,
        exclude: Tensor | None = None,
    ) -> TopK:
        """Return the `k` likeliest labels, best first, without gradients. The result's `exact` says how.

        Args:
            features: `[..., hidden]`.
            exact: Score every label instead of searching.
            full_scan: Pass over no label, whatever the search's settings. A large tree does that on a four-bit copy of
                its rows, which is quicker than `exact`.
            mask: As for `distribution`. If fewer than `k` labels are allowed, the rest have -inf.
            exclude: `[..., m]` ids to leave out, padded with -100. The result is that of a mask which forbids them.
        """
        flat = self._flat(features)
        k = whole_number("k", k, 1, self.num_labels)
        shape = (*features.shape[:-1], k)
        if not torch.compiler.is_compiling():
            check_size("The number of scores", flat.shape[0] * k, MAX_SCORES, "use a smaller k or batch")
            if not flat.shape[0]:
                return TopK(flat.new_zeros(shape, dtype=torch.float32), flat.new_zeros(shape, dtype=torch.long))
        excluded = None
        if exclude is not None:
            excluded = checked_exclusions(exclude, shape[:-1], self.num_labels).to(flat.device)
            if not self.plan.has_rows and excluded.shape[1]:
                return self._topk_by_filtering(features, k, exact or full_scan, mask, excluded)
        if mask is not None and not self._is_tree_mask(mask):
            return self._topk_of_distribution(features, k, exact or full_scan, mask)
        scorer = self._scorer
        with without_autocast(flat):
            allowed = None if mask is None else flat_mask(mask, shape[:-1], scorer.plan.num_labels)
            if scorer.plan.multi_label:
                best = self.tree.top_odds(flat, k, exact, full_scan, allowed, excluded)
            elif isinstance(scorer, Tree):
                best = scorer.topk(flat, k, exact, full_scan, allowed, excluded)
            else:
                best = scorer.topk(flat, k, exact or full_scan)
        if features.ndim == 2:
            return best
        return type(best)(best.log_probs.view(shape), best.labels.view(shape))

    def _is_tree_mask(self, mask: Mask) -> bool:
        """Whether a tree's own search takes this mask. Any other needs `distribution`."""
        plan = self.plan
        return plan.multi_label or (plan.has_rows and isinstance(mask, Tensor))

    def _topk_of_distribution(self, features: Tensor, k: int, exact: bool, mask: Mask) -> TopK:
        with torch.no_grad():
            distribution = self.distribution(features, mask=mask)
        if exact or distribution.is_listed:
            return TopK(*distribution.topk(k, None))
        return Searched(*distribution.topk(k, self.beam_width))

    @torch.no_grad()
    def _topk_by_filtering(self, features: Tensor, k: int, exact: bool, mask: Mask | None, excluded: Tensor) -> TopK:
        """Find as many more labels as `[n, m]` `excluded` could take away, and then drop those."""
        batch_shape = features.shape[:-1]
        wider = self.topk(features, min(k + excluded.shape[1], self.num_labels), exact=exact, mask=mask)
        ids = excluded.clamp_min(0).T.unflatten(1, (1, *batch_shape)).squeeze(1)  # [m, ...]
        excluded_log_probs = self.distribution(features, mask=mask).log_prob(ids).reshape(len(ids), -1).T
        flat = type(wider)(*(part.reshape(len(excluded), -1) for part in wider))
        best = without_excluded(flat, k, excluded, excluded_log_probs)
        return type(best)(*(part.view(*batch_shape, k) for part in best))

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
            labels: As for `forward`. A soft label counts as its likeliest one.
            counts: `[labels]` frequencies in the whole data set, if these examples are a sample of it.
            restart: Whether to treat the head as untrained. The default is `not is_trained`.
        """
        self.plan.check_trainable()
        features, labels = self._labelled_pairs(features, labels)
        if not len(labels):
            raise ValueError("place_labels needs at least one labelled example")
        if not all(extreme.isfinite() for extreme in features.aminmax()):
            raise ValueError("features holds NaN or infinite values, so the labels cannot be placed")
        if restart is None:
            restart = not self.is_trained
        with without_autocast(self.status):
            self.scorer.place(features, labels, counts, restart)

    def _labelled_pairs(self, features: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Return `[m, hidden]` features and `[m]` ids, with an example repeated for each label that it has."""
        self._check_features(features)
        flat = features.detach().reshape(-1, self.hidden_size)
        ids = self.checked_labels(labels, features.shape[:-1]).to(flat.device)
        max_labels = ids.shape[-1] if self.plan.multi_label else 1
        ids = ids.reshape(len(flat), max_labels)
        is_label = ids != IGNORED
        if max_labels > 1 or not is_label.all():  # Otherwise the features, which may be many, need no copy.
            flat = flat[is_label.nonzero()[:, 0]]
        return flat, ids[is_label]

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
        if self.plan.options.quantized:
            return
        self.check_compressible()
        self.tree.replace_tables([Int8Table.of(table) for table in self.tree.tables])

    @torch.no_grad()
    def compress(self, bits: float = DEFAULT_BITS) -> None:
        """Product-quantise a trained tree's rows, to `bits` a weight on average. It can then predict, but not learn.

        A tree of few labels gets int8 rows instead, as from `quantize`.
        """
        bits = checked_bits(bits)
        self.check_compressible()
        if self.plan.takes_digits:
            tables, projection = compressed_tables(self.tree, bits)
            self.tree.replace_tables(tables, projection)
        else:
            self.quantize()

    def check_compressible(self, with_backbone: bool = False) -> None:
        """`with_backbone`: a language model is compressing this head, and sees to any embedding that is tied to it."""
        if self.plan.options.vocabulary:
            raise ValueError(
                "a model with vocabulary='digits' has its table as digits already, so it cannot be compressed"
            )
        if not self.plan.has_rows or (self.adopted and not with_backbone):
            raise ValueError(
                "quantize and compress are for trees with rows of their own, not for other kinds or converted models; "
                "of those, only a whole language model has compress"
            )
        self.plan.check_trainable()

    def _check_features(self, features: object) -> None:
        if not isinstance(features, Tensor) or features.shape[-1:] != (self.hidden_size,):
            found = tuple(features.shape) if isinstance(features, Tensor) else type(features).__name__
            raise ValueError(f"features is {found}, but must be a tensor of shape [..., {self.hidden_size}]")

    def _flat(self, features: Tensor) -> Tensor:
        """Check `[..., hidden]` features, and return them as `[n, hidden]` in the weights' dtype."""
        self._check_features(features)
        # Even a `reshape` or a `to` that changes nothing would be a noticeable share of a search's time.
        if features.ndim != 2:
            features = features.reshape(-1, self.hidden_size)
        dtype = self._scorer.dtype
        return features if features.dtype is dtype else features.to(dtype)
