"""What surrounds every command: checking its flags, showing messages, and turning errors into one line."""

import click

from ..messages import command_line_messages, warn
from ..tables.files import cleaning_up_on_sigterm

_CLICKS_OWN = (BrokenPipeError, click.ClickException, click.Abort, click.exceptions.Exit)
_SELF_EXPLAINING = (ValueError, OSError, ImportError)


class _Command(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Check that each option that takes one value got one, since click would silently keep the last."""
        words = list(args)  # Parsing consumes them.
        remaining = super().parse_args(ctx, args)

        options = [param for param in self.params if isinstance(param, click.Option)]
        repeatable = click.Command(None, params=list(map(_repeatable, options)), add_help_option=False)
        values = repeatable.make_context(None, words, resilient_parsing=True).params
        for option in options:
            given = list(dict.fromkeys(values.get(str(option.name)) or ()))
            if len(given) > 1 and not option.multiple:
                _report_repeated(option, given, ctx.params[str(option.name)])
        return remaining


def _report_repeated(option: click.Option, given: list[object], used: object) -> None:
    """A later number or switch overrides a script's own. Of two names, such as columns, both are probably wanted."""
    name = " / ".join([option.opts[0], *option.secondary_opts])
    problem = f"{name} is given as {' and as '.join(map(repr, given))}, but takes one value"
    if not isinstance(used, int | float):
        raise click.UsageError(f"{problem}; keep one")
    warn(f"{problem}; using {used}.")


def _repeatable(option: click.Option) -> click.Option:
    """Return an option of the same spelling, which collects every value that it is given."""
    spellings = [f"{option.opts[0]}/{option.secondary_opts[0]}"] if option.secondary_opts else option.opts
    return click.Option([*spellings, str(option.name)], is_flag=option.is_flag or None, multiple=True)


class CommandGroup(click.Group):
    command_class = _Command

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
