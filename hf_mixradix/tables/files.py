"""Writing output files safely: never over the user's data, and never half finished."""

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import FrameType
from typing import TextIO

SIGNAL_EXIT_BASE = 128
"""A shell reports a process that a signal ended with this plus the signal's number."""


def check_free(path: Path, overwrite: bool, way_out: str = "") -> None:
    """Refuse to write over a file, or into a folder that is not empty. `way_out` ends the error message."""
    if overwrite:
        return
    is_in_use = any(path.iterdir()) if path.is_dir() else path.exists()
    if is_in_use:
        raise ValueError(f"{path} is already in use; choose another, or pass --overwrite{way_out}")


def check_output(output: Path | None, sources: Iterable[Path], overwrite: bool) -> None:
    """Refuse an output path that is in use, and, even with `overwrite`, one that is an input file."""
    if output is None:
        return
    if output.exists() and any(source.exists() and output.samefile(source) for source in sources):
        raise ValueError(f"{output} is the input file, which would be lost; choose another output")
    check_free(output, overwrite)


@contextlib.contextmanager
def cleaning_up_on_sigterm() -> Iterator[None]:
    """Make SIGTERM run `finally` blocks, as Ctrl-C does."""
    if threading.current_thread() is not threading.main_thread():  # Only the main thread can handle signals.
        yield
        return
    previous_handler = signal.signal(signal.SIGTERM, _exit_on_signal)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


def _exit_on_signal(number: int, frame: FrameType | None) -> None:
    sys.exit(SIGNAL_EXIT_BASE + number)


@contextlib.contextmanager
def replacing_path(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which is renamed to `path` if the block succeeds and deleted if it fails."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[TextIO]:
    """Like `replacing_path`, but yield the temporary file, open for UTF-8 text."""
    with replacing_path(path) as partial, partial.open("w", encoding="utf-8", newline="") as file:
        yield file
