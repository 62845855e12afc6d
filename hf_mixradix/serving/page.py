"""The parts of an HTML page. It has no script and loads nothing, and all text is escaped here."""

import html
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

STYLE = """
:root { color-scheme: light dark; --ink: #1c2430; --dim: #56626e; --rule: #dde3e8; --mark: #1769aa; --paper: #fff }
@media screen and (prefers-color-scheme: dark) {
  :root { --ink: #e4e8ec; --dim: #9aa7b3; --rule: #343c45; --mark: #6cb6f2; --paper: #15191e } }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 60rem; margin: 2rem auto; padding: 0 1rem;
  color: var(--ink); background: var(--paper); overflow-wrap: break-word }
h1 { font-size: 1.5rem; margin-bottom: .3rem } h2 { margin: 2.4rem 0 .2rem; font-size: 1.2rem }
h3 { margin: 1.6rem 0 .2rem; font-size: 1rem } p { margin: .2rem 0 .7rem; color: var(--dim); max-width: 46rem }
p.lead { font-size: 1.1rem; color: var(--ink) } .table { overflow-x: auto } table { border-collapse: collapse }
th { text-align: left; vertical-align: bottom; border-bottom: 2px solid var(--rule) }
th, td { padding: .3rem 1.4rem .3rem 0 } th:last-child, td:last-child { padding-right: 0 }
td { vertical-align: top; border-bottom: 1px solid var(--rule); max-width: 24rem; unicode-bidi: plaintext }
.number { text-align: right; font-variant-numeric: tabular-nums } td.number { white-space: nowrap }
small { display: block; font-size: .9em; color: var(--dim) } ul { margin: 0; padding-left: 1rem }
figure { margin: 1rem 1.2rem 4rem 2.8rem; max-width: 42rem } svg { overflow: visible }
figure > svg { display: block; width: 100%; height: 17rem; margin-top: 2.4rem; font-size: 13px; fill: var(--dim) }
line { stroke: var(--rule) } circle { fill: var(--mark); stroke: var(--paper); stroke-width: 2 }
polyline { fill: none; stroke: var(--mark); stroke-width: 2.5; vector-effect: non-scaling-stroke }
@media (max-width: 40rem) { body { font-size: 14px } th, td { padding-right: .6rem }
  .stacked tr { display: block; padding: .5rem 0; border-bottom: 1px solid var(--rule) }
  .stacked tr:first-child { display: none } .stacked table, .stacked tbody { display: block }
  .stacked td { display: block; border: 0; padding: .1rem 0 .1rem 5.5rem; text-align: left; max-width: none }
  .stacked td::before { content: attr(data-name); float: left; margin-left: -5.5rem; color: var(--dim) } }
"""
CONTENT_SECURITY_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
MAX_CHARACTERS = 140
"""A longer label or quoted input is cut short."""


class TitledLabel(NamedTuple):
    name: str
    title: str

    @property
    def has_title(self) -> bool:
        return self.title not in ("", self.name)


Cell = str | int | float | TitledLabel | list[str] | None
"""An int is a count, a float is a share, and a list gets bullets."""
TableRow = Sequence[Cell]
Point = tuple[float, float]


def page(title: str, parts: Iterable[str]) -> str:
    title = html.escape(title)
    return (
        '<!doctype html>\n<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        f'<meta http-equiv="Content-Security-Policy" content="{CONTENT_SECURITY_POLICY}">'
        '<link rel="icon" href="data:,">'
        f"<title>{title}</title><style>{STYLE}</style>\n<h1>{title}</h1>\n{''.join(parts)}</html>\n"
    )


def paragraph(text: str, lead: bool = False) -> str:
    attributes = ' class="lead"' if lead else ""
    return f"<p{attributes}>{html.escape(text)}</p>\n"


def heading(title: str, note: str) -> str:
    """Return an `<h2>` with a paragraph under it."""
    return f"<h2>{html.escape(title)}</h2>" + paragraph(note)


