import csv
import logging
import random

import datasets
import numpy as np
import pandas
import pytest
import torch
import transformers as tf
from PIL import Image

from hf_mixradix import MixedRadixTrainer, Predictor, fit
from hf_mixradix.cli.main import train
from hf_mixradix.recipe import stages, trial
from hf_mixradix.recipe.inputs import read_examples
from hf_mixradix.recipe.options import OPTION_SPECS
from tests.cli.test_commands import command, run_with_hub, write
from tests.helpers import ROOT, save_backbone, text_of, use_as_default

pytestmark = pytest.mark.usefixtures("one_fold")

JOBS = ROOT / "examples/jobs"
TEXTS = ["head chef", "pastry chef", "bus driver", "taxi driver"]
LABELS = ["cook", "cook", "driver", "driver"]


def columns(file, *names):
    with (JOBS / file).open(newline="", encoding="utf-8") as opened:
        rows = list(csv.DictReader(opened))
    return [[row[name] for row in rows] for name in names]


def top_labels(model, texts):
    return [answer["predictions"][0]["label"] for answer in Predictor(model).predict(texts)]


def assert_same_model(model, other):
    torch.testing.assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=0, check_device=False)
    assert model.config.id2label == other.config.id2label
    assert model.calibration == other.calibration


@pytest.fixture(autouse=True)
def _on_the_cpu(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: False)  # Equal bits are promised on a CPU only.


def test_fit_gives_the_commands_model_from_a_code_book_and_examples(tmp_path):
    files = "--train-file", JOBS / "jobs.csv", "--label-file", JOBS / "codes.csv"
    command("train", *files, "--model", "ngrams", "--epochs", 1, "--seed", 3, "--output-dir", tmp_path)
    codes, titles, parents = columns("codes.csv", "label", "text", "parent")
    book = {"label_texts": dict(zip(codes, titles, strict=True)), "label_parents": pandas.Series(parents, codes)}
    model = fit(*columns("jobs.csv", "text", "label"), model="ngrams", epochs=1, seed=3, **book)
    assert model.calibration.levels
    assert_same_model(model, Predictor(tmp_path).model)


def test_fit_gives_the_commands_model_through_the_trial_and_both_stages(tmp_path, monkeypatch):
    use_as_default(save_backbone(tmp_path / "backbone"), monkeypatch)
    monkeypatch.setattr(stages, "MIN_HELD_OUT_TO_COMPARE", 10)
    monkeypatch.setattr(trial, "is_worth_its_cost", lambda *hits: True)  # The backbone wins the last choice.
    rows = [(f"{text_of(n % 4, 0)} w{61 + n % 29}", f"job {n % 4}") for n in range(140)]
    file = write(tmp_path / "rows.csv", [("text", "label"), *rows])
    said = command("train", "--train-file", file, "--epochs", 1, "--output-dir", tmp_path / "out").output
    assert "Keeping the model" in said
    model = fit(*zip(*rows, strict=True), epochs=1)
    assert_same_model(model, Predictor(tmp_path / "out").model)
    assert not any(module.training for module in model.modules())
    assert model.backbone.embeddings.word_embeddings.weight.requires_grad


def test_the_model_can_be_saved_updated_and_compressed(tmp_path):
    model = fit(*columns("jobs.csv", "text", "label"), model="ngrams", epochs=1)
    answer = Predictor(model).predict("night nurse", precision=0.8)
    model.save_pretrained(tmp_path / "saved")
    assert Predictor(tmp_path / "saved").predict("night nurse", precision=0.8) == answer
    assert "| held-out rows |" in (tmp_path / "saved/README.md").read_text()
    command("update", tmp_path / "saved", "--train-file", JOBS / "corrections.csv", "--output-dir", tmp_path / "next")

    model.update([{**model.processing_class("lion tamer"), "label": "circus"}], add=["circus"])
    model.compress()
    assert top_labels(model, ["lion tamer"]) == ["circus"]


def test_pushing_the_model_sends_its_tokenizer(tmp_path):
    code = f"import hf_mixradix; hf_mixradix.fit({TEXTS}, {LABELS}, model='ngrams').push_to_hub('org/m')"
    files = run_with_hub(tmp_path, "-c", code).commits["org/m"]["main"]
    assert {"model.safetensors", "label_names.json", "tokenizer_config.json", "README.md"} <= files.keys()


def test_fit_leaves_files_logging_and_random_state_as_they_were(tmp_path, monkeypatch, capsys):
    def draws():
        return random.random(), np.random.rand(), float(torch.rand(()))

    monkeypatch.chdir(tmp_path)
    tf.set_seed(7)
    expected = draws()
    tf.set_seed(7)
    verbosity = tf.logging.get_verbosity()
    fit(TEXTS, LABELS, model="ngrams", epochs=1)
    assert draws() == expected
    assert tf.logging.get_verbosity() == verbosity
    assert list(tmp_path.iterdir()) == []
    assert capsys.readouterr() == ("", "")


