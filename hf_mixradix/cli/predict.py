"""`predict`: one output row for each input row, in order."""

import contextlib
import csv
import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from .files import replacing
from .predictor import Predictor
from .tables import Table

Answer = tuple[str, list[tuple[str, float]]]


def as_spreadsheet_text(cell: str) -> str:
    """Keep a spreadsheet from reading a cell as a formula. A signed number, such as the label -1, is none."""
    if re.fullmatch(r"[+-]+|[+-]\d+([.,]\d+)?", cell):
        return cell
    return f"'{cell}" if cell.startswith(("\t", "\r")) or cell.lstrip().startswith(("=", "+", "-", "@")) else cell


def _answers(predictor: Predictor, table: Table, k: int) -> Iterator[Answer]:
    names = predictor.model.config.id2label
    for rows, features in predictor.features(predictor.rows(table)):
        log_probs, labels = predictor.model.head.topk(features, k)
        read = features.any(1).tolist()  # A text with no known n-gram has no features.
        for row, scores, ids, known in zip(rows, log_probs.exp().tolist(), labels.tolist(), read, strict=True):
            best = [(names[label], float(f"{score:.5g}")) for label, score in zip(ids, scores, strict=True)]
            yield row.text, best if known and row.text.strip() else []


def predict_file(source: str, table: Table, output_file: Path | None, k: int) -> None:
    suffix = output_file.suffix.lower() if output_file else ".jsonl"
    if suffix not in (".csv", ".jsonl"):
        raise ValueError(f"--output-file is {output_file}, but must end in .jsonl or .csv")
    predictor = Predictor(source)
    k = min(k, predictor.model.head.num_labels)
    answers = _answers(predictor, table, k)
    # Without the byte order mark, Excel would misread every accented letter.
    encoding = "utf-8-sig" if suffix == ".csv" else "utf-8"
    with replacing(output_file, encoding) if output_file else contextlib.nullcontext(sys.stdout) as file:
        if suffix == ".jsonl":
            for text, best in answers:
                predictions = [{"label": label, "score": score} for label, score in best]
                print(json.dumps({"text": text, "predictions": predictions}), file=file)
            return
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        ranks = ["", *(f"_{rank}" for rank in range(2, k + 1))]
        writer.writerow(["text", *(f"{name}{rank}" for rank in ranks for name in ("label", "score"))])
        for text, best in answers:
            cells = [cell for label, score in best for cell in (as_spreadsheet_text(label), score)]
            writer.writerow([as_spreadsheet_text(text), *(cells or [""] * 2 * k)])
