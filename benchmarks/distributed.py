"""Bytes and time for a head's training step under DDP: torchrun --nproc-per-node 2 -m benchmarks.distributed"""

import os
import statistics
import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from hf_mixradix import MixedRadixClassificationHead, RowAdamW

from .baselines import Flat, skip_placement
from .common import parser, report
from .results import Measurements

HIDDEN_SIZE = 384
BATCH_SIZE = 64
STEPS = {"ours": 20, "flat": 4}


def measure(name: str, num_labels: int, device: torch.device) -> Measurements:
    """Return the median step time, and the gradient bytes that one process hands to the others in a step."""
    if name == "ours":
        head = MixedRadixClassificationHead(HIDDEN_SIZE, num_labels).to(device)
        skip_placement(head)
        optimizer = RowAdamW(head)
    else:
        head = Flat(HIDDEN_SIZE, num_labels).to(device)
        optimizer = torch.optim.AdamW(head.parameters(), fused=True)
    model = DistributedDataParallel(head, gradient_as_bucket_view=True)

    times = []
    for _ in range(STEPS[name]):
        start = time.perf_counter()
        features = torch.randn(BATCH_SIZE, HIDDEN_SIZE, device=device)
        labels = torch.randint(num_labels, (BATCH_SIZE,), device=device)
        loss = model(features, labels).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        loss.item()  # Waits for a GPU.
        times.append(time.perf_counter() - start)

    in_ddp = [parameter for key, parameter in head.named_parameters() if key not in model.parameters_to_ignore]
    sent_bytes = sum(parameter.nbytes for parameter in in_ddp)
    if isinstance(optimizer, RowAdamW):
        sent_bytes += optimizer.bytes_sent / STEPS[name]
    return {
        "labels": num_labels,
        "head": name,
        "MB sent a step": sent_bytes / 1e6,
        "ms a step": 1000 * statistics.median(times[1:]),
    }


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--labels", type=int, nargs="+", default=[100_000, 1_000_000])
    args = arguments.parse_args()
    if args.device.type == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if args.device.type == "cuda" else "gloo")
    torch.manual_seed(dist.get_rank())
    rows = [measure(name, num_labels, args.device) for num_labels in args.labels for name in STEPS]
    if dist.get_rank() == 0:
        report(args, "distributed", ["labels", "head"], rows, f"torchrun --nproc-per-node {dist.get_world_size()}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
