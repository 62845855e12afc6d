"""A small Transformer predicts 360 directions with each head, with and without label noise."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import BertConfig, BertModel

from hf_mixradix import MixedRadixClassificationHead
from hf_mixradix.demo.directions import (
    BATCH_SIZE,
    BODY_LEARNING_RATE,
    CHAINED_LEARNING_RATE,
    FLAT_LEARNING_RATE,
    FLAT_SMOOTHING_DEGREES,
    NUM_DIRECTIONS,
    TEST_EXAMPLES,
    WIDTH,
    directions,
)

from .angles import Plain, Regression, angle_metrics, at_best_rate, random_batches, train_together
from .common import parameter_count, parser, report
from .results import Measurements

RADICES = [(19, 19), (8, 8, 8), (2, 2, 2, 3, 3, 5)]
TRAINING_EXAMPLES = 400_000
COLOURS = {"literal": "tab:orange", "chained": "tab:blue", "default": "tab:blue"}


class Transformer(nn.Module):
    """One layer, over a token for each of the two positions."""

    def __init__(self) -> None:
        super().__init__()
        config = BertConfig(
            vocab_size=2,
            max_position_embeddings=2,
            hidden_size=WIDTH,
            num_hidden_layers=1,
            num_attention_heads=4,
            intermediate_size=2 * WIDTH,
            hidden_dropout_prob=0.0,
            attention_probs_dropout_prob=0.0,
        )
        self.bert = BertModel(config, add_pooling_layer=False)
        self.embedding = torch.randn(2, WIDTH, generator=torch.Generator().manual_seed(0)) / 100

    def forward(self, positions: Tensor) -> Tensor:
        return self.bert(inputs_embeds=positions @ self.embedding).last_hidden_state.mean(1)


class Candidate(NamedTuple):
    make_head: Callable[[], nn.Module]
    rate: float


def our_head(rate: float = CHAINED_LEARNING_RATE, **options: Any) -> Candidate:
    make_head = partial(MixedRadixClassificationHead, WIDTH, NUM_DIRECTIONS, label_order="circular", **options)
    return Candidate(make_head, rate)


def candidates() -> dict[str, Candidate]:
    """Return the heads by name. The peers' rates are those that validated best without noise."""
    found = {
        "default": our_head(),
        "default, at a rate of 0.03": our_head(rate=0.03),
        "flat": Candidate(partial(Plain, WIDTH), 0.3),
        "flat, smoothed": Candidate(partial(Plain, WIDTH, smoothing=FLAT_SMOOTHING_DEGREES), FLAT_LEARNING_RATE),
        "regression to sine and cosine": Candidate(partial(Regression, WIDTH), 0.001),
    }
    for radices in RADICES:
        name = " x ".join(map(str, radices))
        found[f"literal {name}"] = our_head(radices=radices, kind="independent", placement="positional")
        found[f"chained {name}"] = our_head(radices=radices)
    return found


def train(make_head: Callable[[], nn.Module], noise: float, steps: int, rate: float, seed: int) -> dict[str, float]:
    torch.manual_seed(seed)
    body = Transformer()
    head = make_head()
    batches = random_batches(*directions(TRAINING_EXAMPLES, seed=1, noise=noise), BATCH_SIZE)
    train_together(body, head, batches, steps, BODY_LEARNING_RATE, rate)
    validation = directions(TEST_EXAMPLES, seed=3)
    test = directions(TEST_EXAMPLES, seed=2)
    sizes = {"outputs": sum(head.radices), "parameters": parameter_count(head)}
    return sizes | angle_metrics(body, head, validation, test)


def plot(rows: list[Measurements], path: Path) -> None:
    import matplotlib.pyplot as plt

    noises = sorted({row["noise"] for row in rows})
    figure, panels = plt.subplots(1, len(noises), figsize=(9, 3.2), sharey=True, squeeze=False, layout="constrained")
    for panel, noise in zip(panels[0], noises, strict=True):
        shown = [row for row in reversed(rows) if row["noise"] == noise]
        names = [row["head"] for row in shown]
        colours = [COLOURS.get(name.split()[0].rstrip(","), "grey") for name in names]
        bars = panel.barh(names, [row["exact, %"] for row in shown], color=colours)
        panel.bar_label(bars, fmt=" %.1f")
        panel.set(title=f"label noise: {noise:g} degrees", xlabel="exact direction, %", xlim=(0, 112))
    figure.savefig(path, dpi=110)


def main() -> None:
    heads = candidates()
    arguments = parser(__doc__)
    arguments.add_argument("--steps", type=int, default=6000)
    arguments.add_argument("--seeds", type=int, default=3)
    arguments.add_argument("--noise", type=float, nargs="+", default=[0, 3], help="of training labels, in degrees")
    arguments.add_argument("--heads", nargs="+", default=list(heads), choices=list(heads))
    arguments.add_argument("--rates", type=float, nargs="+", help="for the head, to try on validation")
    arguments.add_argument("--plot", type=Path)
    args = arguments.parse_args()
    rows = []
    for noise in args.noise:
        for name in args.heads:
            make_head, default_rate = heads[name]
            rates = [default_rate] if args.rates is None else args.rates
            means = at_best_rate(partial(train, make_head, noise, args.steps), rates, args.seeds)
            rows.append({"head": name, "noise": noise, **means})
            print(rows[-1], flush=True)
    report(args, "directions", ["head", "noise"], rows)
    if args.plot:
        plot(rows, args.plot)


if __name__ == "__main__":
    main()
