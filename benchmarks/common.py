"""What the benchmarks share: arguments, timing and reporting."""

import argparse
import json
import platform
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def parser(description: str | None, data: bool = False) -> argparse.ArgumentParser:
    result = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    result.add_argument("--output", type=Path, help="where to write the results as JSON")
    result.add_argument("--device", default="cpu", type=torch.device)
    if data:
        result.add_argument("--data", type=Path, required=True, help="a folder with one folder for each data set")
        result.add_argument("--cache", type=Path, default=Path.home() / ".cache" / "hf_mixradix_benchmarks")
    return result


def milliseconds(
    calls: Mapping[str, Callable[[int], object]], seconds: float = 1.0, rounds: int = 3, average: bool = False
) -> dict[str, float]:
    """Return each call's median time. The calls take turns, so that a slow moment does not fall on one of them.

    A call gets a counter, to vary its input with: repeating one input would keep a search's rows in the cache.

    Args:
        average: Return the mean, for a call whose time depends on its input.
    """
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            call(0)
            end = time.perf_counter() + seconds / rounds
            while True:
                _wait_for_gpu()
                start = time.perf_counter()
                call(len(times[name]) + 1)
                _wait_for_gpu()
                times[name].append(time.perf_counter() - start)
                if time.perf_counter() > end:
                    break
    return {name: 1000 * (statistics.fmean if average else statistics.median)(values) for name, values in times.items()}


def _wait_for_gpu() -> None:
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        torch.cuda.synchronize()


def onnx_runner(path: Path) -> Callable[[torch.Tensor], Any]:
    """Return a function from features to an exported head's outputs, on as many threads as PyTorch has."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(path, options)
    return lambda features: session.run(None, {"features": features.numpy()})


def hit_rates(top: torch.Tensor, labels: torch.Tensor) -> dict[str, float]:
    """Return top-1 and top-5 accuracy in percent, from `[n, 5]` predictions."""
    hits = top.cpu() == labels.cpu()[:, None]
    return {"top1": 100 * float(hits[:, 0].double().mean()), "top5": 100 * float(hits.any(1).double().mean())}


def report(rows: Sequence[Mapping[str, Any]], output: Path | None) -> None:
    """Print the rows as a Markdown table, and write them with a description of the machine."""
    columns = list(dict.fromkeys(column for row in rows for column in row))
    print(f"| {' | '.join(columns)} |\n|{'---|' * len(columns)}")
    for row in rows:
        cells = (
            f"{value:.4g}" if isinstance(value := row.get(column, ""), float) else str(value) for column in columns
        )
        print(f"| {' | '.join(cells)} |", flush=True)
    if output is not None:
        machine = {
            "processor": torch.cpu.get_capabilities().get("cpu_name", platform.machine()),
            "gpu": torch.cuda.get_device_name() if torch.cuda.is_initialized() else None,  # type: ignore[no-untyped-call]
            "threads": torch.get_num_threads(),
            "torch": torch.__version__,
            "transformers": transformers.__version__,
        }
        output.parent.mkdir(parents=True, exist_ok=True)
        output.write_text(json.dumps({"machine": machine, "rows": rows}, indent=1) + "\n")
