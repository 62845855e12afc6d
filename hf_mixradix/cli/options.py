"""The options that several commands share, and those of `train` that the recipe declares."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click

from ..messages import flag
from ..recipe.options import OPTION_SPECS, FitOptions, OptionSpec
from ..tables.columns import Columns
from ..tables.formats.detect import FORMATS
from ..tables.formats.source import Reading

INPUT = click.Path(exists=True, allow_dash=True, path_type=Path)
INPUT_FILE = click.Path(exists=True, dir_okay=False, allow_dash=True, path_type=Path)
OUTPUT_FILE = click.Path(dir_okay=False, path_type=Path)
OUTPUT_FOLDER = click.Path(file_okay=False, path_type=Path)
POSITIVE = click.IntRange(min=1)
FRACTION = click.FloatRange(0, 1, min_open=True, max_open=True)

INPUT_HELP = "A table or a text file (see --format), - for standard input, or a folder of images. It can be repeated."
COLUMN_HELP = "A name, or a number from 1 if there is no header. The default is found by its name."
TAB_SPELLINGS = ("tab", r"\t")

Command = Callable[..., None]
Decorator = Callable[[Command], Command]

overwrite_option = click.option("--overwrite", is_flag=True, help="Replace what is already there.")
output_dir_option = click.option("--output-dir", type=OUTPUT_FOLDER, required=True)


def files_option(name: str, help: str, required: bool = False, path_type: click.Path = INPUT) -> Decorator:
    """Add `--NAME-file`, which can be repeated, and hand its paths to the command as `NAME_files`."""
    return click.option(f"--{name}-file", f"{name}_files", type=path_type, multiple=True, required=required, help=help)


def with_options(command: Command, options: Sequence[Decorator]) -> Command:
    """Decorate a command so that its help lists the options in this order."""
    for option in reversed(options):
        command = option(command)
    return command


def parse_encoding(_context: click.Context, _option: click.Parameter, name: str | None) -> str | None:
    if name is None:
        return None
    try:
        "".encode(name)
    except LookupError:
        raise click.BadParameter(f"{name!r} is unknown; use a Python codec, such as cp1252 or utf-16") from None
    return name


def parse_delimiter(_context: click.Context, _option: click.Parameter, mark: str | None) -> str | None:
    if mark in TAB_SPELLINGS:
        return "\t"
    if mark is not None and (len(mark) != 1 or mark in '"\r\n'):
        raise click.BadParameter(f"{mark!r} cannot separate cells; give one character, or the word tab")
    return mark


def _label_separator(_context: click.Context, _option: click.Parameter, mark: str | None) -> str | None:
    if mark == "":
        raise click.BadParameter("it is empty; give what stands between two labels, such as ';'")
    if mark in TAB_SPELLINGS:
        return "\t"
    return "\n" if mark == r"\n" else mark


_TEXT_OPTIONS = [click.option("--text-column", multiple=True, help=f"{COLUMN_HELP} Repeat it to join several.")]
_LABEL_OPTIONS = [
    click.option("--label-column", help=COLUMN_HELP),
    click.option("--label-separator", callback=_label_separator, help="Between the labels in one cell, such as ';'."),
    click.option("--whole-labels", is_flag=True, help="Each label cell is one label, even if it looks like a list."),
]
_FORMAT_OPTIONS = [
    click.option("--format", type=click.Choice(FORMATS), help="The default follows the file's name or first lines."),
    click.option("--encoding", default=Reading.encoding, callback=parse_encoding, help="Such as cp1252 or utf-16."),
    click.option("--sheet", help="Of a workbook that has several tables."),
    click.option("--header-row", type=click.IntRange(min=0), help="The header's line or row, or 0 for none."),
    click.option("--delimiter", callback=parse_delimiter, help="Between cells: a character, or tab."),
    click.option("--quotes/--no-quotes", default=None, help="Whether quotation marks enclose cells."),
    click.option("--skip-bad-rows", is_flag=True, help="List the rows that cannot be used, and go on."),
]


def table_options(labelled: bool) -> Decorator:
    """Add the options for input files, and hand them to the command as `columns` and `reading`."""

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def with_table_options(**flags: Any) -> None:
            asked = {"text": flags.pop("text_column")}
            if labelled:
                asked["label"] = flags.pop("label_column")
            if flags.pop("whole_labels", False):
                if flags["label_separator"]:
                    raise click.UsageError("give either --label-separator or --whole-labels")
                flags["multi_label"] = False
            reading = Reading(**{field.name: flags.pop(field.name, None) for field in dataclasses.fields(Reading)})
            command(columns=Columns(asked), reading=reading, **flags)

        label_options = _LABEL_OPTIONS if labelled else []
        return with_options(with_table_options, [*_TEXT_OPTIONS, *label_options, *_FORMAT_OPTIONS])

    return decorate


def fit_options(command: Command) -> Command:
    """Add a flag for each of `fit`'s options, and hand them to the command as `options`."""

    @functools.wraps(command)
    def with_fit_options(**flags: Any) -> None:
        keywords = {name: flags.pop(name) for name in OPTION_SPECS}
        try:
            options = FitOptions(**keywords)
        except ValueError as error:
            raise click.UsageError(str(error)) from error
        command(options=options, **flags)

    return with_options(with_fit_options, [_fit_flag(name, spec) for name, spec in OPTION_SPECS.items()])


def _fit_flag(name: str, spec: OptionSpec) -> Decorator:
    default = getattr(FitOptions, name)
    if spec.value_type is not bool:
        return click.option(flag(name), type=_click_type(spec), default=default, help=spec.help)
    if default is None:
        return click.option(f"{flag(name)}/{flag(f'no_{name}')}", default=None, help=spec.help)
    return click.option(flag(name), is_flag=True, help=spec.help)


def _click_type(spec: OptionSpec) -> click.ParamType:
    if spec.choices:
        return click.Choice(spec.choices)
    if spec.value_type is str:
        return click.STRING
    number_range = click.IntRange if spec.value_type is int else click.FloatRange
    return number_range(spec.minimum, spec.maximum, min_open=spec.excludes_minimum)
