"""Reading a code book (`--label-file`): a table with each code's text and, optionally, its parent."""

import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import NamedTuple

from ..codes.taxonomy import circle
from ..messages import say
from .columns import Columns, fold_name
from .formats.source import Fault, Reading
from .reading import InputTable, Row, as_text, plain_label

PARENT_COLUMN_NAMES = ("parent", "parent code", "parent label", "parent id")
SHOWN_LABELS = 5
"""An error message lists at most this many."""


class LabelFile(NamedTuple):
    """The contents of a label file."""

    name: str
    """The file's name, for messages."""
    texts: dict[str, str]
    """Every code's text."""
    parents: dict[str, str]
    """The parent of each code that has one."""

    @property
    def leaves(self) -> set[str]:
        """The codes that are no code's parent. They are labels even with no example; a parent needs examples."""
        return self.texts.keys() - self.parents.values()

    def check_has(self, labels: Collection[str], where: str) -> None:
        """Raise unless the file lists all these labels. `where` says where they come from."""
        missing = sorted(label for label in labels if label not in self.texts)
        if missing:
            shown = ", ".join(map(repr, missing[:SHOWN_LABELS]))
            raise ValueError(
                f"{self.name} lacks {len(missing):,} label(s) of {where}, such as {shown}; "
                f"its own are spelt like {min(self.texts)!r}. Add them to it or mend the rows; "
                "if a cell holds several labels, pass --label-separator"
            )


def read_label_file(path: Path, encoding: str = "utf-8", sheet: str | None = None) -> LabelFile:
    """Read a label file of any table format, and check that its codes are distinct and form a hierarchy."""
    columns = Columns({"text": None, "label": None}, others=True)
    table = InputTable(path, columns, Reading(encoding=encoding, sheet=sheet, multi_label=False))
    try:
        rows = list(table)
    except ValueError as error:
        raise ValueError(_reword_for_label_file(str(error))) from error
    if not rows:
        raise ValueError(f"--label-file {table.name} has no codes")

    label_file = _collect_codes(rows, table)
    _check_no_cycle(label_file)
    _check_parents_kept_their_zeros(label_file)

    if label_file.parents:
        num_groups = len(label_file.texts) - len(label_file.leaves)
        say(f"{len(label_file.parents):,} of its codes have a parent, and {num_groups:,} are one.")
    else:
        say("None of its codes has a parent.")
    return label_file


def _reword_for_label_file(message: str) -> str:
    """Replace a reader's advice about flags that apply only to the file of examples."""
    message = message.replace("--sheet", "--label-sheet")
    message = message.replace(", or pass --skip-bad-rows", "")
    problem, column_advice, _ = message.partition("; name it with --")
    if column_advice:
        return f"{problem}; a --label-file has the columns label, text and optionally parent"
    return message


def _collect_codes(rows: Iterable[Row], table: InputTable) -> LabelFile:
    texts: dict[str, str] = {}
    parents: dict[str, str] = {}
    row_numbers: dict[str, int] = {}
    for row in rows:
        code = str(row.label)
        if code in row_numbers:
            raise ValueError(
                f"{table.name} has the code {code!r} twice, in {table.source.unit}s {row_numbers[code]} and "
                f"{row.number}; keep one, with all its text"
            )
        row_numbers[code] = row.number
        texts[code] = row.text.strip()
        parent = _parent_of(row, table)
        if parent:
            parents[code] = parent
    return LabelFile(table.name, texts, parents)


def _parent_of(row: Row, table: InputTable) -> str:
    """Return the code in a row's parent column, or "" if there is none."""
    named_cells = row.raw.items() if isinstance(row.raw, dict) else zip(table.source.header, row.raw, strict=False)
    parent_cells = (cell for name, cell in named_cells if fold_name(name) in PARENT_COLUMN_NAMES)
    parent = as_text(next(parent_cells, None), "parent")
    if isinstance(parent, Fault):
        raise ValueError(f"{table.name}, {table.source.unit} {row.number} {parent.problem}")
    return plain_label(parent)


def _check_no_cycle(label_file: LabelFile) -> None:
    cycle = circle(label_file.parents)
    if cycle:
        raise ValueError(f"{label_file.name} has a circle of parents, {cycle}; leave the top code's parent empty")


def _check_parents_kept_their_zeros(label_file: LabelFile) -> None:
    """Raise if a program took the parent column for numbers, and wrote 01 as 1, or as 1.0 if some cells are empty."""
    parents = set(label_file.parents.values())
    all_integers = all(re.fullmatch(r"[1-9]\d*", parent) for parent in parents)
    all_floats = all(re.fullmatch(r"[1-9]\d*\.0", parent) for parent in parents)
    if not (all_integers or all_floats):
        return

    roots_by_number = {code.lstrip("0"): code for code in label_file.texts if code not in label_file.parents}
    for parent in sorted(parents - label_file.texts.keys()):
        code = roots_by_number.get(parent.removesuffix(".0"))
        if code:
            raise ValueError(f"{label_file.name} has the code {code!r}, but {parent!r} as a parent; spell them alike")
