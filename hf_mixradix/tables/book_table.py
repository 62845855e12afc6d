"""Holding a code book's file in memory, so that its columns can be chosen by what they hold."""

import bisect
import itertools
import re
from collections.abc import Callable, Collection, Iterator, Mapping

from ..messages import say
from .book_columns import ChosenColumns, are_dashed, split_entries, starts_with_code
from .formats.source import Fault, Record, Source
from .reading import as_text, distinct_names, plain_label

_NOTE = re.compile(r"^#|\S:(\s|$)|\S\s+\S+\s+\S")
"""A comment, a caption such as `Source: ILO`, or three words."""
_CAPTION = re.compile(r"\D.*:")
"""The first cell of a footnote that has its text in the next, such as `Source:`."""
_FOOTNOTE_MARK = re.compile(r"[*†‡§¹²³]+|\(?\w\)|\[\w\]|(source|note|footnote)s?( \d)?", re.IGNORECASE)
"""Likewise, but it could be a code, unless an empty row sets it apart."""

_Rows = Mapping[int, Mapping[str, object]]
"""By each row's number, its cells by column name."""


class BookTable:
    """All the cells of a code book's file, without the notes above and below its rows."""

    def __init__(self, source: Source, name: str, is_numbered: bool, labels: Collection[str]) -> None:
        records = [record for record in source.records if record[1] is not None]
        self.faults = [record for record in records if isinstance(record[1], Fault)]
        records = [record for record in records if not isinstance(record[1], Fault)]
        rows: _Rows
        if any(isinstance(raw, dict) for _, _, raw in records):
            rows = {number: raw for number, _, raw in records if isinstance(raw, dict)}
        elif source.header:
            header = distinct_names(source.header) if any(source.header) else _column_numbers(len(source.header))
            rows = {number: dict(zip(header, raw, strict=False)) for number, _, raw in records}
            rows = _without_notes(rows, name, source.unit)
        else:
            lines = {number: cells[0] for number, cells, _ in records if isinstance(cells, list)}
            rows = _without_notes(_split_lines(lines, is_numbered, labels, name), name, source.unit)

        self.numbers = list(rows)
        self._rows = list(rows.values())
        names = dict.fromkeys(itertools.chain.from_iterable(self._rows))
        self.cells = {column: [_plain(row.get(column)) for row in self._rows] for column in names}
        """A cell that is no text, such as a date, is empty here."""

    def positions(self) -> list[int]:
        """Return each row's position from 0, counting the unreadable rows too."""
        unreadable = [number for number, _, _ in self.faults]
        return [index + bisect.bisect(unreadable, number) for index, number in enumerate(self.numbers)]

    def select(self, columns: list[str]) -> Iterator[tuple[str, ...]]:
        return zip(*(self.cells[column] for column in columns), strict=True)

    def records(self, chosen: ChosenColumns, codes: list[str]) -> Iterator[Record]:
        """Yield each row's text and code for `checked_rows`, or the fault in one of its cells that are read."""
        yield from self.faults
        for number, row, code in zip(self.numbers, self._rows, codes, strict=True):
            cells = [as_text(row.get(column), "label") for column in chosen.label]
            cells += [as_text(row.get(column), "parent") for column in chosen.parent]
            fault = next((cell for cell in cells if isinstance(cell, Fault)), None)
            yield number, fault or [*map(row.get, chosen.text), code], ()


def _column_numbers(width: int) -> list[str]:
    return [str(number) for number in range(1, width + 1)]


def _plain(cell: object) -> str:
    text = as_text(cell, "cell")
    return "" if isinstance(text, Fault) else plain_label(text)


def _without_notes(rows: _Rows, name: str, unit: str) -> _Rows:
    """Leave out the sentences that stand alone in the first column, above or below the table."""

    first_cells = [_plain(next(iter(row.values()))) for row in rows.values()]
    codes_have_spaces = sum(" " in cell for cell in first_cells) > len(rows) / 2

    def is_note(number: int) -> bool:
        first, *others = map(_plain, rows[number].values())
        is_worded = _NOTE.search(first) is not None or (" " in first and not codes_have_spaces)
        return is_worded and not any(others)

    has_one_column = all(not any(map(_plain, list(row.values())[1:])) for row in rows.values())
    if has_one_column:
        return rows
    notes = sorted([*itertools.takewhile(is_note, rows), *_notes_below(rows, is_note)])
    if notes:
        say(f"Taking {unit}(s) {', '.join(map(str, notes))} of {name} for notes.")
    return {number: row for number, row in rows.items() if number not in notes}


