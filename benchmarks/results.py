"""The results files, which hold each benchmark's latest rows.

A file has three fields:

- `key`: the columns that identify a row.
- `runs`: the command, hardware and commit of each run that still has a row in the file.
- `rows`: the figures, under the column names that the manual shows. A row's `run` is an index into `runs`.

A figure is stored with the digits that are shown, so it is read as a `Decimal`, which keeps trailing zeros.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from decimal import Decimal
from pathlib import Path

FOLDER = Path(__file__).parent / "results"
SIGNIFICANT_DIGITS = 3

Value = str | int | Decimal
Measurements = dict[str, str | float]
"""A row as a benchmark measures it, before rounding."""


@dataclass(frozen=True)
class Run:
    """Where some rows came from.

    Args:
        note: What a reader must know about those rows. It is shown under their tables.
        source: How the rows got into the file, if the command did not write them.
    """

    command: str
    hardware: str
    commit: str
    note: str = ""
    source: str = ""


@dataclass(frozen=True)
class Row:
    values: dict[str, Value]
    run: Run


def results_path(name: str) -> Path:
    return FOLDER / f"{name}.json"


def rounded(value: str | float) -> Value:
    """Round a measurement to the digits that are stored and shown."""
    if isinstance(value, str | int):
        return value
    if 99.9 < value < 100:  # A percentage that is nearly perfect must not look perfect.
        return Decimal(f"{value:.2f}")
    if abs(value) >= 100:
        return round(value)
    return Decimal(str(float(f"{value:.{SIGNIFICANT_DIGITS}g}")))


def rounded_row(measurements: Mapping[str, str | float]) -> dict[str, Value]:
    """Round a row, and leave out the NaNs, which stand for what could not be measured."""
    return {column: rounded(value) for column, value in measurements.items() if value == value}


def read_results(path: Path) -> list[Row]:
    content = json.loads(path.read_text(encoding="utf-8"), parse_float=Decimal)
    runs = [Run(**fields) for fields in content["runs"]]
    rows = []
    for values in content["rows"]:
        run = runs[values.pop("run")]
        rows.append(Row(values, run))
    return rows


def merge_results(path: Path, key: Sequence[str], new_rows: Sequence[Row]) -> None:
    """Write rows into a file. Each replaces the row that has its `key`, or is added at the end; the others stay."""
    old_rows = read_results(path) if path.exists() else []
    by_key = {}
    for row in (*old_rows, *new_rows):
        by_key[tuple(row.values[column] for column in key)] = row
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(_file_text(key, list(by_key.values())), encoding="utf-8")


def _file_text(key: Sequence[str], rows: Sequence[Row]) -> str:
    """Return JSON with a line for each run and each row, so that a diff shows which rows changed."""
    runs = list(dict.fromkeys(row.run for row in rows))
    run_lines = []
    for run in runs:
        run_lines.append(_json_line({name: text for name, text in asdict(run).items() if text}))
    row_lines = [_json_line({**row.values, "run": runs.index(row.run)}) for row in rows]
    fields = [f' "key": {json.dumps(list(key))}']
    for name, lines in (("runs", run_lines), ("rows", row_lines)):
        fields.append(f' "{name}": [\n  ' + ",\n  ".join(lines) + "\n ]")
    return "{\n" + ",\n".join(fields) + "\n}\n"


def _json_line(values: Mapping[str, Value]) -> str:
    fields = []
    for name, value in values.items():
        text = f"{value:f}" if isinstance(value, Decimal) else json.dumps(value, ensure_ascii=False)
        fields.append(f"{json.dumps(name, ensure_ascii=False)}: {text}")
    return "{" + ", ".join(fields) + "}"
