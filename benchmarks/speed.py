"""Head speed and memory on synthetic labels: a training step, and ten million labels."""

import multiprocessing
import resource
import time

import torch
import torch.nn.functional as F
from torch import nn

from hf_mixradix import MixedRadixClassificationHead, RowAdamW

from .accuracy import HEADS
from .baselines import Adaptive, Flat, skip_placement
from .common import TimedCall, milliseconds, parser, report
from .results import Measurements

BATCH_SIZE = 64
WARM_UP_LABELS = 4096


def training_step(name: str, hidden_size: int, num_labels: int, device: torch.device) -> TimedCall:
    """Return one step of a head and its optimizer, which also passes a gradient back to the features."""
    if name == "ours" or name.startswith("sampled"):
        head = HEADS[name](hidden_size, num_labels).to(device)
        skip_placement(head)
        optimizer = RowAdamW(head)
    else:
        head_class = Adaptive if name == "adaptive" else Flat
        head = head_class(hidden_size, num_labels).to(device)
        optimizer = torch.optim.AdamW(head.parameters(), fused=True)

    def step(counter: int) -> None:
        features = torch.randn(BATCH_SIZE, hidden_size, device=device, requires_grad=True)
        labels = torch.randint(num_labels, (BATCH_SIZE,), device=device)
        if name == "flat-chunked":
            options = nn.LinearCrossEntropyOptions()
            loss = F.linear_cross_entropy(head.queries(features), head.linear.weight, labels, options=options)
        else:
            loss = head(features, labels).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def peak_bytes() -> int:
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def training_megabytes(name: str, hidden_size: int, num_labels: int, device: torch.device) -> float:
    """Return what building a head and training it adds to this process's peak memory."""
    training_step(name, hidden_size, WARM_UP_LABELS, device)(0)  # Loads the libraries' code.
    before = peak_bytes()
    step = training_step(name, hidden_size, num_labels, device)
    for counter in range(2):
        step(counter)
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated() / 1e6
    return (peak_bytes() - before) / 1e6


def measure_training(hidden_size: int, num_labels: int, device: torch.device) -> Measurements:
    settings = (hidden_size, num_labels, device)
    # A process's peak is inherited, so each head is measured in a child of a small server process.
    with multiprocessing.get_context("forkserver").Pool(1, maxtasksperchild=1) as pool:
        memory = {name: pool.apply(training_megabytes, (name, *settings)) for name in ("ours", "flat")}
    times = {}
    for name in ("ours", "flat", "flat-chunked", "adaptive", "sampled-1024", "sampled-4096"):
        times |= milliseconds({name: training_step(name, *settings)}, 1.5, rounds=2)
    ours = times["ours"]
    flat = min(times["flat"], times["flat-chunked"])
    row = {
        "labels": num_labels,
        "hidden size": hidden_size,
        "our step, ms": ours,
        "flat's step, ms": flat,
        "times as fast as flat": flat / ours,
        "times as fast as adaptive": times["adaptive"] / ours,
        "times as fast as sampled-4096": times["sampled-4096"] / ours,
        "times as fast as sampled-1024": times["sampled-1024"] / ours,
        "our peak memory, MB": memory["ours"],
    }
    if memory["flat"]:  # A head no larger than the warm-up's adds nothing to the peak.
        row["share of flat's memory"] = memory["ours"] / memory["flat"]
    return row


def measure_ten_million(device: torch.device, hidden_size: int = 384, num_labels: int = 10_000_000) -> Measurements:
    """Place, train and query a head of rank 64. A tenth of the labels have an example."""
    head = MixedRadixClassificationHead(hidden_size, num_labels, rank=64).to(device)
    labels = torch.arange(0, num_labels, 10, device=device)
    features = torch.randn(len(labels), hidden_size, device=device)
    start = time.process_time()
    head.place_labels(features, labels)
    row = {"labels": num_labels, "placement, CPU s": time.process_time() - start}
    optimizer = RowAdamW(head)

    def step(counter: int) -> None:
        batch = torch.randint(len(labels), (BATCH_SIZE,))
        head(features[batch], labels[batch]).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    def search(counter: int) -> None:
        head.topk(features[torch.randint(len(labels), (BATCH_SIZE,))], 5)

    row |= milliseconds({"ms a step": step})
    head.eval()
    row |= milliseconds({"top-5, ms": search})
    row["peak memory, GB"] = peak_bytes() / 1e9
    return row


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("table", choices=["training", "ten-million"])
    arguments.add_argument("--labels", type=int, nargs="+", default=[100_000, 1_000_000])
    arguments.add_argument("--hidden", type=int, nargs="+", default=[384, 768])
    args = arguments.parse_args()
    torch.manual_seed(0)
    if args.table == "training":
        rows = [measure_training(hidden, labels, args.device) for hidden in args.hidden for labels in args.labels]
        report(args, "speed-training", ["labels", "hidden size"], rows)
    else:
        report(args, "speed-ten-million", ["labels"], [measure_ten_million(args.device)])


if __name__ == "__main__":
    main()
