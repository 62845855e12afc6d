"""Compressing a model: writing its label rows and n-grams as digits, at the smallest size that held-out data allows."""

import copy
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from ..backbones.batches import Collator, Examples
from ..backbones.ngrams.compressed import CompressedNgrams
from ..backbones.ngrams.model import NgramModel
from ..backbones.ngrams.table import NgramTable
from ..heads.digit_sizes import DEFAULT_BITS, MAX_LOSS, checked_bits
from ..heads.head import MixedRadixClassificationHead
from ..heads.labels import IGNORED
from ..heads.promises import Calibration
from ..kernels.types import CENTROIDS, SUBSPACE_WIDTH
from ..models.network import MixedRadixNetwork
from .calibration import can_calibrate, check_not_learnt
from .collator import LabelCollator
from .encoded import EncodedExamples
from .finishing import CALIBRATION_EXAMPLES, CONFIDENCE, finish
from .metrics import rank_labels

logger = logging.getLogger(__name__)

Module = TypeVar("Module", bound=nn.Module)

LABEL_BITS = (1.0, 1.25, 1.5, 1.75, 2.0, 2.5, 3.0, 3.5, 4.0, 5.0, 6.0)
NGRAM_BITS = (0.625, 0.75, 1.0, 1.25, 1.5, 2.0, 3.0, 4.0, 6.0)
"""The bits a weight that are tried."""
CENTROID_ROWS = CENTROIDS * SUBSPACE_WIDTH
"""A stage's centroids take as many bytes as its digits do for this many rows."""

# Chosen by hand. `benchmarks.compression` measures the outcome.
LEAST_EXAMPLES = 500
"""Fewer held-out examples can show that a size is too small, but not that one below the default is large enough."""
COMPARED_LABELS = 16
OVERSTATEMENT = 2.0
"""A model's own probabilities predict up to about this many times the accuracy that is then lost."""


class CompressionReport(NamedTuple):
    """What `compress` did. The bytes are those of all the model's tensors."""

    bytes_before: int
    bytes_after: int
    label_bits: float
    ngram_bits: float | None
    """The mean for a weight."""
    rows: int = 0
    accuracy_before: float | None = None
    accuracy_after: float | None = None
    """The share of that many held-out examples whose top label is right."""

    def __str__(self) -> str:
        said = f"The weights went from {self.bytes_before / 1e6:,.1f} MB to {self.bytes_after / 1e6:,.1f} MB"
        if not self.rows:
            return f"{said}. Without held-out rows, the loss of accuracy was not measured."
        change = f"from {self.accuracy_before:.1%} to {self.accuracy_after:.1%}"
        return f"{said}, and the top label's accuracy on {self.rows:,} held-out rows {change}."


@dataclass
class _Trial(Generic[Module]):
    """One part of a model, compressed to the smallest of the sizes that are still to be tried."""

    make: Callable[[float], Module]
    sizes: Sequence[float]
    weights: int
    """How many it has, counting its centroids."""

    def __post_init__(self) -> None:
        self.bits = self.sizes[0]
        self.module = self.make(self.bits)

    def grow(self) -> None:
        self.sizes = self.sizes[1:]
        self.__post_init__()


class _Loss(NamedTuple):
    measured: float
    predicted: float
    """By the model's own probabilities, which is less noisy."""


class _Judge:
    """Measures the accuracy that compressed parts would lose on held-out examples."""

    def __init__(self, model: MixedRadixNetwork, held_out: EncodedExamples) -> None:
        if held_out.labels is None or not (held_out.labels != IGNORED).any():
            raise ValueError("held_out needs rows with a label, in a column named labels, label or label_ids")
        self.model = model
        self.examples = held_out.select((held_out.labels != IGNORED).any(1))
        self.labels = self.examples.required_labels("held_out")
        self.features = self.examples.features(model)
        self.original = rank_labels(model.head, self.features, self.labels, COMPARED_LABELS)
        self.accuracy = rank_labels(model.head, self.features, self.labels, k=1).accuracy

    def loss(self, head: MixedRadixClassificationHead | None, table: NgramTable | None) -> _Loss:
        """Return the loss with this head and these n-grams. None stands for the model's own."""
        features = self.features if table is None else self._features_with(table)
        ranked = rank_labels(self.model.head if head is None else head, features, self.labels, k=1)
        probabilities = self.original.scores
        predicted = probabilities[:, 0] - (probabilities * (self.original.top == ranked.top)).sum(1)
        return _Loss(self.accuracy - ranked.accuracy, float(predicted.mean()))

    def _features_with(self, table: NgramTable) -> Tensor:
        owner = self.model.ngrams or self.model.backbone
        original = owner.table
        owner.table = table.eval()
        try:
            return self.examples.features(self.model)
        finally:
            owner.table = original


