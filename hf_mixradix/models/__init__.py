"""Transformers models with a mixed-radix head. Importing this package registers them with the Auto classes."""

from transformers import AutoConfig

from .causal_lm import MixedRadixForCausalLM
from .classification import (
    MixedRadixForAudioClassification,
    MixedRadixForImageClassification,
    MixedRadixForSequenceClassification,
    MixedRadixForTokenClassification,
)
from .config import MixedRadixConfig

MODEL_CLASSES = (
    MixedRadixForSequenceClassification,
    MixedRadixForTokenClassification,
    MixedRadixForImageClassification,
    MixedRadixForAudioClassification,
    MixedRadixForCausalLM,
)

AutoConfig.register(MixedRadixConfig.model_type, MixedRadixConfig, exist_ok=True)
for _model_class in MODEL_CLASSES:
    _model_class.auto_model.register(MixedRadixConfig, _model_class, exist_ok=True)
