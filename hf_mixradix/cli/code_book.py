"""The flags that name a code book, and say how to read it."""

import functools
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

import click

from ..messages import flag
from ..tables.book_columns import BookOptions
from ..tables.columns import Columns
from ..tables.formats.detect import FORMATS
from ..tables.formats.source import Reading
from ..tables.label_file import LabelFile, read_label_file
from .options import INPUT_FILE, Command, parse_delimiter, parse_encoding, with_options

_PREFIX = "label_file_"
_READING_FIELDS = ("format", "encoding", "sheet", "header_row", "delimiter", "quotes", "skip_bad_rows")
_OTHER_INPUTS = ("train_files", "validation_files", "dataset")

_OPTIONS = [
    click.option(
        "--label-file",
        "label_files",
        type=INPUT_FILE,
        multiple=True,
        help="A code book: codes, their titles and maybe their parents. It can be repeated.",
    ),
    click.option("--label-file-code-column", multiple=True, help="Repeat it, from the top, if each level has one."),
    click.option("--label-file-text-column", multiple=True, help="Repeat it to join several."),
    click.option("--label-file-parent-column", help="Like those two: a name, or a number from 1."),
    click.option(
        "--label-file-number-from",
        type=click.IntRange(min=0),
        help="The codes are the numbers of the book's rows, starting at this one.",
    ),
    click.option(
        "--label-file-hierarchy",
        type=click.Choice(["codes", "none"]),
        help="Whether a code such as 71 is the heading of 711, or every code is a label. The default is inferred.",
    ),
    click.option("--label-sheet", "--label-file-sheet", "label_file_sheet", help="As --sheet, for the code book."),
    click.option("--label-file-format", type=click.Choice(FORMATS), metavar="FORMAT", help="As --format."),
    click.option("--label-file-encoding", callback=parse_encoding, help="The default is --encoding."),
    click.option("--label-file-header-row", type=click.IntRange(min=0), help="As --header-row."),
    click.option("--label-file-delimiter", callback=parse_delimiter, help="As --delimiter."),
    click.option("--label-file-quotes/--label-file-no-quotes", default=None, help="As --quotes."),
    click.option("--label-file-skip-bad-rows", is_flag=True, default=None, help="As --skip-bad-rows."),
]


class CodeBookFiles(NamedTuple):
    """A code book that is yet to be read."""

    paths: tuple[Path, ...]
    reading: Reading
    options: BookOptions

    def read(self, labels: Collection[str]) -> LabelFile:
        """Read it, for examples or a model with these labels."""
        return read_label_file(self.paths, self.reading, self.options, labels)


def code_book_options(command: Command) -> Command:
    """Add the code book's options, and hand them to the command as `code_book`. It goes below `table_options`."""

    @functools.wraps(command)
    def with_code_book(**flags: Any) -> None:
        paths = flags.pop("label_files")
        values = {name: flags.pop(_PREFIX + name) for name in (*_READING_FIELDS, *BookOptions._fields)}
        given = {name: value for name, value in values.items() if value not in (None, ())}
        _check_flags(paths, given.keys())

        defaults = {"encoding": flags["reading"].encoding}
        if not any(map(flags.get, _OTHER_INPUTS)):
            defaults = _as_book_settings(flags["columns"], flags["reading"])
        settings = defaults | given
        reading = Reading(**{name: settings.pop(name) for name in _READING_FIELDS if name in settings})
        code_book = CodeBookFiles(paths, reading, BookOptions(**settings)) if paths else None
        command(code_book=code_book, **flags)

    return with_options(with_code_book, _OPTIONS)


def _check_flags(paths: tuple[Path, ...], given: Collection[str]) -> None:
    if given and not paths:
        raise click.UsageError(f"{flag(_PREFIX + min(given))} describes a code book, so give --label-file too")
    for first, second in (("number_from", "code_column"), ("hierarchy", "parent_column")):
        if first in given and second in given:
            raise click.UsageError(f"give either {flag(_PREFIX + first)} or {flag(_PREFIX + second)}")


def _as_book_settings(columns: Columns, reading: Reading) -> dict[str, Any]:
    """Return the flags for input files as those of a code book, which they must mean if there is no other file."""
    settings = {name: getattr(reading, name) for name in _READING_FIELDS}
    settings["text_column"] = columns.asked["text"]
    if columns.asked["label"]:
        settings["code_column"] = [columns.asked["label"]]
    return settings
