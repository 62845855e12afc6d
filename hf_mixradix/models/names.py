"""Label names, and lazy views of them. There may be millions, so they are saved apart from config.json."""

import hashlib
import json
import numbers
import operator
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any, NoReturn, Self, SupportsIndex

from ..heads.labels import IGNORED
from ..hub.files import find_file

NAMES_FILE = "label_names.json"
LABEL_KEYS = ("num_labels", "id2label", "label2id")
"""The keywords by which a stock config is given its labels."""

# Chosen by hand.
MAX_DICT_LABELS = 2**20
"""Past this many labels, `id2label` and `label2id` are lazy views and not dicts."""
MAX_REPR_LABELS = 100


class LabelNames:
    """Names in id order. It is immutable, so copies of a config share it.

    Args:
        distinct: Refuse a repeated name. An `id2label` may have some, as ImageNet's has two kinds of crane.
    """

    def __init__(self, names: Iterable[str], distinct: bool = True) -> None:
        if isinstance(names, str | Mapping | set | frozenset):
            raise ValueError(f"label_names is a {type(names).__name__}, but must be a list of names in id order")
        given = tuple(names.tolist() if hasattr(names, "tolist") else names)
        self.names = tuple(map(str, given))
        if not distinct:
            return
        _check_numbers_are_own_ids(given)
        if self.repeated:
            raise ValueError(f"label_names holds {min(self.repeated)!r} more than once; each label needs its own name")

    @classmethod
    def from_mapping(cls, id2label: Mapping[int, str] | Mapping[str, str]) -> Self:
        """Read an `id2label`, whose keys are strings if it comes from JSON."""
        by_id = {int(key): name for key, name in id2label.items()}
        count = len(by_id)
        for index in range(count):
            if index not in by_id:
                raise ValueError(f"id2label has {count} labels but no id {index}; ids must run from 0 without a gap")
        return cls([by_id[index] for index in range(count)], distinct=False)

    @classmethod
    def load(cls, source: str, digest: str, **hub_options: Any) -> Self:
        """Read the names of the saved model `source`, which must have the SHA-256 `digest`."""
        path = find_file(source, NAMES_FILE, **hub_options)
        if path is None:
            raise ValueError(f"{NAMES_FILE} is missing from {source}, so its labels cannot be named")
        try:
            names = cls(json.loads(path.read_bytes()), distinct=False)
        except (ValueError, TypeError) as error:
            raise ValueError(f"{NAMES_FILE} in {source} is damaged: {error}") from error
        if names.digest != digest:
            raise ValueError(
                f"{NAMES_FILE} in {source} is not the one saved with its config.json; restore it. "
                "To rename labels, pass label_names= to from_pretrained"
            )
        return names

    @cached_property
    def ids(self) -> dict[str, int]:
        """Each name's id; for a repeated name, its last."""
        return dict(zip(self.names, range(len(self.names)), strict=True))

    @cached_property
    def repeated(self) -> set[str]:
        """The names that several labels have."""
        if len(self.ids) == len(self.names):
            return set()
        return {name for name, count in Counter(self.names).items() if count > 1}

    def check_same_ids(self, names: Iterable[str], source: str, owner: str) -> None:
        """Refuse other `names`, in id order, if they give one of these names another id.

        Args:
            source, owner: What the error calls the other names, and these.
        """
        for index, name in enumerate(names):
            has_same_id = index < len(self.names) and self.names[index] == name
            if name in self.ids and not has_same_id:
                raise ValueError(
                    f"{source} gives {name!r} the id {index}, but {owner} has it as {self.ids[name]}; use one order"
                )

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.to_bytes()).hexdigest()

    def to_bytes(self) -> bytes:
        return json.dumps(self.names, indent=0, ensure_ascii=False).encode()

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __eq__(self, other: object) -> bool:
        return isinstance(other, LabelNames) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)


def _check_numbers_are_own_ids(names: Sequence[object]) -> None:
    """Refuse a name that is a number and is also another label's id."""
    for index, name in enumerate(names):
        if not isinstance(name, numbers.Real) or name == index:
            continue
        if name % 1 == 0 and 0 <= float(name) < len(names):
            raise ValueError(
                f"label_names gives the number {name} the id {index}, but a label that is a number is read as an "
                "id; make the names and the data's labels strings"
            )


