"""Compressing a model: writing its label rows and n-grams as digits, at the smallest size that held-out rows allow."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backbones.batches import shuffled_rows
from ..backbones.ngrams.compressed import CompressedNgrams
from ..backbones.ngrams.model import NgramModel
from ..heads.digit_sizes import DEFAULT_BITS, checked_bits
from ..heads.head import MixedRadixClassificationHead
from ..heads.label_sets import joined_labels
from ..heads.labels import IGNORED
from ..heads.torch_utils import evaluating
from ..heads.tree.compressing import check_compressible
from ..kernels.bounds import PART, RADIX
from ..models.network import MixedRadixNetwork
from .calibration import MAX_ROWS
from .corrections import labelled_batches
from .sampling import DatasetEncoder, check_class_names

LABELS, NGRAMS = range(2)
LADDERS = (1.0, 1.25, 1.5, 1.75, 2.0, 2.5, 3.0, 3.5, 4.0, 5.0, 6.0), (0.625, 0.75, 1.0, 1.25, 1.5, 2.0, 3.0, 4.0, 6.0)
"""The bits a weight that are tried, for the label rows and for the n-grams."""
LEAST_ROWS = 500
"""Fewer held-out rows can show that a size is too small, but not that one below the default is large enough."""
CENTRE_ROWS = RADIX * PART
"""A pass's centres take as many bytes as it does for this many rows."""
LISTED = 16
OVERSTATED = 2.0
"""A model's own probabilities foresee up to about this many times the accuracy that is then lost."""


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
    """The share of those held-out rows whose top label is right."""

    def __str__(self) -> str:
        said = f"The weights went from {self.bytes_before / 1e6:,.1f} MB to {self.bytes_after / 1e6:,.1f} MB"
        if not self.rows:
            return f"{said}. Without held-out rows, the loss of accuracy was not measured."
        change = f"from {self.accuracy_before:.1%} to {self.accuracy_after:.1%}"
        return f"{said}, and the top label's accuracy on {self.rows:,} held-out rows {change}."


@torch.no_grad()
def compress(sampler: DatasetEncoder, held_out: Any, max_loss: float, bits: float | None) -> CompressionReport:
    """Do `model.compress`, but for calibrating. After an error the model is as it was."""
    model, head = sampler.model, sampler.model.head
    if model.classifier is not head:
        raise ValueError("a model under PEFT cannot be compressed before merge_and_unload")
    if not isinstance(max_loss, int | float) or not 0 < max_loss < 1:
        raise ValueError(f"max_loss is {max_loss!r}, but must be above 0 and below 1; half a point is 0.005")
    check_compressible(head.plan, head.adopted)
    given = DEFAULT_BITS if bits is None else checked_bits(bits)
    sizes, before, owner = [given, max(0.5, given / 2)], _bytes(model), _ngram_owner(model)
    measured: tuple[Any, ...] = ()

    def smaller(which: int, size: float) -> Any:
        return _compressed(head, size) if which == LABELS else owner and CompressedNgrams.of(owner.table, size)

    with evaluating(model):
        judge = None if held_out is None else _Judge(sampler, held_out)
        if judge and bits is None:
            least = sizes if len(judge.labels) < LEAST_ROWS else [0.0, 0.0]
            sizes, parts = _smallest(judge, smaller, least, max_loss)
        else:
            parts = [smaller(which, size) for which, size in enumerate(sizes)]
        if judge:
            measured = len(judge.labels), judge.accuracy, judge.accuracy - judge.losses(*parts)[0]
    head.scorer = parts[LABELS].scorer.train(head.training)
    if owner is model.backbone:  # Another model may share it.
        model.backbone = owner = _sharing_copy(owner)
        owner.config.num_ngrams, owner.config.digit_sizes = len(parts[NGRAMS].keys), parts[NGRAMS].digit_sizes
        model.config.backbone_config = owner.config
    if owner:
        owner.table = parts[NGRAMS].train(owner.training)
    model.head_is_stored, model.results = False, {}
    model.sync_config()
    label_bits = sizes[LABELS] if head.plan.takes_digits else 8
    return CompressionReport(before, _bytes(model), label_bits, owner and sizes[NGRAMS], *measured)


def _ngram_owner(model: MixedRadixNetwork) -> Any:
    """Return the module whose `table` holds the model's n-grams, if it has any that are not compressed yet."""
    owner = model.backbone if isinstance(model.backbone, NgramModel) else model.ngrams
    return owner if owner and not owner.table.digit_sizes else None


