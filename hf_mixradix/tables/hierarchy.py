"""Finding the hierarchy of a code book that has no parent column: in its codes, its paths or its levels.

Codes are given in the book's order, and `Parents` maps each code that has a parent to that parent.
"""

import itertools
import re
import statistics
import string
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

# Chosen by hand.
SURE_SHARE = 0.5
"""Codes can show a hierarchy beyond doubt only if this share of the leaves gets a parent."""
CHANCE_SHARE = 0.2
"""If fewer get one, that is put down to chance."""
REGULAR_SHARE = 0.9
"""The share of parents that must look alike for a hierarchy to count as regular."""
MAX_DISTANCE = 4
"""A heading has at most this many more trailing zeros than its leaves."""

PATH_SEPARATOR = " > "
_WORDS = re.compile(r"[a-z]{2}|\s\D|^\D*\s")
_STEP_IN_WORDS = re.compile(PATH_SEPARATOR + r"(?![-$€£]?\d)")
_RANGE = re.compile(r"([A-Z]?\d\w*) ?[-\u2013] ?([A-Z]?\d\w*)")
_SECTION = re.compile(r"[A-Z]|[IVX]+")
_LAST_NUMBER = re.compile(r"(.*?)(\d{1,18})(\.0)?")
_DIGIT_BETWEEN_DOTS = re.compile(r"\.\d\.\d")
_TO_ZEROS = str.maketrans("123456789", "0" * 9)
_CHECK_DIGIT = re.compile(r"(?<=\d{6})-\d$")

Parents = dict[str, str]


class CodeHierarchy(NamedTuple):
    """What the spelling of a book's codes shows."""

    certain: Parents
    doubtful: Parents
    """Links that are as likely as not."""
    unlikely: Parents
    """Links that look like chance, as between the serial numbers 1 and 10."""


def parents_from_paths(paths: Mapping[str, str]) -> Parents:
    """Read paths such as `Food > Bread`, given by code. A step that has no row is named by its path."""
    if sum(PATH_SEPARATOR in path for path in paths.values()) < len(paths) / 2:
        return {}
    codes_by_path = {path: code for code, path in paths.items()}
    parents = {}
    for code, path in paths.items():
        while PATH_SEPARATOR in path:
            path = path.rpartition(PATH_SEPARATOR)[0].rstrip()
            parents[code] = codes_by_path.get(path, path)
            code = parents[code]
    return parents


def parents_from_titles(titles: Mapping[str, str]) -> Parents:
    """Read titles as paths, unless their signs mostly compare with numbers, as in `BMI > 30`."""
    with_signs = [title for title in titles.values() if PATH_SEPARATOR in title]
    are_comparisons = _most([_STEP_IN_WORDS.search(title) is None for title in with_signs])
    return {} if are_comparisons else parents_from_paths(titles)


def parents_from_levels(levels: Mapping[str, str]) -> Parents:
    """Read an outline, in which a row belongs to the nearest one above it of a higher level.

    Levels rank in the order in which they first appear. Nothing is returned if they do not form an outline, as in a
    book that is sorted by level, or one whose levels are those of skill.
    """
    ranks = {level: rank for rank, level in enumerate(dict.fromkeys(levels.values()))}
    numbers = [int(level) for level in ranks if level.isdecimal()]
    if numbers != sorted(numbers):
        return {}
    depths = [ranks[level] for level in levels.values()]
    steps = list(itertools.pairwise([*depths, 0]))
    has_gap = any(after > before + 1 for before, after in steps)
    if has_gap or (0, 0) in steps or depths == sorted(depths):
        return {}

    parents = {}
    headings: list[str] = []
    for code, depth in zip(levels, depths, strict=True):
        del headings[depth:]
        if headings:
            parents[code] = headings[-1]
        headings.append(code)
    return parents


