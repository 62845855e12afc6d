"""The shapes and costs of a head, which are known before any weight is allocated."""

import math
from dataclasses import dataclass, replace

from ..digit_sizes import MAX_INT8_LABELS
from .declarations import KINDS, MULTI_LABEL, PLACEMENTS, TABLE_PLACEMENTS, HeadOptions

# Chosen by hand.
SEARCH_COST = 8
"""Scoring a row through a tree's fixed beam costs about this many rows of a dense product."""
SAMPLED_NEGATIVES = 512
SOLE_SAMPLED_NEGATIVES = 1024
"""The negatives that a step's examples share: beside hard negatives, and without them."""
TREE_BEAM = 16
TREE_EXHAUSTIVE_LABELS = 5000
"""A tree's default beam, and the label count up to which the default holds every prefix instead."""
DIGITS_BEAM = 32
DIGITS_EXHAUSTIVE_LABELS = 1024
"""The same for the other kinds."""

# The saved format depends on these.
MAX_DENSE_LABELS = 2048
"""Up to here a tree has no routing weights: scoring every label is as fast as a search."""
MIN_ROTARY_WIDTH = 4
"""For each component of the labels."""
ROTARY_KIND = len(KINDS)
"""In a signature, a rotary chain counts as a kind of its own."""


@dataclass(frozen=True)
class HeadPlan:
    """Checked options with every choice made, and the shapes that follow from them."""

    options: HeadOptions
    hidden_size: int
    width: int
    """Of the features after any projection."""
    projected: bool
    shape: tuple[int, ...]
    """The size of each component of a label. Without `label_shape` there is one."""
    orders: tuple[str | None, ...]
    """The `label_order` of each component."""
    runs: tuple[tuple[int, ...], ...]
    """For each component, its radices from the most significant down."""
    counts: tuple[int, ...]
    """For each level, the most prefixes that can have a label below them."""
    plain_chain: bool = False
    """Whether the weights are those of a chain that is not rotary, though it could be: format 1 has no other."""

    @property
    def radices(self) -> tuple[int, ...]:
        """Least significant first."""
        return tuple(self.options.radices or ())

    @property
    def num_labels(self) -> int:
        return math.prod(self.shape)

    @property
    def has_table(self) -> bool:
        """Whether the labels' digits are stored, and not computed from their ids."""
        return self.options.placement in TABLE_PLACEMENTS

    @property
    def has_rows(self) -> bool:
        """Whether each label has a row of weights of its own, as in a tree. The other kinds' belong to digits."""
        return self.options.kind == "tree"

    @property
    def multi_label(self) -> bool:
        return bool(self.options.problem_type == MULTI_LABEL)

    @property
    def rotary(self) -> bool:
        """Whether this is a chain over ordered labels, whose state is complex numbers that each digit rotates."""
        if self.options.kind != "chained" or self.options.placement != "positional" or self.plain_chain:
            return False
        width_suits = self.width % 2 == 0 and self.width >= MIN_ROTARY_WIDTH * len(self.shape)
        return width_suits and any(self.orders)

    @property
    def routed(self) -> bool:
        """Whether this is a tree with routing weights."""
        return self.has_rows and self.num_labels > MAX_DENSE_LABELS and len(self.radices) > 1

    @property
    def takes_digits(self) -> bool:
        """Whether `compress` uses product quantisation, and not int8."""
        return self.has_rows and self.num_labels > MAX_INT8_LABELS

    @property
    def table_rows(self) -> tuple[int, ...]:
        """The row count of each of a tree's tables: any routing levels, and last the labels."""
        return self.counts if self.routed else (self.num_labels,)

    @property
    def num_parameters(self) -> int:
        projection = self.hidden_size * self.width if self.projected else 0
        row_and_bias = self.width + 1
        if self.options.vocabulary_sizes:
            axes, radix, num_own = self.options.vocabulary_sizes
            return (axes * radix + 2 + num_own) * self.width
        if self.has_rows:
            return projection + sum(self.table_rows) * row_and_bias
        total = projection + sum(self.radices) * row_and_bias
        if self.options.kind == "chained":
            # The first state's offset, and a scale and a shift for each digit above the last level.
            total += (1 + 2 * sum(self.radices[1:])) * self.width
        return total

    def check_trainable(self) -> None:
        if self.options.quantized:
            raise ValueError(
                "a compressed or quantized head can only predict; "
                "train or change the model that was saved before compress or quantize"
            )

    @property
    def default_beam(self) -> int:
        num_labels = self.num_labels
        if self.has_rows:
            return num_labels if num_labels <= TREE_EXHAUSTIVE_LABELS else TREE_BEAM
        return num_labels if num_labels <= DIGITS_EXHAUSTIVE_LABELS else DIGITS_BEAM

    def search_pays(self, beam: int) -> bool:
        """Whether a search with this fixed beam costs less than scoring every label."""
        if not self.has_rows:
            return True
        return self.routed and SEARCH_COST * beam * self.radices[0] <= self.num_labels

    def outputs_scored(self, beam: int) -> int:
        """Return the logits of one prediction: a tree's fixed beam and its sample, or one path of the other kinds."""
        if not self.has_rows:
            return sum(self.radices)
        if not self.search_pays(beam):
            return self.num_labels
        *lower_radices, top_radix = self.radices
        return top_radix + beam * sum(lower_radices) + len(self.sampled_negatives)

    @property
    def num_shared_negatives(self) -> int:
        return SAMPLED_NEGATIVES if self.options.hard_negatives else SOLE_SAMPLED_NEGATIVES

    @property
    def sampled_negatives(self) -> range:
        """Evenly spaced labels, from which a tree estimates the probability of those outside its beam."""
        stride = max(1, self.num_labels // SAMPLED_NEGATIVES)
        return range(0, self.num_labels, stride)

    @property
    def signature(self) -> list[int]:
        """What gives the weights their meaning, as integers that are saved with them."""
        kind = ROTARY_KIND if self.rotary else KINDS.index(self.options.kind)
        placement = PLACEMENTS.index(self.options.placement)
        return [kind, placement, len(self.shape), *self.shape, *self.radices]

    def for_signature(self, saved: list[int], source: str) -> "HeadPlan":
        """Return the plan that reads weights with a saved signature, or raise a ValueError if they are not ours."""
        was_rotary = saved[:1] == [ROTARY_KIND]
        plan = replace(self, plain_chain=self.options.kind == "chained" and not was_rotary)
        if saved != plan.signature:
            raise ValueError(
                f"this {self.options.kind} head has radices {self.radices} and {self.num_labels} labels, but {source} "
                f"came from one with radices {_radices_in(saved)}, or with another kind, placement or label count"
            )
        return plan


def _radices_in(signature: list[int]) -> tuple[int, ...]:
    """Return a saved signature's radices, or none if it is too short to be one."""
    if len(signature) <= 3:
        return ()
    _, _, num_components, *sizes = signature
    return tuple(sizes[num_components:])
