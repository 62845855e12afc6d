"""Reference kernels in plain torch. They run on every device and export; the compiled ones are tested against them.

In shapes, `n` counts examples and `m` the rows of the weight table that were chosen for each.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

# Saved weights depend on this.
SCALE = 20.0
"""The L2 norm of a normalised query."""

# Numerical limits.
NO_LABEL = -1e30
"""The logit of a masked or missing label. It is finite so that a softmax over nothing else is not NaN."""
MIN_NORM = 1e-5
"""The lower bound on a norm that is divided by, or whose log is taken."""
TINY = 1e-38
"""The lower bound on a sum of squared gradients that is divided by."""

# Chosen by hand.
BLOCK = 2**22
"""How many values to hold at once when work can be chunked. Callers scale it down for CPU caches and up for GPUs."""
RARE_ROW_FLOOR = 0.02
"""A row's second moment is raised by this share of a typical row's, which bounds the step of a rarely used row."""
ROWS_PER_EXAMPLE = 1024
"""Rows are gathered for at most this many ids an example at once, since one large label set pads all the others."""
MIN_CHUNK_EXAMPLES = 16
MAX_CHUNK_EXAMPLES = 512
CHUNK_LABELS_PER_RESULT = 128
"""`exact_topk` aims for chunks of this many labels for each of the `k`, so that merging the chunks is cheap."""


def project(features: Tensor, centre: Tensor, projection: Tensor, linear: Callable[..., Tensor] = F.linear) -> Tensor:
    """Return the `[n, width]` queries of `[n, hidden]` features: centred, projected and scaled to the norm `SCALE`."""
    projected = linear(features - centre, projection)
    norms = torch.linalg.vector_norm(projected, dim=-1, keepdim=True).clamp_min(MIN_NORM)
    return projected / (norms / SCALE)


def joined(pieces: Iterable[Sequence[Tensor]]) -> tuple[Tensor, ...]:
    """Concatenate the results of the chunks of a batch: `[(a1, b1), (a2, b2)]` gives `(cat(a1, a2), cat(b1, b2))`."""
    return tuple(torch.cat(results) for results in zip(*pieces, strict=True))


def exact_topk(
    logits: Callable[..., Tensor], count: int, queries: Tensor, k: int, mask: Tensor | None = None
) -> tuple[Tensor, ...]:
    """Score all `count` labels in chunks of bounded size, and keep the best `k`.

    Args:
        logits: Takes queries, and optionally a slice of the labels, and returns their fp32 logits.
        queries: `[n, width]`.
        mask: `[n, count]` booleans. A label that is not allowed gets the logit `NO_LABEL`.

    Returns:
        The `[n, k]` log-probabilities and labels, best first, and the `[n]` normalisers (the logits' logsumexp).
    """
    max_scores = BLOCK // 4 if queries.is_cpu else BLOCK * 16
    if torch.compiler.is_compiling() or len(queries) * count <= max_scores:
        return _topk_at_once(logits(queries), k, mask)

    chunk_examples = max_scores // min(count, CHUNK_LABELS_PER_RESULT * k)
    chunk_examples = max(MIN_CHUNK_EXAMPLES, min(MAX_CHUNK_EXAMPLES, chunk_examples))
    if len(queries) <= chunk_examples:
        chunk_labels = max(k, max_scores // max(MIN_CHUNK_EXAMPLES, len(queries)))
        return _topk_by_label_chunks(logits, count, queries, k, mask, chunk_labels)

    results = []
    for start in range(0, len(queries), chunk_examples):
        chunk = slice(start, start + chunk_examples)
        chunk_mask = None if mask is None else mask[chunk]
        results.append(exact_topk(logits, count, queries[chunk], k, chunk_mask))
    return joined(results)


def _topk_at_once(logits: Tensor, k: int, mask: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    if mask is not None:
        logits = logits.where(mask, NO_LABEL)
    log_probs, labels = logits.log_softmax(1).topk(k)
    best_logits = logits.gather(1, labels[:, :1]).squeeze(1)
    return log_probs, labels, best_logits - log_probs[:, 0]


def _topk_by_label_chunks(
    logits: Callable[..., Tensor], count: int, queries: Tensor, k: int, mask: Tensor | None, chunk_labels: int
) -> tuple[Tensor, Tensor, Tensor]:
    top_logits = []
    top_labels = []
    logsumexps = []
    for start in range(0, count, chunk_labels):
        chunk = slice(start, start + chunk_labels)
        scores = logits(queries, chunk)
        if mask is not None:
            scores = scores.where(mask[:, chunk], NO_LABEL)
        best = scores.topk(min(k, scores.shape[1]))
        top_logits.append(best.values)
        top_labels.append(best.indices + start)
        # A logsumexp in place, which reuses the maximum that `topk` found.
        maximum = best.values[:, :1].clamp_min(NO_LABEL)
        logsumexps.append(maximum + scores.sub_(maximum).exp_().sum(1, keepdim=True).log())

    best = torch.cat(top_logits, dim=1).topk(k)
    labels = torch.cat(top_labels, dim=1).gather(1, best.indices)
    normalisers = torch.cat(logsumexps, dim=1).logsumexp(1, keepdim=True)
    return best.values - normalisers, labels, normalisers.squeeze(1)


def largest(values: Tensor, k: int) -> Tensor:
    """Return the `[n, k]` columns of the largest of `[n, m]` values, unsorted."""
    return values.topk(k, sorted=False).indices


def chosen_logits(queries: Tensor, weight: Tensor, bias: Tensor, ids: Tensor) -> Tensor:
    """Return the fp32 `[n, m]` logits of `[n, width]` queries for their `[n, m]` row ids. The id -1 gets `NO_LABEL`."""
    rows = ids.long().clamp_min(0)
    logits = _row_products(queries, weight, rows) + bias[rows]
    return logits.float().masked_fill_(ids < 0, NO_LABEL)


def _row_products(queries: Tensor, weight: Tensor, rows: Tensor) -> Tensor:
    """Return `weight[rows[i, j]] @ queries[i]` as `[n, m]`."""
    # On a CPU the gathered rows should stay in the cache; elsewhere each chunk costs kernel launches.
    max_values = BLOCK // 4 if queries.is_cpu else BLOCK * 64
    max_rows = min(max_values // weight.shape[1], len(rows) * ROWS_PER_EXAMPLE)
    chunk_examples = max(1, max_rows // rows.shape[1])
    products = [
        torch.bmm(F.embedding(chunk_rows, weight), chunk_queries.unsqueeze(-1)).squeeze(-1)
        for chunk_rows, chunk_queries in zip(rows.split(chunk_examples), queries.split(chunk_examples), strict=True)
    ]
    return torch.cat(products)


def query_gradients(weight: Tensor, ids: Tensor, grad: Tensor) -> Tensor:
    """Return the `[n, width]` gradient of the queries, given the `[n, m]` gradient of `chosen_logits`."""
    rows = ids.clamp_min(0)
    grad = grad.to(weight.dtype)
    if weight.is_mps:  # MPS has no `embedding_bag` in torch 2.9.
        examples = torch.arange(rows.numel(), device=rows.device) // rows.shape[1]
        return weighted_sums(weight, rows.flatten(), grad.flatten(), examples, len(rows))
    return F.embedding_bag(rows, weight, per_sample_weights=grad, mode="sum")


def row_gradients(queries: Tensor, rows: Tensor, grad: Tensor, count: int, sparse: bool) -> tuple[Tensor, Tensor]:
    """Return the gradients of the `[count, width]` weight and the `[count]` bias.

    Args:
        queries: `[n, width]`.
        rows: `[n, m]` row ids, none negative.
        grad: `[n, m]`, the gradient of `chosen_logits`.
        sparse: Whether to return sparse tensors.
    """
    used_rows = rows.flatten()
    factors = grad.flatten()
    if sparse and not rows.is_cpu:
        # Finding the distinct rows would wait for the device, so `gradient_rows` sums the repeats later.
        terms = (grad.unsqueeze(2) * queries.unsqueeze(1)).flatten(0, 1)
        return sparse_rows(used_rows, terms, count), sparse_rows(used_rows, factors, count)

    examples = torch.arange(len(used_rows), device=rows.device) // rows.shape[1]
    if not sparse:
        return _summed_gradients(queries, examples, factors, used_rows, count)
    touched, places = used_rows.unique(return_inverse=True)
    weight_grad, bias_grad = _summed_gradients(queries, examples, factors, places, len(touched))
    return sparse_rows(touched, weight_grad, count), sparse_rows(touched, bias_grad, count)


def _summed_gradients(
    queries: Tensor, examples: Tensor, factors: Tensor, rows: Tensor, count: int
) -> tuple[Tensor, Tensor]:
    ones = queries.new_ones(len(queries), 1)
    weight_grad = weighted_sums(queries, examples, factors, rows, count)
    bias_grad = weighted_sums(ones, examples, factors, rows, count).squeeze(1)
    return weight_grad, bias_grad


def weighted_sums(vectors: Tensor, sources: Tensor, factors: Tensor, targets: Tensor, count: int) -> Tensor:
    """Return `[count, width]` sums, adding `factors[i] * vectors[sources[i]]` to `targets[i]`.

    The terms are never all held at once.
    """
    if vectors.is_mps:  # MPS has no `embedding_bag` in torch 2.9.
        sums = vectors.new_zeros(count, vectors.shape[1])
        chunk_terms = max(1, BLOCK * 4 // vectors.shape[1])
        for start in range(0, len(sources), chunk_terms):
            chunk = slice(start, start + chunk_terms)
            sums.index_add_(0, targets[chunk], factors[chunk, None] * vectors[sources[chunk]])
        return sums
    sorted_targets, order = targets.sort(stable=True)
    offsets = torch.searchsorted(sorted_targets, torch.arange(count, device=targets.device))
    return F.embedding_bag(sources[order], vectors.contiguous(), offsets, per_sample_weights=factors[order], mode="sum")


def _sum_by_index(index: Tensor, values: Tensor, count: int) -> Tensor:
    return values.new_zeros(count, *values.shape[1:]).index_add_(0, index, values)


def sparse_rows(rows: Tensor, values: Tensor, count: int) -> Tensor:
    """Return a sparse tensor of `count` rows with `values` in `rows`. On a CPU `rows` must be distinct and sorted."""
    size = (count, *values.shape[1:])
    return torch.sparse_coo_tensor(rows[None], values, size, is_coalesced=rows.is_cpu, check_invariants=False)


def gradient_rows(grad: Tensor) -> tuple[Tensor | None, Tensor]:
    """Return a sparse gradient's row ids and values, as `distinct_rows` does. A dense one gives None and itself."""
    if not grad.is_sparse:
        return None, grad
    return distinct_rows(grad._indices()[0], grad._values())


def distinct_rows(rows: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """Sum the values of repeated row ids. Off the CPU the repeats stay, as zeros, which avoids a device sync."""
    if not rows.is_cpu:
        return rows, merged_repeats(rows, values)
    # Autograd drops a gradient's `is_coalesced` flag, so look at the ids themselves.
    ids = rows.numpy()
    if (ids[1:] > ids[:-1]).all():
        return rows, values
    unique_rows, inverse = rows.unique(return_inverse=True)
    return unique_rows, _sum_by_index(inverse, values, len(unique_rows))


def merged_repeats(rows: Tensor, values: Tensor) -> Tensor:
    """Return values of the same shape, with each row id's sum at its first occurrence and zeros at the others."""
    sorted_rows, order = rows.sort(stable=True)
    first_occurrences = order[torch.searchsorted(sorted_rows, rows)]
    return torch.zeros_like(values).index_add_(0, first_occurrences, values)


class RowStep(NamedTuple):
    """The optimizer state and hyperparameters of `update_rows`, which updates the state in place."""

    moments: Tensor
    """`[rows + 1]`: each row's second moment, and last that of a typical, frequently used row."""
    steps: Tensor
    """The number of steps taken, as a scalar."""
    rate: float
    """The learning rate."""
    beta: float
    """The second moments' decay, Adam's beta2."""
    eps: float
    decay: float
    """Decoupled weight decay."""
    sign: float
    """-1 to minimise, 1 to maximise."""
    floor: float = RARE_ROW_FLOOR


def update_rows(weights: Tensor, rows: Tensor | None, values: Tensor, step: RowStep) -> None:
    """Take an AdamW step in place, with one second moment for each row and no momentum.

    Args:
        weights: `[rows, width]`.
        rows: `[m]` row ids from `gradient_rows`, or None for all rows.
        values: `[m, width]`, the gradient of those rows.
    """
    ids = torch.arange(len(weights), device=weights.device) if rows is None else rows
    mean_squares = torch.linalg.vector_norm(values, dim=1, dtype=torch.float32).square_() / values.shape[1]
    moments = step.moments.mul_(step.beta).index_add_(0, ids, mean_squares, alpha=1 - step.beta)
    # The typical moment weights each row by its share of the gradient, so that barely used rows do not lower it.
    shares = mean_squares / mean_squares.sum().clamp_min(TINY)
    moments[-1] += (1 - step.beta) * shares @ mean_squares

    bias_correction = 1 - step.beta ** step.steps.add_(1)
    rms = ((moments[ids] + step.floor * moments[-1]) / bias_correction).sqrt_()
    step_sizes = (step.sign * step.rate / (rms + step.eps)).unsqueeze(1)
    if step.decay:
        weights[ids] *= 1 - step.rate * step.decay
    if rows is None:
        weights.addcmul_(values, step_sizes)
    else:
        weights.index_add_(0, rows, (values * step_sizes).to(weights.dtype))
