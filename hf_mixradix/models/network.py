"""A backbone joined to a head: how the two are built, and how inputs pass through them."""

import functools
import logging
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Self, TypeAlias, cast

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers import (
    BaseImageProcessor,
    FeatureExtractionMixin,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    ProcessorMixin,
)
from transformers.utils import ModelOutput

from ..backbones import inspection, pooling
from ..backbones.batch_norm import batch_norms
from ..backbones.batches import label_column
from ..backbones.embedding_steps import Dense
from ..heads.fitted import Fitted
from ..heads.head import MixedRadixClassificationHead
from ..heads.label_sets import checked_sets
from ..heads.labels import IGNORED, checked_labels
from ..heads.promises import Calibration
from ..heads.state import IndexState
from ..heads.watch import WeightWatcher, unchanged
from .config import MixedRadixConfig, split_options
from .encoder import Encoder
from .names import LabelToId, names_to_ids, names_to_sets

logger = logging.getLogger(__name__)

Processor: TypeAlias = PreTrainedTokenizerBase | BaseImageProcessor | FeatureExtractionMixin | ProcessorMixin
"""What turns raw texts, images or recordings into a model's inputs."""


@dataclass
class MixedRadixOutput(ModelOutput):
    """`logits` are exact log-probabilities, or each label's own log-odds if the model is multi-label.

    They are None only with `top_k`, or with labels in training mode.
    """

    loss: Tensor | None = None
    logits: Tensor | None = None
    cache: Any = None
    hidden_states: tuple[Tensor, ...] | None = None
    attentions: tuple[Tensor, ...] | None = None
    top_labels: Tensor | None = None
    top_log_probs: Tensor | None = None
    axis_losses: Tensor | None = None
    label_losses: Tensor | None = None
    aux_loss: Tensor | None = None
    router_logits: tuple[Tensor, ...] | None = None


