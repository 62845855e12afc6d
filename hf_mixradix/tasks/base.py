"""The methods that every task class offers: loading, saving, pushing, and fitting the head to data."""

import copy
import logging
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from huggingface_hub import CommitInfo
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..fitting import compression, decisions, editing, finishing, placing, precomputing, recoding, rulings
from ..fitting.label_texts import LabelTexts
from ..heads.migrations import OLD_STATUS_SIZE
from ..hub.adapters import DESCRIPTION, SavedAdapter, check_all_loaded
from ..hub.base_sample import sample_base
from ..hub.files import HUB_OPTIONS
from ..hub.staging import destination, staged
from ..models import loading
from ..models.adapters import (
    check_description,
    describe_saved_heads,
    read_adapter_record,
    refuse_foreign_weights,
    save_config_with_adapters,
)
from ..models.checkpoint import STATUS, check_weight_files, has_old_status, saved_shapes
from ..models.config import MixedRadixConfig
from ..models.fitted_file import write_fitted
from ..models.network import MixedRadixNetwork
from ..models.saving import processor_to_save, push_saved, write_card, write_shim
from .conversion_report import ConversionReport

if TYPE_CHECKING:
    from peft import PeftConfig
    from transformers.modeling_utils import LoadStateDictConfig
    from transformers.utils.loading_report import LoadStateDictInfo

logger = logging.getLogger(__name__)

PUSH_OPTIONS = (
    "repo_id",
    "token",
    "private",
    "revision",
    "subfolder",
    "commit_message",
    "commit_description",
    "create_pr",
)
"""The keywords of `save_pretrained` that are about the upload."""


