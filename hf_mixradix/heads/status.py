"""What a head saves beside its weights: the state of its search, and what the weights mean."""

from typing import Any

import torch
from torch import Tensor, nn

from .options import HeadPlan
from .scorer import IndexState, Scorer
from .torch_utils import broadcast_tensors


class SavedHead(nn.Module):
    """Holds a scorer, and keeps its `SearchState` and its placement true through saving, loading and broadcasting."""

    status: Tensor
    signature: Tensor
    label_counts: Tensor

    def __init__(self, scorer: Scorer) -> None:
        super().__init__()
        self.scorer = scorer
        # The scorer's `SearchState`, as it is saved.
        self.register_buffer("status", torch.zeros(3, dtype=torch.long))
        self._stored: list[int] = [0, 0, 0]
        self._loads_status = False
        # Heads that read the same weights in different ways must not load each other's.
        self.register_buffer("signature", torch.tensor(self.plan.signature))
        if self.plan.multi_label:
            self.keep_counts()
        self.register_state_dict_pre_hook(_store_status)
        self.register_load_state_dict_pre_hook(_check_signature)
        self.register_load_state_dict_post_hook(_read_status)

    def keep_counts(self, start: int = 0) -> None:
        """Save `label_counts` from now on: how many training rows had each label, and last how many there were."""
        if not hasattr(self, "label_counts"):
            self.register_buffer("label_counts", self.status.new_full((self.plan.num_labels + 1,), start))

    @property
    def _scorer(self) -> Scorer:
        """`scorer`, which as a submodule takes a microsecond to find."""
        return self._modules["scorer"]  # type: ignore[return-value]

    @property
    def plan(self) -> HeadPlan:
        return self._scorer.plan

    @property
    def device(self) -> torch.device:
        return self.status.device

    @property
    def is_placed(self) -> bool:
        return self.scorer.search.index != IndexState.ABSENT

    def read_status(self) -> None:
        """Take up the `status` buffer after it was loaded."""
        if not self.status.is_meta:
            index, beam, rest = self._stored = self.status.tolist()
            self.scorer.declare(IndexState(index), beam, bool(rest & 1), digest=rest >> 4)
            self.scorer.search.haste = rest >> 1 & 7

    def check_loaded(self, source: str) -> None:
        """Raise a ValueError unless the tensors just loaded from `source` are those of a head like this one."""
        self.read_status()
        if not self.signature.is_meta:
            self.scorer.plan = self.plan.for_signature(self.signature.tolist(), source)
            _check_placement(self, source)

    def prepare_to_save(self) -> None:
        """Undo what averaging state dicts does to the integer tensors, or raise a ValueError if that cannot be done."""
        if not self.signature.is_meta:
            self.scorer.review()
            self.signature = self.signature.new_tensor(self.plan.signature)
            _check_placement(self, "this head")

    def write_status(self, index: int, beam: int, scans: bool = False) -> None:
        """Declare the `SearchState` of the weights as they are now."""
        self.scorer.declare(IndexState(index), beam, scans)

    def broadcast(self) -> None:
        """Overwrite the weights and the placement with the first process's."""
        _store_status(self)
        broadcast_tensors(self)
        self.read_status()


def _check_signature(head: SavedHead, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    head._loads_status = f"{prefix}status" in state
    if f"{prefix}scorer.rows.centres" in state and not head.plan.options.digit_sizes:
        raise ValueError(
            "the checkpoint is of a compressed head; build this one with quantized=True and that head's "
            "plan.options.digit_sizes as digit_sizes"
        )
    if f"{prefix}signature" in state:
        head.scorer.plan = head.plan.for_signature(state[f"{prefix}signature"].tolist(), "the checkpoint")
        tables = (f"{prefix}scorer.layout.{name}" for name, _ in head.scorer.layout.named_buffers())
        if (absent := next((name for name in tables if name not in state), None)) is not None:
            raise ValueError(f"the checkpoint lacks its placement table, {absent}, so the labels would be wrong")


def _check_placement(head: SavedHead, source: str) -> None:
    if not head.scorer.layout.is_consistent():
        raise ValueError(f"the placement table of {source} is damaged, so the labels would be wrong")


def _store_status(head: SavedHead, *_: Any, **options: Any) -> None:
    state = head.scorer.review() if head.is_placed else head.scorer.search
    status = [state.index, state.settled_beam, state.is_fresh * state.digest << 4 | state.haste << 1 | state.scans]
    # A loader may have written the buffer and not yet had it read, so it is left alone while the state is unchanged.
    if status != head._stored and not head.status.is_meta:
        head.status, head._stored = head.status.new_tensor(status), status


def _read_status(head: SavedHead, incompatible_keys: Any) -> None:
    if not head.plan.has_rows:
        _check_placement(head, "the checkpoint")
    if head.plan.has_rows and head.scorer.layout.replace_if_damaged():  # Its rows mean the same under any placement.
        head.write_status(IndexState.ABSENT, 0)
    elif head._loads_status:  # After a partial load, a tree's next review finds what has changed.
        head.read_status()
