"""`evaluate`: the metrics on a labelled file, and the report."""

import difflib
import itertools
from collections.abc import Iterable, Mapping
from pathlib import Path

from ..messages import say
from ..serving.evaluation import evaluate
from ..serving.predictor import Predictor
from ..serving.report import report_page
from ..tables.files import replacing
from ..tables.reading import InputTable, plain_label
from .predictor import check_texts, examples_for, file_name

MAX_COMPARED_NAMES = 10_000
"""A limit on the time that a hint about spelling may take."""


def evaluate_file(predictor: Predictor, table: InputTable, report: Path | None) -> Mapping[str, float]:
    examples = examples_for(predictor, table)
    if len(examples) == 0:
        raise ValueError(f"{table.name} has no rows")
    check_texts(predictor, examples.texts)
    label_ids = _label_ids(predictor)
    results = evaluate(predictor, examples.texts, examples.labels, label_ids)
    grouped = len(examples) - len(results.rankings)
    if grouped:
        say(f"{grouped:,} rows are coded only to a group, and count only in the accuracy at each level.")
    if results.metrics["unseen_label_rows"]:
        unseen = min(results.unseen, key=predictor.model.config.code_book.groups.__contains__)
        if predictor.multi_label:
            effect = "have a label that the model lacks"
        else:
            effect = "count as wrong, as the model lacks their label"
        say(
            f"{results.metrics['unseen_label_rows']:,} of {len(examples):,} rows {effect}. "
            f"One is {unseen!r}; the model has labels such as {_most_similar(unseen, label_ids)!r}."
        )
    if report:
        with replacing(report) as file:
            file.write(report_page(results, f"{Path(predictor.name).name} on {file_name(table)}"))
    return results.metrics


def _label_ids(predictor: Predictor) -> Mapping[str, int]:
    """Return `label2id`, also under the spellings that a file's labels get: a model from Python may have any."""
    config = predictor.model.config
    if not config.label_names:
        return config.label2id
    normalised = {plain_label(name): index for index, name in enumerate(config.label_names)}
    return {**normalised, **config.label2id}


def _most_similar(label: str, names: Iterable[str]) -> str:
    def similarity(name: str) -> float:
        return difflib.SequenceMatcher(None, name.casefold(), label.casefold()).quick_ratio()

    return max(itertools.islice(names, MAX_COMPARED_NAMES), key=similarity)
