"""Running a stock model's own `generate` on a tree's logits, and searching where only the best tokens decide."""

import copy
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, Final, Literal, Protocol, TypeAlias, cast

import torch
import transformers
from torch import Tensor
from transformers import CompileConfig, GenerationConfig, LogitsProcessorList
from transformers.generation import GenerationMode
from transformers.utils import ModelOutput

from ..heads.torch_utils import without_autocast
from ..heads.tree.policy import Method
from ..heads.tree.tree import Tree
from ..models.network import MixedRadixNetwork

# Chosen by hand.
SPARE_TOKENS = 3
"""Searched beyond those needed, since rounding to the model's dtype may reorder near ties."""
HALF_PRECISION_FACTOR = 2
"""In half precision, which has many ties, this many times the needed tokens are searched."""

ALL: Final = "all"
TokensToScore: TypeAlias = Literal["all"] | int
"""The whole vocabulary, or this many of the best tokens."""
MIN_LENGTH_PROCESSORS = (transformers.MinLengthLogitsProcessor, transformers.MinNewTokensLengthLogitsProcessor)


class StockLanguageModel(Protocol):
    """What a model that can generate has beyond `PreTrainedModel`. Architectures override these as they please."""

    def generate(self, *args: Any, **kwargs: Any) -> Any: ...

    def prepare_inputs_for_generation(self, *args: Any, **kwargs: Any) -> dict[str, Any]: ...

    def _get_logits_processor(self, *args: Any, **kwargs: Any) -> LogitsProcessorList: ...


def tokens_to_score(config: GenerationConfig, processors: LogitsProcessorList) -> TokensToScore:
    """Return how many of the best tokens decide a step of `generate`."""
    if config.return_dict_in_generate and (config.output_scores or config.output_logits):
        return ALL
    if config.get_generation_mode() not in (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE):
        return ALL
    banned = 0  # A minimum length bans the end-of-sequence tokens, which may be among the best.
    for processor in processors:
        # Types are compared exactly, since a subclass may do anything.
        if type(processor) is transformers.TopKLogitsWarper and processor.filter_value == -torch.inf:
            return banned + int(processor.top_k)  # Whatever follows sees the scores that it would have seen.
        if type(processor) in MIN_LENGTH_PROCESSORS:
            banned += processor.eos_token_id.numel()
        elif type(processor) is not transformers.TemperatureLogitsWarper:
            return ALL
    return ALL if config.do_sample else banned + 1


@torch.no_grad()
def raw_logits(tree: Tree, features: Tensor, wanted: TokensToScore) -> Tensor:
    """Return the output layer's `[..., vocabulary]` logits; all but the `wanted` best and their ties may be -inf.

    Args:
        features: `[..., hidden]`.
    """
    features = features.to(tree.dtype)

    def dense() -> Tensor:
        return tree.rows(features)

    if isinstance(wanted, str):
        return dense()
    k = _candidates_needed(wanted, tree.dtype)
    if tree.method(k, scan=True) is not Method.FULL_SCAN:  # The other methods may pass over one of the best.
        return dense()
    tokens, logits = _top_tokens(tree, features.flatten(0, -2), k)

    def sparse() -> Tensor:
        vocabulary = tree.plan.num_labels
        result = torch.full((len(tokens), vocabulary), -torch.inf, device=features.device)
        result.scatter_(1, tokens, logits.float())
        return result.view(*features.shape[:-1], vocabulary)

    # Unless the last candidate is strictly below the wanted ones, a tie may reach past it.
    has_every_tie = (logits[:, -1] < logits[:, :wanted].amin(1)).all()
    if torch.compiler.is_compiling():
        return torch.cond(has_every_tie, sparse, dense)
    return sparse() if has_every_tie else dense()


def _candidates_needed(wanted: int, dtype: torch.dtype) -> int:
    if dtype.itemsize < torch.float32.itemsize:
        wanted *= HALF_PRECISION_FACTOR
    return wanted + SPARE_TOKENS


