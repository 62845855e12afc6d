"""Top-5 search on trained heads, beside the quickest flat layout of the same rows, with what the search loses.

The flat head is handed our queries ready made and is spared the softmax. `--sets` takes data sets, and label counts
for synthetic ones. `settle_beam` tunes each head's search as the Trainer does it.
Out-of-distribution (OOD) inputs are another data set's texts, or for synthetic labels pure noise.
`--top-100` measures the search for the best 100 labels instead.
"""

import argparse
import copy
import time
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from hf_mixradix import MixedRadixClassificationHead
from hf_mixradix.fitting.finishing import LEAST_BEAM

from .accuracy import TrainedHeads
from .baselines import in_onednn, probability_error, top5
from .common import TIMED_BATCH_SIZES, TimedCall, cycling, hit_rates, milliseconds, parser, percent, report
from .features import load_features
from .results import Measurements
from .synthetic import Labels

TEST_EXAMPLES = 8192
OOD_EXAMPLES = 2048
SYNTHETIC_TEST_EXAMPLES = 2048
SYNTHETIC_OOD_EXAMPLES = 512
SYNTHETIC_SETTLING_EXAMPLES = 1024
SYNTHETIC_STEPS = 500
TOP_100_EXAMPLES = 2048

TOP_5_SETS = ["icd10cm", "geonames", "100000", "1000000"]
TOP_100_SETS = ["wordnet", "120000"]


@dataclass
class Case:
    """A head after `settle_beam`, and what it is tested on."""

    description: Measurements
    head: MixedRadixClassificationHead
    features: Tensor
    labels: Tensor
    ood_features: Tensor


def real_case(name: str, args: argparse.Namespace) -> Case:
    heads = TrainedHeads(name, args)
    features, labels = (part[:TEST_EXAMPLES].clone() for part in heads.splits["test"])
    ood_features, _ = load_features(args.ood, args.data, args.cache, args.device)["test"]
    return Case({"data": name}, heads.best("ours"), features, labels, ood_features[:OOD_EXAMPLES].clone())


def synthetic_case(num_labels: int, args: argparse.Namespace) -> Case:
    data = Labels(num_labels, args.hidden, args.device)
    features, labels = data.draw(SYNTHETIC_TEST_EXAMPLES)
    path = args.cache / f"synthetic-{num_labels}-{args.hidden}.pt"
    timing = path.with_suffix(".placement-seconds")
    if not (path.exists() and timing.exists()):
        args.cache.mkdir(parents=True, exist_ok=True)
        start = time.perf_counter()
        placed = data.placed_head()
        timing.write_text(str(time.perf_counter() - start))
        torch.save(data.train(placed, SYNTHETIC_STEPS).state_dict(), path)
    head = MixedRadixClassificationHead(args.hidden, num_labels)
    head.load_state_dict(torch.load(path))
    head.settle_beam(data.draw(SYNTHETIC_SETTLING_EXAMPLES)[0], least=LEAST_BEAM)
    description = {"data": "synthetic", "placement, s": float(timing.read_text())}
    return Case(description, head.eval(), features, labels, torch.randn_like(features[:SYNTHETIC_OOD_EXAMPLES]))


def agreement(head: MixedRadixClassificationHead, features: Tensor) -> float:
    """Return how often the search finds the exact top label, in percent."""
    _, found = top5(head, features)
    _, exact = top5(head, features, exact=True)
    return percent(found[:, 0] == exact[:, 0])


def accuracy(case: Case, unsettled: MixedRadixClassificationHead) -> dict[str, float]:
    searched = top5(case.head, case.features)
    exact = top5(case.head, case.features, exact=True)
    exact_rates = hit_rates(exact[1], case.labels)
    return {
        **hit_rates(searched[1], case.labels),
        "exact top-1": exact_rates["top-1"],
        "exact top-5": exact_rates["top-5"],
        "agreement, %": agreement(case.head, case.features),
        "agreement on OOD inputs, %": agreement(case.head, case.ood_features),
        "agreement before settle_beam, %": agreement(unsettled, case.features),
        "probability error": probability_error(searched, exact),
    }


def flat_calls(case: Case, k: int, batch_size: int) -> dict[str, TimedCall]:
    """Return a product with the head's rows and `topk`, for each of three layouts of those."""
    head = case.head
    flat = nn.Linear(head.plan.width, head.num_labels, device="meta")
    flat.load_state_dict(head.tree.rows.state_dict(), assign=True)
    by_columns = flat.weight.T.contiguous()
    packed = in_onednn(flat)
    queries = head.tree.queries(case.features)
    return {
        "linear": cycling(lambda batch: flat(batch).topk(k), queries, batch_size),
        "columns": cycling(lambda batch: torch.addmm(flat.bias, batch, by_columns).topk(k), queries, batch_size),
        "onednn": cycling(lambda batch: packed(batch).topk(k), queries, batch_size),
    }