def parents_from_codes(codes: Sequence[str]) -> CodeHierarchy:
    """Read lettered sections (`A` above `01`), ranges (`31-33`), prefixes (`711`) and trailing zeros (`11-1000`)."""
    sections = _sections(codes)
    section_names = set(sections.values())
    ranges = _ranges(codes)
    plain = [code for code in codes if code not in section_names and code not in ranges and not _WORDS.search(code)]

    outer = sections | _range_parents([*ranges, *plain], ranges)
    found = _read_prefixes(plain, codes, outer)
    if not found.certain and not found.doubtful:
        zeros = _read_zeros(plain, codes)
        found = zeros._replace(unlikely=found.unlikely or zeros.unlikely)
    return found._replace(certain=outer | found.certain)


def stray_sections(codes: Collection[str], parents: Parents) -> set[str]:
    """Return the lettered sections of a hierarchical book in which, once sorted, their codes do not follow them."""
    alone = set(codes) - parents.keys() - set(parents.values())
    lettered = {code for code in alone if _SECTION.fullmatch(code)}
    is_series = lettered >= {"A", "B"} or lettered >= {"I", "II"}
    return lettered if parents and is_series else set()


def _read_prefixes(plain: Sequence[str], codes: Sequence[str], outer: Parents) -> CodeHierarchy:
    """Judge the links between the `plain` codes. Among all the `codes`, sections and ranges gave the `outer` ones."""
    links = _within_sections(_prefix_parents(plain, within_numbers=True), codes)
    marked = _prefix_parents(plain, within_numbers=False)
    if _dots_mark_levels(plain):
        # Only a code that has no dot, and no dotted child, can still be a prefix, as 1 is in 1, 11, 11.1 and 11.1.1.
        above_dots = set(marked.values())
        undotted = {code: parent for code, parent in links.items() if "." not in parent and parent not in above_dots}
        links = undotted | marked
    within_numbers = {code: parent for code, parent in links.items() if marked.get(code) != parent}
    unlikely: Parents = {}
    if _prefixes_count_on(within_numbers, plain):
        unlikely = within_numbers
        links = marked

    share = _leaf_share(links, codes)
    is_well_marked = _leaf_share(outer | marked, codes) >= SURE_SHARE
    if is_well_marked or (share >= SURE_SHARE and _siblings_are_as_long(links)):
        return CodeHierarchy(links, {}, {})
    if share >= CHANCE_SHARE and _headings_come_first(links, codes):
        return CodeHierarchy({}, links, unlikely)
    return CodeHierarchy({}, {}, unlikely | links)


def _read_zeros(plain: Sequence[str], codes: Sequence[str]) -> CodeHierarchy:
    """Like `_read_prefixes`. A level has one digit, or two if the last one carries over, as from 1509 to 1510."""
    known = set(plain)
    width = 1
    links = _zero_parents(plain, width)
    tens = {parent for parent in links.values() if not parent.endswith("00")}
    if _most([_follows_another(code, known) for code in tens]):
        width = 2
        links = _zero_parents(plain, width)

    share = _leaf_share(links, codes)
    if share < CHANCE_SHARE or _zeros_count_on(links, known) or not _leaves_are_as_far(links, width):
        return CodeHierarchy({}, {}, links)
    has_several_levels = not links.keys().isdisjoint(links.values())  # One, as in 200 and 201, could be anything.
    if has_several_levels and share >= SURE_SHARE:
        return CodeHierarchy(links, {}, {})
    return CodeHierarchy({}, links, {})


def _most(answers: Collection[bool], share: float = 0.5) -> bool:
    return sum(answers) > share * len(answers)


def _has_digit(code: str) -> bool:
    return any(character.isdigit() for character in code)


def _leaf_share(parents: Parents, codes: Sequence[str]) -> float:
    """Return the share of the leaves that have a parent."""
    leaves = set(codes) - set(parents.values())
    return len(leaves & parents.keys()) / len(leaves)


def _sections(codes: Sequence[str]) -> Parents:
    """Put each code under the lettered one above it, in a book that starts with one, and has digits after each."""
    lettered = {code for code in codes if code.isalpha() and code.isupper()}
    headings = {code for code, following in itertools.pairwise(codes) if code in lettered and _has_digit(following)}
    if codes[0] not in headings or len(headings) <= len(lettered) / 2:
        return {}
    if len(headings) == 1 and len(codes[0]) > 1:  # A lone `NA` or `OTHER` is a label.
        return {}

    parents = {}
    section = codes[0]
    for code in codes:
        if code in headings:
            section = code
        elif code not in lettered:
            parents[code] = section
    return parents


