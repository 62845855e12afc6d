"""A small network learns the direction from a player to a target, with a flat head and with a chained one."""

import math
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import get_linear_schedule_with_warmup

from ..codes.binning import Binning
from ..heads.head import MixedRadixClassificationHead

NUM_DIRECTIONS = 360
DIRECTIONS = Binning(0, 360, NUM_DIRECTIONS, "circular")
TEST_EXAMPLES = 10_000

# Tuned on validation directions, in benchmarks/directions.py. On this network they also beat a smoothing of 1.5 or 6
# degrees, and a rate of 0.03 or 0.3.
FLAT_SMOOTHING_DEGREES = 3.0
FLAT_LEARNING_RATE = 0.1

# Chosen by hand. The chained head's rate is its default one.
WIDTH = 64
BATCH_SIZE = 128
BODY_LEARNING_RATE = 5e-3
CHAINED_LEARNING_RATE = 0.01


def directions(count: int, seed: int, noise: float = 0.0) -> tuple[Tensor, Tensor]:
    """Draw examples of a player and a target.

    Args:
        noise: The standard deviation of the labels' error, in degrees.

    Returns:
        The two positions, `[count, 2, 2]`, and the direction from the first to the second in degrees, `[count]`.
    """
    generator = torch.Generator().manual_seed(seed)
    turns, distances, x, y = torch.rand(4, count, generator=generator)
    player = torch.stack([x, y], dim=1) - 0.5
    offset = torch.view_as_real(torch.polar(0.5 + distances / 2, 2 * math.pi * turns))
    degrees = 360 * turns + noise * torch.randn(count, generator=generator)
    return torch.stack([player, player + offset], dim=1), DIRECTIONS.to_labels(degrees)


def angular_errors(predicted: Tensor, labels: Tensor) -> Tensor:
    """Return the distances between directions, in degrees the shorter way round."""
    return ((predicted - labels + 180) % 360 - 180).abs().float()


def smoothed_targets(degrees: float) -> Tensor:
    """Return `[360, 360]` soft targets: for each label, a circular Gaussian with this standard deviation."""
    labels = torch.arange(NUM_DIRECTIONS)
    distances = angular_errors(labels[:, None], labels)
    return (-((distances / degrees) ** 2) / 2).softmax(1)


def _train(head: nn.Module, loss: Callable[[Tensor, Tensor], Tensor], learning_rate: float, steps: int) -> nn.Module:
    """Train a head together with a new two-layer network, and return that network."""
    body = nn.Sequential(nn.Flatten(), nn.Linear(4, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH))
    groups = [
        {"params": body.parameters(), "lr": BODY_LEARNING_RATE},
        {"params": head.parameters(), "lr": learning_rate},
    ]
    optimizer = torch.optim.AdamW(groups, weight_decay=0, fused=True)
    schedule = get_linear_schedule_with_warmup(optimizer, num_warmup_steps=steps // 20, num_training_steps=steps)
    for step in range(steps):
        positions, labels = directions(BATCH_SIZE, seed=1 + step)  # Seed 0 draws the test examples.
        loss(body(positions), labels).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return body


def _train_and_report(
    name: str,
    head: nn.Module,
    *,
    outputs: int,
    loss: Callable[[Tensor, Tensor], Tensor],
    predict: Callable[[Tensor], Tensor],
    learning_rate: float,
    steps: int,
) -> None:
    """Train a head, and print its line of the table."""
    start = time.perf_counter()
    body = _train(head, loss, learning_rate, steps)
    seconds = time.perf_counter() - start

    positions, labels = directions(TEST_EXAMPLES, seed=0)
    with torch.no_grad():
        errors = angular_errors(predict(body(positions)), labels)
    accuracy = (errors == 0).float().mean()
    parameters = sum(parameter.numel() for parameter in head.parameters())
    sizes = f"{name:<12}{outputs:>8}{parameters:>17,}"
    print(f"{sizes}{accuracy:>10.1%}{errors.mean():>8.2f} deg{seconds:>8.0f} s", flush=True)


def learn_directions(steps: int) -> None:
    """Train each head for `steps`, and print how it does on new examples."""
    print(f"Learning {NUM_DIRECTIONS} directions, for {steps:,} steps with each head.")
    print("The flat head has circular label smoothing and a tuned learning rate.\n")
    print("head         outputs  head parameters  accuracy  mean error  training", flush=True)

    flat = nn.Linear(WIDTH, NUM_DIRECTIONS)
    chained = MixedRadixClassificationHead(WIDTH, **DIRECTIONS.head_options)
    targets = smoothed_targets(FLAT_SMOOTHING_DEGREES)
    _train_and_report(
        "flat",
        flat,
        outputs=NUM_DIRECTIONS,
        loss=lambda features, labels: F.cross_entropy(flat(features), targets[labels]),
        predict=lambda features: flat(features).argmax(1),
        learning_rate=FLAT_LEARNING_RATE,
        steps=steps,
    )
    _train_and_report(
        "mixed-radix",
        chained,
        outputs=sum(chained.radices),
        loss=lambda features, labels: chained(features, labels).loss,
        predict=lambda features: chained.topk(features).labels[:, 0],
        learning_rate=CHAINED_LEARNING_RATE,
        steps=steps,
    )
