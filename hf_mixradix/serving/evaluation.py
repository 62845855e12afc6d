"""Measuring a predictor on labelled inputs. A label that the model lacks counts as wrong."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..fitting.calibration import TOP_K, calibration_error
from ..fitting.decisions import PrecisionLevel
from ..fitting.metrics import example_sums, summarise
from ..fitting.set_metrics import LARGEST_SET, set_metrics
from ..heads.label_sets import joined_labels
from ..heads.labels import IGNORED
from .predictor import Predictor

SHORTLIST = 5
USUAL_SET = 10
LIKELY = 0.5
"""A multi-label model chooses the labels that are likelier than this."""
USUAL_PRECISIONS = (0.8, 0.9, 0.95, 0.99)


@dataclass(frozen=True)
class Results:
    """What `evaluate` found. `metrics` sums it up, and `report_page` shows it."""

    predictor: Predictor
    inputs: Sequence[Any]
    labels: Tensor
    """`[rows, most]` right ids, padded with -100. Those of `unseen` follow the model's own."""
    unseen: list[str]
    top: Tensor
    """`[rows, k]` predicted ids, best first, and -1 where there is none."""
    scores: Tensor
    sample: Tensor
    """The first rows' features."""

    def name(self, label: int) -> str:
        count = self.predictor.model.head.num_labels
        return self.predictor.model.config.labels_by_id[label] if label < count else self.unseen[label - count]

    @functools.cached_property
    def hits(self) -> Tensor:
        """`[rows, k]`: which predictions are right."""
        return functools.reduce(torch.logical_or, (self.top == column[:, None] for column in self.labels.T))

    @functools.cached_property
    def chosen(self) -> Tensor:
        """`[rows, k]`: the predictions that are the model's answer."""
        first = torch.arange(self.top.shape[1]) == 0
        return (self.top >= 0) & (self.scores > LIKELY if self.predictor.multi_label else first)

    @functools.cached_property
    def by_label(self) -> tuple[Tensor, ...]:
        """Return the ids that are right or chosen somewhere; and how often each is right, chosen, and both."""
        parts = self.labels[self.labels >= 0], self.top[self.chosen], self.top[self.chosen & self.hits]
        ids, places = torch.cat(parts).unique(return_inverse=True)
        return ids, *(part.bincount(minlength=len(ids)) for part in places.split(list(map(len, parts))))

    def decided(self, thresholds: Tensor) -> tuple[Tensor, Tensor]:
        """Return the share of rows that each threshold decides, and the share of those with no wrong label."""
        wrong = self.scores.masked_fill(self.hits, -1)[:, : TOP_K[True] if self.predictor.multi_label else 1].amax(1)
        rows, errors = (
            len(wrong) - torch.searchsorted(one.sort().values, thresholds) for one in (self.scores[:, 0], wrong)
        )
        return rows.double() / len(wrong), 1 - errors.double() / rows

    @functools.cached_property
    def promises(self) -> list[tuple[PrecisionLevel, float, float]]:
        """Return some levels that the model promises, each with the two shares of `decided`, if it decides any row."""
        calibration = self.predictor.model.calibration
        offered = calibration.levels if calibration else []
        levels = [level for level in offered if level.precision in USUAL_PRECISIONS or level is offered[-1]]
        coverage, precision = self.decided(torch.tensor([level.threshold for level in levels], dtype=torch.float64))
        return [found for found in zip(levels, coverage.tolist(), precision.tolist(), strict=True) if found[1]]

    @functools.cached_property
    def metrics(self) -> dict[str, Any]:
        lacked = (self.labels >= self.predictor.model.head.num_labels).any(1)
        metrics = {"rows": len(lacked), "unseen_label_rows": int(lacked.sum()), **self._accuracy(lacked)}
        metrics["calibration_error"] = calibration_error(self.scores[:, 0], self.hits[:, 0])
        for level, coverage, precision in self.promises:
            metrics |= {f"decided_at_{level.precision:g}": coverage, f"right_at_{level.precision:g}": precision}
        return metrics

    def _accuracy(self, lacked: Tensor) -> dict[str, float]:
        head, labels = self.predictor.model.head, self.labels
        k = min(SHORTLIST, head.num_labels)
        if self.predictor.multi_label:
            return set_metrics(self.top, self.scores.log(), labels, k, head.label_counts.cpu(), LIKELY)
        known = labels[:, 0].masked_fill(lacked | (self.top[:, 0] < 0), IGNORED).to(head.device)
        top = self.top.where(self.top >= 0, self.top[:, :1].clamp_min(0)).to(head.device)
        totals = example_sums(head, known, top, None).cpu().sum(0, dtype=torch.float64)
        totals[0] = len(labels)
        _, right, chosen, both = self.by_label
        return summarise(head, totals, k) | {"macro_f1": float((2 * both.double() / (right + chosen)).mean())}


def evaluate(
    predictor: Predictor, inputs: Sequence[Any], labels: Sequence[Any], label2id: Mapping[str, int] | None = None
) -> Results:
    """Predict the inputs, and compare.

    Args:
        labels: A name for each input; or for a multi-label model, a list of names.
        label2id: The names' ids, if they are spelt otherwise than the model's.
    """
    if len(inputs) != len(labels) or not len(inputs):
        raise ValueError(f"there are {len(inputs):,} inputs and {len(labels):,} labels; give one each, and some")
    inputs = inputs if isinstance(inputs, Sequence) else list(inputs)  # A pandas column is indexed by its rows' names.
    count, known = predictor.model.head.num_labels, label2id or predictor.model.config.label2id
    unseen: dict[str, int] = {}

    @functools.cache
    def id_of(name: str) -> int:
        if not isinstance(name, str):
            raise ValueError(f"labels holds {name!r:.60}, but must hold the labels' names, as strings")
        return known[name] if name in known else unseen.setdefault(name, count + len(unseen))

    def ids_of(row: Any) -> list[int]:
        several = predictor.multi_label and not isinstance(row, str)
        return [id_of(name) for name in dict.fromkeys(row)] if several else [id_of(row)]

    found, sample, rows = [], None, map(ids_of, labels)
    for block in predictor.blocks(inputs):
        ids = list(itertools.islice(rows, len(block)))
        most, features = max(1, *map(len, ids)), predictor.features(block)
        top, scores = predictor.shortlists(features, USUAL_SET if predictor.multi_label else SHORTLIST)
        if predictor.multi_label and (scores[:, -1] > LIKELY).any():
            top, scores = predictor.shortlists(features, LARGEST_SET)
        padded = torch.tensor([row + [IGNORED] * (most - len(row)) for row in ids])
        found.append((padded, torch.from_numpy(top), torch.from_numpy(scores)))
        sample = features if sample is None else sample
    right, tops, all_scores = zip(*found, strict=True)
    width = max(part.shape[1] for part in tops)
    best, best_scores = (
        torch.cat([F.pad(part, (0, width - part.shape[1]), value=none) for part in parts])
        for parts, none in ((tops, -1), (all_scores, 0))
    )
    assert sample is not None
    return Results(predictor, inputs, joined_labels(right), list(unseen), best, best_scores, sample)
