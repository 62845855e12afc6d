"""Starting and ending quickly, when the command has a process to itself.

Importing torch and Transformers makes about a million objects that live to the end. Looking for garbage among them
as they come, and again at exit, is nearly half of the time of a short run.
"""

import atexit
import contextlib
import gc
import os
import sys
from collections.abc import Iterator

import click


class OwnProcess:
    """The `obj` of a click context whose command may change the garbage collector, since no other program runs."""

    succeeded = False

    def prepare_exit(self) -> None:
        if self.succeeded:
            gc.freeze()
            _silence_standard_error()
        else:
            gc.unfreeze()  # What a failure left half done must be collected, so that it cleans up.


def run_in_own_process(command: click.Command, name: str) -> None:
    """Run the command on the process's arguments, and exit."""
    process = OwnProcess()
    atexit.register(process.prepare_exit)  # Handlers run last to first, so those of later imports run before it.
    try:
        command(prog_name=name, obj=process)
    except SystemExit as end:
        process.succeeded = not end.code
        raise


def _silence_standard_error() -> None:
    """Triton's bindings list each of their objects that was never collected as a leak, after Python has ended."""
    sys.stdout.flush()
    sys.stderr.flush()
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())


@contextlib.contextmanager
def loading() -> Iterator[None]:
    """Surround the imports and the loading of a model, whose objects the collector then never looks at."""
    if click.get_current_context().find_object(OwnProcess) is None:
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
