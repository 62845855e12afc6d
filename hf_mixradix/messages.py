"""Telling the user what was chosen, through `logging`, and in the user's own terms.

The library logs at the INFO level, and names options as Python keywords. Inside `command_line_messages`, the same
messages go to standard error, and name options as flags.
"""

import contextlib
import logging
import os
import sys
from collections.abc import Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tqdm import tqdm

logger = logging.getLogger(__name__)

_on_command_line = ContextVar("on_command_line", default=False)


def say(message: str) -> None:
    """Log what was read or chosen. Of several processes, only the first does."""
    if is_main_process():
        logger.info(message)


def warn(message: str) -> None:
    """Like `say`, for what a Python user must see without having set up logging."""
    if is_main_process():
        logger.warning(message)


@contextlib.contextmanager
def command_line_messages() -> Iterator[None]:
    """Show messages on standard error, which keeps standard output for results, and name options as flags."""
    handler = logging.StreamHandler(sys.stderr)
    with contextlib.ExitStack() as restore:
        restore.callback(logger.removeHandler, handler)
        restore.callback(logger.setLevel, logger.level)
        restore.callback(setattr, logger, "propagate", logger.propagate)
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
        logger.propagate = False  # A handler on the root logger would show each message again.
        restore.callback(_on_command_line.reset, _on_command_line.set(True))
        yield


def worded(python: str, command: str) -> str:
    """Return the one of two wordings that suits the caller."""
    return command if _on_command_line.get() else python


def flag(keyword: str) -> str:
    return "--" + keyword.replace("_", "-")


def option_name(keyword: str) -> str:
    """Return `batch_size` to a Python caller, and `--batch-size` to the command's user."""
    return worded(keyword, flag(keyword))


def progress(unit: str, total: int | None = None, title: str | None = None) -> "tqdm":
    """Return a progress bar, which shows only on a terminal."""
    from tqdm import tqdm

    return tqdm(desc=title, total=total, unit=unit, disable=not shows_bars(), leave=False)


def shows_bars() -> bool:
    return is_main_process() and sys.stderr.isatty()


def is_main_process() -> bool:
    return os.environ.get("RANK", "0") == "0"
