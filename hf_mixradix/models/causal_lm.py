"""A causal language model whose own output layer has become a tree's label rows."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, GenerationMixin, PreTrainedModel

from ..heads.labels import IGNORED
from ..heads.tree.policy import Method
from .base import MixedRadixModel
from .config import MixedRadixConfig
from .network import MixedRadixOutput
from .output_layer import check_logits_come_from, output_layer_settings

RESHAPING = (
    transformers.TemperatureLogitsWarper,
    transformers.TopKLogitsWarper,
    transformers.TopPLogitsWarper,
    transformers.MinPLogitsWarper,
    transformers.MinLengthLogitsProcessor,
    transformers.MinNewTokensLengthLogitsProcessor,
    transformers.LogitNormalization,
)
"""Logits processors that can bring no token into play that search would have left out."""
SPARE_TOKENS = 3
"""Searched beyond those needed, since rounding to the model's dtype may reorder near ties."""


def _tokens_in_play(settings: Any, processors: Any) -> str | int:
    """Return how many of the best tokens decide a step of `generate`, or `all`."""
    reports = settings.return_dict_in_generate and (settings.output_scores or settings.output_logits)
    best = settings.top_k if settings.do_sample else 1
    if reports or (settings.num_beams or 1) > 1 or not best or any(type(step) not in RESHAPING for step in processors):
        return "all"
    # A minimum length takes the end tokens out first.
    ends = sum(step.eos_token_id.numel() for step in processors if hasattr(step, "eos_token_id"))
    return int(best + ends + SPARE_TOKENS)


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

    @classmethod
    def prepare_backbone(cls, model: PreTrainedModel, settings: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
        if not model.can_generate() or model.config.is_encoder_decoder:
            raise ValueError(
                f"{type(model).__name__} is not a causal language model; load it with AutoModelForCausalLM"
            )
        implied = output_layer_settings(model)
        ids = torch.arange(1, 9, device=model.device)[None] % implied["num_labels"]
        check_logits_come_from(model, implied["output_layer"], {"input_ids": ids})
        return model, implied

    def targets(self, labels: Any) -> Any:
        return None if labels is None else F.pad(torch.as_tensor(labels)[..., 1:], (0, 1), value=IGNORED)

    def examples(self, batch: Mapping[str, Any]) -> tuple[Tensor, Tensor | None]:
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
            generation_scores: Set by `generate`, for raw logits: of `all` tokens, or of this many best ones.
        """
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
        if generation_scores is None:
            return self.run(inputs, labels, top_k)
        inputs.pop("return_dict", None)
        features, output = self.encode(inputs)
        logits = self._raw_logits(features, generation_scores)
        return MixedRadixOutput(logits=logits, **self.passed_on(output))

    @torch.no_grad()
    def _raw_logits(self, features: Tensor, wanted: str | int) -> Tensor:
        """Return the output layer's `[..., vocabulary]` logits; all but the `wanted` best may be -inf."""
        tree, vocabulary = self.head.tree, self.head.num_labels
        features = features.to(tree.dtype)
        if isinstance(wanted, str) or wanted > vocabulary or tree.method(wanted) is Method.EXACT:
            return tree.rows(features)
        flat = features.flatten(0, -2)
        best = tree.topk(flat, wanted, scan=True).labels
        exact = torch.baddbmm(tree.rows.bias[best].unsqueeze(2), tree.rows.read(best), flat.unsqueeze(2))
        logits = torch.full((len(flat), vocabulary), -torch.inf, device=flat.device)
        return logits.scatter_(1, best, exact.squeeze(2).float()).view(*features.shape[:-1], vocabulary)

    def prepare_inputs_for_generation(self, input_ids: Any, inputs_embeds: Any = None, **kwargs: Any) -> Any:
        scores = kwargs.pop("generation_scores", "all")
        inputs = self.backbone.prepare_inputs_for_generation(input_ids, inputs_embeds=inputs_embeds, **kwargs)
        return {**inputs, "generation_scores": scores}

    def _get_logits_processor(self, generation_config: Any, *args: Any, **kwargs: Any) -> Any:
        processors = super()._get_logits_processor(generation_config, *args, **kwargs)  # type: ignore[misc]
        if (model_kwargs := kwargs.get("model_kwargs")) is not None:
            model_kwargs.setdefault("generation_scores", _tokens_in_play(generation_config, processors))
        return processors

    def _supports_default_dynamic_cache(self) -> bool:  # type: ignore[override]
        return self.backbone._supports_default_dynamic_cache()

    def resize_token_embeddings(self, *args: Any, **kwargs: Any) -> nn.Embedding:
        raise ValueError(
            "a tree's vocabulary is fixed; resize the stock model (to_flat gives it back), then convert it"
        )
