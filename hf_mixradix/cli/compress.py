"""`compress`: a saved model, in a fraction of the bytes."""

from pathlib import Path

from ..recipe.data import TrainingData
from ..recipe.held_out import Validation
from ..tables.examples import Examples
from ..tables.reading import InputTable
from .predictor import Predictor, file_name, table_for
from .summary import save, summary


def compress_and_save(
    predictor: Predictor, validation: InputTable | None, max_loss: float, bits: float | None, folder: Path
) -> str:
    """Save the compressed model in `folder`, and return its size and what it lost."""
    model, nothing = predictor.model, Examples.of((), predictor.multi_label)
    held = Examples.read(table_for(predictor, validation)) if validation else nothing
    data = TrainingData(nothing, held, [])
    was_calibrated, model.processing_class = model.calibration is not None, predictor.processor
    rows = Validation(model, held).precompute(model)
    if validation and not rows.known:
        raise ValueError(f"no row of {validation.name} has one of the model's labels, so no loss can be measured")
    rows.unseen_accuracy(predictor)
    model.config.calibration = None  # The thresholds are found below, on the rows with unknown labels too.
    report = model.compress(rows.known or None, max_loss=max_loss, bits=bits, batch_size=128)
    rows.calibrate(model)
    sizes = {"bits for a label's weight": report.label_bits, "bits for an n-gram's weight": report.ngram_bits}
    details = {name: size for name, size in sizes.items() if size}
    save(model, folder, predictor.record, str(folder), dataset=file_name(validation), training=details)
    lines = [f"Saved {folder}.", str(report)]
    if validation:
        lines.append(f"It is now {summary(model, data)}")
    elif was_calibrated:
        lines.append("The old thresholds no longer hold, and are dropped. For new ones, give --validation-file.")
    return "\n".join(lines)
