"""Bytes and time for a head's training step under DDP: torchrun --nproc-per-node 2 -m benchmarks.distributed"""

import os
import statistics
import time
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from hf_mixradix import MixedRadixClassificationHead, RowAdamW

from .baselines import Flat
from .common import parser, report

HIDDEN = 384
BATCH_SIZE = 64


def measure(name: str, labels: int, device: torch.device, steps: int) -> dict[str, Any]:
    """Return the median step time, and the gradient bytes that one process hands to the others in a step."""
    if name == "ours":
        head: Any = MixedRadixClassificationHead(HIDDEN, labels).to(device)
        head.write_status(placed=True, beam=0)
        optimizer: Any = RowAdamW(head)
    else:
        head = Flat(HIDDEN, labels).to(device)
        optimizer = torch.optim.AdamW(head.parameters(), fused=True)
    model, times = DistributedDataParallel(head, gradient_as_bucket_view=True), []
    for _ in range(steps):
        start = time.perf_counter()
        loss = model(
            torch.randn(BATCH_SIZE, HIDDEN, device=device), torch.randint(labels, (BATCH_SIZE,), device=device)
        ).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        loss.item()
        times.append(time.perf_counter() - start)
    in_ddp = sum(
        parameter.nbytes for key, parameter in head.named_parameters() if key not in model.parameters_to_ignore
    )
    megabytes = (in_ddp + getattr(optimizer, "bytes_sent", 0) / steps) / 1e6
    return {f"{name} MB": megabytes, f"{name} ms": 1000 * statistics.median(times[1:])}


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--labels", type=int, nargs="+", default=[100_000, 1_000_000])
    args = arguments.parse_args()
    if args.device.type == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if args.device.type == "cuda" else "gloo")
    torch.manual_seed(dist.get_rank())
    rows = [
        {"labels": n, **measure("ours", n, args.device, 20), **measure("flat", n, args.device, 4)} for n in args.labels
    ]
    if dist.get_rank() == 0:
        report(rows, args.output)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
