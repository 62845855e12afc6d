"""A `torch.distributions.Distribution` over label ids that need not enumerate them."""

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
from .digits.compiled import DigitKernels
from .digits.kinds import Independent
from .digits.masks import ComponentMask, ComponentState, ComponentSteps, SingleStep, Tempered, apply_mask
from .digits.paths import Paths, monte_carlo_mean, take_paths
from .digits.walk import StepScorer, list_all, root, search
from .labels import checked_labels, require
from .layout import GridLayout, Layout
from .limits import MAX_SCORES, MAX_TABLE_LABELS, check_size
from .scorer import Scorer
from .torch_utils import without_autocast

Mask = Tensor | Sequence[ComponentMask]

# Chosen by hand.
MAX_LISTED_LABELS = 2**16
"""Up to this many labels, `mode` and `temperature` enumerate them all."""
DEFAULT_NUM_SAMPLES = 8
"""The paths that an estimate of entropy or KL averages over."""

INFINITY_THRESHOLD = 1e15
"""A value of this size comes from `NO_LABEL`, and stands for an infinite one."""


class LabelDistribution(Distribution):
    """What `head.distribution` returns. Values are label ids.

    A *listed* distribution holds every label's log-probability. Any other decodes one digit or one component at a
    time, and reads the head's weights on each use.

    Args:
        features: `[n, hidden]`, where `n` is the product of `batch_shape`.
    """

    arg_constraints: ClassVar[dict[str, constraints.Constraint]] = {}

    _steps: StepScorer[Any]
    _state: Any
    """The state of the root. It is passed through to `_steps`, which decides its type."""

    def __init__(
        self, scorer: Scorer, features: Tensor, batch_shape: torch.Size, temperature: float, mask: Mask | None
    ) -> None:
        super().__init__(batch_shape, validate_args=False)
        if not 0 < temperature < math.inf:
            raise ValueError(f"temperature is {temperature}, but must be finite and above 0; `mode` is the limit at 0")
        _check_finite(features)
        plan = scorer.plan
        self.shape = plan.shape
        self.num_labels = plan.num_labels
        self.temperature = temperature
        self._beam_width = scorer.beam_width
        self._root = root(features)
        self._kernel_scorer: Independent | None = None  # Only unmasked decoding by digits has kernels.

        lists_for_temperature = temperature != 1 and self.num_labels <= MAX_LISTED_LABELS
        if mask is None and isinstance(scorer, Independent) and not lists_for_temperature:
            self._steps = self._kernel_scorer = scorer
            with without_autocast(features):
                self._state = scorer.begin(features)
        elif mask is None or isinstance(mask, Tensor):
            self._list_labels(scorer, features, mask)
        else:
            self._decode_by_component(scorer, features, mask)
        self.is_listed = type(self._steps) is SingleStep
        if temperature != 1:
            self._steps = Tempered(self._steps, temperature)

        self._made_with: tuple[Scorer, list[object]] | None = None
        if not self.is_listed and not torch.compiler.is_compiling():
            self._made_with = (scorer, _weights_stamp(scorer))

    def _list_labels(self, scorer: Scorer, features: Tensor, mask: Tensor | None) -> None:
        self._check_listable()
        with without_autocast(features):
            log_probs = scorer.log_probs(features)
        if mask is not None:
            masked, empty = apply_mask(log_probs, mask, (*self.batch_shape, self.num_labels), "all labels")
            require(~empty.any(), "the mask leaves no action for at least one example")
            log_probs = masked.view_as(log_probs)
        self._steps = SingleStep(self.num_labels)
        self._state = log_probs

    def _decode_by_component(self, scorer: Scorer, features: Tensor, masks: Sequence[ComponentMask]) -> None:
        if len(masks) != len(self.shape) or not isinstance(scorer, Independent) or scorer.plan.has_table:
            raise ValueError(
                f"a list of masks needs an entry for each of the {len(self.shape)} components of an ordered "
                "chained or independent head; otherwise give one bool tensor over all labels"
            )
        check_size("A masked grid's largest component", max(self.shape), MAX_TABLE_LABELS, "split it in two")
        self._steps = ComponentSteps(scorer, masks, tuple(self.batch_shape))
        with without_autocast(features):
            self._state = ComponentState(scorer.begin(features), torch.ones_like(self._root, dtype=torch.bool))

    def __repr__(self) -> str:
        return f"LabelDistribution({self.num_labels} labels, batch_shape={tuple(self.batch_shape)})"

    @property
    def support(self) -> constraints.Constraint:
        return constraints.integer_interval(0, self.num_labels - 1)

    @property
    def is_affordable(self) -> bool:
        """Whether entropy and KL enumerate every label, and so are exact."""
        return self.is_listed or len(self._root) * self.num_labels <= BLOCK

    @property
    def logits(self) -> Tensor:
        """`[..., labels]` log-probabilities."""
        self._check_weights()
        return _with_infinities(self._all_log_probs()).view(*self.batch_shape, self.num_labels)

    @property
    def probs(self) -> Tensor:
        return self.logits.exp()

    @property
    def mode(self) -> Tensor:
        exact = self.is_listed or (self.num_labels <= MAX_LISTED_LABELS and self.is_affordable)
        _, labels = self.topk(1, None if exact else self._beam_width)
        return labels.squeeze(-1)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        self._check_weights()
        shape = (*sample_shape, *self.batch_shape)
        if 0 in shape:
            return self._root.new_zeros(shape)
        kernels = self._kernels()
        if kernels is not None:
            return kernels.sample(self._state, shape, self.temperature)
        with torch.no_grad():
            return self._paths(math.prod(sample_shape)).labels.T.reshape(shape)

    def log_prob(self, value: Tensor) -> Tensor:
        """Return the log-probabilities of label ids; -inf for a masked one."""
        self._check_weights()
        value = checked_labels(value, None, self.shape)
        require((value >= 0).all(), "log_prob needs real labels, and was given -100")
        value = value.to(self._root.device)
        shape = torch.broadcast_shapes(value.shape, self.batch_shape)
        sample_dims = len(shape) - len(self.batch_shape)
        if shape[sample_dims:] != self.batch_shape:
            raise ValueError(f"value has shape {tuple(value.shape)}, which must end with {tuple(self.batch_shape)}")
        if 0 in shape:
            return torch.zeros(shape, device=value.device)

        labels = value.expand(shape).reshape(-1, len(self._root))  # [paths, n]
        # Only a GPU has a kernel for this, and it gives no gradient.
        if labels.is_cuda and not torch.is_grad_enabled():
            kernels = self._kernels()
            if kernels is not None:
                return kernels.log_probs(self._state, labels, self.temperature).reshape(shape)
        log_probs = self._paths(labels.shape[0], labels.T).log_probs()
        return _with_infinities(log_probs).T.reshape(shape)

    @torch.no_grad()
    def topk(self, k: int, beam: int | None = None) -> tuple[Tensor, Tensor]:
        """Return the `[..., k]` best log-probabilities and labels: exactly, or from a beam search of this width."""
        self._check_weights()
        k = whole_number("k", k, 1, self.num_labels)
        if beam is None:
            log_probs, labels = self._all_log_probs().topk(k)
        else:
            with without_autocast(self._root):
                log_probs, labels = search(self._steps, self._state, self._root, max(beam, k), k)
        shape = (*self.batch_shape, k)
        return _with_infinities(log_probs).view(shape), labels.view(shape)

    def entropy(self, num_samples: int | None = None) -> Tensor:
        """Return the entropy: exact if `is_affordable` and `num_samples` is None, or else an unbiased estimate."""
        self._check_weights()
        if num_samples is None and self.is_affordable:
            return _entropy(self._all_log_probs()).view(self.batch_shape)
        paths = self._paths(_checked_num_samples(num_samples))
        entropies = _total([_entropy(step) for step in paths.step_log_probs])
        return monte_carlo_mean(entropies, paths.log_probs()).view(self.batch_shape)

    def kl(self, other: "LabelDistribution", num_samples: int | None = None) -> Tensor:
        """Return KL(self || other), exact or estimated as `entropy` is."""
        self._check_weights()
        other._check_weights()
        if (self.num_labels, self.batch_shape) != (other.num_labels, other.batch_shape):
            raise ValueError(f"KL needs the same labels and batch shape, but got {self} and {other}")
        if num_samples is None and self.is_affordable and other.is_affordable:
            divergence = _kl_divergence(self._all_log_probs(), other._all_log_probs())
        else:
            divergence = self._estimate_kl(other, _checked_num_samples(num_samples))
        return _with_infinities(divergence).view(self.batch_shape)

    def _estimate_kl(self, other: "LabelDistribution", num_paths: int) -> Tensor:
        paths = self._paths(num_paths)
        other_paths = other._paths(num_paths, paths.labels)
        log_probs = paths.log_probs()
        if _same_steps(self._steps.layout, other._steps.layout):
            steps = zip(paths.step_log_probs, other_paths.step_log_probs, strict=True)
            divergences = _total([_kl_divergence(step, other_step) for step, other_step in steps])
        else:
            divergences = log_probs - other_paths.log_probs()
        return monte_carlo_mean(divergences, log_probs)

    def _all_log_probs(self) -> Tensor:
        """Return `[n, labels]` log-probabilities. A masked label's is about `NO_LABEL`."""
        self._check_listable()
        with without_autocast(self._root):
            if self.is_listed:
                return self._steps.digit_scores(0, self._state, self._root, self._root)[:, 0]
            log_probs, _ = list_all(self._steps, self._state, self._root)
        return log_probs

    def _paths(self, num_paths: int, labels: Tensor | None = None) -> Paths:
        """Return the paths to `[n, num_paths]` labels, or else sampled ones."""
        with without_autocast(self._root):
            return take_paths(self._steps, self._state, self._root, num_paths, labels)

    def _kernels(self) -> DigitKernels | None:
        scorer = self._kernel_scorer
        if scorer is None:
            return None
        return scorer.compiled(scorer, self._state)

    def _check_weights(self) -> None:
        if self._made_with is None or torch.compiler.is_compiling():
            return
        scorer, stamp = self._made_with
        if _weights_stamp(scorer) != stamp:
            raise ValueError(
                "the head's weights have changed since this distribution was made; keep its log_prob from before the "
                "step, or make it from copy.deepcopy(head)"
            )

    def _check_listable(self) -> None:
        way_out = "use sample, log_prob or topk, and a mask for each component"
        check_size("The number of labels to list", self.num_labels, MAX_TABLE_LABELS, way_out)
        check_size("The number of scores", len(self._root) * self.num_labels, MAX_SCORES, way_out)


