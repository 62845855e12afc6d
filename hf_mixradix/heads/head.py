"""The public head: it checks input, and hands the work to one of the three kinds."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..codes.clustering import taxonomy_digits
from ..codes.planner import whole_number
from ..codes.radix import MixedRadix
from .digits.kinds import Chained, Independent
from .distribution import LabelDistribution, Mask
from .labels import IGNORED, checked_labels, counted_rows, neighbours
from .layout import Layout, TableLayout
from .limits import MAX_SCORES, check_size
from .options import HeadOptions, plan_head
from .scorer import IndexState, Scorer, Searched, Targets, TopK, without_autocast
from .settle import BeamReport, settle
from .tree.policy import Method
from .tree.tree import Tree

KIND_CLASSES: dict[str | None, type[Scorer]] = {"tree": Tree, "chained": Chained, "independent": Independent}


class HeadOutput(NamedTuple):
    loss: Tensor | None = None
    axis_losses: Tensor | None = None
    """`[axes]`, in the order of `radices`, before `axis_weights`. Without those they sum to `loss`."""
    label_losses: Tensor | None = None
    """`[..., axes]`: each label's own losses, unweighted and detached; 0 where it is ignored."""
    logits: Tensor | None = None
    """`[..., labels]` log-probabilities."""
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


