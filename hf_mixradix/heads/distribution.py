"""A `torch.distributions.Distribution` over label ids that need not list them."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Distribution, constraints, register_kl

from ..codes.planner import whole_number
from ..kernels.devices import is_transformed
from ..kernels.reference import BLOCK, NO_LABEL
from .digits.kinds import Independent
from .digits.masks import ComponentMask, Components, Listed, Paths, Tempered, masked
from .digits.walk import Kind, list_all, root, search, walk
from .labels import checked_labels, require
from .layout import GridLayout
from .limits import MAX_SCORES, MAX_TABLE_LABELS, check_size
from .scorer import Scorer
from .torch_utils import without_autocast

Mask = Tensor | Sequence[ComponentMask]
LISTED_LABELS = 2**16
"""Up to here `mode` and `temperature` work on the list of all labels."""
ESTIMATE_PATHS = 8


class LabelDistribution(Distribution):
    """What `head.distribution` returns. Values are label ids."""

    arg_constraints: ClassVar[dict[str, constraints.Constraint]] = {}

    def __init__(
        self, kind: Scorer, features: Tensor, batch_shape: torch.Size, temperature: float, mask: Mask | None
    ) -> None:
        super().__init__(batch_shape, validate_args=False)
        if not 0 < temperature < math.inf:
            raise ValueError(f"temperature is {temperature}, but must be finite and above 0; `mode` is the limit at 0")
        _check_finite(features)
        plan = kind.plan
        self.shape, self.num_labels, self.beam = plan.shape, plan.num_labels, kind.beam_width
        self.start = root(features)
        self.steps: Kind
        self.state: Any
        if mask is not None and not isinstance(mask, Tensor):
            if len(mask) != len(plan.shape) or not isinstance(kind, Independent) or plan.has_table:
                raise ValueError(
                    f"a list of masks needs an entry for each of the {len(plan.shape)} components of an ordered "
                    "chained or independent head; otherwise give one bool tensor over all labels"
                )
            check_size("A masked grid's largest component", max(plan.shape), MAX_TABLE_LABELS, "split it in two")
            self.steps = Components(kind, mask, tuple(batch_shape))
            with without_autocast(features):
                self.state = Paths(kind.begin(features), self.start == 0)
        elif (
            not isinstance(kind, Independent)
            or mask is not None
            or (temperature != 1 and plan.num_labels <= LISTED_LABELS)
        ):
            self._check_listable()
            with without_autocast(features):
                self.steps, self.state = Listed(plan.num_labels), kind.log_probs(features)
            if mask is not None:
                log_probs, empty = masked(self.state, mask, (*batch_shape, plan.num_labels), "all labels")
                require(~empty.any(), "the mask leaves no action for at least one example")
                self.state = log_probs.view_as(self.state)
        else:
            with without_autocast(features):
                self.steps, self.state = kind, kind.begin(features)
        self.is_listed = type(self.steps) is Listed
        self._made_with = None if self.is_listed or torch.compiler.is_compiling() else (kind, _stamp(kind))
        self.kind, self.temperature = kind if self.steps is kind else None, temperature
        if temperature != 1:
            self.steps = Tempered(self.steps, temperature)

    def __repr__(self) -> str:
        return f"LabelDistribution({self.num_labels} labels, batch_shape={tuple(self.batch_shape)})"

    @property
    def support(self) -> constraints.Constraint:
        return constraints.integer_interval(0, self.num_labels - 1)

    def _check_weights(self) -> None:
        """Only a listed distribution holds its probabilities. Any other reads the head's weights on each use."""
        if self._made_with and not torch.compiler.is_compiling() and _stamp(self._made_with[0]) != self._made_with[1]:
            raise ValueError(
                "the head's weights have changed since this distribution was made; keep its log_prob from before the "
                "step, or make it from copy.deepcopy(head)"
            )

    def _check_listable(self) -> None:
        way_out = "use sample, log_prob or topk, and a mask for each component"
        check_size("The number of labels to list", self.num_labels, MAX_TABLE_LABELS, way_out)
        check_size("The number of scores", len(self.start) * self.num_labels, MAX_SCORES, way_out)

    def _listed(self) -> Tensor:
        self._check_listable()
        with without_autocast(self.start):
            if self.is_listed:
                return self.steps.digit_scores(0, self.state, self.start, self.start)[:, 0]
            return list_all(self.steps, self.state, self.start)[0]

    @property
    def logits(self) -> Tensor:
        """`[..., labels]` log-probabilities."""
        self._check_weights()
        return _with_infinities(self._listed()).view(*self.batch_shape, self.num_labels)

    @property
    def probs(self) -> Tensor:
        return self.logits.exp()

    def _walk(self, paths: int, labels: Tensor | None = None) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        """Follow `[n, paths]` labels, or sample them.

        Returns:
            The labels, and for each step its `[n, paths or 1, radix]` log-probabilities and `[n, paths]` picks.
        """
        seen, picked = [], []
        digits = None if labels is None else self.steps.layout.digits(labels)

        def pick(level: int, log_probs: Tensor, children: Tensor) -> Tensor:
            _, beam, radix = log_probs.shape
            if digits is not None:
                picks = digits[..., level]
            elif beam == paths:
                picks = (log_probs.exp() / torch.empty_like(log_probs).exponential_()).argmax(-1)
            else:
                picks = torch.multinomial(log_probs[:, 0].exp(), paths, replacement=True)
            if beam > 1:
                picks = picks + torch.arange(0, beam * radix, radix, device=picks.device)
            seen.append(log_probs)
            picked.append(picks)
            return picks

        with without_autocast(self.start):
            return walk(self.steps, self.state, self.start, pick)[0].long(), seen, picked

    def _kernels(self) -> Any:
        return isinstance(self.kind, Independent) and self.kind.compiled(self.kind, self.state)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        self._check_weights()
        shape = (*sample_shape, *self.batch_shape)
        if not math.prod(shape):
            return self.start.new_zeros(shape)
        if kernels := self._kernels():
            return kernels.sample(self.state, shape, self.temperature)
        with torch.no_grad():
            paths = math.prod(sample_shape)
            return self._walk(paths)[0].T.reshape(shape)

    def log_prob(self, value: Tensor) -> Tensor:
        """Return the log-probabilities of label ids; -inf for a masked one."""
        self._check_weights()
        value = checked_labels(value, None, self.shape)
        require((value >= 0).all(), "log_prob needs real labels, and was given -100")
        value = value.to(self.start.device)
        shape = torch.broadcast_shapes(value.shape, self.batch_shape)
        if shape[len(shape) - len(self.batch_shape) :] != self.batch_shape:
            raise ValueError(f"value has shape {tuple(value.shape)}, which must end with {tuple(self.batch_shape)}")
        if not math.prod(shape):
            return torch.zeros(shape, device=value.device)
        labels = value.expand(shape).reshape(-1, len(self.start)).T
        return self._follow(labels).T.reshape(shape)

    def _follow(self, labels: Tensor) -> Tensor:
        if labels.is_cuda and not torch.is_grad_enabled() and (kernels := self._kernels()):
            return kernels.log_probs(self.state, labels.T, self.temperature).T
        return _with_infinities(_path_log_probs(*self._walk(labels.shape[1], labels)[1:]))

    @torch.no_grad()
    def topk(self, k: int, beam: int | None = None) -> tuple[Tensor, Tensor]:
        """Return the `[..., k]` best log-probabilities and labels: exactly, or from a search with this beam."""
        self._check_weights()
        k = whole_number("k", k, 1, self.num_labels)
        if beam is None:
            scores, labels = self._listed().topk(k)
        else:
            with without_autocast(self.start):
                scores, labels = search(self.steps, self.state, self.start, max(beam, k), k)
        return _with_infinities(scores).view(*self.batch_shape, k), labels.view(*self.batch_shape, k)

    @property
    def mode(self) -> Tensor:
        exact = self.is_listed or (self.num_labels <= LISTED_LABELS and self.is_affordable)
        return self.topk(1, None if exact else self.beam)[1].squeeze(-1)

    @property
    def is_affordable(self) -> bool:
        """Whether entropy and KL list every label, and so are exact."""
        return self.is_listed or len(self.start) * self.num_labels <= BLOCK

    def entropy(self, num_samples: int | None = None) -> Tensor:
        """Return the entropy: exact if `is_affordable` and `num_samples` is None, or else an unbiased estimate."""
        self._check_weights()
        if num_samples is None and self.is_affordable:
            return _entropy(self._listed()).view(self.batch_shape)
        _, seen, picked = self._walk(_paths(num_samples))
        return _expectation(sum(map(_entropy, seen)), _path_log_probs(seen, picked)).view(self.batch_shape)

    def kl(self, other: "LabelDistribution", num_samples: int | None = None) -> Tensor:
        """Return KL(self || other), exact or estimated as `entropy` is."""
        self._check_weights()
        other._check_weights()
        if (self.num_labels, self.batch_shape) != (other.num_labels, other.batch_shape):
            raise ValueError(f"KL needs the same labels and batch shape, but got {self} and {other}")
        if num_samples is None and self.is_affordable and other.is_affordable:
            return _with_infinities(_divergence(self._listed(), other._listed())).view(self.batch_shape)
        labels, seen, picked = self._walk(_paths(num_samples))
        _, other_seen, other_picked = other._walk(labels.shape[1], labels)
        own, first, second = _path_log_probs(seen, picked), self.steps.layout, other.steps.layout
        grids = isinstance(first, GridLayout) and isinstance(second, GridLayout)
        if first is second or (
            grids and (first.axes, first.radices, first.gray) == (second.axes, second.radices, second.gray)
        ):
            terms = sum(map(_divergence, seen, other_seen))
        else:
            terms = own - _path_log_probs(other_seen, other_picked)
        return _with_infinities(_expectation(terms, own)).view(self.batch_shape)


