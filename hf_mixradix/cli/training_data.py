"""What `train` is asked to do, and the rows that it does it on. Faults in either are found before torch is loaded."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from .columns import Columns
from .console import say
from .files import check_free
from .formats.arrow import read_split
from .formats.source import Reading
from .holdout import hold_out, text_key
from .label_lists import check_single_labels
from .tables import Row, Table, checked_rows

DEFAULT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
NGRAMS = "ngrams"
"""The `--model` that is made from the training texts."""
USUAL_LENGTH = 256


@dataclass(frozen=True)
class TrainOptions:
    train_file: Path | None
    validation_file: Path | None
    dataset: str | None
    columns: Columns
    reading: Reading
    whole_labels: bool
    model: str | None
    """None leaves the choice between n-grams alone and `DEFAULT_MODEL` to training."""
    ngrams: bool | None
    output_dir: Path
    freeze_backbone: bool
    epochs: float | None
    batch_size: int | None
    learning_rate: float | None
    max_length: int | None
    kind: str | None
    rank: int | None
    seed: int
    resume: bool
    overwrite: bool
    push_to_hub: str | None
    private: bool


class TrainingData(NamedTuple):
    train: list[Row]
    validation: list[Row]
    origin: str
    """Where the validation rows come from."""
    columns: Mapping[str, list[str]]


def read_training_data(options: TrainOptions) -> TrainingData:
    check_free(options.output_dir, options.overwrite or options.resume, " or --resume")
    if options.train_file is not None:
        table = Table(options.train_file, options.columns, options.reading)
        data = TrainingData(list(table), [], "", table.names)
    else:
        data = _from_hub(str(options.dataset), options)
    if len(labels := {row.label for row in data.train}) < 2:
        raise ValueError(f"the training rows hold {len(labels)} label(s), but a classifier needs at least 2")
    if not options.whole_labels:
        check_single_labels(labels)
    if options.validation_file is not None:
        table = Table(options.validation_file, options.columns, options.reading).remembering(data.columns)
        data = data._replace(validation=list(table), origin=Path(table.name).name)
    if not data.origin:
        origin = f"rows held out from {options.dataset or 'the training file'}"
        return TrainingData(*hold_out(data.train, options.seed), origin, data.columns)
    if labels.isdisjoint(row.label for row in data.validation):
        raise ValueError(
            f"no row of {data.origin} has one of the training labels, such as {min(labels)!r}; "
            "spell the labels alike in both, or give another --validation-file"
        )
    trained = set(map(text_key, data.train))
    if repeated := sum(text_key(row) in trained for row in data.validation):
        say(f"{repeated:,} of the {len(data.validation):,} rows of {data.origin} repeat a training text.")
    return data


def _from_hub(name: str, options: TrainOptions) -> TrainingData:
    from datasets import load_dataset

    splits: Any = load_dataset(name)
    if "train" not in splits:
        raise ValueError(f"{name} has the splits {', '.join(splits)}, but none called train")

    def read(split: str) -> tuple[list[Row], Mapping[str, list[str]]]:
        source = read_split(splits[split], options.columns, where := f"the {split} split of {name}")
        return list(checked_rows(source, where, True, options.reading.skip_bad_rows)), source.names

    train, columns = read("train")
    if "validation" not in splits or options.validation_file:
        return TrainingData(train, [], "", columns)
    return TrainingData(train, read("validation")[0], f"the validation split of {name}", columns)
