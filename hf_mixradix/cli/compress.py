"""`compress`: reading its file, saving the smaller model, and saying what it lost."""

from pathlib import Path

from ..recipe.compressing import compress_model
from ..recipe.saving import save_model
from ..serving.predictor import Predictor
from ..tables.reading import InputTable
from .predictor import examples_for, file_name, model_of, usual_accuracy
from .summary import THRESHOLDS_DROPPED, quality


def compress_and_save(
    predictor: Predictor,
    validation_table: InputTable | None,
    max_loss: float | None,
    bits: float | None,
    output_dir: Path,
) -> str:
    model = model_of(predictor)
    validation = None if validation_table is None else examples_for(predictor, validation_table)
    was_calibrated = model.calibration is not None
    report = compress_model(model, validation, max_loss, bits, usual_accuracy(predictor))
    save_model(model, output_dir, predictor.record, file_name(validation_table))

    lines = [f"Saved {output_dir}.", str(report)]
    if validation is not None:
        lines.append(f"It is now {quality(model, validation)}")
    elif was_calibrated:
        lines.append(THRESHOLDS_DROPPED)
    return "\n".join(lines)
