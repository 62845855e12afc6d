"""A command's held-out rows, which a backbone reads once for all the comparing, calibrating and measuring."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import Subset

from ..backbones.ngrams.model import NgramModel
from ..fitting.dataset_encoder import DatasetEncoder
from ..serving.evaluation import evaluate
from ..serving.predictor import ROWS_AT_ONCE, Predictor
from ..tables.examples import Examples
from .dataset import ExampleDataset
from .trainer_run import precomputed

BATCH_SIZE = 128
LEAST_ERRORS, SEEN_ERRORS = 50, 0.25
"""Rows that should give at least so many errors, and give under this share of those, were seen in training."""


def live_labels(model: Any) -> set[str]:
    names = model.config.id2label
    return set(names.values()) - {names[index] for index in model.removed_ids.tolist()}


def top_accuracy(metrics: dict[str, Any]) -> float:
    return float(metrics.get("accuracy", metrics.get("precision_at_1", 0)))


class _RowPredictor(Predictor):
    """Takes rows of precomputed features in place of texts."""

    def blocks(self, inputs: Any) -> Iterator[list[Any]]:
        return (inputs[start : start + ROWS_AT_ONCE] for start in range(0, len(inputs), ROWS_AT_ONCE))

    def features(self, inputs: Sequence[Any]) -> Tensor:
        return (
            DatasetEncoder(self.model, None, BATCH_SIZE, progress=False)
            .features(inputs)[0]
            .float()
            .to(self.model.device)
        )


class Validation:
    """Held-out rows, for a model and for any other with the same labels and backbone."""

    def __init__(self, model: Any, examples: Examples) -> None:
        live = live_labels(model)
        self.examples = examples
        self._rows: Any = ExampleDataset(examples, model.processing_class, live)
        self._is_known = np.array([examples.multi_label or label in live for label in examples.labels], bool)

    @property
    def known(self) -> Subset[Any]:
        """The rows without the labels that the model lacks. A row's only label takes the row with it."""
        return Subset(self._rows, np.flatnonzero(self._is_known).tolist())

    def precompute(self, model: Any) -> "Validation":
        """Run a backbone whose training is over, in its own precision. N-grams are as quick to find again."""
        if not isinstance(model.backbone, NgramModel):
            self._rows = precomputed(model, self._rows, rounded=False)
        return self

    def metrics(self, model: Any) -> dict[str, Any]:
        if not len(self.examples):
            return {}
        if isinstance(self._rows, list):
            return evaluate(_RowPredictor(model), self._rows, self.examples.labels).metrics
        return evaluate(Predictor(model), self.examples.texts, self.examples.labels).metrics

    def accuracy(self, model: Any) -> float:
        """Return the share of rows whose top label is right."""
        return top_accuracy(self.metrics(model))

    def unseen_accuracy(self, predictor: Predictor) -> float:
        """Return a saved model's `accuracy`, unless that shows that it was trained on these rows."""
        found, usual = self.accuracy(predictor.model), predictor.record.get("accuracy", 1)
        if (1 - usual) * len(self.examples) >= LEAST_ERRORS and 1 - found < SEEN_ERRORS * (1 - usual):
            raise ValueError(
                f"--validation-file is {found:.1%} right, where the model's own held-out rows were {usual:.1%}, so its "
                "rows look like training rows, on which no precision can be promised; give rows that are new to it"
            )
        return found

    def calibrate(self, model: Any, repeats: Examples | None = None) -> None:
        """Calibrate a model, and give it its results. A row whose label it lacks counts as wrong."""
        if self._is_known.any():
            others = Subset(self._rows, np.flatnonzero(~self._is_known).tolist())
            more = ExampleDataset(repeats, model.processing_class) if repeats else None
            model.calibrate(self.known, others=others, repeats=more, batch_size=BATCH_SIZE)
        model.results = {name: value for name, value in self.metrics(model).items() if isinstance(value, float)}
