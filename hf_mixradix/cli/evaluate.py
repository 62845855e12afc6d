"""`evaluate`: accuracy on a labelled file. A label that the model never saw counts as wrong."""

import difflib
import itertools
from pathlib import Path
from typing import Any

import torch

from ..heads.labels import IGNORED
from ..training.metrics import example_sums, summarise
from .console import say
from .files import replacing
from .predictor import ROWS_AT_ONCE, Predictor
from .report import report_page
from .tables import Table, plain_label

COMPARED_NAMES = 10_000


def _likeness(first: str, second: str) -> float:
    return difflib.SequenceMatcher(None, first.casefold(), second.casefold()).quick_ratio()


def evaluate_file(source: str, table: Table, report: Path | None) -> dict[str, Any]:
    predictor = Predictor(source)
    head, config = predictor.model.head, predictor.model.config
    # A model that was not trained by this command may spell its labels in any way.
    plain = {plain_label(name): index for index, name in enumerate(config.label_names or ())}
    ids = {**plain, **config.label2id} if plain else config.label2id
    k, totals, count, unseen = (
        min(5, head.num_labels),
        torch.zeros(4 + 2 * len(head.radices), dtype=torch.float64),
        0,
        0,
    )
    pairs, sample, stranger = [], torch.zeros(0), ""
    for rows, features in predictor.features(predictor.rows(table)):
        labels = torch.tensor([ids.get(row.label, IGNORED) for row in rows], device=features.device)
        top = head.topk(features, k).labels
        totals += example_sums(head, labels, top, None).sum(0).cpu()
        count, unseen = count + len(rows), unseen + int((labels == IGNORED).sum())
        stranger = stranger or next((row.label for row in rows if row.label not in ids), "")
        if report:
            pairs.append(torch.stack([labels, top[:, 0]], dim=1).cpu())
            sample = sample if len(sample) else features[:ROWS_AT_ONCE]
    if not count:
        raise ValueError(f"{table.name} has no rows")
    if unseen:
        alike = max(itertools.islice(ids, COMPARED_NAMES), key=lambda name: _likeness(name, stranger))
        say(
            f"{unseen:,} of {count:,} rows count as wrong, as the model lacks their label. "
            f"One is {stranger!r}; the model has labels such as {alike!r}."
        )
    totals[0] = count
    metrics = {"rows": count, "unseen_label_rows": unseen, **summarise(head, totals, k)}
    if report:
        with replacing(report) as file:
            title = f"{Path(source).name} on {Path(table.name).name}"
            file.write(report_page(title, predictor, metrics, torch.cat(pairs), sample))
    return metrics