def table(header: Sequence[str], rows: Iterable[TableRow], stacked: bool = False) -> str:
    """Return a table. On a narrow screen, each row of a `stacked` one is a block of its own."""
    rows = list(rows)
    if not rows:
        return paragraph("None.")
    names = [html.escape(name) for name in header]
    alignments = [_alignment(column) for column in zip(*rows, strict=True)]
    lines = ["".join(f"<th{alignment}>{name}</th>" for alignment, name in zip(alignments, names, strict=True))]
    for row in rows:
        cells = zip(alignments, names, map(_cell, row), strict=True)
        lines.append("".join(f'<td{alignment} data-name="{name}">{cell}</td>' for alignment, name, cell in cells))
    body = "".join(f"<tr>{line}</tr>\n" for line in lines)
    classes = "table stacked" if stacked else "table"
    return f'<div class="{classes}"><table>{body}</table></div>\n'


def _alignment(column: Iterable[Cell]) -> str:
    has_numbers = any(isinstance(cell, int | float) for cell in column)
    return ' class="number"' if has_numbers else ""


def _cell(value: Cell) -> str:
    if value is None:
        return ""
    if isinstance(value, int):
        return f"{value:,}"
    if isinstance(value, float):
        return f"{value:.1%}"
    if isinstance(value, TitledLabel):
        title = f"<small>{_shortened(value.title)}</small>" if value.has_title else ""
        return _shortened(value.name) + title
    if isinstance(value, list):
        items = "".join(f"<li>{_shortened(item)}</li>" for item in value)
        return f"<ul>{items}</ul>"
    return html.escape(value)


def _shortened(text: str) -> str:
    if len(text) > MAX_CHARACTERS:
        text = text[: MAX_CHARACTERS - 1].rstrip() + "…"
    return html.escape(text)


def curve(points: Sequence[Point], marks: Sequence[Point], x_label: str, y_label: str) -> str:
    """Return an SVG plot of shares against shares: a line through `points`, and a dot at each of `marks`.

    Positions are percentages of the figure, so that its text keeps its size at any width.
    """
    lowest = min(y for _, y in (*points, *marks))
    y_min = min(9, int(10 * lowest)) / 10  # Rounded down to a tenth, and 0.9 at most.
    x_label = html.escape(x_label)
    y_label = html.escape(y_label)
    line = " ".join(f"{100 * x:.2f},{_from_top(y, y_min)}" for x, y in points)
    parts = [
        *_grid(y_min),
        f'<svg viewBox="0 0 100 100" preserveAspectRatio="none"><polyline points="{line}"/></svg>',
        *(f'<circle cx="{x:.2%}" cy="{_from_top(y, y_min)}%" r="6"/>' for x, y in marks),
        f'<text x="50%" y="100%" dy="42" text-anchor="middle">{x_label}</text>',
        f'<text x="-40" y="-18">{y_label}</text>',
    ]
    return f'<figure><svg role="img" aria-label="{y_label}, against {x_label}">{"".join(parts)}</svg></figure>\n'


def _from_top(y: float, y_min: float) -> float:
    """Return how far down the figure a share lies, as a percentage."""
    return round(100 * (1 - y) / (1 - y_min), 2)


def _grid(y_min: float) -> Iterator[str]:
    """Yield the grid's lines and their tick labels."""
    if y_min >= 0.9:
        step = 2
    elif y_min >= 0.8:
        step = 5
    else:
        step = 10
    for percent in range(100, round(100 * y_min) - 1, -step):
        y = f"{_from_top(percent / 100, y_min)}%"
        yield f'<line x1="0" x2="100%" y1="{y}" y2="{y}"/>'
        yield f'<text x="-6" y="{y}" dy="4" text-anchor="end">{percent}%</text>'
    for percent in range(0, 101, 25):
        yield f'<line x1="{percent}%" x2="{percent}%" y1="0" y2="100%"/>'
        yield f'<text x="{percent}%" y="100%" dy="20" text-anchor="middle">{percent}%</text>'