class MixedRadixNetwork(Encoder):
    """The computation alone. Loading, saving and placement work on it, and `MixedRadixModel` offers them."""

    config_class = MixedRadixConfig
    base_model_prefix = "backbone"
    supports_gradient_checkpointing = True
    _supports_sdpa = _supports_flash_attn = _supports_flex_attn = _supports_attention_backend = True
    _no_split_modules = ["MixedRadixClassificationHead", "TokenNgrams"]  # noqa: RUF012

    auto_model: ClassVar[Any]
    task: ClassVar[str]
    """The pipeline's name."""
    classifier: MixedRadixClassificationHead
    names_check: Tensor
    training_returns_logits = False
    """Whether a training pass with labels scores every label too. `MixedRadixTrainer` sets it for a user's own loss."""
    hints_at_trainer = True

    def __init__(self, config: MixedRadixConfig, backbone: PreTrainedModel | None = None) -> None:
        if config.backbone_config is None:
            raise ValueError("the config has no backbone_config; use from_pretrained or from_backbone")
        config.check()
        attention = config.backbone_config._attn_implementation
        super().__init__(config)
        config.backbone_config._attn_implementation = attention
        root = (
            inspection.build_backbone(config.backbone_config, config.backbone_class) if backbone is None else backbone
        )
        config.backbone_config, config.backbone_class = root.config, type(root).__name__
        layer = self._attach_backbone(root)
        if config.num_labels is None:
            raise ValueError("the labels are unknown; pass label_names=, id2label=, num_labels= or label_shape=")

        head = MixedRadixClassificationHead(config.head_input_size, config.num_labels, **config.head_options())
        if head.plan.multi_label and self.is_per_position:
            raise ValueError("multi-label is for a whole text, image or recording, but this model labels each position")
        self.accepts_loss_kwargs = not head.plan.multi_label  # The stock Trainer would count labels, and not rows.
        weight = next(parameter for parameter in reversed(list(root.parameters())) if parameter.is_floating_point())
        self.classifier = head.to(device=None if weight.is_meta else weight.device, dtype=weight.dtype)
        if weight.dtype != torch.float32 and not head.status.is_meta:  # A second rounding would look like training.
            head.scorer.state.declare(IndexState.ABSENT, is_trained=False)
        if config.dense_layers:
            self.dense = nn.Sequential(*(Dense(**sizes) for sizes in config.dense_layers)).to(head.device, weight.dtype)
        if config.ngrams:
            self._attach_ngrams(head.device, weight.dtype)
        config.adopt(head.plan.options)
        config.counts_labels = config.counts_labels or (self.reads_label_texts and not head.status.is_meta)
        if config.counts_labels:
            head.keep_counts()
        # A digest of the label names, which are saved in another file, so that a mismatch shows on loading.
        self.register_buffer("names_check", torch.tensor(config.names_check, device=head.device))
        self.head_is_stored = layer is not None
        """Whether the checkpoint that `name_or_path` names holds the head's weights."""
        self.base_sample: dict[str, list[float]] = {}
        """Some of the backbone's values when it was given an adapter, which saves them."""
        self.source_options: dict[str, Any] = {}
        """The revision, subfolder, token and so on that `name_or_path` was loaded with."""
        self.processing_class: Processor | None = None
        self.trained_with: dict[str, Any] = {}
        """The tokenizer or processor to upload, and the settings that the card shows. `MixedRadixTrainer` sets them."""
        self._encoder_watcher = WeightWatcher(self.encoder_modules, ignored=("names_check",))
        if layer is not None:
            head.adopt(None if backbone is None else layer)
        if config.tied_embedding:
            self._tied_weights_keys = {"classifier.scorer.rows.weight": f"backbone.{config.tied_embedding}"}
        self.post_init()
        self.freeze_unused()
        self.training = root.training
        head.train(root.training)

    def init_weights(self) -> None:
        """Only tie weights. The backbone and the head initialise themselves, and a live backbone must not be reset."""
        self.tie_weights(recompute_mapping=False)

    def initialize_weights(self) -> None:
        """Have the backbone fill its unsaved buffers: under a plugin's model, the loader would skip some of them."""
        if isinstance(self.backbone, PreTrainedModel):
            self.backbone.initialize_weights()
        super().initialize_weights()

    def _init_weights(self, module: nn.Module) -> None:
        """Do nothing: a checkpoint that lacks one of the head's tensors is refused."""

    def get_expanded_tied_weights_keys(self, all_submodels: bool = False) -> dict[str, str]:
        return super().get_expanded_tied_weights_keys(True) if all_submodels else dict(self._tied_weights_keys or {})

    def choose_batch_norm(self) -> None:
        """Give `freeze_batch_norm` its default, which depends on the weights and so must follow loading."""
        if self.config.freeze_batch_norm is None and batch_norms(self.backbone):
            starts_from_features = self.head.plan.has_rows and not self.head.adopted
            self.config.freeze_batch_norm = starts_from_features and inspection.is_pretrained(self.backbone)
        if self.config.freeze_batch_norm:
            self.train(self.training)

    @classmethod
    def from_backbone(cls, backbone: PreTrainedModel, **options: Any) -> Self:
        """Put a new head on a live model, whose weights are used as they are, not copied.

        Args:
            **options: `MixedRadixConfig`'s, and the head's `class_weights` and `axis_weights`.
        """
        if not isinstance(backbone, PreTrainedModel):
            raise ValueError(
                f"backbone is a {type(backbone).__name__}, but must be a Transformers model; "
                "for any other module use MixedRadixClassificationHead"
            )
        settings, weights, unknown = split_options(options)
        if unknown:
            raise TypeError(f"from_backbone got unexpected keyword arguments: {', '.join(unknown)}")
        backbone, implied = cls.prepare_backbone(backbone, settings)
        # A folder's path says nothing to those who download the model, and is private.
        base = None if Path(backbone.name_or_path).exists() else backbone.name_or_path
        config = MixedRadixConfig(backbone_config=backbone.config, **{"base_model_name": base, **implied, **settings})
        model = cls(config, backbone)
        model.name_or_path = config.name_or_path = backbone.name_or_path
        model.choose_batch_norm()
        for name, value in weights.items():
            setattr(model.head, name, value)
        return model

    @classmethod
    def prepare_backbone(
        cls, model: PreTrainedModel, settings: Mapping[str, Any]
    ) -> tuple[PreTrainedModel, dict[str, Any]]:
        """Return the part of a live model to build on, and the settings that follow from it."""
        body = model if settings.get("output_layer") else model.base_model
        return body if isinstance(body, PreTrainedModel) and inspection.takes_input(body) else model, {}

    def sync_config(self) -> None:
        """Copy into the config what may have been changed on the head."""
        head = self.head
        if self.config.num_labels != head.num_labels:
            raise ValueError(f"the config now has {self.config.num_labels} labels, but the head has {head.num_labels}")
        if not self.names_check.is_meta:
            self.names_check.fill_(self.config.names_check)
        self.config.ngram_sizes = self.ngrams.sizes if self.ngrams else None
        if self.reads_label_texts and not self.config.counts_labels:  # It was given its texts after it was built.
            self.config.counts_labels = True
            head.keep_counts(int(head.is_trained))
        self.config.quantized, self.config.digit_sizes = head.plan.options.quantized, head.plan.options.digit_sizes
        self.config.beam_width, self.config.label_smoothing = head.chosen_beam, head.label_smoothing

    @property
    def head(self) -> MixedRadixClassificationHead:
        """The head in use: `classifier`, or the copy that PEFT trains in its place."""
        return cast(MixedRadixClassificationHead, cast(Any, self.classifier).topk.__self__)

    @property
    def fitted(self) -> Fitted:
        """What was fitted on held-out examples, and is still true of the weights."""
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
        """Replace the record by one that is true of the weights as they are now."""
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

    @property
    def results(self) -> dict[str, float]:  # TEMPORARY
        return dict(self.fitted.metrics)

    @results.setter
    def results(self, metrics: dict[str, float]) -> None:
        self.record_metrics(metrics)

    def check_fitted(self) -> None:  # TEMPORARY
        """Do nothing: a head's scores depend on its own weights alone, which it checks itself."""

    @property
    def reads_label_texts(self) -> bool:
        """Whether the model learns from its labels' texts. Any other only keeps them, for display."""
        options, whole_texts = self.head.plan.options, self.task == "text-classification" and not self.is_per_position
        return options.kind == "tree" and options.normalize and whole_texts and bool(self.config.code_book.texts)

    def text_features(self, inputs: Mapping[str, Any], labels: Tensor) -> tuple[Tensor, Tensor]:
        """Return some of a training batch's label ids, and the features of their texts."""
        raise NotImplementedError

    @property
    def removed_ids(self) -> Tensor:
        """The ids of the labels that `remove_labels` took out; none if the head is sharded or offloaded."""
        bias = self.head.tree.rows.bias if self.head.plan.has_rows else None
        if bias is None or bias.is_meta or isinstance(bias, DTensor):
            return torch.zeros(0, dtype=torch.long)
        return (~self.head.tree.live).nonzero()[:, 0].cpu()

    @property
    def label_shape(self) -> tuple[int, ...]:
        shape = self.head.plan.shape
        return shape if len(shape) > 1 else (self.config.num_labels,)

    @property
    def label_ids(self) -> Callable[[Any], Any]:
        """A function that replaces label names by ids."""
        return functools.partial(names_to_ids, label2id=LabelToId(self.config.labels_by_id))

    @property
    def batch_ids(self) -> Callable[[Any], Any]:
        """The same for a whole batch's labels, which may be sets."""
        convert = names_to_sets if self.head.plan.multi_label else names_to_ids
        return functools.partial(convert, label2id=LabelToId(self.config.labels_by_id))

    def targets(self, labels: Any) -> Any:
        """Return the label that each feature should predict."""
        return labels if labels is None or isinstance(labels, Tensor) else self.batch_ids(labels)

    def checked_labels(self, labels: Any, examples: Sequence[int]) -> Tensor:
        """Return the ids of the `targets` of examples of this shape. They may be of labels that are being added."""
        if self.head.plan.multi_label:
            return checked_sets(self.targets(labels), examples, self.config.num_labels)
        return checked_labels(self.targets(labels), examples, self.label_shape)

    def target_weights(self, weights: Any, shape: Sequence[int]) -> Tensor | None:
        """Return `sample_weights`, given for each row or for each label, as one for each of the `shape` targets."""
        if weights is None:
            return None
        weights = torch.as_tensor(weights)
        if len(shape) == 2 and weights.shape == tuple(shape[:1]):
            return weights[:, None].expand(*shape)
        return weights.roll(-1, -1) if self.can_generate() else weights  # Its targets are the next labels.

    def run(self, inputs: Mapping[str, Any], labels: Any, top_k: int | None) -> MixedRadixOutput | tuple[Any, ...]:
        """Do the work of every task's `forward`: encode the inputs, and apply the head."""
        inputs = dict(inputs)
        total, as_dict = inputs.pop("num_items_in_batch", None), inputs.pop("return_dict", None)
        if self.training and labels is not None:
            self._check_adapter_saves_head()
            self._hint_at_trainer(in_stock_trainer=total is not None)
        mask = None if "mask" in self.input_names else inputs.pop("mask", None)
        weights, reduction = inputs.pop("sample_weights", None), inputs.pop("reduction", "mean")
        features, output = self.encode(inputs)
        wants_logits = top_k is None and (labels is None or not self.training or self.training_returns_logits)
        if mask is None:
            options = {"top_k": top_k, "logits": wants_logits, "num_items_in_batch": total, "reduction": reduction}
            options["sample_weights"] = self.target_weights(weights, features.shape[:-1])
            if self.training and labels is not None and reduction == "mean" and self.reads_label_texts:
                labels = self.checked_labels(labels, features.shape[:-1])
                options["texts"] = self.text_features(inputs, labels)
            result = self.classifier(features, self.targets(labels), **options)._asdict()
            if reduction == "mean" and getattr(output, "loss", None) is not None:  # Such as a router's balancing loss.
                result["loss"] = result["loss"] + output.loss.to(result["loss"].device)
        elif labels is not None:
            raise ValueError("mask is for prediction; for a loss use model.head.distribution(features, mask=mask)")
        elif top_k is None:
            result = {"logits": self.head.logits(features, mask)}
        else:
            best = self.head.topk(features, top_k, mask=mask)
            result = {"top_labels": best.labels, "top_log_probs": best.log_probs}
        full = MixedRadixOutput(**result, **self.passed_on(output))
        return full if (self.config.return_dict if as_dict is None else as_dict) else full.to_tuple()

    def _hint_at_trainer(self, in_stock_trainer: bool) -> None:
        if not self.hints_at_trainer or torch.compiler.is_compiling():
            return
        head, self.hints_at_trainer = self.head, False
        if not (head.is_placed or head.adopted) and (head.plan.has_rows or in_stock_trainer):
            logger.warning(
                "This new head is training without MixedRadixTrainer, which starts it and any n-grams from your data, "
                "gives it its own learning rate and takes labels by name; without those it learns far more slowly. "
                "Use that in place of Trainer, or call model.place_labels(dataset) first and use "
                "head_learning_rate(model.head)."
            )

    def _check_adapter_saves_head(self) -> None:
        if not hasattr(self, "peft_config") or self.classifier is not self.head:
            return
        way_out = "give it task_type='SEQ_CLS' or 'TOKEN_CLS', or modules_to_save=['classifier']"
        if not self.head_is_stored:
            raise ValueError(f"this PEFT config would neither train nor save the new head; {way_out}")
        if not self.can_generate():
            warnings.warn(f"This PEFT config leaves the saved head frozen; to train it, {way_out}.", stacklevel=2)

    @staticmethod
    def passed_on(output: Any) -> dict[str, Any]:
        return {name: getattr(output, name, None) for name in ("cache", "hidden_states", "attentions")}

    def examples(self, batch: Mapping[str, Any], ngrams: bool = True) -> tuple[Tensor, Tensor | None]:
        """Return a batch's `[n, hidden]` features and their labels on the CPU, less padded or ignored positions."""
        inputs, column = self.backbone_inputs(batch), label_column(batch)
        features = (self.encode if ngrams else self.pooled)(inputs)[0]
        labels = None
        if column is not None:
            given = batch[column].cpu() if isinstance(batch[column], Tensor) else batch[column]
            labels = self.checked_labels(given, features.shape[:-1])
        mask = pooling.position_mask(self.backbone, inputs, features.shape[1]) if features.ndim == 3 else None
        kept = torch.ones(features.shape[:-1], dtype=torch.bool) if mask is None else mask.cpu().bool()
        if labels is not None and features.ndim == 3:
            kept &= labels != IGNORED
        return features.cpu()[kept], None if labels is None else labels[kept]
