"""Reading a text file's lines, and the two formats that need nothing more: one text a line, and fastText's."""

import itertools
import re
from collections.abc import Iterable, Iterator
from typing import TextIO

from ..columns import Columns
from .source import Record, Source

# Chosen by hand.
TOP_LINES = 200
"""A file's format and delimiter are detected from this many lines."""

MAX_LINE = 1_000_000
"""The limit on the characters of one line."""
FASTTEXT_PREFIX = "__label__"
BYTE_ORDER_MARK = "\ufeff"
_SEPARATORS = ",;|"
_BETWEEN_LABELS = re.compile(rf"(?<=[{_SEPARATORS}])(?={FASTTEXT_PREFIX})")


def checked_lines(file: TextIO, name: str) -> Iterator[str]:
    """Yield the lines with their endings. Raise on binary data, and on a line longer than `MAX_LINE`.

    A JSON array is often one line, so it may have any length. It is then yielded in pieces.
    """
    is_json_array = False
    previous = ""
    for number in itertools.count(1):
        line = file.readline(MAX_LINE + 1)
        # Python's csv module can end lines with CR CR LF on Windows, which `readline` takes for two endings.
        if line == "\r\n" and previous.endswith("\r"):
            line = file.readline(MAX_LINE + 1)
        previous = line
        if "\0" in line:
            raise UnicodeError(f"line {number} holds a zero byte")
        line = line.removeprefix(BYTE_ORDER_MARK)  # Concatenated files have one where each of them began.
        if number == 1:
            is_json_array = line.lstrip().startswith("[")
        if len(line) >= MAX_LINE and not is_json_array and not line.endswith(("\n", "\r")):
            raise ValueError(f"{name}, line {number} is past the limit of {MAX_LINE:,} characters")
        if not line:
            return
        yield line


def peek_lines(lines: Iterator[str]) -> tuple[list[str], Iterator[str]]:
    """Return the first `TOP_LINES` lines, and an iterator over all the lines, those included."""
    top = list(itertools.islice(lines, TOP_LINES))
    return top, itertools.chain(top, lines)


def read_texts(lines: Iterable[str], columns: Columns, name: str) -> Source:
    """Read one unlabelled text from each line."""
    if columns.needs_labels:
        raise ValueError(f"{name} is read as one text a line, so it has no labels; pass another --format")
    records = ((number, [line.rstrip("\r\n")], ()) for number, line in enumerate(lines, 1))
    return Source(records, "line", "one text a line")


def read_fasttext(lines: Iterable[str], columns: Columns) -> Source:
    """Read lines such as `__label__cook head chef`. Labels may be anywhere among the words."""
    return Source(_fasttext_records(lines, columns.needs_labels), "line", "fastText's format")


def _fasttext_records(lines: Iterable[str], is_labelled: bool) -> Iterator[Record]:
    for number, line in enumerate(lines, 1):
        words = _BETWEEN_LABELS.sub(" ", line).split()
        text = " ".join(word for word in words if not word.startswith(FASTTEXT_PREFIX))
        if not is_labelled:
            yield number, [text], ()
        elif words:
            yield number, [text, _fasttext_label(words)], ()
        else:
            yield number, None, ()


def _fasttext_label(words: list[str]) -> str | list[str]:
    """Return a line's label cell. It is a list only for several labels, since a list makes the table multi-label."""
    marked = [word.removeprefix(FASTTEXT_PREFIX) for word in words if word.startswith(FASTTEXT_PREFIX)]
    # A separator after a label is no part of it, unless it is the whole label, as a punctuation model's may be.
    labels = [label.rstrip(_SEPARATORS) or label for label in marked]
    distinct = list(dict.fromkeys(labels))
    if len(distinct) > 1:
        return distinct
    return distinct[0] if distinct else ""
