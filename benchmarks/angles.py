"""What the benchmarks of angles share: the usual heads for 360 directions, a training loop and the measures."""

import statistics
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import get_linear_schedule_with_warmup

from hf_mixradix.demo.directions import angular_errors

from .baselines import Loss

Batch = tuple[Tensor, Tensor]


class Plain(nn.Linear):
    """A flat head. With `smoothing`, its target is a circular Gaussian with that deviation, in labels."""

    def __init__(self, hidden: int, count: int = 360, smoothing: float = 0.0) -> None:
        super().__init__(hidden, count)
        self.radices, self.targets = (count,), None
        if smoothing:
            distances = angular_errors(torch.arange(count)[:, None], torch.arange(count))
            self.targets = (-((distances / smoothing) ** 2) / 2).softmax(1)

    def forward(self, features: Tensor, labels: Tensor) -> Loss:  # type: ignore[override]
        return Loss(
            F.cross_entropy(super().forward(features), labels if self.targets is None else self.targets[labels])
        )

    def topk(self, features: Tensor, k: int) -> Any:
        return super().forward(features).log_softmax(-1).topk(k)


class Regression(nn.Linear):
    """Least squares on the angle's cosine and sine. It gives one answer, and no probabilities."""

    radices = (2,)

    def __init__(self, hidden: int) -> None:
        super().__init__(hidden, 2)

    def forward(self, features: Tensor, labels: Tensor) -> Loss:  # type: ignore[override]
        return Loss(F.mse_loss(super().forward(features), torch.view_as_real((1j * labels.deg2rad()).exp())))

    def topk(self, features: Tensor, k: int) -> tuple[None, Tensor]:
        return None, torch.view_as_complex(super().forward(features)).angle().rad2deg().round().long()[:, None] % 360


def fit(body: nn.Module, head: Any, batch: Callable[[], Batch], steps: int, rates: Sequence[float]) -> None:
    """Train with AdamW, at the body's and the head's rate."""
    groups = [{"params": part.parameters(), "lr": rate} for part, rate in zip((body, head), rates, strict=True)]
    optimizer = torch.optim.AdamW(groups, weight_decay=0, fused=True)
    schedule = get_linear_schedule_with_warmup(optimizer, steps // 20, steps)
    for _ in range(steps):
        inputs, labels = batch()
        head(body(inputs), labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    body.eval()


@torch.no_grad()
def measures(body: nn.Module, head: Any, validation: Batch, test: Batch) -> dict[str, float]:
    """Return the errors on the test examples, in degrees, and the share of exact answers on the validation ones."""
    held, errors = (angular_errors(head.topk(body(x), 1)[1][:, 0], labels) for x, labels in (validation, test))
    return {
        "exact %": 100 * float((errors == 0).float().mean()),
        "mean error": float(errors.mean()),
        "median error": float(errors.median()),
        "over 15 %": 100 * float((errors > 15).float().mean()),
        "validation %": 100 * float((held == 0).float().mean()),
    }


def tuned(run: Callable[[float, int], dict[str, float]], rates: Sequence[float], seeds: int) -> dict[str, float]:
    """Return the means of `run(rate, seed)` over the seeds, at the rate that validates best with the first."""
    firsts = {rate: run(rate, 0) for rate in rates}
    rate = max(firsts, key=lambda rate: firsts[rate]["validation %"])
    runs = [firsts[rate], *(run(rate, seed) for seed in range(1, seeds))]
    return {"rate": rate} | {key: statistics.fmean(each[key] for each in runs) for key in runs[0]}
