"""What the benchmarks share: arguments, timing and reporting."""

import argparse
import platform
import shlex
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from .markdown import cell, markdown_table
from .results import FOLDER, Measurements, Row, Run, merge_results, results_path, rounded_row

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
TIMED_BATCH_SIZES = (1, 64)

TimedCall = Callable[[int], object]
"""It gets a counter to vary its input with: repeating one input would keep a search's rows in the cache."""


def parser(description: str | None, data: bool = False) -> argparse.ArgumentParser:
    """Return a parser with every benchmark's flags; with `data`, also those that find real data."""
    result = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    destination = result.add_mutually_exclusive_group()
    destination.add_argument("--save", action="store_true", help="merge the rows into benchmarks/results/")
    destination.add_argument("--output", type=Path, help="merge the rows into this JSON file instead")
    result.add_argument("--device", default="cpu", type=torch.device)
    if data:
        result.add_argument("--data", type=Path, required=True, help="a folder with one folder for each data set")
        result.add_argument("--cache", type=Path, default=Path.home() / ".cache" / "hf_mixradix_benchmarks")
    return result


def cycling(function: Callable[[Tensor], object], inputs: Tensor, batch_size: int) -> TimedCall:
    """Return a call that gives `function` the next whole batch of `inputs` each time."""
    whole_batches = len(inputs) // batch_size
    batches = inputs[: whole_batches * batch_size].split(batch_size)
    return lambda counter: function(batches[counter % whole_batches])


def milliseconds(
    calls: Mapping[str, TimedCall], seconds: float = 1.0, rounds: int = 3, average: bool = False
) -> dict[str, float]:
    """Return each call's median time. The calls take turns, so that a slow moment does not fall on one of them.

    Args:
        seconds: How long each call is repeated for, over all rounds.
        average: Return the mean, for a call whose time depends on its input.
    """
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            call(0)
            end = time.perf_counter() + seconds / rounds
            while True:
                wait_for_gpu()
                start = time.perf_counter()
                call(len(times[name]) + 1)
                wait_for_gpu()
                times[name].append(time.perf_counter() - start)
                if time.perf_counter() > end:
                    break
    summary = statistics.fmean if average else statistics.median
    return {name: 1000 * summary(values) for name, values in times.items()}


def wait_for_gpu() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def onnx_runner(path: Path) -> Callable[[Tensor], list[NDArray[np.generic]]]:
    """Return a function from features to an exported head's outputs, on as many threads as PyTorch has."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(path, options)
    return lambda features: session.run(None, {"features": features.numpy()})


def percent(flags: Tensor) -> float:
    return 100 * float(flags.double().mean())


def hit_rates(top: Tensor, labels: Tensor) -> dict[str, float]:
    """Return top-1 and top-5 accuracy in percent, from `[n, 5]` predictions and `[n]` labels."""
    hits = top.cpu() == labels.cpu()[:, None]
    return {"top-1": percent(hits[:, 0]), "top-5": percent(hits.any(1))}


def parameter_count(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def state_megabytes(module: nn.Module) -> float:
    return sum(tensor.nbytes for tensor in module.state_dict().values()) / 1e6


def folder_megabytes(folder: Path) -> float:
    return sum(path.stat().st_size for path in folder.iterdir() if path.is_file()) / 1e6


def report(
    args: argparse.Namespace, name: str, key: Sequence[str], measured: Sequence[Measurements], launcher: str = "python"
) -> None:
    """Print rows as a Markdown table, and keep them if `--save` or `--output` asks for it.

    Args:
        name: Their file in `results/`, without `.json`.
        key: The columns that identify a row there.
        launcher: What started this process, up to its `-m`.
    """
    rows = [rounded_row(measurements) for measurements in measured]
    columns = list(dict.fromkeys(column for row in rows for column in row))
    lines = [[cell(row.get(column, "")) for column in columns] for row in rows]
    print(markdown_table([columns, *lines]), flush=True)

    path = results_path(name) if args.save else args.output
    if path is not None:
        run = Run(f"{launcher} {_module_and_arguments()}", _hardware(), _commit())
        merge_results(path, key, [Row(row, run) for row in rows])


def _module_and_arguments() -> str:
    """Return this process's command line from `-m` on, without where it saves and with only the last part of paths."""
    given = iter(sys.orig_argv[sys.orig_argv.index("-m") :])
    words = []
    for word in given:
        flag, equals, value = word.rpartition("=")
        if word == "--output":
            next(given)
        elif word == "--save" or flag == "--output":
            continue
        elif Path(value).is_absolute():
            words.append(flag + equals + Path(value).name)
        else:
            words.append(word)
    return shlex.join(words)


def _hardware() -> str:
    if torch.cuda.is_initialized():
        device = torch.cuda.get_device_name()
    else:
        threads = torch.get_num_threads()
        processor = torch.cpu.get_capabilities().get("cpu_name", platform.machine())
        device = f"{threads} {'thread' if threads == 1 else 'threads'} of {processor}"
    return f"{device} with torch {torch.__version__}"


def _commit() -> str:
    found = subprocess.run(["git", "rev-parse", "--short", "HEAD"], cwd=FOLDER, capture_output=True, text=True)
    return found.stdout.strip() if found.returncode == 0 else "unknown"
