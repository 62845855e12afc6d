"""Carrying a head's state and placement through state dicts: saving, loading and broadcasting."""

from collections.abc import Sequence
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .fitted import Fitted
from .migrations import OLD_STATUS_SIZE, read_old_status
from .options import HeadPlan
from .scorer import Scorer
from .state import IndexState
from .torch_utils import broadcast_tensors
from .watch import Fingerprint

STATUS_FIELDS = ("index", "is_trained", "bfloat16_fingerprint", "float16_fingerprint")


class SavedHead(nn.Module):
    """Holds a scorer, and the buffers that are saved beside its weights.

    Attributes:
        status: The `STATUS_FIELDS` of the scorer's state, as they were last saved or loaded.
        signature: What the weights mean. Heads that read the same weights in different ways refuse each other's.
        label_counts: Once `keep_counts` is called: each label's training examples, and last how many had any label.
    """

    status: Tensor
    signature: Tensor
    label_counts: Tensor

    def __init__(self, scorer: Scorer) -> None:
        super().__init__()
        self.scorer = scorer
        self._known_status = [0] * len(STATUS_FIELDS)
        self._is_loading_status = False
        self.register_buffer("status", torch.tensor(self._known_status))
        self.register_buffer("signature", torch.tensor(self.plan.signature))
        if self.plan.multi_label:
            self.keep_counts()
        self.register_state_dict_pre_hook(_write_status)
        self.register_state_dict_post_hook(_attach_record)
        self.register_load_state_dict_pre_hook(_before_loading)
        self.register_load_state_dict_post_hook(_after_loading)

    def keep_counts(self, start: int = 0) -> None:
        """Save `label_counts` from now on."""
        if not hasattr(self, "label_counts"):
            self.register_buffer("label_counts", self.status.new_full((self.plan.num_labels + 1,), start))

    @property
    def _scorer(self) -> Scorer:
        """`scorer`, which as a submodule takes a microsecond to find."""
        return cast(Scorer, self._modules["scorer"])

    @property
    def plan(self) -> HeadPlan:
        return self._scorer.plan

    @property
    def device(self) -> torch.device:
        return self.status.device

    def read_status(self, status: Sequence[int]) -> None:
        """Take up a saved status, once its weights are loaded."""
        if len(status) == OLD_STATUS_SIZE:
            read_old_status(self.scorer, status)
            self.status = self.status.new_tensor(self._known_status)
            _write_status(self)
            return
        index, is_trained, *fingerprint = self._known_status = list(status)
        self.scorer.state.restore(IndexState(index), bool(is_trained), Fingerprint(*fingerprint))

    def check_loaded(self, source: str) -> None:
        """Raise a ValueError unless the tensors just loaded from `source` are those of a head like this one."""
        if self.signature.is_meta:
            return
        self.scorer.plan = self.plan.for_signature(self.signature.tolist(), source)
        _check_placement(self, source)
        self.read_status(self.status.tolist())

    def prepare_to_save(self) -> None:
        """Undo what averaging state dicts does to the integer tensors, or raise a ValueError if that cannot be done."""
        if not self.signature.is_meta:
            self.scorer.state.refresh()
            self.signature = self.signature.new_tensor(self.plan.signature)
            _check_placement(self, "this head")

    def broadcast(self) -> None:
        """Overwrite the weights, the placement and the record with the first process's."""
        _write_status(self)
        broadcast_tensors(self)
        self.read_status(self.status.tolist())
        shared = [self.scorer.state.record]
        dist.broadcast_object_list(shared)
        self.scorer.state.restore_fitted(shared[0])


def _write_status(head: SavedHead, *_: object, **__: object) -> None:
    state = head.scorer.state
    if head.status.is_meta or state.fingerprint is None:  # It was built empty, and is still being loaded.
        return
    state.refresh()
    fingerprint = state.fingerprint if state.depends_on_fingerprint else Fingerprint(0, 0)
    status = [int(state.index), int(state.is_trained), *fingerprint]
    # A loader may have written the buffer and not yet had it read, so it is left alone while the state is unchanged.
    if status != head._known_status:
        head.status = head.status.new_tensor(status)
        head._known_status = status


def _attach_record(head: SavedHead, state_dict: dict[str, Tensor], prefix: str, metadata: dict[str, Any]) -> None:
    """Put the record in the state dict's metadata, which `torch.save` keeps, so that a bare head keeps it too."""
    metadata["fitted"] = head.scorer.state.record.to_dict()


def _before_loading(
    head: SavedHead, state_dict: dict[str, Tensor], prefix: str, metadata: dict[str, Any], *_: object
) -> None:
    _check_fits(head, state_dict, prefix)
    status = state_dict.get(f"{prefix}status")
    head._is_loading_status = status is not None
    if status is not None and len(status) == OLD_STATUS_SIZE:
        head.status = head.status.new_zeros(OLD_STATUS_SIZE)
    if "fitted" in metadata:
        head.scorer.state.restore_fitted(Fitted.from_dict(metadata["fitted"]))


def _check_fits(head: SavedHead, state_dict: dict[str, Tensor], prefix: str) -> None:
    if f"{prefix}scorer.rows.centres" in state_dict and not head.plan.options.digit_sizes:
        raise ValueError(
            "the checkpoint is of a compressed head; build this one with quantized=True and that head's "
            "plan.options.digit_sizes as digit_sizes"
        )
    if f"{prefix}signature" not in state_dict:
        return
    head.scorer.plan = head.plan.for_signature(state_dict[f"{prefix}signature"].tolist(), "the checkpoint")
    for name, _ in head.scorer.layout.named_buffers(f"{prefix}scorer.layout"):
        if name not in state_dict:
            raise ValueError(f"the checkpoint lacks its placement table, {name}, so the labels would be wrong")


def _after_loading(head: SavedHead, incompatible_keys: object) -> None:
    if not head.plan.has_rows:  # A tree's rows mean the same under any placement, so its state repairs a damaged one.
        _check_placement(head, "the checkpoint")
    is_damaged = head.plan.has_rows and head.scorer.layout.replace_if_damaged()
    if head._is_loading_status and not head.status.is_meta:
        head.read_status(head.status.tolist())
    if is_damaged:
        head.scorer.state.index = IndexState.ABSENT


def _check_placement(head: SavedHead, source: str) -> None:
    if not head.scorer.layout.is_consistent():
        raise ValueError(f"the placement table of {source} is damaged, so the labels would be wrong")
