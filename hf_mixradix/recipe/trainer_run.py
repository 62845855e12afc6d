"""One run of the Trainer, with the recipe's arguments."""

import tempfile
from pathlib import Path

import torch
from torch import Tensor

from ..backbones.batches import row_count
from ..fitting.collator import padding_collator
from ..fitting.finishing import finish
from ..messages import shows_bars
from ..tasks.base import MixedRadixModel
from ..training.arguments import MixedRadixTrainingArguments
from ..training.trainer import MixedRadixTrainer
from .dataset import ExampleDataset
from .held_out import ENCODING_BATCH_SIZE, HeldOut
from .hyperparameters import LARGE_DATASET, hyperparameters, is_fine_tuning
from .options import FitOptions
from .progress import Progress

# Chosen by hand.
LOGGING_INTERVAL = 0.1
CHECKPOINT_INTERVALS = {"long": 0.2, "short": 0.5}
"""Both are shares of a run's steps."""

TrainingSet = ExampleDataset | list[dict[str, Tensor]]
"""Model inputs, or a frozen backbone's features for them."""


def training_device() -> torch.device:
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def has_fast_bfloat16() -> bool:
    if torch.accelerator.is_available():
        return torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)
    return bool(torch.cpu._is_avx512_bf16_supported())


def precomputed(model: MixedRadixModel, dataset: ExampleDataset) -> list[dict[str, Tensor]]:
    """Run the backbone over the training examples once, in bf16 where that is quicker."""
    if len(dataset) == 0:
        return []
    device = training_device()
    model.to(device)
    with torch.autocast(device.type, torch.bfloat16, enabled=has_fast_bfloat16()):
        return model.precompute_features(dataset, batch_size=ENCODING_BATCH_SIZE, progress=shows_bars())


class _RecipeTrainer(MixedRadixTrainer):
    """Finishes on held-out examples that it shares with other runs, so that the backbone reads them only once."""

    held_out: HeldOut | None

    def finish(self) -> None:
        if self.held_out is None:
            return
        if len(self.held_out) == 0:
            super().finish()
            return
        model = self.core
        known = self.held_out.known(model)  # Outside autocast, since the thresholds will be found on these features.
        train = self.train_dataset if row_count(self.train_dataset) else None
        with self.accelerator.autocast():
            # Only the model that is kept will be calibrated.
            finish(model, known, train=train, calibrate=False, batch_size=self.args.per_device_eval_batch_size)


def run_trainer(
    model: MixedRadixModel,
    options: FitOptions,
    train: TrainingSet,
    held_out: HeldOut | None,
    title: str,
    checkpoint_folder: Path | None = None,
    resume: bool = False,
) -> None:
    """Train the model in place, and leave it in eval mode. With `held_out` it is finished, but for calibration."""
    fine_tunes = is_fine_tuning(model, options)
    length = "long" if fine_tunes or len(train) > LARGE_DATASET else "short"
    with tempfile.TemporaryDirectory() as scratch:
        args = MixedRadixTrainingArguments(
            str(checkpoint_folder or scratch),
            seed=options.seed,
            save_strategy="steps" if checkpoint_folder else "no",
            save_steps=CHECKPOINT_INTERVALS[length],
            save_total_limit=1,
            logging_steps=LOGGING_INTERVAL,
            report_to="none",
            disable_tqdm=not shows_bars(),
            use_cpu=not torch.accelerator.is_available(),
            bf16=fine_tunes and has_fast_bfloat16(),
            remove_unused_columns=False,
            **hyperparameters(model, options, len(train)),
        )
        model.backbone.requires_grad_(not options.freeze_backbone)
        model.freeze_unused()
        trainer = _RecipeTrainer(model, args, padding_collator(model), train, processing_class=model.processing_class)
        trainer.held_out = held_out
        Progress(title).attach(trainer)
        trainer.train(resume_from_checkpoint=resume)
    trainer.accelerator.unwrap_model(model, keep_fp32_wrapper=False).eval()