@torch.no_grad()
def compress(
    model: MixedRadixNetwork,
    held_out: Examples | EncodedExamples | None = None,
    data_collator: Collator | None = None,
    *,
    max_loss: float = MAX_LOSS,
    bits: float | None = None,
    batch_size: int = 32,
) -> CompressionReport:
    """Write the label rows and any n-grams as digits, in place. The model can then predict, but not learn.

    After an error the model is as it was.

    Args:
        held_out: Labelled examples that training did not see. The size is chosen and the search tuned on them, and a
            calibrated model is calibrated on them again. Without them, or if it was calibrated with `others` or
            `repeats`, it loses its thresholds.
        max_loss: The share of those examples whose top label may go from right to wrong, less the reverse.
        bits: Choose the size instead: the mean for a weight of the label rows. N-grams get half as many.
    """
    if model.classifier is not model.head:
        raise ValueError("a model under PEFT cannot be compressed before merge_and_unload")
    if not isinstance(max_loss, int | float) or not 0 < max_loss < 1:
        raise ValueError(f"max_loss is {max_loss!r}, but must be above 0 and below 1; half a point is 0.005")
    model.head.check_compressible()
    label_bits = DEFAULT_BITS if bits is None else checked_bits(bits)
    calibration = model.calibration
    encoded = _encoded(model, held_out, data_collator, batch_size)
    judge = None
    if encoded is not None:
        check_not_learnt(model, encoded)
        judge = _Judge(model, encoded)

    label_sizes, ngram_sizes = _sizes_to_try(model, judge if bits is None else None, label_bits)
    labels, ngrams = _first_trials(model, label_sizes, ngram_sizes)
    if judge is not None and bits is None:
        _grow_until_good(judge, labels, ngrams, max_loss)
    table = None if ngrams is None else ngrams.module
    report = CompressionReport(
        bytes_before=_bytes(model),
        bytes_after=0,
        label_bits=labels.bits if model.head.plan.takes_digits else 8,
        ngram_bits=None if ngrams is None else ngrams.bits,
    )
    if judge is not None:
        accuracy_after = judge.accuracy - judge.loss(labels.module, table).measured
        report = report._replace(rows=len(judge.labels), accuracy_before=judge.accuracy, accuracy_after=accuracy_after)

    _install(model, labels.module, table)
    # Whoever encodes the examples can include those whose label the model lacks.
    _finish_again(model, encoded, calibration, has_others=isinstance(held_out, EncodedExamples))
    return report._replace(bytes_after=_bytes(model))


def _encoded(
    model: MixedRadixNetwork, held_out: Examples | EncodedExamples | None, collator: Collator | None, batch_size: int
) -> EncodedExamples | None:
    if held_out is None or isinstance(held_out, EncodedExamples):
        return held_out
    named = None if collator is None else LabelCollator(collator, model)
    return EncodedExamples.of(
        model, held_out, named, batch_size, sample=CALIBRATION_EXAMPLES, limit=CALIBRATION_EXAMPLES
    )


def _sizes_to_try(model: MixedRadixNetwork, judge: _Judge | None, label_bits: float) -> tuple[list[float], list[float]]:
    """Return the bits for the label rows and for the n-grams, ascending. With no `judge` there is one of each."""
    ngram_bits = max(0.5, label_bits / 2)
    if judge is None:
        return [label_bits], [ngram_bits]
    has_enough = len(judge.labels) >= LEAST_EXAMPLES
    label_sizes = [size for size in LABEL_BITS if has_enough or size >= label_bits]
    ngram_sizes = [size for size in NGRAM_BITS if has_enough or size >= ngram_bits]
    return label_sizes if model.head.plan.takes_digits else label_sizes[-1:], ngram_sizes


