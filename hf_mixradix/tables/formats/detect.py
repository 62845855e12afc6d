"""Opening a file or standard input, and choosing its reader."""

import contextlib
import gzip
import io
import itertools
import re
import zlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from ..columns import Columns
from .arrow import read_parquet
from .delimited import headers, read_delimited
from .images import read_images
from .lines import LABEL_MARK, TOP_LINES, checked_lines, read_fasttext, read_texts
from .objects import read_json
from .source import Reading, Source
from .workbook import read_workbook

FORMATS = ("csv", "tsv", "json", "parquet", "xlsx", "lines", "fasttext")
SUFFIXES = {f".{name}": name for name in FORMATS[:5]} | {".jsonl": "json", ".ndjson": "json"}
STARTS = {"parquet": b"PAR1\x15", "xlsx": b"PK\x03\x04"}
GZIP_START = b"\x1f\x8b"


@contextlib.contextmanager
def open_source(path: Path, columns: Columns, reading: Reading, name: str) -> Iterator[Source]:
    if path.is_dir():
        yield read_images(path, columns)
        return
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    try:
        with contextlib.ExitStack() as stack:
            file: Any = io.BufferedReader(stack.enter_context(click.open_file(path, "rb")))
            stack.callback(file.detach)  # It would close standard input.
            is_zipped = file.peek(2).startswith(GZIP_START)
            file = gzip.GzipFile(fileobj=file) if is_zipped else file
            binary = next((kind for kind, start in STARTS.items() if file.peek(len(start)).startswith(start)), None)
            reading = replace(reading, format=reading.format or binary or SUFFIXES.get(suffix))
            if reading.format in ("parquet", "xlsx"):
                file = file if file.seekable() and not is_zipped else io.BytesIO(file.read())
            if reading.format == "parquet":
                yield read_parquet(file, columns, name)
            elif reading.format == "xlsx":
                yield read_workbook(file, columns, reading, name)
            else:
                text = io.TextIOWrapper(file, reading.encoding, newline="")
                stack.callback(text.detach)
                yield _read_text(checked_lines(text, name), columns, reading, name)
    except UnicodeError as error:
        advice = "save it as UTF-8, or name its encoding, such as --encoding cp1252 or --encoding utf-16"
        if reading.format is None:
            advice += ". If it is no text file, save it as xlsx, Parquet or CSV, or pass --format"
        raise ValueError(f"{name} is not {reading.encoding} text ({error}); {advice}") from error
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"{name} cannot be read, as it is cut short or damaged: {error}") from error


def _read_text(lines: Iterator[str], columns: Columns, reading: Reading, name: str) -> Source:
    top = list(itertools.islice(lines, TOP_LINES))
    lines, kind = itertools.chain(top, lines), reading.format or _format_of(top, columns, reading, name)
    if kind == "json":
        return read_json(lines, columns, name)
    if kind == "fasttext":
        return read_fasttext(lines, columns)
    if kind == "lines":
        return read_texts(lines, columns, name)
    return read_delimited(lines, columns, replace(reading, format=kind), name)


def _format_of(top: list[str], columns: Columns, reading: Reading, name: str) -> str:
    """Return the format of text whose name gives none."""
    filled = [line for line in top if line.strip()]
    if re.match(r'\s*(\{\s*"|\[\s*[{"])', "".join(filled[:2])):
        return "json"
    if filled and any(word.startswith(LABEL_MARK) for word in filled[0].split()):
        return "fasttext"
    if "label" in columns.asked or columns.given or reading.delimiter or reading.header_row:
        return "tsv"
    delimiter, (number, header) = next(iter(headers(top, columns, reading).items()), (",", (0, [])))
    # Among plain lines a lone word such as "title" is just another text, unless it is the first.
    named = columns.roles_named(header) if len(header) > 1 or not "".join(top[: number - 1]).strip() else 0
    splits = [delimiter in line for line in top[number:] if line.strip()]
    is_even = len(header) == 1 or 2 * sum(splits) > len(splits) or not splits
    if is_even and (named == 2 or (named and columns.roles_named(header, usual=False))):
        return "tsv"
    if named or (filled and all("\t" in line.strip() for line in filled)):
        raise ValueError(f"{name} could be a table or one text a line; pass --format csv or --format lines")
    return "lines"
