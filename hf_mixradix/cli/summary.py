"""Saying how good a model is, at the end of `train`, `update` and `compress`."""

from ..recipe.cross_fitting import NEW_TEXT_ACCURACY, UNSEEN_LABEL_COVERAGE
from ..recipe.data import TrainingData
from ..recipe.held_out import live_label_ids
from ..recipe.splitting import MIN_EXAMPLES
from ..tables.examples import Examples
from ..tasks.base import MixedRadixModel

SHOWN_PRECISIONS = (0.9, 0.95)
THRESHOLDS_DROPPED = "The old thresholds no longer hold, and are dropped. For new ones, give --validation-file."


def quality(model: MixedRadixModel, held_out: Examples) -> str:
    """Return two lines on a model that was finished on `held_out`: its accuracy, and what it can decide."""
    return f"{_accuracy(model, held_out)}.\n{_coverage(model)}"


def training_quality(model: MixedRadixModel, data: TrainingData) -> str:
    """Return how good a model that `train` made is, or why that is not known."""
    if len(data.held_out):
        return quality(model, data.held_out)
    if model.calibration is None:
        if len(data.train) < MIN_EXAMPLES:
            cause = f"nothing is held out of fewer than {MIN_EXAMPLES} rows"
        else:
            cause = "the saved model that it started from may have learnt some of these rows"
        return f"{cause}, so accuracy was not measured (--validation-file would do so)."

    metrics = model.fitted.metrics
    right = "right with its top label" if data.multi_label else "right"
    text = f"{model.fitted.accuracy or 0:.1%} {right} on {model.calibration.rows:,} held-out rows"
    if NEW_TEXT_ACCURACY in metrics:
        text += f" as they come in this file, and {metrics[NEW_TEXT_ACCURACY]:.1%} on those with a new text"
    text += f".\n{_coverage(model)}"
    if UNSEEN_LABEL_COVERAGE in metrics:
        text += f" At 0.9, {metrics[UNSEEN_LABEL_COVERAGE]:.0%} of the rows whose label it lacked got a decision."
    return text


def _accuracy(model: MixedRadixModel, held_out: Examples) -> str:
    right = "right with its top label" if held_out.multi_label else "right"
    rows = len(held_out)
    if model.config.code_book.has_rulings and model.calibration is not None:
        rows = model.calibration.rows
    text = f"{model.fitted.accuracy or 0:.1%} {right} on {rows:,} held-out rows"
    if rows < len(held_out):
        text += ", with no help from rulings"
    counts = held_out.counts()
    labels = live_label_ids(model).keys()
    unknown = sum(counts[label] for label in counts.keys() - labels - model.config.code_book.groups)
    if unknown and not held_out.multi_label:
        text += f", of which {unknown:,} have a label that the model lacks and count as wrong"
    unmeasured = len(labels - counts.keys())
    if unmeasured:
        text += f"; {unmeasured:,} labels have no row among them"
    return text


def _coverage(model: MixedRadixModel) -> str:
    calibration = model.calibration
    if calibration is None or not calibration.levels:
        return "It can promise no precision."
    shown = [level for level in calibration.levels if level.precision in SHOWN_PRECISIONS]
    if not shown:
        shown = [calibration.levels[-1]]
    offers = " and ".join(f"{level.coverage:.0%} at --precision {level.precision:g}" for level in shown)
    return f"Of such rows, it can decide about {offers}."
