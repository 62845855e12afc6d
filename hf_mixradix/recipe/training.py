"""The whole recipe, which `fit` and `hf-mixradix train` both run: choose a model, train it, and calibrate it."""

import hashlib
from dataclasses import replace

import torch
from transformers import PreTrainedTokenizerBase, set_seed

from ..fitting.rulings import rule_titles
from ..messages import option_name, worded
from ..tasks.base import MixedRadixModel
from .checkpoints import CHOSEN_MODEL, Checkpoints
from .cross_fitting import train_cross_fitted
from .data import TrainingData
from .first_model import first_model, is_saved_model
from .groups import with_guessed_labels
from .hyperparameters import Hyperparameters, hyperparameters
from .options import NGRAMS, FitOptions
from .splitting import MIN_EXAMPLES
from .stages import train_and_validate
from .token_table import compress_large_token_table
from .tokens import warn_of_unknown_tokens
from .trial import choose_model, ngram_options, ngrams_do_as_well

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

    if data.copied is not None and is_saved_model(str(options.model)):
        name = worded("validation", "--validation-file")
        raise ValueError(f"{name} has copies of training rows, which a saved model may have learnt; give new ones")

    given = data
    data = with_guessed_labels(given, options.seed)
    set_seed(options.seed)
    model = first_model(options, data)
    rule_titles(model, ((row.text, row.label) for rows in given.coded for row in rows))
    if isinstance(model.processing_class, PreTrainedTokenizerBase):
        warn_of_unknown_tokens(model.processing_class, data.train.texts)
    if choice is not None:
        compress_large_token_table(model, data.train)
    settings = hyperparameters(model, options, len(data.train))
    folder = None
    if checkpoints is not None:
        folder = checkpoints.run_folder({**_run_identity(model, options, given), **settings, CHOSEN_MODEL: choice})
    train = train_cross_fitted if _can_cross_fit(options, given) else train_and_validate
    trained = train(model, options, data, folder, checkpoints is not None and checkpoints.resume)
    may_drop_backbone = choice not in (None, NGRAMS) and not options.asks_for_backbone
    if may_drop_backbone and ngrams_do_as_well(trained, options):
        return train_model(given, ngram_options(options))

    model = trained.model
    model.trained_with = _card_details(model, options, data, settings)
    # The recipe's freezing and dropout must not carry over into a user's own training.
    if model.ngrams is not None:
        model.ngrams.part_dropout = (0.0, 0.0)
    model.backbone.requires_grad_(True)
    model.freeze_unused()
    model.name_or_path = ""  # The files of the model that it started from no longer describe it.
    return model


def _can_cross_fit(options: FitOptions, data: TrainingData) -> bool:
    """A saved model may have learnt some of these examples already, and they must not vouch for it."""
    if data.copied is not None:
        return True
    return len(data.held_out) == 0 and len(data.train) >= MIN_EXAMPLES and not is_saved_model(str(options.model))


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


def _card_details(
    model: MixedRadixModel, options: FitOptions, data: TrainingData, settings: Hyperparameters
) -> dict[str, object]:
    return {
        "training rows": len(data.train),
        "held-out rows": model.calibration.rows if model.calibration else 0,
        "backbone": "frozen" if options.freeze_backbone else "trained",
        "epochs": settings["num_train_epochs"],
        "batch size": settings["per_device_train_batch_size"],
        "seed": options.seed,
    }
