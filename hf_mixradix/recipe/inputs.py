"""Checking the Python values that `fit` is given, and turning them into examples."""

import numbers
import os
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass, replace

import numpy as np

from ..tables.examples import Examples, Label
from ..tables.reading import Row, replace_lone_surrogates

PADDING = -100
"""What pads a list of label ids for a model. It would become a label here."""


@dataclass(frozen=True)
class GivenExamples:
    examples: Examples
    has_integer_labels: bool


def read_examples(
    texts: object, labels: object, texts_name: str = "texts", labels_name: str = "labels"
) -> GivenExamples:
    """Pair the texts with the labels by position. The names are those of the arguments, for errors."""
    text_values = _values(texts, texts_name)
    label_values = _values(labels, labels_name)
    if len(text_values) != len(label_values):
        raise ValueError(
            f"{texts_name} has {len(text_values):,} items, but {labels_name} has {len(label_values):,}; "
            "give one label, or one list of labels, for each text"
        )
    are_images = bool(text_values) and isinstance(text_values[0], os.PathLike)
    read_input = _image_path if are_images else _text
    inputs = [read_input(value, texts_name, index) for index, value in enumerate(text_values)]

    multi_label = bool(label_values) and _is_collection(label_values[0])
    names: list[Label]
    if multi_label:
        lists = [_label_list(value, labels_name, index) for index, value in enumerate(label_values)]
        _check_not_multi_hot(lists, labels_name)
        names = [_distinct_names(values, labels_name, index) for index, values in enumerate(lists)]
        single_values = [value for values in lists for value in values]
    else:
        names = [label_name(value, labels_name, index) for index, value in enumerate(label_values)]
        single_values = label_values

    examples = Examples.of(map(Row, range(len(inputs)), inputs, names), multi_label)
    has_integer_labels = not any(isinstance(value, str) for value in single_values)
    return GivenExamples(replace(examples, are_images=are_images), has_integer_labels and bool(single_values))


def read_validation(validation: object, train: Examples) -> Examples:
    """Return the examples of `validation=(texts, labels)`."""
    if not isinstance(validation, tuple | list) or len(validation) != 2:
        raise ValueError(f"validation is {validation!r:.60}, but must be a pair: (texts, labels)")
    texts, labels = validation
    examples = read_examples(texts, labels, "validation[0]", "validation[1]").examples
    if len(examples) == 0:
        raise ValueError("validation has no examples; leave it out to have some of the training examples held out")
    if len(train) and examples.multi_label != train.multi_label:
        form = "a list of labels" if train.multi_label else "one label"
        raise ValueError(f"validation must have {form} for each text, as labels does")
    return examples


def read_label_texts(label_texts: object, train: Examples) -> dict[str, str]:
    texts = {}
    for name, text in _by_label(label_texts, "label_texts").items():
        if not isinstance(text, str) or not text.strip():
            raise ValueError(f"label_texts[{name!r}] is {text!r:.60}, but must be a string that is not empty")
        texts[name] = replace_lone_surrogates(text).strip()
    missing = train.counts().keys() - texts.keys()
    if missing:
        raise ValueError(
            f"label_texts lacks {len(missing):,} of the labels, such as {min(missing)!r}; give each a text"
        )
    return texts


def read_label_parents(label_parents: object) -> dict[str, str]:
    """Return the parents by name. A label at the top may be left out, or have None, NaN or an empty string."""
    parents = {}
    for name, parent in _by_label(label_parents, "label_parents").items():
        is_nan = isinstance(parent, float) and np.isnan(parent)
        is_blank = isinstance(parent, str) and not parent.strip()
        if not (parent is None or is_nan or is_blank):
            parents[name] = label_name(parent, "label_parents", name)
    return parents


def label_name(value: object, argument: str, key: int | str) -> str:
    """Return the name of the label at `argument[key]`. An integer is a name like any other, and never an id."""
    if isinstance(value, str) and value.strip():
        return replace_lone_surrogates(str(value))
    if isinstance(value, bool | np.bool_):
        return str(value)
    if isinstance(value, numbers.Integral):
        return str(int(value))
    if isinstance(value, numbers.Real) and float(value).is_integer():  # pandas often holds integers as floats.
        return str(int(float(value)))
    way_out = "; for several labels a text, give every text a list" if _is_collection(value) else ""
    raise ValueError(
        f"{argument}[{key!r}] is {value!r:.60}, but a label must be an integer, or a string that is not empty{way_out}"
    )


