"""The public head: it checks input, and hands the work to one of the three kinds."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..codes.clustering import taxonomy_digits
from ..codes.planner import whole_number
from ..codes.radix import MixedRadix
from .digits.kinds import Chained, Independent
from .distribution import LabelDistribution, Mask
from .labels import IGNORED, checked_labels, neighbours
from .layout import TableLayout
from .limits import MAX_SCORES, check_size
from .options import MAX_DENSE_GPU_LABELS, HeadOptions, plan_head
from .scorer import HeadKind, evaluating, without_autocast
from .tree.settle import BeamReport, choose_beam
from .tree.tree import Tree

KIND_CLASSES: dict[str | None, type[HeadKind]] = {"tree": Tree, "chained": Chained, "independent": Independent}


class TopK(NamedTuple):
    """The likeliest labels, best first; both are `[..., k]`."""

    log_probs: Tensor
    labels: Tensor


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
        self.chosen_beam = given.beam_width
        """The beam that the user asked for, which outranks a settled one."""
        self.adopted = False
        """Whether the rows are those of a converted model's output layer."""
        self.settled_beam, self.settled_on_screening = 0, False

        self.scorer = KIND_CLASSES[self.kind](self.plan)
        # `write_status`'s arguments. Python copies of them spare `topk` a read from the device.
        self.register_buffer("status", torch.zeros(3, dtype=torch.long))
        # Heads that read the same weights in different ways must not load each other's.
        self.register_buffer("signature", torch.tensor(self.plan.signature))
        self.register_load_state_dict_pre_hook(_check_signature)
        self.register_load_state_dict_post_hook(_read_status)
        if not self.status.is_meta:
            with torch.no_grad():
                self.scorer.reset_parameters()
            if isinstance(self.scorer.layout, TableLayout):
                self.scorer.layout.place(self.scorer.first_codes() if codes is None else codes)

    def extra_repr(self) -> str:
        return f"{self.hidden_size}, {self.num_labels}, kind={self.kind!r}, radices={self.radices}"

    @property
    def device(self) -> torch.device:
        return self.status.device

    @property
    def outputs_scored(self) -> int:
        """How many logits one prediction usually takes."""
        return self.plan.outputs_scored(self.beam_width if self.is_placed else self.num_labels)

    def adopt(self, layer: nn.Linear | None) -> None:
        """Take the place of a model's output layer, whose own weights become the rows; None if they load later."""
        self.adopted = True
        if layer is not None:
            self.scorer.adopt(layer)

    def broadcast(self) -> None:
        """Overwrite the weights and the placement with the first process's."""
        for tensor in (*self.parameters(), *self.buffers()):
            sent = tensor.detach().cuda() if dist.get_backend() == "nccl" else tensor.detach()
            dist.broadcast(sent, src=0)
            tensor.detach().copy_(sent)
        self.read_status()

    @property
    def is_placed(self) -> bool:
        return self.scorer.placed

    @property
    def is_trained(self) -> bool:
        return self.scorer.is_trained

    @property
    def beam_width(self) -> int:
        return self.chosen_beam or self.settled_beam or self.plan.default_beam

    @beam_width.setter
    def beam_width(self, width: int | None) -> None:
        self.chosen_beam = None if width is None else whole_number("beam_width", width, 1)

    @property
    def beam_in_use(self) -> int:
        """`beam_width`, or the label count where this device scores every label sooner and the user chose no beam."""
        launch_bound = self.status.is_cuda and self.kind == "tree" and self.num_labels <= MAX_DENSE_GPU_LABELS
        dense = launch_bound and self.chosen_beam is None and not torch.compiler.is_compiling()
        return self.num_labels if dense else self.beam_width

    @property
    def prefers_screening(self) -> bool:
        return self.settled_on_screening and self.chosen_beam is None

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
            placed, self.settled_beam, screened = self.status.tolist()
            self.scorer.placed, self.settled_on_screening = bool(placed), bool(screened)

    def check_loaded(self, source: str) -> None:
        """Raise a ValueError unless the tensors just loaded from `source` are those of a head like this one."""
        self.read_status()
        if not self.signature.is_meta:
            self.plan.check_signature(self.signature.tolist(), source)
            if isinstance(self.scorer.layout, TableLayout) and not self.scorer.layout.is_consistent():
                raise ValueError(f"the placement table of {source} is damaged, so the labels would be wrong")

    def write_status(self, placed: bool, beam: int, screened: bool = False) -> None:
        self.status.copy_(torch.tensor([placed, beam, screened]))
        self.read_status()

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
    ) -> HeadOutput:
        """Return the loss if there are labels, the best labels if `top_k` is given, and otherwise all scores.

        Args:
            features: `[..., hidden]`.
            labels: `[...]` ids, or `[..., components]` with `label_shape`. -100 is ignored.
            logits: Whether to return all scores, whatever else is returned.
            num_items_in_batch: Divide the summed loss by this, so that accumulated batches add up.
        """
        wanted = labels is None and top_k is None if logits is None else logits
        scores = self.log_probs(features) if wanted else None
        loss = axis_losses = label_losses = None
        if labels is not None:
            axis_losses, label_losses = self._losses(features, labels, scores, num_items_in_batch)
            weights = self.axis_weights
            loss = (axis_losses if weights is None else axis_losses * weights.to(axis_losses)).sum()
        return HeadOutput(
            loss, axis_losses, label_losses, scores, *(() if top_k is None else self.topk(features, top_k))
        )

    def _losses(self, features: Tensor, labels: Tensor, known: Tensor | None, total: Any) -> tuple[Tensor, Tensor]:
        if self.training:
            self.check_not_quantized()
        flat = self._flat(features)
        labels = checked_labels(labels, features.shape[:-1], self.plan.shape).flatten().to(flat.device)
        known = None if known is None else known.view(-1, self.num_labels)
        kept = (labels != IGNORED).nonzero().squeeze(1)
        each = flat.new_zeros(len(labels), len(self.radices), dtype=torch.float32)
        if not len(kept):
            # One example of weight zero gives every parameter its zero gradient.
            flat, labels, known = flat[:0].sum(0, keepdim=True), labels.new_zeros(1), None
        elif len(kept) < len(labels):
            flat, labels, known = flat[kept], labels[kept], None if known is None else known[kept]
        weights = self.example_weights(labels) * bool(len(kept))

        with without_autocast(flat):
            losses = self.scorer.losses(flat, labels, self.label_smoothing, known)
            if share := self.plan.options.neighbour_smoothing:
                near = neighbours(labels, self.plan.shape, self.plan.orders)
                repeated = flat.repeat_interleave(near.shape[1], dim=0)
                near_losses = self.scorer.losses(repeated, near.flatten(), self.label_smoothing, None)
                losses = torch.lerp(losses, near_losses.view(*near.shape, -1).mean(1), share)
            total = weights.sum() if total is None else torch.as_tensor(total).to(weights).reshape(())
            losses = losses.flip(1)
            each[kept] = losses.detach()[: len(kept)]
            return weights @ losses / total.where(total > 0, 1), each.view(*features.shape[:-1], len(self.radices))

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
            log_probs = self.scorer.log_probs(flat).view(*features.shape[:-1], self.num_labels)
        return self._watched(log_probs)

    def _watched(self, scores: Tensor) -> Tensor:
        """Training on all scores moves a tree's rows and not its routing, so search stops until it is settled again."""
        if self.training and scores.requires_grad and self.is_placed and self.plan.routed:
            scores.register_hook(lambda _: self.write_status(True, self.num_labels))
        return scores

    def topk(self, features: Tensor, k: int = 1, *, exact: bool = False, mask: Mask | None = None) -> TopK:
        """Return the `k` likeliest labels, best first, without gradients.

        Args:
            features: `[..., hidden]`.
            exact: Score every label instead of searching.
            mask: As for `distribution`. If fewer than `k` labels are allowed, the rest have -inf.
        """
        flat, k = self._flat(features), whole_number("k", k, 1, self.num_labels)
        beam, shape = max(self.beam_in_use, k), (*features.shape[:-1], k)
        if not (compiling := torch.compiler.is_compiling()):
            check_size("The number of scores", len(flat) * k, MAX_SCORES, "use a smaller k or batch")
            if not len(flat):
                return TopK(flat.new_zeros(shape, dtype=torch.float32), flat.new_zeros(shape, dtype=torch.long))
        if mask is not None:
            with torch.no_grad():
                return TopK(*self.distribution(features, mask=mask).topk(k, None if exact else beam))
        scorer = self.scorer
        # Inference mode spares each small operation its bookkeeping; the copies are ordinary tensors again.
        with without_autocast(flat), torch.no_grad() if compiling else torch.inference_mode():
            if not exact and self.prefers_screening and scorer.can_screen(k):
                scores, labels = scorer.screen(flat, k)
            elif exact or not scorer.searches(beam):
                scores, labels = scorer.exact_topk(flat, k)
            else:
                scores, labels = scorer.search(flat, beam, k)
        scores, labels = scores.clone(), labels.clone()
        return TopK(scores, labels) if features.ndim == 2 else TopK(scores.view(shape), labels.view(shape))

    def distribution(
        self, features: Tensor, *, temperature: float = 1.0, mask: Mask | None = None
    ) -> LabelDistribution:
        """Return the distribution over label ids for `[..., hidden]` features.

        Args:
            mask: True where a label is allowed. Either a `[..., labels]` tensor, or a list with an entry for each
                component of `label_shape`: None, a `[..., values]` tensor, or a function that returns one from
                the earlier components' `[paths, ..., components so far]` values.
        """
        found = LabelDistribution(self.scorer, self._flat(features), features.shape[:-1], temperature, mask)
        if self.kind == "tree":
            self._watched(found.state)
        return found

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
            restart: Whether to treat the head as untrained. The default is to look at its weights.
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
        self.write_status(True, 0)

    @torch.no_grad()
    def settle_beam(self, features: Tensor, *, agreement: float | None = None, least: int = 1) -> BeamReport:
        """Adopt the narrowest beam that loses next to nothing on `[n, hidden]` features not used in training.

        Args:
            agreement: Ask instead that the search finds the exact top label this often.
            least: The narrowest beam to consider.
        """
        flat = self._flat(features.to(self.status.device))
        with without_autocast(flat), evaluating(self):
            report = choose_beam(self.scorer, flat, agreement, least)
        self.write_status(self.is_placed, report.beam_width, report.screened)
        return report

    @torch.no_grad()
    def quantize(self) -> None:
        """Hold a trained tree's rows as int8, in a quarter of the bytes. It can then predict, but not learn."""
        if not isinstance(self.scorer, Tree) or self.adopted:
            raise ValueError("quantize is for trees with rows of their own, not for other kinds or converted models")
        if not self.plan.options.quantized:
            self.scorer.quantize()
            self.plan = self.scorer.plan = replace(self.plan, options=replace(self.plan.options, quantized=True))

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
    if f"{prefix}signature" in state:
        head.plan.check_signature(state[f"{prefix}signature"].tolist(), "the checkpoint")
        tables = (f"{prefix}scorer.layout.{name}" for name, _ in head.scorer.layout.named_buffers())
        if (absent := next((name for name in tables if name not in state), None)) is not None:
            raise ValueError(f"the checkpoint lacks its placement table, {absent}, so the labels would be wrong")


def _read_status(head: MixedRadixClassificationHead, incompatible_keys: Any) -> None:
    head.read_status()


def _checked_weights(name: str, weights: Any, count: int, each: str) -> Tensor | None:
    if weights is None:
        return None
    tensor = torch.as_tensor(weights, dtype=torch.float32, device="cpu").detach()
    if tensor.shape != (count,) or not (tensor.isfinite() & (tensor >= 0)).all():
        raise ValueError(f"{name} is {weights!r:.80}, but needs a finite weight of 0 or more for each {each}: {count}")
    return tensor
