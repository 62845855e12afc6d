"""A file's lines, and the two formats that need no more: one text a line, and fastText's."""

import itertools
from collections.abc import Iterable, Iterator
from typing import TextIO

from ..columns import Columns
from .source import Record, Source

MAX_LINE = 1_000_000
"""Characters."""
TOP_LINES = 200
"""A file's format and delimiter are told from this many."""
LABEL_MARK = "__label__"


def checked_lines(file: TextIO, name: str) -> Iterator[str]:
    """Yield the lines with their ends. A JSON array, which is often one line, may be of any length."""
    is_array, previous = False, ""
    for number in itertools.count(1):
        line = file.readline(MAX_LINE + 1)
        if line == "\r\n" and previous.endswith("\r"):  # CR CR LF, which Python's csv can write on Windows, is one end.
            line = file.readline(MAX_LINE + 1)
        previous = line
        if "\0" in line:
            raise UnicodeError(f"line {number} holds a zero byte")
        line = line.removeprefix("\ufeff")  # Files that were joined have one where each began.
        if number == 1:
            is_array = line.lstrip().startswith("[")
        if len(line) >= MAX_LINE and not is_array and not line.endswith(("\n", "\r")):
            raise ValueError(f"{name}, line {number} is past the limit of {MAX_LINE:,} characters")
        if not line:
            return
        yield line


def read_texts(lines: Iterable[str], columns: Columns, name: str) -> Source:
    if "label" in columns.asked:
        raise ValueError(f"{name} is read as one text a line, so it has no labels; pass another --format")
    records = ((number, [line.rstrip("\r\n")], ()) for number, line in enumerate(lines, 1))
    return Source(records, "line", "one text a line")


def read_fasttext(lines: Iterable[str], columns: Columns) -> Source:
    def record(number: int, line: str) -> Record:
        words = line.split()
        text = " ".join(word for word in words if not word.startswith(LABEL_MARK))
        labels = [*dict.fromkeys(word.removeprefix(LABEL_MARK) for word in words if word.startswith(LABEL_MARK))]
        if "label" not in columns.asked:
            return number, [text], ()
        return number, [text, labels if len(labels) > 1 else "".join(labels)] if words else None, ()

    return Source(itertools.starmap(record, enumerate(lines, 1)), "line", "fastText's format")
