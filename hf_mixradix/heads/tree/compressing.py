"""Writing a tree's tables as digits: which way its rows are turned, and how many digits each gets."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ...kernels.bounds import sample_rows
from ...kernels.types import SUBSPACE_WIDTH
from ..digit_sizes import ROUTING_BITS
from .digit_table import DigitTable, allocate_stages
from .table import Table
from .weights import TreeWeights


def compressed_tables(tree: TreeWeights, bits: float) -> tuple[list[DigitTable], Tensor | None]:
    """Return the tables with `bits` a weight, and the projection that they need. The tree stays as it is."""
    rows, normalised = tree.rows, tree.plan.options.normalize
    if not all(extreme.isfinite() for table in tree.tables for extreme in table.weight.aminmax()):
        raise ValueError("the head's rows hold NaN or infinite values, so they cannot be compressed")
    turn = _rotation(F.normalize(sample_rows(rows))) if normalised else None

    def written(table: Table, importance: Tensor, size: float) -> DigitTable:
        def read(ids: Tensor) -> Tensor:
            return table.read(ids) if turn is None else table.read(ids).float() @ turn

        new = DigitTable.fitted(read, allocate_stages(importance, size), table.weight).train(table.training)
        new.register_buffer("bias", table.bias.detach().bfloat16())
        return new

    # A label with a long row or a high bias wins more often. One that was removed may be brought back.
    bias = rows.bias.float().where(tree.live, rows.bias[tree.live].float().median())
    tables = [written(level, torch.zeros(len(level.bias)), min(bits, ROUTING_BITS)) for level in tree.tables[:-1]]
    tables.append(written(rows, 3 * rows.weight.norm(dim=1).float().log() + bias, bits))
    return tables, None if turn is None else (turn.T @ tree.projection.float()).to(tree.projection)


def _rotation(directions: Tensor) -> Tensor:
    """Return the principal axes of `[n, width]` rows as columns, dealt so that each part has large and small."""
    axes, parts = torch.linalg.eigh((directions.T @ directions).cpu())[1], -(-directions.shape[1] // SUBSPACE_WIDTH)
    rounds, seats = torch.arange(len(axes)) // parts, torch.arange(len(axes)) % parts
    return axes[:, seats.where(rounds % 2 == 0, parts - 1 - seats).argsort(stable=True)].to(directions.device)
