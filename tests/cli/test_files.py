"""The flags that name input files. tests/tables covers how each file is read."""

import json

import pytest

from tests.cli.test_commands import command

BOOK = "order;code;label_en;label_fr\n1;01;Food;Aliments\n2;01.1;Bread;Pain\n3;01.2;Tea;Thé\n"


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.csv").write_text("text,label\nrye loaf,01.1\n")
    (tmp_path / "b.jsonl").write_text('{"sentence": "thé vert", "code": "01.2"}', encoding="utf-8")
    (tmp_path / "book.csv").write_text(BOOK, encoding="cp1252")


@pytest.fixture
def read(files, monkeypatch):
    """Run `train` up to where it would load a model, and return the data."""
    found = []
    monkeypatch.setattr("hf_mixradix.cli.train.train_and_save", lambda files, *_: found.append(files.data))

    def run(flags):
        command("train", "--output-dir", "out", *flags.split())
        return found.pop()

    return run


def test_repeated_files_are_read_together(read):
    data = read("--train-file a.csv --train-file b.jsonl --validation-file b.jsonl --validation-file a.csv")
    assert list(data.train.texts) == ["rye loaf", "thé vert"]
    assert list(data.held_out.labels) == ["01.2", "01.1"]


@pytest.mark.parametrize(
    "flags",
    [
        "--train-file b.jsonl --label-file-encoding cp1252 --label-file-text-column label_fr",
        "--encoding cp1252 --text-column label_fr --label-column code",
    ],
)
def test_a_code_book_has_its_own_flags_and_alone_takes_the_usual_ones(read, flags):
    data = read(f"--label-file book.csv {flags}")
    assert data.label_names == ["01.1", "01.2"]
    assert data.label_texts == {"01": "Aliments", "01.1": "Pain", "01.2": "Thé"}


@pytest.mark.parametrize(
    ("flags", "code", "message"),
    [
        ("--label-column a --label-column=b", 2, "--label-column is given as 'a' and as 'b'"),
        ("--quotes --no-quotes", 1, "--quotes / --no-quotes is given as True and as False"),
        ("--seed 1 --seed 2", 1, "--seed is given as '1' and as '2', but takes one value; using 2."),
        ("--model m --model m --overwrite --overwrite", 1, "hold 1 label(s)"),
        ("--label-sheet codes", 2, "give --label-file too"),
        ("--label-file book.csv", 1, "--label-file-encoding cp1252"),
        ("--label-file book.csv --encoding cp1252", 1, "'label_en', 'label_fr'; name it with --label-file-text-column"),
    ],
)
def test_no_flag_is_dropped_or_guessed(files, flags, code, message):
    assert message in command("train", "--train-file", "a.csv", "--output-dir", "o", *flags.split(), code=code).output


def test_a_model_predicts_and_is_measured_on_several_files(files):
    command("train", "--train-file", "a.csv", "--train-file", "b.jsonl", "--model", "ngrams", "--output-dir", "out")
    inputs = "--input-file", "b.jsonl", "--input-file", "a.csv"
    answers = map(json.loads, command("predict", "out", *inputs).stdout.splitlines())
    assert [answer["text"] for answer in answers] == ["thé vert", "rye loaf"]
    assert json.loads(command("evaluate", "out", *inputs).stdout)["rows"] == 2
    assert "is the input file" in command("predict", "out", *inputs, "--output-file", "a.csv", code=1).output
