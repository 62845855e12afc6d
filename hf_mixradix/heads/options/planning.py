"""Checking a head's options, and choosing those that were left open."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

from ...codes.planner import MAX_AXES, plan_component, plan_radices, plan_tree, whole_number
from ..digit_sizes import checked_digit_sizes
from ..limits import MAX_PARAMETERS, MAX_TABLE_ENTRIES, MAX_TABLE_LABELS, check_size
from .declarations import (
    KINDS,
    MULTI_LABEL,
    ORDERS,
    PLACEMENTS,
    PROBLEM_TYPES,
    TABLE_PLACEMENTS,
    VOCABULARIES,
    HeadOptions,
)
from .plan import HeadPlan
from .vocabulary import with_vocabulary_options

# Tuned on the validation folds of banking77.
FEW_LABELS_TREE_RANK = 256
"""The default rank of a tree of few labels: a narrower one loses accuracy, and a wider one gains little."""

# Chosen by hand.
CHAIN_RANK = 96
SMALL_CHAIN_RANK = 32
SMALL_CHAIN_LABELS = 1024

MAX_WIDTH = 2**20

Choice = TypeVar("Choice")
Runs = tuple[tuple[int, ...], ...]
"""As `HeadPlan.runs`."""


def plan_head(hidden_size: int, num_labels: int | None, options: HeadOptions) -> HeadPlan:
    """Check the options and make every open choice, allocating nothing."""
    hidden_size = whole_number("hidden_size", hidden_size, 1, MAX_WIDTH)
    shape = _label_shape(num_labels, options.label_shape)
    num_labels = math.prod(shape)
    if _choice("vocabulary", options.vocabulary, VOCABULARIES):
        options = with_vocabulary_options(options, num_labels)
    elif options.vocabulary_sizes is not None:
        raise ValueError("vocabulary_sizes is for a vocabulary of digits; give vocabulary='digits' too")
    orders = _label_orders(options.label_order, len(shape))
    is_ordered = options.label_order is not None or options.label_shape is not None

    default_kind = "chained" if is_ordered else "tree"
    kind = _choice("kind", options.kind or default_kind, KINDS)
    if _choice("problem_type", options.problem_type, PROBLEM_TYPES) == MULTI_LABEL:
        _check_multi_label(kind, is_ordered, options)
    default_placement = _default_placement(kind, is_ordered, num_labels)
    placement = _choice("placement", options.placement or default_placement, PLACEMENTS)

    # A table can place a label anywhere, so a grid's components get no axes of their own.
    component_sizes = (num_labels,) if placement in TABLE_PLACEMENTS else shape
    runs = _plan_runs(kind, component_sizes, options.radices)
    level_radices = [radix for run in runs for radix in run]
    whole_number("the product of the radices", math.prod(level_radices), 2)
    counts = _prefix_counts(component_sizes, runs, placement, options.prefix_counts)

    _check_smoothing(options, orders)
    if options.beam_width is not None:
        whole_number("beam_width", options.beam_width, 1)
    rank = _plan_rank(options, kind, hidden_size, num_labels)

    chosen = replace(
        options,
        kind=kind,
        placement=placement,
        radices=tuple(reversed(level_radices)),
        label_shape=None if options.label_shape is None else shape,
        rank=rank,
    )
    plan = HeadPlan(
        options=chosen,
        hidden_size=hidden_size,
        width=hidden_size if rank is None else rank,
        projected=rank is not None,
        shape=shape,
        orders=orders,
        runs=runs,
        counts=counts,
    )
    _check_limits(plan)
    _check_digit_sizes(plan)
    return plan


def _choice(name: str, value: object, allowed: Sequence[Choice]) -> Choice:
    """Return the entry of `allowed` that equals `value`."""
    if value not in allowed:
        raise ValueError(f"{name} is {value!r}, but must be one of {', '.join(map(repr, allowed))}")
    return allowed[allowed.index(value)]


def _sizes(name: str, values: Sequence[int]) -> tuple[int, ...]:
    """Return a checked list that has a size for each axis or component."""
    if not hasattr(values, "__len__") or not 1 <= len(values) <= MAX_AXES:
        raise ValueError(f"{name} is {values!r:.80}, but must be a list of 1 to {MAX_AXES} whole numbers")
    return tuple(whole_number(f"an entry of {name}", value, 2) for value in values)


def _label_shape(num_labels: int | None, label_shape: Sequence[int] | None) -> tuple[int, ...]:
    if label_shape is None:
        return (whole_number("num_labels", num_labels, 2),)
    shape = _sizes("label_shape", label_shape)
    if num_labels not in (None, math.prod(shape)):
        raise ValueError(f"label_shape {shape} holds {math.prod(shape)} labels, but num_labels is {num_labels}")
    return shape


def _label_orders(label_order: object, num_components: int) -> tuple[str | None, ...]:
    """Return the order of each component, given one for each or one for all."""
    orders = label_order if isinstance(label_order, list | tuple) else [label_order] * num_components
    if len(orders) != num_components:
        raise ValueError(f"label_order has {len(orders)} entries, but the labels have {num_components} component(s)")
    return tuple(_choice("label_order", order, ORDERS) for order in orders)


def _default_placement(kind: str, is_ordered: bool, num_labels: int) -> str:
    if is_ordered:
        return "gray" if kind == "independent" else "positional"
    if kind == "tree" or num_labels <= MAX_TABLE_LABELS:
        return "learned"
    return "positional"


def _plan_runs(kind: str, component_sizes: tuple[int, ...], radices: Sequence[int] | None) -> Runs:
    if radices is not None:
        return _split_radices(_sizes("radices", radices), component_sizes)
    if kind == "tree":
        planned = [plan_tree(size) for size in component_sizes]
    elif len(component_sizes) > 1:
        planned = [plan_component(size) for size in component_sizes]
    else:
        planned = [plan_radices(component_sizes[0])]
    return tuple(run[::-1] for run in planned)


def _split_radices(radices: tuple[int, ...], component_sizes: tuple[int, ...]) -> Runs:
    """Give each component the axes that it needs, most significant first. The last one takes all that are left."""
    remaining = list(radices)
    runs = []
    for component, size in enumerate(component_sizes):
        is_last = component == len(component_sizes) - 1
        run: list[int] = []
        while remaining and (is_last or math.prod(run) < size):
            run.append(remaining.pop())
        if math.prod(run) < size:
            if len(component_sizes) == 1:
                needed = f"{size} labels"
            else:
                needed = f"label_shape {component_sizes}, whose first component is on the last axes"
            raise ValueError(
                f"radices {radices} have a product of {math.prod(radices)}, too small for {needed}; "
                "raise a radix, or leave radices out to have them planned"
            )
        runs.append(tuple(run))
    return tuple(runs)


def _prefix_counts(
    component_sizes: tuple[int, ...], runs: Runs, placement: str, saved: Sequence[int] | None
) -> tuple[int, ...]:
    """Return `HeadPlan.counts`. A taxonomy's cannot be computed, so they are `saved` with the options."""
    if placement not in TABLE_PLACEMENTS:
        return _grid_prefix_counts(component_sizes, runs)
    (num_labels,) = component_sizes
    (radices,) = runs
    if placement == "taxonomy":
        if saved is None or len(saved) != len(radices) or saved[-1] != num_labels or saved[0] != radices[0]:
            raise ValueError("a taxonomy is given as placement=[a list of categories for each label]")
        return _sizes("prefix_counts", saved)
    if len(radices) == 1:
        return (num_labels,)
    # The first level's prefixes are its digits, used or not.
    lower_counts = [min(math.prod(radices[: level + 1]), num_labels) for level in range(1, len(radices))]
    return (radices[0], *lower_counts)


