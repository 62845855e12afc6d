"""Reading a code book (`--label-file`) as its owner publishes it: each code's text and, if it has one, its parent."""

import contextlib
import itertools
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ..codes.taxonomy import find_cycle
from ..messages import say
from .book_columns import (
    NO_PARENT,
    BookColumns,
    BookOptions,
    Cells,
    ChosenColumns,
    choose_columns,
    id_columns,
    is_named_for_codes,
)
from .book_table import BookTable
from .columns import SHOWN_COLUMNS
from .formats.detect import open_source
from .formats.header import NO_HEADER_ADVICE
from .formats.source import Reading
from .hierarchy import (
    Parents,
    parents_from_codes,
    parents_from_levels,
    parents_from_paths,
    parents_from_titles,
    stray_sections,
)
from .reading import checked_rows, name_of

SHOWN_LABELS = 5
"""An error message lists at most this many."""
_READING_FLAG = re.compile(r"--(?=format|encoding|header-row|delimiter|quotes|no-quotes|skip-bad-rows)")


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

    @property
    def every_parent(self) -> dict[str, str | None]:
        """Each code's parent, or None: this replaces what an earlier book said of it."""
        return {code: self.parents.get(code) for code in self.texts}

    def keeping_titles(self, earlier: Mapping[str, str]) -> "LabelFile":
        """Return the book with the `earlier` text of each code that has none but itself, as in a book of parents."""
        texts = {code: earlier.get(code, text) if text == code else text for code, text in self.texts.items()}
        return self._replace(texts=texts)

    def check_has(self, labels: Collection[str], where: str) -> None:
        """Raise unless the file lists all these labels. `where` says where they come from."""
        missing = sorted(label for label in labels if label not in self.texts)
        if missing:
            shown = ", ".join(map(repr, missing[:SHOWN_LABELS]))
            advice = "if a cell holds several labels, pass --label-separator"
            if len(missing) > len(labels) / 2:
                advice += ". If another column has the codes, pass --label-file-code-column"
                if all(label.isdecimal() for label in missing):
                    advice += "; if labels are the numbers of its rows, pass --label-file-number-from 0, or 1"
            raise ValueError(
                f"{self.name} lacks {len(missing):,} label(s) of {where}, such as {shown}; "
                f"its own are spelt like {min(self.texts)!r}. Add them to it or mend the rows; {advice}"
            )


class _Entry(NamedTuple):
    """One row of a code book."""

    code: str
    text: str
    ancestors: list[str]
    """Those that the row itself names, from the top."""
    level: str
    place: str
    """Its file, for messages."""
    unit: str
    number: int


def read_label_file(
    paths: Sequence[Path],
    reading: Reading = Reading(),  # noqa: B008
    options: BookOptions = BookOptions(),  # noqa: B008
    labels: Collection[str] = (),
) -> LabelFile:
    """Read a code book of any table format, and check that its codes are distinct and form a hierarchy.

    Args:
        paths: Its parts, such as a file for each level.
        labels: Those of the examples or of the model. They help to tell which column holds the codes.
    """
    name = " + ".join(map(name_of, paths))
    entries: list[_Entry] = []
    for path in paths:
        entries += _read_entries(path, reading, options, labels, len(entries))
    if not entries:
        raise ValueError(f"--label-file {name} has no codes")

    by_code = _by_code(entries)
    parents, origin = _find_parents(entries, options.hierarchy, labels, name)
    is_inferred = not any(entry.ancestors for entry in entries)
    stray = stray_sections(by_code, parents) - set(labels) if is_inferred else set()
    if stray:
        say(
            f"Leaving out the headings {', '.join(sorted(stray))}, as nothing shows which codes are theirs. To keep "
            "them, put each above its codes; if they are labels, pass --label-file-hierarchy none."
        )
    label_file = LabelFile(name, {code: entry.text for code, entry in by_code.items() if code not in stray}, parents)
    _check_no_cycle(label_file)
    check_parents_kept_their_zeros(label_file)

    if parents:
        num_groups = len(label_file.texts) - len(label_file.leaves)
        say(f"{len(parents):,} of its codes have a parent, and {num_groups:,} are one.{origin}")
    else:
        say(f"None of its codes has a parent.{origin}")
    return label_file


