"""`audit`: writing a training file's rows with the most doubtful labels first."""

from pathlib import Path

import numpy as np

from ..recipe.auditing import doubts_of, out_of_fold
from ..recipe.data import training_data
from ..recipe.options import FitOptions
from ..tables.examples import Examples
from ..tables.label_file import LabelFile
from ..tables.reading import InputTable, Row
from ..tables.writers.output import round_scores, write_annotated
from .predictor import quiet_libraries

LIKELY = 0.5


def audit_rows(
    table: InputTable,
    rows: list[Row],
    examples: Examples,
    code_book: LabelFile | None,
    options: FitOptions,
    output: Path,
) -> str:
    quiet_libraries()
    texts = code_book.texts if code_book else None
    data = training_data(examples, label_texts=texts, label_parents=code_book.parents if code_book else None)
    doubts = doubts_of(examples, data, out_of_fold(examples, data, options))

    order = np.argsort(-doubts.scores, kind="stable")
    suggestions = [doubts.suggestions[index] for index in order]
    notes: dict[str, list[object]] = {"suggestion": [*suggestions]}
    if texts:
        notes["suggestion_text"] = [texts.get(name or "") for name in suggestions]
    notes["score"] = round_scores(doubts.scores[order]).tolist()
    write_annotated(table.source, [rows[index] for index in order], notes, output)
    return f"Saved {output}. {(doubts.scores > LIKELY).sum():,} of the {len(rows):,} rows score over {LIKELY}."
