"""JSON Lines. A row is joined from pieces of JSON, which is several times as fast as encoding an object for each."""

import functools
import json
import math
from collections.abc import Iterable
from decimal import Decimal
from typing import Any, TextIO

from .block import ABSENT, Block, OutputColumns, cell_text

_encode = json.JSONEncoder().encode


def _json(value: Any) -> str:
    """A number keeps the digits that it was read with. JSON has no NaN, dates or bytes."""
    if value is None or isinstance(value, str | bool):
        return _encode(value)
    if isinstance(value, int | float | Decimal):
        return str(value) if isinstance(value, int) or math.isfinite(value) else "null"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_json, value))}]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_encode(key)}: {_json(item)}" for key, item in value.items()) + "}"
    return _encode(cell_text(value))


def write_json_lines(blocks: Iterable[Block], layout: OutputColumns, file: TextIO) -> None:
    start = functools.cache(lambda label: _encode(layout.described(max(label, 0)))[:-1] + ', "score": ')
    for block in blocks:
        columns = [
            ["" if cell is ABSENT else f"{key}: {_json(cell)}, " for cell in cells]
            for key, cells in ((_encode(name), cells) for name, cells in (block.inputs | block.own).items())
        ]
        labels, scores = block.labels.ravel().tolist(), block.scores.ravel().tolist()
        items = [f"{start(label)}{score}}}" for label, score in zip(labels, scores, strict=True)]
        spans = zip(range(0, len(items), layout.k), (block.labels >= 0).sum(1).tolist(), strict=True)
        ends = [f'"predictions": [{", ".join(items[first : first + count])}]}}\n' for first, count in spans]
        file.write("".join(map("".join, zip(["{"] * len(ends), *columns, ends, strict=True))))
