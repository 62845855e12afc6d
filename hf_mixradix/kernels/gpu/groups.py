"""The Triton kernels that prune a search's groups of labels, as `bounds` explains, and score the rest in 16 bits.

A *tile* is a run of consecutive groups that one program scores for a block of examples.
"""

import triton
import triton.language as tl

from .. import bounds
from .blocks import (
    BLOCK_COLUMNS,
    LOWEST_KEY,
    NO_LABEL,
    group_members,
    half_products,
    key_ids,
    logsumexp,
    row_logits,
    sort_keys,
)
from .queries import BEST_LOGIT, MEAN_LOGIT, NUM_STATS, QUERY_RMS, THRESHOLD

SLACK_DEVIATIONS = tl.constexpr(bounds.SLACK_DEVIATIONS)
THRESHOLD_LIFT = tl.constexpr(bounds.THRESHOLD_LIFT)
FULL_SCAN_SHARE = tl.constexpr(bounds.FULL_SCAN_SHARE)

# The rows of the `[5, groups]` `summaries`, which are fields of `bounds.Summary`.
SLOPES = tl.constexpr(0)
MAX_OFFSETS = tl.constexpr(1)
MEAN_PROJECTIONS = tl.constexpr(2)
LOG_MASSES = tl.constexpr(3)
VARIANCES = tl.constexpr(4)

# Chosen by hand.
BLOCK_ROWS = tl.constexpr(128)
"""How many directions, or label rows, a program multiplies at once. The group count is padded to a multiple of it."""
SAMPLED_GROUPS = tl.constexpr(2048)
"""How many groups are tested to estimate the share that pass an example's threshold."""


