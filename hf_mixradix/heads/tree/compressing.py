"""Compressing a tree's tables by residual product quantisation: the PCA rotation, and the bit allocation."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ...kernels.bounds import sample_rows
from ...kernels.digit_format import SUBSPACE_WIDTH
from ..digit_sizes import ROUTING_BITS
from .digit_table import DigitTable, allocate_stages
from .table import Table
from .weights import TreeWeights

# Chosen by hand.
NORM_EXPONENT = 3
"""A row's quantisation error is taken to cost its norm to this power, times the exponential of its bias."""


def compressed_tables(tree: TreeWeights, bits: float) -> tuple[list[DigitTable], Tensor | None]:
    """Return the tables with `bits` a weight, and any new projection that they need. The tree stays as it is."""
    for table in tree.tables:
        if not all(extreme.isfinite() for extreme in table.weight.aminmax()):
            raise ValueError("the head's rows hold NaN or infinite values, so they cannot be compressed")

    # The rows can be rotated for free only where there is a projection to rotate the queries too.
    rotation = None
    projection = None
    if tree.plan.options.normalize:
        rotation = _pca_rotation(F.normalize(sample_rows(tree.rows)))
        projection = (rotation.T @ tree.projection.float()).to(tree.projection)

    tables = []
    for table in tree.tables[:-1]:
        equal_importance = torch.zeros(len(table.bias))
        tables.append(_compressed(table, rotation, allocate_stages(equal_importance, min(bits, ROUTING_BITS))))
    tables.append(_compressed(tree.rows, rotation, allocate_stages(_log_importance(tree), bits)))
    return tables, projection


def _log_importance(tree: TreeWeights) -> Tensor:
    """Return the `[labels]` log of what each row's error costs. One with a long row or a high bias wins more often."""
    bias = tree.rows.bias.float()
    # A label that was removed may be brought back.
    bias = bias.where(tree.live, bias[tree.live].median())
    log_norms = tree.rows.weight.norm(dim=1).float().log()
    return NORM_EXPONENT * log_norms + bias


def _compressed(table: Table, rotation: Tensor | None, stages: Tensor) -> DigitTable:
    """Return a table's rotated rows, quantised with `[rows]` stages."""

    def read(ids: Tensor) -> Tensor:
        rows = table.read(ids)
        return rows if rotation is None else rows.float() @ rotation

    compressed = DigitTable.fitted(read, stages, table.weight).train(table.training)
    compressed.register_buffer("bias", table.bias.detach().bfloat16())
    return compressed


def _pca_rotation(directions: Tensor) -> Tensor:
    """Return the principal axes of `[n, width]` rows as columns, ordered so that subspaces get similar variances."""
    width = directions.shape[1]
    num_subspaces = math.ceil(width / SUBSPACE_WIDTH)
    _, axes = torch.linalg.eigh((directions.T @ directions).cpu())
    # By ascending variance, the axes go to the subspaces from first to last, then from last to first, and so on.
    ranks = torch.arange(width)
    positions = ranks % num_subspaces
    goes_forward = (ranks // num_subspaces) % 2 == 0
    subspaces = positions.where(goes_forward, num_subspaces - 1 - positions)
    return axes[:, subspaces.argsort(stable=True)].to(directions.device)
