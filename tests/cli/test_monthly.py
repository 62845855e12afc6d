import csv
import json
import random

import pandas
import pytest

import hf_mixradix as mr
from hf_mixradix.recipe import auditing, splitting
from tests.cli.test_commands import command, write
from tests.serving.test_rulings import NAMES, PARENTS, TITLES, WORDS, drawn

HEADER = ("text", "label")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("monthly")
    vague = [(f"worker {index}", "g1") for index in range(60)]
    write(folder / "train.csv", [HEADER, *zip(*drawn(400, 0), strict=True), *vague])
    write(folder / "held.csv", [HEADER, *zip(*drawn(200, 1), strict=True), ("judge", "c4"), ("judge 1", "g0")])
    groups = [(name, name, "") for name in ("g0", "g1")]
    write(folder / "book.csv", [("label", "text", "parent"), *((n, TITLES[n], PARENTS[n]) for n in NAMES), *groups])
    files = "--train-file", folder / "train.csv", "--label-file", folder / "book.csv"
    command(
        "train", *files, "--validation-file", folder / "held.csv", "--model", "ngrams", "--output-dir", folder / "m"
    )
    return folder


def rulings(model, *texts):
    answers = mr.Predictor(model).predict(texts)
    return [answer["predictions"][0]["label"] if "ruling" in answer else None for answer in answers]


def test_rows_of_a_group_teach_it_and_make_no_label_sure(folder):
    listed = mr.Predictor(folder / "m").predict("worker", top_k=99)["predictions"]
    assert sorted(one["label"] for one in listed) == NAMES
    assert sum(one["score"] for one in listed if PARENTS[one["label"]] == "g1") > 0.8 > listed[0]["score"]


def test_no_fold_is_measured_on_groups_or_titles(monkeypatch):
    monkeypatch.setattr(splitting, "FOLD_SHARE", 1 / 2)
    texts, labels = drawn(100, 0)
    texts += ["worker"] * 30 + ["Gate"] * 40
    labels += ["g1"] * 30 + ["c7"] * 40
    model = mr.fit(texts, labels, label_texts=TITLES, label_parents=PARENTS, model="ngrams", epochs=1)
    assert (model.config.label_names, model.calibration.rows) == (NAMES, 100)


def test_codes_that_most_rows_have_are_labels_whatever_is_below_them():
    texts, labels = drawn(40, 0)
    groups = [PARENTS[name] for name in labels]
    model = mr.fit(texts, groups, label_texts=TITLES, label_parents=PARENTS, model="ngrams", epochs=1)
    assert model.config.label_names == [*NAMES, "g0", "g1"]


@pytest.mark.parametrize("suffix", ["csv", "xlsx", "jsonl", "parquet"])
def test_only_what_people_entered_in_the_output_is_learnt(folder, tmp_path, suffix):
    texts = ["baker 1", "nurse 2", "-pilot clerk", "baker judge", "guard 3", "judge", "worker"]
    new = write(tmp_path / "new.csv", [("id", "text"), *enumerate(texts)])
    path = tmp_path / f"coded.{suffix}"
    command("predict", folder / "m", "--input-file", new, "--output-file", path, "--precision", 0.95, "--back-off")
    read, save = {
        "csv": (pandas.read_csv, lambda table: table.to_csv(path, index=False)),
        "xlsx": (pandas.read_excel, lambda table: table.to_excel(path, index=False)),
        "jsonl": (
            lambda _: pandas.read_json(path, lines=True),
            lambda t: t.to_json(path, orient="records", lines=True),
        ),
        "parquet": (pandas.read_parquet, lambda table: table.to_parquet(path)),
    }[suffix]
    table = read(path)
    assert list(table["decision"][[0, 1, 4]]) == ["c0", "c1", "c7"]
    table.loc[[1, 2, 4, 5], "decision"] = ["c6", "c5", None, "c2"]
    save(table)

    flags = "--validation-file", folder / "held.csv", "--output-dir", tmp_path / "next"
    said = command("update", folder / "m", "--train-file", path, *flags).stdout
    assert rulings(tmp_path / "next", *texts) == [None, "c6", "c5", None, None, "c2", None]
    assert "Of the 3 corrections" in said
    assert "  'judge', coded 'c4': from 'c4' to 'c2'" in said.partition("Broke")[2]
    flags = "--validation-file", path, "--label-column", "decision", "--output-dir", tmp_path / "no"
    assert "cannot measure it" in command("update", folder / "m", *flags, code=1).output


def test_a_suggestion_that_a_person_accepts_is_learnt_and_the_models_column_is_refused(folder, tmp_path):
    new = write(tmp_path / "new.csv", [("text",), ("worker",), ("Gate",)])
    path = tmp_path / "coded.csv"
    command("predict", folder / "m", "--input-file", new, "--output-file", path, "--precision", 0.95, "--explain")
    table = pandas.read_csv(path, dtype=str, keep_default_na=False)
    assert table[["decision", "ruling", "explanation"]].values.tolist() == [["", "", "worker"], ["c7", "title", ""]]
    table.assign(decision=table["label"]).to_csv(path, index=False)
    command("update", folder / "m", "--train-file", path, "--output-dir", tmp_path / "next")
    answers = mr.Predictor(tmp_path / "next").predict(["worker", "gate"])
    assert [answer["ruling"] for answer in answers] == ["correction", "title"]
    flags = "--train-file", path, "--label-column", "label", "--output-dir", tmp_path / "no"
    assert "model's own answers" in command("update", folder / "m", *flags, code=1).output


