"""Size limits, checked before anything is allocated."""

MAX_PARAMETERS = 2**32
"""Weights in one head: 16 GiB in fp32."""
MAX_TABLE_LABELS = 2**26
"""Labels in a head with a placement table, and labels that may be enumerated."""
MAX_TABLE_ENTRIES = 2**28
"""Entries of a placement's tables of children: 1 GiB in int32."""
MAX_SCORES = 2**30
"""Entries of a dense `[examples, labels]` matrix: 4 GiB in fp32."""


def check_size(what: str, size: int, limit: int, way_out: str) -> None:
    """Raise a ValueError if `size` is past `limit`. The message starts with `what`, and ends with `way_out`."""
    if size > limit:
        raise ValueError(f"{what} would be {size:,}, past the limit of {limit:,}; {way_out}")
