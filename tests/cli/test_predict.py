import csv
import datetime
import json
from decimal import Decimal

import numpy as np
import openpyxl
import PIL.Image
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import transformers as tf
from openpyxl.utils.escape import unescape

from hf_mixradix.cli import predict
from hf_mixradix.serving.inputs import opened_images
from hf_mixradix.tables.writers import spreadsheets
from tests.cli.test_commands import command, write
from tests.helpers import run_python
from tests.tables.test_tables import workbook

JOBS = {"007": "head chef", "-1": "airline pilot", "=1+1": "night nurse"}
AWKWARD = ["007", "+1", "-1.50", "=cmd()", " @x", "#N/A", "a\x07b_x000D_\ufffe", 'two\n"lines", é', "1e5", "\t-"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("predict")
    rows = [(f"{text} {i}", label) for label, text in JOBS.items() for i in range(8)]
    train_file = write(folder / "a.csv", [("job", "code"), *rows])
    command("train", "--train-file", train_file, "--model", "ngrams", "--output-dir", folder / "out")
    return folder / "out"


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(predict, "ROWS_AT_ONCE", 2)


def answers(model, source, suffix, *flags):
    """Return the output's rows, as a library for that format reads them."""
    path = source.with_name(f"answers.{suffix}")
    command("predict", model, "--input-file", source, "--output-file", path, "--overwrite", "--top-k", 2, *flags)
    if suffix == "parquet":
        return pq.read_table(path).to_pylist()
    if suffix == "xlsx":
        return workbook_rows(path)
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file) if suffix == "csv" else map(json.loads, file))


def workbook_rows(path):
    rows = []
    for sheet in openpyxl.load_workbook(path):
        header, *body = [[shown_value(cell) for cell in row] for row in sheet.iter_rows()]
        rows += [dict(zip(header, row, strict=True)) for row in body]
    return rows


def shown_value(cell):
    assert cell.data_type in {"s", "n", "d", "b", "inlineStr"}  # Never a formula or an error.
    return unescape(cell.value) if isinstance(cell.value, str) else cell.value


def best(row):
    """Return an output row's first label, or None if it has no predictions."""
    if "predictions" in row:
        return row["predictions"][0]["label"] if row["predictions"] else None
    return row["label"] if row["label"] else None


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet", "xlsx"])
def test_every_cell_comes_back_as_it_was(model, tmp_path, suffix, monkeypatch):
    monkeypatch.setattr(spreadsheets, "SHEET_ROWS", 6)
    texts = [*JOBS.values(), "жук"] * 3
    source = tmp_path / "new.jsonl"
    source.write_text(
        "\n".join(json.dumps({"=id": cell, "job": text}) for cell, text in zip(AWKWARD, texts, strict=False))
    )
    rows = answers(model, source, suffix)
    marked = {cell: f"'{cell}" for cell in ("=id", "=1+1", "=cmd()", " @x", "\t-") if suffix == "csv"}
    assert [row[marked.get("=id", "=id")] for row in rows] == [marked.get(cell, cell) for cell in AWKWARD]
    assert [row["job"] for row in rows] == [row["text"] for row in rows] == texts[:10]
    assert list(map(best, rows)) == [marked.get(label, label) for label in [*JOBS, None] * 3][:10]
    if suffix == "xlsx":
        assert openpyxl.load_workbook(tmp_path / "answers.xlsx").sheetnames == ["predictions", "predictions 2"]
    served = tf.pipeline("text-classification", model=str(model), device="cpu")(texts[0], top_k=2)
    score = rows[0]["predictions"][1]["score"] if "predictions" in rows[0] else float(rows[0]["score_2"])
    assert score == pytest.approx(served[1]["score"], 1e-3)


def test_the_outputs_own_columns_keep_their_meaning(model, tmp_path):
    header = ["", "job", "text", "label", "input_label", "predictions", "note", "note"]
    source = write(tmp_path / "new.csv", [header, ["0", "head chef", *"abcdef"]])
    kept = {"column_1": "0", "job": "head chef", "input_text": "a", "text": "head chef", "note": "e", "note_8": "f"}
    (row,) = answers(model, source, "csv")
    assert (
        row.items()
        >= {**kept, "input_input_label": "b", "input_label": "c", "predictions": "d", "label": "007"}.items()
    )
    (row,) = answers(model, source, "jsonl")
    assert row.items() >= {**kept, "label": "b", "input_label": "c", "input_predictions": "d"}.items()
    (row,) = answers(model, write(source, [["text"], ["head chef"]]), "jsonl")
    assert list(row) == ["text", "predictions"]


