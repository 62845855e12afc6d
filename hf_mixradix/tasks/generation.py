"""Running a stock model's own `generate` on a tree's logits, and searching where only the best tokens decide."""

import copy
import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.generation import GenerationMode

from ..heads.torch_utils import without_autocast
from ..heads.tree.policy import Method
from ..heads.tree.tree import Tree

ALL = "all"
MINIMUM_LENGTHS = (transformers.MinLengthLogitsProcessor, transformers.MinNewTokensLengthLogitsProcessor)
SPARE_TOKENS = 3
"""Searched beyond those needed, since rounding to the model's dtype may reorder near ties."""


def tokens_in_play(settings: Any, processors: Iterable[Any]) -> str | int:
    """Return how many of the best tokens decide a step of `generate`, or `all`."""
    reports = settings.return_dict_in_generate and (settings.output_scores or settings.output_logits)
    if reports or settings.get_generation_mode() not in (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE):
        return ALL
    ends = 0
    for step in processors:
        if type(step) is transformers.TopKLogitsWarper and step.filter_value == -torch.inf:
            return ends + int(step.top_k)  # Whatever follows sees the scores that it would have seen.
        if type(step) in MINIMUM_LENGTHS:
            ends += step.eos_token_id.numel()
        elif type(step) is not transformers.TemperatureLogitsWarper:
            return ALL
    return ALL if settings.do_sample else ends + 1


@torch.no_grad()
def raw_logits(tree: Tree, features: Tensor, wanted: str | int) -> Tensor:
    """Return the output layer's `[..., vocabulary]` logits; all but the `wanted` best and their ties may be -inf."""
    features, vocabulary = features.to(tree.dtype), tree.plan.num_labels
    if isinstance(wanted, str):
        return tree.rows(features)
    searched = wanted * (2 if tree.dtype.itemsize < 4 else 1) + SPARE_TOKENS  # Half precision has many ties.
    if tree.method(searched, scan=True) is not Method.FULL_SCAN:  # The others may pass over one of the best.
        return tree.rows(features)
    flat = features.flatten(0, -2)
    with without_autocast(flat):
        best = tree.topk(flat, searched, scan=True).labels
    bias = tree.rows.bias[best].to(flat.dtype)
    exact = torch.baddbmm(bias.unsqueeze(2), tree.rows.read(best), flat.unsqueeze(2)).squeeze(2)

    def sparse() -> Tensor:
        logits = torch.full((len(flat), vocabulary), -torch.inf, device=flat.device)
        return logits.scatter_(1, best, exact.float()).view(*features.shape[:-1], vocabulary)

    # Unless the last token found is clearly out of play, a tie may reach past it.
    complete = (exact[:, -1] < exact[:, :wanted].amin(1)).all()
    if torch.compiler.is_compiling():
        return torch.cond(complete, sparse, lambda: tree.rows(features))
    return sparse() if complete else tree.rows(features)


def generate(model: Any, scores: str | None, /, *args: Any, **kwargs: Any) -> Any:
    """Call the `generate` of `model`'s backbone, with all that its architecture overrides, on `model`'s logits.

    It runs on a shallow copy of the backbone, made for this call, whose every step is a call of `model`. So the
    model's hooks and adapters apply, and neither an assistant nor another thread sees this call's `scores`.
    """
    if scores not in (None, ALL):
        raise ValueError(f"generation_scores is {scores!r}, but must be 'all', or None to search where that is safe")
    backbone, stock = model.backbone, copy.copy(model.backbone)
    given = inspect.signature(stock.generate).bind(*args, **kwargs).arguments
    # An assistant's drafts and a custom loop may read any score, and the settings do not show them.
    may_search = scores is None and all(given.get(name) is None for name in ("assistant_model", "custom_generate"))
    may_search &= not (model._forward_hooks or model.get_output_embeddings()._forward_hooks)  # So may a hook.
    wanted: str | int = ALL

    def step_through(call: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(backbone.forward)  # `generate` makes the inputs that this signature names.
        def step(*args: Any, **inputs: Any) -> Any:
            return call(*args, **inputs, generation_scores=wanted)

        return step

    def processors(generation_config: Any, *args: Any, **kwargs: Any) -> Any:
        nonlocal wanted
        steps = type(stock)._get_logits_processor(stock, generation_config, *args, **kwargs)
        wanted = tokens_in_play(generation_config, steps) if may_search and not generation_config.is_assistant else ALL
        return steps

    vars(stock).update(
        forward=step_through(model),
        get_compiled_call=lambda config: step_through(model.get_compiled_call(config)),
        generation_config=model.generation_config,
        get_output_embeddings=model.get_output_embeddings,
        _get_logits_processor=processors,
        _prepare_static_cache=backbone._prepare_static_cache,  # It remembers the length that was compiled for.
        _forward_pre_hooks={},  # The backbone's own run within each step.
        _forward_hooks={},
    )
    if (replaced := vars(model).get("prepare_inputs_for_generation")) is not None:  # By PEFT, for a learnt prompt.
        stock.prepare_inputs_for_generation = functools.wraps(backbone.prepare_inputs_for_generation)(
            functools.partial(replaced)
        )
    return stock.generate(*args, **kwargs)
