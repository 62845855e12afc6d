"""Imitate a player's stick: predict the next of 161 x 161 positions from the last four frames.

    python examples/imitate_controller.py FOLDER

FOLDER holds train.parquet, validation.parquet and test.parquet, with one row for each player and frame, in order,
and the columns game, port, stick_x and stick_y (-1 to 1) and those in STATE.
"""

import argparse
import math
from pathlib import Path
from typing import Any, NamedTuple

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
    parts = []
    for _, player in pd.read_parquet(path).groupby(["game", "port"], sort=False):
        states = torch.tensor((player[list(STATE)] / pd.Series(STATE)).fillna(0).to_numpy("float32"))
        sticks = STICK.to_labels(player[["stick_x", "stick_y"]].to_numpy(copy=True))
        # A frame's state is recorded after its input, so only earlier frames may be read.
        parts.append((states.unfold(0, FRAMES, 1)[:-1].flatten(1), sticks[FRAMES - 1 : -1], sticks[FRAMES:]))
    return Frames(*map(torch.cat, zip(*parts, strict=True)))


class Policy(nn.Module):
    def __init__(self, head: Any = None) -> None:
        super().__init__()
        self.state = nn.Linear(FRAMES * len(STATE), WIDTH)
        self.action = MixedRadixEmbedding(None, WIDTH, label_shape=STICK.shape)
        self.body = nn.Sequential(nn.GELU(), nn.Linear(WIDTH, WIDTH), nn.GELU())
        self.head = head or MixedRadixClassificationHead(WIDTH, **STICK.head_options)

    def forward(self, states: Tensor, previous: Tensor) -> Tensor:
        return self.body(self.state(states) + self.action(previous))


def train(policy: Policy, frames: Frames, epochs: int, rate: float) -> None:
    optimizer = torch.optim.AdamW(policy.parameters(), rate, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(
        optimizer, 1.0, 0.0, epochs * math.ceil(len(frames.labels) / BATCH_SIZE)
    )
    for _ in range(epochs):
        for rows in torch.randperm(len(frames.labels)).split(BATCH_SIZE):
            policy.head(policy(frames.states[rows], frames.previous[rows]), frames.labels[rows]).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
    policy.eval()


@torch.no_grad()
def log_loss(policy: Policy, frames: Frames) -> float:
    """Return the mean negative log-likelihood, in nats."""
    parts = zip(*(column.split(BATCH_SIZE) for column in frames), strict=True)
    total = sum(policy.head(policy(states, previous), labels).loss * len(labels) for states, previous, labels in parts)
    return float(total) / len(frames.labels)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--epochs", type=int, default=5)
    args = parser.parse_args()
    torch.manual_seed(0)
    policy, test = Policy(), read_frames(args.folder / "test.parquet")
    train(policy, read_frames(args.folder / "train.parquet"), args.epochs, rate=1e-2)
    print(f"Test log-loss: {log_loss(policy, test):.3f} nats")

    # A stick's gate is round: given x, only some y can be reached.
    axis = torch.linspace(-1, 1, 161)
    reachable = axis[:, None].hypot(axis) <= 1.001
    mask = [None, lambda chosen: reachable[chosen[..., 0]]]
    actions = policy.head.distribution(policy(test.states[:5], test.previous[:5]), mask=mask).sample()
    print("Sampled stick positions:", STICK.to_values(actions), sep="\n")


if __name__ == "__main__":
    main()