def _notes_below(rows: _Rows, is_note: Callable[[int], bool]) -> list[int]:
    """Return the numbers of the last rows that are notes, or footnotes with their text in a second cell."""
    first_cells = {number: _plain(next(iter(row.values()))) for number, row in rows.items()}
    top = first_cells[min(rows)]
    codes_look_like_marks = not is_note(min(rows)) and any(mark.fullmatch(top) for mark in (_CAPTION, _FOOTNOTE_MARK))
    if codes_look_like_marks:
        return list(itertools.takewhile(is_note, reversed(first_cells)))

    candidates = []
    notes = []
    for number, first in reversed(first_cells.items()):
        is_sure = is_note(number) or _CAPTION.fullmatch(first) is not None
        if not is_sure and not _FOOTNOTE_MARK.fullmatch(first):
            break
        candidates.append(number)
        follows_empty_row = number - 1 not in rows
        if is_sure or follows_empty_row:
            notes = candidates.copy()
    return notes


def _split_lines(lines: dict[int, object], is_numbered: bool, labels: Collection[str], name: str) -> _Rows:
    """Return the cells of a list of entries. If their numbers are their codes, every line counts and is kept whole."""
    texts = {number: _plain(line) for number, line in lines.items()}
    if is_numbered:
        last = max((number for number, text in texts.items() if text), default=0)
        texts = {number: text for number, text in texts.items() if number <= last}
    else:
        texts = {number: text for number, text in texts.items() if text}
    comments = set(itertools.takewhile(lambda number: texts[number].startswith("# "), texts))
    texts = {number: text for number, text in texts.items() if number not in comments}

    entries = {number: [text] for number, text in texts.items()}
    if not is_numbered:
        indented = {number for number, line in lines.items() if str(line)[:1].isspace()}
        entries = _split_off_codes(texts, indented, labels, name)
    return {number: dict(zip(_column_numbers(len(entry)), entry, strict=True)) for number, entry in entries.items()}


def _split_off_codes(
    texts: dict[int, str], indented: Collection[int], labels: Collection[str], name: str
) -> dict[int, list[str]]:
    """Return each entry's code and title by its line's number. A name or a note stays whole."""

    def split(lines: dict[int, str]) -> dict[int, list[str]]:
        return dict(zip(lines, split_entries(list(lines.values())), strict=True))

    joined = _join_wrapped_titles(texts, indented)
    coded = {number: text for number, text in joined.items() if starts_with_code(text)}
    are_names = len(coded) <= len(joined) / 2 or any(text in labels for text in coded.values())
    if are_names:
        return split(texts)
    if are_dashed(list(joined.values())):
        return split(joined)
    _check_no_line_lacks_a_code(joined, coded, name)
    return {number: [text] for number, text in joined.items()} | split(coded)


def _join_wrapped_titles(texts: dict[int, str], indented: Collection[int]) -> dict[int, str]:
    """Return the lines without comments, and with each indented one that has no code joined to the entry above."""
    joined: dict[int, str] = {}
    entry = None
    for number, text in texts.items():
        if starts_with_code(text):
            entry = number
            joined[number] = text
        elif text.startswith("#"):
            entry = None
        elif entry is not None and number in indented and number - 1 in texts:
            joined[entry] += f" {text}"
        else:
            entry = None
            joined[number] = text
    return joined


def _check_no_line_lacks_a_code(texts: dict[int, str], coded: Collection[int], name: str) -> None:
    """Raise if a line among the entries has no code. Those above and below them may be notes."""
    inside = range(min(coded), max(coded))
    for number, text in texts.items():
        if number in inside and number not in coded:
            raise ValueError(
                f"{name}: most lines start with a code, but line {number}, {text!r}, does not. Indent it if it "
                "continues a title, or start it with # if it is a comment. If each whole line is a label, pass "
                "--label-file-delimiter tab --label-file-header-row 0"
            )