def _within_sections(links: Parents, codes: Sequence[str]) -> Parents:
    """Drop links such as that from 10 in section C to 1 in section A, which was 01 before it lost its zero."""
    sections = _sections(codes)
    first_codes = [code for above, code in itertools.pairwise(codes) if sections.get(code) == above]
    top_width = max(map(_leading_digits, first_codes), default=0)

    kept = {}
    for code, parent in links.items():
        cuts_top_number = len(parent) < _leading_digits(code) <= top_width
        if not cuts_top_number or sections.get(code) == sections.get(parent):
            kept[code] = parent
    return kept


def _leading_digits(code: str) -> int:
    return len(code) - len(code.lstrip(string.digits))


def _ranges(codes: Sequence[str]) -> dict[str, tuple[str, str]]:
    """Return the first and last code of each range, narrowest first. In some books, `01-02` is an ordinary code."""
    matches = filter(None, map(_RANGE.fullmatch, codes))
    ranges = {match[0]: (match[1], match[2]) for match in matches if len(match[1]) == len(match[2])}
    if len(ranges) > len(codes) / 2 or any(first > last for first, last in ranges.values()):
        return {}
    positions = {code: position for position, code in enumerate(codes)}
    for code, (first, last) in ranges.items():
        is_below_first = positions.get(first, len(codes)) < positions[code]
        if is_below_first and first.isdecimal() and last not in positions:
            return {}
    by_last = sorted(ranges.items(), key=lambda item: item[1][1])
    return dict(sorted(by_last, key=lambda item: item[1][0], reverse=True))


def _range_parents(codes: Sequence[str], ranges: Mapping[str, tuple[str, str]]) -> Parents:
    """Put each code, and each range, under the narrowest range that holds it."""
    width = max((len(first) for first, _ in ranges.values()), default=0)
    holders: dict[tuple[str, str], list[str]] = {}
    parents = {}
    for code in codes:
        span = ranges.get(code, (code[:width], code[:width]))
        if span not in holders:
            holders[span] = [name for name, bounds in ranges.items() if _holds(bounds, span)]
        wider = [name for name in holders[span] if name != code]
        if wider:
            parents[code] = wider[0]
    return parents


def _holds(bounds: tuple[str, str], span: tuple[str, str]) -> bool:
    first, last = bounds
    return len(span[0]) >= len(first) and first <= span[0] and span[1][: len(last)] <= last


def _prefix_parents(codes: Sequence[str], within_numbers: bool) -> Parents:
    """Put each code under the longest other that it starts with. Only `within_numbers` can 71 be the parent of 711."""
    suffix = ".0" if all(code.endswith(".0") for code in codes) else ""  # A program took them for numbers.
    codes_by_stem = {code.removesuffix(suffix): code for code in codes}
    parents = {}
    for stem, code in codes_by_stem.items():
        for end in range(len(stem) - 1, 0, -1):
            cuts_number = stem[end - 1 : end + 1].isdecimal()
            if stem[:end] in codes_by_stem and (within_numbers or not cuts_number):
                parents[code] = codes_by_stem[stem[:end]]
                break
    return parents


def _zero_parents(codes: Sequence[str], width: int) -> Parents:
    """Put each code under the one that has zeros for the fewest of its last digits, `width` at a time."""
    codes_by_digits = {_CHECK_DIGIT.sub("", code): code for code in codes}
    parents = {}
    for digits, code in codes_by_digits.items():
        for end in range(len(digits) - width, 0, -width):
            rounded = digits[:end] + digits[end:].translate(_TO_ZEROS)
            # A code of zeros alone is just the first of a series.
            if rounded != digits and rounded in codes_by_digits and re.search("[1-9]", rounded):
                parents[code] = codes_by_digits[rounded]
                break
    return parents


