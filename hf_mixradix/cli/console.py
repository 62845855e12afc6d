"""Telling the user what the command chose."""

import os

import click


def say(message: str) -> None:
    """Print to standard error, which keeps standard output for results; of several processes, only the first does."""
    if os.environ.get("RANK", "0") == "0":
        click.echo(message, err=True)
