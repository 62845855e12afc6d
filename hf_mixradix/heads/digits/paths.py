"""Paths from the root to a label: sampling them, scoring them, and Monte Carlo estimates over them."""

from typing import NamedTuple

import torch
from torch import Tensor

from .walk import State, StepScorer, walk


class Paths(NamedTuple):
    """Several paths for each of `n` examples."""

    labels: Tensor
    """`[n, paths]`: where they end."""
    step_log_probs: list[Tensor]
    """For each step, `[n, paths or 1, radix]`: the distribution that it was taken from."""
    picks: list[Tensor]
    """For each step, `[n, paths]` indices into the last two dimensions of `step_log_probs`, flattened."""

    def log_probs(self) -> Tensor:
        """Return the `[n, paths]` log-probabilities of the labels."""
        steps = zip(self.step_log_probs, self.picks, strict=True)
        return torch.stack([log_probs.flatten(1).gather(1, picks) for log_probs, picks in steps]).sum(0)


def take_paths(
    scorer: StepScorer[State], state: State, start: Tensor, num_paths: int, labels: Tensor | None = None
) -> Paths:
    """Follow the paths to `[n, num_paths]` labels. Without labels, draw the paths by ancestral sampling."""
    digits = None if labels is None else scorer.layout.digits(labels)
    step_log_probs = []
    step_picks = []

    def pick(level: int, log_probs: Tensor, children: Tensor) -> Tensor:
        _, beam, radix = log_probs.shape
        if digits is not None:
            picks = digits[..., level]
        elif beam == num_paths:
            # One draw from each path's own distribution, by the Gumbel-max trick.
            noise = torch.empty_like(log_probs).exponential_()
            picks = (log_probs.exp() / noise).argmax(-1)
        else:
            # The paths are still together at the root.
            picks = torch.multinomial(log_probs[:, 0].exp(), num_paths, replacement=True)
        if beam > 1:
            picks = picks + torch.arange(0, beam * radix, radix, device=picks.device)
        step_log_probs.append(log_probs)
        step_picks.append(picks)
        return picks

    ends, _ = walk(scorer, state, start, pick)
    return Paths(ends.long(), step_log_probs, step_picks)


def monte_carlo_mean(values: Tensor, log_probs: Tensor) -> Tensor:
    """Return the `[n]` means of values over sampled paths, with an unbiased gradient.

    The gradient has the score-function (REINFORCE) term, since the choice of paths depends on the weights too.

    Args:
        values: `[n, paths or 1]`.
        log_probs: `[n, paths]`, of the paths.
    """
    values = values.expand_as(log_probs)
    num_paths = log_probs.shape[1]
    # The leave-one-out baseline lowers the variance and adds no bias.
    baseline = (values.sum(1, keepdim=True) - values) / max(1, num_paths - 1)
    advantage = (values - baseline).detach()
    score_term = advantage * (log_probs - log_probs.detach())  # Zero, but for its gradient.
    return (values + score_term).mean(1)
