"""The method's own table: a small Transformer predicts 360 directions with each head, with and without label noise."""

import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import BertModel, get_linear_schedule_with_warmup

from hf_mixradix import MixedRadixClassificationHead
from hf_mixradix.demo import WIDTH, angular_errors, backbone_config, directions

from .baselines import Loss
from .common import milliseconds, parser, report

RADICES = [(19, 19), (8, 8, 8), (2, 2, 2, 3, 3, 5)]
BATCH_SIZE = 128
EXAMPLES = 400_000


class Plain(nn.Linear):
    radices = (360,)

    def forward(self, features: Tensor, labels: Tensor) -> Loss:  # type: ignore[override]
        return Loss(F.cross_entropy(super().forward(features), labels))

    def topk(self, features: Tensor, k: int) -> Any:
        return super().forward(features).topk(k)


def heads() -> dict[str, Callable[[], Any]]:
    def ours(**options: Any) -> Callable[[], Any]:
        return lambda: MixedRadixClassificationHead(WIDTH, 360, label_order="circular", **options)

    found = {"flat": lambda: Plain(WIDTH, 360)}
    for radices in RADICES:
        name = " x ".join(map(str, radices))
        found[f"literal {name}"] = ours(radices=radices, kind="independent", placement="positional")
        found[f"chained {name}"] = ours(radices=radices)
    return found | {"default": ours()}


def train(make_head: Callable[[], Any], noise: float, seed: int, steps: int, rates: list[float]) -> dict[str, float]:
    """Return the head's errors against true directions, on the test examples and on the validation ones."""
    torch.manual_seed(seed)
    backbone, head, data = (
        BertModel(backbone_config(), add_pooling_layer=False),
        make_head(),
        directions(EXAMPLES, 1, noise),
    )
    groups = [{"params": part.parameters(), "lr": rate} for part, rate in zip((backbone, head), rates, strict=True)]
    optimizer = torch.optim.AdamW(groups, weight_decay=0, fused=True)
    schedule = get_linear_schedule_with_warmup(optimizer, steps // 20, steps)
    for rows in torch.randint(EXAMPLES, (steps, BATCH_SIZE)):
        head(backbone(inputs_embeds=data["inputs_embeds"][rows])[0].mean(1), data["labels"][rows]).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    head.eval()
    with torch.no_grad():
        validation, errors = (
            angular_errors(
                head.topk(backbone(inputs_embeds=part["inputs_embeds"])[0].mean(1), 1)[1][:, 0], part["labels"]
            )
            for part in (directions(10_000, 3), directions(10_000, 2))
        )
    return {
        "accuracy %": 100 * float((errors == 0).float().mean()),
        "mean error": float(errors.mean()),
        "over 15 %": 100 * float((errors > 15).float().mean()),
        "validation %": 100 * float((validation == 0).float().mean()),
    }


def plot(rows: list[dict[str, Any]], path: Path) -> None:
    import matplotlib.pyplot as plt

    noises = sorted({row["noise"] for row in rows})
    figure, panels = plt.subplots(1, len(noises), figsize=(9, 3.2), sharey=True, squeeze=False, layout="constrained")
    for panel, noise in zip(panels[0], noises, strict=True):
        shown = [row for row in rows if row["noise"] == noise][::-1]
        colours = [{"flat": "grey", "literal": "tab:orange"}.get(row["head"].split()[0], "tab:blue") for row in shown]
        bars = panel.barh([row["head"] for row in shown], [row["accuracy %"] for row in shown], color=colours)
        panel.bar_label(bars, fmt=" %.1f")
        panel.set(title=f"label noise: {noise:g} degrees", xlabel="exact direction, %", xlim=(0, 112))
    figure.savefig(path, dpi=110)


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--steps", type=int, default=6000)
    arguments.add_argument("--seeds", type=int, default=3)
    arguments.add_argument("--noise", type=float, nargs="+", default=[0.0, 3.0])
    arguments.add_argument("--heads", nargs="+", default=list(heads()), choices=list(heads()))
    arguments.add_argument("--rates", type=float, nargs=2, default=[5e-3, 1e-2], help="the backbone's and the head's")
    arguments.add_argument("--flat-rate", type=float, default=0.3, help="the flat head's, tuned on validation")
    arguments.add_argument("--plot", type=Path)
    args = arguments.parse_args()
    chosen, features, rows = {name: heads()[name] for name in args.heads}, torch.randn(1, WIDTH), []
    built = {name: make().eval() for name, make in chosen.items()}
    with torch.no_grad():
        latency = milliseconds({name: lambda _, head=head: head.topk(features, 1) for name, head in built.items()}, 0.3)
    for noise in args.noise:
        for name, head in built.items():
            rates = [args.rates[0], args.flat_rate] if name == "flat" else args.rates
            runs = [train(chosen[name], noise, seed, args.steps, rates) for seed in range(args.seeds)]
            outputs, size = sum(head.radices), sum(parameter.numel() for parameter in head.parameters())
            sizes = {
                "outputs": outputs,
                "per class": outputs / 360,
                "saving %": 100 - outputs / 3.6,
                "parameters": size,
            }
            means = {key: statistics.fmean(run[key] for run in runs) for key in runs[0]}
            rows.append({"head": name, "noise": noise, **sizes, **means, "latency ms": latency[name]})
            print(rows[-1], flush=True)
    report(rows, args.output)
    if args.plot:
        plot(rows, args.plot)


if __name__ == "__main__":
    main()
