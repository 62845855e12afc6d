"""What `train` is asked to do, and the rows that it does it on. Faults in either are found before torch is loaded."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from ..messages import say
from ..tables.columns import Columns
from ..tables.examples import Examples
from ..tables.files import check_free
from ..tables.formats.arrow import read_split
from ..tables.formats.source import Reading
from ..tables.label_file import read_label_file
from ..tables.label_lists import check_single_labels
from ..tables.reading import InputTable, checked_rows
from .holdout import hold_out, repeated_rows, sample_of_repeats

DEFAULT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
DEFAULT_IMAGE_MODEL = "facebook/dinov2-small"
NGRAMS = "ngrams"
"""The `--model` that is made from the training texts."""
USUAL_LENGTH = 256


@dataclass(frozen=True)
class TrainOptions:
    train_file: Path | None
    validation_file: Path | None
    dataset: str | None
    label_file: Path | None
    label_sheet: str | None
    columns: Columns
    reading: Reading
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
    train: Examples
    validation: Examples
    origin: str = ""
    """Where the validation rows come from."""
    columns: Mapping[str, list[str]] = {}
    """For `InputTable.remembering`."""
    label_names: list[str] = []  # noqa: RUF012
    """Those of the training file and of the code book, sorted."""
    label_texts: dict[str, str] | None = None
    label_parents: dict[str, str] | None = None
    """Both also cover the code book's groups, which are no labels."""
    repeats: Examples | None = None
    """The held-out texts are all new. These rows stand for the others that will come."""

    @property
    def multi_label(self) -> bool:
        return self.train.multi_label


def read_training_data(options: TrainOptions) -> TrainingData:
    check_free(options.output_dir, options.overwrite or options.resume, " or --resume")
    book = options.label_file and read_label_file(options.label_file, options.reading.encoding, options.label_sheet)
    data = _training_rows(options)
    labels = set(data.train.counts())
    if options.reading.multi_label is None and not (data.multi_label or data.train.are_images or book):
        check_single_labels(labels)
    if book:
        book.check_has(labels, "the training rows")
        labels |= book.leaves
        data = data._replace(label_texts=book.texts, label_parents=book.parents or None)
    if len(labels) < 2:
        raise ValueError(f"the training rows hold {len(labels)} label(s), but a classifier needs at least 2")
    data = data._replace(label_names=sorted(labels))
    if options.validation_file is not None:
        table = InputTable(options.validation_file, options.columns, options.reading)
        validation = Examples.read(table.remembering(data.columns, data.multi_label))
        data = data._replace(validation=validation, origin=Path(table.name).name)
    if data.origin:
        _check_validation(data)
        return data
    train, validation = hold_out(data.train, options.seed, at_random=bool(book))  # A code with no row has its text.
    origin = f"rows held out from {options.dataset or 'the training file'}"
    repeats = sample_of_repeats(train, len(validation), options.seed)
    data = data._replace(train=train, validation=validation, origin=origin, repeats=repeats)
    import pyarrow

    pyarrow.default_memory_pool().release_unused()  # It would keep the whole file's table, which is as large again.
    return data


def _training_rows(options: TrainOptions) -> TrainingData:
    if options.dataset:
        return _from_hub(options.dataset, options)
    if options.train_file is None:
        nothing = Examples.of((), multi_label=bool(options.reading.label_separator))
        return TrainingData(nothing, nothing)
    table = InputTable(options.train_file, options.columns, options.reading)
    train = Examples.read(table)
    return TrainingData(train, train.take([]), columns=table.to_remember)


def _check_validation(data: TrainingData) -> None:
    if data.validation.are_images != data.train.are_images:
        raise ValueError(f"--validation-file is {data.origin}; give a folder for images, and a table for texts")
    if data.validation.counts().keys().isdisjoint(data.label_names):
        raise ValueError(
            f"no row of {data.origin} has one of the training labels, such as {data.label_names[0]!r}; "
            "spell the labels alike in both, or give another --validation-file"
        )
    if repeated := repeated_rows(data.validation, data.train):
        say(f"{repeated:,} of the {len(data.validation):,} rows of {data.origin} repeat a training text.")


def _from_hub(name: str, options: TrainOptions) -> TrainingData:
    from datasets import load_dataset

    splits: Any = load_dataset(name)
    if "train" not in splits:
        raise ValueError(f"{name} has the splits {', '.join(splits)}, but none called train")

    def read(split: str, reading: Reading) -> tuple[Examples, Mapping[str, list[str]]]:
        source = read_split(splits[split], options.columns, where := f"the {split} split of {name}")
        return Examples.of(checked_rows(source, where, True, reading)), source.names

    train, columns = read("train", options.reading)
    if "validation" not in splits or options.validation_file:
        return TrainingData(train, train.take([]), "", columns)
    validation, _ = read("validation", replace(options.reading, multi_label=train.multi_label))
    return TrainingData(train, validation, f"the validation split of {name}", columns)