register_kl(LabelDistribution, LabelDistribution)(LabelDistribution.kl)


def _stamp(kind: Scorer) -> list[object]:
    """Return what a step changes. A fused optimizer's shows only in the values, which a GPU would have to wait for."""
    weights = [
        one for one in kind._parameters.values() if issubclass(type(one), nn.Parameter) and not one.is_inference()
    ]
    bias: Any = kind._parameters.get("bias")
    is_readable = issubclass(type(bias), nn.Parameter) and bias.is_cpu and not is_transformed()
    return [is_readable and bias.tolist(), *(weight._version for weight in weights)]


def _check_finite(features: Tensor) -> None:
    readable = features.is_cpu and features.dtype == torch.float32 and not torch.compiler.is_compiling()
    if not (readable and np.isfinite(features.numpy(force=True)).all()):  # NumPy is several times as quick.
        require(features.detach().sum(dtype=torch.float32).isfinite(), "features holds NaN or infinite values")


def _paths(num_samples: int | None) -> int:
    return ESTIMATE_PATHS if num_samples is None else whole_number("num_samples", num_samples, 1)


def _with_infinities(values: Tensor) -> Tensor:
    return values.where(values.abs() < 1e15, values.detach().sign() * torch.inf)


def _path_log_probs(seen: list[Tensor], picked: list[Tensor]) -> Tensor:
    return torch.stack([step.flatten(1).gather(1, picks) for step, picks in zip(seen, picked, strict=True)]).sum(0)


def _entropy(log_probs: Tensor) -> Tensor:
    return -(log_probs.exp() * log_probs.where(log_probs > NO_LABEL / 2, 0)).sum(-1)


def _divergence(own: Tensor, other: Tensor) -> Tensor:
    return (own.exp() * (own - other).where(own > NO_LABEL / 2, 0)).sum(-1)


def _expectation(terms: Any, log_probs: Tensor) -> Tensor:
    """Average `[n, paths]` terms over sampled paths. The gradient includes the paths' own dependence on the weights."""
    terms, paths = terms.expand_as(log_probs), log_probs.shape[1]
    # Each path is judged against the mean of the others, which lowers the variance and adds no bias.
    advantage = (terms - (terms.sum(1, keepdim=True) - terms) / max(1, paths - 1)).detach()
    return (terms + advantage * (log_probs - log_probs.detach())).mean(1)
