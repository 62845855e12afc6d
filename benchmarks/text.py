"""From raw text to the top 5 labels, beside tuned peers: accuracy, training time, time a text and bytes.

docs/text-benchmarks.md has the method, and says how to install the peers.
"""

import argparse
import hashlib
import json
import math
import os
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from .common import parser, report
from .results import Measurements
from .text_grids import MULTI_LABEL, SETS, SYSTEMS, Grid, Settings
from .text_worker import read_split

VALIDATION_EXAMPLES = 5000
USUAL_BEAM = 10
TOLERANCE = 0.3
PROPENSITY_A = 0.55
PROPENSITY_B = 1.5
"""The usual constants of Jain et al. (2016)."""


def hit_rate(answers: list[list[str]], truth: list[list[str]], k: int) -> float:
    """Return the percentage of answers that have a true label among their first `k`."""
    hits = [not set(labels).isdisjoint(answer[:k]) for answer, labels in zip(answers, truth, strict=True)]
    return 100 * hits.count(True) / len(hits)


def propensity_scored_precision(answers: list[list[str]], truth: list[list[str]], training: list[list[str]]) -> float:
    """Return PSP@5: hits weighted by their labels' inverse propensities, over the most that any answers could get."""
    counts = Counter(label for labels in training for label in set(labels))

    def weight(label: str) -> float:
        rarity = ((PROPENSITY_B + 1) / (counts[label] + PROPENSITY_B)) ** PROPENSITY_A
        return 1 + (math.log(len(training)) - 1) * rarity

    gained = 0.0
    possible = 0.0
    for answer, labels in zip(answers, truth, strict=True):
        gained += sum(map(weight, set(labels).intersection(answer)))
        possible += sum(sorted(map(weight, set(labels)))[-5:])
    return 100 * gained / possible


def figures(answers: list[list[str]], truth: list[list[str]], training: list[list[str]] | None) -> dict[str, float]:
    """Return top-1 and top-5 accuracy in percent or, given the training examples' labels, P@1 and PSP@5."""
    if training is None:
        return {"top-1": hit_rate(answers, truth, 1), "top-5": hit_rate(answers, truth, 5)}
    return {"P@1": hit_rate(answers, truth, 1), "PSP@5": propensity_scored_precision(answers, truth, training)}


def children_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


@dataclass
class Trial:
    """One system with one choice of settings on one data set. Its model and its record are kept under `--models`."""

    args: argparse.Namespace
    name: str
    grid: Grid
    settings: Settings

    def __post_init__(self) -> None:
        digest = hashlib.sha256(json.dumps(self.settings, sort_keys=True).encode()).hexdigest()
        self.place = Path(self.name, self.grid.kind.lower(), digest[:10])
        self.data = self.args.data / self.name
        self.folder = self.args.models / self.place
        self.file = self.folder.with_suffix(".json")
        if self.file.exists() and self.folder.exists():
            self.record = json.loads(self.file.read_text())
            if "failure" not in self.record or self.record["limit"] == self.args.limit:
                return
        self.record = {"settings": self.settings}
        self.note(self.train())

    def note(self, news: dict[str, Any]) -> None:
        self.record |= news
        self.file.write_text(json.dumps(self.record, indent=1))
        print(self.name, self.grid.kind, self.settings, news, file=sys.stderr, flush=True)

    def work(self, task: str, threads: int = 1, **details: Any) -> Any:
        """Run the worker, with every library's pool held to the same number of threads."""
        system = {"data": str(self.data), "folder": str(self.folder), "settings": self.settings}
        system |= {"multi_label": self.name in MULTI_LABEL, "threads": threads}
        job = json.dumps({"task": task, "kind": self.grid.kind, "system": system, **details})
        pools = {f"{pool}_NUM_THREADS": str(threads) for pool in ("OMP", "OPENBLAS", "MKL", "NUMBA", "RAYON")}
        python = sys.executable if self.grid.kind in ("Ours", "Stock") else self.args.peer_python
        with tempfile.NamedTemporaryFile("r") as result:
            command = [python, "-m", "benchmarks.text_worker", job, result.name]
            subprocess.run(command, check=True, stdout=sys.stderr, env=os.environ | pools)
            return json.load(result)

    def train(self) -> dict[str, Any]:
        self.file.unlink(missing_ok=True)
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir(parents=True)
        limit = self.args.limit
        start = children_seconds()
        try:
            self.work("train", limit=None if self.grid.kind == "Ours" else limit)
        except subprocess.CalledProcessError as error:
            if error.returncode != -signal.SIGXCPU:
                raise
            return {"failure": f"stopped at {limit}", "limit": limit}
        size = sum(path.stat().st_size for path in self.folder.rglob("*") if path.is_file())
        return {"seconds": children_seconds() - start, "MB": size / 1e6}

    def scores(self, split: str, *beams: int | None) -> list[dict[str, float]]:
        """Return the figures at each beam. The missing ones share a worker, since a large model loads slowly."""
        keys = {beam: f"{split}, beam {beam}" if self.grid.beams else split for beam in beams}
        missing = [beam for beam, key in keys.items() if key not in self.record]
        if missing:
            count = VALIDATION_EXAMPLES if split == "validation" else None
            truth = read_split(self.data, split)[1][:count]
            training = read_split(self.data, "train")[1] if self.name in MULTI_LABEL else None
            answers_by_beam = self.work("answer", beams=missing, split=split, count=count)
            for beam, answers in zip(missing, answers_by_beam, strict=True):
                self.note({keys[beam]: figures(answers, truth, training)})
        return [self.record[key] for key in keys.values()]

    def merit(self) -> list[float]:
        """Return the validation figures, by which trials are compared. A failed trial has none, and so comes last."""
        if "failure" in self.record:
            return []
        (scores,) = self.scores("validation", USUAL_BEAM)
        return list(scores.values())

    def least_beam(self) -> int:
        """Return the narrowest beam whose validation figures are both within `TOLERANCE` of the widest one's."""
        scores = self.scores("validation", *self.grid.beams)
        return next(
            beam
            for beam, found in zip(self.grid.beams, scores, strict=True)
            if all(found[name] >= widest - TOLERANCE for name, widest in scores[-1].items())
        )


