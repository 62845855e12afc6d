"""A page about `evaluate`'s results: first what a team's lead needs, and then the head's own tables."""

import os
import time
from collections.abc import Iterator, Sequence
from pathlib import PurePath
from typing import Any

import torch
from torch import Tensor

from .evaluation import LIKELY, USUAL_PRECISIONS, Results
from .page import curve, heading, page, paragraph, table

SHOWN = 12
EXAMPLES = 3
LEAST_CODED = 30
POINTS = 200
LEAST_ROWS = 5
"""A label with fewer says little about itself."""
BANDS = ((0, 0), (1, 2), (3, 5), (6, 20), (21, 100), (101, 2**62))
METRICS = {
    "accuracy": "Accuracy: the first label is right",
    "top{k}_accuracy": "The right label is among the best {k}",
    "precision_at_1": "Precision at 1: the first label is right",
    "precision_at_{k}": "Precision at {k}: the best {k} labels that are right",
    "recall_at_{k}": "Recall at {k}: the right labels that are among the best {k}",
    "ndcg_at_{k}": "nDCG at {k}: the same, with more weight on the first places",
    "psp_at_{k}": "Propensity-scored precision at {k}: with more weight on rare labels",
    "micro_f1": "Micro F1: every decision counts alike",
    "macro_f1": "Macro F1: every label counts alike",
    "calibration_error": "Calibration error: the gap between the first label's score and how often it is right",
}
Rows = Iterator[Sequence[Any]]


def _titled(results: Results, label: int) -> tuple[str, str]:
    return (name := results.name(label)), results.predictor.texts.get(name, "")


