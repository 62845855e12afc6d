"""The whole recipe, which `fit` and `hf-mixradix train` both run: choose a model, train it, and calibrate it."""

import hashlib
from dataclasses import replace

import torch
from transformers import PreTrainedTokenizerBase, set_seed

from ..fitting.finishing import finish
from ..messages import option_name, say
from ..tasks.base import MixedRadixModel
from .checkpoints import CHOSEN_MODEL, Checkpoints
from .data import TrainingData
from .first_model import first_model
from .held_out import HeldOut
from .hyperparameters import Hyperparameters, hyperparameters
from .options import FitOptions
from .stages import Candidates, train_candidates
from .tokens import warn_of_unknown_tokens
from .trial import choose_model

RESUMED_OPTIONS = ("seed", "max_length", "freeze_backbone", "kind", "rank", "ngrams")
"""Those that a resumed run must share with the interrupted one. The others show in its hyperparameters."""


def train_model(data: TrainingData, options: FitOptions, checkpoints: Checkpoints | None = None) -> MixedRadixModel:
    """Return a finished model in eval mode, with its `processing_class`. Any checkpoints are left to the caller."""
    if data.are_images and options.ngrams:
        raise ValueError(f"n-grams read texts, but the examples are images; leave out {option_name('ngrams')}")
    choice = None
    if options.model is None:
        earlier_choice = checkpoints.earlier_choice() if checkpoints else None
        choice = earlier_choice or choose_model(options, data)
        options = replace(options, model=choice)

    set_seed(options.seed)
    model = first_model(options, data)
    if isinstance(model.processing_class, PreTrainedTokenizerBase):
        warn_of_unknown_tokens(model.processing_class, data.train.texts)
    settings = hyperparameters(model, options, len(data.train))
    if checkpoints is None:
        candidates = train_candidates(model, options, data)
    else:
        folder = checkpoints.run_folder({**_run_identity(model, options, data), **settings, CHOSEN_MODEL: choice})
        candidates = train_candidates(model, options, data, folder, checkpoints.resume)

    model = _best(candidates, options, data)
    if len(data.held_out):
        repeats = HeldOut(data.repeats).encoded(model) if data.repeats else None
        finish(model, candidates.held_out.encoded(model), repeats=repeats, tune_search=False)
    model.trained_with = _card_details(options, data, settings)
    # The recipe's freezing must not carry over into a user's own training.
    model.backbone.requires_grad_(True)
    model.freeze_unused()
    model.name_or_path = ""  # The files of the model that it started from no longer describe it.
    return model


def _best(candidates: Candidates, options: FitOptions, data: TrainingData) -> MixedRadixModel:
    plain, hybrid, held_out = candidates
    if hybrid is None:
        return plain
    plain_accuracy = held_out.accuracy(plain)
    hybrid_accuracy = held_out.accuracy(hybrid)
    keeps_hybrid = options.ngrams or hybrid_accuracy > plain_accuracy
    if len(data.held_out):
        kept = "with" if keeps_hybrid else "without"
        say(f"{plain_accuracy:.1%} right without n-grams, and {hybrid_accuracy:.1%} with. Keeping the model {kept}.")
    return hybrid if keeps_hybrid else plain


def _run_identity(model: MixedRadixModel, options: FitOptions, data: TrainingData) -> dict[str, object]:
    """Return what a run starts from. The keys are shown to a user who resumes with something else."""
    return {
        "training rows": data.train.digest(),
        "code book": model.config.label_texts_sha256,
        "model": _backbone_digest(model),
        **{name: getattr(options, name) for name in RESUMED_OPTIONS},
    }


def _backbone_digest(model: MixedRadixModel) -> str:
    """Identify a backbone by its weights and vocabulary: a folder or a Hub id can come to hold another."""
    processor = model.processing_class
    vocabulary = processor.get_vocab() if isinstance(processor, PreTrainedTokenizerBase) else {}
    digest = hashlib.sha256(repr(sorted(vocabulary.items())).encode())
    for weight in model.backbone.parameters():
        digest.update(weight.detach().cpu().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _card_details(options: FitOptions, data: TrainingData, settings: Hyperparameters) -> dict[str, object]:
    return {
        "training rows": len(data.train),
        "held-out rows": len(data.held_out),
        "backbone": "frozen" if options.freeze_backbone else "trained",
        "epochs": settings["num_train_epochs"],
        "batch size": settings["per_device_train_batch_size"],
        "seed": options.seed,
    }
