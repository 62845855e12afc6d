"""An optimizer whose step costs what the batch touched, not what the head holds."""

import inspect
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from ..backbones.ngrams.table import NgramTable
from ..heads.head import MixedRadixClassificationHead
from ..heads.tree.table import Table
from ..heads.tree.tree import Tree
from ..kernels.devices import row_kernels
from ..kernels.reference import RowStep, gradient_rows, sparse_rows
from .distributed import average_over_processes, is_distributed, take_out_of_ddp

NGRAM_RATE = 0.015


def head_learning_rate(head: MixedRadixClassificationHead, batch_size: int = 256) -> float:
    """Return a learning rate that suits the head under AdamW or RowAdamW, with a decaying schedule."""
    if head.plan.has_rows:
        rate = (0.06 if head.plan.routed else 0.03) / max(64, head.plan.width) ** 0.5
    else:
        rate = 0.08 / max(64, head.hidden_size) ** 0.5
    return float(rate * min(1.0, batch_size / 256) ** 0.5)


def ngram_learning_rate(batch_size: int = 256) -> float:
    """Return a learning rate that suits an n-gram table under RowAdamW, with a decaying schedule."""
    return float(NGRAM_RATE * min(1.0, batch_size / 256) ** 0.5)


def with_own_rates(groups: list[dict[str, Any]], parts: list[tuple[set[Any], float | None]]) -> list[dict[str, Any]]:
    """Split an optimizer's groups, so that each part's parameters come after the others, at its rate if it has one."""
    others = {parameter for group in groups for parameter in group["params"]}.difference(*(part for part, _ in parts))
    return [
        group | {"params": members} | ({} if rate is None else {"lr": rate})
        for part, rate in [(others, None), *parts]
        for group in groups
        if (members := [parameter for parameter in group["params"] if parameter in part])
    ]


def ngram_tables(model: nn.Module) -> list[NgramTable]:
    return [module for module in model.modules() if isinstance(module, NgramTable)]


def row_tables(model: nn.Module) -> list[Table | NgramTable]:
    """Return the trainable tables of which a batch uses few rows: n-grams', and the levels of large trees."""
    trees = (module for module in model.modules() if isinstance(module, Tree) and module.plan.routed)
    tables: list[Table | NgramTable] = [*ngram_tables(model), *(level for tree in trees for level in tree.tables)]
    uses = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))
    # Rows tied to an embedding get a dense gradient from it.
    return [table for table in tables if table.weight.requires_grad and uses[table.weight] == 1]


def set_sparse_gradients(model: nn.Module, sparse: bool) -> None:
    """Make trees and n-gram tables give sparse gradients, for `RowAdamW`, or dense ones, for any other optimizer."""
    for table in row_tables(model):
        table.sparse = sparse


