"""Each option of a head, with its default and its help. The head, the config and the command all read them here."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

# A saved signature holds positions in these two, so their order cannot change.
KINDS = ("tree", "chained", "independent")
PLACEMENTS = ("learned", "positional", "gray", "taxonomy")

TABLE_PLACEMENTS = ("learned", "taxonomy")
"""These store each label's digits. The others compute them from its id."""
MULTI_LABEL = "multi_label_classification"
PROBLEM_TYPES = (None, "single_label_classification", MULTI_LABEL)
VOCABULARIES = (None, "digits")
ORDERS = ("linear", "circular", None)

Taxonomy = Sequence[Sequence[Hashable]]
"""For each label, its categories from the broadest down."""


def _option(default: object, text: str) -> Any:
    return field(default=default, metadata={"help": text})


@dataclass(kw_only=True, repr=False, eq=False)
class HeadOptions:
    """What a head is built from, besides its two sizes. `None` lets the head choose."""

    kind: str | None = _option(
        None, "tree, chained or independent. The default is chained for ordered labels, and otherwise tree."
    )
    # A config inherits this field from Transformers too, whose type for it no other would match.
    problem_type: Any = _option(None, "multi_label_classification gives each example any number of a tree's labels.")
    radices: Sequence[int] | None = _option(None, "The axes' sizes, least significant first.")
    label_order: str | Sequence[str | None] | None = _option(
        None, "linear or circular; with label_shape, one for all components or one each (None: unordered)."
    )
    label_shape: Sequence[int] | None = _option(None, "The sizes of a grid's components. Label ids are row-major.")
    placement: str | Taxonomy | None = _option(
        None, "learned, positional, gray, or a taxonomy: a list of categories for each label."
    )
    rank: int | None = _option(None, "The width that features are projected to: a tree's rows, or a chain's state.")
    beam_width: int | None = _option(
        None, "Prefixes that topk keeps on each level. By default a tree keeps as many as each input needs."
    )
    normalize: bool = _option(
        True, "Whether a tree centres, projects and normalises features. If not, its rows are a plain linear layer's."
    )
    bias: bool = _option(True, "Whether such plain rows have a bias to train.")
    vocabulary: str | None = _option(None, "digits: such plain rows are each the sum of a few that tokens share.")
    vocabulary_sizes: Sequence[int] | None = _option(
        None, "Its number of axes, their radix, and how many of the commonest tokens have a row of their own besides."
    )
    quantized: bool = _option(False, "Whether a tree's rows are int8 or digits. Set by quantize and compress.")
    digit_sizes: Sequence[Sequence[int]] | None = _option(None, "Those of each table of digits. Set by compress.")
    hard_negatives: bool = _option(
        True, "Whether a large tree's loss searches for each example's own negatives, besides those that all share."
    )
    label_smoothing: float = _option(0.0, "The share of the target that is spread over all the labels scored.")
    neighbour_smoothing: float = _option(
        0.0, "The share of the target that moves to the adjacent labels, if labels are ordered."
    )
    prefix_counts: Sequence[int] | None = _option(
        None, "For a saved taxonomy, the prefixes on each level. Never given by hand."
    )


OPTION_NAMES = tuple(option.name for option in fields(HeadOptions))


def option_help(name: str) -> str:
    """Return the help text of a field of `HeadOptions`."""
    by_name = {option.name: option for option in fields(HeadOptions)}
    return str(by_name[name].metadata["help"])
