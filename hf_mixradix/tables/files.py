"""Writing outputs so that nothing of the user's is lost."""

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO


def check_free(path: Path, overwrite: bool, way_out: str = "") -> None:
    """Refuse to write over a file, or into a folder that holds anything."""
    if not overwrite and (any(path.iterdir()) if path.is_dir() else path.exists()):
        raise ValueError(f"{path} is already in use; choose another, or pass --overwrite{way_out}")


def check_output(output: Path | None, source: Path, overwrite: bool) -> None:
    if output and output.exists() and source.exists() and output.samefile(source):
        raise ValueError(f"{output} is the input file, which would be lost; choose another output")
    if output:
        check_free(output, overwrite)


@contextlib.contextmanager
def cleaning_up_on_sigterm() -> Iterator[None]:
    """Make SIGTERM run `finally` blocks, as Ctrl-C does."""
    if threading.current_thread() is not threading.main_thread():  # Only that one can handle signals.
        yield
        return
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


@contextlib.contextmanager
def replacing_path(path: Path) -> Iterator[Path]:
    """Give a path to write to. That file takes the place of `path` only once it is complete."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[TextIO]:
    with replacing_path(path) as partial, partial.open("w", encoding="utf-8", newline="") as file:
        yield file
