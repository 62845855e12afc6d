"""Opening a file or standard input, detecting its format, and choosing its reader."""

import contextlib
import gzip
import io
import re
import sys
import zlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import cast

from ...messages import say
from ..columns import Columns
from .arrow import read_parquet
from .delimited import HeaderGuess, guess_header, read_delimited
from .images import read_images
from .lines import FASTTEXT_PREFIX, checked_lines, peek_lines, read_fasttext, read_texts
from .objects import read_json
from .source import Reading, Source
from .workbook import read_workbook

FORMATS = ("csv", "tsv", "json", "parquet", "xlsx", "lines", "fasttext")
FORMATS_BY_SUFFIX = {
    ".csv": "csv",
    ".tsv": "tsv",
    ".json": "json",
    ".jsonl": "json",
    ".ndjson": "json",
    ".parquet": "parquet",
    ".xlsx": "xlsx",
}
MAGIC_BYTES = {"parquet": b"PAR1\x15", "xlsx": b"PK\x03\x04"}
GZIP_MAGIC_BYTES = b"\x1f\x8b"
_FORMATS_BY_OPTION = {
    "sheet": ("xlsx",),
    "header_row": ("csv", "tsv", "xlsx"),
    "delimiter": ("csv", "tsv"),
    "quotes": ("csv", "tsv"),
}
_JSON_START = re.compile(r'\s*(\{\s*"|\[\s*[{"])')

_Stream = io.BufferedReader | gzip.GzipFile


def is_standard_input(path: Path) -> bool:
    return str(path) == "-"


@contextlib.contextmanager
def open_source(path: Path, columns: Columns, reading: Reading, name: str) -> Iterator[Source]:
    """Open a table of any format. Records are read lazily, so errors in the `with` block get clear messages too.

    Args:
        path: A file, which may be gzipped; a folder of images; or `-` for standard input.
        name: What messages call it.
    """
    if path.is_dir():
        yield read_images(path, columns)
        return
    try:
        with _open_bytes(path) as stream:
            if not reading.format:
                reading = replace(reading, format=_format_from_bytes_or_suffix(stream, path))
            if reading.format in MAGIC_BYTES and not stream.peek(1):
                raise ValueError(f"{name} is empty")
            if reading.format == "parquet":
                _say_unused_options(columns, reading, name)
                yield read_parquet(_seekable(stream), columns, name)
            elif reading.format == "xlsx":
                _say_unused_options(columns, reading, name)
                yield read_workbook(_seekable(stream), columns, reading, name)
            else:
                with _decoding(stream, reading.encoding) as text:
                    yield _read_text(checked_lines(text, name), columns, reading, name)
    except UnicodeError as error:
        advice = "save it as UTF-8, or name its encoding, such as --encoding cp1252 or --encoding utf-16"
        if reading.format is None:
            advice += ". If it is no text file, save it as xlsx, Parquet or CSV, or pass --format"
        raise ValueError(f"{name} is not {reading.encoding} text ({error}); {advice}") from error
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"{name} cannot be read, as it is cut short or damaged: {error}") from error


@contextlib.contextmanager
def _open_bytes(path: Path) -> Iterator[_Stream]:
    """Yield a stream that has `peek`, decompressed if it is gzip. Standard input is left open afterwards."""
    with contextlib.ExitStack() as stack:
        file = sys.stdin.buffer if is_standard_input(path) else stack.enter_context(path.open("rb"))
        # A buffer of our own has `peek` whatever `sys.stdin` is, and fills up even if a pipe gives a byte at a time.
        buffered: io.BufferedReader = io.BufferedReader(cast(io.RawIOBase, file))
        stack.callback(buffered.detach)  # Otherwise it would close standard input.
        if _starts_with(buffered, GZIP_MAGIC_BYTES):
            yield gzip.GzipFile(fileobj=buffered)
        else:
            yield buffered


