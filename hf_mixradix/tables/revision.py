"""Reading a revision's table of old and new codes (`--recode`)."""

from pathlib import Path

from .columns import Columns
from .formats.source import Reading
from .reading import InputTable, name_of, plain_label

COLUMNS = Columns({"text": "old", "label": "new"})


def read_revision(path: Path, encoding: str) -> list[tuple[str, str]]:
    try:
        rows = list(InputTable(path, COLUMNS, Reading(encoding=encoding, multi_label=False)))
    except ValueError as error:
        if "--text-column" not in str(error) and "--label-column" not in str(error):
            raise
        raise ValueError(f"--recode is {name_of(path)}, which must have the columns 'old' and 'new'") from error
    if not rows:
        raise ValueError(f"--recode is {name_of(path)}, which has no rows")
    return [(plain_label(row.text), str(row.label)) for row in rows]
