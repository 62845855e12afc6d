"""Writing JSON Lines. A line is joined from fragments of JSON, which is several times as fast as encoding an object."""

import functools
import json
import math
from collections.abc import Callable, Iterable, Sequence
from decimal import Decimal
from typing import TextIO

from .block import ABSENT, Block, OutputColumns, cell_text

_encode = json.JSONEncoder().encode


def write_json_lines(blocks: Iterable[Block], columns: OutputColumns, file: TextIO) -> None:
    @functools.cache
    def prediction_start(label: int) -> str:
        """Return a prediction up to its score, as in `{"label": "a", "score": `."""
        if label < 0:  # Padding, which is never written.
            return ""
        unclosed = _encode(columns.describe_label(label)).removesuffix("}")
        return f'{unclosed}, "score": '

    for block in blocks:
        openings = ["{"] * len(block.labels)
        members = [_members(name, cells) for name, cells in block.plain_columns().items()]
        if columns.k:
            endings = _endings(block, columns.k, prediction_start)
        else:
            endings = [member.removesuffix(", ") + "}\n" for member in members.pop()]
        lines = map("".join, zip(openings, *members, endings, strict=True))
        file.write("".join(lines))


def _members(name: str, cells: Sequence[object]) -> list[str]:
    """Return one column's `"name": value, ` for each row."""
    key = _encode(name)
    return ["" if cell is ABSENT else f"{key}: {_to_json(cell)}, " for cell in cells]


def _endings(block: Block, k: int, prediction_start: Callable[[int], str]) -> list[str]:
    """Return each row's `"predictions": [...]`, with the closing brace and the newline."""
    labels = block.labels.ravel().tolist()
    scores = block.scores.ravel().tolist()
    predictions = [f"{prediction_start(label)}{score}}}" for label, score in zip(labels, scores, strict=True)]

    starts = range(0, len(predictions), k)
    counts = (block.labels >= 0).sum(axis=1).tolist()
    return [
        f'"predictions": [{", ".join(predictions[start : start + count])}]}}\n'
        for start, count in zip(starts, counts, strict=True)
    ]


def _to_json(value: object) -> str:
    """Encode a cell. A number keeps the digits that it was read with. NaN becomes null, and dates and bytes text."""
    if value is None or isinstance(value, str | bool):
        return _encode(value)
    if isinstance(value, int):
        return str(value)
    if isinstance(value, float | Decimal):
        return str(value) if math.isfinite(value) else "null"
    if isinstance(value, list | tuple):
        items = ", ".join(map(_to_json, value))
        return f"[{items}]"
    if isinstance(value, dict):
        members = ", ".join(f"{_encode(key)}: {_to_json(item)}" for key, item in value.items())
        return f"{{{members}}}"
    return _encode(cell_text(value))
