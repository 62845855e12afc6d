"""What the benchmarks of angles share: the usual heads for 360 directions, a training loop and the metrics."""

import statistics
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import get_linear_schedule_with_warmup

from hf_mixradix.demo.directions import NUM_DIRECTIONS, angular_errors, smoothed_targets

from .baselines import Loss
from .common import percent

Batch = tuple[Tensor, Tensor]
"""Inputs and their labels."""


def unit_vectors(degrees: Tensor) -> Tensor:
    """Return the angles' cosines and sines, `[..., 2]`."""
    return torch.view_as_real((1j * degrees.deg2rad()).exp())


class Plain(nn.Linear):
    """A flat head. With `smoothing`, the target for 360 labels is a circular Gaussian of so many degrees."""

    def __init__(self, hidden_size: int, num_labels: int = NUM_DIRECTIONS, smoothing: float = 0.0) -> None:
        super().__init__(hidden_size, num_labels)
        self.radices = (num_labels,)
        self.soft_targets = smoothed_targets(smoothing) if smoothing else None

    def logits(self, features: Tensor) -> Tensor:
        return super().forward(features)

    def forward(self, features: Tensor, labels: Tensor) -> Loss:
        targets = labels if self.soft_targets is None else self.soft_targets[labels]
        return Loss(F.cross_entropy(self.logits(features), targets))

    def topk(self, features: Tensor, k: int) -> tuple[Tensor, Tensor]:
        return self.logits(features).log_softmax(-1).topk(k)

    def sample(self, features: Tensor) -> Tensor:
        return torch.multinomial(self.logits(features).softmax(-1), 1)


class Regression(nn.Linear):
    """Least squares on the angle's cosine and sine. It gives one answer, and no probabilities."""

    radices = (2,)

    def __init__(self, hidden_size: int) -> None:
        super().__init__(hidden_size, 2)

    def forward(self, features: Tensor, labels: Tensor) -> Loss:
        return Loss(F.mse_loss(super().forward(features), unit_vectors(labels)))

    def topk(self, features: Tensor, k: int) -> tuple[None, Tensor]:
        degrees = torch.view_as_complex(super().forward(features)).angle().rad2deg()
        return None, degrees.round().long()[:, None] % NUM_DIRECTIONS


def random_batches(inputs: Tensor, labels: Tensor, batch_size: int) -> Callable[[], Batch]:
    def next_batch() -> Batch:
        chosen = torch.randint(len(labels), (batch_size,))
        return inputs[chosen], labels[chosen]

    return next_batch


def train_together(
    body: nn.Module, head: nn.Module, next_batch: Callable[[], Batch], steps: int, body_rate: float, head_rate: float
) -> None:
    groups = [{"params": body.parameters(), "lr": body_rate}, {"params": head.parameters(), "lr": head_rate}]
    optimizer = torch.optim.AdamW(groups, weight_decay=0, fused=True)
    schedule = get_linear_schedule_with_warmup(optimizer, num_warmup_steps=steps // 20, num_training_steps=steps)
    for _ in range(steps):
        inputs, labels = next_batch()
        head(body(inputs), labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    body.eval()


@torch.no_grad()
def prediction_errors(body: nn.Module, head: nn.Module, examples: Batch) -> Tensor:
    inputs, labels = examples
    predicted = head.topk(body(inputs), 1)[1][:, 0]
    return angular_errors(predicted, labels)


def angle_metrics(body: nn.Module, head: nn.Module, validation: Batch, test: Batch) -> dict[str, float]:
    """Return the metrics of the test examples, and the share of exact answers on the validation ones."""
    errors = prediction_errors(body, head, test)
    return {
        "exact, %": percent(errors == 0),
        "mean error, degrees": float(errors.mean()),
        "median error, degrees": float(errors.median()),
        "over 15 degrees, %": percent(errors > 15),
        "validation exact, %": percent(prediction_errors(body, head, validation) == 0),
    }


def at_best_rate(run: Callable[[float, int], dict[str, float]], rates: Sequence[float], seeds: int) -> dict[str, float]:
    """Return the means of `run(rate, seed)` over the seeds, at the rate that validates best with the first seed."""
    first_seed = {rate: run(rate, 0) for rate in rates}
    best_rate = max(rates, key=lambda rate: first_seed[rate]["validation exact, %"])
    by_seed = [first_seed[best_rate], *(run(best_rate, seed) for seed in range(1, seeds))]
    means = {column: statistics.mean(figures[column] for figures in by_seed) for column in by_seed[0]}
    return {"rate": best_rate, **means}
