"""Measuring a predictor on labelled inputs. A label that the model lacks counts as wrong.

An input that is coded only to a group counts at the levels of the code book down to that, and in no other metric.
"""

import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from ..fitting.metrics import PromiseCheck, Rankings, rank_labels
from ..fitting.rulings import obeying
from ..heads.labels import IGNORED
from ..heads.promises import Calibration
from .inputs import RawInput
from .levels import LevelAccuracy, level_accuracies
from .predictor import Predictor

LabelNames = str | Iterable[str]
"""One example's right label, or for a multi-label model its labels."""


@dataclass(frozen=True)
class Results:
    """What `evaluate` found. `metrics` sums it up, and `report_page` shows it."""

    predictor: Predictor
    inputs: Sequence[RawInput]
    rankings: Rankings
    unseen: list[str]
    """The right labels that the model lacks. Their ids follow the model's own."""
    calibration: Calibration | None
    """The model's, when it was evaluated."""
    ruled_rows: int
    levels: list[LevelAccuracy]
    """Empty unless the model's labels have parents."""

    def name(self, label: int) -> str:
        """Return the name of a label id, which may be that of an unseen label."""
        num_labels = self.rankings.num_labels
        if label < num_labels:
            return self.predictor.model.config.labels_by_id[label]
        return self.unseen[label - num_labels]

    @cached_property
    def promises(self) -> list[PromiseCheck]:
        """How the precisions that the model promises fared here."""
        return self.rankings.check_promises(self.calibration.levels) if self.calibration else []

    @cached_property
    def metrics(self) -> dict[str, float]:
        sizes = {"rows": len(self.rankings), "unseen_label_rows": int(self.rankings.has_unseen_label.sum())}
        if self.predictor.model.config.code_book.has_rulings:
            sizes["ruled_rows"] = self.ruled_rows
        by_level = {f"level_{one.level}_accuracy": one.accuracy for one in self.levels}
        if not len(self.rankings):
            return sizes | by_level
        return sizes | self.rankings.metrics(self.calibration.levels if self.calibration else ()) | by_level


class LabelIds:
    """Turns names into ids, and numbers the names that the model lacks after its own."""

    def __init__(self, known: Mapping[str, int], num_labels: int, multi_label: bool) -> None:
        self.known = known
        self.num_labels = num_labels
        self.multi_label = multi_label
        self.unseen: dict[str, int] = {}
        self._found: dict[str, int] = {}
        """`known` may be a lazy mapping, which is slower than a dict."""

    def padded(self, labels: Iterable[LabelNames]) -> Tensor:
        """Return the `[n, most]` ids of some examples' labels, padded with -100."""
        ids = [self._of_example(names) for names in labels]
        most = max(1, *map(len, ids))
        return torch.tensor([own + [IGNORED] * (most - len(own)) for own in ids])

    def _of_example(self, names: LabelNames) -> list[int]:
        if self.multi_label and not isinstance(names, str):
            return [self._of_name(name) for name in dict.fromkeys(names)]
        return [self._of_name(names)]

    def _of_name(self, name: object) -> int:
        if not isinstance(name, str):
            raise ValueError(f"labels holds {name!r:.60}, but must hold the labels' names, as strings")
        if name not in self._found:
            if name in self.known:
                self._found[name] = self.known[name]
            else:
                self._found[name] = self.unseen[name] = self.num_labels + len(self.unseen)
        return self._found[name]


def evaluate(
    predictor: Predictor,
    inputs: Collection[RawInput],
    labels: Collection[LabelNames],
    label2id: Mapping[str, int] | None = None,
) -> Results:
    """Predict the inputs, and compare the predictions with the right labels.

    Args:
        labels: A name for each input; or for a multi-label model, a list of names.
        label2id: The names' ids, if they are spelt otherwise than the model's.
    """
    if len(inputs) != len(labels) or not len(inputs):
        raise ValueError(f"there are {len(inputs):,} inputs and {len(labels):,} labels; give one each, and some")
    if not isinstance(inputs, Sequence):  # A pandas column is indexed by its rows' names, not by position.
        inputs = list(inputs)
    model = predictor.model
    label_ids = LabelIds(label2id or model.config.label2id, model.head.num_labels, predictor.multi_label)
    remaining_labels = iter(labels)

    blocks: list[Rankings] = []
    ruled_rows = 0
    for block in predictor.blocks(inputs):
        right = label_ids.padded(itertools.islice(remaining_labels, len(block)))
        rulings = predictor.rulings(block)
        ruled_rows += len(rulings)
        blocks.append(obeying(rank_labels(model.head, predictor.features(block), right), rulings))
    rankings = Rankings.concatenate(blocks)
    results = Results(predictor, inputs, rankings, list(label_ids.unseen), model.calibration, ruled_rows, [])
    return _by_levels(results) if model.config.code_book.parents else results


def _by_levels(results: Results) -> Results:
    """Add the accuracy at each level, and then leave out the inputs that are coded only to a group."""
    rankings = results.rankings
    book = results.predictor.model.config.code_book
    first = [results.name(label) if label >= 0 else None for label in rankings.top[:, 0].tolist()]
    right = [tuple(results.name(label) for label in own if label >= 0) for own in rankings.labels.tolist()]
    groups = book.groups.intersection(results.unseen)
    unknown = set(results.unseen) - groups - book.parents.keys()
    results = replace(results, levels=level_accuracies(zip(first, right, strict=True), book.parents, unknown))
    is_coded = [groups.isdisjoint(names) for names in right]
    if rankings.multi_label:
        return results
    inputs = list(itertools.compress(results.inputs, is_coded))
    return replace(results, inputs=inputs, rankings=rankings.select(torch.tensor(is_coded)))