def _coverage(results: Results) -> Iterator[str]:
    scores, promises = results.scores[:, 0], results.promises
    right = "have no wrong label, though they may lack a right one" if results.predictor.multi_label else "are right"
    yield heading(
        "How much can be coded, and at what precision",
        f"The model codes the rows that it is surest of, and leaves the others to people. Precision is the share of "
        f"the coded rows that {right}.",
    )
    if not len(scores := scores[scores > 0].sort(descending=True).values):
        return
    # The first few rows alone would make the curve leap.
    places = torch.linspace(min(len(scores) // 10, LEAST_CODED), len(scores) - 1, POINTS, dtype=torch.float64).long()
    coverage, precision = results.decided(scores[places])
    points = list(zip(coverage.tolist(), precision.tolist(), strict=True))
    yield curve(points, [promise[1:] for promise in promises], "rows coded", "precision")
    if promises:
        calibration = results.predictor.model.calibration
        yield paragraph(
            f"The dots are what --precision promises, with {calibration.confidence:.0%} confidence, from "
            f"{calibration.rows:,} held-out rows. A promise holds only for rows that are like those."
        )
        rows = [
            (f"{100 * level.precision:g}%", level.coverage, coded, round(coded * len(results.top)), found)
            for level, coded, found in promises
        ]
        yield table(["promised precision", "expected to be coded", "coded here", "rows", "precision here"], rows)
    else:
        yield paragraph("The model has no thresholds that decide a row here, so this is hindsight and no promise.")
        best = ((f"{wanted:.0%}", float((coverage * (precision >= wanted)).max())) for wanted in USUAL_PRECISIONS)
        yield table(["precision", "rows coded"], best)


def _accuracy(results: Results) -> Iterator[str]:
    metrics, k = results.metrics, min(5, results.predictor.model.head.num_labels)
    note = f"F1 takes the labels whose probability is above {LIKELY}. " * results.predictor.multi_label
    if unseen := metrics["unseen_label_rows"]:
        note += f"{unseen:,} row(s) have a label that the model lacks, which counts as an error."
    yield heading("Accuracy", note)
    named = ((name.format(k=k), words.format(k=k)) for name, words in METRICS.items())
    yield table(["measure", "value"], ((words, metrics[name]) for name, words in named if name in metrics))


def _weakest(results: Results) -> Iterator[str]:
    ids, right, chosen, both = results.by_label
    f1, errors = 2 * both.double() / (right + chosen), right + chosen - 2 * both
    least = LEAST_ROWS if ((right >= LEAST_ROWS) & (errors > 0)).any() else 1
    order = errors.argsort(descending=True, stable=True)
    order = order[f1[order].argsort(stable=True)]
    yield heading(
        "Weakest labels",
        f"The lowest F1 among labels with at least {least} row(s) here. Recall is the share of a label's rows that "
        "got it; precision is the share of the rows that got it which should have.",
    )
    rows = []
    for index in order[(right[order] >= least) & (errors[order] > 0)][:SHOWN].tolist():
        hit, count, given = int(both[index]), int(right[index]), int(chosen[index])
        shares = hit / count, hit / given if given else None, float(f1[index])
        rows.append((_titled(results, int(ids[index])), count, *shares))
    yield table(["label", "rows", "recall", "precision", "F1"], rows)


def _example(results: Results, row: int) -> str:
    given = results.inputs[row]
    if not results.predictor.reads_images:
        return given
    return "/".join(PurePath(given).parts[-2:]) if isinstance(given, str | os.PathLike) else f"image {row + 1}"


def _confusions(results: Results) -> Iterator[str]:
    wrong, labels = results.chosen & ~results.hits, results.labels
    instead = results.top.gather(1, wrong.byte().argmax(1, keepdim=True))[:, 0]
    given = results.top.where(results.chosen, -1)
    missed = torch.stack([(column >= 0) & (given != column[:, None]).all(1) for column in labels.T], 1)
    rows, places = (missed & wrong.any(1, keepdim=True)).nonzero().T
    base = results.predictor.model.head.num_labels
    pairs, of_row, counts = (labels[rows, places] * base + instead[rows]).unique(
        return_inverse=True, return_counts=True
    )
    note = "A label that was missed, with the likeliest wrong one that the row got."
    yield heading("Commonest confusions", note if results.predictor.multi_label else "With the first rows of each.")
    found = []
    for index in counts.argsort(descending=True, stable=True)[:SHOWN].tolist():
        examples = dict.fromkeys(_example(results, row) for row in rows[of_row == index][: 10 * EXAMPLES].tolist())
        right, given_instead = (_titled(results, label) for label in divmod(int(pairs[index]), base))
        found.append((right, given_instead, int(counts[index]), list(examples)[:EXAMPLES]))
    yield table(["right label", "given", "rows", "examples"], found, stacked=True)


def _by_frequency(results: Results, counts: Tensor | None) -> Rows:
    ids, right, _, both = results.by_label
    seen = right if counts is None else counts[ids.clamp_max(len(counts) - 1)] * (ids < len(counts))
    for low, high in BANDS:
        inside = (seen >= low) & (seen <= high) & (right > 0)
        if rows := int(right[inside].sum()):
            band = "none" if not high else f"{low} to {high}" if high < 2**62 else f"over {low - 1}"
            yield band, int(inside.sum()), rows, int(both[inside].sum()) / rows


def _by_beam(head: Any, features: Tensor, labels: Tensor) -> Rows:
    chosen, fixed = head.chosen_beam, (1, 4, 16, 64) if head.index_state == "fresh" else ()
    beams = {str(beam): beam for beam in fixed if head.plan.search_pays(beam) and beam < head.num_labels}
    try:
        for name, beam in {"as saved (in use)": chosen, **beams, "every label": None}.items():
            head.beam_width, exact = beam, name == "every label"
            head.topk(features[:1], 1, exact=exact)  # The first call may build the search.
            start = time.perf_counter()
            top = torch.cat([head.topk(batch, 1, exact=exact).labels.cpu() for batch in features.split(64)])
            spent = (time.perf_counter() - start) * 1e6 / len(top)
            yield name, float((top == labels).any(1).double().mean()), round(spent)
    finally:
        head.beam_width = chosen


def _groups(results: Results, labels: Tensor, axis: int) -> Rows:
    """The prefixes down to `axis` that most rows fall under, with their commonest labels."""
    head = results.predictor.model.head
    ids, uses = labels.unique(return_counts=True)
    prefixes, members = head.digits(ids.to(head.device))[:, axis:].flip(1).cpu().unique(dim=0, return_inverse=True)
    rows = members.bincount(uses)
    for group in rows.argsort(descending=True, stable=True)[: SHOWN // 2].tolist():
        inside = ids[members == group][uses[members == group].argsort(descending=True, stable=True)]
        shown = [
            " ".join(dict.fromkeys(_titled(results, label)))[:60].strip() for label in inside[: EXAMPLES + 1].tolist()
        ]
        yield ".".join(map(str, prefixes[group].tolist())), int(rows[group]), len(inside), shown


def _head(results: Results) -> Iterator[str]:
    head, metrics, sample = results.predictor.model.head, results.metrics, results.sample
    known, axes = (
        results.labels[(results.labels >= 0) & (results.labels < head.num_labels)],
        range(len(head.radices))[::-1],
    )
    yield heading("Inside the model", f"It has a {head.kind} head with radices {' x '.join(map(str, head.radices))}.")
    trained = results.predictor.record.get("counts", [])
    in_training = len(trained) == head.num_labels
    yield heading("By label frequency", f"Labels by their rows in {'training' if in_training else 'this file'}.", 3)
    counts = torch.tensor(trained) if in_training else None
    yield table(["rows for each label", "labels here", "rows here", "recall"], _by_frequency(results, counts))
    if "axis_0_accuracy" in metrics:
        yield heading("By axis", "In the order predicted. A tree's axis is right if the axes above it are too.", 3)
        rows = ((axis, head.radices[axis], metrics[f"axis_{axis}_accuracy"]) for axis in axes)
        yield table(["axis", "radix", "accuracy"], rows)
    note = f"The head alone, on the first {len(sample):,} rows in batches of 64. Only beams that save time are shown."
    yield heading("By beam width", note, 3)
    yield table(
        ["beam", "first label right", "microseconds a row"], _by_beam(head, sample, results.labels[: len(sample)])
    )
    for axis in axes[:-1][:3] if len(known) else ():
        yield heading(f"Labels that share a prefix down to axis {axis}", "The prefixes with the most rows here.", 3)
        yield table(["prefix", "rows", "labels here", "commonest"], _groups(results, known, axis), stacked=True)


def report_page(results: Results, title: str = "Evaluation") -> str:
    """Return one self-contained HTML page. It quotes some of the inputs, so it is as private as they are."""
    sizes = f"{results.metrics['rows']:,} rows, and a model with {results.predictor.model.head.num_labels:,} labels."
    headline = []
    if results.promises:
        level, coded, right = min(results.promises, key=lambda promise: abs(promise[0].precision - 0.95))
        claim = f"At a promised precision of {100 * level.precision:g}%, the model codes {coded:.0%} of these rows"
        headline = [paragraph(f"{claim}, and {right:.1%} of those are right.", lead=True)]
    sections = (_coverage, _accuracy, _weakest, _confusions, _head)
    return page(title, [paragraph(sizes), *headline, *(part for section in sections for part in section(results))])
