"""The `StepScorer`s that give a distribution its mask and its temperature."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, cast

import torch
from torch import Tensor

from ...kernels.reference import NO_LABEL
from ..labels import mask_broadcasts, require, split_components
from ..layout import GridLayout, Layout
from .kinds import Independent
from .walk import State, StepScorer, list_all, root

ComponentMask = Tensor | Callable[[Tensor], Tensor] | None
"""A `[..., values]` bool tensor, a function that makes one from the earlier components' values, or no mask."""


def apply_mask(log_probs: Tensor, mask: Tensor, shape: tuple[int, ...], what: str) -> tuple[Tensor, Tensor]:
    """Check a mask, and renormalise log-probabilities over what it allows.

    Args:
        shape: `[..., values]`. The log-probabilities are reshaped to it, and the mask must broadcast to it.
        what: What the mask is for, in error messages.

    Returns:
        The `[..., values]` log-probabilities, and `[...]` flags of where nothing is allowed.
    """
    if not isinstance(mask, Tensor) or mask.dtype != torch.bool:
        raise ValueError(f"the mask for {what} must be a bool tensor that is True where allowed, but is {mask!r:.60}")
    if not mask_broadcasts(mask, shape):
        raise ValueError(f"the mask for {what} has shape {tuple(mask.shape)}, which does not broadcast to {shape}")
    mask = mask.to(log_probs.device).expand(shape)
    renormalised = log_probs.reshape(shape).where(mask, NO_LABEL).log_softmax(-1)
    return renormalised, ~mask.any(-1)


def _one_step_per_component(shape: Sequence[int]) -> GridLayout:
    counts = [math.prod(shape[: component + 1]) for component in range(len(shape))]
    return GridLayout(shape, [(size,) for size in shape], counts, gray=False)


class SingleStep:
    """Chooses among all labels at once. The state is their `[n, labels]` log-probabilities."""

    def __init__(self, num_labels: int) -> None:
        self.layout: Layout = _one_step_per_component((num_labels,))

    def digit_scores(self, level: int, state: Tensor, prefixes: Tensor, children: Tensor) -> Tensor:
        return state.unsqueeze(1)

    def advance(self, level: int, state: Tensor, picks: Tensor) -> Tensor:
        return state


@dataclass
class ComponentState:
    """The state of a beam of prefixes, each of which ends where a component does."""

    hidden: Tensor
    """`[n, beam or 1, width]`: the head's own state."""
    allowed: Tensor
    """`[n, beam]`: whether the masks so far allow the prefix."""
    children: "ComponentState | None" = None
    """That of all `beam * values` children. `digit_scores` leaves it here for `advance` to pick from."""


class ComponentSteps:
    """Takes one step for each component of a grid, whose values are enumerated, masked and renormalised."""

    def __init__(self, scorer: Independent, masks: Sequence[ComponentMask], batch_shape: tuple[int, ...]) -> None:
        self.scorer = scorer
        self.masks = masks
        self.batch_shape = batch_shape
        self.layout: Layout = _one_step_per_component(scorer.plan.shape)

    def digit_scores(self, level: int, state: ComponentState, prefixes: Tensor, children: Tensor) -> Tensor:
        n, beam, num_values = children.shape
        width = state.hidden.shape[-1]
        # Each prefix of the beam is enumerated as an example of its own.
        hidden = state.hidden.expand(n, beam, -1).reshape(n * beam, 1, width)
        digit_levels = cast(GridLayout, self.scorer.layout).component_levels[level]
        log_probs, next_hidden = list_all(self.scorer, hidden, root(hidden), digit_levels)
        log_probs = self._masked(level, log_probs.view(n, beam, num_values), prefixes, state.allowed)

        if level + 1 < len(self.masks):
            allowed = state.allowed.unsqueeze(-1) & (log_probs > NO_LABEL / 2)
            next_hidden = next_hidden.expand(-1, num_values, -1).reshape(n, beam * num_values, -1)
            state.children = ComponentState(next_hidden, allowed.flatten(1))
        return log_probs

    def _masked(self, component: int, log_probs: Tensor, prefixes: Tensor, allowed: Tensor) -> Tensor:
        """Apply a component's mask to the `[n, beam, values]` log-probabilities under `[n, beam]` prefixes."""
        mask = self.masks[component]
        if mask is None:
            return log_probs
        n, beam, num_values = log_probs.shape
        # The beam comes first, so that a mask of the batch's shape broadcasts over it.
        shape = (beam, *self.batch_shape)
        if callable(mask):
            earlier_values = split_components(prefixes.T.reshape(shape), self.scorer.plan.shape[:component])
            mask = mask(earlier_values.long())
        log_probs, empty = apply_mask(log_probs.transpose(0, 1), mask, (*shape, num_values), f"component {component}")
        dead_ends = empty.reshape(beam, n).T & allowed
        require(~dead_ends.any(), f"the mask leaves no value for component {component}, and so no action")
        return log_probs.view(beam, n, num_values).transpose(0, 1)

    def advance(self, level: int, state: ComponentState, picks: Tensor) -> ComponentState:
        children = cast(ComponentState, state.children)
        hidden = children.hidden.take_along_dim(picks.unsqueeze(-1), 1)
        return ComponentState(hidden, children.allowed.gather(1, picks))


class Tempered(Generic[State]):
    """Wraps a `StepScorer`, and divides each step's log-probabilities by a temperature."""

    def __init__(self, scorer: StepScorer[State], temperature: float) -> None:
        self.scorer = scorer
        self.temperature = temperature
        self.layout = scorer.layout

    def digit_scores(self, level: int, state: State, prefixes: Tensor, children: Tensor) -> Tensor:
        log_probs = self.scorer.digit_scores(level, state, prefixes, children)
        logits = (log_probs / self.temperature).where(log_probs > NO_LABEL / 2, NO_LABEL)
        return logits.log_softmax(-1)

    def advance(self, level: int, state: State, picks: Tensor) -> State:
        return self.scorer.advance(level, state, picks)