def _top_tokens(tree: Tree, features: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Return the `[n, k]` best tokens of a full scan, and their logits as the output layer would round them."""
    with without_autocast(features):
        tokens = tree.topk(features, k, scan=True).labels
    bias = tree.rows.bias[tokens].to(features.dtype)  # [n, k]
    weights = tree.rows.read(tokens)  # [n, k, hidden]
    logits = torch.baddbmm(bias.unsqueeze(2), weights, features.unsqueeze(2))
    return tokens, logits.squeeze(2)


def generate(model: MixedRadixNetwork, scores: str | None, /, *args: Any, **kwargs: Any) -> Any:
    """Call the `generate` of `model`'s backbone, with all that its architecture overrides, on `model`'s logits."""
    if scores not in (None, ALL):
        raise ValueError(f"generation_scores is {scores!r}, but must be 'all', or None to search where that is safe")
    backbone = cast(StockLanguageModel, model.backbone)
    arguments = inspect.signature(backbone.generate).bind(*args, **kwargs).arguments
    may_search = scores is None and not _others_read_scores(model, arguments)
    return _GenerateCall(model, may_search).stock.generate(*args, **kwargs)


def _others_read_scores(model: MixedRadixNetwork, arguments: Mapping[str, object]) -> bool:
    """Whether an assistant, a custom loop or a hook may read any score. The generation config does not show them."""
    if arguments.get("assistant_model") is not None or arguments.get("custom_generate") is not None:
        return True
    return bool(model._forward_hooks) or bool(model.get_output_embeddings()._forward_hooks)


class _GenerateCall:
    """One call of `generate`. It runs on `stock`, a shallow copy of the backbone whose every step calls `model`.

    So the model's hooks and adapters apply, and neither an assistant nor another thread sees this call's settings.
    """

    def __init__(self, model: MixedRadixNetwork, may_search: bool) -> None:
        self.model = model
        self.may_search = may_search
        self.tokens_to_score: TokensToScore = ALL
        self.backbone = cast(StockLanguageModel, model.backbone)
        self.stock = copy.copy(self.backbone)
        vars(self.stock).update(
            forward=self._as_step(model),
            get_compiled_call=self._compiled_step,
            generation_config=model.generation_config,
            get_output_embeddings=model.get_output_embeddings,
            _get_logits_processor=self._logits_processors,
            _prepare_static_cache=model.backbone._prepare_static_cache,  # It remembers the length compiled for.
            _forward_pre_hooks={},  # The backbone's own hooks run within each step.
            _forward_hooks={},
        )
        self._adopt_peft_input_preparation()

    def _as_step(self, call: Callable[..., ModelOutput]) -> Callable[..., ModelOutput]:
        @functools.wraps(self.model.backbone.forward)  # `generate` makes the inputs that this signature names.
        def step(*args: Any, **inputs: Any) -> ModelOutput:
            return call(*args, **inputs, generation_scores=self.tokens_to_score)

        return step

    def _compiled_step(self, compile_config: CompileConfig | None) -> Callable[..., ModelOutput]:
        return self._as_step(self.model.get_compiled_call(compile_config))

    def _logits_processors(self, generation_config: GenerationConfig, *args: Any, **kwargs: Any) -> LogitsProcessorList:
        """Build the stock processors. Only here are the final settings known, and with them the tokens to score."""
        processors = type(self.stock)._get_logits_processor(self.stock, generation_config, *args, **kwargs)
        if self.may_search and not generation_config.is_assistant:
            self.tokens_to_score = tokens_to_score(generation_config, processors)
        else:
            self.tokens_to_score = ALL
        return processors

    def _adopt_peft_input_preparation(self) -> None:
        """PEFT replaces the model's `prepare_inputs_for_generation` for a learnt prompt, so the copy must use that."""
        replacement = vars(self.model).get("prepare_inputs_for_generation")
        if replacement is None:
            return
        # `generate` reads this signature too. A bound method cannot be given another, but a partial can.
        with_stock_signature = functools.wraps(self.backbone.prepare_inputs_for_generation)
        vars(self.stock)["prepare_inputs_for_generation"] = with_stock_signature(functools.partial(replacement))
