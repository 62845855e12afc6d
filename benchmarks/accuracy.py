"""Test accuracy, calibration and size on frozen features: our defaults beside tuned peers.

The table `heads` compares kinds of head, and `losses` compares training losses on our head.
Each peer's learning rate is tuned on the validation split, by climbing a grid of factors of 2. Ours is never tuned,
nor is `flat-whitened`, which is our head with no routing.
Trained heads are kept in the cache, where the other benchmarks find them.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn

from hf_mixradix import MixedRadixClassificationHead, head_learning_rate
from hf_mixradix.fitting.finishing import LEAST_BEAM

from .baselines import Adaptive, Flat, Sampled, probability_error, top5, train_head
from .common import hit_rates, parser, report, state_megabytes
from .features import load_features
from .results import Measurements

# Chosen by hand.
EPOCHS = {"banking77": 10, "onet": 6, "icd10cm": 3, "geonames": 2}
DEFAULT_EPOCHS = 3
BATCH_SIZE = 256
FIRST_PEER_RATE = 0.004
VALIDATION_EXAMPLES = 8192
SETTLING_EXAMPLES = 2048

HEADS: dict[str, Callable[[int, int], nn.Module]] = {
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
TABLE_DEFAULTS = {
    "heads": {
        "sets": list(EPOCHS),
        "heads": ["ours", "ours-small", "flat", "flat-whitened", "flat-low-rank", "adaptive"],
        "seeds": 3,
    },
    "losses": {"sets": ["icd10cm"], "heads": ["ours", "flat-whitened", "sampled-4096", "sampled-1024"], "seeds": 1},
}


def calibration_error(confidence: Tensor, correct: Tensor, bins: int = 15) -> float:
    """Return the expected calibration error of the top label, from two `[n]` tensors."""
    bin_ids = (confidence * bins).long().clamp_max(bins - 1)
    gaps = confidence.new_zeros(bins).index_add_(0, bin_ids, confidence - correct.float())
    return float(gaps.abs().sum() / len(confidence))


class TrainedHeads:
    """The heads of one data set. Each is trained when it is first asked for, and then kept in the cache."""

    def __init__(self, name: str, args: argparse.Namespace) -> None:
        self.name = name
        self.cache: Path = args.cache
        self.splits = load_features(name, args.data, args.cache, args.device)
        self.validation = [part[:VALIDATION_EXAMPLES] for part in self.splits["validation"]]

    def untrained(self, kind: str) -> nn.Module:
        features, labels = self.splits["train"]
        return HEADS[kind](features.shape[1], int(labels.max()) + 1)

    def path(self, kind: str, rate: float | None, seed: int) -> Path:
        return self.cache / f"{self.name}-{kind}-{rate}-{seed}.pt"

    def trained(self, kind: str, rate: float | None, seed: int = 0) -> nn.Module:
        """Return a head that was trained at `rate`, or with `None` at our default one."""
        features, labels = self.splits["train"]
        torch.manual_seed(seed)
        head = self.untrained(kind).to(features.device)
        path = self.path(kind, rate, seed)
        if path.exists():
            head.load_state_dict(torch.load(path, map_location=features.device))
            return head.eval()
        if rate is None:
            rate = head_learning_rate(head, BATCH_SIZE)
        head.place_labels(features, labels)
        epochs = EPOCHS.get(self.name, DEFAULT_EPOCHS)
        start = time.perf_counter()
        steps = train_head(head, features, labels, rate, epochs, BATCH_SIZE, by_row=kind != "ours-adamw")
        path.with_suffix(".step-ms").write_text(str(1000 * (time.perf_counter() - start) / steps))
        torch.save(head.state_dict(), path)
        return head

    def tuned_rate(self, kind: str) -> float | None:
        """Return a peer's best learning rate, or `None` for a head that keeps our default."""
        if kind.startswith("ours") or kind == "flat-whitened":
            return None
        path = self.cache / f"{self.name}-{kind}-rate.txt"
        if not path.exists():
            path.write_text(str(self._climb_rates(kind)))
        return float(path.read_text())

    def _climb_rates(self, kind: str) -> float:
        """Return a rate that validates better than its half and its double."""
        with torch.device("meta"):
            head = self.untrained(kind)
        best = head_learning_rate(head, BATCH_SIZE) if isinstance(head, Sampled) else FIRST_PEER_RATE
        features, labels = self.validation
        scores: dict[float, float] = {}
        while True:
            untried = [rate for rate in (best, best * 2, best / 2) if rate not in scores]
            if not untried:
                return best
            rate = untried[0]
            _, predicted = top5(self.trained(kind, rate), features)
            scores[rate] = hit_rates(predicted, labels)["top-1"]
            print(f"{self.name}, {kind}, rate {rate}: validation top-1 {scores[rate]:.2f}", flush=True)
            best = max(scores, key=scores.get)

    def best(self, kind: str, seed: int = 0) -> nn.Module:
        """Return a head at its best rate, ready to predict."""
        head = self.trained(kind, self.tuned_rate(kind), seed)
        if kind.startswith("ours") and head.plan.routed:
            features, _ = self.validation
            head.settle_beam(features[:SETTLING_EXAMPLES], least=LEAST_BEAM)  # As MixedRadixTrainer does.
        if kind == "ours-small":
            head.quantize()
        return head


