"""Plain torch, which runs on every device and exports. The compiled kernels are tested against it."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

NO_LABEL = -1e30
"""The logit of a digit with no label below it. It is finite so that a softmax over nothing else is not NaN."""
BLOCK = 2**22
"""Scores held at once where a job can be done in pieces."""
SCALE = 20.0
"""The length of a normalised query."""
SHORTEST = 1e-5
RARE_ROW_FLOOR = 0.02
"""A row counts as used in at least this share of the steps, which bounds how far one use moves it."""


def project(features: Tensor, centre: Tensor, projection: Tensor, linear: Callable[..., Tensor] = F.linear) -> Tensor:
    """Return the `[n, width]` queries for `[n, hidden]` features: centred, projected and scaled to one length."""
    projected = linear(features - centre, projection)
    return projected / (torch.linalg.vector_norm(projected, dim=-1, keepdim=True).clamp_min(SHORTEST) / SCALE)


def joined(pieces: Iterable[Sequence[Tensor]]) -> tuple[Tensor, ...]:
    """Concatenate each of the results of the pieces of a batch."""
    return tuple(map(torch.cat, zip(*pieces, strict=True)))


def exact_topk(
    logits: Callable[..., Tensor], count: int, queries: Tensor, k: int, mask: Tensor | None = None
) -> tuple[Tensor, ...]:
    """Return the `[n, k]` best log-probabilities and labels, and the `[n]` normalisers, a few scores at a time.

    Args:
        logits: Takes queries, and optionally a slice of the `count` labels, and returns their fp32 logits.
        mask: `[n, labels]`. A label that is not allowed gets the logit `NO_LABEL`.
    """
    block = BLOCK // 4 if queries.is_cpu else BLOCK * 16
    if torch.compiler.is_compiling() or len(queries) * count <= block:
        every = logits(queries) if mask is None else logits(queries).where(mask, NO_LABEL)
        log_probs, found = every.log_softmax(1).topk(k)
        return log_probs, found, every.gather(1, found[:, :1]).squeeze(1) - log_probs[:, 0]
    # Slices much wider than k keep the merging cheap.
    examples = max(16, min(512, block // min(count, 128 * k)))
    if len(queries) > examples:
        parts = (slice(first, first + examples) for first in range(0, len(queries), examples))
        return joined(
            exact_topk(logits, count, queries[part], k, mask if mask is None else mask[part]) for part in parts
        )
    step = max(k, block // max(16, len(queries)))
    scores, labels, totals = [], [], []
    for first in range(0, count, step):
        part = logits(queries, slice(first, first + step))
        part = part if mask is None else part.where(mask[:, first : first + step], NO_LABEL)
        best = part.topk(min(k, part.shape[1]))
        scores.append(best.values)
        labels.append(best.indices + first)
        highest = best.values[:, :1].clamp_min(NO_LABEL)
        totals.append(highest + part.sub_(highest).exp_().sum(1, keepdim=True).log())
    best = torch.cat(scores, dim=1).topk(k)
    total = torch.cat(totals, dim=1).logsumexp(1, keepdim=True)
    return best.values - total, torch.cat(labels, dim=1).gather(1, best.indices), total.squeeze(1)


def chosen_logits(queries: Tensor, weight: Tensor, bias: Tensor, ids: Tensor) -> Tensor:
    """Return the fp32 logits of each query's own rows, `[n, m]`; the id -1 gets `NO_LABEL`."""
    real = ids.long().clamp_min(0)
    return (_row_products(queries, weight, real) + bias[real]).float().masked_fill_(ids < 0, NO_LABEL)


def query_gradients(weight: Tensor, ids: Tensor, grad: Tensor) -> Tensor:
    """Return the `[n, width]` gradient of the queries, given that of `chosen_logits`."""
    if weight.is_mps:  # Under torch 2.9 it has no `embedding_bag`.
        return torch.bmm(grad.to(weight.dtype).unsqueeze(1), F.embedding(ids.clamp_min(0), weight)).squeeze(1)
    return F.embedding_bag(ids.clamp_min(0), weight, per_sample_weights=grad.to(weight.dtype), mode="sum")


