"""Finding a code book's header and columns, from their names and from what they hold."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..codes.taxonomy import find_cycle
from .columns import SHOWN_COLUMNS, SHOWN_NAME_LENGTH, USUAL_NAMES, Columns, fold_name, match_name
from .formats.delimited import DELIMITERS
from .hierarchy import PATH_SEPARATOR

# Chosen by hand. Each list has the likeliest names first.
CODE_NAMES = ("codes?|kode|codigo|código|codice|notation", "|".join(USUAL_NAMES["label"]))
ID_NAMES = "u?u?id|uri|url|key|identifier"
TEXT_NAMES = (
    "text",
    "titles?|name|label|term|heading|titre|libellé|intitulé|titel|bezeichnung|título",
    "descriptions?|descriptor|desc",
    "|".join(["definition", *USUAL_NAMES["text"]]),
)
PARENT_NAMES = r"parents?|broader"
CROSS_REFERENCE_NAMES = r"see|related|similar|cross|xrefs?|replace[sd]|superseded|successor|exclu\w+|synonyms?"
LEVEL_NAMES = r"level|depth"
MAX_NAME_WORDS = 6
LIST_SHARE = 0.9
"""The lines of a text file start with a code if this share of them starts with a word that has a digit."""

NO_PARENT = frozenset({"-", "-1", "NA", "N/A", "NULL", "null", "None", "nan", "NaN", r"\N"})
"""What programs write for a top code's parent."""
_QUALIFIERS = r"( (\w{1,3}|\d+|english|french|german|spanish|long|short))*"
_BARE_CODE = re.compile(r"[A-Z]|[IVX]+|[A-Z]?\d[\dA-Z.\-/]*")
_URI = re.compile(r"<?\w+:\S+$")
_CODE_THEN_DASH = re.compile(r"(\S+)\s+[-\u2013:]\s+(.*)")
_CODE_THEN_SPACE = re.compile(r"([^\s,;|\d]*\d[^\s,;|]*|[A-Z])\s+\S")

Cells = Mapping[str, list[str]]
"""A whole book: each column's cells, by its name. With no header, the names are the numbers from 1."""


class BookOptions(NamedTuple):
    """What the user said about a code book's columns, each of which is a name or a number from 1."""

    code_column: Sequence[str] = ()
    """Several are the levels of a hierarchy, from the top."""
    text_column: Sequence[str] = ()
    parent_column: str | None = None
    number_from: int | None = None
    """If it is given, the codes are the rows' numbers."""
    hierarchy: str | None = None
    """"codes" or "none". None means that it is inferred."""


class ChosenColumns(NamedTuple):
    """The names of the columns that are read. A role that has none is empty."""

    label: list[str]
    text: list[str]
    parent: list[str]
    level: list[str]


@dataclass(frozen=True)
class BookColumns(Columns):
    """Shows the readers what a code book's header looks like. It selects nothing: `choose_columns` does that later."""

    labels: Collection[str] = ()
    """The labels that are in use, which the book should have."""

    @property
    def needs_labels(self) -> bool:
        return False

    @property
    def may_be_one_object(self) -> bool:
        return True

    @property
    def given(self) -> list[str]:
        return []  # No reader has to find them, and numbers need not mean that there is no header.

    def candidates(self, role: str, header: Sequence[str], guess: bool = True) -> list[list[int]]:
        exact = super().candidates(role, header, guess=False)
        if exact or not guess:
            return exact
        pattern = "|".join(TEXT_NAMES if role == "text" else [*CODE_NAMES, ID_NAMES])
        guesses = [index for index, name in enumerate(header) if _is_named(name, pattern)]
        return [guesses] if guesses else []

    def find(self, header: Sequence[str], where: str, advice: str = "") -> dict[str, list[int]]:
        return {"text": []}

    def is_header(self, row: list[str], rows_below: list[list[str]]) -> bool | None:
        if self.count_roles(row) == 2 and not _BARE_CODE.fullmatch(row[0]):
            return True
        columns_below = [[below[index] for below in rows_below if index < len(below)] for index in range(len(row))]
        if any(map(_is_one_of, row, columns_below)):
            return False
        if self.count_roles(row) > 0:
            return True
        if any(cell in self.labels for cell in row):
            return False
        if any(map(_are_codes, columns_below)):
            return True
        has_numbered_columns = any(name.isdecimal() for name in super().given)
        return False if has_numbered_columns else None

    def is_list(self, lines: list[str]) -> bool:
        entries = [line.strip() for line in lines if not line.startswith("#")]
        if not entries or _share(entries, r"[^\t]*\t") > 0.5:
            return False
        if _share(entries, _CODE_THEN_SPACE) >= LIST_SHARE or _share(entries, f"[^,;|]*{PATH_SEPARATOR}") >= 0.5:
            return not any(self.count_roles(entries[0].split(delimiter)) == 2 for delimiter in DELIMITERS)
        is_delimited = any(_share(entries, f".*[{delimiter}]\\S") > 0.5 for delimiter in DELIMITERS)
        return not is_delimited and self.count_roles(re.split("[,;|]", entries[0]), guess=False) == 0


