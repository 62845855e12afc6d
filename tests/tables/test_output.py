"""The writers, with a plain function in place of a model. tests/cli/test_predict.py covers each format's cells."""

import csv
import datetime
import json

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from hf_mixradix.tables.columns import Columns
from hf_mixradix.tables.reading import InputTable
from hf_mixradix.tables.writers.block import OutputColumns
from hf_mixradix.tables.writers.output import InputBatches, Predictions, RowCounts, write_predictions
from tests.helpers import run_python

LABELS = ["cook", "nurse"]
COLUMNS = OutputColumns(
    describe_label=lambda label: {"label": LABELS[label]},
    label_texts={},
    k=2,
    multi_label=False,
    has_text=True,
    has_decision=True,
)


def predict(texts):
    """Rank both labels for "chef" and decide on it, and give any other text one unlikely label."""
    labels = [[0, 1] if text == "chef" else [1, -1] for text in texts]
    scores = [[2 / 3, 1 / 3] if text == "chef" else [1e-9 / 3, 0.0] for text in texts]
    decisions = ["cook" if text == "chef" else None for text in texts]
    return Predictions(np.array(labels), np.array(scores), decisions)


@pytest.fixture
def batches(tmp_path):
    source = tmp_path / "new.csv"
    source.write_text("text,decision\nchef,a\npilot,b\nchef,c\n")
    return InputBatches(InputTable(source, Columns({"text": None}, others=True)), batch_size=2)


def test_rows_are_counted_and_scores_keep_five_significant_digits(batches, capsys):
    assert write_predictions(batches, predict, COLUMNS, None) == RowCounts(written=3, decided=2)
    first, second, _ = map(json.loads, capsys.readouterr().out.splitlines())
    assert first == {
        "input_decision": "a",
        "text": "chef",
        "decision": "cook",
        "predictions": [{"label": "cook", "score": 0.66667}, {"label": "nurse", "score": 0.33333}],
    }
    assert second["predictions"] == [{"label": "nurse", "score": 3.3333e-10}]


def test_the_suffix_chooses_the_format_in_any_case(batches, tmp_path):
    write_predictions(batches, predict, COLUMNS, tmp_path / "out.CSV")
    header, *rows = csv.reader((tmp_path / "out.CSV").read_text("utf-8-sig").splitlines())
    assert header == ["input_decision", "text", "decision", "label", "score", "label_2", "score_2", "model_decision"]
    assert rows[1] == ["b", "pilot", "", "nurse", "3.3333e-10", "", "", ""]


def test_an_unknown_suffix_is_refused(batches, tmp_path):
    with pytest.raises(ValueError, match="out.xls, but must end in .jsonl"):
        write_predictions(batches, predict, COLUMNS, tmp_path / "out.xls")
    assert not (tmp_path / "out.xls").exists()


def test_readers_and_writers_need_no_torch():
    # The root package loads torch to register the models, so an empty package with the same path takes its place.
    script = """
import importlib, importlib.util, pkgutil, sys
sys.modules["hf_mixradix"] = importlib.util.module_from_spec(importlib.util.find_spec("hf_mixradix"))
from hf_mixradix import tables
for module in pkgutil.walk_packages(tables.__path__, "hf_mixradix.tables."):
    importlib.import_module(module.name)
print("hf_mixradix.tables.writers.parquet" in sys.modules, "torch" in sys.modules)
"""
    assert run_python("-c", script).stdout.split() == ["True", "False"]


def write(sources, output):
    table = InputTable(sources, Columns({"text": None}, others=True))
    write_predictions(InputBatches(table, batch_size=1), predict, COLUMNS, output)
    return output


@pytest.mark.parametrize("cells", [[2**60 + 1, 0.5], [0.5, 2**60 + 1], [[2**60 + 1], [0.5]]])
def test_parquet_has_text_where_no_number_holds_every_block(tmp_path, cells):
    (tmp_path / "a.json").write_text(json.dumps([{"text": "chef", "id": cell} for cell in cells]))
    output = write(tmp_path / "a.json", tmp_path / "out.parquet")
    assert pq.read_table(output)["id"].to_pylist() == list(map(str, cells))


def test_xlsx_has_text_for_a_moment_that_it_would_round(tmp_path):
    noon = datetime.datetime(2020, 1, 2, 12)
    pq.write_table(pa.table({"until": [datetime.datetime.max, noon], "text": ["a", "b"]}), tmp_path / "a.parquet")
    sheet = openpyxl.load_workbook(write(tmp_path / "a.parquet", tmp_path / "out.xlsx")).active
    assert [sheet["A2"].value, sheet["A3"].value] == ["9999-12-31 23:59:59.999999", noon]


def test_the_columns_of_several_files_are_matched_by_name(tmp_path):
    pq.write_table(pa.table({"id": [1], "text": ["chef"]}), tmp_path / "a.parquet")
    (tmp_path / "b.csv").write_text("text,note,id,note\npilot,x,b7,y\n")
    output = write([tmp_path / "a.parquet", tmp_path / "b.csv"], tmp_path / "out.parquet")
    assert pq.read_table(output).drop(["decision", "predictions"]).to_pydict() == {
        "id": ["1", "b7"],
        "note": [None, "x"],
        "note_4": [None, "y"],
        "text": ["chef", "pilot"],
    }
