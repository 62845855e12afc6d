"""A run's checkpoints: kept apart from any that were there before, and resumed only by the same run."""

import itertools
import json
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..messages import is_main_process, worded
from ..tables.files import replacing

RUN_FILE = "unfinished_run.json"
"""Says what the checkpoints in its folder were trained from, and that they are the recipe's own."""
CHOSEN_MODEL = "choice"
"""The key, in that file, of the model that a run chose for itself."""


@dataclass(frozen=True)
class Checkpoints:
    """Where a run keeps its checkpoints, and whether it goes on from those that are there."""

    root: Path
    resume: bool = False

    def earlier_choice(self) -> str | None:
        """When resuming, return the model that the latest interrupted run chose for itself."""
        if self.resume:
            for folder in self._unfinished_runs():
                choice = _read_run(folder).get(CHOSEN_MODEL)
                if choice:
                    return choice
        return None

    def run_folder(self, run: Mapping[str, object]) -> Path:
        """Return the folder for a run's checkpoints. `run` holds all that must be the same for it to be resumed."""
        if self.resume:
            return self._interrupted_folder(run)
        folder = self._free_folder()
        if is_main_process():
            with replacing(folder / RUN_FILE) as file:
                json.dump(run, file)
        return folder

    def remove(self, spared: str | None) -> None:
        """Remove the checkpoints that the recipe wrote, except `spared`, which training may have started from."""
        if not is_main_process():
            return
        spared_path = Path(spared).resolve() if spared else None
        for folder in self._unfinished_runs():
            for checkpoint in _checkpoints_in(folder):
                if checkpoint.resolve() != spared_path:
                    shutil.rmtree(checkpoint)
            (folder / RUN_FILE).unlink()
            if folder != self.root and not any(folder.iterdir()):
                folder.rmdir()

    def _unfinished_runs(self) -> list[Path]:
        """Return the folders of interrupted runs, the latest first."""
        files = [*self.root.glob(RUN_FILE), *self.root.glob(f"run-*/{RUN_FILE}")]
        files.sort(key=lambda file: file.stat().st_mtime_ns, reverse=True)
        return [file.parent for file in files]

    def _free_folder(self) -> Path:
        """Return the root or, since the Trainer would delete and resume any checkpoints there, a folder inside it."""
        subfolders = (self.root / f"run-{number}" for number in itertools.count(2))
        return next(folder for folder in itertools.chain([self.root], subfolders) if not _checkpoints_in(folder))

    def _interrupted_folder(self, run: Mapping[str, object]) -> Path:
        resume = worded("resume=True", "--resume")
        folders = [folder for folder in self._unfinished_runs() if _checkpoints_in(folder)]
        if not folders:
            way_out = worded("leave it out to start anew", "start anew with --overwrite")
            raise ValueError(f"{resume} found no interrupted run's checkpoint in {self.root}; {way_out}")
        for folder in folders:
            if not _differences(folder, run):
                return folder
        needed = worded("examples and options", "file and flags")
        differing = ", ".join(_differences(folders[0], run))
        raise ValueError(f"{resume} needs the interrupted run's {needed}, but these differ: {differing}")


def _checkpoints_in(folder: Path) -> list[Path]:
    return [path for path in folder.glob("checkpoint-*") if path.name.removeprefix("checkpoint-").isdigit()]


def _read_run(folder: Path) -> dict[str, Any]:
    return json.loads((folder / RUN_FILE).read_bytes())


def _differences(folder: Path, run: Mapping[str, object]) -> list[str]:
    saved = _read_run(folder)
    return [name for name in run if saved.get(name) != run[name]]
