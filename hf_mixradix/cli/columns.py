"""Finding the text and label columns by their names."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

USUAL_NAMES = {
    "text": ("text", "sentence", "title", "job title", "description", "query", "question", "content", "input", "name"),
    "label": ("label", "labels", "class", "category", "code", "target", "intent"),
}
_ID = re.compile(r"(.* )?(id|index|key|no\.?|number|row)|#|unnamed.*")


def folded(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", name).strip().casefold()


@dataclass(frozen=True)
class Columns:
    """Which columns to read."""

    asked: dict[str, str | None]
    """For `text`, and `label` if one is needed: the name given by flag, or None."""
    remembered: dict[str, str] | None = None
    """The names that the model was trained with."""

    def matches(self, role: str, header: Sequence[str]) -> list[int]:
        """Return the columns that could have this role, by the most specific rule that finds any."""
        asked, usual = self.asked.get(role), USUAL_NAMES[role]
        rules = [[asked]] if asked else [[(self.remembered or {}).get(role, role)], [role], list(usual)]
        for names in rules:
            wanted = set(map(folded, names))
            if found := [index for index, name in enumerate(header) if folded(name) in wanted]:
                return found
        return []

    def roles_named(self, row: Sequence[str]) -> int:
        return sum(bool(self.matches(role, row)) for role in USUAL_NAMES)

    def find(self, header: Sequence[str], where: str) -> list[int]:
        """Return the text's column, and the label's if one is needed."""
        found = {role: self.matches(role, header) for role in self.asked}
        named = [index for index, name in enumerate(header) if name.strip()]
        for role, other in (("text", "label"), ("label", "text")):
            if len(named) == 2 and found.get(role) == [] and not self.asked[role] and len(found.get(other, ())) == 1:
                found[role] = [
                    index for index in named if index not in found[other] and not _ID.fullmatch(folded(header[index]))
                ]
        for role, indices in found.items():
            if len(indices) != 1:
                problem = f"several columns could be the {role}" if indices else f"no {role} column was found"
                shown = ", ".join(repr(header[index][:40]) for index in (indices or named)[:20])
                raise ValueError(f"{where}: {problem} among {shown}; name it with --{role}-column")
        indices = [index for (index,) in found.values()]
        if len(set(indices)) < len(indices):
            raise ValueError(f"{where}: the text and the label cannot both be the column {header[indices[0]]!r}")
        return indices
