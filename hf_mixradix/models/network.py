"""A model's computation: its forward pass, its labels' ids, and the record of what was fitted to its weights."""

import functools
import logging
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, TypeAlias, TypeGuard, TypeVar

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from transformers import (
    AutoModelForAudioClassification,
    AutoModelForCausalLM,
    AutoModelForImageClassification,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
    BaseImageProcessor,
    Cache,
    FeatureExtractionMixin,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    ProcessorMixin,
)
from transformers.utils import ModelOutput

from ..backbones import pooling
from ..backbones.batches import Batch, label_column
from ..backbones.inspection import BackboneOutput
from ..backbones.int8 import Int8Layers
from ..heads.distribution import Mask
from ..heads.fitted import Fitted
from ..heads.head import HeadOutput
from ..heads.label_sets import checked_sets
from ..heads.labels import IGNORED, checked_labels, is_soft
from ..heads.promises import Calibration
from ..heads.scorer import TopK
from ..heads.tree.centring import Centring
from ..heads.watch import WeightWatcher, unchanged
from ..hub.base_sample import Sample
from ..hub.snapshot import ProcessorSnapshot
from .assembly import EncoderWithHead
from .config import MixedRadixConfig
from .keywords import Options
from .names import LabelToId, names_to_ids, names_to_sets

logger = logging.getLogger(__name__)

Processor: TypeAlias = PreTrainedTokenizerBase | BaseImageProcessor | FeatureExtractionMixin | ProcessorMixin
"""What turns raw texts, images or recordings into a model's inputs."""
LabelConverter: TypeAlias = Callable[[object], Any]
"""Replaces label names by ids. Its result is nested as its argument is."""
Network = TypeVar("Network", bound="MixedRadixNetwork")
AutoClass: TypeAlias = type[
    AutoModelForSequenceClassification
    | AutoModelForTokenClassification
    | AutoModelForImageClassification
    | AutoModelForAudioClassification
    | AutoModelForCausalLM
]


@dataclass
class MixedRadixOutput(ModelOutput):
    """`logits` are exact log-probabilities, or each label's own log-odds if the model is multi-label.

    They are None only with `top_k`, or with labels in training mode. `HeadOutput` gives the shapes.
    """

    loss: Tensor | None = None
    logits: Tensor | None = None
    cache: Cache | None = None
    hidden_states: tuple[Tensor, ...] | None = None
    attentions: tuple[Tensor, ...] | None = None
    top_labels: Tensor | None = None
    top_log_probs: Tensor | None = None
    axis_losses: Tensor | None = None
    label_losses: Tensor | None = None
    aux_loss: Tensor | None = None
    router_logits: tuple[Tensor, ...] | None = None


