"""The options that `MixedRadixTrainer` adds to `TrainingArguments`."""

from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar, overload

from transformers import TrainingArguments

T = TypeVar("T")

PLACEMENT_MODES = ("once", "again", "never")
MINIMUMS = {"head_learning_rate": 0, "ngram_learning_rate": 0, "placement_warmup_steps": 0, "eval_top_k": 1}


def _field(default: T, help: str, **metadata: Any) -> T:
    """Declare a field with the metadata that `HfArgumentParser` reads."""
    return field(default=default, metadata={"help": help, **metadata})


@dataclass
class MixedRadixTrainingArguments(TrainingArguments):
    """`TrainingArguments`, plus the options of `MixedRadixTrainer`. With plain arguments, these defaults apply."""

    axis_weights: list[float] | None = _field(None, "A weight for each axis's loss, in the order of the radices.")
    head_learning_rate: float | None = _field(
        None, "The head's learning rate. The default depends on its width and on the batch size."
    )
    ngram_learning_rate: float | None = _field(
        None, "The learning rate of n-gram embeddings. The default depends on the batch size."
    )
    place_labels: str = _field(
        "once", "Place the labels if they are not yet placed, again, or never.", choices=PLACEMENT_MODES
    )
    placement_warmup_steps: int | None = _field(
        None, "Steps to train before placing. The default is 0, or a tenth of the run for an untrained backbone."
    )
    row_updates: bool = _field(True, "Train a large tree, or n-grams, with RowAdamW in place of AdamW.")
    settle_beam: bool = _field(True, "After training, tune the search on the evaluation inputs.")
    calibrate: bool = _field(True, "After training, calibrate the scores and thresholds on the evaluation examples.")
    eval_top_k: int = _field(5, "The number of labels that evaluation and prediction keep for each example.")
    eval_exclude_seen: bool = _field(
        False, "Whether a language model's evaluation leaves the earlier tokens out of each position's ranking."
    )

    def __post_init__(self) -> None:
        if self.place_labels not in PLACEMENT_MODES:
            raise ValueError(f"place_labels is {self.place_labels!r}, but must be one of {', '.join(PLACEMENT_MODES)}")
        for name, minimum in MINIMUMS.items():
            value = getattr(self, name)
            if value is not None and not value >= minimum:  # Written so that NaN fails too.
                raise ValueError(f"{name} is {value}, but must be at least {minimum}")
        super().__post_init__()


@overload
def option(args: TrainingArguments, name: Literal["axis_weights"]) -> list[float] | None: ...
@overload
def option(args: TrainingArguments, name: Literal["head_learning_rate", "ngram_learning_rate"]) -> float | None: ...
@overload
def option(args: TrainingArguments, name: Literal["place_labels"]) -> str: ...
@overload
def option(args: TrainingArguments, name: Literal["placement_warmup_steps"]) -> int | None: ...
@overload
def option(
    args: TrainingArguments, name: Literal["row_updates", "settle_beam", "calibrate", "eval_exclude_seen"]
) -> bool: ...
@overload
def option(args: TrainingArguments, name: Literal["eval_top_k"]) -> int: ...
def option(args: TrainingArguments, name: str) -> object:
    """Return one of the options above, or its default if `args` are plain `TrainingArguments`."""
    default = getattr(MixedRadixTrainingArguments, name)
    return getattr(args, name, default)
