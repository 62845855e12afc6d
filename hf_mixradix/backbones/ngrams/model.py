"""The n-gram backbone, as a Transformers model and its config."""

from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel, initialization
from transformers.modeling_outputs import BaseModelOutputWithPooling

from ...codes.planner import whole_number
from ...heads.limits import check_size
from ...kernels import ngrams
from .compressed import new_table
from .table import START_DEVIATION, NgramTable

MAX_TABLE_VALUES = 2**30
"""4 GiB."""
WIDE, MOST_WIDE_LABELS = 512, 2**16
"""A text that names several labels needs a wider table. Past this many, their rows would make the search slow."""
MULTI_LABEL_DROPOUT = 0.15
"""Most such labels are told by a word or two, which should seldom be left out."""


class NgramConfig(PreTrainedConfig):
    """The sizes of an `NgramModel`. `fit_ngrams` finds the first two from texts."""

    model_type = "mixradix_ngrams"

    vocab_size: int = len((ngrams.PAD, ngrams.SPACE, ngrams.UNKNOWN))
    """The tokenizer's characters."""
    num_ngrams: int = 1
    hidden_size: int = 256
    dropout: float = 0.4
    """The share of a text's n-grams that a training pass leaves out."""
    pad_token_id: int = ngrams.PAD
    digit_sizes: list[int] | None = None
    """Set by `compress`."""

    def __post_init__(self, **kwargs: Any) -> None:
        whole_number("vocab_size", self.vocab_size, 3, 2**21)
        values = whole_number("num_ngrams", self.num_ngrams, 1) * whole_number("hidden_size", self.hidden_size, 1)
        check_size("The n-gram table's size", values, MAX_TABLE_VALUES, "lower max_ngrams or hidden_size")
        if not isinstance(self.dropout, int | float) or not 0 <= self.dropout < 1:
            raise ValueError(f"dropout is {self.dropout!r}, but must be at least 0 and less than 1")
        super().__post_init__(**kwargs)


def usual_options(multi_label: bool, labels: int) -> dict[str, Any]:
    """Return the `hidden_size` and the `dropout` that suit a head."""
    is_wide = multi_label and labels <= MOST_WIDE_LABELS
    dropout = MULTI_LABEL_DROPOUT if multi_label else NgramConfig.dropout
    return {"hidden_size": WIDE if is_wide else NgramConfig.hidden_size, "dropout": dropout}


class NgramModel(PreTrainedModel):
    """Gives each text the sum of its known n-grams' vectors, weighted by their rarity. Make one with `fit_ngrams`."""

    config_class = NgramConfig
    config: NgramConfig
    base_model_prefix = "ngrams"
    _no_split_modules = ["NgramModel"]  # noqa: RUF012

    def __init__(self, config: NgramConfig) -> None:
        super().__init__(config)
        self.table = new_table(config.vocab_size, config.num_ngrams, config.hidden_size, config.digit_sizes)
        self.post_init()

    def _init_weights(self, module: nn.Module) -> None:
        if type(module) is NgramTable:
            initialization.normal_(module.weight, std=START_DEVIATION)

    def forward(self, input_ids: Tensor, attention_mask: Tensor | None = None, **kwargs: Any) -> Any:
        """Return `[batch, hidden]` features as `pooler_output`. They are zero for a text with no known n-gram.

        Args:
            input_ids: `[batch, length]`, from this model's tokenizer.
        """
        if not isinstance(input_ids, Tensor) or input_ids.ndim != 2:
            raise ValueError(
                f"input_ids is {input_ids!r:.60}, but must be a [batch, length] tensor; "
                "call the tokenizer with return_tensors='pt'"
            )
        ids = input_ids if attention_mask is None else input_ids * attention_mask
        return BaseModelOutputWithPooling(pooler_output=self.table(ids, self.config.dropout))
