"""JSON Lines, and JSON arrays."""

import itertools
import json
from collections.abc import Iterable, Iterator
from typing import Any

from ..columns import Columns, folded
from .source import Fault, Number, Record, Source, chosen

TOP_OBJECTS = 50
SHAPE = "JSON must have one object on each line, or be one array of objects"
SHAPE += " (pandas writes these with orient='records'; for plain text, pass --format lines)"
_decode = json.JSONDecoder(parse_float=Number, parse_constant=lambda _: None).decode


def _parsed(line: str) -> Any:
    try:
        return _decode(line)
    except (ValueError, RecursionError):
        return Fault(f"is not JSON; {SHAPE}")


def read_json(lines: Iterator[str], columns: Columns, name: str) -> Source:
    filled = ((number, line) for number, line in enumerate(lines, 1) if line.strip())
    if (first := next(filled, None)) is None:
        raise ValueError(f"{name} is empty")
    if not first[1].lstrip().startswith("["):
        values = ((number, _parsed(line)) for number, line in itertools.chain([first], filled))
        return _read_objects(values, columns, name, "line", "JSON Lines")
    try:
        array = _decode("\n" * (first[0] - 1) + first[1] + "".join(lines))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{name} cannot be read ({error}); {SHAPE}") from error
    return _read_objects(enumerate(array, 1), columns, name, "item", "a JSON array")


def _read_objects(values: Iterable[tuple[int, Any]], columns: Columns, name: str, unit: str, how: str) -> Source:
    values, ahead = itertools.tee(values)
    top = [value for _, value in itertools.islice(ahead, TOP_OBJECTS)]
    if all(isinstance(value, str | int | float | None) for value in top) and "label" not in columns.asked:
        return Source(((number, [value], ()) for number, value in values), unit, f"{how} of texts")
    objects = [value for value in top if isinstance(value, dict)]
    if not objects:
        raise ValueError(f"{name} starts with no object; {SHAPE}")
    if len(top) == 1 and objects[0] and all(isinstance(value, list | dict) for value in objects[0].values()):
        raise ValueError(f"{name} is one object of whole columns; {SHAPE}")
    # The keys of all, since any one may lack some; one that differs only in case from an earlier object's is the same.
    header: list[str] = []
    for value in objects:
        header += [key for key in value if folded(key) not in map(folded, header)]
    indices, names = chosen(header, columns.find(header, name))
    keys = [header[index] for index in indices]

    def cell(value: dict[str, Any], key: str) -> Any:
        if key in value:
            return value[key]
        absent = None if len(names["text"]) > 1 and key in names["text"] else Fault(f"has no {key!r}; add it")
        return next((value[other] for other in value if folded(other) == folded(key)), absent)

    def record(number: int, value: Any) -> Record:
        if isinstance(value, dict):
            return number, [cell(value, key) for key in keys], value
        return number, value if isinstance(value, Fault) else Fault(f"is not a JSON object; {SHAPE}"), {}

    return Source(itertools.starmap(record, values), unit, how, names, header)
