"""Reading what `train` is given. Nothing here needs torch, so a fault in a file is reported at once."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from ..recipe.data import TrainingData, release_unused_memory, training_data
from ..tables.columns import Columns
from ..tables.examples import Examples
from ..tables.formats.arrow import read_split
from ..tables.formats.source import Reading
from ..tables.label_file import LabelFile
from ..tables.label_lists import check_single_labels
from ..tables.reading import InputTable, checked_rows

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

    train_file: Path | None
    validation_file: Path | None
    dataset: str | None
    code_book: LabelFile | None
    columns: Columns
    reading: Reading

    def read(self, seed: int) -> TrainingFiles:
        files = self._read_and_split(seed)
        release_unused_memory()
        return files

    def _read_and_split(self, seed: int) -> TrainingFiles:
        splits = self._read_dataset(self.dataset) if self.dataset else self._read_train_file()
        self._check_labels(splits.train)
        if self.validation_file is not None:
            table = InputTable(self.validation_file, self.columns, self.reading)
            validation = Examples.read(table.remembering(splits.columns, splits.train.multi_label))
            splits = splits._replace(validation=validation, validation_name=Path(table.name).name)
        data = training_data(
            splits.train,
            seed,
            splits.validation,
            splits.validation_name,
            label_texts=self.code_book.texts if self.code_book else None,
            label_parents=self.code_book.parents if self.code_book else None,
        )
        origin = splits.validation_name or f"rows held out from {self.dataset or 'the training file'}"
        return TrainingFiles(data, splits.columns, origin)

    def _check_labels(self, train: Examples) -> None:
        if self.code_book:
            self.code_book.check_has(train.counts().keys(), "the training rows")
        elif self.reading.multi_label is None and not train.multi_label and not train.are_images:
            check_single_labels(train.counts().keys())

    def _read_train_file(self) -> _Splits:
        if self.train_file is None:
            return _Splits(Examples.of((), multi_label=bool(self.reading.label_separator)), {})
        table = InputTable(self.train_file, self.columns, self.reading)
        train = Examples.read(table)
        return _Splits(train, table.to_remember)

    def _read_dataset(self, name: str) -> _Splits:
        from datasets import load_dataset

        dataset = load_dataset(name)
        if "train" not in dataset:
            raise ValueError(f"{name} has the splits {', '.join(dataset)}, but none called train")
        train, columns = self._read_split(dataset, "train", self.reading)
        if "validation" not in dataset or self.validation_file:
            return _Splits(train, columns)
        validation, _ = self._read_split(dataset, "validation", replace(self.reading, multi_label=train.multi_label))
        return _Splits(train, columns, validation, f"the validation split of {name}")

    def _read_split(self, dataset: "DatasetDict", split: str, reading: Reading) -> tuple[Examples, ColumnNames]:
        where = f"the {split} split of {self.dataset}"
        source = read_split(dataset[split], self.columns, where)
        return Examples.of(checked_rows(source, where, True, reading)), source.names
