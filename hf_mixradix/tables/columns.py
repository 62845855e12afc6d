"""Finding the text and label columns by their names or numbers."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

USUAL_NAMES = {
    "text": ("text", "sentence", "title", "job title", "description", "query", "question", "content", "body", "input"),
    "label": ("label", "labels", "class", "category", "code", "target", "intent"),
}
_ID = re.compile(r"(.* )?(u?u?id|index|key|no\.?|number|row)|#|unnamed.*")
Names = Mapping[str, str | Sequence[str] | None]
"""A role's column, or the several that are joined to make a text."""


def folded(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", name).strip().casefold()


def is_id(name: str) -> bool:
    return bool(_ID.fullmatch(folded(name)))


def _listed(names: Names | None, role: str) -> list[str]:
    found = (names or {}).get(role) or []
    return [found] if isinstance(found, str) else list(found)


def _called(name: str, header: Sequence[str]) -> list[int]:
    exact = [index for index, cell in enumerate(header) if cell == name]
    return exact or [index for index, cell in enumerate(header) if folded(cell) == folded(name)]


def _is_answers(header: Sequence[str]) -> bool:
    """Whether this is the header of a file that `predict` wrote."""
    return {"text", "label", "score"} <= set(header) and not {"decision", "label_2", "input_label"}.isdisjoint(header)


@dataclass(frozen=True)
class Columns:
    """Which columns to read."""

    asked: Names
    """For `text`, and `label` if one is needed: what its flag gave, if anything."""
    remembered: Names | None = None
    """The names that the model was trained with."""
    others: bool = False
    """Whether the other columns are wanted too. A format that stores columns apart reads them only then."""

    @property
    def given(self) -> list[str]:
        return [name for role in self.asked for name in _listed(self.asked, role)]

    @property
    def by_number(self) -> bool:
        return bool(self.given) and all(name.isdecimal() for name in self.given)

    def matches(self, role: str, header: Sequence[str], usual: bool = True) -> list[list[int]]:
        """Return the candidates for each of a role's columns, by the most specific rule that finds them all."""
        asked, remembered = _listed(self.asked, role), _listed(self.remembered, role)
        # One column cannot stand for several that were joined, unless it is `predict`'s own, which holds them all.
        is_joined = len(remembered) > 1 and not _is_answers(header)
        for names in [asked] if asked else [remembered] if is_joined else [remembered, [role]]:
            if names and all(found := [_called(name, header) for name in names]):
                return found
        guesses = USUAL_NAMES[role] if usual and not (asked or is_joined) else ()
        guessed = [index for index, name in enumerate(header) if folded(name) in guesses]
        return [guessed] if guessed else []

    def roles_named(self, row: Sequence[str], usual: bool = True) -> int:
        return sum(bool(self.matches(role, row, usual)) for role in USUAL_NAMES)

    def find(self, header: Sequence[str], where: str, advice: str = "") -> dict[str, list[int]]:
        """Return the text's columns, and the label's if one is needed."""
        named = [index for index, name in enumerate(header) if name.strip()]

        def only(candidates: list[int], role: str, name: str = "") -> int:
            if len(candidates) == 1:
                return candidates[0]
            if not candidates and name.isdecimal() and 1 <= int(name) <= len(header):
                return int(name) - 1
            problem = f"several columns could be the {role}" if candidates else f"no {role} column was found"
            problem += f" for --{role}-column {name}" if name else ""
            shown = ", ".join(repr(header[index][:40]) for index in (candidates or named)[:20])
            joining = ", which can be repeated to join several" if role == "text" else ""
            raise ValueError(f"{where}: {problem} among {shown}; name it with --{role}-column{joining}{advice}")

        if "label" in self.asked and not self.asked["label"] and _is_answers(header):
            raise ValueError(
                f"{where} holds a model's answers, so its label column is not the truth; name the column of right "
                "labels with --label-column, such as decision once people have filled it in"
            )
        if len(joined := _listed(self.remembered, "text")) > 1 and not (
            self.asked["text"] or self.matches("text", header)
        ):
            raise ValueError(
                f"{where}: the model was trained on the columns {', '.join(map(repr, joined))}; "
                "add what is missing, or name others with --text-column"
            )
        found = {
            role: [only(_called(name, header), role, name) for name in _listed(self.asked, role)]
            or [only(candidates, role) for candidates in self.matches(role, header)]
            for role in self.asked
        }
        taken = [index for indices in found.values() for index in indices]
        if len(set(taken)) < len(taken):
            raise ValueError(f"{where}: the column {header[max(taken, key=taken.count)]!r} is asked for twice")
        others = [index for index in named if index not in taken and not is_id(header[index])]
        return {role: found[role] or [only(others if taken and len(named) == 2 else [], role)] for role in found}
