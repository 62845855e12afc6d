"""The part of a model that comes before its head: from inputs to features."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self, cast

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..backbones import inspection, pooling
from ..backbones.batch_norm import batch_norms
from ..backbones.embedding_steps import with_prompt
from ..backbones.ngrams.hybrid import TokenNgrams
from ..backbones.ngrams.model import NgramModel
from ..backbones.ngrams.table import NgramTable
from .config import MixedRadixConfig
from .output_layer import remove_output_layer


class Encoder(PreTrainedModel):
    """A backbone, its pooling, any dense layers, and any n-grams beside it."""

    config: MixedRadixConfig
    modality: ClassVar[str] = "text"
    fixed_pooling: ClassVar[str | None] = None
    backbone: PreTrainedModel
    dense: nn.Sequential
    beside: nn.ModuleDict
    input_names: tuple[str, ...]
    counts_positions: bool

    def _attach_backbone(self, root: PreTrainedModel) -> nn.Linear | None:
        """Set `backbone`, and settle the pooling and width. Return the output layer, if one is taken over."""
        config, layer = self.config, None
        if config.output_layer:
            layer = remove_output_layer(root, config.output_layer)
            self.backbone = root
            config.hidden_size, config.pooling = layer.in_features, self.fixed_pooling
        else:
            self.backbone = cast(PreTrainedModel, inspection.encoder_of(root, self.modality))
            config.pooling = self.fixed_pooling or config.pooling
            if isinstance(self.backbone, NgramModel):
                config.pooling = pooling.whole_text_pooling(config.pooling)
            if config.dense_layers:
                config.hidden_size = config.dense_layers[-1]["out_features"]
            if config.pooling is None or config.hidden_size is None:
                _, output = inspection.probe(self.backbone)
                config.pooling = config.pooling or pooling.default_pooling(self.backbone, output)
                sizes = getattr(self.backbone, "config", root.config)
                config.hidden_size = config.hidden_size or pooling.feature_width(sizes, output, config.pooling)
        self.input_names = inspection.input_names(self.backbone)
        self.main_input_name = next((name for name in self.input_names if name in inspection.INPUT_RANKS), "input_ids")
        self.input_names += ("features",)
        self.counts_positions = "position_ids" in self.input_names and inspection.is_causal(self.backbone)
        return layer

    def _attach_ngrams(self, device: torch.device, dtype: torch.dtype) -> None:
        config, reads_text = self.config, self.main_input_name == "input_ids" and self.modality == "text"
        if not reads_text or self.is_per_position or config.output_layer or isinstance(self.backbone, NgramModel):
            raise ValueError("ngrams=True is for a new head that labels whole texts, on a backbone other than n-grams")
        ngrams = TokenNgrams(cast(int, config.hidden_size), **config.ngram_options)
        config.ngram_sizes = ngrams.sizes
        # PEFT trains and saves every module of this name.
        self.beside = nn.ModuleDict({"classifier": ngrams.to(device, dtype).train(self.backbone.training)})

    @property
    def ngrams(self) -> TokenNgrams | None:
        """With `ngrams=True`, the part in use that reads them."""
        return cast(Any, self.beside["classifier"])._characters.__self__ if self.config.ngrams else None

    @property
    def ngram_table(self) -> NgramTable | None:
        """The n-grams that the model reads, as its backbone or with it."""
        if isinstance(self.backbone, NgramModel):
            return self.backbone.table
        return None if self.ngrams is None else self.ngrams.table

    def encoder_modules(self) -> list[nn.Module]:
        """Return the modules whose tensors decide the features, and those that hold them."""
        is_pooler_used = self.config.pooling == "pooler" or self.config.output_layer
        modules: list[nn.Module] = [self]
        for name, module in self.backbone.named_modules():
            if is_pooler_used or "pooler" not in name.split("."):  # A checkpoint may lack an unused one.
                modules.append(module)
        if self.config.dense_layers:
            modules += self.dense.modules()
        if self.ngrams is not None:
            modules += [self.beside, *self.ngrams.modules()]
        return modules

    @property
    def is_per_position(self) -> bool:
        return self.config.pooling == "none"

    def encode(self, inputs: Mapping[str, Any]) -> tuple[Tensor, inspection.BackboneOutput | None]:
        """Return the features that the head reads, and the backbone's own output."""
        inputs = {name: value for name, value in inputs.items() if value is not None}
        features, output = self.pooled(inputs)
        if self.config.ngrams:
            if "input_ids" not in inputs:
                raise ValueError(f"a model with ngrams=True needs input_ids, but got only {', '.join(inputs)}")
            features = self.beside["classifier"](features, inputs["input_ids"], inputs.get("attention_mask"))
        return features, output

    def pooled(self, inputs: Mapping[str, Any]) -> tuple[Tensor, inspection.BackboneOutput | None]:
        """Do `encode`, without any n-grams beside the backbone."""
        inputs = dict(inputs)
        if "features" in inputs:
            return inputs["features"], None
        if self.config.output_layer:
            output = self.backbone(**inputs, return_dict=True)
            return output.logits, output
        if prompt := self.config.prompt:
            inputs = with_prompt(inputs, prompt["ids"], prompt["after"], inspection.max_length(self.backbone))
        if "use_cache" in self.input_names:
            inputs.setdefault("use_cache", False)
        mask = inputs.get("attention_mask")
        if self.counts_positions and mask is not None and mask.ndim == 2:
            inputs.setdefault("position_ids", (mask.long().cumsum(1) - 1).clamp_min(0))
        output = self.backbone(**inputs)
        method, mask = cast(str, self.config.pooling), None
        if method not in ("pooler", "none"):
            pad = getattr(self.config.get_text_config(), "pad_token_id", None)
            if "attention_mask" not in inputs and "input_ids" in inputs and method == "last" and pad is not None:
                inputs["attention_mask"] = inputs["input_ids"] != pad
            mask = pooling.position_mask(self.backbone, inputs, pooling.hidden_states(output).shape[1])
        skipped = prompt["after"] + len(prompt["ids"]) if prompt and not prompt["pooled"] else 0
        features = pooling.pool(output, mask, method, skipped)
        features = self.dense(features) if self.config.dense_layers else features
        if features.shape[-1] != self.config.hidden_size:
            raise ValueError(
                f"the backbone gives features of width {features.shape[-1]}, but the head was built for "
                f"{self.config.hidden_size}; pass hidden_size={features.shape[-1]}"
            )
        return features, output

    def backbone_inputs(self, batch: Mapping[str, Any]) -> dict[str, Tensor]:
        """Return the entries of a batch that the backbone reads, on its device."""
        names = (name for name in batch if name in self.input_names and name != "labels")
        return {name: torch.as_tensor(batch[name], device=self.device) for name in names}

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for layer in batch_norms(self.backbone) if mode and self.config.freeze_batch_norm else ():
            layer.eval()
        return self

    def freeze_unused(self) -> None:
        """Freeze a pooler that nothing reads: DDP would wait for its gradient."""
        pooler = getattr(self.backbone, "pooler", None)
        if isinstance(pooler, nn.Module) and self.config.pooling != "pooler" and not self.config.output_layer:
            pooler.requires_grad_(False)
