"""Top-k search on a GPU, as a sequence of Triton kernels that never wait for the device.

1. `queries` projects and normalises the features.
2. In an adaptive search, `groups` scores each group's direction and sets a pruning threshold, as `bounds` explains.
3. `groups` scores the remaining groups from the head's own rows, in 16 bits, and keeps each group's best logit.
4. `topk` rescores the best groups in fp32.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
from torch import Tensor

from ..bounds import MIN_K, sample_rows, summarise, tile_members
from ..reference import NO_LABEL, joined
from ..types import Rows, SearchResult, Weights
from .groups import BLOCK_ROWS, score_directions, score_groups, set_threshold
from .queries import NUM_STATS, PROJECTION_BLOCK, prepare_queries, project_features
from .topk import select_topk

MIN_BLOCK_EXAMPLES = 16
"""The smallest size that `tl.dot` takes."""

# Chosen by hand.
MAX_BLOCK_EXAMPLES = 128
DEFAULT_GROUP_SIZE = 32
"""Where no groups are given, each run of this many labels is one."""
SPARE_GROUPS = 2
"""Groups that are rescored beyond the `k` needed, since 16-bit scores may reorder near ties."""
MIN_KEPT_GROUPS = 8
MAX_TILES = 2048
"""One program ranks all of an example's tiles, so with many groups the tiles grow."""
MAX_GROUP_SCORES = 2**26
"""A batch is split into chunks of about this many (example, group) pairs, to bound memory."""


class _Queries(NamedTuple):
    fp32: Tensor
    half: Tensor
    """`[n, width]`, like `fp32`."""
    stats: Tensor
    """`[n, NUM_STATS]`, filled only in an adaptive search."""


class _GroupScores(NamedTuple):
    """The outputs of `score_groups`, in the order of its arguments."""

    group_maxima: Tensor
    tile_maxima: Tensor
    tile_logsumexps: Tensor
    num_tiles: int


