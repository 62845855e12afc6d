"""The arrays that `cascade` reads and writes. A *tile* is 16 groups, or 16 labels of one group."""

from typing import NamedTuple

import numpy as np

from .compiling import Array, aligned
from .search_data import WeightArrays
from .sign_bits import BLOCK_COLUMNS, CODES, COLUMNS_PER_CODE
from .simd import LANES

TUNED_K = 100
"""The `k` that the cascade was tuned for. A search for fewer labels runs as one for this many."""

# Chosen by hand.
SPARE_RESULTS = 4
"""The labels beyond `k` that get exact logits, since int8 rows may reorder near ties."""
TILES_AT_ONCE = 16
"""These go through each step together, since a processor overlaps the turns of a short loop better."""
TILES_AHEAD = 6
"""How many tiles are on their way to the cache."""
USUAL_GROUP_TILES = 2
"""Those of a group of 32 labels."""

# Axis 1 of `CascadeIndex.group_terms`: the scale of the four-bit direction, and then terms of `bounds.Summary`.
DIRECTION_SCALE, MEAN_LENGTH, LOG_MASS, VARIANCE = range(4)


class CascadeIndex(NamedTuple):
    """Each label's row as a multiple of its group's direction plus the signs of a residual; and again as int8."""

    directions: Array
    """The groups' four-bit directions, in the layout of `tile_products`."""
    group_terms: Array
    """`[group tiles, 4, 16]`."""
    first_tiles: Array
    """`[groups + 1]`: where each group's labels start."""
    strays: Array
    """The groups whose directions say nothing of some of their labels."""
    labels: Array
    """`[tiles, 16]` ids, padded with -1."""
    slots: Array
    """`[labels]`: each label's flat index in `labels`, or -1 if it was removed."""
    signs: Array
    """The residuals' signs, in the layout of `sign_products`."""
    label_terms: Array
    """`[tiles, 2, 16]`, as in `search_data`, with the scales of the signs."""
    mean_row: Array
    coarse: WeightArrays
    """An int8 copy of the rows less `mean_row`; or the tree's own rows, if those are compressed already."""
    is_copy: bool


class CascadeWorkspace(NamedTuple):
    """One thread's memory. A batch shares the first six arrays, and its examples use the others in turn."""

    centred: Array
    """`[batch, hidden]`."""
    queries: Array
    """`[batch, width]`."""
    int8_queries: Array
    """`[batch, padded width]`."""
    query_terms: Array
    """`[batch, 3]`: what `quantise_query` returned."""
    products: Array
    """`[group tiles, batch, 16]`: the directions' products with the int8 queries."""
    examples: Array
    """`[batch]`: 0, 1, 2 and so on."""
    padded_query: Array
    lookup_tables: Array
    """Those of `sign_bits`."""
    exclusions: Array
    """The hash table of `masks`."""
    direction_scores: Array
    log_masses: Array
    """Both are `[group tiles * 16]`. The second estimates a group's logsumexp, and is `NO_SCORE` once it is chosen."""
    chosen: Array
    """`[2, tiles]`: the tiles of one round, and their groups."""
    upper_bounds: Array
    label_masses: Array
    """Both are `[TILES_AT_ONCE * 16]`, from one bit a weight. The second is the log of the expected exp of a logit."""
    candidates: Array
    candidate_logits: Array
    """Both are as long: the labels that get int8 logits, and those."""
    state: Array
    """As a row of `Workspace.state`, of which only the online logsumexps are used."""
    best_logits: Array
    best_labels: Array
    """One heap of the best int8 logits."""
    top_logits: Array
    top_labels: Array
    """One heap of the best exact logits, `[1, k]`."""


def new_cascade_workspace(batch: int, k: int, table_size: int, index: CascadeIndex) -> CascadeWorkspace:
    """Return the memory for finding the best `k` labels of `batch` examples at once."""
    group_tiles = len(index.group_terms)
    heap_size = max(k, TUNED_K) + SPARE_RESULTS
    padded_width = index.signs.shape[1] * BLOCK_COLUMNS
    return CascadeWorkspace(
        centred=aligned(batch, len(index.coarse.centre)),
        queries=aligned(batch, len(index.mean_row)),
        int8_queries=aligned(batch, padded_width, dtype=np.int8),
        query_terms=aligned(batch, 3),
        products=aligned(group_tiles, batch, LANES),
        examples=np.arange(batch),
        padded_query=np.zeros(padded_width, np.float32),
        lookup_tables=aligned(padded_width // COLUMNS_PER_CODE, CODES, dtype=np.uint8),
        exclusions=aligned(table_size, dtype=np.int64),
        direction_scores=aligned(group_tiles * LANES),
        log_masses=aligned(group_tiles * LANES),
        chosen=np.zeros((2, len(index.labels) + TILES_AHEAD + USUAL_GROUP_TILES), np.int32),
        upper_bounds=aligned(TILES_AT_ONCE * LANES),
        label_masses=aligned(TILES_AT_ONCE * LANES),
        candidates=aligned(TILES_AT_ONCE * LANES, dtype=np.int64),
        candidate_logits=aligned(TILES_AT_ONCE * LANES),
        state=aligned(LANES),
        best_logits=aligned(1, heap_size),
        best_labels=aligned(1, heap_size, dtype=np.int64),
        top_logits=aligned(1, k),
        top_labels=aligned(1, k, dtype=np.int64),
    )