def starts_with_code(line: str) -> bool:
    return _CODE_THEN_SPACE.match(line) is not None


def are_dashed(lines: list[str]) -> bool:
    """Whether lines are like `1 - Food`, in which the code may be any word."""
    return _share(lines, _CODE_THEN_DASH) >= LIST_SHARE


def split_entries(lines: list[str]) -> list[list[str]]:
    """Split lines such as `1 - Food` or `A000  Cholera` into their codes and their text. Others have only a text."""
    if are_dashed(lines):
        matches = map(_CODE_THEN_DASH.match, lines)
        return [list(match.groups()) if match else [line] for line, match in zip(lines, matches, strict=True)]

    num_codes = 0
    rests = lines
    while _share(rests, _CODE_THEN_SPACE) >= LIST_SHARE:
        num_codes += 1
        rests = [rest.split(maxsplit=1)[-1] for rest in rests]
    return [line.split(maxsplit=num_codes) if _CODE_THEN_SPACE.match(line) else [line] for line in lines]


def choose_columns(cells: Cells, options: BookOptions, labels: Collection[str], where: str) -> ChosenColumns:
    """Return the columns that the user named and, for the other roles, the only ones that fit. Raise if several do."""
    label = [_given(cells, name, "code", where) for name in options.code_column]
    text = [_given(cells, name, "text", where) for name in options.text_column]
    parent = [_given(cells, options.parent_column, "parent", where)] if options.parent_column else []

    free = [name for name in cells if any(cells[name]) and name not in (*label, *text, *parent)]
    parent_names = [name for name in free if re.search(rf"\b({PARENT_NAMES})\b", _words(name))]
    level = [name for name in free if _is_named(name, LEVEL_NAMES)][:1]
    free = [name for name in free if name not in (*parent_names, *level)]
    if not label and options.number_from is None:
        candidates = _code_candidates(cells, free, labels, has_text=bool(text))
        label = text if not free and text else [_only(candidates, free, "code", where)]
        free = [name for name in free if name not in label]

    if not parent and options.hierarchy is None:
        codes = cells[label[-1]] if label else []
        parent = _parent_candidates(cells, parent_names, free, codes)[:1]
        free = [name for name in free if name not in parent]
    if not text:
        is_title_empty = any(_is_named(name, "|".join(TEXT_NAMES)) and not any(cells[name]) for name in cells)
        # Names are their own texts. Bare codes say nothing, unless they come for their parents' sake.
        if label and not free and not is_title_empty and (parent or not _are_codes(cells[label[-1]])):
            text = label
        else:
            text = [_only(_text_candidates(cells, free), free or list(cells), "text", where)]
    return ChosenColumns(label, text, parent, level)


def id_columns(cells: Cells) -> list[str]:
    return [name for name in cells if _is_named(name, ID_NAMES)]


def is_named_for_codes(name: str) -> bool:
    return _is_named(name, CODE_NAMES[0])


def _words(name: str) -> str:
    """Return a column's name as lower-case words, whether it is written `parentCode`, `PARENT_CODE` or `Code (en)`."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z\d])|\W", " ", name)
    return fold_name(spaced)


def _is_named(name: str, pattern: str) -> bool:
    """Whether a column's name ends in a word of the pattern, but for a language or a year, as `SOC Title EN` does."""
    words = _words(name)
    if len(words.split()) > MAX_NAME_WORDS:
        return False
    return re.fullmatch(rf"(.* )?({pattern}){_QUALIFIERS}", words) is not None


def _share(cells: Sequence[str], pattern: str | re.Pattern[str]) -> float:
    """Return the share of the cells that start with the pattern."""
    num_matches = sum(re.match(pattern, cell) is not None for cell in cells)
    return num_matches / max(len(cells), 1)


