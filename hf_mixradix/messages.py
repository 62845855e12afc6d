"""Telling the user what the command chose."""

import os
import sys
from typing import Any

import click


def say(message: str) -> None:
    """Print to standard error, which keeps standard output for results; of several processes, only the first does."""
    if is_first():
        click.echo(message, err=True)


def progress(unit: str, total: int | None = None, title: str | None = None) -> Any:
    """Return a bar, which shows only on a terminal."""
    from tqdm import tqdm

    return tqdm(desc=title, total=total, unit=unit, disable=not shows_bars(), leave=False)


def shows_bars() -> bool:
    return is_first() and sys.stderr.isatty()


def is_first() -> bool:
    return os.environ.get("RANK", "0") == "0"
