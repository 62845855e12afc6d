"""Imitate a player's stick: predict the next of 161 x 161 positions from the last four frames.

    python examples/imitate_controller.py FOLDER

FOLDER holds train.parquet, validation.parquet and test.parquet, with one row for each player and frame, in order,
and the columns game, port, stick_x and stick_y (-1 to 1) and those in STATE.
"""

import argparse
import math
from pathlib import Path
from typing import NamedTuple

import pandas as pd
import torch
from torch import Tensor, nn

from hf_mixradix import Binning, MixedRadixClassificationHead, MixedRadixEmbedding

STICK = Binning(-1, 1, (161, 161))
STATE = {
    "stick_x": 1,
    "stick_y": 1,
    "cstick_x": 1,
    "cstick_y": 1,
    "x": 50,
    "y": 50,
    "opp_x": 50,
    "opp_y": 50,
    "facing": 1,
}
"""Columns, and what each is divided by."""
FRAMES = 4
WIDTH = 128
BATCH_SIZE = 256


class Frames(NamedTuple):
    states: Tensor  # [n, FRAMES * len(STATE)]
    previous: Tensor  # [n], the last stick position
    labels: Tensor  # [n]


def read_frames(path: Path) -> Frames:
    states = []
    previous = []
    labels = []
    for _, player in pd.read_parquet(path).groupby(["game", "port"], sort=False):
        scaled = (player[list(STATE)] / pd.Series(STATE)).fillna(0)
        values = torch.tensor(scaled.to_numpy("float32"))  # [frames, len(STATE)]
        windows = values.unfold(0, FRAMES, 1).flatten(1)  # Each holds FRAMES consecutive frames.
        sticks = STICK.to_labels(player[["stick_x", "stick_y"]].to_numpy(copy=True))
        # A frame's state is recorded after its input, so only earlier frames may be read.
        states.append(windows[:-1])
        previous.append(sticks[FRAMES - 1 : -1])
        labels.append(sticks[FRAMES:])
    return Frames(torch.cat(states), torch.cat(previous), torch.cat(labels))


class Policy(nn.Module):
    """`forward` gives `[n, WIDTH]` features for `head`."""

    def __init__(self, head: nn.Module | None = None) -> None:
        super().__init__()
        self.state = nn.Linear(FRAMES * len(STATE), WIDTH)
        self.action = MixedRadixEmbedding(None, WIDTH, label_shape=STICK.shape)
        self.body = nn.Sequential(nn.GELU(), nn.Linear(WIDTH, WIDTH), nn.GELU())
        self.head = MixedRadixClassificationHead(WIDTH, **STICK.head_options) if head is None else head

    def forward(self, states: Tensor, previous: Tensor) -> Tensor:
        return self.body(self.state(states) + self.action(previous))


def train(policy: Policy, frames: Frames, epochs: int, rate: float) -> None:
    count = len(frames.labels)
    steps = epochs * math.ceil(count / BATCH_SIZE)
    optimizer = torch.optim.AdamW(policy.parameters(), rate, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, start_factor=1.0, end_factor=0.0, total_iters=steps)
    for _ in range(epochs):
        for batch in torch.randperm(count).split(BATCH_SIZE):
            features = policy(frames.states[batch], frames.previous[batch])
            loss = policy.head(features, frames.labels[batch]).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
    policy.eval()


@torch.no_grad()
def log_loss(policy: Policy, frames: Frames) -> float:
    """Return the mean negative log-likelihood, in nats."""
    count = len(frames.labels)
    total = 0
    for batch in torch.arange(count).split(BATCH_SIZE):
        features = policy(frames.states[batch], frames.previous[batch])
        mean_loss = policy.head(features, frames.labels[batch]).loss
        total += mean_loss * len(batch)
    return float(total) / count


def sample_positions(policy: Policy, states: Tensor, previous: Tensor) -> Tensor:
    """Return `[n, 2]` sampled stick positions, all within the stick's round gate."""
    coordinates = torch.linspace(-1, 1, 161)
    reachable = coordinates[:, None].hypot(coordinates) <= 1.001  # [x, y]

    def allowed_y(chosen: Tensor) -> Tensor:
        x = chosen[..., 0]
        return reachable[x]

    distribution = policy.head.distribution(policy(states, previous), mask=[None, allowed_y])
    return STICK.to_values(distribution.sample())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--epochs", type=int, default=5)
    args = parser.parse_args()
    torch.manual_seed(0)

    training_frames = read_frames(args.folder / "train.parquet")
    test_frames = read_frames(args.folder / "test.parquet")
    policy = Policy()
    train(policy, training_frames, args.epochs, rate=1e-2)
    print(f"Test log-loss: {log_loss(policy, test_frames):.3f} nats")
    print("Sampled stick positions:")
    print(sample_positions(policy, test_frames.states[:5], test_frames.previous[:5]))


if __name__ == "__main__":
    main()
