"""The unlabelled inputs that `from_flat` fits a search on: the user's, or text that a language model writes itself."""

from collections.abc import Iterable, Iterator
from typing import TypeAlias, cast

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, PreTrainedModel, PreTrainedTokenizerBase

from ..backbones.batches import LABEL_COLUMNS, Batch, Example, Examples, shuffled_rows
from ..models.network import MixedRadixNetwork
from ..models.saving import source_processor
from .generation import StockLanguageModel

# Chosen by hand.
WINDOW = 128
"""Tokens in a piece of calibration text."""
GENERATED_TEXTS = 384
GENERATION_TOP_K = 200
GENERATION_BATCH_SIZE = 64

CalibrationItem: TypeAlias = str | Tensor | Example | Batch
"""A text, the model's main input, or a dict that holds model inputs or a `text`."""
CalibrationData: TypeAlias = CalibrationItem | Iterable[CalibrationItem] | Examples


def given_inputs(model: MixedRadixNetwork, calibration: CalibrationData, limit: int) -> Iterator[Example | Batch]:
    """Yield the model inputs of up to `limit` items, without their labels. Texts are tokenized."""
    is_one_item = isinstance(calibration, str | Tensor) or hasattr(calibration, "keys")
    items = cast(Examples, [calibration] if is_one_item else calibration)
    tokenizer = None
    for item in shuffled_rows(items, limit):
        if isinstance(item, Tensor):
            item = {model.main_input_name: item}
        text = _text_of(item, model.main_input_name)
        if text is None:
            yield {name: value for name, value in item.items() if name not in LABEL_COLUMNS}
            continue
        if tokenizer is None:
            tokenizer = _tokenizer_of(model)
        if model.can_generate():
            yield from _windows(tokenizer, text)
        else:
            yield tokenizer(text, truncation=True)


def _text_of(item: str | Example | Batch, main_input_name: str) -> str | None:
    """Return the item's text, or None if it has none or is tokenized already."""
    if isinstance(item, str):
        return item
    if main_input_name in item:
        return None
    return item.get("text")


def _tokenizer_of(model: MixedRadixNetwork) -> PreTrainedTokenizerBase:
    tokenizer = source_processor(model)
    if tokenizer is None:
        raise ValueError("calibration holds texts, but the model has no saved tokenizer; pass tokenizer=")
    return cast(PreTrainedTokenizerBase, tokenizer)


def _windows(tokenizer: PreTrainedTokenizerBase, text: str) -> Iterator[Example]:
    """Cut a text of any length into pieces of `WINDOW` tokens."""
    input_ids = tokenizer(text, verbose=False)["input_ids"]
    for start in range(0, len(input_ids), WINDOW):
        yield {"input_ids": input_ids[start : start + WINDOW]}


def generated_inputs(model: PreTrainedModel) -> Iterator[Example]:
    """Yield sequences that a stock language model samples from random first tokens. Replaces its generation config."""
    config = model.config.get_text_config()
    max_positions = getattr(config, "max_position_embeddings", None)
    length = min(WINDOW, max_positions) if max_positions else WINDOW
    model.generation_config = GenerationConfig(max_new_tokens=length - 1, pad_token_id=0)

    generate = cast(StockLanguageModel, model).generate
    generator = torch.Generator().manual_seed(0)
    first_tokens = torch.randint(config.vocab_size, (GENERATED_TEXTS, 1), generator=generator)
    for prompts in first_tokens.to(model.device).split(GENERATION_BATCH_SIZE):
        processors = LogitsProcessorList([_TopKSampler(generator)])
        sequences = generate(prompts, attention_mask=torch.ones_like(prompts), logits_processor=processors)
        for input_ids in sequences.tolist():
            yield {"input_ids": input_ids}


class _TopKSampler:
    """A logits processor that samples a token from a private generator, and leaves greedy search only that one.

    With `do_sample`, `generate` would draw from torch's global generators, which are the user's.
    """

    def __init__(self, generator: torch.Generator) -> None:
        self.generator = generator

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        top = scores.topk(min(GENERATION_TOP_K, scores.shape[1]))
        ranks = torch.multinomial(top.values.softmax(1).cpu(), 1, generator=self.generator)
        tokens = top.indices.gather(1, ranks.to(scores.device))
        return torch.zeros_like(scores).scatter_(1, tokens, 1.0)
