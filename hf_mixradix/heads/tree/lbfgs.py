"""Fitting a few parameters to held-out examples by L-BFGS, with a Gaussian prior around their defaults."""

from collections.abc import Callable

import torch
from torch import Tensor

# Chosen by hand.
PRIOR_WEIGHT = 5.0
"""The loss, in nats, of moving a parameter by 1. It keeps a few examples from moving it far."""
MAX_ITERATIONS = 40


def minimise(summed_loss: Callable[[Tensor], Tensor], start: Tensor, num_examples: int) -> Tensor:
    """Return the parameters near `start` that minimise a loss, which is a sum over `num_examples` examples."""
    start = start.detach().float()
    parameters = start.clone().requires_grad_()
    optimizer = torch.optim.LBFGS([parameters], max_iter=MAX_ITERATIONS, line_search_fn="strong_wolfe")

    def closure() -> Tensor:
        optimizer.zero_grad()
        loss = summed_loss(parameters)
        penalty = PRIOR_WEIGHT * (parameters - start).square().sum()
        mean_loss = (loss + penalty) / num_examples
        mean_loss.backward()
        return mean_loss

    optimizer.step(closure)
    return parameters.detach()
