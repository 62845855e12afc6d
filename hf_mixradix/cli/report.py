"""The page that `evaluate --report` writes. It has no script, loads nothing, and escapes every piece of text."""

import html
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..heads.labels import IGNORED
from .predictor import Predictor

SHOWN = 12
BANDS = ((0, 2), (3, 5), (6, 20), (21, 100), (101, 2**62))
STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; max-width: 60rem; margin: 2rem auto; padding: 0 1rem; color: #1c2430 }
h2 { margin: 2rem 0 .2rem; font-size: 1.15rem } p { margin: .2rem 0 .6rem; color: #566 }
table { border-collapse: collapse; min-width: 60% } th { text-align: left; border-bottom: 2px solid #cdd }
th, td { padding: .25rem 1.2rem .25rem 0; vertical-align: top; overflow-wrap: break-word; max-width: 40rem }
td { border-bottom: 1px solid #e6eaee } td.share { white-space: nowrap } meter { width: 9rem; margin-right: .5rem }
"""


def _section(title: str, note: str, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    def cell(value: Any) -> str:
        if isinstance(value, float):
            return f'<td class="share"><meter value="{value:.4f}"></meter>{value:.1%}</td>'
        return f"<td>{html.escape(f'{value:,}' if isinstance(value, int) else value)}</td>"

    body = "".join(f"<tr>{''.join(map(cell, row))}</tr>\n" for row in rows)
    table = (
        f"<table><tr>{''.join(f'<th>{name}</th>' for name in header)}</tr>\n{body}</table>" if body else "<p>None.</p>"
    )
    return f"<h2>{title}</h2><p>{note}</p>{table}\n"


def _by_frequency(counts: Tensor, pairs: Tensor) -> Iterable[Sequence[Any]]:
    for low, high in BANDS:
        inside = (counts >= low) & (counts <= high)
        if len(rows := pairs[inside[pairs[:, 0]]]):
            band = f"{low} to {high}" if high < 2**62 else f"over {low - 1}"
            yield band, int(inside.sum()), len(rows), float((rows[:, 0] == rows[:, 1]).double().mean())


def _by_beam(head: Any, features: Tensor, labels: Tensor) -> Iterable[Sequence[Any]]:
    chosen, fixed = head.chosen_beam, (1, 4, 16, 64) if head.index_state == "fresh" else ()
    beams = {str(beam): beam for beam in fixed if head.plan.search_pays(beam) and beam < head.num_labels}
    for name, beam in {"as saved (in use)": chosen, **beams, "every label": None}.items():
        head.beam_width, exact = beam, name == "every label"
        head.topk(features[:1], 1, exact=exact)  # The first call may build the search.
        start = time.perf_counter()
        top = torch.cat([head.topk(batch, 1, exact=exact).labels[:, 0].cpu() for batch in features.split(64)])
        yield name, float((top == labels).double().mean()), f"{(time.perf_counter() - start) * 1e6 / len(top):.1f}"
    head.beam_width = chosen


def _groups(head: Any, names: Mapping[int, str], labels: Tensor, axis: int) -> Iterable[Sequence[Any]]:
    """The prefixes down to `axis` that most rows fall under, with their commonest labels."""
    everyone = torch.arange(head.num_labels, device=head.device)
    prefixes, members = head.digits(everyone)[:, axis:].flip(1).cpu().unique(dim=0, return_inverse=True)
    uses = labels.bincount(minlength=head.num_labels)
    rows = members[labels].bincount(minlength=len(prefixes))
    for group in rows.argsort(descending=True, stable=True)[:SHOWN].tolist():
        inside = (members == group).nonzero()[:, 0]
        shown = [names[label] for label in inside[uses[inside].argsort(descending=True, stable=True)][:SHOWN].tolist()]
        more = f" and {len(inside) - SHOWN:,} more" if len(inside) > SHOWN else ""
        yield ".".join(map(str, prefixes[group].tolist())), int(rows[group]), " · ".join(shown) + more


def report_page(title: str, predictor: Predictor, metrics: Mapping[str, Any], pairs: Tensor, sample: Tensor) -> str:
    """Return the page, from `[rows, 2]` true and predicted labels and the features of the first rows."""
    head, names = predictor.model.head, predictor.model.config.id2label
    known, axes = pairs[pairs[:, 0] != IGNORED], range(len(head.radices))[::-1]
    trained = predictor.record.get("counts", [])
    in_training = len(trained) == head.num_labels
    counts = torch.tensor(trained) if in_training else known[:, 0].bincount(minlength=head.num_labels)
    confused, times = known[known[:, 0] != known[:, 1]].unique(dim=0, return_counts=True)
    commonest = times.argsort(descending=True, stable=True)[:SHOWN].tolist()
    shape = f"a {head.kind} head with radices {' x '.join(map(str, head.radices))}"
    sections = [
        _section(
            "Accuracy",
            f"{metrics['rows']:,} rows and {head.num_labels:,} labels; {shape}. "
            f"{metrics['unseen_label_rows']:,} rows have a label that the model never saw, and count as wrong.",
            ["right label", "share of rows"],
            zip(
                ["is first", "is among the best five"],
                (metrics[name] for name in metrics if name.startswith(("acc", "top"))),
                strict=False,
            ),
        ),
        _section(
            "By axis",
            "In the order predicted. A tree's axis is right if the axes above it are too.",
            ["axis", "radix", "accuracy"],
            ((axis, head.radices[axis], metrics[f"axis_{axis}_accuracy"]) for axis in axes),
        ),
        _section(
            "By label frequency",
            f"Labels grouped by their number of rows in {'training' if in_training else 'this file'}.",
            ["rows for each label", "labels", "rows here", "accuracy"],
            _by_frequency(counts, known),
        ),
        _section(
            "By beam width",
            f"The head alone, on the first {len(sample):,} rows in batches of 64. Only beams that save time are shown.",
            ["beam", "accuracy", "microseconds a row"],
            _by_beam(head, sample, pairs[: len(sample), 0]),
        ),
        _section(
            "Commonest confusions",
            "",
            ["label", "predicted as", "rows"],
            ((*(names[label] for label in confused[index].tolist()), int(times[index])) for index in commonest),
        ),
        *(
            _section(
                f"Labels that share a prefix down to axis {axis}",
                "The prefixes with the most rows here.",
                ["prefix", "rows", "labels"],
                _groups(head, names, known[:, 0], axis),
            )
            for axis in axes[:-1][:3]
        ),
    ]
    title = html.escape(title)
    return (
        f'<!doctype html>\n<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        f"<title>{title}</title><style>{STYLE}</style>\n<h1>{title}</h1>\n{''.join(sections)}</html>\n"
    )
