"""Transformers models with a mixed-radix head. Importing this package registers them with the Auto classes."""

from transformers import AutoConfig, AutoModel, AutoTokenizer

from ..backbones.ngrams.model import NgramConfig, NgramModel
from ..backbones.ngrams.tokenizer import NgramTokenizer
from ..models.config import MixedRadixConfig
from .causal_lm import MixedRadixForCausalLM
from .classification import (
    MixedRadixForAudioClassification,
    MixedRadixForImageClassification,
    MixedRadixForSequenceClassification,
    MixedRadixForTokenClassification,
)

MODEL_CLASSES = (
    MixedRadixForSequenceClassification,
    MixedRadixForTokenClassification,
    MixedRadixForImageClassification,
    MixedRadixForAudioClassification,
    MixedRadixForCausalLM,
)

AutoConfig.register(NgramConfig.model_type, NgramConfig, exist_ok=True)
AutoModel.register(NgramConfig, NgramModel, exist_ok=True)
AutoTokenizer.register(NgramConfig, NgramTokenizer, exist_ok=True)
AutoConfig.register(MixedRadixConfig.model_type, MixedRadixConfig, exist_ok=True)
for _model_class in MODEL_CLASSES:
    _model_class.auto_model.register(MixedRadixConfig, _model_class, exist_ok=True)
