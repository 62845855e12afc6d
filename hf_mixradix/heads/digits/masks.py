"""Ways of choosing a label in steps, each a `walk.Kind`: all at once, a component at a time, and with a temperature."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor

from ...kernels.reference import NO_LABEL
from ..labels import require, split_components
from ..layout import GridLayout, Layout
from .kinds import Independent
from .walk import Kind, list_all, root

ComponentMask = Tensor | Callable[[Tensor], Tensor] | None


def _one_axis_each(shape: Sequence[int]) -> GridLayout:
    counts = torch.tensor(shape).cumprod(0).tolist()
    return GridLayout(shape, [(size,) for size in shape], counts, gray=False)


def masked(log_probs: Tensor, mask: Tensor, shape: tuple[int, ...], what: str) -> tuple[Tensor, Tensor]:
    """Check a mask against `shape`; return renormalised log-probabilities in that shape, and where none is left."""
    if not isinstance(mask, Tensor) or mask.dtype != torch.bool:
        raise ValueError(f"the mask for {what} must be a bool tensor that is True where allowed, but is {mask!r:.60}")
    leading = zip(mask.shape[::-1], shape[::-1], strict=False)
    if mask.shape[-1:] != shape[-1:] or mask.ndim > len(shape) or any(have not in (1, need) for have, need in leading):
        raise ValueError(f"the mask for {what} has shape {tuple(mask.shape)}, which does not broadcast to {shape}")
    mask = mask.to(log_probs.device).expand(shape)
    return log_probs.reshape(shape).where(mask, NO_LABEL).log_softmax(-1), ~mask.any(-1)


class Listed:
    """One step, among all labels. The state is their `[n, labels]` log-probabilities."""

    layout: Layout

    def __init__(self, num_labels: int) -> None:
        self.layout = _one_axis_each((num_labels,))

    def digit_scores(self, level: int, state: Tensor, prefixes: Tensor, children: Tensor) -> Tensor:
        return state.unsqueeze(1)

    def advance(self, level: int, state: Any, picks: Tensor) -> Any:
        return state


@dataclass
class Paths:
    states: Tensor  # [n, beam or 1, width]
    allowed: Tensor  # [n, beam]
    after: "Paths | None" = None  # for each value of the next component


class Components(Listed):
    """A step for each component of a grid: its values are listed, masked and renormalised."""

    def __init__(self, kind: Independent, masks: Sequence[ComponentMask], batch_shape: tuple[int, ...]) -> None:
        self.kind, self.masks, self.batch_shape = kind, masks, batch_shape
        self.layout = _one_axis_each(kind.plan.shape)

    def digit_scores(self, level: int, state: Any, prefixes: Tensor, children: Tensor) -> Tensor:
        n, beam, size = children.shape
        each = state.states.expand(n, beam, -1).reshape(n * beam, 1, state.states.shape[-1])
        log_probs, after = list_all(
            self.kind, each, root(each), cast(GridLayout, self.kind.layout).component_levels[level]
        )
        log_probs = log_probs.view(n, beam, size)
        mask, shape = self.masks[level], (beam, *self.batch_shape)
        if mask is not None:
            if callable(mask):
                mask = mask(split_components(prefixes.T.reshape(shape), self.kind.plan.shape[:level]).long())
            log_probs, empty = masked(log_probs.transpose(0, 1), mask, (*shape, size), f"component {level}")
            log_probs = log_probs.view(beam, n, size).transpose(0, 1)
            stuck = (empty.reshape(beam, n).T & state.allowed).any()
            require(~stuck, f"the mask leaves no value for component {level}, and so no action")
        if level + 1 < len(self.masks):
            allowed = state.allowed.unsqueeze(-1) & (log_probs > NO_LABEL / 2)
            state.after = Paths(after.expand(-1, size, -1).reshape(n, beam * size, -1), allowed.flatten(1))
        return log_probs

    def advance(self, level: int, state: Any, picks: Tensor) -> Paths:
        after = state.after
        return Paths(after.states.take_along_dim(picks.unsqueeze(-1), 1), after.allowed.gather(1, picks))


class Tempered:
    """Another way of choosing, with each step's log-probabilities divided by a temperature."""

    def __init__(self, kind: Kind, temperature: float) -> None:
        self.kind, self.temperature = kind, temperature
        self.layout, self.advance = kind.layout, kind.advance

    def digit_scores(self, level: int, state: Any, prefixes: Tensor, children: Tensor) -> Tensor:
        log_probs = self.kind.digit_scores(level, state, prefixes, children)
        return (log_probs / self.temperature).where(log_probs > NO_LABEL / 2, NO_LABEL).log_softmax(-1)
