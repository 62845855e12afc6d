"""`RowAdamW`, which updates only the rows that a batch used, and the default learning rates."""

import inspect
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.optim.optimizer import StateDict

from ..backbones.ngrams.table import NgramTable
from ..heads.head import MixedRadixClassificationHead
from ..heads.tree.table import Table
from ..heads.tree.tree import Tree
from ..kernels.devices import row_kernels
from ..kernels.reference import RARE_ROW_FLOOR, RowStep, gradient_rows, sparse_rows
from .distributed import average_over_processes, is_distributed, take_out_of_ddp

ParamGroup: TypeAlias = dict[str, Any]
"""A parameter group as torch defines it: `params`, and any of the optimizer's options."""
RowTable: TypeAlias = Table | NgramTable | nn.Embedding

# Chosen by hand. A head's learning rate is its scale over the square root of its width.
ROUTED_TREE_RATE_SCALE = 0.06
SMALL_TREE_RATE_SCALE = 0.03
DIGIT_HEAD_RATE_SCALE = 0.08
MIN_RATE_WIDTH = 64
"""A narrower head gets the rate of this width."""
NGRAM_RATE = 0.015
FULL_RATE_BATCH_SIZE = 256
"""Below this, the rates shrink with the square root of the batch size."""

# Tuned on the validation parts of beauty and of the words of wiki_categories.
VOCABULARY_ROW_FLOOR = 1e-4
"""In place of `RARE_ROW_FLOOR`, with which the commonest tokens' large gradients would hold all the others still."""

CLIPPING_EPSILON = 1e-6
"""As in `torch.nn.utils.clip_grad_norm_`."""


def head_learning_rate(head: MixedRadixClassificationHead, batch_size: int = FULL_RATE_BATCH_SIZE) -> float:
    """Return a learning rate that suits the head under AdamW or RowAdamW, with a decaying schedule."""
    if head.plan.has_rows:
        scale = ROUTED_TREE_RATE_SCALE if head.plan.routed else SMALL_TREE_RATE_SCALE
        width = head.plan.width
    else:
        scale = DIGIT_HEAD_RATE_SCALE
        width = head.hidden_size
    rate = scale / max(MIN_RATE_WIDTH, width) ** 0.5
    return _scaled_to_batch_size(rate, batch_size)


def ngram_learning_rate(batch_size: int) -> float:
    """Return a learning rate that suits an n-gram table under RowAdamW, with a decaying schedule."""
    return _scaled_to_batch_size(NGRAM_RATE, batch_size)


def _scaled_to_batch_size(rate: float, batch_size: int) -> float:
    return float(rate * min(1.0, batch_size / FULL_RATE_BATCH_SIZE) ** 0.5)


def ngram_tables(model: nn.Module) -> list[NgramTable]:
    return [module for module in model.modules() if isinstance(module, NgramTable)]


def row_tables(model: nn.Module) -> list[RowTable]:
    """Return the trainable tables of which a batch uses few rows.

    Those are n-gram embeddings, a large tree's levels, and the vocabulary of a language model that trains from scratch.
    """
    tables: list[RowTable] = [*ngram_tables(model)]
    for tree in (module for module in model.modules() if isinstance(module, Tree)):
        if tree.plan.routed or tree.plan.options.vocabulary:
            tables.extend(tree.tables)
        if tree.plan.routed and not tree.plan.options.hard_negatives:
            embeddings = (module for module in model.modules() if isinstance(module, nn.Embedding))
            tables.extend(module for module in embeddings if module.weight.shape == tree.rows.weight.shape)
    # A table that is tied to any other module gets a dense gradient from that.
    uses: Counter[Tensor] = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))
    uses.subtract(table.weight for table in tables)
    return [table for table in tables if table.weight.requires_grad and not uses[table.weight]]


def set_sparse_gradients(model: nn.Module, sparse: bool) -> None:
    """Make trees and n-gram tables give sparse gradients, for `RowAdamW`, or dense ones, for any other optimizer."""
    for table in row_tables(model):
        table.sparse = sparse