class MixedRadixNetwork(EncoderWithHead):
    """The model that loading, saving and fitting work on. `MixedRadixModel` offers those as its methods."""

    auto_model: ClassVar[AutoClass]
    """The Auto class that loads this task's models."""
    remove_labels: Callable[..., object]
    """Supplied by `MixedRadixModel`, as is `text_features`."""

    training_returns_logits = False
    """Whether a training pass with labels scores every label too. `MixedRadixTrainer` sets it for a user's own loss."""
    centring: Centring | None = None
    """Centres the features of training batches. `MixedRadixTrainer` sets it while a classifier learns from scratch."""
    has_stock_divisor = True
    """Whether a tensor `num_items_in_batch` counts each entry of a soft label, as the stock Trainer's does."""
    hints_at_trainer = True
    """Whether the next training pass may recommend `MixedRadixTrainer`."""

    def __init__(self, config: MixedRadixConfig, backbone: PreTrainedModel | None = None) -> None:
        super().__init__(config, backbone)
        self.base_sample: Sample = {}
        """Some of the backbone's values when it was given an adapter, which saves them."""
        self.source_options: Options = {}
        """The revision, subfolder, token and so on that `name_or_path` was loaded with."""
        self.source_snapshot: ProcessorSnapshot | None = None
        """If `name_or_path` is a folder, its tokenizer's or processor's files as they were on loading."""
        self.processing_class: Processor | None = None
        """The tokenizer or processor to save with the model. `MixedRadixTrainer` sets it."""
        self.trained_with: dict[str, object] = {}
        """The training settings that the model card shows. `MixedRadixTrainer` sets them."""
        self._encoder_watcher = WeightWatcher(self.encoder_modules, ignored=("names_check",))
        self.int8_layers = Int8Layers(self.layer_modules)

    # The forward pass.

    def run(
        self, inputs: Batch, labels: object, top_k: int | None, rank: Callable[[Tensor], TopK] | None = None
    ) -> MixedRadixOutput | tuple[Any, ...]:
        """Do the work of every task's `forward`: encode the inputs, and apply the head.

        Args:
            inputs: The backbone's arguments, and any of `mask`, `sample_weights`, `reduction`, `num_items_in_batch`
                and `return_dict`.
            rank: Finds the features' best labels, in place of the head's own `top_k`.
        """
        inputs = dict(inputs)
        num_items = inputs.pop("num_items_in_batch", None)
        return_dict = inputs.pop("return_dict", None)
        sample_weights = inputs.pop("sample_weights", None)
        reduction = inputs.pop("reduction", "mean")
        mask = None if "mask" in self.input_names else inputs.pop("mask", None)  # A backbone may have its own `mask`.
        is_training_step = self.training and labels is not None
        if is_training_step:
            self._check_adapter_saves_head()
            self._hint_at_trainer(in_stock_trainer=num_items is not None)

        features, backbone_output = self.encode(inputs)
        if mask is None:
            batch_shape = features.shape[:-1]
            sample_weights = self.target_weights(sample_weights, batch_shape)
            targets = self.targets(labels)
            if self.has_stock_divisor and isinstance(num_items, Tensor) and self.are_soft(targets):
                num_items = num_items / self.config.num_labels
            if self.training and self.centring is not None:
                features = self.centring(features, targets)
            texts = None
            if is_training_step and reduction == "mean" and self.reads_label_texts:
                texts = self.text_features(inputs, self.checked_labels(labels, batch_shape))
            head_output: HeadOutput = self.classifier(
                features,
                targets,
                top_k=top_k if rank is None else None,
                logits=top_k is None and (not is_training_step or self.training_returns_logits),
                num_items_in_batch=num_items,
                sample_weights=sample_weights,
                reduction=reduction,
                texts=texts,
            )
            result = head_output._asdict()
            if rank is not None:
                result["top_log_probs"], result["top_labels"] = rank(features)
            backbone_loss = getattr(backbone_output, "loss", None)  # Such as a router's load-balancing loss.
            if reduction == "mean" and backbone_loss is not None:
                result["loss"] = result["loss"] + backbone_loss.to(result["loss"].device)
        elif labels is None:
            result = self._masked_prediction(features, mask, top_k)
        else:
            raise ValueError("mask is for prediction; for a loss use model.head.distribution(features, mask=mask)")

        output = MixedRadixOutput(**result, **self.passed_on(backbone_output))
        if return_dict is None:
            return_dict = self.config.return_dict
        return output if return_dict else output.to_tuple()

    def _masked_prediction(self, features: Tensor, mask: Mask, top_k: int | None) -> dict[str, Tensor]:
        """Return the output's fields for a prediction among the labels that `mask` allows."""
        if top_k is None:
            return {"logits": self.head.logits(features, mask)}
        best = self.head.topk(features, top_k, mask=mask)
        return {"top_labels": best.labels, "top_log_probs": best.log_probs}

    @staticmethod
    def passed_on(output: BackboneOutput | None) -> dict[str, Any]:
        """Return the fields of the backbone's output that the model's own output repeats."""
        return {name: getattr(output, name, None) for name in ("cache", "hidden_states", "attentions")}

    def text_features(self, inputs: Batch, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Return `[m]` of a training batch's label ids, and the `[m, hidden]` features of their texts."""
        raise NotImplementedError

    def _hint_at_trainer(self, in_stock_trainer: bool) -> None:
        """Warn, once, that a new head is being trained in a way that makes it learn slowly."""
        if not self.hints_at_trainer or torch.compiler.is_compiling():
            return
        self.hints_at_trainer = False
        head = self.head
        is_new = not (head.is_placed or head.adopted)
        if is_new and (head.plan.has_rows or in_stock_trainer):
            logger.warning(
                "This new head is training without MixedRadixTrainer, which starts it and any n-grams from your data, "
                "gives it its own learning rate and takes labels by name; without those it learns far more slowly. "
                "Use that in place of Trainer, or call model.place_labels(dataset) first and use "
                "head_learning_rate(model.head)."
            )

    def _check_adapter_saves_head(self) -> None:
        """Refuse a PEFT config that would lose a new head, and warn of one that freezes a trained head."""
        if not hasattr(self, "peft_config"):
            return
        if self.classifier is not self.head:  # PEFT has wrapped it, and so saves it.
            return
        way_out = "give it task_type='SEQ_CLS' or 'TOKEN_CLS', or modules_to_save=['classifier']"
        if not self.head_is_stored:
            raise ValueError(f"this PEFT config would neither train nor save the new head; {way_out}")
        if not self.can_generate():
            warnings.warn(f"This PEFT config leaves the saved head frozen; to train it, {way_out}.", stacklevel=2)

    def examples(self, batch: Batch, ngrams: bool = True) -> tuple[Tensor, Tensor | None]:
        """Return a batch's `[n, hidden]` features and their labels on the CPU, without padded or ignored positions.

        Args:
            ngrams: Whether a hybrid model's features include the n-gram features.
        """
        inputs = self.backbone_inputs(batch)
        features, _ = self.encode(inputs) if ngrams else self.pooled(inputs)
        batch_shape = features.shape[:-1]

        labels = None
        column = label_column(batch)
        if column is not None:
            given = batch[column]
            labels = self.checked_labels(given.cpu() if isinstance(given, Tensor) else given, batch_shape)

        kept = torch.ones(batch_shape, dtype=torch.bool)
        if features.ndim == 3:
            mask = pooling.position_mask(self.backbone, inputs, features.shape[1])
            if mask is not None:
                kept = mask.cpu().bool()
            if labels is not None:
                kept = kept & (labels != IGNORED)
        return features.cpu()[kept], None if labels is None else labels[kept]

    # Labels and their ids.

    @property
    def label_shape(self) -> tuple[int, ...]:
        """The sizes of a label's components; `(num_labels,)` for plain ids."""
        shape = self.head.plan.shape
        return shape if len(shape) > 1 else (self.config.num_labels,)

    @property
    def removed_ids(self) -> Tensor:
        """The ids of the labels that `remove_labels` took out; none if the head is sharded or offloaded."""
        bias = self.head.tree.rows.bias if self.head.plan.has_rows else None
        if bias is None or bias.is_meta or isinstance(bias, DTensor):
            return torch.zeros(0, dtype=torch.long)
        return (~self.head.tree.live).nonzero()[:, 0].cpu()

    @property
    def label_ids(self) -> LabelConverter:
        """A function that replaces label names by ids. It does not hold the model, so a data loader can pickle it."""
        return functools.partial(names_to_ids, label2id=LabelToId(self.config.labels_by_id))

    @property
    def batch_ids(self) -> LabelConverter:
        """Like `label_ids`, for a whole batch's labels, which may be sets."""
        convert = names_to_sets if self.head.plan.multi_label else names_to_ids
        return functools.partial(convert, label2id=LabelToId(self.config.labels_by_id))

    def targets(self, labels: object) -> Any:
        """Return the ids that the features should predict, nested as `labels` is. A language model shifts them."""
        if labels is None or isinstance(labels, Tensor):
            return labels
        return self.batch_ids(labels)

    def are_soft(self, labels: object) -> TypeGuard[Tensor]:
        """Whether a batch's labels are a tensor of soft labels. Their values are not checked."""
        if not isinstance(labels, Tensor) or self.head.plan.multi_label:
            return False
        leading_dims = 2 if self.is_per_position else 1
        return is_soft(labels, labels.shape[:leading_dims], self.config.num_labels)

    def checked_labels(self, labels: object, examples: Sequence[int]) -> Tensor:
        """Return the `targets` as a checked tensor. They may be labels that the config has and the head not yet.

        A soft label gives its likeliest id.

        Args:
            examples: The features' leading dimensions.
        """
        if self.head.plan.multi_label:
            return checked_sets(self.targets(labels), examples, self.config.num_labels)
        return checked_labels(self.targets(labels), examples, self.label_shape)

    def target_weights(self, weights: Tensor | Sequence[float] | None, shape: Sequence[int]) -> Tensor | None:
        """Return `sample_weights`, given for each example or for each position, in the targets' `shape`."""
        if weights is None:
            return None
        weights = torch.as_tensor(weights)
        if len(shape) == 2 and weights.shape == tuple(shape[:1]):
            return weights[:, None].expand(*shape)
        if self.can_generate():  # Each position's target is the next position's label.
            return weights.roll(-1, -1)
        return weights

    # The record of what was fitted.

    @property
    def fitted(self) -> Fitted:
        """What was fitted on held-out examples, and is still valid for the weights."""
        fitted = self.head.fitted
        if fitted.calibration is None and not fitted.metrics:
            return fitted
        if unchanged(fitted.encoder_fingerprint, self._encoder_watcher.fingerprint()):
            return fitted
        return fitted.after_encoder_change()

    @property
    def calibration(self) -> Calibration | None:
        """What `calibrate` found; None if it was not called, or if the weights or labels have changed since."""
        return self.fitted.calibration

    def record_fitted(self, fitted: Fitted) -> None:
        """Replace the record by one that is valid for the weights as they are now."""
        needs_encoder = fitted.calibration is not None or fitted.metrics
        fingerprint = self._encoder_watcher.fingerprint() if needs_encoder else None
        self.head.scorer.state.record_fitted(replace(fitted, encoder_fingerprint=fingerprint))

    def record_metrics(self, metrics: Mapping[str, float]) -> None:
        """Replace the metrics that the card shows. They are dropped when the weights next change."""
        self.record_fitted(replace(self.fitted, metrics=dict(metrics)))

    def drop_calibration(self) -> None:
        """Forget the thresholds, the out-of-distribution weights and the metrics."""
        self.record_fitted(self.head.fitted.after_edit())
        self.head.scorer.state.was_calibrated = False