def test_messages_are_logged_in_pythons_terms(tmp_path, monkeypatch, caplog):
    use_as_default(save_backbone(tmp_path), monkeypatch)
    with caplog.at_level(logging.INFO, "hf_mixradix"):
        model = fit(TEXTS, LABELS, validation=(["head chef", "van driver", "nurse"], ["cook", "driver", "nurse"]))
    assert "1 of the 3 examples of validation repeat a training text" in caplog.text
    assert "Naming a model skips this" in caplog.text
    assert "--" not in caplog.text
    assert model.calibration.rows == 3


@pytest.mark.parametrize(
    "container",
    [
        tuple,
        iter,
        np.array,
        lambda values: np.array(values, object),
        lambda values: pandas.Series(values, index=[9, 3, 3, 0]),
        lambda values: pandas.Series(values, dtype="category"),
        lambda values: pandas.Series(values).convert_dtypes(),
        lambda values: datasets.Dataset.from_dict({"column": values})["column"],
    ],
)
@pytest.mark.parametrize("labels", [LABELS, [10, 10, 2, 2]])
def test_any_column_is_read_by_position(container, labels):
    examples = read_examples(container(TEXTS), container(labels)).examples
    assert (list(examples.texts), list(examples.labels)) == (TEXTS, list(map(str, labels)))


def test_lists_of_labels_come_in_any_container():
    labels = [("b", "a", "b"), {"b", "a"}, np.array([7, 3]), []]
    examples = read_examples(TEXTS, pandas.Series(labels)).examples
    assert list(examples.labels) == [["b", "a"], ["a", "b"], ["7", "3"], []]
    assert list(read_examples(TEXTS, torch.tensor([1.0, 2.0, 3.0, 4.0])).examples.labels) == ["1", "2", "3", "4"]


@pytest.mark.parametrize("labels", [range(12), range(1, 13), [-1, 1, 500]])
def test_integer_labels_are_names_in_numeric_order(labels):
    texts = ["abcdefghijkl"[index] * 4 for index in range(len(labels))]
    model = fit(texts[::-1], labels[::-1], model="ngrams")
    assert list(model.config.id2label.values()) == top_labels(model, texts) == list(map(str, labels))


