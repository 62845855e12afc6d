"""Label names, which live in a file beside config.json and are never copied or walked unasked."""

import hashlib
import json
import numbers
import operator
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property, lru_cache
from typing import Any, NoReturn, Self

from ..heads.labels import IGNORED
from ..hub.files import find_file

NAMES_FILE = "label_names.json"
MAX_LISTED = 2**20


class LabelNames:
    """Names in id order. It never changes, so copies of a config share it.

    Args:
        distinct: Refuse a repeated name. An `id2label` may have some, as ImageNet's has two kinds of crane.
    """

    def __init__(self, names: Iterable[str], distinct: bool = True) -> None:
        if isinstance(names, str | Mapping | set | frozenset):
            raise ValueError(f"label_names is a {type(names).__name__}, but must be a list of names in id order")
        given = tuple(names.tolist() if hasattr(names, "tolist") else names)
        self.names = tuple(map(str, given))
        for index, name in enumerate(given if distinct else ()):
            if isinstance(name, numbers.Real) and name != index and name % 1 == 0 and 0 <= float(name) < len(given):
                raise ValueError(
                    f"label_names gives the number {name} the id {index}, but a label that is a number is read as an "
                    "id; make the names and the data's labels strings"
                )
        if distinct and self.repeated:
            raise ValueError(f"label_names holds {min(self.repeated)!r} more than once; each label needs its own name")

    @classmethod
    def from_mapping(cls, id2label: Mapping[Any, str]) -> Self:
        by_id = {int(key): name for key, name in id2label.items()}
        if (absent := next((i for i in range(len(by_id)) if i not in by_id), None)) is not None:
            raise ValueError(f"id2label has {len(by_id)} labels but no id {absent}; ids must run from 0 without a gap")
        return cls([by_id[i] for i in range(len(by_id))], distinct=False)

    @classmethod
    def load(cls, source: str, digest: str, **hub_options: Any) -> Self:
        """Read the names of the saved model `source`, which must have the SHA-256 `digest`."""
        if (path := find_file(source, NAMES_FILE, **hub_options)) is None:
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
        return dict(zip(self.names, range(len(self.names)), strict=True))

    @cached_property
    def repeated(self) -> set[str]:
        counts = Counter(self.names if len(self.ids) < len(self.names) else ())
        return {name for name, count in counts.items() if count > 1}

    def check_same_ids(self, names: Iterable[str], source: str, owner: str) -> None:
        """Refuse the `names`, in id order, of some `source` if they give another id to a name that `owner` has."""
        for index, name in enumerate(names):
            if name in self.ids and self.names[index : index + 1] != (name,):
                raise ValueError(
                    f"{source} gives {name!r} the id {index}, but {owner} has it as {self.ids[name]}; use one order"
                )

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.to_bytes()).hexdigest()

    def to_bytes(self) -> bytes:
        return json.dumps(self.names, indent=0, ensure_ascii=False).encode()

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def __eq__(self, other: object) -> bool:
        return isinstance(other, LabelNames) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)


class IdToLabel(Mapping[int, str]):
    """A read-only `id2label`. Without names, label i is `LABEL_i`."""

    def __init__(self, count: int, names: LabelNames | None) -> None:
        self.count, self.names = count, names

    def __getitem__(self, key: Any) -> str:
        if not hasattr(key, "__index__") or not 0 <= (index := operator.index(key)) < self.count:
            raise KeyError(key)
        return self.names.names[index] if self.names else f"LABEL_{index}"

    def __iter__(self) -> Iterator[int]:
        return iter(range(self.count))

    def __len__(self) -> int:
        return self.count

    def __repr__(self) -> str:
        return repr(dict(self)) if self.count <= 100 else f"<{self.count:,} labels: {self[0]!r}, {self[1]!r}, ...>"


class ListedLabels(dict[Any, Any]):
    """`id2label` or `label2id` as a real dict, which `json` and the like need. It is as read-only as its `view`."""

    def __init__(self, view: "IdToLabel | LabelToId") -> None:
        super().__init__(view.items())
        self.view = view

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)  # A copy is the caller's to change.

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("id2label and label2id are read-only; assign config.label_names to rename labels")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse


@lru_cache(maxsize=4)
def listed(count: int, names: LabelNames | None, by_name: bool) -> Mapping[Any, Any]:
    """Return `label2id` if `by_name`, and otherwise `id2label`: a dict, or past `MAX_LISTED` labels a lazy view."""
    view = LabelToId(IdToLabel(count, names)) if by_name else IdToLabel(count, names)
    return ListedLabels(view) if count <= MAX_LISTED else view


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


def names_to_ids(labels: Any, label2id: LabelToId) -> Any:
    """Replace names by ids, in a label or in nested lists of labels. Anything else is returned as it is."""
    if isinstance(labels, str):
        names = label2id.id2label.names
        if names and labels in names.repeated:
            raise ValueError(f"the model has several labels named {labels!r}; give the id of the one that you mean")
        if labels not in label2id:
            cause = "is not one of the model's label_names" if names else "is a name, but the model has no label_names"
            raise ValueError(f"the label {labels!r} {cause}")
        return label2id[labels]
    if labels is None:
        raise ValueError(f"a label is missing (None); drop the row, or use {IGNORED} to skip it")
    if isinstance(labels, list | tuple) or getattr(getattr(labels, "dtype", None), "kind", "") in ("U", "O"):
        return [names_to_ids(label, label2id) for label in labels]
    return labels


def names_to_sets(rows: Any, label2id: LabelToId) -> Any:
    """Replace names by ids in each row's labels. Padding marks such ids, so that none are read as a multi-hot row."""
    if hasattr(rows, "shape") and getattr(rows.dtype, "kind", "") not in ("U", "O"):
        return rows
    found = []
    for row in [rows] if isinstance(rows, str) else rows:
        row = [row] if isinstance(row, str) else list(row) if isinstance(row, set | frozenset) else row
        ids = names_to_ids(row, label2id)
        found.append([*ids, IGNORED] if isinstance(ids, list) and any(isinstance(one, str) for one in row) else ids)
    return found
