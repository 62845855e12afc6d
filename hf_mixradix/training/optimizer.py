"""An optimizer whose step costs what the batch touched, not what the head holds."""

import inspect
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from ..heads.head import MixedRadixClassificationHead
from ..heads.tree.table import Table
from ..heads.tree.tree import Tree
from ..kernels.reference import gradient_rows, sparse_rows
from .distributed import average_over_processes, is_distributed, take_out_of_ddp

RARE_ROW_FLOOR = 0.02
"""A row counts as used in at least this share of the steps, which bounds how far one use moves it."""


def head_learning_rate(head: MixedRadixClassificationHead, batch_size: int = 256) -> float:
    """Return a learning rate that suits the head under AdamW or RowAdamW, with a decaying schedule."""
    if head.plan.has_rows:
        rate = (0.06 if head.plan.routed else 0.03) / max(64, head.plan.width) ** 0.5
    else:
        rate = 0.08 / max(64, head.hidden_size) ** 0.5
    return float(rate * min(1.0, batch_size / 256) ** 0.5)


def tree_levels(model: nn.Module) -> list[Table]:
    """Return the trainable levels of the trees in `model` that are large enough to search."""
    trees = (module for module in model.modules() if isinstance(module, Tree) and module.plan.routed)
    uses = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))
    # Rows tied to an embedding get a dense gradient from it.
    return [level for tree in trees for level in tree.tables if level.weight.requires_grad and uses[level.weight] == 1]


def set_sparse_gradients(model: nn.Module, sparse: bool) -> None:
    """Make the trees in `model` give sparse gradients, for `RowAdamW`, or dense ones, for any other optimizer."""
    for level in tree_levels(model):
        level.sparse = sparse


class RowAdamW(torch.optim.AdamW):
    """AdamW, except that a large tree's rows keep one second moment each, and only the rows a batch used are updated.

    Building it makes those trees give sparse gradients. Clip them with this class's `clip_grad_norm_`, and call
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
        rows = {parameter for level in tree_levels(model) for parameter in level.parameters()}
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
            for parameter in group["params"] if group.get("by_row") else ():
                if parameter.grad is not None:
                    self._step_rows(parameter, parameter.grad, group)
        return loss

    def _step_rows(self, parameter: Tensor, grad: Tensor, group: dict[str, Any]) -> None:
        state, beta = self.state[parameter], group["betas"][1]
        if not state:
            state["step"] = torch.zeros((), device=parameter.device)
            # The last entry is the second moment of a typical well-used row.
            state["second_moments"] = torch.zeros(len(parameter) + 1, device=parameter.device)
        state["step"] += 1
        rows, values = gradient_rows(grad)
        weights, values = parameter.view(len(parameter), -1), values.view(len(values), -1)
        where = slice(len(parameter)) if rows is None else rows
        squares = torch.linalg.vector_norm(values, dim=1, dtype=torch.float32).square_() / values.shape[1]

        moments = state["second_moments"].mul_(beta)
        moments[where] += (1 - beta) * squares
        moments[-1] += (1 - beta) * (squares / squares.sum().clamp_min(1e-38)) @ squares
        scale = ((moments[where] + RARE_ROW_FLOOR * moments[-1]) / (1 - beta ** state["step"])).sqrt_()
        steps = ((1 if group["maximize"] else -1) * group["lr"] / (scale + group["eps"])).unsqueeze(1)
        if group["weight_decay"]:
            weights[where] *= 1 - group["lr"] * group["weight_decay"]
        if rows is None:
            weights.addcmul_(values, steps)
        else:
            weights.index_add_(0, rows, (values * steps).to(weights.dtype))

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        # The base class rounds all state to its parameter's dtype.
        parameters = (parameter for group in self.param_groups for parameter in group["params"])
        for index, parameter in enumerate(parameters):
            if (moments := state_dict["state"].get(index, {}).get("second_moments")) is not None:
                self.state[parameter]["second_moments"] = moments.to(parameter.device, copy=True)
