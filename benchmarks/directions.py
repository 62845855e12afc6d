"""The method's own table: a small Transformer predicts 360 directions with each head, with and without label noise."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import BertConfig, BertModel

from hf_mixradix import MixedRadixClassificationHead
from hf_mixradix.demo.directions import WIDTH, directions

from .angles import Batch, Plain, Regression, fit, measures, tuned
from .common import parser, report

RADICES = [(19, 19), (8, 8, 8), (2, 2, 2, 3, 3, 5)]
BATCH_SIZE = 128
EXAMPLES = 400_000


class Transformer(nn.Module):
    """One layer, over a token for each of the two positions."""

    def __init__(self) -> None:
        super().__init__()
        sizes = {"hidden_size": WIDTH, "num_hidden_layers": 1, "num_attention_heads": 4, "intermediate_size": 2 * WIDTH}
        no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
        config = BertConfig(vocab_size=2, max_position_embeddings=2, **sizes, **no_dropout)  # type: ignore[arg-type]
        self.bert = BertModel(config, add_pooling_layer=False)
        self.embedding = torch.randn(2, WIDTH, generator=torch.Generator().manual_seed(0)) / 100

    def forward(self, positions: Tensor) -> Tensor:
        return self.bert(inputs_embeds=positions @ self.embedding)[0].mean(1)


def heads() -> dict[str, tuple[Callable[[], Any], float]]:
    """Return each head and its rate. Ours is the default; the others' validated best."""

    def ours(**options: Any) -> tuple[Callable[[], Any], float]:
        return partial(MixedRadixClassificationHead, WIDTH, 360, label_order="circular", **options), 0.01

    found: dict[str, tuple[Callable[[], Any], float]] = {
        "flat": (partial(Plain, WIDTH), 0.3),
        "flat, smoothed": (partial(Plain, WIDTH, smoothing=3), 0.1),
        "sine and cosine": (partial(Regression, WIDTH), 0.001),
    }
    for radices in RADICES:
        name = " x ".join(map(str, radices))
        found[f"literal {name}"] = ours(radices=radices, kind="independent", placement="positional")
        found[f"chained {name}"] = ours(radices=radices)
    return found | {"default": ours()}


def train(make_head: Callable[[], Any], noise: float, steps: int, rate: float, seed: int) -> dict[str, float]:
    torch.manual_seed(seed)
    body, head, (positions, labels) = Transformer(), make_head(), directions(EXAMPLES, 1, noise)

    def batch() -> Batch:
        rows = torch.randint(EXAMPLES, (BATCH_SIZE,))
        return positions[rows], labels[rows]

    fit(body, head, batch, steps, (5e-3, rate))
    sizes = {"outputs": sum(head.radices), "parameters": sum(parameter.numel() for parameter in head.parameters())}
    return sizes | measures(body, head, directions(10_000, 3), directions(10_000, 2))


def plot(rows: list[dict[str, Any]], path: Path) -> None:
    import matplotlib.pyplot as plt

    noises = sorted({row["noise"] for row in rows})
    figure, panels = plt.subplots(1, len(noises), figsize=(9, 3.2), sharey=True, squeeze=False, layout="constrained")
    for panel, noise in zip(panels[0], noises, strict=True):
        shown = [row for row in rows if row["noise"] == noise][::-1]
        kinds = {"literal": "tab:orange", "chained": "tab:blue", "default": "tab:blue"}
        colours = [kinds.get(row["head"].split()[0], "grey") for row in shown]
        bars = panel.barh([row["head"] for row in shown], [row["exact %"] for row in shown], color=colours)
        panel.bar_label(bars, fmt=" %.1f")
        panel.set(title=f"label noise: {noise:g} degrees", xlabel="exact direction, %", xlim=(0, 112))
    figure.savefig(path, dpi=110)


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--steps", type=int, default=6000)
    arguments.add_argument("--seeds", type=int, default=3)
    arguments.add_argument("--noise", type=float, nargs="+", default=[0.0, 3.0])
    arguments.add_argument("--heads", nargs="+", default=list(heads()), choices=list(heads()))
    arguments.add_argument("--rates", type=float, nargs="+", help="for the head, to try on validation")
    arguments.add_argument("--plot", type=Path)
    args = arguments.parse_args()
    rows = []
    for noise in args.noise:
        for name in args.heads:
            make, rate = heads()[name]
            means = tuned(partial(train, make, noise, args.steps), args.rates or [rate], args.seeds)
            rows.append({"head": name, "noise": noise, **means})
            print(rows[-1], flush=True)
    report(rows, args.output)
    if args.plot:
        plot(rows, args.plot)


if __name__ == "__main__":
    main()
