"""The arrays that the CPU's top-k kernels read and write.

The index has *nodes*: groups of labels, and in a large index also regions of groups. A *tile* is 16 nodes or 16 labels.
Each label's row is stored as a multiple of its group's direction plus a four-bit residual.
"""

from typing import NamedTuple

import numpy as np
from numpy import float32

from ..reference import NO_LABEL
from .compiling import Array, aligned
from .four_bits import COLUMNS_PER_PACKED_WORD
from .simd import LANES
from .tables import DigitArrays

# Chosen by hand. An example has room for `CANDIDATES_PER_RESULT * k + EXTRA_CANDIDATES` before they must be rescored.
CANDIDATES_PER_RESULT = 8
EXTRA_CANDIDATES = 128

NO_SCORE = float32(NO_LABEL)

# An example's status.
FOUND = 0
GAVE_UP = 1
"""It is not finite, or exact scoring is cheaper."""
EDITED = 2
"""One of its candidates' rows has changed since the index was built."""

# Axis 1 of `SearchIndex.node_terms`: the scale of the four-bit direction, and then the terms of `bounds.Summary`.
DIRECTION_SCALE, INVERSE_SLOPE, INVERSE_EARLY_STOP_SLOPE, CEILING, MEAN_LENGTH, LOG_MASS, VARIANCE = range(7)

# Axis 1 of `SearchIndex.label_terms`.
OFFSET = 0
"""The label's logit for the typical query."""
BFLOAT16_TERMS = 1
"""32 numbers in the room of 16: the residuals' scales, and then the rows' projections on their group's direction."""
FIRST_OUTLIER = 2
"""From here on, the centred row's exact weight in each outlier column."""

# The rows of `SearchIndex.vectors`.
TYPICAL_QUERY = 0
MEAN_ROW = 1
PROBE = 2
"""A random query. A row whose logit for it has changed was edited."""
QUANTISED_COLUMNS = 3
"""0 for an outlier column, and 1 for the others."""

# The columns of `Workspace.state`.
QUERY_SCALE = 0
QUERY_CORRECTION = 1
"""Both are from `quantise_query`."""
LOGIT_SHIFT = 2
"""The centred query's product with the mean row. All labels share it, so the search leaves it out of their logits."""
SCORE_STD = 3
"""The standard deviation of the centred query's product with a random unit vector."""
BEST_LOWER_BOUND = 4
"""The highest logit that some label is known to reach."""
RUNNING_MAX = 5
RUNNING_SUM = 6
"""The online logsumexp of the logits so far is `RUNNING_MAX + log(RUNNING_SUM)`."""
FORBIDDEN_MAX = 7
FORBIDDEN_SUM = 8
"""The same for the labels that the mask forbids."""
ALLOWED_SHARE = 9
"""The share of the labels that the search does not treat as forbidden."""

# The columns of `Workspace.counters`.
CANDIDATE_COUNT = 0
BUDGET = 1
"""How many more labels may be rescored. Below 0, the search gives up."""
IS_SPARSE = 2
"""Whether the allowed labels are so few that each is scored exactly. Any search then ignores the mask."""
STATUS = 3

# Axis 1 of `Workspace.nodes`.
DIRECTION_SCORE = 0
NODE_BOUND = 1
"""The highest threshold at which the node is still visited."""
NODE_LOG_MASS = 2
"""An estimate of the logsumexp of the logits of its labels."""
NODE_VALUES = 3
"""The length of the axis."""


class WeightArrays(NamedTuple):
    """Views of `types.Weights`. They share the tree's memory, so they show any edit."""

    centre: Array
    projection: Array
    rows: Array | DigitArrays
    scales: Array
    bias: Array


class SearchIndex(NamedTuple):
    """A four-bit copy of a tree's rows, and the nodes above them."""

    tiles: Array
    """The nodes' directions and then the labels' residuals, in the layout of `tile_products`."""
    node_terms: Array
    """`[node tiles, 7, 16]`."""
    child_spans: Array
    """`[node tiles, 16, 2]`: the start and the end, in `tiles`, of each node's children."""
    labels: Array
    """`[label tiles, 16]` ids, padded with -1."""
    slots: Array
    """`[labels]`: each label's flat index in `labels`, or -1 if it was removed."""
    label_terms: Array
    """`[label tiles, 2 + outliers, 16]`: what turns a residual's product into an approximate logit."""
    probe_logits: Array
    """`[label tiles, 16, 2]`: each label's logit for the probe, and its tolerance. Empty for compressed rows."""
    vectors: Array
    """`[4, width]`."""
    outlier_columns: Array
    root_tiles: int
    """The number of tiles, at the start of `tiles`, that have no parent."""
    group_count: int
    median_offset: float
    chance_lead: float
    """How far above the median offset a random query finds its best label, for each unit of `SCORE_STD`."""


