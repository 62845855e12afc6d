"""Vectors for tokens from the tokens around them: a truncated SVD of the matrix of left and right neighbours.

A *corpus* is the sequences' token ids in one `[tokens]` tensor, with -1 after each sequence.
"""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..kernels.products import linear

# Tuned on the validation parts of beauty and of the words of wiki_categories.
WINDOW = 5
"""A neighbour this many steps away, or fewer, counts as one over its distance."""
COUNT_POWER = 0.5
ROW_POWER = 0.5
COLUMN_POWER = 0.25
"""Each count is raised to the first, and divided by its row's sum and its column's sum raised to the others."""
NORM_POWER = 0.5
"""A vector is divided by its norm raised to this, which leaves a rare token's shorter than a common one's."""
ITERATIONS = 6
SPARE_COLUMNS = 16

# Chosen by hand. They bound the memory.
MAX_OCCURRENCES = 2**20
"""If the corpus is longer, the commoner tokens' neighbours are counted at only some of their occurrences."""
MAX_FACTORISED = 2**16
"""The SVD takes this many of the commonest tokens, as rows and as neighbours. The others are projected onto it."""


class SparseMatrix(NamedTuple):
    """A matrix in compressed sparse row form. `embedding_bag` multiplies it as fast as torch's own sparse tensors."""

    columns: Tensor
    starts: Tensor
    values: Tensor

    @classmethod
    def of(cls, rows: Tensor, columns: Tensor, values: Tensor, num_rows: int) -> "SparseMatrix":
        order = rows.argsort(stable=True)
        sizes = rows.bincount(minlength=num_rows)
        return cls(columns[order], sizes.cumsum(0) - sizes, values[order])

    def __matmul__(self, dense: Tensor) -> Tensor:
        return F.embedding_bag(self.columns, dense, self.starts, mode="sum", per_sample_weights=self.values)


def neighbours(corpus: Tensor, positions: Tensor, step: int) -> Tensor:
    """Return the token that lies `step` from each of `[n]` positions, or -1 if its sequence ends before that."""
    found = corpus[positions]
    direction = 1 if step > 0 else -1
    for distance in range(1, abs(step) + 1):
        # The corpus ends with -1, which also stops a walk to the left from its start.
        found = corpus[(positions + direction * distance) % len(corpus)].masked_fill(found < 0, -1)
    return found


def steps() -> list[int]:
    return [step for step in range(-WINDOW, WINDOW + 1) if step]


def cooccurrence_vectors(corpus: Tensor, num_tokens: int, width: int) -> Tensor:
    """Return `[num_tokens, width]` vectors of standard deviation 1, the columns that explain most first.

    Args:
        corpus: Its tokens are numbered from the commonest, and all occur.
    """
    num_factorised = min(num_tokens, MAX_FACTORISED)
    num_columns = 2 * num_factorised
    rows, columns, values = _neighbour_counts(corpus, num_tokens, num_factorised)
    values = values**COUNT_POWER
    row_sums = rows.bincount(values, minlength=num_tokens)
    column_sums = columns.bincount(values, minlength=num_columns)
    values /= row_sums[rows] ** ROW_POWER * column_sums[columns] ** COLUMN_POWER

    is_factorised = rows < num_factorised
    entries = rows[is_factorised], columns[is_factorised], values[is_factorised]
    basis = _right_singular_vectors(*entries, num_factorised, width)
    vectors = SparseMatrix.of(rows, columns, values, num_tokens) @ basis.contiguous()
    vectors /= vectors.norm(dim=1, keepdim=True).clamp_min(1e-12) ** NORM_POWER
    vectors -= vectors.mean(0)
    return vectors.div_(vectors.square().mean().sqrt().clamp_min(1e-12))


def _neighbour_counts(corpus: Tensor, num_tokens: int, num_neighbours: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the entries of a `[tokens, 2 * neighbours]` matrix of counts: left neighbours, and then right ones."""
    positions, weights = _sampled_occurrences(corpus, num_tokens)
    tokens = corpus[positions].long()
    keys = []
    for step in steps():
        found = neighbours(corpus, positions, step).long()
        columns = found if step < 0 else found + num_neighbours
        # The distance rides in the key, so that a plain sort groups the pairs.
        step_keys = (tokens * 2 * num_neighbours + columns) * WINDOW + abs(step) - 1
        keys.append(step_keys[(found >= 0) & (found < num_neighbours)].numpy())
    sorted_keys = torch.from_numpy(np.sort(np.concatenate(keys)))
    keys.clear()

    pairs, places = (sorted_keys // WINDOW).unique_consecutive(return_inverse=True)
    counts = places.bincount(1 / (sorted_keys % WINDOW + 1)).float()
    rows = pairs // (2 * num_neighbours)
    return rows, pairs % (2 * num_neighbours), counts * weights[rows]


def _sampled_occurrences(corpus: Tensor, num_tokens: int) -> tuple[Tensor, Tensor]:
    """Return about `MAX_OCCURRENCES` positions, and how many of each token's occurrences one of them stands for."""
    positions = (corpus >= 0).nonzero()[:, 0]
    tokens = corpus[positions]
    counts = tokens.bincount(minlength=num_tokens)
    quota = int(counts.max())
    while quota > 1 and counts.clamp_max(quota).sum() > MAX_OCCURRENCES:
        quota = quota * 3 // 4
    weights = (counts / quota).clamp_min(1)
    is_kept = torch.rand(len(tokens), generator=torch.Generator().manual_seed(0)) * weights[tokens] < 1
    return positions[is_kept], weights


def _right_singular_vectors(rows: Tensor, columns: Tensor, values: Tensor, num_rows: int, count: int) -> Tensor:
    """Return the first `[2 * num_rows, count]` of a `[num_rows, 2 * num_rows]` matrix, by subspace iteration.

    Each is divided by its singular value. Those beyond the matrix's rank are zero.
    """
    matrix = SparseMatrix.of(rows, columns, values, num_rows)
    transposed = SparseMatrix.of(columns, rows, values, 2 * num_rows)
    left = torch.randn(num_rows, count + SPARE_COLUMNS, generator=torch.Generator().manual_seed(0))
    for _ in range(ITERATIONS):
        left, _ = _orthonormal(matrix @ (transposed @ left))
    right, inverse_norms = _orthonormal(transposed @ left)
    return (right * inverse_norms)[:, :count]


def _orthonormal(vectors: Tensor) -> tuple[Tensor, Tensor]:
    """Return the principal directions of the columns of `[n, k]` vectors, the longest first, and 1 / their lengths."""
    eigenvalues, eigenvectors = torch.linalg.eigh(linear(vectors.T, vectors.T).double())
    is_real = eigenvalues > torch.finfo(vectors.dtype).eps * eigenvalues[-1]
    inverse_norms = eigenvalues.rsqrt().where(is_real, 0).flip(0)
    rotation = (eigenvectors.flip(1) * inverse_norms).float()
    return linear(vectors, rotation.T), inverse_norms.float()
