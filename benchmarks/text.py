"""From raw text to the top 5 labels, beside tuned peers: accuracy, training time, time a row and bytes.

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
from .text_grids import MULTI_LABEL, SETS, SYSTEMS, Grid, Settings
from .text_worker import read_split

VALIDATION_ROWS = 5000
USUAL_BEAM = 10
TOLERANCE = 0.3


def figures(answers: list[list[str]], truth: list[list[str]], training: list[list[str]] | None) -> dict[str, float]:
    """Return top-1 and top-5 accuracy in percent or, given the training rows' labels, P@1 and PSP@5.

    PSP@5 weighs a hit by its label's inverse propensity (Jain et al., 2016), over the most that any answers could get.
    """
    pairs = [(answer, set(labels)) for answer, labels in zip(answers, truth, strict=True)]
    first = 100 * sum(not labels.isdisjoint(answer[:1]) for answer, labels in pairs) / len(pairs)
    if training is None:
        return {"top-1": first, "top-5": 100 * sum(not labels.isdisjoint(top) for top, labels in pairs) / len(pairs)}
    counts, a, b = Counter(label for row in training for label in set(row)), 0.55, 1.5

    def weight(label: str) -> float:
        return 1 + (math.log(len(training)) - 1) * ((b + 1) / (counts[label] + b)) ** a

    gained = sum(weight(label) for answer, labels in pairs for label in labels.intersection(answer))
    return {"P@1": first, "PSP@5": 100 * gained / sum(sum(sorted(map(weight, labels))[-5:]) for _, labels in pairs)}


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
        self.data, self.folder = self.args.data / self.name, self.args.models / self.place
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
        start, limit = children_seconds(), self.args.limit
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
        if missing := [beam for beam, key in keys.items() if key not in self.record]:
            rows = VALIDATION_ROWS if split == "validation" else None
            truth = read_split(self.data, split)[1][:rows]
            training = read_split(self.data, "train")[1] if self.name in MULTI_LABEL else None
            for beam, answers in zip(missing, self.work("answer", beams=missing, split=split, rows=rows), strict=True):
                self.note({keys[beam]: figures(answers, truth, training)})
        return [self.record[key] for key in keys.values()]

    def merit(self) -> list[float]:
        return [] if "failure" in self.record else list(self.scores("validation", USUAL_BEAM)[0].values())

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
    source = grid.source and tuned(args, name, SYSTEMS[grid.source])
    if source and "failure" in source.record:
        return source
    best = Trial(args, name, grid, start | ({"source": str(source.place)} if source else {}))
    for change in changes:
        best = max(best, Trial(args, name, grid, best.settings | change), key=Trial.merit)
    if source and "seconds" in best.record:
        best.record["source seconds"] = source.record["seconds"]
    return best


def measure(trial: Trial, threads: int) -> dict[str, Any]:
    record = trial.record
    if "failure" in record:
        return {"training, CPU s": record["failure"]}
    beam = trial.least_beam() if trial.grid.beams else None
    (scores,) = trial.scores("test", beam)
    bulk, alone, file_to_file = trial.work("time", threads, split="test", beam=beam)
    return {
        **scores,
        "training, CPU s": record["seconds"] + record.get("source seconds", 0),
        "µs a row, in bulk": bulk,
        "µs for one text": alone,
        "µs a row, file to file": file_to_file,
        "MB": record["MB"],
        "settings": json.dumps(trial.settings | ({"beam": beam} if beam else {})).replace('"', "")[1:-1],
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
    report(rows, args.output)


if __name__ == "__main__":
    main()
