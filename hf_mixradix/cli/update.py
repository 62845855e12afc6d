"""`update`: reading its files, saving the updated model, and saying what changed."""

from collections.abc import Collection
from pathlib import Path

from ..recipe.saving import save_model
from ..recipe.updating import listed_labels, update_model
from ..serving.predictor import Predictor
from ..tables.examples import Examples
from ..tables.label_file import LabelFile
from ..tables.reading import InputTable, plain_label
from .predictor import examples_for, file_name, model_of, usual_accuracy
from .summary import THRESHOLDS_DROPPED, quality


def update_and_save(
    predictor: Predictor,
    corrections_table: InputTable | None,
    validation_table: InputTable | None,
    code_book: LabelFile | None,
    retired: Collection[str],
    output_dir: Path,
) -> str:
    model = model_of(predictor)
    corrections = examples_for(predictor, corrections_table)
    validation = examples_for(predictor, validation_table)
    retired = [plain_label(name) for name in retired]
    was_calibrated = model.calibration is not None
    report = update_model(model, corrections, validation, code_book, retired, usual_accuracy(predictor))
    save_model(model, output_dir, _updated_record(predictor, corrections), file_name(validation_table))

    lines = [f"Saved {output_dir}."]
    if report.added:
        lines.append(f"Added {listed_labels(report.added)}.")
    if report.retired:
        lines.append(f"Retired {listed_labels(report.retired)}.")
    if len(corrections):
        lines.append(
            f"Of the {len(corrections):,} corrections, {report.corrections_right_before:.0%} were right before, "
            f"and {report.corrections_right_after:.0%} are now."
        )
    if len(validation):
        lines.append(f"It was {report.accuracy_before:.1%} right, and is now {quality(model, validation)}")
    elif was_calibrated and model.calibration is None:
        lines.append(THRESHOLDS_DROPPED)
    return "\n".join(lines)


def _updated_record(predictor: Predictor, corrections: Examples) -> dict[str, object]:
    """Add the corrections to each label's number of training examples, if the model's folder records those."""
    if "counts" not in predictor.record:
        return predictor.record
    old_counts = dict(enumerate(predictor.record["counts"]))
    new_counts = corrections.counts()
    counts = [old_counts.get(index, 0) + new_counts[name] for index, name in predictor.model.config.id2label.items()]
    return {**predictor.record, "counts": counts}
