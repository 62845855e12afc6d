"""By how many degrees is a drawing turned? A small convolutional network learns it from omniglot, with each head."""

import io
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps
from torch import Tensor, nn

from examples.image_classification import turn
from hf_mixradix import MixedRadixClassificationHead, head_learning_rate

from .angles import Batch, Plain, Regression, fit, measures, tuned
from .common import parser, report

SIZE = 16
WIDTH = 128
BATCH_SIZE = 64
EXAMPLES = {"train": 200_000, "validation": 10_000, "test": 10_000}
HEADS: dict[str, Callable[[], Any]] = {
    "default": partial(MixedRadixClassificationHead, WIDTH, 360, label_order="circular"),
    "flat": partial(Plain, WIDTH),
    "flat, smoothed 0.75": partial(Plain, WIDTH, smoothing=0.75),
    "flat, smoothed 1.5": partial(Plain, WIDTH, smoothing=1.5),
    "sine and cosine": partial(Regression, WIDTH),
}


def turned_drawings(path: Path, every: int, oversampling: int, count: int) -> Batch:
    """Return `count` turned drawings of one character in `every`, and their angles."""
    table, size = pd.read_parquet(path), (SIZE * oversampling,) * 2
    files = table["image"][table["label"].isin(sorted(set(table["label"]))[::every])]
    greys = [ImageOps.invert(Image.open(io.BytesIO(file["bytes"])).convert("L")) for file in files]
    images = torch.from_numpy(np.stack([grey.resize(size, Image.Resampling.BILINEAR) for grey in greys]))[:, None] / 255
    parts = (
        turn([{"pixel_values": image} for image in images[rows]])
        for rows in (torch.arange(count) % len(images)).split(2000)
    )
    pixels, labels = zip(
        *((F.avg_pool2d(part["pixel_values"], oversampling), part["labels"]) for part in parts), strict=True
    )
    return torch.cat(pixels), torch.cat(labels)


def train(make_head: Callable[[], Any], data: dict[str, Batch], steps: int, rate: float, seed: int) -> dict[str, float]:
    torch.manual_seed(seed)
    body = nn.Sequential(
        *(nn.Conv2d(1, 16, 4, 2, 1, bias=False), nn.BatchNorm2d(16), nn.ReLU()),
        *(nn.Conv2d(16, 32, 3, 2, 1, bias=False), nn.BatchNorm2d(32), nn.ReLU(), nn.Flatten()),
        *(nn.Linear(2 * SIZE**2, WIDTH), nn.BatchNorm1d(WIDTH), nn.ReLU()),
    ).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    head, (images, labels) = make_head(), data["train"]

    def batch() -> tuple[Tensor, Tensor]:
        rows = torch.randint(len(labels), (BATCH_SIZE,))
        return images[rows], labels[rows]

    fit(body, head, batch, steps, (3e-3, rate))
    size = sum(parameter.numel() for parameter in head.parameters())
    return {"parameters": size} | measures(body, head, data["validation"], data["test"])


def main() -> None:
    arguments = parser(__doc__, data=True)
    arguments.add_argument("--steps", type=int, nargs="+", default=[1000, 4000])
    arguments.add_argument("--seeds", type=int, default=3)
    arguments.add_argument("--every", type=int, default=32, help="use one character in so many")
    arguments.add_argument("--oversampling", type=int, default=1, help="turn at so many times the size, then shrink")
    arguments.add_argument("--heads", nargs="+", default=list(HEADS), choices=list(HEADS))
    arguments.add_argument("--rates", type=float, nargs="+", default=[0.003, 0.01, 0.03], help="tried for the peers")
    args, rows = arguments.parse_args(), []
    torch.manual_seed(0)
    data = {
        name: turned_drawings(args.data / f"omniglot/{name}.parquet", args.every, args.oversampling, count)
        for name, count in EXAMPLES.items()
    }
    for steps in args.steps:
        for name in args.heads:
            rates = [head_learning_rate(HEADS[name](), BATCH_SIZE)] if name == "default" else args.rates
            rows.append(
                {"head": name, "steps": steps, **tuned(partial(train, HEADS[name], data, steps), rates, args.seeds)}
            )
            print(rows[-1], flush=True)
    report(rows, args.output)


if __name__ == "__main__":
    main()
