"""A head's options. They are declared here once; the head, the config and the command read them here."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

from ..codes.planner import MAX_AXES, plan_component, plan_radices, plan_tree, whole_number
from .digit_sizes import MAX_INT8_LABELS, checked_digit_sizes
from .limits import MAX_PARAMETERS, MAX_TABLE_ENTRIES, MAX_TABLE_LABELS, check_size

KINDS = ("tree", "chained", "independent")
PLACEMENTS = ("learned", "positional", "gray", "taxonomy")
MULTI_LABEL = "multi_label_classification"
PROBLEM_TYPES = (None, "single_label_classification", MULTI_LABEL)
ORDERS = ("linear", "circular", None)
MAX_DENSE_LABELS = 2048
"""Up to here a tree has no routing weights: scoring every label is as fast as a search."""
LEAST_DEFAULT_RANK = 256
"""A tree of few labels is no wider than this: a narrower one loses accuracy, and a wider one gains little."""
SEARCH_COST = 8
"""Scoring a row through a tree's fixed beam costs about this many rows of a dense product."""
SAMPLED_NEGATIVES = 512
DEFAULT_BEAMS = {True: (5000, 16), False: (1024, 32)}
"""For a tree, and for the other kinds: the labels up to which the default beam holds every prefix, and the beam."""


def _option(default: Any, text: str) -> Any:
    return field(default=default, metadata={"help": text})


@dataclass(kw_only=True, repr=False, eq=False)
class HeadOptions:
    """What a head is built from, besides its two sizes. `None` lets the head choose."""

    kind: str | None = _option(
        None, "tree, chained or independent. The default is chained for ordered labels, and otherwise tree."
    )
    problem_type: Any = _option(None, "multi_label_classification gives each example any number of a tree's labels.")
    radices: Sequence[int] | None = _option(None, "The axes' sizes, least significant first.")
    label_order: str | Sequence[str | None] | None = _option(
        None, "linear or circular; with label_shape, one for all components or one each (None: unordered)."
    )
    label_shape: Sequence[int] | None = _option(None, "The sizes of a grid's components. Label ids are row-major.")
    placement: Any = _option(None, "learned, positional, gray, or a taxonomy: a list of categories for each label.")
    rank: int | None = _option(None, "The width that features are projected to: a tree's rows, or a chain's state.")
    beam_width: int | None = _option(
        None, "Prefixes that topk keeps on each level. By default a tree keeps as many as each input needs."
    )
    normalize: bool = _option(
        True, "Whether a tree centres, projects and normalises features. If not, its rows are a plain linear layer's."
    )
    bias: bool = _option(True, "Whether such plain rows have a bias to train.")
    quantized: bool = _option(False, "Whether a tree's rows are int8 or digits. Set by quantize and compress.")
    digit_sizes: Sequence[Sequence[int]] | None = _option(None, "Those of each table of digits. Set by compress.")
    label_smoothing: float = _option(0.0, "The share of the target that is spread over all the labels scored.")
    neighbour_smoothing: float = _option(
        0.0, "The share of the target that moves to the adjacent labels, if labels are ordered."
    )
    prefix_counts: Sequence[int] | None = _option(
        None, "For a saved taxonomy, the prefixes on each level. Never given by hand."
    )


OPTION_NAMES = tuple(option.name for option in fields(HeadOptions))


def option_help(name: str) -> str:
    return next(str(option.metadata["help"]) for option in fields(HeadOptions) if option.name == name)


