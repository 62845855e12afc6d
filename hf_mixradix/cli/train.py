"""`train`: running the recipe so that it can be resumed, and keeping the best model."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from huggingface_hub import create_repo
from transformers import set_seed

from ..hub.upload import upload
from ..messages import is_first, say
from ..recipe.checkpoints import RUN_FILE, interrupted_choice, interrupted_run_folder, new_run_folder, remove_runs
from ..recipe.data import TrainingData, TrainOptions
from ..recipe.first_model import fingerprint, first_model
from ..recipe.stages import chosen_model, stages
from ..recipe.tokens import mention_unknown
from ..recipe.trainer_run import settings_for
from ..tables.files import replacing
from .finishing import save, summary
from .predictor import quiet_libraries

RUN_FLAGS = ("seed", "max_length", "freeze_backbone", "kind", "rank", "ngrams")


def train_model(options: TrainOptions, data: TrainingData) -> str:
    """Train, save and perhaps upload a model, and return a summary."""
    quiet_libraries()
    # Made first, so that a wrong name or token costs no training. None follows the organisation's own visibility.
    private, folder = options.private or None, options.output_dir
    repo = options.push_to_hub and create_repo(options.push_to_hub, private=private, exist_ok=True).repo_id
    choice = None if options.model else (options.resume and interrupted_choice(folder)) or chosen_model(options, data)
    options = replace(options, model=options.model or choice)
    set_seed(options.seed)
    model = first_model(options, data)
    if not data.train.are_images:
        mention_unknown(model.processing_class, data.train.texts)
    settings = settings_for(model, options, len(data.train))
    trained, held = stages(model, options, data, _run_folder(options, data, model, settings | {"choice": choice}))
    model = trained[-1]
    if len(trained) > 1:
        plain, both = map(held.accuracy, trained)
        model = trained[options.ngrams or both > plain]
        if len(data.validation):
            kept = "with" if model.ngrams else "without"
            say(f"{plain:.1%} right without n-grams, and {both:.1%} with. Keeping the model {kept}.")
    held.calibrate(model, data.repeats)
    if not is_first():
        return ""
    counts = data.train.counts()
    record = {"columns": data.columns, "counts": [counts[name] for name in model.config.id2label.values()]}
    details = {
        "training rows": len(data.train),
        "held-out rows": len(data.validation),
        "backbone": "frozen" if options.freeze_backbone else "trained",
        "epochs": settings["num_train_epochs"],
        "batch size": settings["per_device_train_batch_size"],
        "seed": options.seed,
    }
    files = save(model, folder, record, repo or str(folder), dataset=data.origin, training=details)
    remove_runs(folder, Path(str(options.model)))
    if repo:
        upload(folder, repo, allow_patterns=files, commit_message="Upload model")
    return f"Saved {folder}: {len(data.label_names):,} labels from {len(data.train):,} rows; {summary(model, data)}"


def _run_folder(options: TrainOptions, data: TrainingData, model: Any, settings: dict[str, Any]) -> Path:
    """Return the folder for the checkpoints, and record what they are trained on, since only that can go on."""
    run = {"training rows": data.train.digest(), "code book": model.config.label_texts_sha256}
    run |= {"model": fingerprint(model), **{name: getattr(options, name) for name in RUN_FLAGS}, **settings}
    if options.resume:
        return interrupted_run_folder(options.output_dir, run)
    folder = new_run_folder(options.output_dir)
    if is_first():
        with replacing(folder / RUN_FILE) as file:
            json.dump(run, file)
    return folder
