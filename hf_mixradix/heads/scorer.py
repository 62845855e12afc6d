"""What the three kinds of head share."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor, nn

from ..codes.radix import MixedRadix
from .layout import GridLayout, Layout, TableLayout
from .options import HeadPlan


class HeadKind(nn.Module):
    """A kind's weights and layout. It is a `walk.Kind`, and takes `[n, hidden]` features in its own dtype."""

    sums_scores = True

    def __init__(self, plan: HeadPlan) -> None:
        super().__init__()
        self.plan = plan
        self.layout: Layout = (
            TableLayout(MixedRadix(plan.radices), plan.counts) if plan.has_table or plan.routed else grid_layout(plan)
        )
        self.placed = False

    @property
    def dtype(self) -> torch.dtype:
        raise NotImplementedError

    @property
    def is_trained(self) -> bool:
        """Whether the weights hold something learned. Output biases start at zero, and any step moves them."""
        raise NotImplementedError

    def reset_parameters(self) -> None:
        raise NotImplementedError

    def begin(self, features: Tensor) -> Tensor:
        """Return the state of the empty prefix."""
        raise NotImplementedError

    def digit_scores(self, level: int, state: Tensor, prefixes: Tensor, children: Tensor) -> Tensor:
        raise NotImplementedError

    def advance(self, level: int, state: Tensor, picks: Tensor) -> Tensor:
        return state

    def losses(self, features: Tensor, labels: Tensor, smoothing: float, known: Tensor | None) -> Tensor:
        """Return each example's loss on each level, `[n, levels]`. `known` is `log_probs(features)`, if at hand."""
        raise NotImplementedError

    def log_probs(self, features: Tensor) -> Tensor:
        """Return exact `[n, labels]` log-probabilities."""
        raise NotImplementedError

    def exact_topk(self, features: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """Return the true top `k`, holding a bounded number of scores at a time."""
        raise NotImplementedError

    def searches(self, beam: int) -> bool:
        """Whether a search with this beam is sound, and cheaper than scoring every label."""
        raise NotImplementedError

    def search(self, features: Tensor, beam: int, k: int | None) -> tuple[Tensor, Tensor]:
        """Return what `walk.search` does."""
        raise NotImplementedError

    def can_screen(self, k: int) -> bool:
        """Whether `screen` can find the top `k` here and now."""
        return False

    def screen(self, features: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """Return what `search` does, from the groups that an int8 pass over every label ranks first."""
        raise NotImplementedError

    def place(self, features: Tensor, labels: Tensor, counts: Tensor | None, restart: bool) -> None:
        """Place the labels from `[n, hidden]` features of any dtype and device; start the weights if `restart`."""
        raise NotImplementedError

    def first_codes(self) -> Tensor:
        """Return the placement `[labels]` that a table starts with."""
        layout, labels = self.layout, torch.arange(self.plan.num_labels)
        if self.plan.has_table:
            return labels
        return layout.code.from_digits(grid_layout(self.plan).digits(labels).flip(-1))


def without_autocast(like: Tensor) -> contextlib.AbstractContextManager[object]:
    """A head computes in its weights' dtype: autocast would copy every row on every call, and blur the logits."""
    device = like.device.type
    return torch.autocast(device, enabled=False) if torch.is_autocast_enabled(device) else contextlib.nullcontext()


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Put a model in evaluation mode for a while, and then each of its modules back as it was."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, mode in modes.items():
            module.train(mode)


def grid_layout(plan: HeadPlan) -> GridLayout:
    return GridLayout(plan.shape, plan.runs, plan.counts, gray=plan.options.placement == "gray")


def joined(pieces: Iterable[Sequence[Tensor]]) -> tuple[Tensor, Tensor]:
    """Concatenate the scores, and the labels, of the pieces of a batch."""
    scores, labels = zip(*pieces, strict=True)
    return torch.cat(scores), torch.cat(labels)


def smoothed_loss(log_probs: Tensor, targets: Tensor, smoothing: float) -> Tensor:
    """Return the `[n]` cross-entropies of `[n, candidates]` log-probabilities, smoothed over the real candidates."""
    loss = -log_probs.gather(1, targets.unsqueeze(1)).squeeze(1)
    if not smoothing:
        return loss
    real = log_probs > -1e29
    return torch.lerp(loss, -log_probs.where(real, 0).sum(1) / real.sum(1), smoothing)
