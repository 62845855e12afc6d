"""What surrounds every command: showing the library's messages, and turning its errors into one line."""

import click

from ..messages import command_line_messages
from ..tables.files import cleaning_up_on_sigterm

_CLICKS_OWN = (BrokenPipeError, click.ClickException, click.Abort, click.exceptions.Exit)
_SELF_EXPLAINING = (ValueError, OSError, ImportError)


class CommandGroup(click.Group):
    def invoke(self, ctx: click.Context) -> object:
        try:
            with command_line_messages(), cleaning_up_on_sigterm():
                return super().invoke(ctx)
        except _CLICKS_OWN:
            raise
        except Exception as error:
            if ctx.params["traceback"]:
                raise
            raise click.ClickException(_message(error)) from error


def _message(error: Exception) -> str:
    if isinstance(error, _SELF_EXPLAINING):
        return str(error)
    # Libraries have their own types for a damaged file or a full disk, and torch.save names neither.
    message = f"{error} ({type(error).__name__}; `hf-mixradix --traceback` shows where)"
    if "inline_container" in str(error):
        return f"a checkpoint could not be written or read; is the disk full? {message}"
    return message