def tuned(args: argparse.Namespace, name: str, grid: Grid) -> Trial:
    """Make each of the grid's changes to the best settings so far, and keep it if validation improves."""
    start, *changes = grid.trials[name]
    source = None
    if grid.source is not None:
        source = tuned(args, name, SYSTEMS[grid.source])
        if "failure" in source.record:
            return source
        start = start | {"source": str(source.place)}
    best = Trial(args, name, grid, start)
    for change in changes:
        best = max(best, Trial(args, name, grid, best.settings | change), key=Trial.merit)
    if source is not None and "seconds" in best.record:
        best.record["source seconds"] = source.record["seconds"]
    return best


def measure(trial: Trial, threads: int) -> Measurements:
    record = trial.record
    if "failure" in record:
        return {"training, CPU s": record["failure"]}
    beam = trial.least_beam() if trial.grid.beams else None
    (scores,) = trial.scores("test", beam)
    settings = trial.settings if beam is None else trial.settings | {"beam": beam}
    return {
        **scores,
        "training, CPU s": record["seconds"] + record.get("source seconds", 0),
        **trial.work("time", threads, split="test", beam=beam),
        "MB": record["MB"],
        "settings": ", ".join(f"{name}: {value}" for name, value in settings.items()),
    }


def main() -> None:
    arguments = parser(__doc__)
    add = arguments.add_argument
    add("--data", type=Path, required=True, help="a folder with one folder for each data set")
    add("--models", type=Path, required=True, help="where models and figures are kept; only missing ones are trained")
    add("--sets", nargs="+", default=SETS, choices=SETS)
    add("--systems", nargs="+", default=list(SYSTEMS), choices=list(SYSTEMS))
    add("--peer-python", default=sys.executable, help="the Python that has PECOS, Omikuji and fastText")
    add("--threads", type=int, default=1, help="for the timed predictions; training has one")
    add("--limit", type=int, default=900, help="the CPU seconds that one training run of a peer may take")
    args = arguments.parse_args()
    if args.device.type != "cpu":
        arguments.error(f"--device is {args.device}, but most of the peers run only on a CPU; leave it out")
    torch.set_num_threads(args.threads)
    chosen = [(name, system) for name in args.sets for system in args.systems if name in SYSTEMS[system].trials]
    # All training comes first, so that the times of one set are taken close together.
    trials = {(name, system): tuned(args, name, SYSTEMS[system]) for name, system in chosen}
    rows = [
        {"data": name, "system": system, **measure(trial, args.threads)} for (name, system), trial in trials.items()
    ]
    report(args, "text", ["data", "system"], rows)


if __name__ == "__main__":
    main()