@contextlib.contextmanager
def _decoding(stream: _Stream, encoding: str) -> Iterator[io.TextIOWrapper]:
    """Yield the stream as text with its line endings unchanged, and leave it open afterwards."""
    text = io.TextIOWrapper(stream, encoding, newline="")
    try:
        yield text
    finally:
        text.detach()


def _starts_with(stream: _Stream, prefix: bytes) -> bool:
    return stream.peek(len(prefix)).startswith(prefix)


def _seekable(stream: _Stream) -> io.BufferedReader | io.BytesIO:
    """Parquet and xlsx need random access, so a pipe or a gzip stream is read into memory."""
    if isinstance(stream, io.BufferedReader) and stream.seekable():
        return stream
    return io.BytesIO(stream.read())


def _format_from_bytes_or_suffix(stream: _Stream, path: Path) -> str | None:
    for file_format, magic_bytes in MAGIC_BYTES.items():
        if _starts_with(stream, magic_bytes):
            return file_format
    uncompressed_name = path.name.lower().removesuffix(".gz")
    return FORMATS_BY_SUFFIX.get(Path(uncompressed_name).suffix)


def _read_text(lines: Iterator[str], columns: Columns, reading: Reading, name: str) -> Source:
    top, lines = peek_lines(lines)
    if not reading.format:
        reading = replace(reading, format=_format_from_lines(top, columns, reading, name))
    _say_unused_options(columns, reading, name)
    if reading.format == "json":
        return read_json(lines, columns, name)
    if reading.format == "fasttext":
        return read_fasttext(lines, columns)
    if reading.format == "lines":
        return read_texts(lines, columns, name)
    return read_delimited(lines, columns, reading, name)


def _say_unused_options(columns: Columns, reading: Reading, name: str) -> None:
    """Say which options mean nothing for this file's format. That is no error, as they may be meant for another."""
    unused = [
        option.replace("_", " ")
        for option, formats in _FORMATS_BY_OPTION.items()
        if getattr(reading, option) is not None and reading.format not in formats
    ]
    if columns.given and reading.format in ("lines", "fasttext"):
        unused.append("columns")
    if unused:
        say(f"{name} is read as {reading.format}, so what you gave for the {' and the '.join(unused)} is not used.")


def _format_from_lines(top: list[str], columns: Columns, reading: Reading, name: str) -> str:
    """Return a text file's format from its first lines. "tsv" stands for any table, since the delimiter is detected."""
    filled = [line for line in top if line.strip()]
    if _JSON_START.match("".join(filled[:2])):
        return "json"
    if filled and any(word.startswith(FASTTEXT_PREFIX) for word in filled[0].split()):
        return "fasttext"
    if reading.delimiter or reading.header_row:
        return "tsv"
    if columns.is_list(filled):
        return "lines"
    if "label" in columns.asked or columns.given:
        return "tsv"

    header = guess_header(top, columns, reading)
    num_roles = _count_header_roles(header, top, columns)
    has_exact_name = columns.count_roles(header.cells, guess=False) > 0
    is_clear_header = num_roles == 2 or (num_roles == 1 and has_exact_name)
    if is_clear_header and _rows_match_header(header, top):
        return "tsv"

    all_have_tabs = bool(filled) and all("\t" in line.strip() for line in filled)
    if num_roles or all_have_tabs:
        raise ValueError(f"{name} could be a table or one text a line; pass --format csv or --format lines")
    return "lines"


def _count_header_roles(header: HeaderGuess, top: list[str], columns: Columns) -> int:
    # Among plain lines, a lone word such as "title" is just another text, unless it is the first.
    has_text_above = any(line.strip() for line in top[: header.line_number - 1])
    if len(header.cells) <= 1 and has_text_above:
        return 0
    return columns.count_roles(header.cells)


def _rows_match_header(header: HeaderGuess, top: list[str]) -> bool:
    """Whether most lines below a header of several columns contain its delimiter."""
    below = [line for line in top[header.line_number :] if line.strip()]
    if len(header.cells) == 1 or not below:
        return True
    delimited = [line for line in below if header.delimiter in line]
    return len(delimited) > len(below) / 2