class Workspace(NamedTuple):
    """One thread's memory for searching a batch of examples."""

    queries: Array
    """`[batch, width]`."""
    int8_queries: Array
    """`[batch, padded width]`: less the typical query, and with 0 in the outlier columns."""
    state: Array
    """`[batch, 10]`."""
    counters: Array
    """`[batch, 4]`."""
    lower_bounds: Array
    """`[batch, k]` heaps of the highest logits that labels are known to reach."""
    rejected_mass: Array
    """`[batch, 16]`: the sum of `exp(approximate logit - lowest lower bound)` over labels that are not candidates."""
    forbidden_mass: Array
    """`[batch, 16]`: the same sum over the forbidden labels that would not be candidates either."""
    exclusions: Array
    """`[batch, size]`: the hash tables of `masks`."""
    candidate_logits: Array
    """`[batch, capacity, 2]`: each candidate's approximate logit, and its upper bound."""
    candidate_slots: Array
    """`[batch, capacity]`: each candidate's flat index in `SearchIndex.labels`."""
    top_logits: Array
    top_labels: Array
    """`[batch, k]` heaps of the best exact logits."""
    scratch_lanes: Array
    """`[2, 16]`."""
    scratch_ids: Array
    """`[1 + batch, capacity]`: the slots that are being rescored, and then unread ids for the `lower_bounds` heaps."""
    centred: Array
    """`[batch, hidden]`: centred features, and later centred queries."""
    products: Array
    """`[root tiles, batch, 16]`: products with the int8 queries. A full scan uses the first two for other tiles."""
    examples: Array
    """`[3, batch]`: the examples of a full scan; those of them that have not visited a group; and their positions."""
    visited_lanes: Array
    """`[batch, node tiles]`: lane masks of the nodes that an example visited before its full scan."""
    nodes: Array
    """`[node tiles, 3, 16]`: the node tiles that one example has scored, in that order."""
    node_tiles: Array
    """`[node tiles]`: which tiles those are."""
    chosen_nodes: Array
    """`[node tiles * 16]`: the nodes to visit next, as flat indices into the lanes of `nodes`."""


def new_workspace(batch: int, k: int, table_size: int, weights: WeightArrays, index: SearchIndex) -> Workspace:
    """Return the memory for finding the best `k` labels of `batch` examples at once."""
    node_tiles = len(index.node_terms)
    capacity = CANDIDATES_PER_RESULT * k + EXTRA_CANDIDATES
    return Workspace(
        queries=aligned(batch, index.vectors.shape[1]),
        int8_queries=aligned(batch, COLUMNS_PER_PACKED_WORD * index.tiles.shape[1], dtype=np.int8),
        state=aligned(batch, ALLOWED_SHARE + 1),
        counters=aligned(batch, STATUS + 1, dtype=np.int64),
        lower_bounds=aligned(batch, k),
        rejected_mass=aligned(batch, LANES),
        forbidden_mass=aligned(batch, LANES),
        exclusions=aligned(batch, table_size, dtype=np.int64),
        candidate_logits=aligned(batch, capacity, 2),
        candidate_slots=aligned(batch, capacity, dtype=np.int64),
        top_logits=aligned(batch, k),
        top_labels=aligned(batch, k, dtype=np.int64),
        scratch_lanes=aligned(2, LANES),
        scratch_ids=aligned(1 + batch, capacity, dtype=np.int64),
        centred=aligned(batch, len(weights.centre)),
        products=aligned(max(2, index.root_tiles), batch, LANES),
        examples=aligned(3, batch, dtype=np.int64),
        visited_lanes=aligned(batch, node_tiles, dtype=np.uint16),
        nodes=aligned(node_tiles, NODE_VALUES, LANES),
        node_tiles=aligned(node_tiles, dtype=np.int64),
        chosen_nodes=aligned(node_tiles * LANES, dtype=np.int64),
    )
