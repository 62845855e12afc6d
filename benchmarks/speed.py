"""Head speed and memory on synthetic labels: prediction, a training step, and placement, with default settings."""

import copy
import functools
import multiprocessing
import resource
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hf_mixradix import MixedRadixClassificationHead, RowAdamW

from .baselines import Adaptive, Flat, in_onednn
from .common import milliseconds, parser, report

BATCH_SIZE = 64
INPUTS = 64


def placed_head(hidden: int, labels: int, device: torch.device, **options: Any) -> tuple[Any, float]:
    """Return a head placed on one random example of each label, and the seconds that placing took."""
    head = MixedRadixClassificationHead(hidden, labels, **options).to(device)
    features = torch.randn(labels, hidden, device=device)
    start = time.perf_counter()
    head.place_labels(features, torch.arange(labels, device=device))
    return head.eval(), time.perf_counter() - start


def in_cuda_graph(call: Callable[[Tensor], Any], example: Tensor) -> Callable[[Tensor], Any]:
    """Return `call` for inputs shaped like `example`, with all its kernels launched at once."""
    features, graph = example.clone(), torch.cuda.CUDAGraph()
    call(features)
    with torch.cuda.graph(graph):
        result = call(features)

    def replay(inputs: Tensor) -> Any:
        features.copy_(inputs)
        graph.replay()
        return result

    return replay


@torch.no_grad()
def prediction(hidden: int, labels: int, device: torch.device, compile_too: bool) -> list[dict[str, Any]]:
    head, seconds = placed_head(hidden, labels, device)
    flat, adaptive = nn.Linear(hidden, labels, device=device), Adaptive(hidden, labels).to(device)
    columns = flat.weight.T.contiguous()
    low_rank = nn.Sequential(nn.Linear(hidden, hidden // 4, bias=False), nn.Linear(hidden // 4, labels)).to(device)
    # The flat heads are spared the softmax.
    heads: dict[str, Callable[[Tensor], Any]] = {
        "ours": lambda x: head.topk(x, 5),
        "flat": lambda x: flat(x).topk(5),
        "flat by columns": lambda x: torch.addmm(flat.bias, x, columns).topk(5),
        "low-rank": lambda x: low_rank(x).topk(5),
        "adaptive": lambda x: adaptive.topk(x, 5),
    }
    if device.type == "cpu":
        packed = in_onednn(flat)
        heads["flat in oneDNN"] = lambda x: packed(x).topk(5)
    if compile_too:
        heads["ours compiled"] = torch.compile(heads["ours"], dynamic=False)
    rows = []
    for batch in (1, BATCH_SIZE):
        inputs = torch.randn(INPUTS, batch, hidden, device=device)
        if device.type == "cuda":
            searching = copy.copy(head)
            searching.beam_width = head.beam_width
            heads["search in a graph"] = in_cuda_graph(functools.partial(searching.topk, k=5), inputs[0])
            heads["flat in a graph"] = in_cuda_graph(heads["flat"], inputs[0])
        times = milliseconds({name: lambda i, f=call, x=inputs: f(x[i % INPUTS]) for name, call in heads.items()}, 0.6)
        ours = times.pop("ours")
        ratios = {f"x {name}": value / ours for name, value in times.items()}
        sizes = {"hidden": hidden, "labels": labels, "batch": batch}
        rows.append({**sizes, "ours ms": ours, "flat ms": times["flat"], **ratios, "placing s": seconds})
    return rows


def training_step(name: str, hidden: int, labels: int, device: torch.device) -> Callable[[int], None]:
    """Return one step of a head and its optimizer, which also passes a gradient back to the features."""
    if name == "ours":
        head: Any = MixedRadixClassificationHead(hidden, labels).to(device)
        head.write_status(placed=True, beam=0)  # A step costs the same under any placement.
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
    for name in ("ours", "flat", "flat chunked", "adaptive"):
        times |= milliseconds({name: training_step(name, hidden, labels, device)}, 1.5, rounds=2)
    flat = min(times["flat"], times["flat chunked"])
    return {
        "hidden": hidden,
        "labels": labels,
        "ours ms": times["ours"],
        "flat ms": flat,
        "x flat": flat / times["ours"],
        "x adaptive": times["adaptive"] / times["ours"],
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
    arguments.add_argument("table", choices=["prediction", "training", "ten-million"])
    arguments.add_argument("--labels", type=int, nargs="+", default=[100_000, 1_000_000])
    arguments.add_argument("--hidden", type=int, nargs="+", default=[384, 768])
    arguments.add_argument("--compile", action="store_true", help="also time topk under torch.compile")
    args = arguments.parse_args()
    torch.manual_seed(0)
    sizes = [(hidden, labels) for hidden in args.hidden for labels in args.labels]
    if args.table == "prediction":
        report([row for size in sizes for row in prediction(*size, args.device, args.compile)], args.output)
    elif args.table == "training":
        report([training(*size, args.device) for size in sizes], args.output)
    else:
        report([ten_million(args.device)], args.output)


if __name__ == "__main__":
    main()
