"""An HTML page about `evaluate`'s results: first what a team's lead needs, and then the head's own tables."""

import functools
import os
import time
from collections.abc import Callable, Iterator
from pathlib import PurePath

import torch
from torch import Tensor

from ..fitting.metrics import METRIC_K, NO_LABEL, POSITIVE_THRESHOLD, REPORTED_PRECISIONS
from ..heads.head import MixedRadixClassificationHead
from ..heads.scorer import TopK
from ..heads.torch_utils import without_autocast
from .evaluation import Results
from .page import TableRow, TitledLabel, curve, heading, page, paragraph, table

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
TIMED_BEAMS = (1, 4, 16, 64)
TIMED_BATCH_SIZE = 64
PREFIX_TABLES = 3
PREFIX_ROWS = 6
LABELS_PER_PREFIX = 4
LABEL_CHARACTERS = 60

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
    parts = [
        *_headline(results),
        *_coverage_section(results),
        *_accuracy_section(results),
        *_weakest_labels_section(results),
        *_confusions_section(results),
        *_head_section(results),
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
    yield heading("Accuracy", note)
    k = min(METRIC_K, results.rankings.num_labels)
    described = [(name.format(k=k), words.format(k=k)) for name, words in METRIC_DESCRIPTIONS.items()]
    yield table(["measure", "value"], [(words, metrics[name]) for name, words in described if name in metrics])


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


def _head_section(results: Results) -> Iterator[str]:
    head = results.predictor.model.head
    yield heading("Inside the model", f"It has a {head.kind} head with radices {' x '.join(map(str, head.radices))}.")
    yield from _by_frequency(results)

    axes = list(reversed(range(len(head.radices))))
    if "axis_0_accuracy" in results.metrics:
        yield heading("By axis", "In the order predicted. A tree's axis is right if the axes above it are too.", 3)
        accuracies = [(axis, head.radices[axis], results.metrics[f"axis_{axis}_accuracy"]) for axis in axes]
        yield table(["axis", "radix", "accuracy"], accuracies)
    yield from _by_beam(results)

    labels = results.rankings.labels
    known = labels[(labels >= 0) & (labels < head.num_labels)]
    if not len(known):
        return
    for axis in axes[:-1][:PREFIX_TABLES]:
        yield heading(f"Labels that share a prefix down to axis {axis}", "The prefixes with the most rows here.", 3)
        yield table(["prefix", "rows", "labels here", "commonest"], _prefix_rows(results, known, axis), stacked=True)


def _by_frequency(results: Results) -> Iterator[str]:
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
    yield heading("By label frequency", f"Labels by their rows in {source}.", 3)

    rows = []
    for band, (low, high) in FREQUENCY_BANDS.items():
        inside = (frequencies >= low) & (frequencies <= high) & (tallies.support > 0)
        support = int(tallies.support[inside].sum())
        if support:
            rows.append((band, int(inside.sum()), support, int(tallies.true_positives[inside].sum()) / support))
    yield table(["rows for each label", "labels here", "rows here", "recall"], rows)


def _by_beam(results: Results) -> Iterator[str]:
    """The accuracy and the time of each way to search."""
    features = results.sample
    labels = results.rankings.labels[: len(features)]
    yield heading(
        "By beam width",
        f"The head alone, on the first {len(features):,} rows in batches of {TIMED_BATCH_SIZE}. Only beams that save "
        "time are shown.",
        3,
    )
    rows = []
    for name, search in _searches(results.predictor.model.head).items():
        search(features[:1])  # The first call may build the index.
        start = time.perf_counter()
        top = torch.cat([search(batch).labels.cpu() for batch in features.split(TIMED_BATCH_SIZE)])
        microseconds = (time.perf_counter() - start) * 1e6 / len(top)
        rows.append((name, float((top == labels).any(1).double().mean()), round(microseconds)))
    yield table(["beam", "first label right", "microseconds a row"], rows)


def _searches(head: MixedRadixClassificationHead) -> dict[str, Callable[[Tensor], TopK]]:
    """Return functions from features to the top label, by name. None changes the head, which may be serving."""

    @torch.no_grad()
    def fixed_beam(features: Tensor, beam: int) -> TopK:
        with without_autocast(features):
            return head.scorer.beam_topk(features.to(head.scorer.dtype), 1, beam)

    searches: dict[str, Callable[[Tensor], TopK]] = {"as saved (in use)": head.topk}
    if head.index_state == "fresh":
        for beam in TIMED_BEAMS:
            if head.plan.search_pays(beam) and beam < head.num_labels:
                searches[str(beam)] = functools.partial(fixed_beam, beam=beam)
    searches["every label"] = functools.partial(head.topk, exact=True)
    return searches


def _prefix_rows(results: Results, labels: Tensor, axis: int) -> Iterator[TableRow]:
    """Yield the prefixes down to `axis` that most of the `[n]` labels fall under, with their commonest labels."""
    head = results.predictor.model.head
    ids, support = labels.unique(return_counts=True)
    leading_digits = head.digits(ids.to(head.device))[:, axis:].flip(1).cpu()
    prefixes, prefix_indices = leading_digits.unique(dim=0, return_inverse=True)
    prefix_support = prefix_indices.bincount(support)
    for index in _largest_first(prefix_support)[:PREFIX_ROWS].tolist():
        inside = prefix_indices == index
        members = ids[inside][_largest_first(support[inside])]
        commonest = [_one_line(_titled(results, label)) for label in members[:LABELS_PER_PREFIX].tolist()]
        prefix = ".".join(map(str, prefixes[index].tolist()))
        yield prefix, int(prefix_support[index]), len(members), commonest


def _one_line(label: TitledLabel) -> str:
    line = f"{label.name} {label.title}" if label.has_title else label.name
    return line[:LABEL_CHARACTERS].strip()
