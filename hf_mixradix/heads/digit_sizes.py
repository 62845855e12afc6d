"""The sizes of compressed tables: their defaults, their limits, and the bytes that they come to.

`tree/digit_table.py` describes the form. This module is apart from it so that a head's options can be checked first.
"""

from typing import Protocol

from ..codes.planner import whole_number
from ..kernels.digit_format import CENTROIDS, SUBSPACE_WIDTH

# Chosen by hand.
MAX_INT8_LABELS = 5000
"""Up to here `compress` holds the rows as int8, which are quicker to score: digits would save under a megabyte."""
DEFAULT_BITS = 4.0
"""The bits a weight that `compress` uses without held-out examples."""
MAX_LOSS = 0.005
"""The accuracy that `compress` may lose on held-out examples."""
MAX_PERPLEXITY_RISE = 0.02
"""The share by which `compress` may raise a language model's perplexity."""
ROUTING_BITS = 1.5
"""The most bits a weight for a routing level. It only chooses among groups, and each stage brings a codebook that may
outweigh its few rows."""

# Limits.
MAX_STAGES = 16
MIN_BITS = 0.5
MAX_BITS = 6

CENTROID_ROWS = CENTROIDS * SUBSPACE_WIDTH
"""A stage's centroids take as many bytes as its digits do for this many rows."""
_BYTES_BESIDE_DIGITS = 5.25
"""For each row: a scale and a bias of 2 bytes each, an offset of 1, and a 16th of a start of 4."""


class TreeShape(Protocol):
    """What `compressed_bytes` reads of a `HeadPlan`, whose own module imports this one."""

    @property
    def hidden_size(self) -> int: ...
    @property
    def width(self) -> int: ...
    @property
    def projected(self) -> bool: ...
    @property
    def num_labels(self) -> int: ...
    @property
    def has_table(self) -> bool: ...
    @property
    def takes_digits(self) -> bool: ...
    @property
    def table_rows(self) -> tuple[int, ...]: ...


def checked_digit_sizes(sizes: object, rows: int) -> tuple[int, int]:
    """Return a compressed table's two sizes: the most stages that a row has, and the stages of all rows together."""
    if not isinstance(sizes, list | tuple) or len(sizes) != 2:
        raise ValueError(f"digit_sizes holds {sizes!r:.80}, but needs two numbers for a table; only compress sets it")
    max_stages = whole_number("the first of a table's digit_sizes", sizes[0], 1, MAX_STAGES)
    total_stages = whole_number("the second of a table's digit_sizes", sizes[1], rows, max_stages * rows)
    return max_stages, total_stages


def checked_bits(bits: object) -> float:
    if isinstance(bits, bool) or not isinstance(bits, int | float) or not MIN_BITS <= bits <= MAX_BITS:
        raise ValueError(f"bits is {bits!r}, but must be from {MIN_BITS} to {MAX_BITS}; for 8, use quantize")
    return float(bits)


def compressed_bytes(plan: TreeShape, bits: float = DEFAULT_BITS) -> int:
    """Return roughly the bytes of an fp32 tree after `compress`, placement included."""
    total: float = 4 * plan.hidden_size  # The centre.
    if plan.projected:
        total += 4 * plan.width * plan.hidden_size
    if plan.has_table:
        total += 4 * plan.num_labels  # The last level's table of children.
        if not plan.takes_digits:
            total += 8 * plan.num_labels  # The labels' codes.

    if not plan.takes_digits:
        bytes_per_row = plan.width + 8  # int8 weights, with an fp32 scale and bias.
        return int(total + sum(plan.table_rows) * bytes_per_row)
    *routing_rows, label_rows = plan.table_rows
    # Some label rows get more stages than the mean, and those stages need codebooks too.
    total += _digit_table_bytes(label_rows, plan.width, bits, extra_stages=2)
    for rows in routing_rows:
        total += _digit_table_bytes(rows, plan.width, min(bits, ROUTING_BITS), extra_stages=0)
    return int(total)


def _digit_table_bytes(rows: int, width: int, bits: float, extra_stages: int) -> float:
    stages = 2 * bits + extra_stages  # A stage costs half a bit a weight.
    codebook_bytes = CENTROIDS * stages * width
    return rows * (width * bits / 8 + _BYTES_BESIDE_DIGITS) + codebook_bytes
