"""The Trainer's own arguments."""

from dataclasses import dataclass, field
from typing import Any

from transformers import TrainingArguments

PLACING = ("once", "again", "never")
LEAST = {"head_learning_rate": 0, "ngram_learning_rate": 0, "placement_warmup_steps": 0, "eval_top_k": 1}


def _option(default: Any, text: str, **metadata: Any) -> Any:
    return field(default=default, metadata={"help": text, **metadata})


@dataclass
class MixedRadixTrainingArguments(TrainingArguments):
    """`TrainingArguments`, and the options of `MixedRadixTrainer`. With plain ones, these defaults apply."""

    axis_weights: list[float] | None = _option(None, "A weight for each axis's loss, in the order of the radices.")
    head_learning_rate: float | None = _option(None, "The default follows the head's width and the batch size.")
    ngram_learning_rate: float | None = _option(None, "An n-gram table's. The default follows the batch size.")
    place_labels: str = _option("once", "Place labels if they are not yet placed, again, or never.", choices=PLACING)
    placement_warmup_steps: int | None = _option(
        None, "Steps to train before placing. The default is 0, or a tenth of the run for an untrained backbone."
    )
    row_updates: bool = _option(True, "Train a large tree, or n-grams, with RowAdamW, in place of AdamW.")
    settle_beam: bool = _option(True, "After training, choose the prediction beam on the evaluation inputs.")
    calibrate: bool = _option(True, "After training, calibrate the scores and thresholds on the evaluation rows.")
    eval_top_k: int = _option(5, "The labels that evaluation and prediction keep for each example.")

    def __post_init__(self) -> None:
        if self.place_labels not in PLACING:
            raise ValueError(f"place_labels is {self.place_labels!r}, but must be one of {', '.join(PLACING)}")
        for name, least in LEAST.items():
            if (value := getattr(self, name)) is not None and not value >= least:
                raise ValueError(f"{name} is {value}, but must be at least {least}")
        super().__post_init__()


def option(args: TrainingArguments, name: str) -> Any:
    """Return one of our options, or its default if `args` are plain `TrainingArguments`."""
    return getattr(args, name, getattr(MixedRadixTrainingArguments, name))
