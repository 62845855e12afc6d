import json

import pytest
import torch

from hf_mixradix import Predictor
from hf_mixradix.recipe import splitting
from tests import helpers
from tests.cli.test_commands import command, write

JOBS = helpers.ROOT / "examples/jobs"


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    folder = tmp_path_factory.mktemp("update") / "old"
    files = "--train-file", JOBS / "jobs.csv", "--label-file", JOBS / "codes.csv"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(splitting, "ENOUGH_MEASURED", 1)  # One fold, and not eight.
        command("train", *files, "--model", "ngrams", "--epochs", 2, "--output-dir", folder)
    return folder


def top(folder, *texts):
    return [answer["predictions"][0]["label"] for answer in Predictor(folder).predict(texts)]


def accuracy(folder):
    return json.loads(command("evaluate", folder, "--input-file", JOBS / "test.csv").stdout)["accuracy"]


def test_corrections_stick_and_the_rest_is_not_forgotten(old, tmp_path):
    before = (old / "model.safetensors").read_bytes()
    rows = write(tmp_path / "a.csv", [("text", "label"), ("Pastry chef", "0120"), ("Research fellow", "0550")])
    assert top(old, "Research fellow") != ["0550"]
    said = command("update", old, "--train-file", rows, "--output-dir", tmp_path / "new").stdout
    assert "100% are now" in said
    assert "thresholds no longer hold" in said
    assert top(tmp_path / "new", "Pastry chef", "Research fellow") == ["0120", "0550"]
    assert accuracy(tmp_path / "new") > accuracy(old) - 0.03
    assert Predictor(tmp_path / "new").model.calibration is None
    assert (old / "model.safetensors").read_bytes() == before


def test_codes_are_added_and_retired_and_thresholds_are_found_again(old, tmp_path):
    files = "--train-file", JOBS / "corrections.csv", "--label-file", JOBS / "next_codes.csv"
    flags = "--retire", "0150", "--validation-file", JOBS / "test.csv", "--output-dir", tmp_path
    said = command("update", old, *files, *flags).stdout
    assert "Added 1 label(s): '0460'" in said
    assert "Retired 1 label(s): '0150'" in said
    predictor = Predictor(tmp_path)
    assert top(tmp_path, predictor.texts["0460"]) == ["0460"]
    assert top(old, "Meat trimmer") == ["0150"]
    assert "0150" not in [one["label"] for one in predictor.predict("Meat trimmer", top_k=99)["predictions"]]
    assert predictor.model.calibration.rows == 200
    assert "Added" not in command("update", tmp_path, *files, "--output-dir", tmp_path / "again").stdout
    assert top(tmp_path / "again", "Meat trimmer") != ["0150"]
    predictor.predict("baker", precision=0.8)
    predictor.model.add_labels(["0150"])
    with pytest.raises(ValueError, match="has changed since"):
        predictor.predict("baker", precision=0.8)


def test_the_models_own_answers_are_not_taken_for_the_truth(old, tmp_path):
    command("predict", old, "--input-file", JOBS / "test.csv", "--output-file", answers := tmp_path / "answers.csv")
    assert "holds a model's answers" in command("evaluate", old, "--input-file", answers, code=1).output
    said = command("evaluate", old, "--input-file", answers, "--label-column", "input_label").stdout
    assert json.loads(said)["accuracy"] == accuracy(old)


def test_a_model_of_two_columns_needs_both(tmp_path):
    rows = write(tmp_path / "a.csv", [("text", "trade", "label"), ("driver", "bus", "a"), ("driver", "crane", "b")])
    flags = "--text-column", "text", "--text-column", "trade", "--model", "ngrams", "--output-dir", tmp_path / "out"
    command("train", "--train-file", rows, *flags)
    said = command("predict", tmp_path / "out", "--input-file", JOBS / "new.csv", code=1).output
    assert "trained on the columns 'text', 'trade'" in said


def test_multi_label_corrections_give_their_whole_sets(tmp_path, monkeypatch):
    monkeypatch.setattr(splitting, "ENOUGH_MEASURED", 1)  # One fold, and not eight.
    words = ["apple", "brick", "cloud", "drum", "eagle"]
    sets = [[words[n % 5], words[n // 5 % 5]] for n in range(200)]
    rows = write(
        tmp_path / "a.csv", [("text", "labels"), *((f"{' '.join(s)} n{n}", ";".join(s)) for n, s in enumerate(sets))]
    )
    command(
        "train", "--train-file", rows, "--label-separator", ";", "--model", "ngrams", "--output-dir", tmp_path / "a"
    )
    write(rows, [("text", "labels"), ("apple n17", "apple;eagle"), ("drum n123 n44", "")])
    said = command("update", tmp_path / "a", "--train-file", rows, "--output-dir", tmp_path / "b").stdout
    assert "0% were right before, and 100% are now" in said


@pytest.mark.parametrize(
    ("label", "flags", "message"),
    [
        ("120", [], "code book lacks 1 label(s): '120'"),
        ("0120", ["--retire", "0120"], "give those rows a new code"),
        ("0120", ["--retire", "9"], "which the model lacks"),
        ("0120", ["--validation-file", "a.csv"], "repeat a correction"),
        ("0120", ["--validation-file", "b.csv"], "no row of --validation-file has one of the model's labels"),
    ],
)
def test_an_update_that_contradicts_itself_writes_nothing(old, tmp_path, monkeypatch, label, flags, message):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "a.csv", [("text", "label"), ("Pastry chef", label)])
    write(tmp_path / "b.csv", [("text", "label"), ("Baker", "110")])
    assert message in command("update", old, "--train-file", "a.csv", "--output-dir", "new", *flags, code=1).output
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize("problem_type", [None, "multi_label_classification"])
def test_a_model_without_ngrams_learns_corrections_in_its_rows(problem_type):
    def rows(features, labels):
        pairs = zip(features, labels.tolist(), strict=True)
        return [{"features": row, "labels": [label] if problem_type else label} for row, label in pairs]

    def right(features, labels):
        return float((model(features=features, top_k=1).top_labels[:, 0] == labels).float().mean())

    model = helpers.tiny_model(num_labels=40, problem_type=problem_type).eval()
    model.place_labels(rows(*helpers.blobs(40, 32, 8)), progress=False)
    strange, labels = torch.randn(4, 32), torch.tensor([3, 7, 11, 40])
    model.update(rows(strange, labels), add=["new"])
    assert right(strange, labels) == 1
    assert right(*helpers.blobs(40, 32, 8, seed=1)) > 0.98


def test_corrections_need_a_tree():
    with pytest.raises(ValueError, match="corrections need a tree"):
        helpers.tiny_model(num_labels=9, kind="chained").update(helpers.rows(9, 3))


def test_the_card_gives_the_data_the_limits_and_the_promises_before_the_head(old):
    card = (old / "README.md").read_text().partition("\n---\n")[2]
    places = [card.index(part) for part in ("| training rows |", "## Limits", "| 0.8 |", "| accuracy |", "radices")]
    assert places == sorted(places)
    assert "axis_0_accuracy" not in card
