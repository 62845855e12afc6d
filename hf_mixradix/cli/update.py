"""`update`: reading its files, saving the updated model, and saying what changed."""

from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from ..models.rulings import READ_PREFIX
from ..recipe.saving import save_model
from ..recipe.updating import ChangedRow, Comparison, listed_labels, recode_model, update_model
from ..serving.predictor import Predictor
from ..tables.examples import Examples
from ..tables.label_file import LabelFile
from ..tables.reading import SHOWN_ROWS, InputTable, plain_label
from ..tasks.base import MixedRadixModel
from .predictor import examples_for, file_name, model_of, usual_accuracy
from .summary import THRESHOLDS_DROPPED, quality


def update_and_save(
    predictor: Predictor,
    corrections_table: InputTable | None,
    validation_table: InputTable | None,
    code_book: LabelFile | None,
    retired: Collection[str],
    revision: Sequence[tuple[str, str]],
    output_dir: Path,
) -> str:
    model = model_of(predictor)
    corrections = examples_for(predictor, corrections_table)
    validation = examples_for(predictor, validation_table)
    retired = [plain_label(name) for name in retired]
    was_calibrated = model.calibration is not None
    ruled = _ruled_texts(model)
    if revision:
        recode_model(model, revision, corrections, code_book)
    report = update_model(model, corrections, validation, code_book, retired, usual_accuracy(predictor))
    save_model(model, output_dir, _updated_record(predictor, report.learnt), file_name(validation_table))

    lines = [f"Saved {output_dir}."]
    if report.added:
        lines.append(f"Added {listed_labels(report.added)}.")
    if report.retired:
        lines.append(f"Retired {listed_labels(report.retired)}.")
    lapsed = len(ruled - _ruled_texts(model))
    if lapsed:
        lines.append(f"{lapsed:,} ruling(s) lapsed, as their codes are gone or split.")
    if report.corrections:
        lines.append(f"Of the {len(report.learnt):,} corrections, {_shares(report.corrections, '.0%')}.")
    if report.validation:
        lines.append(f"Of the validation rows, {_shares(report.validation, '.1%')}.")
        lines += _listed("Mended", report.validation.mended)
        lines += _listed("Broke", report.validation.broken)
        lines.append(f"It is now {quality(model, validation)}")
    elif was_calibrated and model.calibration is None:
        lines.append(THRESHOLDS_DROPPED)
    return "\n".join(lines)


def _ruled_texts(model: MixedRadixModel) -> set[str]:
    return {key for key in model.config.code_book.rulings if not key.startswith(READ_PREFIX)}


def _shares(comparison: Comparison, style: str) -> str:
    return f"{comparison.right_before:{style}} were right before, and {comparison.right_after:{style}} are now"


def _listed(verb: str, rows: list[ChangedRow]) -> Iterator[str]:
    yield f"{verb} {len(rows):,}{':' if rows else '.'}"
    for row in rows[:SHOWN_ROWS]:
        yield f"  {row.text!r:.80}, coded {row.label!r}: from {row.before!r} to {row.after!r}"
    if len(rows) > SHOWN_ROWS:
        yield f"  and {len(rows) - SHOWN_ROWS:,} more"


def _updated_record(predictor: Predictor, corrections: Examples) -> dict[str, object]:
    """Add the corrections to each label's number of training examples, if the model's folder records those."""
    if "counts" not in predictor.record:
        return predictor.record
    old_counts = dict(enumerate(predictor.record["counts"]))
    new_counts = corrections.counts()
    counts = [old_counts.get(index, 0) + new_counts[name] for index, name in predictor.model.config.id2label.items()]
    return {**predictor.record, "counts": counts}
