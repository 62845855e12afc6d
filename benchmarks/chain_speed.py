"""Top-5 and sampling time of a chained head on directions, beside a flat head and the same search in plain torch."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from hf_mixradix import MixedRadixClassificationHead
from hf_mixradix.demo.directions import BATCH_SIZE, BODY_LEARNING_RATE, CHAINED_LEARNING_RATE, WIDTH
from hf_mixradix.heads.digits.walk import root, search

from .angles import Batch, Plain, train_together, unit_vectors
from .common import TIMED_BATCH_SIZES, cycling, hit_rates, milliseconds, parser, report
from .results import Measurements

# Chosen by hand.
FLAT_LEARNING_RATE = 0.03
TEST_EXAMPLES = 4096


class Training(NamedTuple):
    noise_degrees: float
    steps: int


TRAININGS = {"no noise": Training(0.0, 600), "noise": Training(10.0, 600), "untrained": Training(0.0, 0)}
"""The less sure a head is, the more prefixes its search scores."""


def train(head: nn.Module, rate: float, num_labels: int, training: Training) -> tuple[Tensor, float]:
    """Train a head on `num_labels` directions, and return new features and its top-5 accuracy on them."""

    def draw(count: int = BATCH_SIZE) -> Batch:
        degrees = 360 * torch.rand(count)
        noisy_degrees = degrees + training.noise_degrees * torch.randn(count)
        labels = (noisy_degrees * num_labels / 360).round().long() % num_labels
        return unit_vectors(degrees), labels

    body = nn.Sequential(nn.Linear(2, WIDTH), nn.GELU(), nn.LayerNorm(WIDTH))
    inputs, labels = draw(TEST_EXAMPLES)
    if training.steps:
        train_together(body, head, draw, training.steps, BODY_LEARNING_RATE, rate)
    features = body(inputs).detach()
    return features, hit_rates(head.topk(features, 5)[1], labels)["top-5"]


@torch.no_grad()
def microseconds(
    ours: MixedRadixClassificationHead, flat: Plain, our_features: Tensor, flat_features: Tensor, batch_size: int
) -> dict[str, float]:
    def torch_search(features: Tensor) -> object:
        return search(ours.scorer, ours.scorer.begin(features), root(features), ours.beam_width, 5)

    calls = {
        "top-5, µs": cycling(lambda features: ours.topk(features, 5), our_features, batch_size),
        "flat top-5, µs": cycling(lambda features: flat.topk(features, 5), flat_features, batch_size),
        "top-5 in torch, µs": cycling(torch_search, our_features, batch_size),
        "sample, µs": cycling(lambda features: ours.distribution(features).sample(), our_features, batch_size),
        "flat sample, µs": cycling(flat.sample, flat_features, batch_size),
    }
    return {column: 1000 * time for column, time in milliseconds(calls, 0.06).items()}


def measure(num_labels: int, name: str) -> list[Measurements]:
    torch.manual_seed(0)
    ours = MixedRadixClassificationHead(WIDTH, num_labels, label_order="circular")
    flat = Plain(WIDTH, num_labels)
    our_features, our_accuracy = train(ours, CHAINED_LEARNING_RATE, num_labels, TRAININGS[name])
    flat_features, flat_accuracy = train(flat, FLAT_LEARNING_RATE, num_labels, TRAININGS[name])
    row = {"labels": num_labels, "training": name, "top-5, %": our_accuracy, "flat top-5, %": flat_accuracy}
    return [
        {**row, "batch": batch_size, **microseconds(ours, flat, our_features, flat_features, batch_size)}
        for batch_size in TIMED_BATCH_SIZES
    ]


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--labels", type=int, nargs="+", default=[77, 360, 1000])
    args = arguments.parse_args()
    rows = []
    for num_labels in args.labels:
        for name in TRAININGS:
            rows += measure(num_labels, name)
    report(args, "chain_speed", ["labels", "training", "batch"], rows)


if __name__ == "__main__":
    main()
