"""Plain torch, which runs on every device and exports. The compiled kernels are tested against it."""

import warnings
from collections.abc import Callable, Iterable, Sequence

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


def project(features: Tensor, centre: Tensor, projection: Tensor) -> Tensor:
    """Return the `[n, width]` queries for `[n, hidden]` features: centred, projected and scaled to one length."""
    projected = F.linear(features - centre, projection)
    return projected / torch.linalg.vector_norm(projected, dim=-1, keepdim=True).clamp_min(SHORTEST) * SCALE


def joined(pieces: Iterable[Sequence[Tensor]]) -> tuple[Tensor, Tensor]:
    """Concatenate the scores, and the labels, of the pieces of a batch."""
    scores, labels = zip(*pieces, strict=True)
    return torch.cat(scores), torch.cat(labels)


def exact_topk(logits: Callable[..., Tensor], count: int, queries: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Return the `[n, k]` best log-probabilities and labels, holding a bounded number of scores at a time.

    Args:
        logits: Takes queries, and optionally a slice of the `count` labels, and returns their fp32 logits.
    """
    block = BLOCK // 4 if queries.is_cpu else BLOCK * 16
    if torch.compiler.is_compiling() or len(queries) * count <= block:
        return logits(queries).log_softmax(1).topk(k)
    # Slices much wider than k keep the merging cheap.
    examples = max(16, min(512, block // min(count, 128 * k)))
    if len(queries) > examples:
        return joined(exact_topk(logits, count, piece, k) for piece in queries.split(examples))
    step = max(k, block // max(16, len(queries)))
    scores, labels, totals = [], [], []
    for first in range(0, count, step):
        part = logits(queries, slice(first, first + step))
        best = part.topk(min(k, part.shape[1]))
        scores.append(best.values)
        labels.append(best.indices + first)
        highest = best.values[:, :1].clamp_min(NO_LABEL)
        totals.append(highest + part.sub_(highest).exp_().sum(1, keepdim=True).log())
    best = torch.cat(scores, dim=1).topk(k)
    total = torch.cat(totals, dim=1).logsumexp(1, keepdim=True)
    return best.values - total, torch.cat(labels, dim=1).gather(1, best.indices)


def row_products(queries: Tensor, weight: Tensor, rows: Tensor) -> Tensor:
    """Return `weight[rows[i, j]] @ queries[i]` as `[n, m]`."""
    n, m = rows.shape
    if queries.is_cpu and weight.dtype == torch.float32 and 0 < m <= len(weight):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # "Sparse CSR tensor support is in beta state"
            starts, size = torch.arange(n + 1) * m, (n, len(weight))
            pattern = torch.sparse_csr_tensor(starts, rows.flatten(), torch.zeros(n * m), size, check_invariants=False)
        return torch.sparse.sampled_addmm(pattern, queries, weight.T, beta=0).values().view(n, m)
    # On a CPU the copied rows should stay in the cache; elsewhere each piece costs kernel launches.
    step = max(1, (BLOCK // 4 if queries.is_cpu else BLOCK * 64) // (m * weight.shape[1]))
    pieces = zip(rows.split(step), queries.split(step), strict=True)
    return torch.cat([torch.bmm(F.embedding(ids, weight), x.unsqueeze(-1)).squeeze(-1) for ids, x in pieces])


def row_gradients(queries: Tensor, rows: Tensor, grad: Tensor, count: int, sparse: bool) -> tuple[Tensor, Tensor]:
    """Return the gradients of `count` rows and of their biases, given that of the logits of `[n, m]` rows."""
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
    """Return a sparse tensor of `count` rows that holds `values` in the distinct, ascending `rows`."""
    size = (count, *values.shape[1:])
    return torch.sparse_coo_tensor(rows[None], values, size, is_coalesced=True, check_invariants=False)


def gradient_rows(grad: Tensor) -> tuple[Tensor | None, Tensor]:
    """Return the distinct rows of a sparse gradient and their values; for a dense one, None and itself."""
    if not grad.is_sparse:
        return None, grad
    rows, values = grad._indices()[0], grad._values()
    # Autograd forgets that a gradient is coalesced, and checking costs far less than doing it again.
    if bool((rows[1:] > rows[:-1]).all()):
        return rows, values
    rows, members = rows.unique(return_inverse=True)
    return rows, values.new_zeros(len(rows), *values.shape[1:]).index_add_(0, members, values)