def _first_trials(
    model: MixedRadixNetwork, label_sizes: list[float], ngram_sizes: list[float]
) -> tuple[_Trial[MixedRadixClassificationHead], _Trial[NgramTable] | None]:
    def compressed_head(bits: float) -> MixedRadixClassificationHead:
        head = _sharing_copy(model.head)
        head.compress(bits)
        return head

    labels = _Trial(compressed_head, label_sizes, _weight_count(model.head.tree.rows.weight))
    table = model.ngram_table
    if table is None or table.digit_sizes:
        return labels, None
    return labels, _Trial(lambda bits: CompressedNgrams.of(table, bits), ngram_sizes, _weight_count(table.weight))


def _grow_until_good(
    judge: _Judge, labels: _Trial[MixedRadixClassificationHead], ngrams: _Trial[NgramTable] | None, max_loss: float
) -> None:
    """Give more bits to the part that loses most for each of its weights, until little is lost."""
    label_need = ngram_need = None  # Each is measured once for each size.
    while True:
        loss = judge.loss(labels.module, None if ngrams is None else ngrams.module)
        lost = max(loss.measured, loss.predicted / OVERSTATEMENT)
        if lost <= max_loss:
            return
        grows_labels = len(labels.sizes) > 1
        if ngrams is not None and len(ngrams.sizes) > 1:
            if label_need is None:
                label_need = judge.loss(labels.module, None).predicted / labels.weights
            if ngram_need is None:
                ngram_need = judge.loss(None, ngrams.module).predicted / ngrams.weights
            if not grows_labels or ngram_need >= label_need:
                ngrams.grow()
                ngram_need = None
                continue
        if not grows_labels:
            raise ValueError(
                f"max_loss is {max_loss}, but even the largest size loses {lost:.4f} on these {len(judge.labels):,} "
                "rows; raise it, give more rows, or choose the size with bits"
            )
        labels.grow()
        label_need = None


def _install(model: MixedRadixNetwork, head: MixedRadixClassificationHead, table: NgramTable | None) -> None:
    model.head.scorer = head.scorer.train(model.head.training)
    if table is not None and isinstance(model.backbone, NgramModel):
        backbone = _sharing_copy(model.backbone)  # Another model may share it.
        backbone.table = table.train(backbone.training)
        backbone.config.num_ngrams = len(table.keys)
        backbone.config.digit_sizes = table.digit_sizes
        model.backbone = backbone
        model.config.backbone_config = backbone.config
    elif table is not None and model.ngrams is not None:
        model.ngrams.table = table.train(model.ngrams.training)
    model.head_is_stored = False
    model.sync_config()


def _finish_again(
    model: MixedRadixNetwork, held_out: EncodedExamples | None, earlier: Calibration | None, has_others: bool
) -> None:
    can_repeat = earlier is not None and not earlier.extra_rows
    if held_out is not None:
        calibrates = can_calibrate(model) and (can_repeat or has_others)
        finish(model, held_out, calibrate=calibrates, confidence=earlier.confidence if earlier else CONFIDENCE)
    if earlier is not None and model.calibration is None:
        again = f" with {' and '.join(earlier.extra_rows)}, as before" if earlier.extra_rows else ""
        logger.warning("The thresholds no longer hold, and are dropped. For new ones, call calibrate%s.", again)
        model.drop_calibration()


def _sharing_copy(module: Module) -> Module:
    """Compressing replaces tensors and writes to none, so a copy can share them."""
    return copy.deepcopy(module, {id(tensor): tensor for tensor in (*module.parameters(), *module.buffers())})


def _weight_count(rows: Tensor) -> int:
    return (len(rows) + CENTROID_ROWS) * rows.shape[1]


def _bytes(model: MixedRadixNetwork) -> int:
    return sum(tensor.nbytes for tensor in model.state_dict().values())
