"""Top-5 and sampling time of a chained head on directions, beside a flat head and the plain torch walk."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from hf_mixradix import MixedRadixClassificationHead
from hf_mixradix.demo.directions import WIDTH
from hf_mixradix.heads.digits.walk import root, search

from .angles import Batch, Plain, fit
from .common import hit_rates, milliseconds, parser, report

CASES = {"sure": (0.0, 600), "10 degrees of noise": (10.0, 600), "untrained": (0.0, 0)}
"""The labels' noise, and the training steps. The less sure a head is, the more prefixes its search scores."""


def trained(head: Any, rate: float, count: int, noise: float, steps: int) -> tuple[Tensor, float]:
    """Train a head on `count` directions, and return new features and its top-5 accuracy on them."""

    def batch(size: int = 128) -> Batch:
        angles = 360 * torch.rand(size)
        labels = ((angles + noise * torch.randn(size)) * count / 360).round().long() % count
        return torch.view_as_real((1j * angles.deg2rad()).exp()), labels

    body, (inputs, labels) = nn.Sequential(nn.Linear(2, WIDTH), nn.GELU(), nn.LayerNorm(WIDTH)), batch(4096)
    if steps:
        fit(body, head, batch, steps, (5e-3, rate))
    features = body(inputs).detach()
    return features, hit_rates(head.topk(features, 5)[1], labels)["top5"]


@torch.no_grad()
def microseconds(ours: Any, flat: Plain, own: Tensor, flats: Tensor, size: int) -> dict[str, float]:
    def varied(call: Callable[[Tensor], Any], features: Tensor) -> Callable[[int], Any]:
        batches = features.split(size)
        return lambda counter: call(batches[counter % len(batches)])

    calls = {
        "top-5": varied(lambda x: ours.topk(x, 5), own),
        "flat top-5": varied(lambda x: flat.topk(x, 5), flats),
        "walk top-5": varied(lambda x: search(ours.scorer, ours.scorer.begin(x), root(x), ours.beam_width, 5), own),
        "sample": varied(lambda x: ours.distribution(x).sample(), own),
        "flat sample": varied(lambda x: torch.multinomial(nn.Linear.forward(flat, x).softmax(-1), 1), flats),
    }
    return {f"{name} us": 1000 * time for name, time in milliseconds(calls, 0.06).items()}


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--labels", type=int, nargs="+", default=[77, 360, 1000])
    args, rows = arguments.parse_args(), []
    for count in args.labels:
        for case, settings in CASES.items():
            torch.manual_seed(0)
            ours, flat = MixedRadixClassificationHead(WIDTH, count, label_order="circular"), Plain(WIDTH, count)
            (own, hits), (flats, flat_hits) = (
                trained(ours, 0.01, count, *settings),
                trained(flat, 0.03, count, *settings),
            )
            for size in (1, 64):
                row = {"labels": count, "head": case, "top-5 %": hits, "flat top-5 %": flat_hits, "batch": size}
                rows.append(row | microseconds(ours, flat, own, flats, size))
    report(rows, args.output)


if __name__ == "__main__":
    main()
