"""Mixed-radix heads for Hugging Face Transformers. Importing this package registers them with the Auto classes."""

import importlib
import os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .backbones.ngrams.fitting import fit_ngrams as fit_ngrams
    from .backbones.ngrams.model import NgramConfig as NgramConfig
    from .backbones.ngrams.model import NgramModel as NgramModel
    from .backbones.ngrams.tokenizer import NgramTokenizer as NgramTokenizer
    from .codes.binning import Binning as Binning
    from .codes.planner import plan_radices as plan_radices
    from .codes.radix import MixedRadix as MixedRadix
    from .heads.digits.embedding import MixedRadixEmbedding as MixedRadixEmbedding
    from .heads.head import MixedRadixClassificationHead as MixedRadixClassificationHead
    from .recipe.auditing import audit as audit
    from .recipe.fit import fit as fit
    from .serving.evaluation import evaluate as evaluate
    from .serving.export import export_folder as export_folder
    from .serving.export import export_onnx as export_onnx
    from .serving.export import export_program as export_program
    from .serving.pipelines import pipeline as pipeline
    from .serving.predictor import Predictor as Predictor
    from .serving.report import report_page as report_page
    from .serving.warming import warm_up as warm_up
    from .tasks import MixedRadixConfig as MixedRadixConfig
    from .tasks import MixedRadixForAudioClassification as MixedRadixForAudioClassification
    from .tasks import MixedRadixForCausalLM as MixedRadixForCausalLM
    from .tasks import MixedRadixForImageClassification as MixedRadixForImageClassification
    from .tasks import MixedRadixForSequenceClassification as MixedRadixForSequenceClassification
    from .tasks import MixedRadixForTokenClassification as MixedRadixForTokenClassification
    from .tasks.conversion import from_flat as from_flat
    from .tasks.conversion import to_flat as to_flat
    from .training.arguments import MixedRadixTrainingArguments as MixedRadixTrainingArguments
    from .training.optimizer import RowAdamW as RowAdamW
    from .training.optimizer import head_learning_rate as head_learning_rate
    from .training.optimizer import set_sparse_gradients as set_sparse_gradients
    from .training.trainer import MixedRadixTrainer as MixedRadixTrainer

__version__ = "0.1.0"

# Names load on first use, since the Trainer and the pipelines import `datasets`.
_NAMES_BY_MODULE = {
    "backbones.ngrams.fitting": ("fit_ngrams",),
    "backbones.ngrams.model": ("NgramConfig", "NgramModel"),
    "backbones.ngrams.tokenizer": ("NgramTokenizer",),
    "codes.binning": ("Binning",),
    "codes.planner": ("plan_radices",),
    "codes.radix": ("MixedRadix",),
    "tasks.conversion": ("from_flat", "to_flat"),
    "serving.export": ("export_folder", "export_onnx", "export_program"),
    "heads.digits.embedding": ("MixedRadixEmbedding",),
    "heads.head": ("MixedRadixClassificationHead",),
    "training.optimizer": ("RowAdamW", "head_learning_rate", "set_sparse_gradients"),
    "tasks": (
        "MixedRadixConfig",
        "MixedRadixForAudioClassification",
        "MixedRadixForCausalLM",
        "MixedRadixForImageClassification",
        "MixedRadixForSequenceClassification",
        "MixedRadixForTokenClassification",
    ),
    "recipe.auditing": ("audit",),
    "recipe.fit": ("fit",),
    "serving.pipelines": ("pipeline",),
    "serving.predictor": ("Predictor",),
    "serving.evaluation": ("evaluate",),
    "serving.report": ("report_page",),
    "serving.warming": ("warm_up",),
    "training.arguments": ("MixedRadixTrainingArguments",),
    "training.trainer": ("MixedRadixTrainer",),
}
_MODULE_OF_NAME = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names}
__all__ = sorted(_MODULE_OF_NAME)

# Importing `tasks` registers the models. Only hf_mixradix_launcher.py defers it, so that help needs no torch.
if not os.environ.get("HF_MIXRADIX_DEFER_REGISTRATION"):
    importlib.import_module(".tasks", __name__)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f".{_MODULE_OF_NAME[name]}", __name__), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