def test_the_label_column_of_the_corrections_is_not_forced_on_the_validation_file(folder, tmp_path):
    rows = [("text", "right"), ("baker", "c1"), ("BAKER", "c2"), ("nurse pilot", "g1"), ("жук", "c3")]
    files = "--train-file", write(tmp_path / "a.csv", rows), "--validation-file", folder / "held.csv"
    command("update", folder / "m", *files, "--label-column", "right", "--output-dir", tmp_path / "next")
    assert rulings(tmp_path / "next", "baker", "жук") == ["c2", "c3"]
    predictor = mr.Predictor(tmp_path / "next")
    assert predictor.model.config.label_names == NAMES
    assert predictor.predict("nurse pilot", precision=0.9, back_off=True)["decision"] == "g1"


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([("from", "to"), ("c0", "d0")], "columns 'old' and 'new'"),
        ([("old", "new"), ("C0", "d0")], "spelt like 'c0'"),
        ([("old", "new"), ("c0", "d0")], "lacks 1 label(s) of --recode"),
    ],
)
def test_a_revision_that_does_not_fit_is_refused(folder, tmp_path, rows, message):
    flags = "--recode", write(tmp_path / "a.csv", rows), "--label-file", folder / "book.csv"
    assert message in command("update", folder / "m", *flags, "--output-dir", tmp_path / "next", code=1).output


def test_a_workbook_in_the_old_codes_is_refused(folder, tmp_path):
    path = tmp_path / "coded.csv"
    command("predict", folder / "m", "--input-file", folder / "held.csv", "--output-file", path, "--precision", 0.9)
    swap = write(tmp_path / "swap.csv", [("old", "new"), ("c0", "c1"), ("c1", "c0"), ("c2", "d2")])
    command("update", folder / "m", "--recode", swap, "--output-dir", tmp_path / "next")
    flags = "--output-dir", tmp_path / "no"
    assert "another code now" in command("update", tmp_path / "next", "--train-file", path, *flags, code=1).output
    files = "--recode", swap, "--train-file", write(tmp_path / "a.csv", [HEADER, ("pilot", "c2")])
    assert "--recode replaces" in command("update", folder / "m", *files, *flags, code=1).output


@pytest.fixture(scope="module")
def several(tmp_path_factory):
    folder = tmp_path_factory.mktemp("several")
    for name, seed in ("train", 0), ("held", 1):
        rows = [(text, f"0{label[1]};1.10") for text, label in zip(*drawn(200, seed), strict=True)]
        write(folder / f"{name}.csv", [HEADER, *rows])
    files = "--train-file", folder / "train.csv", "--validation-file", folder / "held.csv"
    command("train", *files, "--label-separator", ";", "--model", "ngrams", "--output-dir", folder / "m")
    return folder


@pytest.mark.parametrize("label", ["3", "1.1", "01, 02", "[\u201c01\u201d, \u201c02\u201d]", "Never", "never decided"])
def test_a_slip_does_not_become_a_label(several, tmp_path, label):
    flags = "--train-file", write(tmp_path / "a.csv", [HEADER, ("baker", label)]), "--output-dir", tmp_path / "no"
    assert "looks like a slip" in command("update", several / "m", *flags, code=1).output


def test_validation_rows_of_a_retired_label_leave_the_scores_alone(several, tmp_path):
    flags = "--retire", "03", "--validation-file", several / "held.csv", "--output-dir", tmp_path
    command("update", several / "m", *flags)
    listed = mr.Predictor(tmp_path).predict("baker 1")["predictions"]
    assert [one["label"] for one in listed if one["score"] > 0.9] == ["00", "1.10"]


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_an_audit_puts_the_changed_labels_first(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(auditing, "FOLDS", 2)
    texts, right = drawn(120, 0)
    changed = random.Random(0).sample(range(120), 6)
    given = [NAMES[NAMES.index(name) - 1] if index in changed else name for index, name in enumerate(right)]
    path = write(tmp_path / "a.csv", [("score", "title", "code"), *zip(range(120), texts, given, strict=True)])
    output = tmp_path / f"doubts.{suffix}"
    command("audit", "--train-file", path, "--model", "ngrams", "--output-file", output)
    if suffix == "csv":
        rows = list(csv.DictReader(output.read_text("utf-8-sig").splitlines()))
    elif suffix == "jsonl":
        rows = list(map(json.loads, output.read_text().splitlines()))
    else:
        rows = pandas.read_parquet(output).to_dict("records")
    assert list(rows[0]) == ["input_score", "title", "code", "suggestion", "score"]
    assert sorted(row["title"] for row in rows) == sorted(texts)
    assert {(int(row["input_score"]), row["suggestion"]) for row in rows[:6]} == {(i, right[i]) for i in changed}


def test_an_audit_in_python_keeps_the_order_and_refuses_what_it_cannot_judge(monkeypatch):
    monkeypatch.setattr(auditing, "FOLDS", 2)
    texts, labels = drawn(100, 0)
    labels[:20] = [PARENTS[name] for name in labels[:20]]
    doubts = mr.audit([WORDS[1], *texts, WORDS[0]], ["g1", *labels, "c5"], label_parents=PARENTS, model="ngrams")
    assert (set(doubts.scores.argsort()[-2:]), doubts.suggestions[-1]) == ({0, 101}, "c0")
    assert set(doubts.suggestions) == set(NAMES)
    with pytest.raises(ValueError, match="at least 50"):
        mr.audit(texts[:20], labels[:20])
    with pytest.raises(ValueError, match="one label each"):
        mr.audit(texts, [[label] for label in labels])
