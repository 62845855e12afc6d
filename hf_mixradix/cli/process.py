"""Starting and ending quickly, when the command is the whole process.

Importing torch and Transformers makes about a million objects that live to the end. Looking for garbage among them
as they come, and taking them apart at exit, is nearly half of the time of a short run.
"""

import atexit
import contextlib
import gc
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import click


def is_whole_process() -> bool:
    """Whether Python was started to run the command, and not another program that calls it."""
    script = Path(getattr(sys.modules["__main__"], "__file__", None) or "")
    return script.name == "hf-mixradix" or script.parts[-2:] in (
        ("hf_mixradix", "__main__.py"),
        ("hf-mixradix.exe", "__main__.py"),
    )


@dataclass
class Process:
    """The `obj` of a click context whose command has a process to itself."""

    succeeded: bool = False

    def leave(self) -> None:
        if self.succeeded:
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(0)
        gc.unfreeze()


@contextlib.contextmanager
def loading() -> Iterator[None]:
    """Surround the imports and the loading of a model."""
    process = click.get_current_context().find_object(Process)
    if process is None:
        yield
        return
    atexit.register(process.leave)  # Handlers run last to first, so those of the libraries all run before it.
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
