"""The labels' texts and parents, which live in a file beside config.json."""

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from types import MappingProxyType
from typing import Any, Self

from ..codes.taxonomy import circle
from ..hub.files import find_file

BOOK_FILE = "label_texts.json"

LabelEntries = Sequence[str | None] | Mapping[str, str | None]
"""Labels' texts or parents: a list in the order of their names, or a mapping by name."""


@dataclass(frozen=True, repr=False)
class CodeBook:
    """Texts and parents by name. A name may be that of a parent which is no label. It never changes."""

    texts: dict[str, str] = field(default_factory=dict)
    parents: dict[str, str] = field(default_factory=dict)

    def updated(self, names: Iterable[str], texts: Any = None, parents: Any = None) -> "CodeBook":
        """Return a book with these entries too. Each kind is a list in the order of `names`, or a mapping by name."""
        names = list(names)
        if isinstance(texts, Mapping) and (absent := set(names).difference(map(str, texts), self.texts)):
            raise ValueError(
                f"label_texts has no entry for {len(absent):,} label(s), such as {min(absent)!r}; "
                "give each a text, or None to have its name read"
            )
        book = CodeBook(
            _merged("label_texts", self.texts, texts, names), _merged("label_parents", self.parents, parents, names)
        )
        if found := circle(book.parents):
            raise ValueError(f"label_parents has a circle, {found}; give the top one the parent None")
        return book

    def renamed(self, new: Mapping[str, str]) -> "CodeBook":
        parents = {new.get(name, name): new.get(parent, parent) for name, parent in self.parents.items()}
        return CodeBook({new.get(name, name): text for name, text in self.texts.items()}, parents)

    def view(self, part: str) -> Mapping[str, str] | None:
        """Return the `texts` or `parents` as a read-only mapping, or None if there are none."""
        return MappingProxyType(entries) if (entries := getattr(self, part)) else None

    @classmethod
    def load(cls, source: str, digest: str, **hub_options: Any) -> Self:
        """Read the book of the saved model `source`, which must have the SHA-256 `digest`."""
        path = find_file(source, BOOK_FILE, **hub_options)
        try:
            book = cls(**json.loads(path.read_bytes())) if path else None
        except (ValueError, TypeError):
            book = None
        if book is None or book.digest != digest:
            raise ValueError(
                f"{BOOK_FILE} in {source} is missing, or is not the one saved with its config.json; restore it. "
                "To change the texts, pass label_texts= to from_pretrained"
            )
        return book

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.to_bytes()).hexdigest()

    def to_dict(self) -> dict[str, dict[str, str]]:
        return {"texts": self.texts, "parents": self.parents}

    def to_bytes(self) -> bytes:
        return json.dumps(self.to_dict(), indent=0, ensure_ascii=False).encode()

    def __deepcopy__(self, memo: Any) -> Self:
        return self


def _merged(argument: str, old: dict[str, str], given: Any, names: list[str]) -> dict[str, str]:
    """Return `old` with the `given` entries. None, NaN or an empty string means that there is none."""
    if given is None:
        return old
    if not isinstance(given, Mapping):
        if isinstance(given, str | set) or not hasattr(given, "__len__") or len(given) != len(names):
            raise ValueError(
                f"{argument} is {given!r:.60}, but must be a mapping by name, or a list with an entry for each of the "
                f"{len(names):,} labels"
            )
        given = dict(zip(names, given, strict=True))
    merged = dict(old)
    for name, value in given.items():
        if isinstance(value, str) and value.strip():
            merged[str(name)] = str(value)
        elif isinstance(value, str) or value is None or value != value:
            merged.pop(str(name), None)
        else:
            raise ValueError(f"{argument} gives {name!r} the value {value!r:.60}, but each must be a string or None")
    return merged