class GroupSearch:
    """The search of a tree head. It scores labels from the head's own tensors, not from a copy.

    Args:
        rows: The label table, from which the groups are summarised.
        groups: `[groups, 16 or 32]` labels, padded with -1. With None every label is scored, and nothing is kept that
            a change to the weights could make stale.
        live: The head's tensors.
    """

    def __init__(self, rows: Rows, groups: Tensor | None, live: Weights) -> None:
        tensors = (tensor.detach().contiguous() for tensor in live)
        self.centre, self.projection, self.weight, scales, bias = tensors
        self.half_dtype = torch.bfloat16 if self.weight.dtype == torch.bfloat16 else torch.float16
        self.width: int = self.weight.shape[1]
        num_labels = len(self.weight)

        self.has_summaries = groups is not None
        if groups is None:
            self.num_groups = triton.cdiv(num_labels, DEFAULT_GROUP_SIZE)
            group_size = DEFAULT_GROUP_SIZE
        else:
            groups = self._summarise(rows, groups)
            self.num_groups, group_size = groups.shape

        min_tile_size = BLOCK_ROWS.value // group_size
        self.tile_size = max(min_tile_size, triton.next_power_of_2(triton.cdiv(self.num_groups, MAX_TILES)))
        self.table = {
            "rows": self.weight,
            "scales": scales if len(scales) else None,
            "bias": bias,
            "groups": groups,
            "num_groups": self.num_groups,
            "num_labels": num_labels,
            "WIDTH": self.width,
            "GROUP_SIZE": group_size,
        }
        """The arguments of every kernel that scores labels."""

    def _summarise(self, rows: Rows, groups: Tensor) -> Tensor:
        """Set `mean_row`, `directions` and `summaries`, and return the shuffled, padded groups that they describe."""
        self.mean_row = sample_rows(rows).mean(0)
        label_groups, summary = summarise(rows, groups, self.mean_row, torch.zeros_like(self.mean_row))
        groups = tile_members(label_groups, len(summary.directions), groups.shape[1])[0]
        # Similar groups are selected together, so shuffling spreads the work over the programs.
        order = torch.randperm(len(groups), generator=torch.Generator().manual_seed(0)).to(groups.device)
        padding = -len(groups) % BLOCK_ROWS.value

        self.directions = F.pad(summary.directions[order], (0, 0, 0, padding)).to(self.half_dtype)
        fields = torch.stack(
            [summary.slopes, summary.max_offsets, summary.mean_projections, summary.log_masses, summary.variances]
        )
        empty_group = self.mean_row.new_tensor([1, NO_LABEL, 0, NO_LABEL, 0])
        self.summaries = torch.cat([fields[:, order], empty_group[:, None].expand(-1, padding)], 1)
        return F.pad(groups[order], (0, 0, 0, padding), value=-1)

    def search(
        self,
        features: Tensor,
        k: int,
        full_scan: bool,
        mask: None = None,
        early_stop_margin: float = 0.0,
        with_unmasked: bool = False,
        excluded: None = None,
    ) -> SearchResult:
        """Return the best `k` labels for `[n, hidden]` features.

        The last four arguments are there to match the CPU's search, and are not used.
        """
        adaptive = self.has_summaries and not full_scan
        chunk_examples = max(MAX_BLOCK_EXAMPLES, MAX_GROUP_SCORES // self.num_groups)
        if len(features) <= chunk_examples:
            return SearchResult(*self._search(features, k, adaptive))
        results = (self._search(chunk, k, adaptive) for chunk in features.split(chunk_examples))
        log_probs, labels, normalisers = joined(results)
        return SearchResult(log_probs, labels, normalisers)

    def _search(self, features: Tensor, k: int, adaptive: bool) -> tuple[Tensor, Tensor, Tensor]:
        queries = self._queries(features.contiguous(), adaptive)
        direction_scores = self._set_thresholds(queries, k) if adaptive else None
        scores = self._score_groups(queries, direction_scores)
        return self._select_topk(queries, scores, k)

    def _queries(self, features: Tensor, adaptive: bool) -> _Queries:
        n, hidden = features.shape
        has_projection = len(self.projection) > 0
        projected = features
        if has_projection:
            projected = features.new_empty(n, self.width, dtype=torch.float32)
            grid = triton.cdiv(n, PROJECTION_BLOCK.value), triton.cdiv(self.width, PROJECTION_BLOCK.value)
            project_features[grid](features, self.centre, self.projection, projected, n, hidden, self.width)

        queries = _Queries(
            fp32=features.new_empty(n, self.width, dtype=torch.float32),
            half=features.new_empty(n, self.width, dtype=self.half_dtype),
            stats=features.new_empty(n, NUM_STATS.value, dtype=torch.float32),
        )
        prepare_queries[(n,)](
            projected,
            self.mean_row if adaptive else None,
            *queries,
            NORMALISE=has_projection,
            WIDTH=self.width,
            BLOCK_WIDTH=triton.next_power_of_2(self.width),
        )
        return queries

    def _set_thresholds(self, queries: _Queries, k: int) -> Tensor:
        """Fill in `queries.stats`, and return the `[n, groups]` scores of the groups' directions."""
        n = len(queries.fp32)
        num_blocks = self.num_groups // BLOCK_ROWS.value
        direction_scores = queries.fp32.new_empty(n, self.num_groups, dtype=torch.float16)
        block_winners = queries.fp32.new_empty(n, num_blocks, dtype=torch.long)
        block_examples = _block_examples(n)
        score_directions[(num_blocks * triton.cdiv(n, block_examples),)](
            queries.half,
            self.directions,
            self.summaries,
            direction_scores,
            block_winners,
            n,
            self.num_groups,
            WIDTH=self.width,
            BLOCK_EXAMPLES=block_examples,
            num_warps=8,
        )
        kept = _kept_groups(k)
        set_threshold[(n,)](
            queries.fp32,
            direction_scores,
            self.summaries,
            block_winners,
            queries.stats,
            max(k, MIN_K),
            **self.table,
            PADDED_BLOCKS=max(kept, triton.next_power_of_2(num_blocks)),
            KEPT=kept,
            num_warps=8,
        )
        return direction_scores

    def _score_groups(self, queries: _Queries, direction_scores: Tensor | None) -> _GroupScores:
        n = len(queries.fp32)
        num_tiles = triton.cdiv(self.num_groups, self.tile_size)
        scores = _GroupScores(
            group_maxima=queries.fp32.new_empty(n, num_tiles * self.tile_size),
            tile_maxima=queries.fp32.new_empty(n, num_tiles),
            tile_logsumexps=queries.fp32.new_empty(n, num_tiles),
            num_tiles=num_tiles,
        )
        block_examples = _block_examples(n)
        score_groups[(num_tiles * triton.cdiv(n, block_examples),)](
            queries.half,
            direction_scores,
            None if direction_scores is None else self.summaries,
            queries.stats,
            *scores,
            n,
            **self.table,
            BLOCK_EXAMPLES=block_examples,
            TILE_SIZE=self.tile_size,
            COLUMNS=32 if self.weight.dtype == torch.float32 else 64,
            num_warps=8 if block_examples > 64 else 4,
            num_stages=3,
        )
        return scores

    def _select_topk(self, queries: _Queries, scores: _GroupScores, k: int) -> tuple[Tensor, Tensor, Tensor]:
        n = len(queries.fp32)
        log_probs = queries.fp32.new_empty(n, k)
        labels = queries.fp32.new_empty(n, k, dtype=torch.long)
        normalisers = queries.fp32.new_empty(n)
        kept = _kept_groups(k)
        select_topk[(n,)](
            queries.fp32,
            *scores,
            log_probs,
            labels,
            normalisers,
            k,
            **self.table,
            PADDED_TILES=max(kept, triton.next_power_of_2(scores.num_tiles)),
            TILE_SIZE=self.tile_size,
            KEPT=kept,
            num_warps=8,
        )
        return log_probs, labels, normalisers


def _block_examples(n: int) -> int:
    """Return how many of `n` examples one program scores together."""
    return min(MAX_BLOCK_EXAMPLES, max(MIN_BLOCK_EXAMPLES, triton.next_power_of_2(n)))


def _kept_groups(k: int) -> int:
    """Return how many groups are scored in fp32 to find `k` labels."""
    return max(MIN_KEPT_GROUPS, triton.next_power_of_2(k + SPARE_GROUPS))
