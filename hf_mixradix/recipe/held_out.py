"""Examples that measure a model. A backbone reads them once, for all the comparing, tuning and calibrating."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ..fitting.cascade import cascade_margin, cascaded
from ..fitting.encoded import EncodedExamples
from ..fitting.finishing import held_out_fold
from ..fitting.metrics import Rankings, mean_or_zero, rank_labels
from ..fitting.repeats import distinct_share
from ..fitting.rulings import Rulings, obeying, rulings_of_texts
from ..heads.labels import IGNORED
from ..messages import shows_bars, worded
from ..serving.evaluation import LabelIds
from ..tables.examples import Examples
from ..tasks.base import MixedRadixModel
from .dataset import ExampleDataset
from .splitting import text_hashes

# Chosen by hand.
ENCODING_BATCH_SIZE = 128
MIN_EXPECTED_ERRORS = 50
SEEN_ERROR_RATIO = 0.25
"""Examples that should give at least so many errors, and give under this share of those, were seen in training."""


def live_label_ids(model: MixedRadixModel) -> dict[str, int]:
    """Return `label2id` without the labels that were removed."""
    removed = set(model.removed_ids.tolist())
    return {name: index for index, name in model.config.id2label.items() if index not in removed}


class HeldOut:
    """Labelled examples, for one model and for any other that shares its backbone.

    The backbone reads them on first use, so its training must be over by then. The labels are looked up at each use,
    so a model may gain or lose some in between.
    """

    def __init__(self, examples: Examples) -> None:
        self.examples = examples
        self._encoded: EncodedExamples | None = None

    def __len__(self) -> int:
        return len(self.examples)

    def encoded(self, model: MixedRadixModel, added: Sequence[str] = ()) -> EncodedExamples:
        """Return all the examples. A label that the model lacks gets an id past its own, and counts as wrong.

        Args:
            added: Labels that are about to be added, which get the first of those ids.
        """
        if self._encoded is None:
            inputs = ExampleDataset(self.examples, model, labelled=False)
            encoded = EncodedExamples.of(model, inputs, batch_size=ENCODING_BATCH_SIZE, progress=shows_bars())
            # Texts that differ only in case or closing punctuation may have different tokens.
            independence = min(encoded.independence, distinct_share(text_hashes(self.examples)))
            self._encoded = replace(encoded, independence=independence)
        return self._encoded.with_labels(self._label_ids(model, added))

    def known(self, model: MixedRadixModel) -> EncodedExamples:
        """Return the examples without the labels that the model lacks. An only label takes its example with it."""
        encoded = self.encoded(model)
        labels = encoded.required_labels("held_out")
        is_known = labels < model.head.num_labels
        if self.examples.multi_label:
            return encoded.with_labels(labels.where(is_known, IGNORED))
        return encoded.select(is_known[:, 0])

    def rankings(self, model: MixedRadixModel) -> Rankings:
        encoded = self.encoded(model)
        return rank_labels(model.head, self._served(model), encoded.required_labels("held_out"))

    def rulings(self, model: MixedRadixModel) -> Rulings:
        return rulings_of_texts(model, self.examples.texts)

    def answers(self, model: MixedRadixModel) -> Rankings:
        """Return the rankings that users get, in which rulings go first."""
        return obeying(self.rankings(model), self.rulings(model))

    def hits(self, model: MixedRadixModel) -> Tensor:
        """Return whether the top label is right, for each example that has a label. Corrections count as they were."""
        if not len(self):
            return torch.zeros(0, dtype=torch.bool)
        if model.head.fitted.corrections is None:
            ranked = self.rankings(model)
        else:
            encoded = self.encoded(model)
            ranked = held_out_fold(model, encoded, self._served(model)).rankings()
        return ranked.hits[ranked.is_labelled, 0]

    def accuracy(self, model: MixedRadixModel) -> float:
        return mean_or_zero(self.hits(model))

    def check_unseen(self, accuracy: float, usual_accuracy: float | None) -> None:
        """Refuse these examples if a model's `accuracy` on them shows that it was trained on them."""
        if usual_accuracy is None:
            return
        usual_error = 1 - usual_accuracy
        if usual_error * len(self) >= MIN_EXPECTED_ERRORS and 1 - accuracy < SEEN_ERROR_RATIO * usual_error:
            raise ValueError(
                f"{worded('held_out', '--validation-file')} is {accuracy:.1%} right, where the model's own held-out "
                f"rows were {usual_accuracy:.1%}, so its rows look like training rows, on which no precision can be "
                "promised; give rows that are new to it"
            )

    def _served(self, model: MixedRadixModel) -> Tensor:
        return cascaded(model, self.encoded(model).features(model), cascade_margin(model))

    def _label_ids(self, model: MixedRadixModel, added: Sequence[str]) -> Tensor:
        """Return `[n, most]` ids, padded with -100."""
        num_labels = model.head.num_labels
        ids = live_label_ids(model) | {name: index for index, name in enumerate(added, num_labels)}
        return LabelIds(ids, num_labels + len(added), self.examples.multi_label).padded(self.examples.labels)