def _are_codes(cells: Sequence[str]) -> bool:
    """Whether most cells are one word with a digit, or a URI."""
    return _share(cells, r"[^\s\d:]*[\d:]\S*$") > 0.5


def _is_one_of(cell: str, cells_below: list[str]) -> bool:
    """Whether a cell of the first row is a code like those below it, and so no column's name."""
    if not cell or not _are_codes(cells_below):
        return False
    shapes = {re.sub(r"\d+", "0", below) for below in cells_below}
    is_uri = _URI.match(cell) is not None and _share(cells_below, _URI) > 0.5
    return bool(_BARE_CODE.fullmatch(cell)) or re.sub(r"\d+", "0", cell) in shapes or is_uri


def _code_candidates(cells: Cells, free: list[str], labels: Collection[str], has_text: bool) -> list[str]:
    """Return the columns that are likeliest to hold the codes."""
    if len(free) == 1:
        return free
    codes, usual = ([name for name in free if _is_named(name, pattern)] for pattern in CODE_NAMES)
    # A column called `label` holds the codes if another has the text, and otherwise the text.
    exact = [name for name in usual if fold_name(name) in USUAL_NAMES["label"]]
    others_have_text = has_text or any(_is_named(name, "|".join(TEXT_NAMES)) for name in free if name not in usual)
    manual = [name for name in free if fold_name(name) == "label" and match_name("text", list(cells))]
    ids = [] if codes else [name for name in free if _is_named(name, ID_NAMES)]
    tiers = [manual, codes, exact, ids] if others_have_text else [codes, ids, exact]
    if not any(tiers):
        distinct = [name for name in free if _are_distinct(cells[name])]
        tiers = [[name for name in distinct if _are_codes(cells[name])], distinct if labels else []]

    if labels:
        for tier in tiers:
            complete = [name for name in tier if set(cells[name]).issuperset(labels)]
            if complete:
                return complete
    return next(filter(None, tiers), [])


def _are_distinct(cells: list[str]) -> bool:
    """Whether most rows have a cell of their own. A few repeats get a better message later."""
    return len(set(cells) - {""}) > LIST_SHARE * len(cells)


def _parent_candidates(cells: Cells, named: list[str], others: list[str], codes: list[str]) -> list[str]:
    """Return the columns that could hold parents, best first: by their name, or else as they hold others' codes."""
    known = set(codes)
    if named:
        return sorted(named, key=lambda name: -len(known.intersection(cells[name])))
    if not codes:
        return []

    candidates = []
    for name in others:
        if cells[name] == codes or re.search(rf"\b({CROSS_REFERENCE_NAMES})\b", _words(name)):
            continue
        parents = {code: cell for code, cell in zip(codes, cells[name], strict=True) if cell and cell not in NO_PARENT}
        if len(parents) >= len(codes) / 2 and known.issuperset(parents.values()) and not find_cycle(parents):
            candidates.append(name)
    # Of a column of sections and one of divisions, the latter has the nearer ancestors.
    return sorted(candidates, key=lambda name: -len(set(cells[name])))


def _text_candidates(cells: Cells, free: list[str]) -> list[str]:
    for pattern in TEXT_NAMES:
        named = [name for name in free if _is_named(name, pattern)]
        exact = [name for name in named if re.fullmatch(pattern, _words(name))]
        if named:
            return exact or named
    return [name for name in free if not _are_codes(cells[name]) and not _is_named(name, ID_NAMES)]


def _given(cells: Cells, name: str, role: str, where: str) -> str:
    header = list(cells)
    matches = [header[index] for index in match_name(name, header)]
    if not matches and name.isdecimal() and 1 <= int(name) <= len(header):
        return header[int(name) - 1]
    return _only(matches, header, role, f"{where}, for {name!r}")


def _only(candidates: list[str], choices: list[str], role: str, where: str) -> str:
    if len(candidates) == 1:
        return candidates[0]
    problem = f"several columns could be the {role}" if candidates else f"no {role} column was found"
    shown = ", ".join(repr(name[:SHOWN_NAME_LENGTH]) for name in (candidates or choices)[:SHOWN_COLUMNS])
    remedy = f"name it with --label-file-{role}-column"
    if role == "text":
        remedy += ", which can be repeated to join several"
    if role == "code":
        remedy += ", once for each level if each has a column, or number the rows with --label-file-number-from"
    raise ValueError(
        f"{where}: {problem} among {shown}; {remedy}. A plain code book has the columns label, text and optionally "
        "parent; if this one's header was missed, pass --label-file-header-row"
    )
