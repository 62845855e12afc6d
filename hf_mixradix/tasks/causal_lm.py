"""A causal language model whose own output layer has become a tree's label rows."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, GenerationMixin, PreTrainedModel

from ..heads.labels import IGNORED
from ..models.config import MixedRadixConfig
from ..models.output_layer import output_layer_settings
from .base import MixedRadixModel
from .generation import generate, raw_logits
from .language_checks import check_language_model, no_loss, routes_to_experts


class _Shifted(NamedTuple):
    """Labels that already name each position's next token."""

    ids: Tensor


class MixedRadixForCausalLM(MixedRadixModel, GenerationMixin):
    """The backbone is the whole stock model, less its output layer. Exact scores equal the stock model's."""

    auto_model = AutoModelForCausalLM
    task = "text-generation"
    fixed_pooling = "none"

    def __init__(self, config: MixedRadixConfig, backbone: PreTrainedModel | None = None) -> None:
        if config.output_layer is None:
            raise ValueError("build a MixedRadixForCausalLM with from_pretrained, from_backbone or from_flat")
        super().__init__(config, backbone)
        self.generation_config = self.backbone.generation_config
        # The head computes the tokens' loss, so the backbone's own is only what it adds to that.
        self.backbone.loss_function = no_loss
        ties = type(self.backbone)._tied_weights_keys or {}
        if config.tied_embedding and (bias := ties.get(f"{config.output_layer}.bias")):  # BERT's has a second name.
            self._tied_weights_keys = {**self._tied_weights_keys, "classifier.scorer.rows.bias": f"backbone.{bias}"}
            self.all_tied_weights_keys = self.get_expanded_tied_weights_keys(all_submodels=True)
            self.tie_weights(recompute_mapping=False)

    @classmethod
    def prepare_backbone(cls, model: PreTrainedModel, settings: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
        if not model.can_generate() or model.config.is_encoder_decoder:
            raise ValueError(
                f"{type(model).__name__} is not a causal language model; load it with AutoModelForCausalLM"
            )
        implied = output_layer_settings(model)
        check_language_model(model, implied["output_layer"])
        return model, implied

    def __setattr__(self, name: str, value: Any) -> None:
        """Refuse what is meant for the stock output layer, and would reach nothing."""
        layer = str(self.config.output_layer).rpartition(".")[2] if "config" in vars(self) else None
        if name == layer:
            self.set_output_embeddings(value)
        for adapter in value.values() if name == "peft_config" else ():
            ties = any(getattr(adapter, each, None) for each in ("trainable_token_indices", "ensure_weight_tying"))
            if layer in (getattr(adapter, "modules_to_save", None) or ()) or (ties and self.config.tied_embedding):
                raise ValueError(
                    f"this PEFT config adapts {layer} or an embedding tied to it, but the head has taken that layer's "
                    "place; use modules_to_save=['classifier'], or train to_flat(model) and convert the merged result"
                )
        super().__setattr__(name, value)

    def targets(self, labels: Any) -> Any:
        if isinstance(labels, _Shifted):
            return labels.ids
        return None if labels is None else F.pad(torch.as_tensor(labels)[..., 1:], (0, 1), value=IGNORED)

    def examples(self, batch: Mapping[str, Any], ngrams: bool = True) -> tuple[Tensor, Tensor | None]:
        # Every position is a query that search must answer, whether or not it has a label.
        features, _ = super().examples({name: batch[name] for name in batch if name != "labels"})
        return features, torch.zeros(len(features), dtype=torch.long)

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        cache: Any = None,
        use_cache: bool | None = None,
        labels: Tensor | None = None,
        top_k: int | None = None,
        logits_to_keep: int | Tensor = 0,
        token_type_ids: Tensor | None = None,
        generation_scores: str | int | None = None,
        **kwargs: Any,
    ) -> Any:
        """Return a `MixedRadixOutput`. Other keywords go to the backbone.

        Args:
            generation_scores: Set by `generate`, for raw logits: of `all` tokens, or of this many best ones. The
                output is then the stock model's own.
            **kwargs: Also the stock loss's `ignore_index`, and its `shift_labels`: each position's next token.
        """
        # Named parameters would make the stock Trainer wait for a second kind of label.
        shift_labels, ignored = kwargs.pop("shift_labels", None), kwargs.pop("ignore_index", IGNORED)
        if ignored != IGNORED:
            labels, shift_labels = (
                ids if ids is None else ids.masked_fill(ids == ignored, IGNORED) for ids in (labels, shift_labels)
            )
        inputs = {
            "input_ids": input_ids,
            "attention_mask": attention_mask,
            "position_ids": position_ids,
            "inputs_embeds": inputs_embeds,
            "token_type_ids": token_type_ids,
            "cache": cache,
            "use_cache": use_cache,
            "logits_to_keep": logits_to_keep if "logits_to_keep" in self.input_names else None,
        } | kwargs
        if generation_scores is not None:
            inputs.pop("return_dict", None)
            features, output = self.encode(inputs)
            return type(output)(**{**output, "logits": raw_logits(self.head.tree, features, generation_scores)})
        if labels is not None and routes_to_experts(self.backbone, inputs.get("output_router_logits")):
            inputs["labels"] = labels
        return self.run(inputs, labels if labels is None or shift_labels is None else _Shifted(shift_labels), top_k)

    @staticmethod
    def passed_on(output: Any) -> dict[str, Any]:
        routing = {name: getattr(output, name, None) for name in ("aux_loss", "router_logits")}
        return MixedRadixModel.passed_on(output) | routing

    def generate(self, *args: Any, generation_scores: str | None = None, **kwargs: Any) -> Any:
        """Run the stock model's own `generate`, which searches wherever only the best tokens decide.

        Args:
            generation_scores: `all` scores the whole vocabulary whatever the settings.
        """
        if "logits_to_keep" not in self.input_names:  # A model that this one assists goes by `forward`'s signature.
            kwargs.pop("logits_to_keep", None)
        return generate(self, generation_scores, *args, **kwargs)

    def prepare_inputs_for_generation(self, *args: Any, **kwargs: Any) -> Any:
        return self.backbone.prepare_inputs_for_generation(*args, **kwargs)

    def get_output_embeddings(self) -> nn.Module:
        return self.head.tree.rows

    def set_output_embeddings(self, new_embeddings: nn.Module) -> None:
        raise ValueError(
            "a tree's output layer cannot be replaced, as sampling with an assistant_tokenizer does to its "
            "assistant_model; use to_flat(model) for that"
        )

    def resize_token_embeddings(self, *args: Any, **kwargs: Any) -> nn.Embedding:
        raise ValueError(
            "a tree's vocabulary is fixed; resize the stock model (to_flat gives it back), then convert it"
        )
