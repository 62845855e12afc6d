"""The options of a head whose vocabulary is digits: the sizes of its table, and what those imply."""

from collections.abc import Sequence
from dataclasses import replace

from ...codes.planner import whole_number
from .declarations import MULTI_LABEL, HeadOptions

# Tuned on the validation parts of beauty and of the words of wiki_categories.
AXES = 16
TOKENS_PER_ROW = 8
"""By default the table has one row for this many tokens."""
LEAST_SHARED_ROWS = 2048
"""Only a table with more rows than this gives the commonest tokens their own: up to half of its rows, or more once
the radix can grow no further."""

# Chosen by hand.
MIN_DEFAULT_RADIX = 8
MAX_DEFAULT_ROWS = 2**14
"""So that neither a step nor the optimizer's state grows with the vocabulary."""

# The table's dtypes set these.
MAX_RADIX = 2**8
MAX_OWN_ROWS = 2**16 - 2
MAX_AXES = 64


def with_vocabulary_options(options: HeadOptions, num_tokens: int) -> HeadOptions:
    """Return the options with the table's sizes, and with no routing: the digits already say which tokens are alike."""
    has_other_layout = options.radices is not None and tuple(options.radices) != (num_tokens,)
    has_other_layout |= options.placement not in (None, "positional")
    if options.normalize or options.problem_type == MULTI_LABEL or has_other_layout:
        raise ValueError(
            "vocabulary='digits' is for MixedRadixForCausalLM, and takes no radices or placement; set its table's "
            "sizes with vocabulary_sizes"
        )
    given = options.vocabulary_sizes
    sizes = _default_sizes(num_tokens) if given is None else _checked_sizes(given, num_tokens)
    return replace(options, vocabulary_sizes=sizes, radices=(num_tokens,), placement="positional", hard_negatives=False)


def _default_sizes(num_tokens: int) -> tuple[int, int, int]:
    rows = min(MAX_DEFAULT_ROWS, num_tokens // TOKENS_PER_ROW) - 2
    shared_rows = max(min(rows, LEAST_SHARED_ROWS), rows // 2)
    radix = max(MIN_DEFAULT_RADIX, min(MAX_RADIX, shared_rows // AXES))
    return AXES, radix, max(0, rows - AXES * radix)


def _checked_sizes(sizes: Sequence[int], num_tokens: int) -> tuple[int, int, int]:
    if not hasattr(sizes, "__len__") or len(sizes) != 3:
        raise ValueError(f"vocabulary_sizes is {sizes!r:.60}, but must be [axes, radix, tokens with their own row]")
    axes = whole_number("the axes of vocabulary_sizes", sizes[0], 1, MAX_AXES)
    radix = whole_number("the radix of vocabulary_sizes", sizes[1], 2, MAX_RADIX)
    num_own = whole_number("the own rows of vocabulary_sizes", sizes[2], 0, min(num_tokens, MAX_OWN_ROWS))
    if radix**axes < 2 * num_tokens:  # With less room, finding a free code for each would take long.
        raise ValueError(
            f"vocabulary_sizes has {axes} axes of radix {radix}, but must have twice as many codes as the "
            f"{num_tokens:,} tokens; raise one of them"
        )
    return axes, radix, num_own