def _row_products(queries: Tensor, weight: Tensor, rows: Tensor) -> Tensor:
    """Return `weight[rows[i, j]] @ queries[i]` as `[n, m]`."""
    m = rows.shape[1]
    # On a CPU the copied rows should stay in the cache; elsewhere each piece costs kernel launches.
    step = max(1, (BLOCK // 4 if queries.is_cpu else BLOCK * 64) // (m * weight.shape[1]))
    pieces = zip(rows.split(step), queries.split(step), strict=True)
    return torch.cat([torch.bmm(F.embedding(ids, weight), x.unsqueeze(-1)).squeeze(-1) for ids, x in pieces])


def row_gradients(queries: Tensor, rows: Tensor, grad: Tensor, count: int, sparse: bool) -> tuple[Tensor, Tensor]:
    """Return the gradients of `count` rows and of their biases, given that of the logits of `[n, m]` rows."""
    if rows.is_mps or (sparse and not rows.is_cpu):
        rows, parts = rows.flatten(), ((grad.unsqueeze(2) * queries.unsqueeze(1)).flatten(0, 1), grad.flatten())
        # Finding the distinct rows would wait for the device; `gradient_rows` adds them up.
        to_weight, to_bias = (
            sparse_rows(rows, part, count)
            if sparse
            else part.new_zeros(count, *part.shape[1:]).index_add_(0, rows, part)
            for part in parts
        )
        return to_weight, to_bias
    ordered, order = rows.flatten().sort(stable=True)
    touched = ordered.unique_consecutive() if sparse else torch.arange(count, device=rows.device)
    starts, examples, weights = torch.searchsorted(ordered, touched), order // rows.shape[1], grad.flatten()[order]
    to_weight, to_bias = (
        F.embedding_bag(examples, source, starts, per_sample_weights=weights, mode="sum")
        for source in (queries.contiguous(), queries.new_ones(len(queries), 1))
    )
    if not sparse:
        return to_weight, to_bias.squeeze(1)
    return sparse_rows(touched, to_weight, count), sparse_rows(touched, to_bias.squeeze(1), count)


def sparse_rows(rows: Tensor, values: Tensor, count: int) -> Tensor:
    """Return a sparse tensor of `count` rows that holds `values` in `rows`, which on a CPU are distinct and ascend."""
    size = (count, *values.shape[1:])
    return torch.sparse_coo_tensor(rows[None], values, size, is_coalesced=rows.is_cpu, check_invariants=False)


def gradient_rows(grad: Tensor) -> tuple[Tensor | None, Tensor]:
    """Return the `distinct_rows` of a sparse gradient; for a dense one, None and itself."""
    return distinct_rows(grad._indices()[0], grad._values()) if grad.is_sparse else (None, grad)


def distinct_rows(rows: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """Add up the values of repeated rows. Off the CPU the shapes stay as they are, so that nothing waits."""
    if not rows.is_cpu:
        return rows, merged_repeats(rows, values)
    if (rows.numpy()[1:] > rows.numpy()[:-1]).all():  # Autograd forgets that a gradient is coalesced.
        return rows, values
    rows, members = rows.unique(return_inverse=True)
    return rows, values.new_zeros(len(rows), *values.shape[1:]).index_add_(0, members, values)


def merged_repeats(rows: Tensor, values: Tensor) -> Tensor:
    """Return values of the same shape, with each row's sum at its first place and zeros at the others."""
    ordered, order = rows.sort(stable=True)
    return torch.zeros_like(values).index_add_(0, order[torch.searchsorted(ordered, rows)], values)


class RowStep(NamedTuple):
    """The state and the settings of one update of a table."""

    moments: Tensor
    """Each row's second moment, and last that of a typical well-used row."""
    steps: Tensor
    rate: Tensor
    beta: float
    eps: float
    decay: float
    sign: float


def update_rows(weights: Tensor, rows: Tensor | None, values: Tensor, step: RowStep) -> None:
    """Take an AdamW step with one second moment a row and no momentum, for `distinct_rows` or for all rows."""
    where = torch.arange(len(weights), device=weights.device) if rows is None else rows
    squares = torch.linalg.vector_norm(values, dim=1, dtype=torch.float32).square_() / values.shape[1]
    moments = step.moments.mul_(step.beta).index_add_(0, where, squares, alpha=1 - step.beta)
    moments[-1] += (1 - step.beta) * (squares / squares.sum().clamp_min(1e-38)) @ squares
    scale = ((moments[where] + RARE_ROW_FLOOR * moments[-1]) / (1 - step.beta ** step.steps.add_(1))).sqrt_()
    steps = (step.sign * step.rate / (scale + step.eps)).unsqueeze(1)
    if step.decay:
        weights[where] *= 1 - step.rate * step.decay
    if rows is None:
        weights.addcmul_(values, steps)
    else:
        weights.index_add_(0, rows, (values * steps).to(weights.dtype))
