"""Finding a table's text and label columns, by name or by number.

A *role* is what a column is used for: "text" or "label". The text may be joined from several columns.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

# Chosen by hand.
USUAL_NAMES = {
    "text": ("text", "sentence", "title", "job title", "description", "query", "question", "content", "body", "input"),
    "label": ("label", "labels", "class", "category", "code", "target", "intent"),
}
"""The column names from which each role is guessed when nothing else names it."""
_ID_NAME = re.compile(r"(.* )?(u?u?id|index|key|no\.?|number|row)|#|unnamed.*")

DECISION = "decision"
MODEL_DECISION = "model_decision"
"""A spreadsheet's copy of `decision`, which shows later what people entered or changed there."""

# Limits on error messages.
SHOWN_COLUMNS = 20
SHOWN_NAME_LENGTH = 40

Names = Mapping[str, str | Sequence[str] | None]
"""For each role, its column's name, or the names of the columns that are joined."""


def fold_name(name: str) -> str:
    """Return a column name in a form that ignores case, and treats spaces, underscores and hyphens alike."""
    return re.sub(r"[\s_-]+", " ", name).strip().casefold()


def is_id_column(name: str) -> bool:
    """Whether a column's name suggests ids or row numbers, which are never taken for a text or a label."""
    return _ID_NAME.fullmatch(fold_name(name)) is not None


@dataclass(frozen=True)
class Columns:
    """Which columns to read."""

    asked: Names
    """The roles to read: "text", and "label" if labels are needed. Each has the user's choice of column, or None."""
    remembered: Names | None = None
    """The column names that the model was trained with."""
    others: bool = False
    """Whether the remaining columns are wanted too. Columnar formats skip them otherwise."""
    lenient: bool = False
    """Whether the user's names were meant for another file, and so count only if this one has them too."""
    takes_decisions: bool = False
    """Whether the labels of a file that `predict` wrote are in its `decision`, unless the user names a column."""

    @property
    def needs_labels(self) -> bool:
        return "label" in self.asked

    @property
    def given(self) -> list[str]:
        """The column names or numbers that the user gave, for all roles."""
        return [name for role in self.asked for name in _names_for(self.asked, role)]

    @property
    def by_number(self) -> bool:
        """Whether the user gave columns by number only, which implies that the file has no header."""
        return bool(self.given) and all(name.isdecimal() for name in self.given)

    def candidates(self, role: str, header: Sequence[str], guess: bool = True) -> list[list[int]]:
        """Return, for each column that a role needs, the indices in `header` that could be it. Empty if any is missing.

        The user's choice is the only one tried, if there is one. Otherwise the order is: the remembered names, the
        role's own name and, with `guess`, its `USUAL_NAMES`.
        """
        asked = self._chosen(role, header)
        if asked:
            return _match_all(asked, header)

        remembered = _names_for(self.remembered, role)
        matches = _match_all(remembered, header)
        # One column cannot replace several that were joined, except the `text` that `predict` writes, which holds all.
        needs_several = len(remembered) > 1 and not is_predict_output(header)
        if matches or needs_several:
            return matches

        matches = _match_all([role], header)
        if matches or not guess:
            return matches

        guesses = [index for index, name in enumerate(header) if fold_name(name) in USUAL_NAMES[role]]
        return [guesses] if guesses else []

    def _chosen(self, role: str, header: Sequence[str]) -> list[str]:
        """Return the names that settle a role's columns in this file, if any do."""
        names = _names_for(self.asked, role)
        if self.lenient and not self.by_number and not _match_all(names, header):
            return []
        if not names and self.takes_decisions and is_predict_output(header) and DECISION in header:
            return ["text" if role == "text" else DECISION]
        return names

    def count_roles(self, row: Sequence[str], guess: bool = True) -> int:
        """Return how many of the two roles would have a column if `row` were the header."""
        return len([role for role in USUAL_NAMES if self.candidates(role, row, guess)])

    def is_header(self, row: list[str], rows_below: list[list[str]]) -> bool | None:
        """Whether the likeliest header is one, or None if that cannot be told. Examples need one, or column numbers."""
        return True

    def is_list(self, lines: list[str]) -> bool:
        """Whether a text file's first filled lines are surely no table, but one entry each."""
        return False

    @property
    def may_be_one_object(self) -> bool:
        """Whether a JSON file may be one object whose keys are codes."""
        return False

    def find(self, header: Sequence[str], where: str, advice: str = "") -> dict[str, list[int]]:
        """Return the column indices of each role that was asked for, or raise if they are missing or ambiguous.

        Args:
            where: The place in the file, which starts each error message.
            advice: Ends the message when a column cannot be chosen.
        """
        self._check_labels_are_not_predictions(header, where)
        self._check_joined_columns_are_present(header, where)
        chooser = _ColumnChooser(header, where, advice)

        found: dict[str, list[int]] = {}
        for role in self.asked:
            names = self._chosen(role, header)
            if names:
                found[role] = [chooser.by_name_or_number(role, name) for name in names]
            else:
                found[role] = [chooser.only(role, indices) for indices in self.candidates(role, header)]

        taken = [index for indices in found.values() for index in indices]
        if len(set(taken)) < len(taken):
            repeated = max(taken, key=taken.count)
            raise ValueError(f"{where}: the column {header[repeated]!r} is asked for twice")

        for role in self.asked:
            if not found[role]:
                found[role] = [chooser.by_elimination(role, taken)]
        return found

    def _check_labels_are_not_predictions(self, header: Sequence[str], where: str) -> None:
        has_flat_answers = is_predict_output(header) and "predictions" not in header
        if self.needs_labels and not self._chosen("label", header) and has_flat_answers:
            raise ValueError(
                f"{where} holds a model's answers, so its label column is not the truth; name the column of right "
                "labels with --label-column, such as decision once people have filled it in"
            )

    def _check_joined_columns_are_present(self, header: Sequence[str], where: str) -> None:
        remembered = _names_for(self.remembered, "text")
        if len(remembered) > 1 and not self._chosen("text", header) and not self.candidates("text", header):
            raise ValueError(
                f"{where}: the model was trained on the columns {', '.join(map(repr, remembered))}; "
                "add what is missing, or name others with --text-column"
            )