def _grid_prefix_counts(component_sizes: tuple[int, ...], runs: Runs) -> tuple[int, ...]:
    counts = []
    for component, (size, run) in enumerate(zip(component_sizes, runs, strict=True)):
        earlier_values = math.prod(component_sizes[:component])
        for depth in range(len(run)):
            values_per_prefix = math.prod(run[depth + 1 :])
            num_prefixes = (size + values_per_prefix - 1) // values_per_prefix
            counts.append(earlier_values * num_prefixes)
    return tuple(counts)


def _plan_rank(options: HeadOptions, kind: str, hidden_size: int, num_labels: int) -> int | None:
    """Return the width that features are projected to, or None if they are used as they are."""
    rank = None if options.rank is None else whole_number("rank", options.rank, 1, MAX_WIDTH)
    is_valid = options.bias if options.normalize else (kind == "tree" and rank is None)
    if not is_valid:
        raise ValueError(
            "a head that takes over an output layer (normalize=False) must be a tree with no rank, "
            "and only such a head can have bias=False"
        )
    if rank is not None:
        if kind == "tree" and rank > hidden_size:
            raise ValueError(f"rank is {rank}, but a tree's rank is at most the hidden size, {hidden_size}")
        return rank
    if kind == "chained":
        return SMALL_CHAIN_RANK if num_labels <= SMALL_CHAIN_LABELS else CHAIN_RANK
    if kind == "tree" and options.normalize:
        return min(hidden_size, max(FEW_LABELS_TREE_RANK, num_labels))
    return None


