"""Putting an untrained head on the backbone of an existing model."""

from typing import Any

from ..config import MixedRadixConfig
from ..keywords import LABEL_SETTINGS, split_options
from ..network import MixedRadixNetwork, Network

ENCODER_SETTINGS = (
    "backbone_config",
    "backbone_class",
    "base_model_name",
    "pooling",
    "prompt",
    "dense_layers",
    "ngrams",
)


def with_new_head(saved: Network, **options: Any) -> Network:
    """Return a model that shares this one's backbone and pooling, and has an untrained head.

    Args:
        **options: As for `from_backbone`. The labels stay unless others are given; the head's options do not.
    """
    settings, loss_weights, unknown = split_options(options)
    if unknown:
        raise TypeError(f"with_new_head got unexpected keyword arguments: {', '.join(unknown)}")
    _check_head_is_replaceable(saved)

    inherited = {name: getattr(saved.config, name) for name in ENCODER_SETTINGS}
    keeps_labels = settings.keys().isdisjoint({*LABEL_SETTINGS, "label_shape", "num_classes"})
    if keeps_labels:
        inherited["label_names"] = saved.config.names
        inherited["num_classes"] = saved.config.num_classes
        inherited["problem_type"] = saved.config.problem_type
        inherited["code_book"] = saved.config.code_book

    model = type(saved)(MixedRadixConfig(**inherited | settings))
    _share_encoder(model, saved)
    model.set_loss_weights(loss_weights)
    if keeps_labels and len(saved.removed_ids):
        model.remove_labels(saved.removed_ids.tolist())
    model.choose_batch_norm()
    return model.train(saved.training)


def _check_head_is_replaceable(model: MixedRadixNetwork) -> None:
    if model.config.output_layer or hasattr(model, "peft_config"):
        raise ValueError("a converted model cannot take a new head, nor can one under PEFT before merge_and_unload")
    if getattr(model.backbone.config, "digit_sizes", None):
        raise ValueError(
            "compressed n-grams cannot learn, so they take no new head; use the model saved before compress"
        )


def _share_encoder(model: MixedRadixNetwork, saved: MixedRadixNetwork) -> None:
    """Give `model` the backbone, dense layers and origin of `saved`, and move its new modules to that backbone."""
    model.backbone = saved.backbone
    if model.config.dense_layers:
        model.dense = saved.dense
    model.name_or_path = saved.name_or_path
    model.source_options = saved.source_options
    model.source_snapshot = saved.source_snapshot
    model.processing_class = saved.processing_class

    model.classifier.to(saved.backbone.device, saved.backbone.dtype)
    if model.config.ngrams:
        model.beside.to(saved.backbone.device, saved.backbone.dtype)
