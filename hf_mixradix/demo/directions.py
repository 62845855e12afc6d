"""A small network learns the direction from a player to a target, with a flat head and with 17 outputs."""

import math
import time

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import get_linear_schedule_with_warmup

from ..codes.binning import Binning
from ..heads.head import MixedRadixClassificationHead

WIDTH = 64
DIRECTIONS = Binning(0, 360, 360, "circular")
BATCH_SIZE = 128


def directions(count: int, seed: int, noise: float = 0.0) -> tuple[Tensor, Tensor]:
    """Return `[count, 2, 2]` pairs of positions, and the direction between each with `noise` degrees of error."""
    generator = torch.Generator().manual_seed(seed)
    angles, distances, *player = torch.rand(4, count, generator=generator)
    start = torch.stack(player, dim=1) - 0.5
    step = torch.view_as_real(torch.polar(0.5 + distances / 2, 2 * math.pi * angles))
    labels = DIRECTIONS.to_labels(360 * angles + noise * torch.randn(count, generator=generator))
    return torch.stack([start, start + step], dim=1), labels


def angular_errors(predicted: Tensor, labels: Tensor) -> Tensor:
    return ((predicted - labels + 180) % 360 - 180).abs().float()


def _train(head: nn.Module, rate: float, steps: int) -> nn.Module:
    """Train a head at its own rate, and return the network that was trained under it."""
    body = nn.Sequential(nn.Flatten(), nn.Linear(4, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH))
    groups = [{"params": body.parameters(), "lr": 5e-3}, {"params": head.parameters(), "lr": rate}]
    optimizer = torch.optim.AdamW(groups, weight_decay=0, fused=True)
    schedule = get_linear_schedule_with_warmup(optimizer, steps // 20, steps)
    for step in range(steps):
        positions, labels = directions(BATCH_SIZE, seed=1 + step)
        features = body(positions)
        loss = F.cross_entropy(head(features), labels) if isinstance(head, nn.Linear) else head(features, labels).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return body


def learn_directions(steps: int) -> None:
    """Train with each head, and print how they do on new examples."""
    print(f"Learning 360 directions, for {steps:,} steps with each head.\n")
    print("head         outputs  head parameters  accuracy  mean error  training", flush=True)
    flat, ours = nn.Linear(WIDTH, 360), MixedRadixClassificationHead(WIDTH, **DIRECTIONS.head_options)
    positions, labels = directions(10_000, seed=0)
    # Ours has its default rate. The flat head's is the best of 0.1, 0.3 and 1.
    for name, head, outputs, rate in (("flat", flat, 360, 0.1), ("mixed-radix", ours, sum(ours.radices), 0.01)):
        start = time.perf_counter()
        features = _train(head, rate, steps)(positions).detach()
        seconds, size = time.perf_counter() - start, sum(parameter.numel() for parameter in head.parameters())
        errors = angular_errors(flat(features).argmax(1) if head is flat else ours.topk(features).labels[:, 0], labels)
        accuracy = float((errors == 0).float().mean())
        print(
            f"{name:<12}{outputs:>8}{size:>17,}{accuracy:>10.1%}{errors.mean():>8.2f} deg{seconds:>8.0f} s", flush=True
        )
