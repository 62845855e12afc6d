"""By how many degrees is a drawing turned? A small convolutional network learns it from omniglot, with each head."""

import io
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps
from torch import Tensor, nn

from examples.image_classification import turn
from hf_mixradix import MixedRadixClassificationHead, head_learning_rate

from .angles import Batch, Plain, Regression, angle_metrics, at_best_rate, random_batches, train_together
from .common import parameter_count, parser, report

# Chosen by hand.
IMAGE_SIZE = 16
WIDTH = 128
BATCH_SIZE = 64
BODY_LEARNING_RATE = 3e-3
EXAMPLES = {"train": 200_000, "validation": 10_000, "test": 10_000}

TURNED_AT_ONCE = 2000
HEADS: dict[str, Callable[[], nn.Module]] = {
    "default": partial(MixedRadixClassificationHead, WIDTH, 360, label_order="circular"),
    "flat": partial(Plain, WIDTH),
    "flat, smoothed over 0.75 degrees": partial(Plain, WIDTH, smoothing=0.75),
    "flat, smoothed over 1.5 degrees": partial(Plain, WIDTH, smoothing=1.5),
    "regression to sine and cosine": partial(Regression, WIDTH),
}


def read_drawings(path: Path, every: int, size: int) -> Tensor:
    """Return the drawings of one character in `every`, `[drawings, 1, size, size]`."""
    table = pd.read_parquet(path)
    characters = sorted(set(table["label"]))[::every]
    drawings = []
    for file in table["image"][table["label"].isin(characters)]:
        grey = ImageOps.invert(Image.open(io.BytesIO(file["bytes"])).convert("L"))
        drawings.append(grey.resize((size, size), Image.Resampling.BILINEAR))
    return torch.from_numpy(np.stack(drawings))[:, None] / 255


def turned_drawings(path: Path, every: int, oversampling: int, count: int) -> Batch:
    """Return `count` drawings that are turned at random, and their angles."""
    drawings = read_drawings(path, every, IMAGE_SIZE * oversampling)
    images = []
    angles = []
    for chosen in (torch.arange(count) % len(drawings)).split(TURNED_AT_ONCE):
        batch = turn([{"pixel_values": drawing} for drawing in drawings[chosen]])
        images.append(F.avg_pool2d(batch["pixel_values"], oversampling))
        angles.append(batch["labels"])
    return torch.cat(images), torch.cat(angles)


def convolutional_network() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 16, kernel_size=4, stride=2, padding=1, bias=False),
        nn.BatchNorm2d(16),
        nn.ReLU(),
        nn.Conv2d(16, 32, kernel_size=3, stride=2, padding=1, bias=False),
        nn.BatchNorm2d(32),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(32 * (IMAGE_SIZE // 4) ** 2, WIDTH),
        nn.BatchNorm1d(WIDTH),
        nn.ReLU(),
    ).to(memory_format=torch.channels_last)


def train(name: str, data: dict[str, Batch], steps: int, rate: float, seed: int) -> dict[str, float]:
    torch.manual_seed(seed)
    body = convolutional_network()
    head = HEADS[name]()
    train_together(body, head, random_batches(*data["train"], BATCH_SIZE), steps, BODY_LEARNING_RATE, rate)
    return {"parameters": parameter_count(head)} | angle_metrics(body, head, data["validation"], data["test"])


def main() -> None:
    arguments = parser(__doc__, data=True)
    arguments.add_argument("--steps", type=int, nargs="+", default=[1000, 4000])
    arguments.add_argument("--seeds", type=int, default=3)
    arguments.add_argument("--every", type=int, default=32, help="use one character in so many")
    arguments.add_argument("--oversampling", type=int, default=1, help="turn at so many times the size, then shrink")
    arguments.add_argument("--heads", nargs="+", default=list(HEADS), choices=list(HEADS))
    arguments.add_argument("--rates", type=float, nargs="+", default=[0.003, 0.01, 0.03], help="tried for the peers")
    args = arguments.parse_args()
    torch.manual_seed(0)
    data = {
        split: turned_drawings(args.data / f"omniglot/{split}.parquet", args.every, args.oversampling, count)
        for split, count in EXAMPLES.items()
    }
    rows = []
    for steps in args.steps:
        for name in args.heads:
            rates = [head_learning_rate(HEADS[name](), BATCH_SIZE)] if name == "default" else args.rates
            means = at_best_rate(partial(train, name, data, steps), rates, args.seeds)
            rows.append({"head": name, "steps": steps, **means})
            print(rows[-1], flush=True)
    report(args, "rotation", ["head", "steps"], rows)


if __name__ == "__main__":
    main()