def _read_entries(
    path: Path, reading: Reading, options: BookOptions, labels: Collection[str], num_earlier: int
) -> list[_Entry]:
    name = name_of(path)
    columns = BookColumns({"text": options.text_column, "label": options.code_column}, others=True, labels=labels)
    with _naming_label_file_flags():
        with open_source(path, columns, reading, name) as source:
            table = BookTable(source, name, is_numbered=options.number_from is not None, labels=labels)
        if not table.numbers and not table.faults:
            return []
        chosen = choose_columns(table.cells, options, labels, name) if table.numbers else ChosenColumns([], [], [], [])
        if options.number_from is None:
            lineages = [list(filter(None, row)) for row in table.select(chosen.label)]
        else:
            first = options.number_from + num_earlier
            lineages = [[str(first + index)] for index in table.positions()]
            details = filter(None, [source.description, f"label from the row's number, starting at {first}"])
            source = source._replace(description=", ".join(details))
        codes = [lineage[-1] if lineage else "" for lineage in lineages]
        source = source._replace(records=table.records(chosen, codes), names=_names_by_role(chosen))
        rows = list(checked_rows(source, name, True, replace(reading, multi_label=False)))

    read = set(itertools.chain.from_iterable(chosen))
    unread = [column for column, cells in table.cells.items() if any(cells) and column not in read]
    if unread:
        say(f"Its other columns are not read: {', '.join(map(repr, unread[:SHOWN_COLUMNS]))}.")
    parents = _parent_cells(table.cells, chosen, codes)
    levels = table.cells[chosen.level[0]] if chosen.level else [""] * len(codes)
    positions = {number: index for index, number in enumerate(table.numbers)}

    entries = []
    for row in rows:
        index = positions[row.number]
        ancestors = [parents[index]] if parents[index] else lineages[index][:-1]
        entries.append(_Entry(codes[index], row.text.strip(), ancestors, levels[index], name, source.unit, row.number))
    return entries


def _names_by_role(chosen: ChosenColumns) -> dict[str, list[str]]:
    return {role: names for role, names in chosen._asdict().items() if names}


@contextlib.contextmanager
def _naming_label_file_flags() -> Iterator[None]:
    """Reword a reader's advice, which names the flags for files of examples."""
    try:
        yield
    except ValueError as error:
        message = str(error).replace(f" and {NO_HEADER_ADVICE}", "").replace("--sheet", "--label-sheet")
        raise ValueError(_READING_FLAG.sub("--label-file-", message)) from error


def _parent_cells(cells: Cells, chosen: ChosenColumns, codes: list[str]) -> list[str]:
    """Return each row's parent as a code, or "". The column may give it by its id or its text instead."""
    if not chosen.parent:
        return _parents_from_text_columns([cells[column] for column in chosen.text], codes)
    known = set(codes)
    parents = ["" if cell in NO_PARENT and cell not in known else cell for cell in cells[chosen.parent[0]]]

    column = chosen.parent[0]
    ids = [cells[name] for name in id_columns(cells) if name != column]
    texts = [cells[name] for name in chosen.text]
    # Ids and codes can overlap. Where top rows have no parent, a row that names its own code must mean an id.
    names_itself = "" in parents and any(code and parent == code for parent, code in zip(parents, codes, strict=True))
    are_ids_likelier = column in id_columns(cells) or (names_itself and not is_named_for_codes(column))
    key_columns = [*ids, codes] if are_ids_likelier else [codes, *ids]
    for keys in [*key_columns, *texts]:
        found = _look_up_parents(parents, keys, codes)
        if found is not None:
            parents = found
            break
    return ["" if parent == code else parent for parent, code in zip(parents, codes, strict=True)]


def _look_up_parents(parents: list[str], keys: list[str], codes: list[str]) -> list[str] | None:
    """Return the parents as codes, or None unless the column of `keys` has each of them."""
    codes_by_key = dict(zip(keys, codes, strict=True))
    if keys is not codes and len(codes_by_key) < len(codes):
        return None
    codes_by_key[""] = ""
    if set(parents) - {"", "0"}:
        codes_by_key.setdefault("0", "")  # A database's way to say "none".
    if not codes_by_key.keys() >= set(parents):
        return None
    return [codes_by_key[parent] for parent in parents]


