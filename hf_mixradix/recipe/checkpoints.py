"""A run's checkpoints: kept apart from any that were there before, and resumed only by the same run."""

import itertools
import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

RUN_FILE = "unfinished_run.json"
"""Says what the checkpoints beside it were trained from, and that they are the command's own."""


def _checkpoints(folder: Path) -> list[Path]:
    return [path for path in folder.glob("checkpoint-*") if path.name.removeprefix("checkpoint-").isdigit()]


def _unfinished(output_dir: Path) -> list[Path]:
    """Return the folders of interrupted runs, the latest first."""
    files = [*output_dir.glob(RUN_FILE), *output_dir.glob(f"run-*/{RUN_FILE}")]
    return [file.parent for file in sorted(files, key=lambda file: file.stat().st_mtime_ns, reverse=True)]


def new_run_folder(output_dir: Path) -> Path:
    """Return the output folder or, since the Trainer would delete and resume any checkpoints there, one inside it."""
    folders = itertools.chain([output_dir], (output_dir / f"run-{number}" for number in itertools.count(2)))
    return next(folder for folder in folders if not _checkpoints(folder))


def interrupted_choice(output_dir: Path) -> str | None:
    """Return the `--model` that the latest interrupted run chose for itself."""
    runs = (json.loads((folder / RUN_FILE).read_bytes()) for folder in _unfinished(output_dir))
    return next((run["choice"] for run in runs if run.get("choice")), None)


def interrupted_run_folder(output_dir: Path, run: Mapping[str, Any]) -> Path:
    differences = []
    for folder in filter(_checkpoints, _unfinished(output_dir)):
        saved = json.loads((folder / RUN_FILE).read_bytes())
        differences.append([name for name in run if saved.get(name) != run[name]])
        if not differences[-1]:
            return folder
    if not differences:
        raise ValueError(f"--resume found no interrupted run's checkpoint in {output_dir}; start anew with --overwrite")
    raise ValueError(
        f"--resume needs the interrupted run's file and flags, but these differ: {', '.join(differences[0])}"
    )


def remove_runs(output_dir: Path, source: Path) -> None:
    """Remove the checkpoints that this command wrote, except the one that training started from."""
    for folder in _unfinished(output_dir):
        for checkpoint in _checkpoints(folder):
            if checkpoint.resolve() != source.resolve():
                shutil.rmtree(checkpoint)
        (folder / RUN_FILE).unlink()
        if folder != output_dir and not any(folder.iterdir()):
            folder.rmdir()
