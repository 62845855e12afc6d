"""The path from a benchmark's run to the manual's tables."""

import ast
import importlib
import subprocess
import sys
from decimal import Decimal

import pytest

from benchmarks import results
from benchmarks.headlines import speed_up
from benchmarks.markdown import Table
from benchmarks.results import FOLDER, Row, Run, merge_results, read_results, results_path, rounded_row
from benchmarks.tables import TABLES
from tests.helpers import ROOT

OLD = Run("python -m old", "one CPU", "abc1234", note="It was busy.")
NEW = Run("python -m new", "another CPU", "def5678")
MODULES = sorted(path.stem for path in ROOT.glob("benchmarks/*.py") if path.stem != "__init__")


def test_measurements_are_rounded_to_three_digits_and_nans_left_out():
    measured = {"a": 62.6666, "b": 1234.56, "c": 99.961, "d": 0.000012345, "e": 7, "f": "text", "g": float("nan")}
    shown = {column: str(value) for column, value in rounded_row(measured).items()}
    assert shown == {"a": "62.7", "b": "1235", "c": "99.96", "d": "0.0000123", "e": "7", "f": "text"}


def test_a_partial_run_replaces_its_own_rows_and_keeps_the_others(tmp_path):
    path = tmp_path / "a.json"
    kept = Row({"head": "flat", "ms": Decimal("0.40")}, OLD)
    merge_results(path, ["head"], [Row({"head": "ours", "ms": 9, "MB": 1}, OLD), kept])
    new_rows = [Row({"head": "ours", "ms": 5}, NEW), Row({"head": "third", "ms": 6}, NEW)]
    merge_results(path, ["head"], new_rows)
    assert read_results(path) == [new_rows[0], kept, new_rows[1]]
    assert '"ms": 0.40' in path.read_text()

    merge_results(path, ["head"], [Row(kept.values, NEW)])
    assert OLD.commit not in path.read_text()


def test_a_table_pairs_rows_and_names_their_runs(tmp_path, monkeypatch):
    monkeypatch.setattr(results, "FOLDER", tmp_path)
    rows = [
        Row({"labels": 1000, "batch": 1, "ms": Decimal("0.10")}, OLD),
        Row({"labels": 1000, "batch": 64, "ms": 2, "MB": 3}, NEW),
    ]
    merge_results(results_path("a"), ["labels", "batch"], rows)
    assert Table("a", ["labels"], ["ms", "MB", "unmeasured"], pair="batch").render().splitlines() == [
        "| labels | ms | MB | unmeasured |",
        "|---|---|---|---|",
        "| 1,000 | 0.10 / 2 | - / 3 |  |",
        "",
        "<sub>Pairs are for batch: 1 / 64. `python -m old` on one CPU, at commit abc1234. It was busy. "
        "`python -m new` on another CPU, at commit def5678.</sub>",
    ]


def test_a_ratio_is_only_of_times_from_one_run():
    assert speed_up(Row({"ms": 2}, NEW), Row({"ms": 5}, NEW), "ms") == "2.5x"
    assert speed_up(Row({"ms": 2}, NEW), Row({"ms": 5}, OLD), "ms") == "-"


def test_a_run_writes_the_rows_and_columns_that_its_table_shows(tmp_path):
    path = tmp_path / "directions.json"
    path.write_bytes(results_path("directions").read_bytes())
    before = read_results(path)
    words = ["-m", "benchmarks.directions", "--steps", "2", "--seeds", "1", "--heads", "flat", "--noise", "3"]
    subprocess.run([sys.executable, *words, "--output", path], cwd=ROOT, check=True)

    after = read_results(path)
    (changed,) = [new for old, new in zip(before, after, strict=True) if new != old]
    assert (changed.values["head"], changed.values["noise"]) == ("flat", 3)
    assert changed.run.command == " ".join(["python", *words])
    assert {*TABLES["directions"].labels, *TABLES["directions"].figures} <= changed.values.keys()


def string_literals(module):
    tree = ast.parse((ROOT / f"benchmarks/{module}.py").read_text())
    return {node.value for node in ast.walk(tree) if isinstance(node, ast.Constant)}


@pytest.mark.parametrize("name", sorted(path.stem for path in FOLDER.glob("*.json")))
def test_a_results_file_has_only_columns_that_its_benchmark_names(name):
    """Most benchmarks are too slow to run here, so this is what notices a column that was renamed in one place."""
    modules = [name.partition("-")[0], "common", "angles", "text_worker"]
    literals = set().union(*map(string_literals, modules))
    columns = {column for row in read_results(results_path(name)) for column in row.values}
    assert columns <= literals


@pytest.mark.parametrize("name", TABLES)
def test_a_table_shows_only_columns_that_its_results_have(name):
    table = TABLES[name]
    columns = {column for row in read_results(results_path(table.results)) for column in row.values}
    assert {*table.labels, *table.figures} <= columns


@pytest.mark.parametrize("module", MODULES)
def test_a_benchmark_imports(module):
    if module == "peers":
        pytest.importorskip("faiss")
        pytest.importorskip("scann")
    assert importlib.import_module(f"benchmarks.{module}").__doc__
