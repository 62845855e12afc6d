"""Reading what `train` is given. Nothing here needs torch, so a fault in a file is reported at once."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from ..recipe.data import TrainingData, training_data
from ..tables.columns import Columns
from ..tables.examples import Examples
from ..tables.formats.arrow import read_split
from ..tables.formats.source import Reading
from ..tables.label_lists import check_single_labels
from ..tables.reading import InputTable, checked_rows
from .code_book import CodeBookFiles

if TYPE_CHECKING:
    from datasets import DatasetDict

ColumnNames = Mapping[str, list[str]]
"""What a model remembers of its training file, for `InputTable.remembering`."""


class TrainingFiles(NamedTuple):
    """What was read."""

    data: TrainingData
    columns: ColumnNames
    held_out_origin: str
    """For the model card."""


class _Splits(NamedTuple):
    train: Examples
    columns: ColumnNames
    validation: Examples | None = None
    validation_name: str = ""


@dataclass(frozen=True)
class TrainingSources:
    """The flags of `train` that say what to read, and how."""

    train_files: Sequence[Path]
    validation_files: Sequence[Path]
    dataset: str | None
    code_book: CodeBookFiles | None
    columns: Columns
    reading: Reading

    def read(self) -> TrainingFiles:
        splits = self._read_dataset(self.dataset) if self.dataset else self._read_train_file()
        labels = splits.train.counts().keys()
        label_file = self.code_book.read(labels) if self.code_book else None
        if label_file:
            label_file.check_has(labels, "the training rows")
        elif self.reading.multi_label is None and not splits.train.multi_label and not splits.train.are_images:
            check_single_labels(labels)
        if self.validation_files:
            table = InputTable(self.validation_files, self.columns, self.reading)
            validation = Examples.read(table.remembering(splits.columns, splits.train.multi_label))
            splits = splits._replace(validation=validation, validation_name=table.short_name)
        data = training_data(
            splits.train,
            splits.validation,
            splits.validation_name,
            label_texts=label_file.texts if label_file else None,
            label_parents=label_file.parents if label_file else None,
        )
        origin = splits.validation_name
        if not len(data.held_out):
            origin = f"rows held out from {self.dataset or 'the training file'}"
        return TrainingFiles(data, splits.columns, origin)

    def _read_train_file(self) -> _Splits:
        if not self.train_files:
            return _Splits(Examples.of((), multi_label=bool(self.reading.label_separator)), {})
        table = InputTable(self.train_files, self.columns, self.reading)
        train = Examples.read(table)
        return _Splits(train, table.to_remember)

    def _read_dataset(self, name: str) -> _Splits:
        from datasets import load_dataset

        dataset = load_dataset(name)
        if "train" not in dataset:
            raise ValueError(f"{name} has the splits {', '.join(dataset)}, but none called train")
        train, columns = self._read_split(dataset, "train", self.reading)
        if "validation" not in dataset or self.validation_files:
            return _Splits(train, columns)
        validation, _ = self._read_split(dataset, "validation", replace(self.reading, multi_label=train.multi_label))
        return _Splits(train, columns, validation, f"the validation split of {name}")

    def _read_split(self, dataset: "DatasetDict", split: str, reading: Reading) -> tuple[Examples, ColumnNames]:
        where = f"the {split} split of {self.dataset}"
        source = read_split(dataset[split], self.columns, where)
        return Examples.of(checked_rows(source, where, True, reading)), source.names
