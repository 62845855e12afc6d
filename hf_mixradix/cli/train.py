"""`train`: running the recipe, saving its model, and saying how good that is."""

from pathlib import Path

from huggingface_hub import create_repo

from ..hub.upload import upload
from ..messages import is_main_process
from ..recipe.checkpoints import Checkpoints
from ..recipe.options import FitOptions
from ..recipe.saving import save_model
from ..recipe.training import train_model
from .predictor import quiet_libraries
from .summary import training_quality
from .training_files import TrainingFiles


def train_and_save(
    files: TrainingFiles, options: FitOptions, output_dir: Path, resume: bool, repo_id: str | None, private: bool
) -> str:
    """Train, save and perhaps upload a model. The first process returns a summary, and any other nothing."""
    quiet_libraries()
    if repo_id:
        # Made first, so that a wrong name or token costs no training. None follows the organisation's own visibility.
        repo_id = create_repo(repo_id, private=True if private else None, exist_ok=True).repo_id
    data = files.data
    checkpoints = Checkpoints(output_dir, resume)
    model = train_model(data, options, checkpoints)
    if not is_main_process():
        return ""

    counts = data.train.counts()
    record = {"columns": files.columns, "counts": [counts[name] for name in model.config.id2label.values()]}
    saved_files = save_model(model, output_dir, record, files.held_out_origin, repo_id)
    checkpoints.remove(spared=options.model)
    if repo_id:
        upload(output_dir, repo_id, allow_patterns=saved_files, commit_message="Upload model")
    sizes = f"{len(data.label_names):,} labels from {len(data.train) + len(data.grouped or ()):,} rows"
    return f"Saved {output_dir}: {sizes}; {training_quality(model, data)}"