def _parents_from_text_columns(columns: list[list[str]], codes: list[str]) -> list[str]:
    """Return each row's parent, or "", in a book whose text columns are the steps of a path."""
    if len(columns) < 2:
        return [""] * len(codes)
    paths = [tuple(filter(None, row)) for row in zip(*columns, strict=True)]
    codes_by_path = dict(zip(paths, codes, strict=True))
    parents = [codes_by_path.get(path[:-1], "") if len(path) > 1 else "" for path in paths]
    # A title with a description is no child of a row that has the same title alone.
    is_tree = all(parent or len(path) <= 1 for path, parent in zip(paths, parents, strict=True))
    return parents if is_tree else [""] * len(codes)


def _by_code(entries: list[_Entry]) -> dict[str, _Entry]:
    """Return the entries by code. Two files may both have one, such as a heading, if they agree on it."""
    by_code: dict[str, _Entry] = {}
    for entry in entries:
        first = by_code.setdefault(entry.code, entry)
        if first is entry:
            continue
        if first.place == entry.place:
            raise ValueError(
                f"{entry.place} has the code {entry.code!r} twice, in {entry.unit}s {first.number} and {entry.number}; "
                "keep one, with all its text, or name another column with --label-file-code-column"
            )
        if (first.text, first.ancestors) != (entry.text, entry.ancestors):
            raise ValueError(
                f"the code {entry.code!r} has one text or parent in {first.place}, {first.unit} {first.number}, and "
                f"another in {entry.place}, {entry.unit} {entry.number}; keep one"
            )
    return by_code


def _find_parents(
    entries: list[_Entry], hierarchy: str | None, labels: Collection[str], name: str
) -> tuple[Parents, str]:
    """Return each code's parent, and a sentence on how that was inferred, which may be empty."""
    if hierarchy == "none":
        return {}, ""
    stated: Parents = {}
    for entry in entries:
        stated |= {child: parent for parent, child in itertools.pairwise([*entry.ancestors, entry.code])}
    files_with_parents = {entry.place for entry in entries if entry.ancestors}
    others = [entry for entry in entries if entry.place not in files_with_parents]
    if not others:
        return stated, ""
    inferred, origin = _infer_parents(_by_code(others), hierarchy, labels, name, is_whole_book=not stated)
    return inferred | stated, origin


def _infer_parents(
    entries: dict[str, _Entry], hierarchy: str | None, labels: Collection[str], name: str, is_whole_book: bool
) -> tuple[Parents, str]:
    """Like `_find_parents`, for the files that state no parents."""
    way_out = "If every code is a label, pass --label-file-hierarchy none."
    if hierarchy is None:
        texts = {code: entry.text for code, entry in entries.items()}
        from_paths = parents_from_paths({code: code for code in entries}) or parents_from_titles(texts)
        if from_paths:
            return from_paths, f" That is read from the paths. {way_out}"

    certain, doubtful, unlikely = parents_from_codes(list(entries))
    from_levels = parents_from_levels({code: entry.level for code, entry in entries.items()})
    if hierarchy == "codes":
        certain |= doubtful | unlikely
    elif from_levels:
        return from_levels, f" That is read from the levels. {way_out}"
    elif is_whole_book and doubtful and not _are_mostly_labels(set(doubtful.values()), labels):
        code, parent = next(iter(doubtful.items()))
        raise ValueError(
            f"{name} has no parent column, and {parent!r} could be a heading above {code!r}, or a label beside it. "
            f"If codes that others start with are headings, pass --label-file-hierarchy codes. {way_out}"
        )

    if certain:
        code, parent = next(reversed(certain.items()))
        return certain, f" That is read from the codes, as {parent!r} is the heading of {code!r}. {way_out}"
    if doubtful or unlikely:
        code, parent = next(iter((doubtful | unlikely).items()))
        # The flag would set aside the parent columns of the other files.
        remedy = "pass --label-file-hierarchy codes" if is_whole_book else f"give {entries[code].place} a parent column"
        return {}, f" If {parent!r} is the heading of {code!r}, {remedy}."
    return {}, ""


def _are_mostly_labels(codes: set[str], labels: Collection[str]) -> bool:
    return len(codes.intersection(labels)) >= len(codes) / 2


def _check_no_cycle(label_file: LabelFile) -> None:
    cycle = find_cycle(label_file.parents)
    if cycle:
        raise ValueError(f"{label_file.name} has a circle of parents, {cycle}; leave the top code's parent empty")


def check_parents_kept_their_zeros(label_file: LabelFile) -> None:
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
