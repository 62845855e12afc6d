"""The labels' texts and parents, and people's rulings, which are saved in a file of their own."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from types import MappingProxyType
from typing import Any, Self

from ..codes.taxonomy import ancestors, check_no_cycle
from ..hub.files import find_file
from .rulings import AS_READ, StoredRulings, folded, key_of, with_new_names

BOOK_FILE = "label_texts.json"
BOOK_KEYS = ("code_book", "label_texts", "label_parents")
"""The config's keywords that describe its labels."""

LabelEntries = Sequence[str | None] | Mapping[str, str | None]
"""Labels' texts or parents: a list in the order of their names, or a mapping by name."""


@dataclass(frozen=True, repr=False)
class CodeBook:
    """Immutable texts and parents, by name. A name may also be that of a parent which is not itself a label."""

    texts: dict[str, str] = field(default_factory=dict)
    parents: dict[str, str] = field(default_factory=dict)
    rulings: StoredRulings = field(default_factory=dict)
    contested_titles: list[str] | None = None
    """The keys of the titles that people have coded otherwise. If that is not known, no title is a ruling."""

    @cached_property
    def groups(self) -> frozenset[str]:
        return frozenset(self.parents.values())

    @cached_property
    def has_rulings(self) -> bool:
        return bool(self.rulings) or self.contested_titles is not None

    @cached_property
    def has_token_rulings(self) -> bool:
        return any(kind == AS_READ for kind, *_ in self.rulings.values())

    @cached_property
    def names_by_title(self) -> dict[str, list[str]]:
        """The names that have each folded text."""
        names: dict[str, list[str]] = {}
        for name, text in self.texts.items():
            names.setdefault(folded(text), []).append(name)
        return names

    @cached_property
    def _contested(self) -> frozenset[str]:
        return frozenset(self.contested_titles or ())

    def is_contested(self, name: str) -> bool:
        return key_of(folded(self.texts[name])) in self._contested

    def with_rulings_moved(self, new_names: Mapping[str, str | None]) -> "CodeBook":
        """Return a book whose rulings for some names go to others, or with None lapse."""
        return replace(self, rulings=with_new_names(self.rulings, new_names))

    def following_groups(self, earlier: "CodeBook", new_codes: Mapping[str, Sequence[str]]) -> "CodeBook":
        """Move each ruling for a group of an `earlier` book to where most of its labels now are, or let it lapse.

        Args:
            new_codes: For each label of that book, its codes in this one.
        """
        ruled = {name for _, *names in earlier.rulings.values() for name in names}
        found: dict[str, list[str | None]] = {name: [] for name in ruled & earlier.groups - new_codes.keys()}
        for old, codes in new_codes.items() if found else ():
            for depth, group in enumerate(ancestors(old, earlier.parents)[::-1]):
                if group in found:
                    paths = (ancestors(code, self.parents)[::-1] for code in codes)
                    found[group] += [group if group in path else next(iter(path[depth:]), None) for path in paths]
        moves: dict[str, str | None] = {}
        for group, places in found.items():
            commonest = Counter(places).most_common(1)
            moves[group] = next((place for place, count in commonest if 2 * count > len(places)), None)
        was_for_group = {key: entry for key, entry in earlier.rulings.items() if moves.keys() & entry[1:]}
        others = {key: entry for key, entry in self.rulings.items() if key not in was_for_group}
        return replace(self, rulings=others | with_new_names(was_for_group, moves))

    def updated(
        self, names: Iterable[str], texts: LabelEntries | None = None, parents: LabelEntries | None = None
    ) -> "CodeBook":
        """Return a book with these entries too. Each kind is a list in the order of `names`, or a mapping by name."""
        names = list(names)
        if isinstance(texts, Mapping):
            absent = set(names).difference(map(str, texts), self.texts)
            if absent:
                raise ValueError(
                    f"label_texts has no entry for {len(absent):,} label(s), such as {min(absent)!r}; "
                    "give each a text, or None to have its name read"
                )
        merged_texts = _merged("label_texts", self.texts, texts, names)
        merged_parents = _merged("label_parents", self.parents, parents, names)
        check_no_cycle(merged_parents)
        return replace(self, texts=merged_texts, parents=merged_parents)

    def renamed(self, new_names: Mapping[str, str]) -> "CodeBook":
        """Return the same entries under `new_names`, which maps old names to new ones."""

        def rename(name: str) -> str:
            return new_names.get(name, name)

        texts = {rename(name): text for name, text in self.texts.items()}
        parents = {rename(name): rename(parent) for name, parent in self.parents.items()}
        return replace(self.with_rulings_moved(new_names), texts=texts, parents=parents)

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

    def to_dict(self) -> dict[str, object]:
        """Leave out the fields that format 2 lacks while they are unused, so that its digests still hold."""
        entries: dict[str, object] = {"texts": self.texts, "parents": self.parents}
        if self.has_rulings:
            entries |= {"rulings": self.rulings, "contested_titles": self.contested_titles}
        return entries

    def to_bytes(self) -> bytes:
        return json.dumps(self.to_dict(), indent=0, ensure_ascii=False).encode()

    def __deepcopy__(self, memo: object) -> Self:
        return self


EMPTY_BOOK = CodeBook()


def read_only(entries: dict[str, str]) -> Mapping[str, str] | None:
    """Return a read-only view of a book's `texts` or `parents`, or None if there are none."""
    return MappingProxyType(entries) if entries else None


def _merged(argument: str, old: dict[str, str], given: LabelEntries | None, names: list[str]) -> dict[str, str]:
    """Return `old` with the `given` entries. None, NaN or a blank string removes a name's entry."""
    if given is None:
        return old
    merged = dict(old)
    for name, value in _by_name(argument, given, names).items():
        if isinstance(value, str) and value.strip():
            merged[str(name)] = str(value)
        elif isinstance(value, str) or value is None or value != value:  # Only NaN differs from itself.
            merged.pop(str(name), None)
        else:
            raise ValueError(f"{argument} gives {name!r} the value {value!r:.60}, but each must be a string or None")
    return merged


def _by_name(argument: str, given: LabelEntries, names: list[str]) -> Mapping[str, str | None]:
    if isinstance(given, Mapping):
        return given
    is_list = hasattr(given, "__len__") and not isinstance(given, str | set)
    if not is_list or len(given) != len(names):
        raise ValueError(
            f"{argument} is {given!r:.60}, but must be a mapping by name, or a list with an entry for each of the "
            f"{len(names):,} labels"
        )
    return dict(zip(names, given, strict=True))
