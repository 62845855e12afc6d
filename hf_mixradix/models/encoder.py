"""The part of a model that comes before its head: from inputs to features."""

from typing import Any, ClassVar, Self, cast

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from ..backbones import inspection, pooling
from ..backbones.batch_norm import batch_norms
from ..backbones.batches import Batch
from ..backbones.embedding_steps import with_prompt
from ..backbones.inspection import BackboneOutput
from ..backbones.int8 import bert_layers
from ..backbones.int8_weights import store_in_int8
from ..backbones.ngrams.hybrid import TokenNgrams
from ..backbones.ngrams.model import NgramModel
from ..backbones.ngrams.table import NgramTable
from .config import MixedRadixConfig
from .output_layer import remove_output_layer
from .token_embedding import DigitEmbedding, add_digit_embedding, remove_embedding
from .wrappers import unwrapped


class Encoder(PreTrainedModel):
    """A backbone, followed by pooling, any dense layers and, with `ngrams=True`, hybrid n-gram features."""

    config: MixedRadixConfig
    modality: ClassVar[str] = "text"
    fixed_pooling: ClassVar[str | None] = None
    """The pooling of a task that allows only one."""

    backbone: PreTrainedModel
    dense: nn.Sequential
    """Exists only if the config has `dense_layers`."""
    beside: nn.ModuleDict
    """Holds the `ngrams` module, if there is one. This name is a prefix of saved tensors' names, so it must stay."""
    input_names: tuple[str, ...]
    """The backbone's arguments, and `features`."""
    needs_position_ids: bool
    """Whether left padding would change the features unless `position_ids` are computed from the mask."""

    def _attach_backbone(self, root: PreTrainedModel) -> nn.Linear | None:
        """Set `backbone`, and the config's pooling and width. Return the output layer, if the head replaces one."""
        config = self.config
        output_layer = None
        if config.output_layer:
            if config.vocabulary or config.embedding_reads_head:
                remove_embedding(root, config.output_layer, config.embedding_scale)
            output_layer = remove_output_layer(root, config.output_layer)
            self.backbone = root
            config.hidden_size = output_layer.in_features
            config.pooling = self.fixed_pooling
        else:
            self.backbone = cast(PreTrainedModel, inspection.encoder_of(root, self.modality))
            self._choose_pooling_and_width(root.config)
        if config.embedding_digit_sizes is not None:
            add_digit_embedding(self.backbone, config.embedding_digit_sizes, config.embedding_scale)
        if config.int8_layers:
            store_in_int8(cast(nn.Module, self.backbone.encoder))

        names = inspection.input_names(self.backbone)
        self.main_input_name = next((name for name in names if name in inspection.INPUT_RANKS), "input_ids")
        self.input_names = (*names, "features")
        self.needs_position_ids = "position_ids" in names and inspection.is_causal(self.backbone)
        return output_layer

    def _choose_pooling_and_width(self, root_config: PreTrainedConfig) -> None:
        """Fill in the config's `pooling` and `hidden_size`, running the backbone once if either is unknown."""
        config = self.config
        if self.fixed_pooling:
            config.pooling = self.fixed_pooling
        if isinstance(self.backbone, NgramModel):
            config.pooling = pooling.whole_text_pooling(config.pooling)
        if config.dense_layers:
            config.hidden_size = config.dense_layers[-1]["out_features"]
        if config.pooling is not None and config.hidden_size is not None:
            return

        _, output = inspection.probe(self.backbone)
        if not config.pooling:
            config.pooling = pooling.default_pooling(self.backbone, output)
        if not config.hidden_size:
            backbone_config = getattr(self.backbone, "config", root_config)  # A tower may be a bare `nn.Module`.
            config.hidden_size = pooling.feature_width(backbone_config, output, config.pooling)

    def _attach_ngrams(self, device: torch.device, dtype: torch.dtype) -> None:
        config = self.config
        reads_text = self.main_input_name == "input_ids" and self.modality == "text"
        if not reads_text or self.is_per_position or config.output_layer or isinstance(self.backbone, NgramModel):
            raise ValueError("ngrams=True is for a new head that labels whole texts, on a backbone other than n-grams")
        ngrams = TokenNgrams(cast(int, config.hidden_size), **config.ngram_options)
        ngrams.to(device, dtype).train(self.backbone.training)
        config.ngram_sizes = ngrams.sizes
        self.beside = nn.ModuleDict({"classifier": ngrams})  # PEFT trains and saves every module of this name.

    @property
    def ngrams(self) -> TokenNgrams | None:
        """With `ngrams=True`, the module that makes the hybrid features, or the copy that PEFT trains in its place."""
        if not self.config.ngrams:
            return None
        return unwrapped(self.beside["classifier"], TokenNgrams.character_ids)

    @property
    def ngram_table(self) -> NgramTable | None:
        """The n-gram embeddings, whether they are the backbone or part of the hybrid features."""
        if isinstance(self.backbone, NgramModel):
            return self.backbone.table
        ngrams = self.ngrams
        return None if ngrams is None else ngrams.table

    @property
    def is_per_position(self) -> bool:
        """Whether the model predicts a label at each position, and not one for the whole input."""
        return self.config.pooling == "none"

    @property
    def _uses_pooler(self) -> bool:
        return self.config.pooling == "pooler" or bool(self.config.output_layer)

    def encoder_modules(self) -> list[nn.Module]:
        """Return the modules whose tensors decide the features, and their parents."""
        uses_pooler = self._uses_pooler
        modules: list[nn.Module] = [self]
        for name, module in self.backbone.named_modules():
            if uses_pooler or "pooler" not in name.split("."):  # A checkpoint may lack an unused one.
                modules.append(module)
        if self.config.dense_layers:
            modules += self.dense.modules()
        if self.ngrams is not None:
            modules += [self.beside, *self.ngrams.modules()]
        return modules

    def layer_modules(self) -> list[nn.Module]:
        """Return the modules of the backbone's layers, and their parents, if they can run in int8; or else none."""
        layers = bert_layers(self.backbone)
        if layers is None or self.is_per_position or self._uses_pooler or self.config.prompt:
            return []
        return [*layers.modules(), self.backbone, self]

    def encode(self, inputs: Batch) -> tuple[Tensor, BackboneOutput | None]:
        """Return the features that the head takes, and the backbone's output, which is None if it was not run.

        The features are `[batch, hidden]`, or `[batch, positions, hidden]` if `is_per_position`.
        """
        inputs = {name: value for name, value in inputs.items() if value is not None}
        features, output = self.pooled(inputs)
        if self.config.ngrams:
            if "input_ids" not in inputs:
                raise ValueError(f"a model with ngrams=True needs input_ids, but got only {', '.join(inputs)}")
            features = self.beside["classifier"](features, inputs["input_ids"], inputs.get("attention_mask"))
        return features, output

    def pooled(self, inputs: Batch) -> tuple[Tensor, BackboneOutput | None]:
        """Like `encode`, but return the backbone's features alone, without the n-gram features."""
        if "features" in inputs:  # They were precomputed.
            return inputs["features"], None
        if self.config.output_layer:  # That layer is now an identity, so the logits are the features that it took.
            output = self.backbone(**inputs, return_dict=True)
            return output.logits, output

        inputs = self._completed_inputs(inputs)
        output = self.backbone(**inputs)
        features = self.pool(inputs, output)
        if features.shape[-1] != self.config.hidden_size:
            raise ValueError(
                f"the backbone gives features of width {features.shape[-1]}, but the head was built for "
                f"{self.config.hidden_size}; pass hidden_size={features.shape[-1]}"
            )
        return features, output

    def _completed_inputs(self, given: Batch) -> dict[str, Any]:
        """Return the backbone's keyword arguments: those given, with any prompt and the defaults that pooling needs."""
        inputs = dict(given)
        prompt = self.config.prompt
        if prompt:
            inputs = with_prompt(inputs, prompt["ids"], prompt["after"], inspection.max_length(self.backbone))
        if "use_cache" in self.input_names:
            inputs.setdefault("use_cache", False)
        mask = inputs.get("attention_mask")
        if self.needs_position_ids and mask is not None and mask.ndim == 2:
            inputs.setdefault("position_ids", (mask.long().cumsum(1) - 1).clamp_min(0))
        return inputs

    def pool(self, inputs: Batch, output: BackboneOutput) -> Tensor:
        """Return the features of the backbone's output: pooled, and through any dense layers."""
        method = cast(str, self.config.pooling)
        mask = None
        if method not in ("pooler", "none"):
            mask = self._pooling_mask(inputs, output)
        prompt = self.config.prompt
        skipped = 0
        if prompt and not prompt["pooled"]:
            skipped = prompt["after"] + len(prompt["ids"])
        features = pooling.pool(output, mask, method, skipped)
        return self.dense(features) if self.config.dense_layers else features

    def _pooling_mask(self, inputs: Batch, output: BackboneOutput) -> Tensor | None:
        """Return a `[batch, positions]` mask of the output's positions that are not padding, or None if unknown."""
        if self.config.pooling == "last" and "attention_mask" not in inputs and "input_ids" in inputs:
            pad_id = getattr(self.config.get_text_config(), "pad_token_id", None)
            if pad_id is not None:
                inputs = {**inputs, "attention_mask": inputs["input_ids"] != pad_id}
        return pooling.position_mask(self.backbone, inputs, pooling.hidden_states(output).shape[1])

    def backbone_inputs(self, batch: Batch) -> dict[str, Tensor]:
        """Return the entries of a batch that the backbone takes, on its device."""
        names = (name for name in batch if name in self.input_names and name != "labels")
        return {name: torch.as_tensor(batch[name], device=self.device) for name in names}

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if mode and self.config.freeze_batch_norm:
            for layer in batch_norms(self.backbone):
                layer.eval()
        return self

    def freeze_unused(self) -> None:
        """Freeze an unused pooler, and a compressed token table: DDP would wait for their gradients."""
        pooler = getattr(self.backbone, "pooler", None)
        if isinstance(pooler, nn.Module) and not self._uses_pooler:
            pooler.requires_grad_(False)
        for module in self.backbone.modules():
            if isinstance(module, DigitEmbedding):
                module.requires_grad_(False)
