"""`--label-file`: each code's title, and its parent if it has one."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from ..codes.taxonomy import circle
from ..messages import say
from .columns import Columns, folded
from .formats.source import Fault, Reading
from .reading import InputTable, Row, as_text, plain_label

PARENT_NAMES = ("parent", "parent code", "parent label", "parent id")
SHOWN = 5


class LabelFile(NamedTuple):
    name: str
    texts: dict[str, str]
    parents: dict[str, str]

    @property
    def leaves(self) -> set[str]:
        """The codes that are labels even with no row. Any other is a group, unless rows have it as their label."""
        return self.texts.keys() - self.parents.values()

    def check_has(self, labels: Collection[str], where: str) -> None:
        if not (missing := sorted(label for label in labels if label not in self.texts)):
            return
        raise ValueError(
            f"{self.name} lacks {len(missing):,} label(s) of {where}, such as {', '.join(map(repr, missing[:SHOWN]))}; "
            f"its own are spelt like {min(self.texts)!r}. Add them to it or mend the rows; "
            "if a cell holds several labels, pass --label-separator"
        )


def read_label_file(path: Path, encoding: str = "utf-8", sheet: str | None = None) -> LabelFile:
    columns = Columns({"text": None, "label": None}, others=True)
    table = InputTable(path, columns, Reading(encoding=encoding, sheet=sheet, multi_label=False))
    try:
        rows = list(table)
    except ValueError as error:
        problem = str(error).replace("--sheet", "--label-sheet").replace(", or pass --skip-bad-rows", "")
        problem, about_columns, _ = problem.partition("; name it with --")
        advice = "; a --label-file has the columns label, text and optionally parent"
        raise ValueError(problem + advice * bool(about_columns)) from error
    if not rows:
        raise ValueError(f"--label-file {table.name} has no codes")
    book = LabelFile(table.name, {}, {})
    first: dict[str, int] = {}
    for row in rows:
        if row.label in first:
            raise ValueError(
                f"{table.name} has the code {row.label!r} twice, in {table.source.unit}s {first[row.label]} and "
                f"{row.number}; keep one, with all its text"
            )
        first[row.label], book.texts[row.label] = row.number, row.text.strip()
        if parent := _parent(row, table):
            book.parents[row.label] = parent
    _check_parents(book)
    groups = len(book.texts) - len(book.leaves)
    say(
        f"{len(book.parents):,} of its codes have a parent, and {groups:,} are one."
        if book.parents
        else "None of its codes has a parent."
    )
    return book


def _check_parents(book: LabelFile) -> None:
    if found := circle(book.parents):
        raise ValueError(f"{book.name} has a circle of parents, {found}; leave the top code's parent empty")
    # A program that takes the column for numbers writes 01 as 1, or as 1.0 if some cells are empty.
    parents = set(book.parents.values())
    if not any(all(re.fullmatch(number, parent) for parent in parents) for number in (r"[1-9]\d*", r"[1-9]\d*\.0")):
        return
    tops = {code.lstrip("0"): code for code in book.texts if code not in book.parents}
    for parent in sorted(parents - book.texts.keys()):
        if code := tops.get(parent.removesuffix(".0").lstrip("0")):
            raise ValueError(f"{book.name} has the code {code!r}, but {parent!r} as a parent; spell them alike")


def _parent(row: Row, table: InputTable) -> str:
    cells = row.whole.items() if isinstance(row.whole, dict) else zip(table.source.header, row.whole, strict=False)
    parent = as_text(next((cell for name, cell in cells if folded(name) in PARENT_NAMES), None), "parent")
    if isinstance(parent, Fault):
        raise ValueError(f"{table.name}, {table.source.unit} {row.number} {parent.problem}")
    return plain_label(parent)
