"""Choosing how many bits each part of a classifier gets, by the accuracy that it loses on held-out examples."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..backbones.batches import Collator, Example, Examples, shuffled_rows
from ..backbones.ngrams.table import NgramTable
from ..heads.head import MixedRadixClassificationHead
from ..heads.labels import IGNORED
from ..heads.torch_utils import evaluating
from ..models.network import MixedRadixNetwork
from .collator import LabelCollator
from .dataset_labels import check_class_names
from .embedding_compression import using_backbone
from .encoded import EncodedExamples
from .finishing import CALIBRATION_EXAMPLES
from .metrics import rank_labels

# Chosen by hand. `benchmarks.compression` measures the outcome.
COMPARED_LABELS = 16
OVERSTATEMENT = 2.0
"""A model's own probabilities predict up to about this many times the accuracy that is then lost."""


class Parts(NamedTuple):
    """Compressed parts of a model. None stands for the model's own."""

    ngrams: NgramTable | None = None
    head: MixedRadixClassificationHead | None = None
    backbone: PreTrainedModel | None = None


@dataclass
class Trial:
    """One part of a model, compressed to the smallest of the sizes that are still to be tried."""

    make: Callable[[float], nn.Module | None]
    sizes: Sequence[float]
    weights: int
    """How many it has, counting its centroids."""

    def __post_init__(self) -> None:
        self.bits = self.sizes[0]
        self.module = self.make(self.bits)

    def grow(self) -> None:
        self.sizes = self.sizes[1:]
        self.__post_init__()


def parts_of(trials: Mapping[str, Trial]) -> Parts:
    """Return the present modules of trials that are named for fields of `Parts`."""
    modules: dict[str, Any] = {name: trial.module for name, trial in trials.items()}
    return Parts(**modules)


class HeldOutReader:
    """Held-out examples as the model's own backbone reads them, and as one with a compressed token table does."""

    def __init__(
        self, model: MixedRadixNetwork, held_out: Examples | EncodedExamples, collator: Collator | None, batch_size: int
    ) -> None:
        self.model = model
        self.collator = None if collator is None else LabelCollator(collator, model)
        self.batch_size = batch_size
        self.was_encoded = isinstance(held_out, EncodedExamples)
        self.examples: list[Example] = []
        """Texts are kept, since a stream can be read only once. Images would fill the memory."""
        if isinstance(held_out, EncodedExamples):
            self.original = held_out
        else:
            check_class_names(model, held_out)
            sample: Iterable[Example] = shuffled_rows(held_out, CALIBRATION_EXAMPLES)
            if model.main_input_name == "input_ids":
                sample = self.examples = list(sample)
            self.original = self._encode(sample)
        self._latest: tuple[PreTrainedModel, EncodedExamples] | None = None

    def _encode(self, examples: Examples) -> EncodedExamples:
        return EncodedExamples.of(self.model, examples, self.collator, self.batch_size, limit=CALIBRATION_EXAMPLES)

    @property
    def has_tokens(self) -> bool:
        """Whether another backbone can read them. Precomputed features say nothing of it."""
        if self.was_encoded:
            return self.original.has_tokens
        first = self.examples[0]
        return not (isinstance(first, Mapping) and first.keys() & {"features", "inputs_embeds"})

    def token_batches(self) -> list[dict[str, Tensor]]:
        """Return as many of their `input_ids` as are known, in batches."""
        if self.original.has_tokens:
            return self.original.batches
        tokenized = [item for item in self.examples if isinstance(item, Mapping) and "input_ids" in item]
        return [{"input_ids": torch.as_tensor(item["input_ids"]).reshape(1, -1)} for item in tokenized]

    def read_by(self, backbone: PreTrainedModel | None) -> EncodedExamples:
        if backbone is None:
            return self.original
        if self._latest is None or self._latest[0] is not backbone:
            with using_backbone(self.model, backbone):
                encoded = self._encode_tokens() if self.was_encoded else self._encode(self.examples)
            self._latest = backbone, encoded
        return self._latest[1]

    def _encode_tokens(self) -> EncodedExamples:
        batches = []
        with evaluating(self.model):
            for batch in self.original.batches:
                tokens = {name: values for name, values in batch.items() if name != "features"}
                features, _ = self.model.pooled(self.model.backbone_inputs(tokens))
                batches.append(tokens | {"features": features.cpu()})
        return replace(self.original, batches=batches)


class Loss(NamedTuple):
    measured: float
    predicted: float
    """By the model's own probabilities, which is less noisy."""


class Judge:
    """Measures the accuracy that compressed parts would lose on held-out examples."""

    def __init__(self, model: MixedRadixNetwork, held_out: HeldOutReader) -> None:
        labels = held_out.original.labels
        if labels is None or not (labels != IGNORED).any():
            raise ValueError("held_out needs rows with a label, in a column named labels, label or label_ids")
        self.model = model
        self.held_out = held_out
        self.is_labelled = (labels != IGNORED).any(1)
        self.labels = labels[self.is_labelled]
        self.features = held_out.original.select(self.is_labelled).features(model)
        self.original = rank_labels(model.head, self.features, self.labels, COMPARED_LABELS)
        self.accuracy = rank_labels(model.head, self.features, self.labels, k=1).accuracy

    def loss(self, parts: Parts) -> Loss:
        head = self.model.head if parts.head is None else parts.head
        ranked = rank_labels(head, self._features_with(parts), self.labels, k=1)
        probabilities = self.original.scores
        predicted = probabilities[:, 0] - (probabilities * (self.original.top == ranked.top)).sum(1)
        return Loss(self.accuracy - ranked.accuracy, float(predicted.mean()))

    def _features_with(self, parts: Parts) -> Tensor:
        if parts.ngrams is None and parts.backbone is None:
            return self.features
        examples = self.held_out.read_by(parts.backbone).select(self.is_labelled)
        if parts.ngrams is None:
            return examples.features(self.model)
        owner = self.model.ngrams or self.model.backbone
        original = owner.table
        owner.table = parts.ngrams.eval()
        try:
            return examples.features(self.model)
        finally:
            owner.table = original


def grow_until_good(judge: Judge, trials: Mapping[str, Trial], max_loss: float) -> None:
    """Give more bits to the part that loses most for each of its weights, until little is lost."""
    needs: dict[str, float] = {}  # Each is measured once for each size.
    while True:
        loss = judge.loss(parts_of(trials))
        lost = max(loss.measured, loss.predicted / OVERSTATEMENT)
        if lost <= max_loss:
            return
        growing = [name for name in Parts._fields if name in trials and len(trials[name].sizes) > 1]
        if not growing:
            raise ValueError(
                f"max_loss is {max_loss}, but even the largest size loses {lost:.4f} on these {len(judge.labels):,} "
                "rows; raise it, give more rows, or choose the size with bits"
            )
        for name in growing:
            if name not in needs:
                needs[name] = judge.loss(parts_of({name: trials[name]})).predicted / trials[name].weights
        neediest = max(growing, key=needs.__getitem__)
        trials[neediest].grow()
        del needs[neediest]