def measure_seed(heads: TrainedHeads, kind: str, seed: int) -> dict[str, float]:
    head = heads.best(kind, seed)
    features, labels = heads.splits["test"]
    probabilities, predicted = top5(head, features)
    figures = hit_rates(predicted, labels)
    figures["calibration error"] = calibration_error(probabilities[:, 0], predicted[:, 0] == labels)
    figures["MB"] = state_megabytes(head)
    timing = heads.path(kind, heads.tuned_rate(kind), seed).with_suffix(".step-ms")
    if timing.exists():
        figures["ms a step"] = float(timing.read_text())
    if kind == "ours":
        exact = top5(head, features, exact=True)
        exact_rates = hit_rates(exact[1], labels)
        figures["exact top-1"] = exact_rates["top-1"]
        figures["exact top-5"] = exact_rates["top-5"]
        if head.plan.routed:
            figures["probability error"] = probability_error((probabilities, predicted), exact)
            figures["beam width"] = head.beam_width
    return figures


def measure(heads: TrainedHeads, kind: str, seeds: int) -> Measurements:
    """Return a head's row, with the means over the seeds."""
    by_seed = [measure_seed(heads, kind, seed) for seed in range(seeds)]
    rate = heads.tuned_rate(kind)
    row: Measurements = {"data": heads.name, "head": kind, "seeds": seeds, "rate": "default" if rate is None else rate}
    for column in by_seed[0]:
        row[column] = statistics.mean(figures[column] for figures in by_seed if column in figures)
    if seeds > 1:
        row["top-1, standard deviation"] = statistics.stdev(figures["top-1"] for figures in by_seed)
    return row


def main() -> None:
    arguments = parser(__doc__, data=True)
    arguments.add_argument("table", nargs="?", choices=list(TABLE_DEFAULTS), default="heads")
    arguments.add_argument("--sets", nargs="+")
    arguments.add_argument("--heads", nargs="+", choices=list(HEADS))
    arguments.add_argument("--seeds", type=int)
    arguments.set_defaults(**TABLE_DEFAULTS[arguments.parse_args().table])
    args = arguments.parse_args()
    rows = []
    for name in args.sets:
        heads = TrainedHeads(name, args)
        rows.extend(measure(heads, kind, args.seeds) for kind in args.heads)
    report(args, "accuracy" if args.table == "heads" else "accuracy-losses", ["data", "head"], rows)


if __name__ == "__main__":
    main()
