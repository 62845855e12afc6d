"""Compressing a model as far as its held-out examples allow, and calibrating it on them again."""

from ..fitting.compression import CompressionReport
from ..messages import worded
from ..tables.examples import Examples
from ..tasks.base import MixedRadixModel
from .data import fully_coded
from .held_out import HeldOut, live_label_ids


def compress_model(
    model: MixedRadixModel,
    validation: Examples | None,
    max_loss: float | None,
    bits: float | None,
    usual_accuracy: float | None,
) -> CompressionReport:
    """Compress the model in place. Without `validation` it loses its thresholds.

    Args:
        usual_accuracy: On the model's own held-out examples, if it is known. Far more shows training examples.
    """
    if validation is None:
        model.drop_calibration()  # The caller says so. `compress` would warn of it too.
        encoded = None
    else:
        encoded = _checked_held_out(model, validation, usual_accuracy).encoded(model)
    report = model.compress(encoded, max_loss=max_loss, bits=bits)

    model.trained_with = {"bits for a label's weight": report.label_bits}
    if report.ngram_bits:
        model.trained_with["bits for an n-gram's weight"] = report.ngram_bits
    if report.token_bits:
        model.trained_with["bits for a token's weight"] = report.token_bits
    return report


def _checked_held_out(model: MixedRadixModel, validation: Examples, usual_accuracy: float | None) -> HeldOut:
    if validation.counts().keys().isdisjoint(live_label_ids(model)):
        name = worded("validation", "--validation-file")
        raise ValueError(f"no row of {name} has one of the model's labels, so no loss can be measured")
    held_out = HeldOut(fully_coded(validation, model.config.label2id, model.config.code_book.parents))
    held_out.check_unseen(held_out.accuracy(model), usual_accuracy)
    return held_out