class IdToLabel(Mapping[int, str]):
    """A read-only `id2label`. Without names, label i is `LABEL_i`."""

    def __init__(self, count: int, names: LabelNames | None) -> None:
        self.count = count
        self.names = names

    def __getitem__(self, key: SupportsIndex) -> str:
        if not hasattr(key, "__index__"):  # NumPy's and torch's integers have it too.
            raise KeyError(key)
        index = operator.index(key)
        if not 0 <= index < self.count:
            raise KeyError(key)
        return self.names.names[index] if self.names else f"LABEL_{index}"

    def __iter__(self) -> Iterator[int]:
        return iter(range(self.count))

    def __len__(self) -> int:
        return self.count

    def __repr__(self) -> str:
        if self.count <= MAX_REPR_LABELS:
            return repr(dict(self))
        return f"<{self.count:,} labels: {self[0]!r}, {self[1]!r}, ...>"


class LabelToId(Mapping[str, int]):
    """A read-only `label2id`."""

    def __init__(self, id2label: IdToLabel) -> None:
        self.id2label = id2label

    def __getitem__(self, name: str) -> int:
        if self.id2label.names:
            return self.id2label.names.ids[name]
        digits = str(name).removeprefix("LABEL_")
        if not digits.isdecimal() or self.id2label.get(int(digits)) != name:
            raise KeyError(name)
        return int(digits)

    def __iter__(self) -> Iterator[str]:
        return iter(self.id2label.names.ids if self.id2label.names else self.id2label.values())

    def __len__(self) -> int:
        return len(self.id2label.names.ids if self.id2label.names else self.id2label)


class ReadOnlyLabels(dict[int | str, int | str]):
    """`id2label` or `label2id` as a real dict, which `json` and the like need. It is as read-only as its `view`."""

    def __init__(self, view: IdToLabel | LabelToId) -> None:
        super().__init__(view.items())
        self.view = view

    def __reduce__(self) -> tuple[object, ...]:
        return dict, (dict(self),)  # A copy is the caller's to change.

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("id2label and label2id are read-only; assign config.label_names to rename labels")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse


@lru_cache(maxsize=4)
def label_mapping(count: int, names: LabelNames | None, by_name: bool) -> ReadOnlyLabels | IdToLabel | LabelToId:
    """Return `label2id` if `by_name`, and otherwise `id2label`: a dict, or past `MAX_DICT_LABELS` a lazy view."""
    id2label = IdToLabel(count, names)
    view = LabelToId(id2label) if by_name else id2label
    return ReadOnlyLabels(view) if count <= MAX_DICT_LABELS else view


def names_to_ids(labels: Any, label2id: LabelToId) -> object:
    """Replace names by ids, in a label or in nested lists of labels. Anything else is returned as it is."""
    if isinstance(labels, str):
        return _id_of(labels, label2id)
    if labels is None:
        raise ValueError(f"a label is missing (None); drop the example, or use {IGNORED} to skip it")
    if isinstance(labels, list | tuple) or _is_string_array(labels):
        # A language model has an id for each token, and a call for each would take as long as its training step.
        return [label if type(label) in (int, float) else names_to_ids(label, label2id) for label in labels]
    return labels


def names_to_sets(label_sets: Any, label2id: LabelToId) -> object:
    """Replace names by ids in a multi-label batch, which has a set of labels for each example."""
    if hasattr(label_sets, "shape") and not _is_string_array(label_sets):
        return label_sets
    if isinstance(label_sets, str):
        label_sets = [label_sets]
    id_sets = []
    for labels in label_sets:
        if isinstance(labels, str):
            labels = [labels]
        elif isinstance(labels, set | frozenset):
            labels = list(labels)
        ids = names_to_ids(labels, label2id)
        if isinstance(ids, list) and any(isinstance(label, str) for label in labels):
            ids.append(IGNORED)  # Padding shows that these are ids, even if they look like a multi-hot vector.
        id_sets.append(ids)
    return id_sets


def _id_of(name: str, label2id: LabelToId) -> int:
    names = label2id.id2label.names
    if names and name in names.repeated:
        raise ValueError(f"the model has several labels named {name!r}; give the id of the one that you mean")
    if name not in label2id:
        cause = "is not one of the model's label_names" if names else "is a name, but the model has no label_names"
        raise ValueError(f"the label {name!r} {cause}")
    return label2id[name]


def _is_string_array(labels: object) -> bool:
    """Whether it is a NumPy or pandas array of strings or of objects."""
    dtype = getattr(labels, "dtype", None)
    return getattr(dtype, "kind", "") in ("U", "O")