@triton.jit
def _block_and_examples(n: int, BLOCK_EXAMPLES: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return this program's block of groups and its examples. Consecutive programs read the same groups."""
    example_blocks = tl.cdiv(n, BLOCK_EXAMPLES)
    block = tl.program_id(0) // example_blocks
    examples = tl.program_id(0) % example_blocks * BLOCK_EXAMPLES + tl.arange(0, BLOCK_EXAMPLES)
    return block, examples


@triton.jit(do_not_specialize=["n"])
def score_directions(
    half_queries: tl.tensor,
    directions: tl.tensor,
    summaries: tl.tensor,
    direction_scores: tl.tensor,
    block_winners: tl.tensor,
    n: int,
    num_groups: int,
    WIDTH: tl.constexpr,
    BLOCK_EXAMPLES: tl.constexpr,
) -> None:
    """Score a block of groups' directions.

    Args:
        direction_scores: The `[n, groups]` output.
        block_winners: The `[n, blocks]` output: the sort key of the block's group with the highest estimated mass.
    """
    block, examples = _block_and_examples(n, BLOCK_EXAMPLES)
    group_ids = block * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    scores = half_products(half_queries, examples, n, directions, group_ids, WIDTH, BLOCK_COLUMNS)
    tl.store(direction_scores + examples[:, None] * num_groups + group_ids[None, :], scores, mask=examples[:, None] < n)

    log_masses = scores * tl.load(summaries + MEAN_PROJECTIONS * num_groups + group_ids)[None, :]
    log_masses += tl.load(summaries + LOG_MASSES * num_groups + group_ids)[None, :]
    winners = tl.max(sort_keys(log_masses, group_ids[None, :]), 1)
    num_blocks = num_groups // BLOCK_ROWS
    tl.store(block_winners + examples * num_blocks + block, winners, mask=examples < n)


@triton.jit(do_not_specialize=["k"])
def set_threshold(
    queries: tl.tensor,
    direction_scores: tl.tensor,
    summaries: tl.tensor,
    block_winners: tl.tensor,
    stats: tl.tensor,
    k: int,
    rows: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    groups: tl.tensor,
    num_groups: int,
    num_labels: int,
    WIDTH: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    PADDED_BLOCKS: tl.constexpr,
    KEPT: tl.constexpr,
) -> None:
    """Score one example's `KEPT` most promising groups in fp32, and write its `THRESHOLD` and `BEST_LOGIT`."""
    example = tl.program_id(0)
    blocks = tl.arange(0, PADDED_BLOCKS)
    num_blocks = num_groups // BLOCK_ROWS
    keys = tl.load(block_winners + example * num_blocks + blocks, mask=blocks < num_blocks, other=LOWEST_KEY)
    labels = group_members(groups, key_ids(tl.topk(keys, KEPT)), num_groups, num_labels, GROUP_SIZE)
    top_logits = tl.topk(row_logits(queries + example * WIDTH, rows, scales, bias, labels, WIDTH), KEPT)
    best_logit = tl.max(top_logits)
    kth_logit = tl.max(tl.where(tl.arange(0, KEPT) == k - 1, top_logits, NO_LABEL))

    example_stats = stats + NUM_STATS * example
    query_rms = tl.load(example_stats + QUERY_RMS)
    mean_logit = tl.load(example_stats + MEAN_LOGIT)
    lift = tl.minimum((best_logit - kth_logit) / 2, THRESHOLD_LIFT / k * query_rms)
    threshold = kth_logit + lift - mean_logit

    # If most groups pass, the bounds say little about this query, so all are scored.
    sample = tl.arange(0, SAMPLED_GROUPS)  # The groups are shuffled, so the first ones are a fair sample.
    is_group = sample < num_groups
    scores = tl.load(direction_scores + example * num_groups + sample, mask=is_group, other=0)
    is_needed = _may_reach(scores, query_rms, threshold, summaries, sample, num_groups) & is_group
    needs_most = tl.sum(is_needed.to(tl.int32)) > FULL_SCAN_SHARE * tl.minimum(num_groups, SAMPLED_GROUPS)
    tl.store(example_stats + THRESHOLD, tl.where(needs_most, 2 * NO_LABEL, threshold))
    tl.store(example_stats + BEST_LOGIT, best_logit)


@triton.jit
def _may_reach(
    scores: tl.tensor,
    query_rms: tl.tensor,
    threshold: tl.tensor,
    summaries: tl.tensor,
    group_ids: tl.tensor,
    num_groups: int,
) -> tl.tensor:
    """Return whether groups whose directions got these scores may hold a label that reaches the threshold."""
    is_group = (group_ids >= 0) & (group_ids < num_groups)
    gap = threshold - tl.load(summaries + MAX_OFFSETS * num_groups + group_ids, mask=is_group, other=0)
    slopes = tl.load(summaries + SLOPES * num_groups + group_ids, mask=is_group, other=0)
    # No comparison holds for NaN, so a non-finite query prunes nothing, and gets NaN as it would from exact scoring.
    is_pruned = (gap > 0) & (scores + SLACK_DEVIATIONS * query_rms <= slopes * gap)
    return ~is_pruned


@triton.jit
def _select_groups(
    direction_scores: tl.tensor,
    summaries: tl.tensor,
    stats: tl.tensor,
    examples: tl.tensor,
    n: int,
    group_ids: tl.tensor,
    num_groups: int,
) -> tuple[tl.tensor, tl.tensor]:
    """Return which `[examples, group_ids]` pairs must be scored, and an estimate of each pair's logsumexp.

    Without `direction_scores`, every pair must be scored.
    """
    example = examples[:, None]
    group = group_ids[None, :]
    is_example = example < n
    is_group = (group >= 0) & (group < num_groups)
    selected = is_example & is_group
    estimate = tl.full([examples.shape[0], group_ids.shape[0]], NO_LABEL, tl.float32)
    if direction_scores is not None:
        scores = tl.load(direction_scores + example * num_groups + group, mask=selected, other=0)
        example_stats = stats + NUM_STATS * example
        query_rms = tl.load(example_stats + QUERY_RMS, mask=is_example, other=0)
        threshold = tl.load(example_stats + THRESHOLD, mask=is_example, other=0)
        selected &= _may_reach(scores, query_rms, threshold, summaries, group, num_groups)

        # The mean of a log-normal: the group's logits are taken to be Gaussian around that of its mean row.
        lengths = tl.load(summaries + MEAN_PROJECTIONS * num_groups + group, mask=is_group, other=0)
        estimate = lengths * scores + tl.load(example_stats + MEAN_LOGIT, mask=is_example, other=0)
        estimate += tl.load(summaries + LOG_MASSES * num_groups + group, mask=is_group, other=NO_LABEL)
        variances = tl.load(summaries + VARIANCES * num_groups + group, mask=is_group, other=0)
        estimate += variances * query_rms * query_rms / 2
        estimate = tl.minimum(estimate, tl.load(example_stats + BEST_LOGIT, mask=is_example, other=0))
    return selected, estimate


@triton.jit(do_not_specialize=["n"])
def score_groups(
    half_queries: tl.tensor,
    direction_scores: tl.tensor,
    summaries: tl.tensor,
    stats: tl.tensor,
    group_maxima: tl.tensor,
    tile_maxima: tl.tensor,
    tile_logsumexps: tl.tensor,
    num_tiles: int,
    n: int,
    rows: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    groups: tl.tensor,
    num_groups: int,
    num_labels: int,
    WIDTH: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    BLOCK_EXAMPLES: tl.constexpr,
    TILE_SIZE: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Score the labels of those groups in a tile that any of a block of examples selects.

    Args:
        group_maxima: The `[n, num_tiles * TILE_SIZE]` output: each group's best logit; `NO_LABEL` if it was pruned.
        tile_maxima: The `[n, num_tiles]` output: each tile's best logit.
        tile_logsumexps: The `[n, num_tiles]` output, in which pruned groups count by their estimates.
    """
    GROUPS_AT_ONCE: tl.constexpr = BLOCK_ROWS // GROUP_SIZE
    tile, examples = _block_and_examples(n, BLOCK_EXAMPLES)
    tile_groups = tile * TILE_SIZE + tl.arange(0, TILE_SIZE)
    example_maxima = group_maxima + examples[:, None] * num_tiles * TILE_SIZE
    selected, estimate = _select_groups(direction_scores, summaries, stats, examples, n, tile_groups, num_groups)
    tl.store(example_maxima + tile_groups[None, :], NO_LABEL, mask=(examples[:, None] < n) & ~selected)
    tile_logsumexp = logsumexp(tl.where(selected, NO_LABEL, estimate), 1)
    tile_maximum = tl.full([BLOCK_EXAMPLES], NO_LABEL, tl.float32)

    # Compact the groups that some example selected: they get the ranks 1, 2, ..., and the others get 0.
    is_needed = tl.max(selected.to(tl.int32), 0)
    ranks = tl.cumsum(is_needed) * is_needed
    for start in range(0, tl.sum(is_needed), GROUPS_AT_ONCE):
        has_rank = ranks[None, :] == start + 1 + tl.arange(0, GROUPS_AT_ONCE)[:, None]
        group_ids = tl.max(tl.where(has_rank, tile_groups[None, :], -1), 1)
        labels = group_members(groups, group_ids, num_groups, num_labels, GROUP_SIZE)

        logits = half_products(half_queries, examples, n, rows, labels, WIDTH, COLUMNS)
        is_label = labels >= 0
        if scales is not None:
            logits *= tl.load(scales + labels, mask=is_label, other=0).to(tl.float32)[None, :]
        biases = tl.load(bias + labels, mask=is_label, other=0).to(tl.float32)
        logits += tl.where(is_label, biases, NO_LABEL)[None, :]
        logits = tl.reshape(logits, [BLOCK_EXAMPLES, GROUPS_AT_ONCE, GROUP_SIZE])

        # An example ignores the groups that only others selected, so its result does not depend on the batch.
        is_own = _select_groups(direction_scores, summaries, stats, examples, n, group_ids, num_groups)[0]
        maxima = tl.max(logits, 2)
        tl.store(example_maxima + group_ids[None, :], maxima, mask=is_own)
        tile_maximum = tl.maximum(tile_maximum, tl.max(tl.where(is_own, maxima, NO_LABEL), 1))

        # An online logsumexp.
        shift = tl.maximum(tile_maximum, tile_logsumexp)
        group_sums = tl.sum(tl.exp(logits - shift[:, None, None]), 2)
        own_sum = tl.sum(tl.where(is_own, group_sums, 0), 1)
        tile_logsumexp = shift + tl.log(tl.exp(tile_logsumexp - shift) + own_sum)

    tl.store(tile_maxima + examples * num_tiles + tile, tile_maximum, mask=examples < n)
    tl.store(tile_logsumexps + examples * num_tiles + tile, tile_logsumexp, mask=examples < n)