def speed(case: Case, unsettled: MixedRadixClassificationHead, batch_size: int) -> dict[str, float]:
    head = case.head
    calls = {
        "ours": cycling(lambda batch: head.topk(batch, 5), case.features, batch_size),
        "unsettled": cycling(lambda batch: unsettled.topk(batch, 5), case.features, batch_size),
        "ood": cycling(lambda batch: head.topk(batch, 5), case.ood_features, batch_size),
        **flat_calls(case, 5, batch_size),
    }
    times = milliseconds(calls, 0.6, average=True)
    best_flat = min(times["linear"], times["columns"], times["onednn"])
    return {
        "ms": times["ours"],
        "times as fast as best flat": best_flat / times["ours"],
        "times as fast as nn.Linear": times["linear"] / times["ours"],
        "times as fast as best flat, on OOD inputs": best_flat / times["ood"],
        "ms before settle_beam": times["unsettled"],
    }


@torch.no_grad()
def measure(case: Case) -> list[Measurements]:
    unsettled = copy.deepcopy(case.head)
    unsettled.clear_fitted()
    row = {**case.description, "labels": case.head.num_labels, **accuracy(case, unsettled)}
    return [{**row, "batch": size, **speed(case, unsettled, size)} for size in TIMED_BATCH_SIZES]


def share_found(head: MixedRadixClassificationHead, features: Tensor, k: int) -> float:
    """Return how many of the exact best `k` labels the search finds, in percent."""
    found = head.topk(features, k).labels
    exact = head.topk(features, k, exact=True).labels
    return percent((exact.unsqueeze(2) == found.unsqueeze(1)).any(2))


def top_100_speed(case: Case, batch_size: int) -> dict[str, float]:
    calls = {
        "ours": cycling(lambda batch: case.head.topk(batch, 100), case.features, batch_size),
        **flat_calls(case, 100, batch_size),
    }
    times = milliseconds(calls, 1.5, average=True)
    best_flat = min(times["linear"], times["columns"], times["onednn"])
    return {
        "ms": times["ours"],
        "times as fast as best flat": best_flat / times["ours"],
        "times as fast as nn.Linear": times["linear"] / times["ours"],
    }


@torch.no_grad()
def measure_top_100(case: Case) -> list[Measurements]:
    row = {
        "data": case.description["data"],
        "labels": case.head.num_labels,
        "found, %": share_found(case.head, case.features[-TOP_100_EXAMPLES:], 100),
        "found on OOD inputs, %": share_found(case.head, case.ood_features, 100),
    }
    return [{**row, "batch": size, **top_100_speed(case, size)} for size in TIMED_BATCH_SIZES]


@torch.no_grad()
def measure_small_head(num_labels: int, hidden_size: int, batch_size: int) -> Measurements:
    """Time a head that scores every label, which takes as long with any weights, beside `nn.Linear` and a softmax."""
    head = MixedRadixClassificationHead(hidden_size, num_labels).eval()
    flat = nn.Linear(hidden_size, num_labels)
    features = torch.randn(batch_size, hidden_size)
    calls = {"ours": lambda _: head.topk(features, 5), "flat": lambda _: flat(features).log_softmax(1).topk(5)}
    times = milliseconds(calls, 0.2)
    return {
        "labels": num_labels,
        "batch": batch_size,
        "ms": times["ours"],
        "times as fast as flat": times["flat"] / times["ours"],
    }


def main() -> None:
    arguments = parser(__doc__, data=True)
    arguments.add_argument("--sets", nargs="+")
    arguments.add_argument("--top-100", action="store_true")
    arguments.add_argument("--ood", default="onet", help="the data set whose texts are the OOD inputs")
    arguments.add_argument("--hidden", type=int, default=384)
    arguments.add_argument("--small", type=int, nargs="+", help="time heads of these few labels instead")
    args = arguments.parse_args()
    torch.manual_seed(0)
    if args.small:
        rows = [measure_small_head(count, args.hidden, size) for count in args.small for size in TIMED_BATCH_SIZES]
        report(args, "search-small", ["labels", "batch"], rows)
        return
    default_sets = TOP_100_SETS if args.top_100 else TOP_5_SETS
    rows = []
    for name in args.sets or default_sets:
        case = synthetic_case(int(name), args) if name.isdigit() else real_case(name, args)
        rows += measure_top_100(case) if args.top_100 else measure(case)
    report(args, "search-top-100" if args.top_100 else "search", ["data", "labels", "batch"], rows)


if __name__ == "__main__":
    main()
