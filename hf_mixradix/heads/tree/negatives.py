"""Choosing the negatives that all the examples of a step share: the common labels, and a sample of the rest."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

# The usual exponent for negative sampling (Mikolov et al., 2013).
FREQUENCY_POWER = 0.75

# Tuned on the validation parts of beauty and of the words of wiki_categories.
SMOOTHING = 0.5
"""Every count is raised by this share of the median one."""

TICKS = 2**30
"""Inclusion probabilities are whole multiples of one over this, so that their sums are exact on every device."""
GOLDEN_STEP = round(TICKS * (math.sqrt(5) - 1) / 2)
"""Successive multiples of this, modulo `TICKS`, are spread evenly."""


class Sample(NamedTuple):
    """Some labels that stand for others."""

    ids: Tensor | slice
    """`[m]`, ascending; or a slice of every so many labels from 0."""
    log_weights: Tensor | float
    """For each, the log of how many labels it stands for."""

    @classmethod
    def evenly_spaced(cls, labels: range) -> "Sample":
        return cls(slice(None, None, labels.step), math.log(labels.stop / len(labels)))

    def columns(self, labels: Tensor, size: int) -> Tensor:
        """Return where each of `[n, k]` labels is among these `size`, or `size` if it is not among them."""
        labels = labels.long()
        if isinstance(self.ids, slice):
            columns = labels.clamp_min(0) // self.ids.step
            return columns.where(columns * self.ids.step == labels, size)
        columns = torch.searchsorted(self.ids, labels.contiguous())
        return columns.where(self.ids[columns.clamp_max(size - 1)] == labels, size)


def smoothed_counts(counts: Tensor) -> Tensor:
    """Return positive `[labels]` counts. The unseen labels together get no more than those seen once (Good-Turing)."""
    is_seen = counts > 0
    added = SMOOTHING * float(counts[is_seen].median()) if is_seen.any() else 1.0
    num_unseen = max(1, int((~is_seen).sum()))
    num_seen_once = max(1, int((counts == 1).sum()))
    return (counts + added).masked_fill_(~is_seen, min(added, num_seen_once / num_unseen))


class NegativeSampler:
    """Systematic sampling without replacement, with each label's chance in proportion to a power of its frequency.

    A label whose chance would reach 1 is *common*: it is scored at every step, and stands for itself alone.

    Args:
        frequencies: `[labels]`, positive.
        size: How many labels are common or drawn. It must be less than the number of labels.
    """

    def __init__(self, frequencies: Tensor, size: int) -> None:
        self.frequencies = frequencies.cpu()
        weights = self.frequencies.double().pow(FREQUENCY_POWER)
        common = _common_labels(weights, size)
        self.num_drawn = size - len(common)
        weights[common] = 0
        ticks = weights.mul_(self.num_drawn * TICKS / weights.sum()).ceil_().clamp_max_(TICKS).long()

        device = frequencies.device
        self.common = Sample(common.to(device), 0.0) if len(common) else None
        self.ends = ticks.cumsum_(0).to(device)
        """`[labels]`. A label is drawn if a point falls between the end of the label before it and its own."""
        self.offset: Tensor | None = None
        """Of the points. Until `seed` is called, each draw takes a new one from torch's generator."""

    def seed(self, step: int | None) -> None:
        """Make every draw the same until the next call, and the same in every process that gives this `step`."""
        self.offset = None if step is None else self.ends.new_full((), step * GOLDEN_STEP % TICKS)

    def shared(self, device: torch.device, anew: bool) -> tuple[Sample | None, Sample]:
        """Return the common labels, if there are any, and a sample of the rest: a fixed one, unless `anew`."""
        if self.ends.device != device:
            self.ends = self.ends.to(device)
            if self.common is not None and isinstance(self.common.ids, Tensor):
                self.common = Sample(self.common.ids.to(device), 0.0)
        points = torch.arange(self.num_drawn, device=device) * TICKS
        if anew:
            offset = torch.randint(TICKS, (), device=device) if self.offset is None else self.offset
            points = points + offset.to(device)
        ids = torch.searchsorted(self.ends, points, right=True)
        starts = self.ends[ids - 1].masked_fill(ids == 0, 0)
        chances = (self.ends[ids] - starts).float() / TICKS
        return self.common, Sample(ids, -chances.log())


def _common_labels(weights: Tensor, size: int) -> Tensor:
    """Return, ascending, the labels that must be in a sample of `size` for the others' chances to stay below 1."""
    heaviest, ids = weights.topk(size - 1)
    weight_left = weights.sum() - heaviest.cumsum(0) + heaviest
    places_left = size - torch.arange(size - 1)
    is_certain = heaviest * places_left >= weight_left
    return ids[is_certain].sort().values