def _check_multi_label(kind: str, is_ordered: bool, options: HeadOptions) -> None:
    if kind != "tree":
        raise ValueError(
            f"multi-label needs kind='tree', which scores each label by itself; the digits of a {kind} head spell "
            "one label"
        )
    if is_ordered or options.label_smoothing:
        raise ValueError("a multi-label head takes no label_order, label_shape or label_smoothing; leave them out")
    if not options.hard_negatives:
        raise ValueError("a multi-label head needs its hard negatives; leave hard_negatives=False out")


def _check_smoothing(options: HeadOptions, orders: tuple[str | None, ...]) -> None:
    for name in ("label_smoothing", "neighbour_smoothing"):
        share = getattr(options, name)
        if not isinstance(share, int | float) or not 0 <= share < 1:
            raise ValueError(f"{name} is {share!r}, but must be at least 0 and less than 1")
    if options.neighbour_smoothing and not any(orders):
        raise ValueError("neighbour_smoothing needs ordered labels; give label_order")


def _check_limits(plan: HeadPlan) -> None:
    way_out = "set a lower rank, or kind='chained'" if plan.has_rows else "use smaller radices or a lower rank"
    check_size("The head's parameter count", plan.num_parameters, MAX_PARAMETERS, way_out)
    if not (plan.has_table or plan.has_rows):
        return
    way_out = "use kind='chained' with placement='positional'"
    check_size("The label count of a tree or a placement table", plan.num_labels, MAX_TABLE_LABELS, way_out)
    parent_counts = (1, *plan.counts[:-1])
    entries = sum(parents * radix for parents, radix in zip(parent_counts, reversed(plan.radices), strict=True))
    check_size("The size of the placement table", entries, MAX_TABLE_ENTRIES, "use smaller radices")


def _check_digit_sizes(plan: HeadPlan) -> None:
    sizes = plan.options.digit_sizes
    if sizes is None:
        return
    is_compressed_tree = plan.has_rows and plan.options.quantized
    if not (is_compressed_tree and isinstance(sizes, list) and len(sizes) == len(plan.table_rows)):
        raise ValueError(f"digit_sizes is {sizes!r:.80}, which does not fit this head; only compress sets it")
    for table_sizes, rows in zip(sizes, plan.table_rows, strict=True):
        checked_digit_sizes(table_sizes, rows)
