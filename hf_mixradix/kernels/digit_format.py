"""The constants of a compressed table, on which saved models depend. The command reads them without torch."""

CENTROIDS = 256
"""The centroids of one stage in one subspace."""
SUBSPACE_WIDTH = 16
"""The columns of one subspace."""
ROWS_PER_START = 16
"""The rows that share one entry of `Digits.starts`."""
