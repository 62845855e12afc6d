"""Test accuracy, calibration and size on frozen features: our defaults beside tuned peers.

Each peer's learning rate is tuned on the validation split, by climbing a grid of factors of 2. Ours is never tuned,
nor is `flat-whitened`, which is our head with no routing.
Trained heads are kept in the cache, where `benchmarks.peers` finds them.
"""

import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hf_mixradix import MixedRadixClassificationHead, head_learning_rate
from hf_mixradix.training.placement import LEAST_BEAM

from .baselines import Adaptive, Flat, Sampled, fit, top5
from .common import hit_rates, parser, report
from .features import Splits, load_features

EPOCHS = {"banking77": 10, "onet": 6, "icd10cm": 3, "geonames": 2}
BATCH_SIZE = 256
VALIDATION_ROWS = 8192
HEADS: dict[str, Callable[[int, int], Any]] = {
    "ours": MixedRadixClassificationHead,
    "ours-adamw": MixedRadixClassificationHead,
    "ours-small": lambda hidden, labels: MixedRadixClassificationHead(hidden, labels, rank=hidden // 3),
    "flat": Flat,
    "flat-whitened": lambda hidden, labels: MixedRadixClassificationHead(hidden, labels, radices=[labels]),
    "sampled-1024": lambda hidden, labels: Sampled(hidden, labels, 1024),
    "sampled-4096": lambda hidden, labels: Sampled(hidden, labels, 4096),
    "flat-low-rank": lambda hidden, labels: Flat(hidden, labels, rank=hidden // 4),
    "adaptive": lambda hidden, labels: Adaptive(hidden, labels, divisor=2.0),
}


def calibration_error(confidence: Tensor, correct: Tensor, bins: int = 15) -> float:
    """Return the expected calibration error of the top label."""
    where = (confidence * bins).long().clamp_max(bins - 1)
    return float(confidence.new_zeros(bins).index_add_(0, where, confidence - correct.float()).abs().sum() / len(where))


class Runs:
    """The heads trained on one data set."""

    def __init__(self, name: str, splits: Splits, cache: Path) -> None:
        self.name, self.splits, self.cache = name, splits, cache
        self.validation = [part[:VALIDATION_ROWS] for part in splits["validation"]]

    def head(self, kind: str, rate: float | None, seed: int = 0) -> Any:
        features, labels = self.splits["train"]
        torch.manual_seed(seed)
        head = HEADS[kind](features.shape[1], int(labels.max()) + 1).to(features.device)
        path = self.cache / f"{self.name}-{kind}-{rate}-{seed}.pt"
        if path.exists():
            head.load_state_dict(torch.load(path, map_location=features.device))
            return head.eval()
        rate = rate or head_learning_rate(head, BATCH_SIZE)
        start = time.perf_counter()
        fit(head, features, labels, rate, EPOCHS.get(self.name, 3), BATCH_SIZE, by_row=kind != "ours-adamw")
        path.with_suffix(".seconds").write_text(str(time.perf_counter() - start))
        torch.save(head.state_dict(), path)
        return head

    def tuned_rate(self, kind: str) -> float | None:
        if kind.startswith("ours") or kind == "flat-whitened":
            return None
        path = self.cache / f"{self.name}-{kind}-rate.txt"
        if not path.exists():
            scores: dict[float, float] = {}
            features, labels = self.splits["train"]
            with torch.device("meta"):
                shape = HEADS[kind](features.shape[1], int(labels.max()) + 1)
            best = head_learning_rate(shape, BATCH_SIZE) if isinstance(shape, MixedRadixClassificationHead) else 0.004
            while untried := [rate for rate in (best, best * 2, best / 2) if rate not in scores]:
                predicted = top5(self.head(kind, untried[0]), self.validation[0])[1]
                scores[untried[0]] = hit_rates(predicted, self.validation[1])["top1"]
                print(f"{self.name}, {kind}, rate {untried[0]}: validation top-1 {scores[untried[0]]:.2f}", flush=True)
                best = max(scores, key=lambda rate: scores[rate])
            path.write_text(str(best))
        return float(path.read_text())

    def best(self, kind: str, seed: int = 0) -> Any:
        head = self.head(kind, self.tuned_rate(kind), seed)
        if kind.startswith("ours") and head.plan.routed:
            head.settle_beam(self.validation[0][:2048], least=LEAST_BEAM)  # As MixedRadixTrainer does.
        if kind == "ours-small":
            head.quantize()
        return head

    def measure(self, kind: str, seed: int) -> dict[str, float]:
        head, (features, labels) = self.best(kind, seed), self.splits["test"]
        probabilities, predicted = top5(head, features)
        result = hit_rates(predicted, labels)
        result["calibration_error"] = calibration_error(probabilities[:, 0], predicted[:, 0] == labels)
        result["megabytes"] = sum(tensor.nbytes for tensor in head.state_dict().values()) / 1e6
        if (timed := self.cache / f"{self.name}-{kind}-{self.tuned_rate(kind)}-{seed}.seconds").exists():
            result["training_seconds"] = float(timed.read_text())
        if kind == "ours" and head.plan.routed:
            exact, exact_labels = top5(head, features, exact=True)
            result |= {f"exact_{name}": value for name, value in hit_rates(exact_labels, labels).items()}
            own = torch.where(exact_labels == predicted[:, :1], exact, 0).sum(1)
            result |= {"probability_error": float((probabilities[:, 0] - own).abs().mean()), "beam": head.beam_width}
        return result


def main() -> None:
    arguments = parser(__doc__, data=True)
    arguments.add_argument("--sets", nargs="+", default=list(EPOCHS))
    arguments.add_argument("--heads", nargs="+", default=list(HEADS), choices=list(HEADS))
    arguments.add_argument("--seeds", type=int, default=3)
    args = arguments.parse_args()
    rows = []
    for name in args.sets:
        runs = Runs(name, load_features(name, args.data, args.cache, args.device), args.cache)
        for kind in args.heads:
            results = [runs.measure(kind, seed) for seed in range(args.seeds)]
            means = {key: statistics.fmean(result[key] for result in results) for key in results[0]}
            spread = {"top1_sd": statistics.stdev(result["top1"] for result in results)} if args.seeds > 1 else {}
            rows.append({"data": name, "head": kind, "rate": runs.tuned_rate(kind) or "default", **means, **spread})
    report(rows, args.output)


if __name__ == "__main__":
    main()
