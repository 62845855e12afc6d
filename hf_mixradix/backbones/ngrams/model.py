"""The n-gram backbone, as a Transformers model and its config."""

import contextlib
import os
import shutil
from pathlib import Path
from typing import Any, TypedDict

from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel, initialization
from transformers.modeling_outputs import BaseModelOutputWithPooling
from transformers.utils import CONFIG_NAME

from ...codes.planner import whole_number
from ...heads.limits import check_size
from ...kernels import ngrams
from .compressed import new_table
from .table import INIT_STD, NgramTable
from .tokenizer import RESERVED_TOKENS

MAX_TABLE_VALUES = 2**30
"""4 GiB in fp32."""
MAX_CHARACTERS = 2**21
"""More than Unicode has."""

# Tuned on the validation examples of the tib benchmark.
MULTI_LABEL_WIDENING = 2
"""A text that has several labels needs wider features."""
MULTI_LABEL_DROPOUT = 0.15
"""Most of a text's several labels hang on a word or two, which should seldom be dropped."""

# Tuned on banking77 cut to 10 and 30 labels, onet's major groups, and 10 to 15 topics of wiki_categories.
WIDTH_PER_LABEL = 2
"""Wider features than this tell a few labels apart no better, and the table's bytes grow with the width."""
MIN_WIDTH = 64
"""Narrower features leave too little room for labels that are added later."""

# Chosen by hand.
MAX_LABELS_AT_MULTI_LABEL_WIDTH = 2**16
"""With more labels than this, wide label rows would make the search slow."""


class NgramConfig(PreTrainedConfig):
    """The sizes of an `NgramModel`. `fit_ngrams` finds `vocab_size` and `num_ngrams` from texts."""

    model_type = "mixradix_ngrams"

    vocab_size: int = len(RESERVED_TOKENS)
    """The number of characters that the tokenizer knows."""
    num_ngrams: int = 1
    hidden_size: int = 256
    dropout: float = 0.4
    """The share of a text's n-grams that is left out in training."""
    pad_token_id: int = ngrams.PAD
    digit_sizes: list[int] | None = None
    """The sizes of a compressed table. Set by `compress`."""

    def __post_init__(self, **kwargs: Any) -> None:
        whole_number("vocab_size", self.vocab_size, len(RESERVED_TOKENS), MAX_CHARACTERS)
        num_ngrams = whole_number("num_ngrams", self.num_ngrams, 1)
        width = whole_number("hidden_size", self.hidden_size, 1)
        check_size("The n-gram table's size", num_ngrams * width, MAX_TABLE_VALUES, "lower max_ngrams or hidden_size")
        if not isinstance(self.dropout, int | float) or not 0 <= self.dropout < 1:
            raise ValueError(f"dropout is {self.dropout!r}, but must be at least 0 and less than 1")
        super().__post_init__(**kwargs)


class NgramOptions(TypedDict):
    """The fields of `NgramConfig` that are chosen, and not found from the texts."""

    hidden_size: int
    dropout: float


def usual_options(multi_label: bool, num_labels: int) -> NgramOptions:
    """Return the default `hidden_size` and `dropout` for a task."""
    width = MIN_WIDTH
    while width < min(WIDTH_PER_LABEL * num_labels, NgramConfig.hidden_size):
        width *= 2
    if not multi_label:
        return NgramOptions(hidden_size=width, dropout=NgramConfig.dropout)
    if num_labels <= MAX_LABELS_AT_MULTI_LABEL_WIDTH:
        width *= MULTI_LABEL_WIDENING
    return NgramOptions(hidden_size=width, dropout=MULTI_LABEL_DROPOUT)


class NgramModel(PreTrainedModel):
    """Encodes a text as the IDF-weighted sum of its known n-grams' embeddings. Make one with `fit_ngrams`."""

    config_class = NgramConfig
    config: NgramConfig
    base_model_prefix = "ngrams"
    _no_split_modules = ["NgramModel"]  # noqa: RUF012

    def __init__(self, config: NgramConfig) -> None:
        super().__init__(config)
        self.table = new_table(config.vocab_size, config.num_ngrams, config.hidden_size, config.digit_sizes)
        self.post_init()

    def _init_weights(self, module: nn.Module) -> None:
        if type(module) is NgramTable:  # Its compressed subclass has no floating-point rows.
            initialization.normal_(module.weight, std=INIT_STD)

    def save_pretrained(self, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any) -> None:
        """Also give the weights the config's mode. Safetensors makes its files readable by their owner alone."""
        super().save_pretrained(save_directory, *args, **kwargs)
        folder = Path(save_directory)
        for weights in folder.glob("model*.safetensors"):
            with contextlib.suppress(OSError):  # Some mounted file systems have no modes, and refuse any change.
                shutil.copymode(folder / CONFIG_NAME, weights)

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, **kwargs: Any
    ) -> BaseModelOutputWithPooling:
        """Return `[batch, hidden]` features as `pooler_output`. They are zero for a text with no known n-gram.

        Args:
            input_ids: `[batch, length]`, from this model's tokenizer.
            attention_mask: `[batch, length]`. Padding by this model's tokenizer is ignored without it too.
        """
        if not isinstance(input_ids, Tensor) or input_ids.ndim != 2:
            raise ValueError(
                f"input_ids is {input_ids!r:.60}, but must be a [batch, length] tensor; "
                "call the tokenizer with return_tensors='pt'"
            )
        if attention_mask is not None:
            input_ids = input_ids * attention_mask  # The padding id is 0.
        return BaseModelOutputWithPooling(pooler_output=self.table(input_ids, self.config.dropout))
