"""Next-item recall on `beauty` and `sports`: examples/next_item.py as it stands, beside RecTools's sampled SASRec.

    OMP_NUM_THREADS=1 python -m benchmarks.next_item --data DATA --rectools-python ENV/bin/python

ENV is an environment of its own, with `pip install torch 'rectools[torch]'`. Each system trains twice: without the
validation items, on which the peer's number of epochs is chosen; and then with them, for the column `refitted`.
"""

import argparse
import gzip
import json
import math
import statistics
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import transformers

from examples import next_item
from hf_mixradix import MixedRadixForCausalLM, MixedRadixTrainingArguments

from .common import parameter_count, parser, report, state_megabytes
from .results import Measurements

WORKER = Path(__file__).with_name("rectools_worker.py")
PEER = "RecTools"
PEER_SECONDS = {"beauty": 420, "sports": 500}
"""By then the peer's validation recall is nearly flat."""


class System(NamedTuple):
    vocabulary: str | None
    backbone: dict[str, object] = next_item.BACKBONE
    recency: float = next_item.RECENCY


SYSTEMS = {
    "rows": System(None),
    "digits": System("digits"),
    "rows, plain GPT2Config": System(None, backbone={}, recency=1.0),
    "digits, plain GPT2Config": System("digits", backbone={}, recency=1.0),
}


def trial(system: System, sequences: list[list[int]], held_out: int, seed: int) -> dict[str, float]:
    """Train without each user's last `held_out` items, and test on the last."""
    num_items = 1 + max(map(max, sequences))
    transformers.set_seed(seed)
    with tempfile.TemporaryDirectory() as folder:
        options = {"logging_strategy": "no", "disable_tqdm": True, "use_cpu": True, "seed": seed}
        args = MixedRadixTrainingArguments(folder, **next_item.TRAINING, **options)
        start = time.process_time()
        config = next_item.make_config(num_items, **system.backbone)
        model = MixedRadixForCausalLM.from_config(config, vocabulary=system.vocabulary)
        trainer = next_item.make_trainer(model, args, [items[:-held_out] for items in sequences], system.recency)
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
        seconds = time.process_time() - start
        metrics = next_item.evaluate(trainer, sequences)
    table = model.head.tree.rows
    sizes = {"table's trained weights": parameter_count(table), "table, MB": state_megabytes(table)}
    return {**metrics, "CPU s": seconds, **sizes}


def peer_curve(args: argparse.Namespace, file: Path, *options: object) -> list[dict[str, Any]]:
    """Return what the worker prints. It takes minutes, so it is kept in the cache."""
    words = list(map(str, options))
    cached = args.cache / f"rectools-{file.parent.name}{''.join(words)}.jsonl"
    if not cached.exists():
        printed = subprocess.run([args.rectools_python, WORKER, file, *words], check=True, stdout=subprocess.PIPE)
        cached.parent.mkdir(parents=True, exist_ok=True)
        cached.write_bytes(printed.stdout)
    return [json.loads(line) for line in cached.read_bytes().splitlines()]


def peer_trials(args: argparse.Namespace, file: Path, seed: int) -> tuple[dict[str, float], dict[str, float]]:
    """Return the test results at the epoch of the best validation recall, and those of a refit for as many epochs."""
    curve = peer_curve(args, file, "--seed", seed, "--cpu-seconds", PEER_SECONDS[file.parent.name])
    best = max(curve, key=lambda point: point["validation"]["Recall@10"])
    epochs = best["epoch"]
    refit = ["--refit", "--epochs", epochs, "--evaluate-every", epochs, "--splits", "test"]
    refitted = peer_curve(args, file, "--seed", seed, *refit)[-1]
    return {**best["test"], "CPU s": best["CPU seconds"]}, refitted["test"]


def mean_row(trials: list[tuple[dict[str, float], dict[str, float]]]) -> Measurements:
    row: Measurements = {"seeds": len(trials)}
    for column in ("Recall@10", "NDCG@10", "CPU s", "table's trained weights", "table, MB"):
        row[column] = statistics.fmean(first.get(column, math.nan) for first, _ in trials)
    row["Recall@10, refitted"] = statistics.fmean(refitted["Recall@10"] for _, refitted in trials)
    row["NDCG@10, refitted"] = statistics.fmean(refitted["NDCG@10"] for _, refitted in trials)
    return row


def main() -> None:
    arguments = parser(__doc__, data=True)
    arguments.add_argument("--sets", nargs="+", choices=PEER_SECONDS, default=list(PEER_SECONDS))
    arguments.add_argument("--systems", nargs="*", choices=SYSTEMS, default=list(SYSTEMS))
    arguments.add_argument("--seeds", type=int, default=3)
    arguments.add_argument("--rectools-python", type=Path)
    arguments.add_argument("--peer-seeds", type=int, default=1)
    args = arguments.parse_args()
    transformers.logging.set_verbosity_error()

    for name in args.sets:
        file = args.data / name / "sequences.jsonl.gz"
        with gzip.open(file, "rt", encoding="utf-8") as lines:
            sequences = [json.loads(line)["items"] for line in lines]
        rows = []
        if args.rectools_python:
            row = mean_row([peer_trials(args, file, seed) for seed in range(args.peer_seeds)])
            rows.append({"data": name, "system": PEER, **row})
        for system_name in args.systems:
            system = SYSTEMS[system_name]
            seeds = range(args.seeds)
            row = mean_row([(trial(system, sequences, 2, seed), trial(system, sequences, 1, seed)) for seed in seeds])
            rows.append({"data": name, "system": system_name, **row})
        report(args, "next_item", ["data", "system"], rows)


if __name__ == "__main__":
    main()