def test_lists_of_zeros_and_ones_are_names_too():
    words = ["apple", "brick", "cloud", "drum"]
    labels = [sorted({n % 4, n // 4 % 4}) for n in range(320)]
    texts = [" ".join([*(words[label] for label in own), f"n{n}"]) for n, own in enumerate(labels)]
    model = fit(texts, labels, model="ngrams")
    found = Predictor(model).predict("apple brick")["predictions"]
    assert {one["label"] for one in found if one["score"] > 0.5} == {"0", "1"}


def test_label_texts_alone_train_a_model():
    model = fit([], [], label_texts={1: "pastry chef", 2: "bus driver"}, model="ngrams")
    assert top_labels(model, ["driver", "chef"]) == ["2", "1"]


def test_paths_are_images(tmp_path):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    tf.ViTModel(tf.ViTConfig(image_size=8, patch_size=4, **sizes)).save_pretrained(tmp_path / "vit")
    tf.ViTImageProcessor(size={"height": 8, "width": 8}).save_pretrained(tmp_path / "vit")
    colours = ["red", "blue"]
    paths = [tmp_path / f"{colour}.png" for colour in colours]
    for path in paths:
        Image.new("RGB", (8, 8), path.stem).save(path)
    assert top_labels(fit(paths, colours, model=tmp_path / "vit", freeze_backbone=True), paths) == colours
    with pytest.raises(ValueError, match="n-grams read texts"):
        fit(paths, colours, model="ngrams")


def test_resuming_ends_where_an_unbroken_run_does(tmp_path, monkeypatch):
    step = MixedRadixTrainer.training_step

    def interrupted(self, *args):
        if self.state.global_step == 20:
            raise KeyboardInterrupt
        return step(self, *args)

    options = {"model": "ngrams", "epochs": 30, "checkpoint_dir": tmp_path}
    with monkeypatch.context() as patch:
        patch.setattr(MixedRadixTrainer, "training_step", interrupted)
        with pytest.raises(KeyboardInterrupt):
            fit(TEXTS, LABELS, **options)
    with pytest.raises(ValueError, match="resume=True needs the interrupted run's examples and options.*seed"):
        fit(TEXTS, LABELS, **options, resume=True, seed=1)
    assert_same_model(fit(TEXTS, LABELS, **options, resume=True), fit(TEXTS, LABELS, model="ngrams", epochs=30))
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"texts": "head chef"}, "texts is a single str"),
        ({"texts": None}, "texts is None"),
        ({"texts": set(TEXTS)}, "has no order"),
        ({"texts": pandas.DataFrame({"text": TEXTS})}, "one column of a table"),
        ({"texts": TEXTS[:3]}, "texts has 3 items, but labels has 4"),
        ({"texts": [*TEXTS[:3], None]}, r"texts\[3\] is None"),
        ({"texts": pandas.Series([*TEXTS[:3], np.nan])}, r"texts\[3\] is nan"),
        ({"texts": [" ", *TEXTS[1:]]}, r"texts\[0\] is ' '"),
        ({"texts": [ROOT / "absent.png"] * 4}, "must be the Path of a file"),
        ({"texts": [], "labels": []}, "hold 0 label"),
        ({"labels": "abcd"}, "labels is a single str"),
        ({"labels": ["a"] * 4}, "needs at least 2"),
        ({"labels": ["a", "b", "", "a"]}, r"labels\[2\] is ''"),
        ({"labels": [1, 2, np.nan, 1]}, r"labels\[2\] is nan"),
        ({"labels": pandas.Series([1, 2, None, 1], dtype="Int64")}, r"labels\[2\] is <NA>"),
        ({"labels": [1, 2, 0.5, 1]}, r"labels\[2\] is 0.5"),
        ({"labels": ["a", ["a", "b"], "b", "a"]}, "give every text a list"),
        ({"labels": [["a"], None, ["b"], []]}, r"use \[\] for no label"),
        ({"labels": [["a"], ["b", None], ["b"], []]}, r"labels\[1\]\[1\] is None"),
        ({"labels": [[0, -100], [1, 2], [2, -100], [0, 1]]}, "with no padding"),
        ({"labels": np.eye(4, dtype=int).astype(str)}, "a 0 or 1 for every label"),
        ({"label_parents": {"Cook": "food"}}, "has none of the labels, such as 'cook'"),
        ({"label_texts": {"cook": "a", "driver": "b", "01": "c"}, "label_parents": {"cook": 1.0}}, "the code '01'"),
        ({"labels": np.eye(4)}, "a 0 or 1 for every label"),
        ({"labels": np.arange(4)[:, None]}, "flatten it"),
        ({"validation": TEXTS}, "must be a pair"),
        ({"validation": ([], [])}, "validation has no examples"),
        ({"validation": (["chef"], [["cook"]])}, "one label for each text"),
        ({"validation": (["chef"], ["Cook"])}, "no example of validation has one of the training labels"),
        ({"label_texts": ["Cook", "Driver"]}, "must be a mapping"),
        ({"label_texts": {"cook": "Cook"}}, "lacks 1 of the labels, such as 'driver'"),
        ({"label_texts": {"cook": "Cook", "driver": None}}, r"label_texts\['driver'\] is None"),
        ({"label_parents": {"cook": "driver", "driver": "cook"}}, "circle"),
        ({"freeze_backbone": True}, "model='ngrams' starts with nothing learnt, so leave out freeze_backbone"),
        ({"ngrams": False}, "leave out ngrams=False"),
        ({"ngrams": "no"}, "must be True or False"),
        ({"model": torch.nn.Identity()}, "must be a name or a path"),
        ({"epochs": 0}, "epochs is 0, but must be a number above 0"),
        ({"batch_size": 2.5}, "a whole number of at least 1"),
        ({"learning_rate": float("nan")}, "learning_rate is nan"),
        ({"kind": "flat"}, "one of tree, chained, independent"),
        ({"seed": None}, "seed is None"),
        ({"resume": True}, "needs the checkpoint_dir"),
    ],
)
def test_a_fault_is_named_in_pythons_terms(arguments, message):
    with pytest.raises(ValueError, match=message) as raised:
        fit(**{"texts": TEXTS, "labels": LABELS, "model": "ngrams", **arguments})
    assert "--" not in str(raised.value)


def test_an_unknown_keyword_gets_a_hint():
    with pytest.raises(TypeError, match="'epoch' .did you mean 'epochs'"):
        fit(TEXTS, LABELS, epoch=2)
    with pytest.raises(TypeError, match="did you mean 'validation'"):
        fit(TEXTS, LABELS, validation_file="test.csv")


def test_each_option_has_one_help_for_python_the_command_and_the_manual():
    flags = {option.name: option.help for option in train.params}
    manual = (ROOT / "docs/fit.md").read_text()
    for name, spec in OPTION_SPECS.items():
        assert flags[name] == spec.help
        assert f"{name}: {spec.help}" in fit.__doc__
        assert f"| `{name}` |" in manual