class MixedRadixClassificationHead(nn.Module):
    """A classifier that predicts a label as mixed-radix digits.

    Args:
        class_weights: `[labels]` weights of the loss, as in `F.cross_entropy`.
        axis_weights: A weight for each axis's loss, in the order of `radices`.
        **options: The fields of `HeadOptions`.

    `class_weights`, `axis_weights`, `label_smoothing` and `beam_width` can also be set afterwards.
    """

    status: Tensor
    signature: Tensor

    def __init__(
        self,
        hidden_size: int,
        num_labels: int | None = None,
        *,
        class_weights: Sequence[float] | Tensor | None = None,
        axis_weights: Sequence[float] | Tensor | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        given, codes = resolve_taxonomy(HeadOptions(**options), num_labels)
        self.plan = plan_head(hidden_size, num_labels, given)
        self.hidden_size, self.num_labels = self.plan.hidden_size, self.plan.num_labels
        self.kind, self.radices = self.plan.options.kind, self.plan.radices
        self.code = MixedRadix(self.radices)
        self.label_smoothing = given.label_smoothing
        self.class_weights, self.axis_weights = class_weights, axis_weights
        self.adopted = False
        """Whether the rows are those of a converted model's output layer."""

        self.scorer = KIND_CLASSES[self.kind](self.plan)
        # The scorer's `SearchState`, as it is saved.
        self.register_buffer("status", torch.zeros(3, dtype=torch.long))
        self._stored: list[int] = [0, 0, 0]
        self._loads_status = False
        # Heads that read the same weights in different ways must not load each other's.
        self.register_buffer("signature", torch.tensor(self.plan.signature))
        self.register_state_dict_pre_hook(_store_status)
        self.register_load_state_dict_pre_hook(_check_signature)
        self.register_load_state_dict_post_hook(_read_status)
        if not self.status.is_meta:
            with torch.no_grad():
                self.scorer.reset_parameters()
            if isinstance(self.scorer.layout, TableLayout):
                self.scorer.layout.place(self.scorer.first_codes() if codes is None else codes)
            self.write_status(IndexState.ABSENT, 0)

    def extra_repr(self) -> str:
        return f"{self.hidden_size}, {self.num_labels}, kind={self.kind!r}, radices={self.radices}"

    @property
    def tree(self) -> Tree:
        """The scorer, for what only a tree can do."""
        if not isinstance(self.scorer, Tree):
            raise ValueError(f"this needs a tree, which has a row for each label, but the head's kind is {self.kind!r}")
        return self.scorer

    @property
    def device(self) -> torch.device:
        return self.status.device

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

    def broadcast(self) -> None:
        """Overwrite the weights and the placement with the first process's."""
        _store_status(self)
        for tensor in (*self.parameters(), *self.buffers()):
            sent = tensor.detach().cuda() if dist.get_backend() == "nccl" else tensor.detach()
            dist.broadcast(sent, src=0)
            tensor.detach().copy_(sent)
        self.read_status()

    @property
    def is_placed(self) -> bool:
        return self.scorer.search.index != IndexState.ABSENT

    @property
    def is_trained(self) -> bool:
        """Whether the weights hold something learnt, which `place_labels` keeps."""
        return self.adopted or self.scorer.is_trained

    @property
    def index_state(self) -> str:
        """`absent` before placement, `stale` if a tree's weights changed since placing or settling, or `fresh`."""
        state = self.scorer.review()
        return "fresh" if state.is_fresh else state.index.name.lower()

    @property
    def chosen_beam(self) -> int | None:
        return self.scorer.search.chosen_beam

    @property
    def settled_beam(self) -> int:
        return self.scorer.search.settled_beam

    @property
    def beam_width(self) -> int:
        """The fixed beam: the one that was set, or else the settled or default one."""
        return self.scorer.beam_width

    @beam_width.setter
    def beam_width(self, width: int | None) -> None:
        self.scorer.search.chosen_beam = None if width is None else whole_number("beam_width", width, 1)

    @property
    def beam_in_use(self) -> int:
        """`beam_width`, or the label count if `topk` scores every label on this device."""
        return self.num_labels if self.plan.has_rows and self.tree.method(1) is Method.EXACT else self.beam_width

    @property
    def class_weights(self) -> Any:
        return self._class_weights

    @class_weights.setter
    def class_weights(self, weights: Any) -> None:
        self._class_weights = _checked_weights("class_weights", weights, self.num_labels, "label")

    @property
    def axis_weights(self) -> Any:
        return self._axis_weights

    @axis_weights.setter
    def axis_weights(self, weights: Any) -> None:
        self._axis_weights = _checked_weights("axis_weights", weights, len(self.radices), f"axis of {self.radices}")

    def read_status(self) -> None:
        """Take up the `status` buffer after it was loaded."""
        if not self.status.is_meta:
            index, beam, rest = self._stored = self.status.tolist()
            self.scorer.declare(IndexState(index), beam, bool(rest & 1), digest=rest >> 1)

    def check_loaded(self, source: str) -> None:
        """Raise a ValueError unless the tensors just loaded from `source` are those of a head like this one."""
        self.read_status()
        if not self.signature.is_meta:
            self.plan.check_signature(self.signature.tolist(), source)
            _check_placement(self, source)

    def prepare_to_save(self) -> None:
        """Undo what averaging state dicts does to the integer tensors, or raise a ValueError if that cannot be done."""
        if not self.signature.is_meta:
            self.scorer.review()
            self.signature = self.signature.new_tensor(self.plan.signature)
            _check_placement(self, "this head")

    def write_status(self, index: int, beam: int, scans: bool = False) -> None:
        """Declare the `SearchState` of the weights as they are now."""
        self.scorer.declare(IndexState(index), beam, scans)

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
    ) -> HeadOutput:
        """Return the loss if there are labels, the best labels if `top_k` is given, and otherwise all scores.

        Args:
            features: `[..., hidden]`.
            labels: `[...]` ids, or `[..., components]` with `label_shape`. -100 is ignored.
            logits: Whether to return all scores, whatever else is returned.
            num_items_in_batch: Divide the summed loss by this, so that accumulated batches add up.
            sample_weights: `[...]` factors of the examples' losses. The mean's divisor stays as it is.
            reduction: `mean`, `sum`, or `none` for a `[...]` loss, as in `F.cross_entropy`.
        """
        if reduction not in ("mean", "sum", "none"):
            raise ValueError(f"reduction is {reduction!r}, but must be one of 'mean', 'sum', 'none'")
        wanted = labels is None and top_k is None if logits is None else logits
        scores = self.log_probs(features) if wanted else None
        best = () if top_k is None else self.topk(features, top_k)
        if labels is None:
            return HeadOutput(None, None, None, scores, *best)
        if self.training:
            self.check_not_quantized()
        flat, shape = self._flat(features), features.shape[:-1]
        if not (isinstance(labels, Tensor) and labels.is_cuda and labels.shape == shape):
            labels = checked_labels(labels, shape, self.plan.shape)  # A host's labels are checked before they move.
        given = {
            "labels": labels,
            "sample_weights": _checked_sample_weights(sample_weights, shape),
            "known": scores,
            "total": num_items_in_batch,
        }
        tensors = {name: _on_device(value, flat.device) for name, value in given.items() if value is not None}
        self._class_weights, self._axis_weights = weights = [
            None if each is None else each.to(flat.device) for each in (self._class_weights, self._axis_weights)
        ]
        key = ("loss", reduction, self.label_smoothing, self.scorer.loss_mode(), *weights, *tensors)

        def losses(features: Tensor, *values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            with without_autocast(features):
                return self._reduced_losses(features, reduction, **dict(zip(tensors, values, strict=True)))

        size = self.scorer.loss_size(flat.shape[0])
        loss, axes, each = self.scorer.replays(key, losses, flat, *tensors.values(), size=size, grad=True)
        return HeadOutput(loss, axes, each, scores, *best)

    def _reduced_losses(
        self,
        features: Tensor,
        reduction: str,
        labels: Tensor,
        sample_weights: Tensor | None = None,
        known: Tensor | None = None,
        total: Tensor | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return a `HeadOutput`'s three losses, for `[n, hidden]` features and `[...]` labels."""
        shape = (*labels.shape, len(self.radices))
        labels = checked_labels(labels, None, self.plan.shape) if labels.is_cuda else labels
        losses, weights = self._losses(
            features, labels.flatten(), None if known is None else known.view(-1, self.num_labels)
        )
        label_losses = (
            losses.detach() if self.class_weights is None else losses.detach() / weights.where(weights > 0, 1)[:, None]
        )
        if sample_weights is not None:
            losses = losses * sample_weights.to(losses).reshape(-1, 1)
        axes = losses.view(shape) if reduction == "none" else losses.sum(0)
        if reduction == "mean":
            total = weights.sum() if total is None else total.reshape(())
            axes = axes / total.where(total > 0, 1)
        return (axes if self.axis_weights is None else axes * self.axis_weights).sum(-1), axes, label_losses.view(shape)

    def _losses(self, features: Tensor, labels: Tensor, known: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return the `[n, axes]` losses of `[n]` checked labels, times their `[n]` class weights, and those weights."""
        rows, weights = counted_rows(labels), self.example_weights(labels)
        if rows is None and len(labels):
            ignored = (labels == IGNORED).unsqueeze(1)
            own = Targets(labels.clamp_min(0), weights, self.label_smoothing, self._class_weights)
            return self._smoothed_losses(features.masked_fill(ignored, 0), own, known).masked_fill(ignored, 0), weights
        losses = features.new_zeros(len(labels), len(self.radices), dtype=torch.float32)
        if rows is None or not len(rows):
            # One example of weight zero gives every parameter its zero gradient.
            nothing = Targets(labels.new_zeros(1), weights.new_zeros(1), 0.0, None)
            return losses + self._smoothed_losses(features[:0].sum(0, keepdim=True), nothing, None), weights
        own = Targets(labels[rows], weights[rows], self.label_smoothing, self._class_weights)
        losses[rows] = self._smoothed_losses(features[rows], own, None if known is None else known[rows])
        return losses, weights

    def _smoothed_losses(self, features: Tensor, targets: Targets, known: Tensor | None) -> Tensor:
        losses = self.scorer.losses(features, targets, known)
        if share := self.plan.options.neighbour_smoothing:
            near = neighbours(targets.labels, self.plan.shape, self.plan.orders)
            repeated, weights = (part.repeat_interleave(near.shape[1], dim=0) for part in (features, targets.weights))
            near_losses = self.scorer.losses(repeated, Targets(near.flatten(), weights, *targets[2:]), None)
            losses = torch.lerp(losses, near_losses.view(*near.shape, -1).mean(1), share)
        return losses.flip(1)

    def example_weights(self, labels: Tensor) -> Tensor:
        """Return the weight of each label id in the loss: 0 where it is ignored."""
        weights = (labels != IGNORED).float()
        if self._class_weights is None:
            return weights
        self._class_weights = self._class_weights.to(labels.device)
        return weights * self._class_weights[labels.clamp_min(0)]

    def log_probs(self, features: Tensor) -> Tensor:
        """Return the exact fp32 `[..., labels]` log-probabilities for `[..., hidden]` features."""
        flat = self._flat(features)
        if not torch.compiler.is_compiling():
            check_size("The number of scores", len(flat) * self.num_labels, MAX_SCORES, "use top_k or a smaller batch")
            if not len(flat):
                return flat.new_zeros(*features.shape[:-1], self.num_labels, dtype=torch.float32)
        with without_autocast(flat):
            return self.scorer.log_probs(flat).view(*features.shape[:-1], self.num_labels)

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
        if mask is not None:
            with torch.no_grad():
                found = self.distribution(features, mask=mask)
            exact = exact or found.is_listed
            return (TopK if exact else Searched)(*found.topk(k, None if exact else self.beam_width))
        with without_autocast(flat):
            best = self.scorer.topk(flat, k, exact)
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
        return LabelDistribution(self.scorer, self._flat(features), features.shape[:-1], temperature, mask)

    @torch.no_grad()
    def place_labels(
        self, features: Tensor, labels: Tensor, *, counts: Tensor | None = None, restart: bool | None = None
    ) -> None:
        """Place similar labels together, in place. An untrained tree also starts its weights from the features.

        A trained tree keeps its scores and fits its routing. A trained head of another kind stays as it is.

        Args:
            features: `[n, hidden]`, on any device.
            labels: `[n]`.
            counts: `[labels]` frequencies in the whole data set, if these examples are a sample of it.
            restart: Whether to treat the head as untrained. The default is `not is_trained`.
        """
        self.check_not_quantized()
        flat = self._checked(features).detach().reshape(-1, self.hidden_size)
        labels = checked_labels(labels, features.shape[:-1], self.plan.shape).flatten().to(flat.device)
        if (labels == IGNORED).any():
            flat, labels = flat[labels != IGNORED], labels[labels != IGNORED]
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
        if not self.plan.has_rows or self.adopted:
            raise ValueError("quantize is for trees with rows of their own, not for other kinds or converted models")
        if not self.plan.options.quantized:
            self.tree.quantize()
            self.plan = self.scorer.plan

    def check_not_quantized(self) -> None:
        if self.plan.options.quantized:
            raise ValueError("a quantized head can only predict; train or change the model saved before quantize()")

    def _checked(self, features: Tensor) -> Tensor:
        if not isinstance(features, Tensor) or features.shape[-1:] != (self.hidden_size,):
            found = tuple(features.shape) if isinstance(features, Tensor) else type(features).__name__
            raise ValueError(f"features is {found}, but must be a tensor of shape [..., {self.hidden_size}]")
        return features

    def _flat(self, features: Tensor) -> Tensor:
        flat = features if self._checked(features).ndim == 2 else features.reshape(-1, self.hidden_size)
        return flat.to(self.scorer.dtype)


def _check_signature(head: MixedRadixClassificationHead, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    head._loads_status = f"{prefix}status" in state
    if f"{prefix}signature" in state:
        head.plan.check_signature(state[f"{prefix}signature"].tolist(), "the checkpoint")
        tables = (f"{prefix}scorer.layout.{name}" for name, _ in head.scorer.layout.named_buffers())
        if (absent := next((name for name in tables if name not in state), None)) is not None:
            raise ValueError(f"the checkpoint lacks its placement table, {absent}, so the labels would be wrong")


def _is_damaged(layout: Layout) -> bool:
    return isinstance(layout, TableLayout) and not layout.is_consistent()


def _check_placement(head: MixedRadixClassificationHead, source: str) -> None:
    if _is_damaged(head.scorer.layout):
        raise ValueError(f"the placement table of {source} is damaged, so the labels would be wrong")


def _store_status(head: MixedRadixClassificationHead, *_: Any, **options: Any) -> None:
    state = head.scorer.review() if head.is_placed else head.scorer.search
    status = [state.index, state.settled_beam, state.is_fresh * state.digest << 1 | state.scans]
    # A loader may have written the buffer and not yet had it read, so it is left alone while the state is unchanged.
    if status != head._stored and not head.status.is_meta:
        head.status, head._stored = head.status.new_tensor(status), status


def _read_status(head: MixedRadixClassificationHead, incompatible_keys: Any) -> None:
    if not head.plan.has_rows:
        _check_placement(head, "the checkpoint")
    if _is_damaged(layout := head.scorer.layout):  # A tree's rows mean the same under any placement.
        head.tree.placement.place(cast(TableLayout, layout).any_codes())
        head.write_status(IndexState.ABSENT, 0)
    elif head._loads_status:  # After a partial load, a tree's next review finds what has changed.
        head.read_status()


def _on_device(value: Tensor | float, device: torch.device) -> Tensor:
    """Return a tensor or a number on a device, without waiting for a GPU."""
    if isinstance(value, Tensor):
        return value.to(device, non_blocking=device.type == "cuda")
    return torch.full((), value, dtype=torch.float32, device=device)


def _checked_sample_weights(weights: Any, shape: torch.Size) -> Tensor | None:
    tensor = None if weights is None else torch.as_tensor(weights)
    if tensor is not None and tensor.shape != shape:
        raise ValueError(
            f"sample_weights has shape {tuple(tensor.shape)}, but needs one weight for each label: {tuple(shape)}"
        )
    return tensor


def _checked_weights(name: str, weights: Any, count: int, each: str) -> Tensor | None:
    if weights is None:
        return None
    tensor = torch.as_tensor(weights, dtype=torch.float32, device="cpu").detach()
    if tensor.shape != (count,) or not (tensor.isfinite() & (tensor >= 0)).all():
        raise ValueError(f"{name} is {weights!r:.80}, but needs a finite weight of 0 or more for each {each}: {count}")
    return tensor