class _ColumnChooser:
    """Picks one column of a header, or raises an error that lists the choices."""

    def __init__(self, header: Sequence[str], where: str, advice: str) -> None:
        self.header = header
        self.where = where
        self.advice = advice
        self.named = [index for index, name in enumerate(header) if name.strip()]

    def by_name_or_number(self, role: str, name: str) -> int:
        matches = match_name(name, self.header)
        if not matches and name.isdecimal() and 1 <= int(name) <= len(self.header):
            return int(name) - 1
        return self.only(role, matches, name)

    def by_elimination(self, role: str, taken: list[int]) -> int:
        """Return the remaining column of a two-column table, unless it holds ids."""
        remaining = []
        if taken and len(self.named) == 2:
            remaining = [index for index in self.named if index not in taken and not is_id_column(self.header[index])]
        return self.only(role, remaining)

    def only(self, role: str, candidates: list[int], asked_name: str = "") -> int:
        if len(candidates) == 1:
            return candidates[0]

        if candidates:
            problem = f"several columns could be the {role}"
            choices = candidates
        else:
            problem = f"no {role} column was found"
            choices = self.named
        if asked_name:
            problem += f" for --{role}-column {asked_name}"
        shown = ", ".join(repr(self.header[index][:SHOWN_NAME_LENGTH]) for index in choices[:SHOWN_COLUMNS])
        remedy = f"name it with --{role}-column"
        if role == "text":
            remedy += ", which can be repeated to join several"
        raise ValueError(f"{self.where}: {problem} among {shown}; {remedy}{self.advice}")


def _names_for(names: Names | None, role: str) -> list[str]:
    entry = names.get(role) if names else None
    if not entry:
        return []
    return [entry] if isinstance(entry, str) else list(entry)


def match_name(name: str, header: Sequence[str]) -> list[int]:
    """Return the indices of the columns with exactly this name or, if there are none, with the same folded name."""
    exact = [index for index, cell in enumerate(header) if cell == name]
    if exact:
        return exact
    folded = fold_name(name)
    return [index for index, cell in enumerate(header) if fold_name(cell) == folded]


def _match_all(names: Sequence[str], header: Sequence[str]) -> list[list[int]]:
    """Return each name's matches, or nothing if any name has none."""
    matches = [match_name(name, header) for name in names]
    return matches if all(matches) else []


def is_predict_output(header: Sequence[str]) -> bool:
    """Whether this is the header of a file that `predict` wrote."""
    if {"text", DECISION, "predictions"}.issubset(header) or {"text", DECISION, MODEL_DECISION}.issubset(header):
        return True
    has_prediction = {"text", "label", "score"}.issubset(header)
    return has_prediction and any(name in header for name in (DECISION, "label_2", "input_label"))