def _values(column: object, argument: str) -> list[object]:
    """Return the items of a list, array, Series or the like, in order of position, whatever its index."""
    found = type(column).__name__
    if isinstance(column, str | bytes | os.PathLike):
        raise ValueError(f"{argument} is a single {found}, but must be a list with an item for each example")
    if isinstance(column, Mapping) or hasattr(column, "columns") or hasattr(column, "column_names"):
        raise ValueError(f"{argument} is a {found}, but must be a list, or one column of a table")
    if isinstance(column, set | frozenset):
        raise ValueError(f"{argument} is a {found}, which has no order; give a list")
    if hasattr(column, "toarray"):
        raise ValueError(f"{argument} is a sparse matrix; give each example the list of its labels' names")
    if getattr(column, "ndim", 1) == 2 and np.shape(column)[1] == 1:  # type: ignore[call-overload]
        raise ValueError(f"{argument} has two dimensions and one column; flatten it")
    if hasattr(column, "to_pylist"):
        column = column.to_pylist()
    elif hasattr(column, "tolist"):
        column = column.tolist()
    if isinstance(column, str) or not isinstance(column, Iterable):
        raise ValueError(f"{argument} is {column!r:.60}, but must be a list with an item for each example")
    return [_unwrapped(value) for value in column]


def _unwrapped(value: object) -> object:
    """Return an array or a tensor as Python values."""
    return value.tolist() if hasattr(value, "tolist") else value


def _text(value: object, argument: str, index: int) -> str:
    if not isinstance(value, str) or not value.strip():
        raise ValueError(
            f"{argument}[{index}] is {value!r:.60}, but each text must be a string that is not empty; "
            "fill it in, or drop the example"
        )
    return replace_lone_surrogates(value).replace("\r\n", "\n")


def _image_path(value: object, argument: str, index: int) -> str:
    if not isinstance(value, os.PathLike) or not os.path.isfile(value):
        raise ValueError(f"{argument}[{index}] is {value!r:.200}, but each image must be the Path of a file")
    return os.fspath(value)


def _is_collection(value: object) -> bool:
    return isinstance(value, list | tuple | Set)


def _label_list(value: object, argument: str, index: int) -> list[object]:
    if isinstance(value, Set):
        return sorted(value, key=str)  # A set's own order differs between processes.
    if isinstance(value, list | tuple):
        return list(value)
    raise ValueError(
        f"{argument}[{index}] is {value!r:.60}, but {argument}[0] is a list, so each must be; use [] for no label"
    )


def _distinct_names(values: list[object], argument: str, index: int) -> list[str]:
    if any(isinstance(value, numbers.Real) and value == PADDING for value in values):
        raise ValueError(f"{argument}[{index}] has {PADDING}; give each example its labels' names, with no padding")
    names = (label_name(value, f"{argument}[{index}]", position) for position, value in enumerate(values))
    return list(dict.fromkeys(names))


def _check_not_multi_hot(lists: list[list[object]], argument: str) -> None:
    width = len(lists[0])
    if width < 2 or any(len(values) != width for values in lists):
        return
    cells = (value for values in lists for value in values)
    if all(isinstance(value, numbers.Real | str) and value in (0, 1, "0", "1") for value in cells):
        raise ValueError(f"{argument} has a 0 or 1 for every label; give each example the list of its labels' names")


def _by_label(mapping: object, argument: str) -> dict[str, object]:
    """Return a mapping, or a pandas Series, with the labels' names as its keys."""
    if not hasattr(mapping, "items") or hasattr(mapping, "columns"):
        raise ValueError(f"{argument} is a {type(mapping).__name__}, but must be a mapping with the labels as its keys")
    entries: dict[str, object] = {}
    for position, (key, value) in enumerate(mapping.items()):
        name = label_name(key, f"list({argument})", position)
        if name in entries:
            raise ValueError(f"{argument} has the label {name!r} twice; keep one")
        entries[name] = value
    return entries