def _sharing_copy(module: Any) -> Any:
    """Compressing replaces tensors and writes to none, so a copy can share them."""
    return copy.deepcopy(module, {id(tensor): tensor for tensor in (*module.parameters(), *module.buffers())})


def _bytes(model: MixedRadixNetwork) -> int:
    return sum(tensor.nbytes for tensor in model.state_dict().values())


def _compressed(head: MixedRadixClassificationHead, bits: float) -> MixedRadixClassificationHead:
    trial = _sharing_copy(head)
    trial.compress(bits)
    return trial


class _Judge:
    """Measures what other tables would cost on held-out rows. A backbone that is not n-grams is run once."""

    def __init__(self, sampler: DatasetEncoder, held_out: Any) -> None:
        self.model, self.owner = sampler.model, _ngram_owner(sampler.model)
        check_class_names(self.model, held_out)
        rows, labels = shuffled_rows(held_out, MAX_ROWS), None
        if self.owner and (found := labelled_batches(sampler, rows, "held_out")):
            self.inputs, labels = [inputs for inputs, _ in found], joined_labels([own for _, own in found])
            self.features = self._features(self.owner.table)
        elif not self.owner:
            self.features, labels = sampler.features(rows, MAX_ROWS)
        if labels is None or not (labels != IGNORED).any():
            raise ValueError("held_out needs rows with a label, in a column named labels, label or label_ids")
        head = self.model.head
        self.features, labels = self.features.to(head.device), labels.to(head.device).view(len(labels), -1)
        self.kept = (labels != IGNORED).any(1)
        self.labels, self.top = labels[self.kept], head.topk(self.features[self.kept], min(LISTED, head.num_labels))
        self.accuracy = self._accuracy(head.topk(self.features[self.kept]).labels)

    def _features(self, table: Any) -> Tensor:
        old, self.owner.table = self.owner.table, table.eval()
        try:
            return torch.cat([self.model.encode(inputs)[0] for inputs in self.inputs])
        finally:
            self.owner.table = old

    def _accuracy(self, best: Tensor) -> float:
        return float((best == self.labels).any(1).cpu().double().mean())

    def losses(self, head: Any = None, table: Any = None) -> tuple[float, float]:
        """Return the accuracy lost, and the loss that the model's own probabilities foresee, which is less noisy."""
        features = self.features if table is None else self._features(table)
        best, probabilities = (head or self.model.head).topk(features[self.kept]).labels, self.top.log_probs.exp()
        foreseen = probabilities[:, 0] - (probabilities * (self.top.labels == best)).sum(1)
        return self.accuracy - self._accuracy(best), float(foreseen.mean())


def _smallest(
    judge: _Judge, smaller: Callable[[int, float], Any], least: list[float], max_loss: float
) -> tuple[list[float], list[Any]]:
    """Start small, and give more bits to the table that loses most for each of its weights, until little is lost."""
    head, sizes = judge.model.head, [0.0, 0.0]
    ladders = [[size for size in ladder if size >= floor] for ladder, floor in zip(LADDERS, least, strict=True)]
    ladders[LABELS] = ladders[LABELS] if head.plan.takes_digits else ladders[LABELS][-1:]
    tables = [head.tree.rows, *([judge.owner.table] if judge.owner else [])]
    weights = {which: (len(one.weight) + CENTRE_ROWS) * one.weight.shape[1] for which, one in enumerate(tables)}
    parts: list[Any] = [None, None]
    needs, growing = {}, list(weights)
    while True:
        for which in growing:
            sizes[which] = ladders[which].pop(0)
            parts[which] = smaller(which, sizes[which])
            if len(weights) > 1:
                alone = [part if other == which else None for other, part in enumerate(parts)]
                needs[which] = judge.losses(*alone)[1] / weights[which]
        lost, foreseen = judge.losses(*parts)
        if max(lost, foreseen / OVERSTATED) <= max_loss:
            return sizes, parts
        if not (growing := sorted((one for one in weights if ladders[one]), key=lambda one: needs.get(one, 0))[-1:]):
            raise ValueError(
                f"max_loss is {max_loss}, but even the largest size loses {max(lost, foreseen / OVERSTATED):.4f} on "
                f"these {len(judge.labels):,} rows; raise it, give more rows, or choose the size with bits"
            )
