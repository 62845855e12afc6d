"""`update`: a saved model, with corrections, new codes and retired ones."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from ..fitting.set_metrics import LARGEST_SET
from ..messages import say
from ..recipe.data import TrainingData
from ..recipe.dataset import ExampleDataset
from ..recipe.held_out import Validation, live_labels
from ..recipe.splitting import count_repeated
from ..tables.examples import Examples
from ..tables.label_file import LabelFile
from ..tables.reading import InputTable, plain_label
from .predictor import Predictor, file_name, table_for
from .summary import save, summary

SHOWN = 8


def update_and_save(
    predictor: Predictor,
    corrections: InputTable | None,
    validation: InputTable | None,
    book: LabelFile | None,
    retired: Collection[str],
    folder: Path,
) -> str:
    """Save the updated model in `folder`, and return what changed."""
    model, nothing = predictor.model, Examples.of((), predictor.multi_label)
    rows, held = (Examples.read(table_for(predictor, t)) if t else nothing for t in (corrections, validation))
    retired, counts = sorted(set(map(plain_label, retired))), rows.counts()
    live = live_labels(model)
    new = sorted({*counts, *(book.leaves if book else ())} - model.config.label2id.keys() - set(retired))
    _check(model, live, new, counts.keys(), retired, book)
    if len(held) and len(rows) and 2 * (repeated := count_repeated(held, rows)) > len(held):
        raise ValueError(f"{repeated:,} rows of --validation-file are among the corrections; give a sample of others")

    was_calibrated, model.processing_class = model.calibration is not None, predictor.processor
    before = _share_right(predictor, rows), Validation(model, held).unseen_accuracy(predictor)
    if book:
        model.config.code_book = model.config.code_book.updated(
            (), book.texts, {name: book.parents.get(name) for name in book.texts}
        )
    model.update(ExampleDataset(rows, predictor.processor), add=new, remove=retired, batch_size=128)
    data = TrainingData(rows, held, [])
    Validation(model, held).precompute(model).calibrate(model)

    names, old = model.config.id2label.values(), dict(enumerate(predictor.record.get("counts", ())))
    record = predictor.record | {"counts": [old.get(index, 0) + counts[name] for index, name in enumerate(names)]}
    details = {"corrections": len(rows), "labels added": len(new), "labels retired": len(retired)}
    save(model, folder, record, str(folder), dataset=file_name(validation), training=details)
    lines = [
        f"Saved {folder}.",
        *(f"{verb} {_listed(part)}." for verb, part in (("Added", new), ("Retired", retired)) if part),
    ]
    if len(rows):
        now = _share_right(predictor, rows)
        lines.append(f"Of the {len(rows):,} corrections, {before[0]:.0%} were right before, and {now:.0%} are now.")
    if len(held):
        lines.append(f"It was {before[1]:.1%} right, and is now {summary(model, data)}")
    elif was_calibrated and model.calibration is None:
        lines.append("The old thresholds no longer hold, and are dropped. For new ones, give --validation-file.")
    return "\n".join(lines)


def _share_right(predictor: Predictor, rows: Examples) -> float:
    """Return the share of rows whose best label is theirs or, with several, whose likely labels are exactly theirs."""
    if not predictor.multi_label:
        return Validation(predictor.model, rows).accuracy(predictor.model)
    answers = predictor.predict(rows.texts, top_k=LARGEST_SET)
    found = ({one["label"] for one in answer["predictions"] if one["score"] > 0.5} for answer in answers)
    return sum(labels == set(right) for labels, right in zip(found, rows.labels, strict=True)) / max(1, len(rows))


def _check(
    model: Any, live: set[str], new: list[str], used: Collection[str], retired: list[str], book: LabelFile | None
) -> None:
    if absent := [name for name in retired if name not in model.config.label2id]:
        raise ValueError(
            f"--retire names {_listed(absent)}, which the model lacks; its own are spelt like {min(live)!r}"
        )
    if both := sorted(name for name in used if name in retired or (name in model.config.label2id and name not in live)):
        raise ValueError(f"the corrections have {_listed(both)}, which are retired; give those rows a new code")
    if book:
        book.check_has([name for name in new if name in used], "the corrections")
        if kept := sorted(live - book.texts.keys() - set(retired)):
            say(f"{book.name} lacks {_listed(kept)}, which the model keeps unless you --retire them.")
    elif new and model.config.label_texts:
        raise ValueError(f"the model's code book lacks {_listed(new)}; mend the rows, or give the new --label-file")


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - SHOWN:,} more" if len(names) > SHOWN else ""
    return f"{len(names):,} label(s): {', '.join(map(repr, names[:SHOWN]))}{more}"
