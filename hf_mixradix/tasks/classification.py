"""The classification tasks. Each names its inputs, since the Trainer keeps only the columns that `forward` names.

Besides the backbone's inputs, every `forward` takes:

- `labels`: ids or names, for the loss. A multi-label model takes a list of them for each example, or multi-hot vectors.
- `sample_weights`: a factor of the loss for each example, or for each label.
- `reduction`: `mean`, `sum`, or `none` for each label's own loss.
- `top_k`: return this many likeliest labels, in place of every label's score.
- `mask`: true where a label is allowed, as for the head's `distribution`.
- `features`: from `precompute_features`, in place of the backbone's inputs.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from transformers import (
    AutoModelForAudioClassification,
    AutoModelForImageClassification,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
)

from ..models.network import MixedRadixOutput
from .base import MixedRadixModel

Labels: TypeAlias = Tensor | NDArray[np.generic] | Sequence[object]
Output: TypeAlias = MixedRadixOutput | tuple[object, ...]
"""A tuple only with `return_dict=False`."""


class _TextModel(MixedRadixModel):
    """The `forward` that sequence and token classification share."""

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Labels | None = None,
        top_k: int | None = None,
        bbox: Tensor | None = None,
        global_attention_mask: Tensor | None = None,
        pixel_values: Tensor | None = None,
        features: Tensor | None = None,
        sample_weights: Tensor | None = None,
        **kwargs: Any,
    ) -> Output:
        """Return a `MixedRadixOutput`. Other keywords go to the backbone."""
        inputs = {
            "input_ids": input_ids,
            "attention_mask": attention_mask,
            # Tokenizers give these to models that have no use for them.
            "token_type_ids": token_type_ids if "token_type_ids" in self.input_names else None,
            "position_ids": position_ids,
            "inputs_embeds": inputs_embeds,
            "bbox": bbox,
            "global_attention_mask": global_attention_mask,
            "pixel_values": pixel_values,
            "features": features,
            "sample_weights": sample_weights,
        }
        return self.run(inputs | kwargs, labels, top_k)


class MixedRadixForSequenceClassification(_TextModel):
    """One label for each sequence, or with `pooling="none"` for each position."""

    auto_model = AutoModelForSequenceClassification
    task = "text-classification"


class MixedRadixForTokenClassification(_TextModel):
    """One label for each token."""

    auto_model = AutoModelForTokenClassification
    task = "token-classification"
    fixed_pooling = "none"


class MixedRadixForImageClassification(MixedRadixModel):
    """One label for each image."""

    auto_model = AutoModelForImageClassification
    task = "image-classification"
    modality = "image"
    main_input_name = "pixel_values"

    def forward(
        self,
        pixel_values: Tensor | None = None,
        labels: Labels | None = None,
        top_k: int | None = None,
        features: Tensor | None = None,
        sample_weights: Tensor | None = None,
        **kwargs: Any,
    ) -> Output:
        """Return a `MixedRadixOutput`. Other keywords go to the backbone."""
        inputs = {"pixel_values": pixel_values, "features": features, "sample_weights": sample_weights}
        return self.run(inputs | kwargs, labels, top_k)


class MixedRadixForAudioClassification(MixedRadixModel):
    """One label for each recording."""

    auto_model = AutoModelForAudioClassification
    task = "audio-classification"
    modality = "audio"
    main_input_name = "input_values"

    def forward(
        self,
        input_values: Tensor | None = None,
        attention_mask: Tensor | None = None,
        input_features: Tensor | None = None,
        labels: Labels | None = None,
        top_k: int | None = None,
        features: Tensor | None = None,
        sample_weights: Tensor | None = None,
        **kwargs: Any,
    ) -> Output:
        """Return a `MixedRadixOutput`. Other keywords go to the backbone."""
        # Feature extractors use either name, and the backbone gets the one that it takes.
        audio = input_features if input_values is None else input_values
        inputs = {
            self.main_input_name: audio,
            "attention_mask": attention_mask,
            "features": features,
            "sample_weights": sample_weights,
        }
        return self.run(inputs | kwargs, labels, top_k)