register_kl(LabelDistribution, LabelDistribution)(LabelDistribution.kl)


def _weights_stamp(scorer: Scorer) -> list[object]:
    """Return a value that an optimizer's step changes: the parameters' version counters, and on a CPU the bias.

    A fused optimizer leaves the counters alone. Its step shows only in the values, and reading those waits for a GPU.
    """
    stamp: list[object] = []
    for name, parameter in scorer._parameters.items():
        # `isinstance` would also accept a DTensor, which is only flagged as a parameter.
        if parameter is None or not issubclass(type(parameter), nn.Parameter):
            continue
        if not parameter.is_inference():
            stamp.append(parameter._version)
        if name == "bias" and parameter.is_cpu and not is_transformed():
            stamp.append(parameter.tolist())
    return stamp


def _check_finite(features: Tensor) -> None:
    numpy_can_read = features.is_cpu and features.dtype == torch.float32 and not torch.compiler.is_compiling()
    if numpy_can_read and np.isfinite(features.numpy(force=True)).all():  # NumPy is several times as quick.
        return
    require(features.detach().sum(dtype=torch.float32).isfinite(), "features holds NaN or infinite values")


def _checked_num_samples(num_samples: int | None) -> int:
    if num_samples is None:
        return DEFAULT_NUM_SAMPLES
    return whole_number("num_samples", num_samples, 1)


def _same_steps(first: Layout, second: Layout) -> bool:
    """Whether two layouts spell every label with the same digits, so that their steps can be compared one by one."""
    if isinstance(first, GridLayout) and isinstance(second, GridLayout):
        return (first.axes, first.radices, first.gray) == (second.axes, second.radices, second.gray)
    return first is second


def _total(terms: list[Tensor]) -> Tensor:
    return sum(terms[1:], start=terms[0])


def _with_infinities(values: Tensor) -> Tensor:
    return values.where(values.abs() < INFINITY_THRESHOLD, values.detach().sign() * torch.inf)


def _entropy(log_probs: Tensor) -> Tensor:
    allowed = log_probs > NO_LABEL / 2
    return -(log_probs.exp() * log_probs.where(allowed, 0)).sum(-1)


def _kl_divergence(log_p: Tensor, log_q: Tensor) -> Tensor:
    allowed = log_p > NO_LABEL / 2
    return (log_p.exp() * (log_p - log_q).where(allowed, 0)).sum(-1)