class RowAdamW(torch.optim.AdamW):
    """AdamW, with sparse updates for the rows of a large tree or an n-gram table.

    Each such row has one second moment and no momentum, and a step updates only the rows that its batch used.

    Building the optimizer makes those tables give sparse gradients. Clip them with this class's `clip_grad_norm_`,
    and call `set_sparse_gradients(model, False)` before changing to another optimizer. With several processes, build
    it before DDP wraps the model: it exchanges the rows' gradients itself.

    Args:
        model: A head, or a module that holds one.
        params: Parameters or groups, as for any optimizer. The default is all trainable parameters.
        **options: AdamW's. Weight decay is off by default, and applies to a row when it is updated.
    """

    def __init__(
        self, model: nn.Module, params: Iterable[Tensor] | Iterable[ParamGroup] | None = None, **options: Any
    ) -> None:
        if not isinstance(model, nn.Module):
            raise ValueError("RowAdamW takes the model or head itself, not its parameters: RowAdamW(model, lr=...)")
        if params is None:
            params = [parameter for parameter in model.parameters() if parameter.requires_grad]
        options.setdefault("weight_decay", 0.0)
        options.setdefault("fused", not options.get("foreach"))
        super().__init__(params, **options)
        # A gradient scaler must unscale and skip steps by itself, since only the fused dense update could do so.
        self._step_supports_amp_scaling = False

        self._tables = row_tables(model)
        from_scratch = any(isinstance(tree, Tree) and not tree.plan.options.hard_negatives for tree in model.modules())
        self._floor = VOCABULARY_ROW_FLOOR if from_scratch else RARE_ROW_FLOOR
        row_parameters: set[Tensor] = {parameter for table in self._tables for parameter in table.parameters()}
        self.param_groups = _with_rows_apart(self.param_groups, row_parameters)
        self.use_sparse_gradients()

        self._averaged: dict[Tensor, Tensor] = {}
        """For each table, the gradient that has already been averaged over the processes."""
        self.bytes_sent = 0
        """The size of the row gradients that this process has sent to the others."""
        if is_distributed():
            take_out_of_ddp(model, row_parameters)

    def use_sparse_gradients(self) -> None:
        """Make the tables that this optimizer updates by row give sparse gradients."""
        for table in self._tables:
            table.sparse = True

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._averaged.clear()
        super().zero_grad(set_to_none)

    @torch.no_grad()
    def clip_grad_norm_(self, max_norm: float) -> Tensor:
        """Do what `torch.nn.utils.clip_grad_norm_` does, for sparse gradients too, and return the norm."""
        self._average_row_gradients()
        values = [_coalesced_values(parameter, grad) for parameter, grad in _gradients(self.param_groups)]
        norm = nn.utils.get_total_norm(values)
        if values and max_norm < torch.inf:
            factor = (max_norm / (norm + CLIPPING_EPSILON)).clamp_max(1)
            torch._foreach_mul_(values, factor)
        return norm

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> float | None:  # type: ignore[override]
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._average_row_gradients()
        self._averaged.clear()
        self._step_dense_groups()
        for group in self._row_groups():
            for parameter, grad in _gradients([group]):
                self._step_rows(parameter, grad, group)
        return loss

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Also restore the rows' moments in fp32: the base class casts all state to its parameter's dtype."""
        super().load_state_dict(state_dict)
        parameters = (parameter for group in self.param_groups for parameter in group["params"])
        for index, parameter in enumerate(parameters):
            saved = state_dict["state"].get(index, {})
            if "second_moments" in saved:
                state = self.state[parameter]
                state["second_moments"] = saved["second_moments"].to(parameter.device, copy=True)
                state["step"] = state["step"].to(parameter.device, copy=True)

    def _row_groups(self) -> list[ParamGroup]:
        return [group for group in self.param_groups if group.get("by_row")]

    def _average_row_gradients(self) -> None:
        """Average the rows' gradients over the processes. Clipping and the step both call this; it happens once."""
        if not is_distributed():
            return
        for parameter, grad in _gradients(self._row_groups()):
            if grad is self._averaged.get(parameter):
                continue
            average, bytes_sent = average_over_processes(grad)
            parameter.grad = average
            self._averaged[parameter] = average
            self.bytes_sent += bytes_sent

    def _step_dense_groups(self) -> None:
        """Run torch's own step, with the row groups hidden from it."""
        all_groups = self.param_groups
        self.param_groups = [group for group in all_groups if not group.get("by_row")]
        # torch wraps each optimizer's step to run the hooks, and the wrapper of this class's step already runs them.
        step_without_hooks = inspect.unwrap(torch.optim.Adam.step)
        try:
            step_without_hooks(self)
        finally:
            self.param_groups = all_groups

    def _step_rows(self, parameter: Tensor, grad: Tensor, group: ParamGroup) -> None:
        """Update a table's `[rows, width]` weights or `[rows]` biases."""
        state = self.state[parameter]
        if not state:
            state["step"] = torch.zeros((), device=parameter.device)
            state["second_moments"] = torch.zeros(len(parameter) + 1, device=parameter.device)
        step = RowStep(
            moments=state["second_moments"],
            steps=state["step"],
            rate=float(group["lr"]),
            beta=float(group["betas"][1]),
            eps=group["eps"],
            decay=group["weight_decay"],
            sign=1.0 if group["maximize"] else -1.0,
            floor=self._floor,
        )
        rows, values = gradient_rows(grad)
        table = parameter.view(len(parameter), -1)
        row_kernels(parameter).update_rows(table, rows, values.view(len(values), -1), step)
        torch.autograd.graph.increment_version(parameter)  # A kernel writes to the memory without torch's knowing.


def _with_rows_apart(groups: list[ParamGroup], row_parameters: set[Tensor]) -> list[ParamGroup]:
    """Split each group into its dense parameters and its tables, and mark which is which with `by_row`."""
    split = []
    for group in groups:
        dense = [parameter for parameter in group["params"] if parameter not in row_parameters]
        tables = [parameter for parameter in group["params"] if parameter in row_parameters]
        if dense:
            split.append({**group, "params": dense, "by_row": False})
        if tables:
            split.append({**group, "params": tables, "by_row": True})
    return split


def _gradients(groups: list[ParamGroup]) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield each parameter that has a gradient, and that gradient."""
    for group in groups:
        for parameter in group["params"]:
            if parameter.grad is not None:
                yield parameter, parameter.grad


def _coalesced_values(parameter: Tensor, grad: Tensor) -> Tensor:
    """Return the gradient's values with each row once, such that scaling them in place scales `parameter.grad`."""
    rows, values = gradient_rows(grad)
    if rows is None or values.data_ptr() == grad._values().data_ptr():
        return values
    # Summing a row's repeats made a copy, which must become the gradient.
    parameter.grad = sparse_rows(rows, values, len(parameter))
    return parameter.grad._values()
