"""The parts of an HTML page. It has no script and loads nothing, and all text is escaped here."""

import html
from collections.abc import Iterable, Sequence
from typing import Any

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
POLICY = "default-src 'none'; style-src 'unsafe-inline'"
LONGEST_TEXT = 140


def _text(text: str) -> str:
    return html.escape(text if len(text) <= LONGEST_TEXT else text[: LONGEST_TEXT - 1].rstrip() + "…")


def paragraph(text: str, lead: bool = False) -> str:
    return f"""<p{' class="lead"' * lead}>{html.escape(text)}</p>\n"""


def heading(title: str, note: str, level: int = 2) -> str:
    return f"<h{level}>{html.escape(title)}</h{level}>" + paragraph(note)


def _cell(value: Any) -> str:
    """A float is a share, a tuple is a label with its title, and a list is of example texts."""
    if isinstance(value, int | float):
        return f"{value:,}" if isinstance(value, int) else f"{value:.1%}"
    if isinstance(value, tuple):
        return _text(value[0]) + (f"<small>{_text(value[1])}</small>" if value[1] not in ("", value[0]) else "")
    if isinstance(value, list):
        return f"<ul>{''.join(f'<li>{_text(item)}</li>' for item in value)}</ul>"
    return "" if value is None else html.escape(value)


def table(header: Sequence[str], rows: Iterable[Sequence[Any]], stacked: bool = False) -> str:
    """Return a table. On a narrow screen, each row of a `stacked` one is a block of its own."""
    if not (rows := list(rows)):
        return paragraph("None.")
    names = list(map(html.escape, header))
    kinds = [
        ' class="number"' * any(isinstance(cell, int | float) for cell in cells) for cells in zip(*rows, strict=True)
    ]
    lines = ["".join(f"<th{kind}>{name}</th>" for kind, name in zip(kinds, names, strict=True))]
    for row in rows:
        cells = zip(kinds, names, map(_cell, row), strict=True)
        lines.append("".join(f'<td{kind} data-name="{name}">{cell}</td>' for kind, name, cell in cells))
    body = "".join(f"<tr>{line}</tr>\n" for line in lines)
    return f'<div class="table{" stacked" * stacked}"><table>{body}</table></div>\n'


def curve(points: Sequence[tuple[float, float]], marks: Sequence[tuple[float, float]], across: str, up: str) -> str:
    """Plot shares against shares. Places are percentages of the figure, so its text keeps its size at any width."""
    lowest = min(9, int(10 * min(y for _, y in (*points, *marks)))) / 10
    step = 2 if lowest >= 0.9 else 5 if lowest >= 0.8 else 10

    def down(y: float) -> float:
        return round(100 * (1 - y) / (1 - lowest), 2)

    parts = []
    for y in range(100, round(100 * lowest) - 1, -step):
        at = f"{down(y / 100)}%"
        parts.append(f'<line x1="0" x2="100%" y1="{at}" y2="{at}"/>')
        parts.append(f'<text x="-6" y="{at}" dy="4" text-anchor="end">{y}%</text>')
    for x in range(0, 101, 25):
        parts.append(f'<line x1="{x}%" x2="{x}%" y1="0" y2="100%"/>')
        parts.append(f'<text x="{x}%" y="100%" dy="20" text-anchor="middle">{x}%</text>')
    line = " ".join(f"{100 * x:.2f},{down(y)}" for x, y in points)
    parts += [f'<svg viewBox="0 0 100 100" preserveAspectRatio="none"><polyline points="{line}"/></svg>']
    parts += [f'<circle cx="{x:.2%}" cy="{down(y)}%" r="6"/>' for x, y in marks]
    across, up = html.escape(across), html.escape(up)
    parts += [f'<text x="50%" y="100%" dy="42" text-anchor="middle">{across}</text><text x="-40" y="-18">{up}</text>']
    return f'<figure><svg role="img" aria-label="{up}, against {across}">{"".join(parts)}</svg></figure>\n'


def page(title: str, parts: Iterable[str]) -> str:
    title = html.escape(title)
    return (
        '<!doctype html>\n<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        f'<meta http-equiv="Content-Security-Policy" content="{POLICY}"><link rel="icon" href="data:,">'
        f"<title>{title}</title><style>{STYLE}</style>\n<h1>{title}</h1>\n{''.join(parts)}</html>\n"
    )
