"""`evaluate`: the metrics on a labelled file, and the report."""

import difflib
import itertools
from pathlib import Path
from typing import Any

from ..messages import say
from ..serving.evaluation import evaluate
from ..serving.predictor import Predictor
from ..serving.report import report_page
from ..tables.examples import Examples
from ..tables.files import replacing
from ..tables.reading import InputTable, plain_label
from .predictor import check_texts, table_for

COMPARED_NAMES = 10_000


def _likeness(first: str, second: str) -> float:
    return difflib.SequenceMatcher(None, first.casefold(), second.casefold()).quick_ratio()


def evaluate_file(predictor: Predictor, table: InputTable, report: Path | None) -> dict[str, Any]:
    examples, config = Examples.read(table_for(predictor, table)), predictor.model.config
    if not len(examples):
        raise ValueError(f"{table.name} has no rows")
    check_texts(predictor, examples.texts)
    # A model that was not trained by this command may spell its labels in any way.
    plain = {plain_label(name): index for index, name in enumerate(config.label_names or ())}
    ids = {**plain, **config.label2id} if plain else config.label2id
    results = evaluate(predictor, examples.texts, examples.labels, ids)
    if results.unseen:
        stranger = results.unseen[0]
        alike = max(itertools.islice(ids, COMPARED_NAMES), key=lambda name: _likeness(name, stranger))
        wrong = (
            "have a label that the model lacks"
            if predictor.multi_label
            else "count as wrong, as the model lacks their label"
        )
        say(
            f"{results.metrics['unseen_label_rows']:,} of {len(examples):,} rows {wrong}. "
            f"One is {stranger!r}; the model has labels such as {alike!r}."
        )
    if report:
        with replacing(report) as file:
            file.write(report_page(results, f"{Path(predictor.name).name} on {Path(table.name).name}"))
    return results.metrics