@dataclass(frozen=True)
class HeadPlan:
    """Checked options with every choice made, and the shapes that follow from them."""

    options: HeadOptions
    hidden_size: int
    width: int
    """The width that the axes read."""
    projected: bool
    shape: tuple[int, ...]
    orders: tuple[str | None, ...]
    runs: tuple[tuple[int, ...], ...]
    """For each component, its radices from the most significant down."""
    counts: tuple[int, ...]
    """For each level, the most prefixes that can have a label below them."""
    plain_chain: bool = False
    """Whether the weights are those of a chain that is not rotary, though it could be: format 1 has no other."""

    @property
    def radices(self) -> tuple[int, ...]:
        return tuple(self.options.radices or ())

    @property
    def num_labels(self) -> int:
        return math.prod(self.shape)

    @property
    def has_table(self) -> bool:
        return self.options.placement in ("learned", "taxonomy")

    @property
    def has_rows(self) -> bool:
        """Whether each label has a row of weights of its own, as in a tree. The other kinds' belong to digits."""
        return self.options.kind == "tree"

    @property
    def multi_label(self) -> bool:
        return bool(self.options.problem_type == MULTI_LABEL)

    @property
    def rotary(self) -> bool:
        """Whether this is a chain over ordered labels, whose state is complex numbers that each digit turns."""
        suits = any(self.orders) and self.width % 2 == 0 and self.width >= 4 * len(self.shape)
        return (
            suits and self.options.kind == "chained" and self.options.placement == "positional" and not self.plain_chain
        )

    @property
    def routed(self) -> bool:
        """Whether this is a tree with routing weights."""
        return self.has_rows and self.num_labels > MAX_DENSE_LABELS and len(self.radices) > 1

    @property
    def takes_digits(self) -> bool:
        """Whether `compress` writes the rows as digits."""
        return self.has_rows and self.num_labels > MAX_INT8_LABELS

    @property
    def table_rows(self) -> tuple[int, ...]:
        """The rows of each of a tree's tables: any routing levels, and last the labels."""
        return self.counts if self.routed else (self.num_labels,)

    @property
    def default_beam(self) -> int:
        exact, beam = DEFAULT_BEAMS[self.has_rows]
        return self.num_labels if self.num_labels <= exact else beam

    def check_trainable(self) -> None:
        if self.options.quantized:
            raise ValueError(
                "a compressed or quantized head can only predict; "
                "train or change the model that was saved before compress or quantize"
            )

    def search_pays(self, beam: int) -> bool:
        """Whether a search with this fixed beam costs less than scoring every label."""
        return not self.has_rows or (self.routed and SEARCH_COST * beam * self.radices[0] <= self.num_labels)

    def outputs_scored(self, beam: int) -> int:
        """Return the logits of one prediction: a tree's fixed beam and its sample, or one path of the other kinds."""
        if not self.has_rows:
            return sum(self.radices)
        if not self.search_pays(beam):
            return self.num_labels
        return self.radices[-1] + beam * sum(self.radices[:-1]) + len(self.sampled_negatives)

    @property
    def sampled_negatives(self) -> range:
        """Evenly spaced labels, from which a tree estimates the probability of those outside its beam."""
        return range(0, self.num_labels, max(1, self.num_labels // SAMPLED_NEGATIVES))

    @property
    def signature(self) -> list[int]:
        """What gives the weights their meaning, as integers that are saved with them."""
        kind, placement = KINDS.index(str(self.options.kind)), PLACEMENTS.index(self.options.placement)
        return [len(KINDS) if self.rotary else kind, placement, len(self.shape), *self.shape, *self.radices]

    def for_signature(self, saved: list[int], source: str) -> "HeadPlan":
        """Return the plan that reads weights with a saved signature, or raise a ValueError if they are not ours."""
        plan = replace(self, plain_chain=self.options.kind == "chained" and saved[:1] != [len(KINDS)])
        if saved != plan.signature:
            radices = tuple(saved[3 + saved[2] :]) if len(saved) > 3 else ()
            raise ValueError(
                f"this {self.options.kind} head has radices {self.radices} and {self.num_labels} labels, but {source} "
                f"came from one with radices {radices}, or with another kind, placement or label count"
            )
        return plan

    @property
    def num_parameters(self) -> int:
        front = self.hidden_size * self.width * self.projected
        if self.has_rows:
            return front + sum(self.table_rows) * (self.width + 1)
        moves = (1 + 2 * sum(self.radices[1:])) * self.width if self.options.kind == "chained" else 0
        return front + moves + sum(self.radices) * (self.width + 1)


def plan_head(hidden_size: int, num_labels: int | None, options: HeadOptions) -> HeadPlan:
    """Check the options and make every open choice, allocating nothing."""
    hidden_size = whole_number("hidden_size", hidden_size, 1, 2**20)
    shape = _shape(num_labels, options.label_shape)
    num_labels = math.prod(shape)
    ordered = options.label_order is not None or options.label_shape is not None
    orders = _orders(options.label_order, len(shape))

    kind = _choice("kind", options.kind or ("chained" if ordered else "tree"), KINDS)
    if _choice("problem_type", options.problem_type, PROBLEM_TYPES) == MULTI_LABEL:
        _check_multi_label(kind, ordered, options.label_smoothing)
    if ordered:
        default = "gray" if kind == "independent" else "positional"
    else:
        default = "learned" if kind == "tree" or num_labels <= MAX_TABLE_LABELS else "positional"
    placement = _choice("placement", options.placement or default, PLACEMENTS)
    has_table = placement in ("learned", "taxonomy")

    parts = (num_labels,) if has_table else shape
    if options.radices is None:
        planner = plan_tree if kind == "tree" else plan_component if len(parts) > 1 else plan_radices
        runs = tuple(planner(size)[::-1] for size in parts)
    else:
        runs = _runs(_sizes("radices", options.radices), parts)
    levels = [radix for run in runs for radix in run]
    whole_number("the product of the radices", math.prod(levels), 2)
    counts = _counts(parts, runs, placement, options.prefix_counts)

    for name in ("label_smoothing", "neighbour_smoothing"):
        share = getattr(options, name)
        if not isinstance(share, int | float) or not 0 <= share < 1:
            raise ValueError(f"{name} is {share!r}, but must be at least 0 and less than 1")
    if options.neighbour_smoothing and not any(orders):
        raise ValueError("neighbour_smoothing needs ordered labels; give label_order")
    if options.beam_width is not None:
        whole_number("beam_width", options.beam_width, 1)

    rank = None if options.rank is None else whole_number("rank", options.rank, 1, 2**20)
    if not (options.normalize or (kind == "tree" and rank is None)) or (options.normalize and not options.bias):
        raise ValueError(
            "a head that takes over an output layer (normalize=False) must be a tree with no rank, "
            "and only such a head can have bias=False"
        )
    if rank is None and kind == "chained":
        rank = 32 if num_labels <= 1024 else 96
    if rank is None and kind == "tree" and options.normalize:
        rank = min(hidden_size, max(LEAST_DEFAULT_RANK, num_labels))
    if kind == "tree" and (rank or 0) > hidden_size:
        raise ValueError(f"rank is {rank}, but a tree's rank is at most the hidden size, {hidden_size}")

    options = replace(
        options,
        kind=kind,
        placement=placement,
        radices=tuple(levels[::-1]),
        label_shape=None if options.label_shape is None else shape,
        rank=rank,
    )
    plan = HeadPlan(options, hidden_size, rank or hidden_size, rank is not None, shape, orders, runs, counts)
    way_out = "set a lower rank, or kind='chained'" if kind == "tree" else "use smaller radices or a lower rank"
    check_size("The head's parameter count", plan.num_parameters, MAX_PARAMETERS, way_out)
    if has_table or kind == "tree":
        way_out = "use kind='chained' with placement='positional'"
        check_size("The label count of a tree or a placement table", num_labels, MAX_TABLE_LABELS, way_out)
        entries = sum(parents * radix for parents, radix in zip((1, *counts), levels, strict=False))
        check_size("The size of the placement table", entries, MAX_TABLE_ENTRIES, "use smaller radices")
    if (sizes := options.digit_sizes) is not None:
        if not (
            options.quantized and kind == "tree" and isinstance(sizes, list) and len(sizes) == len(plan.table_rows)
        ):
            raise ValueError(f"digit_sizes is {sizes!r:.80}, which does not fit this head; only compress sets it")
        for own, rows in zip(sizes, plan.table_rows, strict=True):
            checked_digit_sizes(own, rows)
    return plan


def _check_multi_label(kind: str, ordered: bool, smoothing: float) -> None:
    if kind != "tree":
        raise ValueError(
            f"multi-label needs kind='tree', which scores each label by itself; the digits of a {kind} head spell "
            "one label"
        )
    if ordered or smoothing:
        raise ValueError("a multi-label head takes no label_order, label_shape or label_smoothing; leave them out")


def _choice(name: str, value: Any, allowed: Sequence[str | None]) -> Any:
    if value not in allowed:
        raise ValueError(f"{name} is {value!r}, but must be one of {', '.join(map(repr, allowed))}")
    return value


def _sizes(name: str, values: Any, least: int = 2) -> tuple[int, ...]:
    if not hasattr(values, "__len__") or not 1 <= len(values) <= MAX_AXES:
        raise ValueError(f"{name} is {values!r:.80}, but must be a list of 1 to {MAX_AXES} whole numbers")
    return tuple(whole_number(f"an entry of {name}", value, least) for value in values)


def _shape(num_labels: int | None, label_shape: Sequence[int] | None) -> tuple[int, ...]:
    if label_shape is None:
        return (whole_number("num_labels", num_labels, 2),)
    shape = _sizes("label_shape", label_shape)
    if num_labels not in (None, math.prod(shape)):
        raise ValueError(f"label_shape {shape} holds {math.prod(shape)} labels, but num_labels is {num_labels}")
    return shape


def _orders(label_order: Any, components: int) -> tuple[str | None, ...]:
    orders = label_order if isinstance(label_order, list | tuple) else (label_order,) * components
    if len(orders) != components:
        raise ValueError(f"label_order has {len(orders)} entries, but the labels have {components} component(s)")
    return tuple(_choice("label_order", order, ORDERS) for order in orders)


def _runs(radices: tuple[int, ...], shape: tuple[int, ...]) -> tuple[tuple[int, ...], ...]:
    """Deal the axes, most significant first, to the components; the last one takes what is left."""
    left, runs = list(radices), []
    for component, size in enumerate(shape, 1):
        run: list[int] = []
        while left and (math.prod(run) < size or component == len(shape)):
            run.append(left.pop())
        if math.prod(run) < size:
            need = (
                f"{size} labels"
                if len(shape) == 1
                else f"label_shape {shape}, whose first component is on the last axes"
            )
            raise ValueError(
                f"radices {radices} have a product of {math.prod(radices)}, too small for {need}; "
                "raise a radix, or leave radices out to have them planned"
            )
        runs.append(tuple(run))
    return tuple(runs)


def _counts(
    shape: tuple[int, ...], runs: tuple[tuple[int, ...], ...], placement: str, saved: Sequence[int] | None
) -> tuple[int, ...]:
    if placement == "taxonomy":
        if saved is None or len(saved) != len(runs[0]) or saved[-1] != shape[0] or saved[0] != runs[0][0]:
            raise ValueError("a taxonomy is given as placement=[a list of categories for each label]")
        return _sizes("prefix_counts", saved)
    if placement == "learned":
        # The first level's prefixes are its digits, used or not.
        most = (min(math.prod(runs[0][: depth + 1]), shape[0]) for depth in range(1, len(runs[0])))
        return (runs[0][0], *most) if len(runs[0]) > 1 else shape
    return tuple(
        math.prod(shape[:component]) * -(-size // math.prod(run[depth + 1 :]))
        for component, (size, run) in enumerate(zip(shape, runs, strict=True))
        for depth in range(len(run))
    )
