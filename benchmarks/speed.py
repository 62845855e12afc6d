"""Head speed and memory on synthetic labels: a training step, and ten million labels."""

import multiprocessing
import resource
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from hf_mixradix import MixedRadixClassificationHead, RowAdamW

from .baselines import Adaptive, Flat, Sampled
from .common import milliseconds, parser, report

BATCH_SIZE = 64


def training_step(name: str, hidden: int, labels: int, device: torch.device) -> Callable[[int], None]:
    """Return one step of a head and its optimizer, which also passes a gradient back to the features."""
    if name == "ours" or name.startswith("sampled"):
        drawn = name.partition("-")[2]
        head: Any = Sampled(hidden, labels, int(drawn)) if drawn else MixedRadixClassificationHead(hidden, labels)
        head.to(device).write_status(1, 0)  # A step costs the same under any placement.
        optimizer: torch.optim.Optimizer = RowAdamW(head)
    else:
        head = (Adaptive if name == "adaptive" else Flat)(hidden, labels).to(device)
        optimizer = torch.optim.AdamW(head.parameters(), fused=True)

    def step(counter: int) -> None:
        features = torch.randn(BATCH_SIZE, hidden, device=device, requires_grad=True)
        targets = torch.randint(labels, (BATCH_SIZE,), device=device)
        if name == "flat chunked":
            options = nn.LinearCrossEntropyOptions()
            loss = F.linear_cross_entropy(head.state(features), head.linear.weight, targets, options=options)
        else:
            loss = head(features, targets).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def peak_megabytes(name: str, hidden: int, labels: int, device: torch.device) -> float:
    """Return what building a head and training it adds to this process's peak memory."""
    training_step(name, hidden, 4096, device)(0)  # Loads the libraries' code.
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    step = training_step(name, hidden, labels, device)
    for counter in range(2):
        step(counter)
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated() / 1e6
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * 1024 / 1e6


def training(hidden: int, labels: int, device: torch.device) -> dict[str, Any]:
    # A process's peak is inherited, so each head is measured in a child of a small server process.
    with multiprocessing.get_context("forkserver").Pool(1, maxtasksperchild=1) as pool:
        memory = {name: pool.apply(peak_megabytes, (name, hidden, labels, device)) for name in ("ours", "flat")}
    times = {}
    for name in ("ours", "flat", "flat chunked", "adaptive", "sampled-1024", "sampled-4096"):
        times |= milliseconds({name: training_step(name, hidden, labels, device)}, 1.5, rounds=2)
    flat = min(times["flat"], times["flat chunked"])
    return {
        "hidden": hidden,
        "labels": labels,
        "ours ms": times["ours"],
        "flat ms": flat,
        "x flat": flat / times["ours"],
        "x adaptive": times["adaptive"] / times["ours"],
        **{f"x {name}": times[name] / times["ours"] for name in ("sampled-1024", "sampled-4096")},
        "ours MB": memory["ours"],
        "share of flat's memory": memory["ours"] / memory["flat"],
    }


def ten_million(device: torch.device, hidden: int = 384, labels: int = 10_000_000) -> dict[str, Any]:
    """Place, train and query a head of rank 64. A tenth of the labels have an example."""
    head = MixedRadixClassificationHead(hidden, labels, rank=64).to(device)
    features, targets = torch.randn(labels // 10, hidden, device=device), torch.arange(0, labels, 10, device=device)
    start = time.perf_counter()
    head.place_labels(features, targets)
    seconds, optimizer = time.perf_counter() - start, RowAdamW(head)

    def step(counter: int) -> None:
        rows = torch.randint(len(targets), (BATCH_SIZE,))
        head(features[rows], targets[rows]).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    row = {"labels": labels, "placing s": seconds, **milliseconds({"step ms": step})}
    head.eval()
    row |= milliseconds(
        {"top-5 ms": lambda counter: head.topk(features[torch.randint(len(targets), (BATCH_SIZE,))], 5)}
    )
    return row | {"peak GB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9}


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("table", choices=["training", "ten-million"])
    arguments.add_argument("--labels", type=int, nargs="+", default=[100_000, 1_000_000])
    arguments.add_argument("--hidden", type=int, nargs="+", default=[384, 768])
    args = arguments.parse_args()
    torch.manual_seed(0)
    sizes = [(hidden, labels) for hidden in args.hidden for labels in args.labels]
    if args.table == "training":
        report([training(*size, args.device) for size in sizes], args.output)
    else:
        report([ten_million(args.device)], args.output)


if __name__ == "__main__":
    main()