class RowAdamW(torch.optim.AdamW):
    """AdamW, except that a large tree's rows keep one second moment each, and only the rows a batch used are updated.

    An n-gram table's rows are treated alike.

    Building it makes those tables give sparse gradients. Clip them with this class's `clip_grad_norm_`, and call
    `set_sparse_gradients(model, False)` before changing to another optimizer. With several processes, build it
    before DDP wraps the model: it exchanges the rows' gradients itself.

    Args:
        model: A head, or a module that holds one.
        params: Parameters or groups, as for any optimizer. The default is all trainable ones.
        **options: AdamW's. Weight decay is off by default, and applies to a row when it is updated.
    """

    def __init__(self, model: nn.Module, params: Iterable[Any] | None = None, **options: Any) -> None:
        if not isinstance(model, nn.Module):
            raise ValueError("RowAdamW takes the model or head itself, not its parameters: RowAdamW(model, lr=...)")
        params = (
            [parameter for parameter in model.parameters() if parameter.requires_grad] if params is None else params
        )
        super().__init__(params, **{"weight_decay": 0.0, "fused": not options.get("foreach"), **options})
        # A gradient scaler must unscale and skip by itself, since only the fused part of the step could do it.
        self._step_supports_amp_scaling = False
        rows = {parameter for table in row_tables(model) for parameter in table.parameters()}
        groups, self.param_groups = self.param_groups, []
        for group in groups:
            for by_row in (False, True):
                if members := [parameter for parameter in group["params"] if (parameter in rows) == by_row]:
                    self.param_groups.append({**group, "params": members, "by_row": by_row})
        set_sparse_gradients(model, True)
        self._exchanged: dict[Tensor, Tensor] = {}
        self.bytes_sent = 0
        """What this process has sent of its rows' gradients, with several processes."""
        if is_distributed():
            take_out_of_ddp(model, rows)

    def _exchange(self) -> None:
        """Average the rows' gradients over the processes, once for each new set of gradients."""
        for group in self.param_groups if is_distributed() else ():
            for parameter in group["params"] if group.get("by_row") else ():
                if parameter.grad is not None and parameter.grad is not self._exchanged.get(parameter):
                    parameter.grad, sent = average_over_processes(parameter.grad)
                    self._exchanged[parameter] = parameter.grad
                    self.bytes_sent += sent

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._exchanged.clear()
        super().zero_grad(set_to_none)

    def _gradients(self) -> Iterable[tuple[Tensor, Tensor]]:
        return ((p, p.grad) for group in self.param_groups for p in group["params"] if p.grad is not None)

    @torch.no_grad()
    def clip_grad_norm_(self, max_norm: float) -> Tensor:
        """Do what `torch.nn.utils.clip_grad_norm_` does, for sparse gradients too, and return the norm."""
        self._exchange()
        values = []
        for parameter, grad in self._gradients():
            rows, value = gradient_rows(grad)
            if rows is not None and value.data_ptr() != grad._values().data_ptr():
                parameter.grad = sparse_rows(rows, value, len(parameter))
                value = parameter.grad._values()
            values.append(value)
        norm = nn.utils.get_total_norm(values)
        if values and max_norm < torch.inf:
            torch._foreach_mul_(values, (max_norm / (norm + 1e-6)).clamp_max(1))
        return norm

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        self._exchange()
        self._exchanged.clear()
        groups = self.param_groups
        self.param_groups = [group for group in groups if not group.get("by_row")]
        try:
            inspect.unwrap(torch.optim.Adam.step)(self)  # Without the hooks, which this step has run.
        finally:
            self.param_groups = groups
        for group in groups:
            tables = [parameter for parameter in group["params"] if parameter.grad is not None]
            if group.get("by_row") and tables:
                self._step_rows(tables, group)
        return loss

    def _step_rows(self, parameters: list[Any], group: dict[str, Any]) -> None:
        device = parameters[0].device
        rate = float(group["lr"])
        settings = float(group["betas"][1]), group["eps"], group["weight_decay"], 1.0 if group["maximize"] else -1.0
        for parameter in parameters:
            if not (state := self.state[parameter]):
                state["step"] = torch.zeros((), device=device)
                state["second_moments"] = torch.zeros(len(parameter) + 1, device=device)
            rows, values = gradient_rows(parameter.grad)
            step = RowStep(state["second_moments"], state["step"], rate, *settings)
            table = parameter.view(len(parameter), -1)
            row_kernels(parameter).update_rows(table, rows, values.view(len(values), -1), step)
        torch.autograd.graph.increment_version(parameters)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        # The base class rounds all state to its parameter's dtype.
        parameters = (parameter for group in self.param_groups for parameter in group["params"])
        for index, parameter in enumerate(parameters):
            if (moments := state_dict["state"].get(index, {}).get("second_moments")) is not None:
                self.state[parameter]["second_moments"] = moments.to(parameter.device, copy=True)
                self.state[parameter]["step"] = self.state[parameter]["step"].to(parameter.device, copy=True)
