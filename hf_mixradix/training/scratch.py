"""Telling whether a model trains from scratch, and keeping its tree's features centred while it does."""

from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_callback import ExportableState

from ..backbones.inspection import is_pretrained
from ..backbones.ngrams.model import NgramModel
from ..heads.tree.centring import Centring
from ..tasks.base import MixedRadixModel
from .wrappers import core_model


def backbone_trains_from_scratch(model: MixedRadixModel) -> bool:
    """Whether the backbone is untrained and is to learn, so that its features mean nothing yet."""
    backbone = model.backbone
    # Even random n-gram embeddings keep similar texts close.
    if isinstance(backbone, NgramModel) or is_pretrained(backbone):
        return False
    return any(parameter.requires_grad for parameter in backbone.parameters())


def classifies_from_scratch(model: MixedRadixModel) -> bool:
    """Whether a new tree, which gives each whole input one label, is to learn together with an untrained backbone."""
    head = model.head
    plan = head.plan
    if not plan.has_rows or not plan.options.normalize or plan.multi_label or model.is_per_position:
        return False
    head_learns = any(parameter.requires_grad for parameter in head.parameters())
    return head_learns and backbone_trains_from_scratch(model) and not head.is_trained


class BatchCentring(TrainerCallback, ExportableState):
    """Gives the model a `Centring` for the run. A checkpoint keeps that choice: once loaded, it seems pretrained."""

    def __init__(self, is_on: bool = False) -> None:
        self.is_on = is_on

    def state(self) -> dict[str, Any]:
        return {"args": {"is_on": self.is_on}, "attributes": {}}

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        model = core_model(kwargs["model"])
        saved_states: dict[str, Any] = state.stateful_callbacks  # type: ignore[assignment]  # It is declared a list.
        name = type(self).__name__
        # The stock Trainer saves only the callbacks that a checkpoint had, and fails on any other.
        saved = saved_states.setdefault(name, BatchCentring().state())
        is_resumed = state.global_step > 0
        self.is_on = saved["args"]["is_on"] if is_resumed else classifies_from_scratch(model)
        model.centring = Centring(model.head.tree) if self.is_on else None

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        centring = core_model(kwargs["model"]).centring
        if centring is not None:
            centring.step()

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        core_model(kwargs["model"]).centring = None
