"""Reading what people entered in a file that `predict` wrote, and nothing that the model decided."""

from collections.abc import Iterator, Mapping

from ..codes.taxonomy import ancestors
from ..messages import say
from .columns import DECISION, MODEL_DECISION, is_predict_output
from .formats.source import Fault, Record, Source
from .reading import as_text, plain_label
from .writers.spreadsheets import without_csv_guard


def entered_rows(source: Source, name: str, texts: Mapping[str, str], parents: Mapping[str, str]) -> Source:
    """Return a labelled source without the rows that no person coded. Any other file's rows all stay.

    Args:
        texts, parents: Those of the model's labels.
    """
    if not is_predict_output(source.header):
        return source
    if source.names.get("label") == ["label"] and "predictions" not in source.header:
        raise ValueError(
            f"the column 'label' of {name} holds the model's own answers; have people fill in {DECISION!r}, "
            "or a column of their own that --label-column names"
        )
    return source._replace(records=_entered(source, name, texts, parents))


def refuse_decisions(source: Source, name: str) -> Source:
    """Refuse to measure a model on decisions, most of which are its own."""
    if is_predict_output(source.header) and source.names.get("label") == [DECISION]:
        raise ValueError(
            f"{name} holds the model's own decisions, so it cannot measure it; give rows that people coded"
        )
    return source


def _entered(source: Source, name: str, texts: Mapping[str, str], parents: Mapping[str, str]) -> Iterator[Record]:
    is_decision = source.names.get("label") == [DECISION]
    titles = set(texts.values())
    empty = unchanged = 0
    for number, cells, raw in source.records:
        if cells is None or isinstance(cells, Fault):
            yield number, cells, raw
            continue
        row = raw if isinstance(raw, dict) else dict(zip(source.header, raw, strict=False))
        code, title = _code(row.get("label")), row.get("label_text")
        if isinstance(code, str) and isinstance(title, str) and title in titles and texts.get(code, title) != title:
            raise ValueError(f"in {name}, {code!r} is {title!r}, which has another code now; recode its rows too")
        if not _code(cells[-1]):
            empty += 1
        elif is_decision and _code(cells[-1]) in _possible_decisions(row, MODEL_DECISION in source.header, parents):
            unchanged += 1
        else:
            yield number, list(map(without_csv_guard, cells)), raw
    say(f"Passing over {unchanged:,} row(s) of {name} that have the model's own answer, and {empty:,} that have none.")


def _possible_decisions(row: Mapping[str, object], has_copy: bool, parents: Mapping[str, str]) -> list[object]:
    """Return the model's decision; or in a file with no copy of that, all that it can have been."""
    if has_copy:
        return [_code(row.get(MODEL_DECISION))]
    predictions = row.get("predictions")
    labels = [one["label"] for one in predictions] if isinstance(predictions, list) else [row.get("label")]
    codes = list(map(_code, labels))
    if not codes:
        return []
    label_sets = [codes[:count] for count in range(1, len(codes) + 1)]
    return [codes[0], *ancestors(str(codes[0]), parents), *label_sets]


def _code(cell: object) -> object:
    """Return a cell in a form that can be compared, however a spreadsheet has saved it."""
    if isinstance(cell, list):
        return list(map(_code, cell))
    text = as_text(without_csv_guard(cell), "label")
    return text if isinstance(text, Fault) else plain_label(text)
