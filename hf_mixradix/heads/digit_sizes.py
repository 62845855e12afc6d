"""The sizes of tables that are written as digits: their defaults, their limits, and the bytes that they come to."""

from typing import Any

from ..codes.planner import whole_number

MAX_INT8_LABELS = 5000
"""Up to here `compress` holds the rows as int8, which are quicker to score: digits would save under a megabyte."""
DEFAULT_BITS, MAX_LOSS = 4.0, 0.005
"""For `compress`: the size without held-out rows, and the accuracy that it may lose on some."""
ROUTING_BITS = 1.5
"""At most. The routing only chooses among groups, and each pass brings centres that may outweigh its few rows."""
MAX_PASSES = 16


def checked_digit_sizes(sizes: Any, rows: int) -> tuple[int, int]:
    """Return the most passes that a row of a table of digits has, and the passes of all its rows together."""
    if not isinstance(sizes, list | tuple) or len(sizes) != 2:
        raise ValueError(f"digit_sizes holds {sizes!r:.80}, but needs two numbers for a table; only compress sets it")
    most = whole_number("the first of a table's digit_sizes", sizes[0], 1, MAX_PASSES)
    return most, whole_number("the second of a table's digit_sizes", sizes[1], rows, most * rows)


def checked_bits(bits: Any) -> float:
    if isinstance(bits, bool) or not isinstance(bits, int | float) or not 0.5 <= bits <= 6:
        raise ValueError(f"bits is {bits!r}, but must be from 0.5 to 6; for 8, use quantize")
    return float(bits)


def compressed_bytes(plan: Any, bits: float = DEFAULT_BITS) -> int:
    """Return roughly the bytes of the fp32 tree of a `HeadPlan` after `compress`, placement included."""
    total = 4 * plan.hidden_size * (plan.width * plan.projected + 1)
    total += plan.num_labels * plan.has_table * (4 if plan.takes_digits else 12)
    for rows, own in zip(plan.table_rows[::-1], (bits, *[min(bits, ROUTING_BITS)] * len(plan.counts)), strict=False):
        centres = 256 * (2 * own + 2 * (rows == plan.num_labels)) * plan.width
        total += rows * (plan.width * own / 8 + 5.25) + centres if plan.takes_digits else rows * (plan.width + 8)
    return int(total)