def test_json_keys_may_come_late_and_change_their_type(model, tmp_path):
    lines = ['{"job": "chef", "n": 1, "mixed": 1}'] * 2 + ['{"job": "x", "n": 1.10, "mixed": "a", "late": {"b": [1]}}']
    source = tmp_path / "new.jsonl"
    source.write_text("\n".join(lines))
    answers(model, source, "jsonl")
    for line, written in zip(lines, (tmp_path / "answers.jsonl").read_text().splitlines(), strict=True):
        assert written.startswith(line[:-1] + ', "text": ')
    for suffix, expected in {
        "csv": [("1", "1", ""), ("1.10", "a", '{"b": [1]}')],
        "xlsx": [(1, 1, None), ("1.10", "a", '{"b": [1]}')],
        "parquet": [(1.0, "1", None), (1.1, "a", {"b": [1]})],
    }.items():
        assert [(row["n"], row["mixed"], row["late"]) for row in answers(model, source, suffix)[1:]] == expected


def test_typed_columns_keep_their_types(model, tmp_path):
    columns = {
        "id": [2**60, None],
        "job": ["head chef", None],
        "day": [datetime.date(2020, 1, 2), None],
        "pay": [Decimal("1.10"), None],
        "share": pa.array([1.1, float("inf")], "float32"),
        "kind": pa.array(["a", "b"]).dictionary_encode(),
        "raw": [b"\xff", None],
    }
    source = tmp_path / "new.parquet"
    pq.write_table(pa.table(columns), source)
    answers(model, source, "parquet")
    assert pq.read_table(tmp_path / "answers.parquet").select(list(columns)).equals(pq.read_table(source))
    expected = [2**60, "head chef", "2020-01-02", 1.1, 1.1, "a", "ff"]
    assert list(answers(model, source, "jsonl")[0].values())[:7] == expected
    expected = [str(2**60), "head chef", datetime.datetime(2020, 1, 2), "1.10", 1.1, "a", "ff"]
    assert list(answers(model, source, "xlsx")[0].values())[:7] == expected


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet", "xlsx"])
def test_a_skipped_row_keeps_its_id_and_no_rows_give_a_file(model, tmp_path, suffix):
    source = write(tmp_path / "new.csv", [("id", "text"), ("1", "too", "wide"), ("2",), ("3", "head chef")])
    rows = answers(model, source, suffix, "--skip-bad-rows")
    assert [(row["id"], best(row)) for row in rows] == [("1", None), ("2", None), ("3", "007")]
    assert rows[0]["text"] == "too"
    assert answers(model, write(source, [("id", "job")]), suffix) == []


def test_a_workbooks_other_cells_survive_as_they_are_shown(model, tmp_path):
    day = datetime.datetime(2020, 1, 2)
    source = workbook(tmp_path / "new.xlsx", new=[["job", "a", "b"], ["chef", day, "#REF!"], ["chef", 5, "=1+1"]])
    assert [(row["a"], row["b"]) for row in answers(model, source, "xlsx")] == [(day, "#REF!"), (5, "=1+1")]
    assert [row["a"] for row in answers(model, source, "parquet")] == [str(day), "5"]


def test_a_cell_too_long_for_xlsx_is_never_cut(model, tmp_path):
    source = write(tmp_path / "new.csv", [("job", "note"), ("chef", "x" * 2**15)])
    arguments = "predict", model, "--input-file", source, "--output-file"
    assert "limit of 32,767 characters" in command(*arguments, tmp_path / "a.xlsx", code=1).output
    assert ".parquet or .xlsx" in command(*arguments, tmp_path / "a.xls", code=1).output
    assert list(tmp_path.iterdir()) == [source]


def test_buffered_standard_output_is_complete_when_the_process_exits(model, tmp_path):
    source = write(tmp_path / "new.csv", [["job"], *[["head chef"]] * 3])
    result = run_python("-m", "hf_mixradix", "predict", model, "--input-file", source, env={"PYTHONUNBUFFERED": ""})
    assert [best(json.loads(line)) for line in result.stdout.splitlines()] == ["007"] * 3
    assert result.stderr.splitlines()[-1].startswith("Read 3 row(s)")


@pytest.mark.parametrize("form", ["16 bits", "float", "transparent"])
def test_deep_and_transparent_images_are_read_as_they_look(form, tmp_path):
    grey = np.arange(0, 256, 17, dtype=np.uint8).reshape(4, 4)
    ink = np.stack([0 * grey, 255 - grey], 2)
    values = {"16 bits": grey.astype(np.uint16) * 257, "float": grey / np.float32(255), "transparent": ink}[form]
    PIL.Image.fromarray(values).save(tmp_path / "image.tiff")
    assert np.asarray(opened_images([tmp_path / "image.tiff"])[0]).tolist() == np.stack([grey] * 3, 2).tolist()
