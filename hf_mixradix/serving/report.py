"""An HTML page about `evaluate`'s results: how much can be coded, and where the model goes wrong."""

import os
from collections.abc import Iterator
from pathlib import PurePath

import torch
from torch import Tensor

from ..fitting.metrics import METRIC_K, NO_LABEL, POSITIVE_THRESHOLD, REPORTED_PRECISIONS
from .evaluation import Results
from .page import TitledLabel, curve, heading, page, paragraph, table

# The page's layout. Chosen by hand.
TABLE_ROWS = 12
QUOTED_INPUTS = 3
QUOTE_CANDIDATES = 30
"""The examples of a confusion among which distinct inputs are looked for."""
CURVE_POINTS = 200
CURVE_START = 30
"""The curve starts at this many decisions, since the first few would make it leap."""
MIN_SUPPORT = 5
"""A label with fewer examples says little about itself."""
HEADLINE_PRECISION = 0.95
FREQUENCY_BANDS = {
    "none": (0, 0),
    "1 to 2": (1, 2),
    "3 to 5": (3, 5),
    "6 to 20": (6, 20),
    "21 to 100": (21, 100),
    "over 100": (101, torch.iinfo(torch.int64).max),
}

METRIC_DESCRIPTIONS = {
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


def report_page(results: Results, title: str = "Evaluation") -> str:
    """Return one self-contained HTML page. It quotes some of the inputs, so it is as private as they are."""
    if not len(results.rankings):  # Every row is coded only to a group.
        return page(title, list(_levels_section(results)))
    parts = [
        *_headline(results),
        *_coverage_section(results),
        *_accuracy_section(results),
        *_levels_section(results),
        *_weakest_labels_section(results),
        *_confusions_section(results),
        *_frequency_section(results),
    ]
    return page(title, parts)


def _titled(results: Results, label: int) -> TitledLabel:
    name = results.name(label)
    return TitledLabel(name, results.predictor.texts.get(name, ""))


def _largest_first(counts: Tensor) -> Tensor:
    return counts.argsort(descending=True, stable=True)


def _headline(results: Results) -> Iterator[str]:
    rankings = results.rankings
    yield paragraph(f"{len(rankings):,} rows, and a model with {rankings.num_labels:,} labels.")
    if results.promises:
        check = min(results.promises, key=lambda check: abs(check.promised - HEADLINE_PRECISION))
        yield paragraph(
            f"At a promised precision of {100 * check.promised:g}%, the model codes {check.coverage:.0%} of these "
            f"rows, and {check.precision:.1%} of those are right.",
            lead=True,
        )


def _coverage_section(results: Results) -> Iterator[str]:
    """Precision against coverage, with the model's promises marked on the curve."""
    rankings = results.rankings
    are_right = "have no wrong label, though they may lack a right one" if rankings.multi_label else "are right"
    yield heading(
        "How much can be coded, and at what precision",
        "The model codes the rows that it is surest of, and leaves the others to people. Precision is the share of "
        f"the coded rows that {are_right}.",
    )
    scores = rankings.top_scores[rankings.top_scores > 0].sort(descending=True).values
    if not len(scores):
        return
    first = min(len(scores) // 10, CURVE_START)
    ranks = torch.linspace(first, len(scores) - 1, CURVE_POINTS, dtype=torch.float64).long()
    coverage, precision = rankings.decided(scores[ranks])
    points = list(zip(coverage.tolist(), precision.tolist(), strict=True))
    marks = [(check.coverage, check.precision) for check in results.promises]
    yield curve(points, marks, "rows coded", "precision")

    calibration = results.calibration
    if calibration is None or not results.promises:
        yield paragraph("The model has no thresholds that decide a row here, so this is hindsight and no promise.")
        best = [(f"{goal:.0%}", float(coverage.where(precision >= goal, 0).max())) for goal in REPORTED_PRECISIONS]
        yield table(["precision", "rows coded"], best)
        return
    yield paragraph(
        f"The dots are what --precision promises, with {calibration.confidence:.0%} confidence, from "
        f"{calibration.rows:,} held-out rows. A promise holds only for rows that are like those."
    )
    rows = []
    for check in results.promises:
        expected_coverage = calibration.level(check.promised).coverage
        decisions = round(check.coverage * len(rankings))
        rows.append((f"{100 * check.promised:g}%", expected_coverage, check.coverage, decisions, check.precision))
    yield table(["promised precision", "expected to be coded", "coded here", "rows", "precision here"], rows)


def _accuracy_section(results: Results) -> Iterator[str]:
    metrics = results.metrics
    note = ""
    if results.rankings.multi_label:
        note += f"F1 takes the labels whose probability is above {POSITIVE_THRESHOLD}. "
    if metrics["unseen_label_rows"]:
        note += f"{metrics['unseen_label_rows']:,} row(s) have a label that the model lacks, which counts as an error."
    if results.ruled_rows:
        note += f" {results.ruled_rows:,} row(s) have a ruling, such as a correction or a code's own title."
    yield heading("Accuracy", note)
    k = min(METRIC_K, results.rankings.num_labels)
    described = [(name.format(k=k), words.format(k=k)) for name, words in METRIC_DESCRIPTIONS.items()]
    yield table(["measure", "value"], [(words, metrics[name]) for name, words in described if name in metrics])


def _levels_section(results: Results) -> Iterator[str]:
    if results.levels:
        yield heading(
            "Accuracy at each level of the code book",
            "Level 1 has the broadest groups. A row counts at each level down to that of its own code.",
        )
        yield table(["level", "rows", "right"], results.levels)


def _weakest_labels_section(results: Results) -> Iterator[str]:
    tallies = results.rankings.by_label
    f1 = tallies.f1
    errors = tallies.support + tallies.chosen - 2 * tallies.true_positives
    min_support = MIN_SUPPORT if (errors[tallies.support >= MIN_SUPPORT] > 0).any() else 1
    yield heading(
        "Weakest labels",
        f"The lowest F1 among labels with at least {min_support} row(s) here. Recall is the share of a label's rows "
        "that got it; precision is the share of the rows that got it which should have.",
    )
    # The lowest F1 first, and among equals the most errors.
    order = _largest_first(errors)
    order = order[f1[order].argsort(stable=True)]
    is_listed = (tallies.support >= min_support) & (errors > 0)
    rows = []
    for index in order[is_listed[order]][:TABLE_ROWS].tolist():
        label, support, chosen, true_positives = (int(column[index]) for column in tallies)
        precision = true_positives / chosen if chosen else None
        rows.append((_titled(results, label), support, true_positives / support, precision, float(f1[index])))
    yield table(["label", "rows", "recall", "precision", "F1"], rows)


def _confusions_section(results: Results) -> Iterator[str]:
    """The commonest pairs of a right label that an example missed and the likeliest wrong one that it got."""
    rankings = results.rankings
    if rankings.multi_label:
        yield heading("Commonest confusions", "A label that was missed, with the likeliest wrong one that the row got.")
    else:
        yield heading("Commonest confusions", "With the first rows of each.")

    is_wrong = rankings.chosen & ~rankings.hits
    first_wrong = rankings.top.gather(1, is_wrong.byte().argmax(1, keepdim=True))[:, 0]
    given = rankings.top.where(rankings.chosen, NO_LABEL)
    is_missed = torch.stack([(right >= 0) & (given != right[:, None]).all(1) for right in rankings.labels.T], 1)
    examples, places = (is_missed & is_wrong.any(1, keepdim=True)).nonzero().T
    # Each pair is packed into one number, since those are much quicker to count.
    packed = rankings.labels[examples, places] * rankings.num_labels + first_wrong[examples]
    pairs, pair_indices, counts = packed.unique(return_inverse=True, return_counts=True)

    rows = []
    for index in _largest_first(counts)[:TABLE_ROWS].tolist():
        missed, given_instead = divmod(int(pairs[index]), rankings.num_labels)
        candidates = examples[pair_indices == index][:QUOTE_CANDIDATES].tolist()
        quotes = list(dict.fromkeys(_quote(results, example) for example in candidates))[:QUOTED_INPUTS]
        rows.append((_titled(results, missed), _titled(results, given_instead), int(counts[index]), quotes))
    yield table(["right label", "given", "rows", "examples"], rows, stacked=True)


def _quote(results: Results, example: int) -> str:
    """Return an example's text, or its image's folder and file name."""
    given = results.inputs[example]
    if not results.predictor.reads_images:
        return str(given)
    if isinstance(given, str | os.PathLike):
        return "/".join(PurePath(given).parts[-2:])
    return f"image {example + 1}"


def _frequency_section(results: Results) -> Iterator[str]:
    """Recall by how many examples a label had in training, or if that is not recorded, how many it has here."""
    tallies = results.rankings.by_label
    num_labels = results.rankings.num_labels
    training_counts = results.predictor.record.get("counts", [])
    if len(training_counts) == num_labels:
        source = "training"
        frequencies = torch.tensor([*training_counts, 0])[tallies.ids.clamp_max(num_labels)]  # Unseen labels had none.
    else:
        source = "this file"
        frequencies = tallies.support
    yield heading("Rare and common labels", f"Labels by their rows in {source}.")

    rows = []
    for band, (low, high) in FREQUENCY_BANDS.items():
        inside = (frequencies >= low) & (frequencies <= high) & (tallies.support > 0)
        support = int(tallies.support[inside].sum())
        if support:
            rows.append((band, int(inside.sum()), support, int(tallies.true_positives[inside].sum()) / support))
    yield table(["rows for each label", "labels here", "rows here", "recall"], rows)