class MixedRadixModel(MixedRadixNetwork):
    """The base of the task classes."""

    conversion_report: ConversionReport
    """Only a result of `from_flat` has one."""

    # These are written as functions of a model, each in the module that does its work.
    with_new_head = loading.with_new_head
    place_labels = placing.place_labels
    precompute_features = precomputing.precompute_features
    blend_label_texts = finishing.blend_label_texts
    settle_beam = finishing.settle_beam
    calibrate = finishing.calibrate
    decide = decisions.decide
    add_labels = editing.add_labels
    remove_labels = editing.remove_labels
    update = editing.update
    rule = rulings.rule
    recode = recoding.recode
    compress = compression.compress

    def __init__(self, config: MixedRadixConfig, backbone: PreTrainedModel | None = None) -> None:
        super().__init__(config, backbone)
        # DataParallel makes shallow copies for each step, so they can keep things only in a shared container.
        self._label_text_slot: list[LabelTexts | None] = [None]

    @property
    def label_text_cache(self) -> LabelTexts | None:
        """See `LabelTexts.of`."""
        return self._label_text_slot[0]

    @label_text_cache.setter
    def label_text_cache(self, texts: LabelTexts | None) -> None:
        self._label_text_slot[0] = texts

    @property
    def device(self) -> torch.device:
        """The first parameter's device. A DataParallel replica, which has only buffers, gives theirs."""
        first = next(self.parameters(), None)
        return self.names_check.device if first is None else first.device

    @classmethod
    def from_pretrained(
        cls, pretrained_model_name_or_path: str | os.PathLike[str] | None, *args: Any, **kwargs: Any
    ) -> Any:
        """Load a saved mixed-radix model, a PEFT adapter of one, or a plain backbone that gets a new head.

        A trained stock classifier keeps its labels and scores, unless you give labels or ask for another head.

        Returns:
            The model, which is a `PeftModel` for an adapter. With `output_loading_info=True`, the loading info too.
        """
        return loading.load(cls, str(pretrained_model_name_or_path), *args, **kwargs)

    @staticmethod
    def _load_pretrained_model(  # type: ignore[override]
        model: "MixedRadixModel",
        state_dict: dict[str, Tensor] | None,
        checkpoint_files: list[str] | None,
        load_config: "LoadStateDictConfig",
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """Check the weight files' shapes before any tensor is allocated, and make room for an older `status`."""
        if checkpoint_files:
            if has_old_status(saved_shapes(checkpoint_files)):
                model.head.status = model.head.status.new_empty(OLD_STATUS_SIZE)
            if not load_config.is_quantized:
                check_weight_files(model, checkpoint_files)
        return PreTrainedModel._load_pretrained_model(model, state_dict, checkpoint_files, load_config, *args, **kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        """Notice PEFT, which has no hook: it replaces `classifier` by a wrapper, and sets `peft_config` when done."""
        if name == "classifier":
            self._on_classifier_set(value)
        elif name == "peft_config":
            self._on_adapters_added(value)
        super().__setattr__(name, value)

    def _on_classifier_set(self, classifier: nn.Module) -> None:
        base_sample = getattr(self, "base_sample", {})  # `__init__` sets the classifier first.
        describe_saved_heads(classifier, self.config, base_sample)

    def _on_adapters_added(self, peft_configs: dict[str, "PeftConfig"]) -> None:
        save_config_with_adapters(self, peft_configs)
        # Changed in place, since the hooks that `describe_saved_heads` registered hold this dict.
        self.base_sample.clear()
        self.base_sample.update(sample_base(self.backbone, peft_configs.values()))
        self.freeze_unused()
        self.register_load_state_dict_pre_hook(refuse_foreign_weights)

    def add_adapter(self, adapter_config: "PeftConfig", adapter_name: str | None = None) -> None:
        """As the stock method; a classification task also trains and saves the head, as under `get_peft_model`."""
        if getattr(adapter_config, "task_type", None) in ("SEQ_CLS", "TOKEN_CLS"):
            adapter_config = _also_saving_head(adapter_config)
        super().add_adapter(adapter_config, adapter_name)
        self.freeze_unused()

    def load_adapter(self, peft_model_id: str | None = None, *args: Any, **options: Any) -> "LoadStateDictInfo":
        """As the stock method, but an adapter that does not fit is an error."""
        if options.get("adapter_state_dict") is None:
            adapter = _read_adapter(str(peft_model_id), options.get("adapter_kwargs"))
            options.setdefault("peft_config", adapter.config)
            options["adapter_state_dict"] = adapter.weights

        # The stock loader runs none of the head's hooks, so the two tensors that need one are handled here.
        weights = dict(options["adapter_state_dict"])
        description = _swap_head_tensor(weights, f"classifier.{DESCRIPTION}", torch.zeros(1, dtype=torch.uint8))
        status = _swap_head_tensor(weights, STATUS, torch.zeros_like(self.head.status))
        options["adapter_state_dict"] = weights
        if description is not None:
            check_description(self.config, description)

        info = super().load_adapter(peft_model_id, *args, **options)
        check_all_loaded(info.missing_keys, info.unexpected_keys, peft_model_id)
        if status is not None:
            self.head.status = status.to(self.head.device)
            self.head.check_loaded(f"the adapter {peft_model_id}")
        if description is not None:
            read_adapter_record(self.head, description)
        return info

    def save_pretrained(
        self,
        save_directory: str | os.PathLike[str],
        is_main_process: bool = True,
        state_dict: dict[str, Tensor] | None = None,
        push_to_hub: bool = False,
        *args: Any,
        **kwargs: Any,
    ) -> CommitInfo | None:
        """Save the model, its card and any `processing_class`, all or nothing. Takes the stock method's arguments."""
        self.head.prepare_to_save()
        self._warn_of_lost_calibration()
        self.sync_config()
        folder = Path(save_directory)
        push_options = {name: kwargs.pop(name) for name in PUSH_OPTIONS if name in kwargs}
        # Under their original names, some backbones' weights are silently skipped when the Trainer resumes.
        kwargs["save_original_format"] = False
        if not self.should_save_on_this_rank(is_main_process):  # It may still hold shards that the first one gathers.
            super().save_pretrained(folder, is_main_process, state_dict, False, *args, **kwargs)
            return None

        processor = processor_to_save(self)
        with staged(folder) as staging:
            write_shim(type(self), self.config, staging)
            write_card(self, staging, str(destination(folder)))
            write_fitted(self, staging)
            if processor is not None:
                processor.save_pretrained(staging)
            super().save_pretrained(staging, is_main_process, state_dict, False, *args, **kwargs)
            files = os.listdir(staging)
        if not push_to_hub:
            return None
        push_options.setdefault("repo_id", folder.resolve().name)
        return push_saved(self, folder, files, **push_options)

    def _warn_of_lost_calibration(self) -> None:
        state = self.head.scorer.state
        if state.was_calibrated and self.calibration is None:
            logger.warning("The weights have changed since calibrate, so the model is saved without its thresholds.")
            state.was_calibrated = False  # So that it warns only once.

    def push_to_hub(self, repo_id: str, *, tags: list[str] | None = None, **options: Any) -> Any:
        """Upload the model, label names, card, and tokenizer or processor. Takes the stock keywords and `subfolder`."""
        unknown = options.keys() - {*PUSH_OPTIONS, "max_shard_size"}
        if unknown:
            raise TypeError(f"push_to_hub got unexpected keyword arguments: {', '.join(sorted(unknown))}")
        self.add_model_tags([] if tags is None else tags)
        with tempfile.TemporaryDirectory() as folder:
            return self.save_pretrained(folder, push_to_hub=True, repo_id=repo_id, **options)

    @classmethod
    def register_for_auto_class(cls, auto_class: object = None) -> None:
        """Do nothing: Transformers would copy this source file into every saved model."""

    @torch.compiler.disable
    def text_features(self, inputs: Mapping[str, Tensor], labels: Tensor) -> tuple[Tensor, Tensor]:
        return LabelTexts.of(self).for_step(self, inputs, labels)


def _also_saving_head(adapter_config: "PeftConfig") -> "PeftConfig":
    """Return a copy of the config, with the head among its `modules_to_save`."""
    modules = getattr(adapter_config, "modules_to_save", None)
    if modules is None:
        modules = []
    adapter_config = copy.copy(adapter_config)
    vars(adapter_config)["modules_to_save"] = sorted({*modules, "classifier"})  # Only subclasses declare it.
    return adapter_config


def _read_adapter(source: str, adapter_kwargs: Mapping[str, Any] | None) -> SavedAdapter:
    given = {} if adapter_kwargs is None else adapter_kwargs
    return SavedAdapter(source, **{name: given.get(name) for name in HUB_OPTIONS})


def _swap_head_tensor(weights: dict[str, Tensor], suffix: str, placeholder: Tensor) -> Tensor | None:
    """Return the head's tensor whose name ends in `suffix`, if any, and leave a placeholder of the expected shape."""
    for name, tensor in weights.items():
        # A hybrid model's n-gram module is named `beside.classifier`.
        if name.endswith(suffix) and ".beside." not in name:
            weights[name] = placeholder
            return tensor
    return None
