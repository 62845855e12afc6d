"""What `train` is asked to do, and the rows that it does it on. Faults in either are found before torch is loaded."""

import random
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from .columns import Columns
from .files import check_free
from .tables import Row, Table, checked_row

VALIDATION_SHARE = 0.1
MAX_VALIDATION = 5000
LEAST_VALIDATION = 5
KEPT_PER_LABEL = 2


@dataclass(frozen=True)
class TrainOptions:
    train_file: Path | None
    validation_file: Path | None
    dataset: str | None
    text_column: str | None
    label_column: str | None
    encoding: str
    model: str
    output_dir: Path
    freeze_backbone: bool
    epochs: float | None
    batch_size: int | None
    learning_rate: float | None
    max_length: int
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
    columns: dict[str, str]


def read_training_data(options: TrainOptions) -> TrainingData:
    check_free(options.output_dir, options.overwrite or options.resume, " or --resume")
    columns = Columns({"text": options.text_column, "label": options.label_column})
    if options.train_file is not None:
        table = Table(options.train_file, columns, options.encoding)
        data = TrainingData(list(table), [], table.names)
    else:
        data = _from_hub(str(options.dataset), columns)
    if len(labels := {row.label for row in data.train}) < 2:
        raise ValueError(f"the training rows hold {len(labels)} label(s), but a classifier needs at least 2")
    if options.validation_file is not None:
        held = Table(options.validation_file, Columns(columns.asked, data.columns), options.encoding)
        return data._replace(validation=list(held))
    return data if data.validation else TrainingData(*hold_out(data.train, options.seed), data.columns)


def hold_out(rows: list[Row], seed: int) -> tuple[list[Row], list[Row]]:
    """Return training and validation rows. Every label keeps two rows, and a small file is not split."""
    wanted, left = min(MAX_VALIDATION, int(VALIDATION_SHARE * len(rows))), Counter(row.label for row in rows)
    held: set[int] = set()
    for index in random.Random(seed).sample(range(len(rows)), len(rows)) if wanted >= LEAST_VALIDATION else ():
        if len(held) < wanted and left[rows[index].label] > KEPT_PER_LABEL:
            left[rows[index].label] -= 1
            held.add(index)
    return [row for index, row in enumerate(rows) if index not in held], [rows[index] for index in sorted(held)]


def _from_hub(name: str, columns: Columns) -> TrainingData:
    from datasets import ClassLabel, load_dataset

    splits: Any = load_dataset(name)
    if "train" not in splits:
        raise ValueError(f"{name} has the splits {', '.join(splits)}, but none called train")
    header = splits["train"].column_names
    text, label = (header[index] for index in columns.find(header, name))

    def rows(split: str) -> list[Row]:
        table = splits[split].select_columns([text, label]).to_dict()
        feature, labels = splits[split].features[label], table[label]
        if isinstance(feature, ClassLabel):
            labels = [None if index is None or index < 0 else feature.names[index] for index in labels]
        pairs = enumerate(zip(table[text], labels, strict=True), 1)
        return [checked_row(f"{name}, {split} row {number}", cells) for number, cells in pairs]

    return TrainingData(
        rows("train"), rows("validation") if "validation" in splits else [], {"text": text, "label": label}
    )
