"""A causal language model whose own output layer has become a tree's label rows."""

import contextlib
import copy
import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, Self, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, Cache, GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.utils import ModelOutput

from ..backbones.batches import Batch
from ..backbones.inspection import BackboneOutput
from ..fitting.vocabulary import add_tokens, check_untrained
from ..heads.labels import IGNORED
from ..models.config import MixedRadixConfig
from ..models.keywords import split_options
from ..models.output_layer import digit_vocabulary_settings, output_layer_settings
from ..models.token_embedding import UnallocatedTables, embedding_scale, second_bias_name
from .base import MixedRadixModel
from .generation import StockLanguageModel, TokensToScore, generate, raw_logits
from .language_checks import check_language_model, no_loss, routes_to_experts
from .next_tokens import next_tokens, rank_unseen

if TYPE_CHECKING:
    from peft import PeftConfig


class _ShiftedLabels(NamedTuple):
    """Marks labels that already name each position's next token, so that `targets` does not shift them again."""

    ids: Tensor


class MixedRadixForCausalLM(MixedRadixModel, GenerationMixin):
    """The backbone is the whole stock model, less its output layer. Exact scores equal the stock model's."""

    auto_model = AutoModelForCausalLM
    task = "text-generation"
    fixed_pooling = "none"

    next_tokens = next_tokens

    def __init__(self, config: MixedRadixConfig, backbone: PreTrainedModel | None = None) -> None:
        if config.output_layer is None:
            raise ValueError("build a MixedRadixForCausalLM with from_pretrained, from_backbone or from_flat")
        super().__init__(config, backbone)
        self.generation_config = self.backbone.generation_config
        # The head computes the tokens' loss, so the backbone's own is only what it adds to that.
        self.backbone.loss_function = no_loss
        if config.tied_embedding:
            self._tie_output_bias()

    def _tie_output_bias(self) -> None:
        """Keep the tie of an output bias that has a second name in the stock model, as BERT's has."""
        other_name = second_bias_name(self.backbone, str(self.config.output_layer))
        if other_name is None:
            return
        self._tied_weights_keys = {**self._tied_weights_keys, "classifier.scorer.rows.bias": f"backbone.{other_name}"}
        self.all_tied_weights_keys = self.get_expanded_tied_weights_keys(all_submodels=True)
        self.tie_weights(recompute_mapping=False)

    @classmethod
    def from_config(cls, config: PreTrainedConfig, **options: Any) -> Self:
        """Build an untrained model from a stock config. With `vocabulary="digits"`, no flat table is allocated.

        Args:
            **options: Those of `from_backbone`, and of `AutoModelForCausalLM.from_config`.
        """
        settings, loss_weights, stock_options = split_options(options)
        if not isinstance(config, PreTrainedConfig) or isinstance(config, MixedRadixConfig):
            raise ValueError(f"config is a {type(config).__name__}, but must be a stock model's, such as a GPT2Config")
        config = copy.deepcopy(config)  # The model changes its own, as when tokens are added.
        num_tokens = config.get_text_config().vocab_size
        with UnallocatedTables(num_tokens) if settings.get("vocabulary") else contextlib.nullcontext():
            stock = AutoModelForCausalLM.from_config(config, **stock_options)
        return cls.from_backbone(stock, **settings, **loss_weights)

    @classmethod
    def prepare_backbone(
        cls, model: PreTrainedModel, settings: Mapping[str, Any]
    ) -> tuple[PreTrainedModel, dict[str, Any]]:
        if not model.can_generate() or model.config.is_encoder_decoder:
            raise ValueError(
                f"{type(model).__name__} is not a causal language model; load it with AutoModelForCausalLM"
            )
        if settings.get("vocabulary"):  # There are no stock scores to reproduce.
            check_untrained(model)
            return model, digit_vocabulary_settings(model) | {"embedding_scale": embedding_scale(model)}
        implied = output_layer_settings(model)
        check_language_model(model, implied["output_layer"])
        return model, implied

    def __setattr__(self, name: str, value: Any) -> None:
        """Refuse what is meant for the stock output layer, and would reach nothing."""
        if name == self._stock_output_name():
            self.set_output_embeddings(value)
        if name == "peft_config":
            for peft_config in value.values():
                self._check_adapter_spares_output_layer(peft_config)
        super().__setattr__(name, value)

    def _stock_output_name(self) -> str | None:
        """Return the attribute that held the stock output layer, such as `lm_head`; None until there is a config."""
        if "config" not in vars(self):
            return None
        return str(self.config.output_layer).rpartition(".")[2]

    def _check_adapter_spares_output_layer(self, peft_config: "PeftConfig") -> None:
        layer = self._stock_output_name()
        modules_to_save = getattr(peft_config, "modules_to_save", None)
        saves_layer = modules_to_save is not None and layer in modules_to_save
        if self.config.vocabulary and "classifier" in (modules_to_save or ()):
            raise ValueError(
                "this PEFT config trains a copy of the head, but the input embedding reads the head's own table of "
                "digits; leave 'classifier' out of modules_to_save, or train without PEFT"
            )
        tying_options = ("trainable_token_indices", "ensure_weight_tying")
        adapts_tied_weights = any(getattr(peft_config, option, None) for option in tying_options)
        if saves_layer or (adapts_tied_weights and self.config.tied_embedding):
            raise ValueError(
                f"this PEFT config adapts {layer} or an embedding tied to it, but the head has taken that layer's "
                "place; use modules_to_save=['classifier'], or train to_flat(model) and convert the merged result"
            )

    def targets(self, labels: object) -> Tensor | None:
        """Return each position's next token, for `[batch, length]` labels or soft ones. The last has none."""
        if labels is None:
            return None
        if isinstance(labels, _ShiftedLabels):
            return labels.ids
        given = torch.as_tensor(labels)
        if given.is_floating_point() and given.ndim == 3:
            return F.pad(given[:, 1:], (0, 0, 0, 1), value=IGNORED)
        return F.pad(given[..., 1:], (0, 1), value=IGNORED)

    def examples(self, batch: Batch, ngrams: bool = True) -> tuple[Tensor, Tensor | None]:
        """Return every position's features, with dummy labels: search must serve a position that has no label too."""
        features, _ = super().examples({name: batch[name] for name in batch if name != "labels"})
        return features, torch.zeros(len(features), dtype=torch.long)

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        cache: Cache | None = None,
        use_cache: bool | None = None,
        labels: Tensor | None = None,
        top_k: int | None = None,
        logits_to_keep: int | Tensor = 0,
        token_type_ids: Tensor | None = None,
        generation_scores: TokensToScore | None = None,
        exclude_seen: bool = False,
        **kwargs: Any,
    ) -> ModelOutput | tuple[object, ...]:
        """Return a `MixedRadixOutput`. Other keywords go to the backbone.

        Args:
            generation_scores: Set by `generate`, for raw logits: of `all` tokens, or of this many best ones. The
                output is then the stock model's own.
            exclude_seen: With `top_k` and `labels`, rank only the positions that have a label, and leave out the tokens
                up to each. The loss stays that among all tokens.
            **kwargs: Also the stock loss's `ignore_index`, and its `shift_labels`: each position's next token.
        """
        # Named parameters would make the stock Trainer wait for a second kind of label.
        shift_labels = kwargs.pop("shift_labels", None)
        ignore_index = kwargs.pop("ignore_index", IGNORED)
        labels = _with_usual_ignore_index(labels, ignore_index)
        shift_labels = _with_usual_ignore_index(shift_labels, ignore_index)
        inputs = {
            "input_ids": input_ids,
            "attention_mask": attention_mask,
            "position_ids": position_ids,
            "inputs_embeds": inputs_embeds,
            "token_type_ids": token_type_ids,
            "cache": cache,
            "use_cache": use_cache,
            "logits_to_keep": logits_to_keep if "logits_to_keep" in self.input_names else None,
            **kwargs,
        }
        if generation_scores is not None:
            return self._generation_step(inputs, generation_scores)
        if labels is None and not exclude_seen:
            return self.run(inputs, None, top_k)
        if routes_to_experts(self.backbone, kwargs.get("output_router_logits")):
            inputs["labels"] = labels  # The backbone computes a loss only if it is given labels.
        given = labels if shift_labels is None else _ShiftedLabels(shift_labels)
        if not exclude_seen:
            return self.run(inputs, given, top_k)
        targets = self.targets(given)
        if input_ids is None or targets is None or top_k is None:
            raise ValueError("exclude_seen needs input_ids, labels and top_k; to predict, call next_tokens")
        rank = functools.partial(
            rank_unseen, self.head, input_ids=input_ids, mask=attention_mask, targets=targets, k=top_k
        )
        return self.run(inputs, given, top_k, rank)

    def _generation_step(self, inputs: dict[str, Any], tokens_to_score: TokensToScore) -> ModelOutput:
        """Return the stock model's own kind of output, which its `generate` expects, with the head's raw logits."""
        inputs.pop("return_dict", None)
        features, output = self.encode(inputs)
        assert isinstance(output, ModelOutput)
        logits = raw_logits(self.head.tree, features, tokens_to_score)
        return type(output)(**{**output, "logits": logits})

    @staticmethod
    def passed_on(output: BackboneOutput | None) -> dict[str, Any]:
        """Also pass on the router outputs of a mixture of experts."""
        router_outputs = {name: getattr(output, name, None) for name in ("aux_loss", "router_logits")}
        return MixedRadixModel.passed_on(output) | router_outputs

    def generate(self, *args: Any, generation_scores: str | None = None, **kwargs: Any) -> Any:
        """Run the stock model's own `generate`, which searches wherever only the best tokens decide.

        Args:
            generation_scores: `all` scores the whole vocabulary whatever the settings.
        """
        # A model that this one assists passes whatever `forward` names, which the backbone may not take.
        if "logits_to_keep" not in self.input_names:
            kwargs.pop("logits_to_keep", None)
        return generate(self, generation_scores, *args, **kwargs)

    def prepare_inputs_for_generation(self, *args: Any, **kwargs: Any) -> Any:
        return cast(StockLanguageModel, self.backbone).prepare_inputs_for_generation(*args, **kwargs)

    def get_output_embeddings(self) -> nn.Module:
        return self.head.tree.rows

    def set_output_embeddings(self, new_embeddings: nn.Module) -> NoReturn:
        raise ValueError(
            "a tree's output layer cannot be replaced, as sampling with an assistant_tokenizer does to its "
            "assistant_model; use to_flat(model) for that"
        )

    def resize_token_embeddings(
        self, new_num_tokens: int | None = None, pad_to_multiple_of: int | None = None, mean_resizing: bool = True
    ) -> nn.Embedding:
        """Add tokens to a vocabulary of digits. They are given codes by the next training set that holds them."""
        if not self.config.vocabulary:
            raise ValueError(
                "only vocabulary='digits' can grow. Resize the stock model, and then convert or compress it; "
                "to_flat gives the stock model back from one that is not compressed"
            )
        num_tokens = self.head.num_labels if new_num_tokens is None else new_num_tokens
        if pad_to_multiple_of:
            num_tokens += -num_tokens % pad_to_multiple_of
        add_tokens(self, num_tokens)
        return cast(nn.Embedding, self.get_input_embeddings())


def _with_usual_ignore_index(labels: Tensor | None, ignore_index: int) -> Tensor | None:
    """Return the labels with -100 in place of `ignore_index`."""
    if labels is None or ignore_index == IGNORED:
        return labels
    return labels.masked_fill(labels == ignore_index, IGNORED)
