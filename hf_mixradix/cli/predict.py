"""The `predict` command: it joins a `Predictor` to the table writers, and reports on the decisions."""

from collections.abc import Sequence
from pathlib import Path

from ..fitting.decisions import Decider
from ..heads.promises import Calibration, PrecisionLevel
from ..messages import say
from ..serving.predictor import ROWS_AT_ONCE, Predictor
from ..tables.reading import InputTable
from ..tables.writers.block import OutputColumns
from ..tables.writers.output import InputBatches, Predictions, write_predictions
from .predictor import check_texts, table_for


def predict_file(
    predictor: Predictor,
    table: InputTable,
    output: Path | None,
    top_k: int,
    precision: float | None,
    back_off: bool,
    explain: bool,
) -> None:
    """Write each row of `table` with its `top_k` best labels and, if a `precision` is given, its decision."""
    table = table_for(predictor, table)
    k = min(top_k, predictor.model.head.num_labels)
    decider = None
    if precision is not None:
        decider = Decider(predictor.model, precision, back_off)
        calibration = predictor.model.calibration
        assert calibration is not None  # The Decider refuses a model without one.
        _say_promise(calibration, decider.level, back_off)

    has_rulings = predictor.model.config.code_book.has_rulings

    def predict(texts: list[str]) -> Predictions:
        found = predictor.shortlists(texts, k, decider)
        notes: dict[str, Sequence[object]] = {}
        if has_rulings:
            kinds = {index: ruling.kind for index, ruling in found.rulings.items()}
            notes["ruling"] = [kinds.get(index) for index in range(len(texts))]
        if explain:
            notes["explanation"] = predictor.explanations(texts, found)
        return Predictions(found.labels, found.scores, found.decisions, notes)

    batches = InputBatches(table, ROWS_AT_ONCE)
    check_texts(predictor, [row.text for row in batches.first])
    columns = OutputColumns(
        describe_label=predictor.described,
        label_texts=predictor.texts,
        k=k,
        multi_label=predictor.multi_label,
        has_text=not predictor.reads_images,
        has_decision=decider is not None,
        notes=list(predict([]).notes),
    )
    counts = write_predictions(batches, predict, columns, output)
    if decider is not None and counts.written:
        say(f"Decided {counts.decided:,} of {counts.written:,} rows ({counts.decided / counts.written:.0%}).")


def _say_promise(calibration: Calibration, level: PrecisionLevel, back_off: bool) -> None:
    coverage = level.coverage
    if back_off:
        coverage += level.parent_coverage
    say(
        f"Deciding from a score of {level.threshold:.3g}. With {calibration.confidence:.0%} confidence, at least "
        f"{100 * level.precision:g}% of the decisions are right on rows like the {calibration.rows:,} that were held "
        f"out, of which {coverage:.0%} got one."
    )
    if back_off and level.parent_threshold is None:
        say("The held-out rows do not show that precision for parents, so no decision backs off.")