def _leaves_are_as_far(links: Parents, width: int) -> bool:
    """Whether leaves lie equally few levels below their parents. Among sparse ids, a round one is at any distance."""

    def height(code: str) -> int:
        digits = re.sub(r"\D", "", _CHECK_DIGIT.sub("", code))
        return (len(digits) - len(digits.rstrip("0"))) // width

    leaves = links.keys() - links.values()
    distances = [height(links[leaf]) - height(leaf) for leaf in leaves]
    usual = statistics.mode(distances)
    return usual <= MAX_DISTANCE and _most([distance == usual for distance in distances], REGULAR_SHARE)


def _children(parents: Parents) -> dict[str, list[str]]:
    children = defaultdict(list)
    for code, parent in parents.items():
        children[parent].append(code)
    return children


def _prefixes_count_on(links: Parents, codes: Sequence[str]) -> bool:
    """Whether codes are serial numbers, in which the first "child" of 2, which is 20, comes right after 19."""
    known = set(codes)
    first_children = [min(children, key=lambda code: (len(code), code)) for children in _children(links).values()]
    row_above = {code: above for above, code in itertools.pairwise(codes)}
    linked = {*links, *links.values()}

    def follows_a_gap(code: str) -> bool:
        """Whether it stands as 1.10 does below 1.8, and not right below its heading or that of other codes."""
        above = row_above.get(code, "")
        stem = code.rpartition(".")[0]
        is_beside = bool(stem) and above.rpartition(".")[0] == stem
        return is_beside and above not in linked and len(above) < len(code)

    def has_plain_siblings(code: str) -> bool:
        """Whether it stands as 1.10 does between 1.1 and a 1.2 that has nothing below it, in a book sorted as text."""
        stem, _, number = links[code].rpartition(".")
        siblings = known.intersection(f"{stem}.{digit}" for digit in "23456789")
        return stem.isdecimal() and number == "1" and bool(siblings) and siblings.isdisjoint(linked)

    def is_on_parents_level(code: str) -> bool:
        """Whether it is as 10 is to 1, where there are both 10.1 and 1.1."""
        return f"{code}.1" in known and f"{links[code]}.1" in known

    signs = (follows_a_gap, has_plain_siblings, is_on_parents_level)
    return _most([_follows_another(code, known) or any(sign(code) for sign in signs) for code in first_children])


def _dots_mark_levels(codes: Sequence[str]) -> bool:
    """Whether each level adds a dot and a whole number, as in 1.1.1. In 01.11.1, a digit alone can add a level."""
    deep = [code for code in codes if code.count(".") > 1]
    return _most([_DIGIT_BETWEEN_DOTS.search(code) is not None for code in deep], CHANCE_SHARE)


def _zeros_count_on(links: Parents, known: Collection[str]) -> bool:
    """Whether codes are serial numbers, in which the "heading" 120 comes right after 119, or that have no gap."""
    headings = set(links.values())
    if len(headings) == 1:
        return all(_follows_another(code, known) for code in links)
    return _most([_follows_another(heading, known) for heading in headings])


def _follows_another(code: str, known: Collection[str]) -> bool:
    """Whether a code ends in a number, and the code with the number before it is known."""
    match = _LAST_NUMBER.fullmatch(code)
    if not match:
        return False
    stem, number, suffix = match.groups("")
    previous = str(int(number) - 1)
    spelling = previous.zfill(len(number))
    is_padded = number.startswith("0")
    return stem + spelling + suffix in known or (not is_padded and stem + previous + suffix in known)


def _siblings_are_as_long(links: Parents) -> bool:
    lengths = [set(map(len, children)) for children in _children(links).values()]
    return _most([len(distinct) == 1 for distinct in lengths], REGULAR_SHARE)


def _headings_come_first(links: Parents, codes: Sequence[str]) -> bool:
    """Whether parents stand right above a child, as they do in a published book."""
    following = dict(itertools.pairwise(codes))
    is_above_child = [links.get(following.get(parent, "")) == parent for parent in set(links.values())]
    return _most(is_above_child, REGULAR_SHARE)
