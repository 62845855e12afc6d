"""Reading JSON Lines, JSON arrays, and a code book that is one JSON object."""

import functools
import itertools
import json
from collections.abc import Iterable, Iterator

from ..columns import Columns, fold_name
from .source import Fault, JsonNumber, Record, Selection, Source

# Chosen by hand.
TOP_VALUES = 50
"""A file's keys are collected from this many values."""
MAX_COLUMNS = 8
"""A lone object with more keys is no row of a code book, even if two of them read like the names of columns."""

SHAPE_ADVICE = (
    "JSON must have one object on each line, or be one array of objects "
    "(pandas writes these with orient='records'; for plain text, pass --format lines)"
)

# NaN and the infinities become None, which is an empty cell.
_decoder = functools.partial(json.JSONDecoder, parse_float=JsonNumber, parse_constant=lambda _: None)
_decode = _decoder().decode

_NumberedValues = Iterable[tuple[int, object]]


def read_json(lines: Iterator[str], columns: Columns, name: str) -> Source:
    """Read JSON Lines one at a time or, if the file starts with `[`, one whole array."""
    if columns.may_be_one_object:
        whole = list(lines)
        entries = _entries_by_code("".join(whole), columns)
        if entries:
            return _read_values(enumerate(entries, 1), columns, name, "item", "a JSON object by code")
        lines = iter(whole)
    filled = ((number, line) for number, line in enumerate(lines, 1) if line.strip())
    first = next(filled, None)
    if first is None:
        raise ValueError(f"{name} is empty")
    first_number, first_line = first

    if not first_line.lstrip().startswith("["):
        values = ((number, _parse_line(line)) for number, line in itertools.chain([first], filled))
        return _read_values(values, columns, name, "line", "JSON Lines")

    blank_lines = "\n" * (first_number - 1)  # They keep the line numbers in the decoder's errors right.
    try:
        array = _decode(blank_lines + first_line + "".join(lines))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{name} cannot be read ({error}); {SHAPE_ADVICE}") from error
    return _read_values(enumerate(array, 1), columns, name, "item", "a JSON array")


def _entries_by_code(text: str, columns: Columns) -> list[dict[str, object]]:
    """Return the rows of `{code: title}` or `{code: {column: cell}}`, or none if the text is anything else."""
    pairs: list[tuple[str, object]] = []

    def note_pairs(found: list[tuple[str, object]]) -> dict[str, object]:
        pairs[:] = found  # The outermost object ends last. A dict would hide a repeated code.
        return dict(found)

    try:
        is_object = isinstance(_decoder(object_pairs_hook=note_pairs).decode(text), dict)
    except (ValueError, RecursionError):
        return []
    keys = [key for key, _ in pairs]
    are_columns = len(keys) <= MAX_COLUMNS and columns.count_roles(keys) == 2
    if not is_object or are_columns or any(isinstance(value, list) for _, value in pairs):
        return []
    if len(pairs) == 1 and isinstance(pairs[0][1], dict):  # Its key may as well name the whole book.
        return []
    return [{"code": code, **(value if isinstance(value, dict) else {"title": value})} for code, value in pairs]


def _parse_line(line: str) -> object:
    try:
        return _decode(line)
    except (ValueError, RecursionError):
        return Fault(f"is not JSON; {SHAPE_ADVICE}")


def _read_values(values: _NumberedValues, columns: Columns, name: str, unit: str, description: str) -> Source:
    """Read values that are objects or, if no labels are needed, bare texts."""
    values, lookahead = itertools.tee(values)
    top = [value for _, value in itertools.islice(lookahead, TOP_VALUES)]
    are_scalars = all(isinstance(value, str | int | float | None) for value in top)
    if are_scalars and not columns.needs_labels:
        texts = ((number, [value], ()) for number, value in values)
        return Source(texts, unit, f"{description} of texts")

    objects = [value for value in top if isinstance(value, dict)]
    if not objects:
        raise ValueError(f"{name} starts with no object; {SHAPE_ADVICE}")
    if len(top) == 1 and _holds_whole_columns(objects[0]):
        raise ValueError(f"{name} is one object of whole columns; {SHAPE_ADVICE}")

    header = _collect_keys(objects)
    selection = Selection.of(header, columns.find(header, name))
    keys = [header[index] for index in selection.indices]
    # A text that is joined from several keys may lack some of them.
    text_keys = selection.names["text"]
    optional_keys = text_keys if len(text_keys) > 1 else []
    return Source(_records(values, keys, optional_keys), unit, description, selection.names, header)


def _holds_whole_columns(json_object: dict[str, object]) -> bool:
    """Whether an object maps names to columns, which is how pandas writes JSON by default."""
    return bool(json_object) and all(isinstance(value, list | dict) for value in json_object.values())


def _collect_keys(objects: list[dict[str, object]]) -> list[str]:
    """Return the keys of all the objects, since any one may lack some. A respelling of an earlier key is left out."""
    keys: list[str] = []
    for json_object in objects:
        earlier = {fold_name(key) for key in keys}
        keys += [key for key in json_object if fold_name(key) not in earlier]
    return keys


def _records(values: _NumberedValues, keys: list[str], optional_keys: list[str]) -> Iterator[Record]:
    for number, value in values:
        if isinstance(value, dict):
            yield number, [_look_up(value, key, optional_keys) for key in keys], value
        elif isinstance(value, Fault):
            yield number, value, {}
        else:
            yield number, Fault(f"is not a JSON object; {SHAPE_ADVICE}"), {}


def _look_up(json_object: dict[str, object], key: str, optional_keys: list[str]) -> object:
    """Return the value for a key, however this object spells it."""
    if key in json_object:
        return json_object[key]
    folded = fold_name(key)
    for other_key, value in json_object.items():
        if fold_name(other_key) == folded:
            return value
    if key in optional_keys:
        return None
    return Fault(f"has no {key!r}; add it")
