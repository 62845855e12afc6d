import functools
import json
import random

import pytest
import transformers as tf

from hf_mixradix import MixedRadixForSequenceClassification, Predictor, evaluate, fit
from hf_mixradix.recipe import stages
from tests.cli.test_commands import best_labels, command, write
from tests.helpers import WORDS, save_backbone, text_of, use_as_default


@pytest.fixture
def backbone(tmp_path, monkeypatch):
    use_as_default(save_backbone(tmp_path / "backbone"), monkeypatch)
    monkeypatch.setattr(stages, "MIN_HELD_OUT_TO_COMPARE", 10)
    return tmp_path / "backbone"


def trained(folder, rows, *flags):
    file = write(folder / "rows.csv", [("text", "label"), *rows])
    said = command("train", "--train-file", file, "--output-dir", folder / "out", "--epochs", 1, *flags).output
    return MixedRadixForSequenceClassification.from_pretrained(folder / "out"), said


def noisy(label, rng):
    return text_of(label, 0) + "".join(f" w{rng.randrange(61, 90)}" for _ in range(6))


def test_a_script_that_the_backbone_cannot_read_gets_ngrams_alone(backbone, tmp_path):
    words = ["กุ้ง", "ปลา", "ไก่", "หมู"]
    model, said = trained(tmp_path, [(f"{words[n % 4]}{chr(0xE01 + n // 4)}", f"dish {n % 4}") for n in range(160)])
    assert "Training ngrams" in said
    assert model.config.backbone_config.model_type == "mixradix_ngrams"
    assert model.calibration.rows == 160


@pytest.mark.parametrize("flags", [[], ["--freeze-backbone"]])
def test_ngrams_join_a_backbone_that_they_help(backbone, tmp_path, flags, one_fold):
    rng = random.Random(0)
    rows = [(noisy(n % 20, rng), f"job {n % 20}") for n in range(400)]
    model, said = trained(tmp_path, rows, "--model", backbone, "--learning-rate", 0, *flags)
    assert "Keeping the model with." in said
    assert model.ngrams.is_fitted
    new = write(tmp_path / "new.csv", [("text",), *((noisy(n, rng),) for n in range(20))])
    assert sum(label == f"job {n}" for n, label in enumerate(best_labels(tmp_path / "out", new))) >= 18


def test_a_frozen_backbone_reads_each_text_once_and_the_reported_accuracy_is_evaluates(backbone, tmp_path, monkeypatch):
    rng, read, forward = random.Random(0), [], tf.BertModel.forward
    rows, held = ([(noisy(n % 20, rng), f"job {n % labels}") for n in range(200)] for labels in (20, 21))
    file = write(tmp_path / "held.csv", [("text", "label"), *held])

    def counted(self, input_ids=None, **others):
        read.append(len(input_ids))
        return forward(self, input_ids, **others)

    monkeypatch.setattr(tf.BertModel, "forward", functools.wraps(forward)(counted))
    said = trained(tmp_path, rows, "--model", backbone, "--freeze-backbone", "--validation-file", file)[1]
    assert 400 <= sum(read) < 410  # A few more find the backbone's width.
    accuracy = evaluate(Predictor(tmp_path / "out"), *zip(*held, strict=True)).metrics["accuracy"]
    assert f"{accuracy:.1%} right on 200 held-out rows, of which 9 have a label that the model lacks" in said


def test_the_backbone_reads_each_held_out_text_once_in_train_update_and_compress(backbone, tmp_path, monkeypatch):
    marker = WORDS.index("[MASK]")
    reads = []
    forward = tf.BertModel.forward

    @functools.wraps(forward)
    def counted(self, input_ids=None, **others):
        reads.append(int((input_ids == marker).any(1).sum()))
        return forward(self, input_ids, **others)

    def held_out_reads():
        count = sum(reads)
        reads.clear()
        return count

    monkeypatch.setattr(tf.BertModel, "forward", counted)
    rng = random.Random(0)
    rows = [(noisy(n % 20, rng), f"job {n % 20}") for n in range(100)]
    held = [(f"{noisy(n % 21, rng)} [MASK]", f"job {n % 21}") for n in range(42)]
    validation = "--validation-file", write(tmp_path / "held.csv", [("text", "label"), *held])
    assert "Keeping the model with." in trained(tmp_path, rows, "--model", backbone, "--ngrams", *validation)[1]
    assert held_out_reads() == 42

    corrections = write(tmp_path / "new.csv", [("text", "label"), (noisy(20, rng), "job 20")])
    flags = "--train-file", corrections, "--retire", "job 3", "--output-dir", tmp_path / "next"
    said = command("update", tmp_path / "out", *flags, *validation).stdout
    assert held_out_reads() == 42
    assert "42 held-out rows, of which 2 have a label that the model lacks" in said

    command("compress", tmp_path / "next", *validation, "--output-dir", tmp_path / "small")
    assert held_out_reads() == 42
    assert Predictor(tmp_path / "small").model.calibration.rows == 42


def test_multi_label_validation_may_have_labels_that_training_lacks():
    words = ["apple", "brick", "cloud", "drum"]
    labels = [sorted({words[n % 4], words[n // 4 % 4]}) for n in range(160)]
    texts = [" ".join([*own, f"n{n}"]) for n, own in enumerate(labels)]
    validation = (
        ["apple eagle", "eagle", "nothing", "drum brick"],
        [["apple", "eagle"], ["eagle"], [], ["drum", "brick"]],
    )
    model = fit(texts, labels, validation=validation, label_texts={word: word for word in words}, model="ngrams")
    assert model.calibration.rows == 4
    measured = evaluate(Predictor(model), *validation).metrics
    assert model.fitted.metrics == pytest.approx({name: measured[name] for name in model.fitted.metrics})


@pytest.mark.parametrize("wanted", [False, True])
def test_the_flag_decides_whatever_the_rows_say(backbone, tmp_path, wanted):
    rows = [(text_of(n % 4, n % 3), f"job {n % 4}") for n in range(12)]
    assert bool(trained(tmp_path, rows, "--ngrams" if wanted else "--no-ngrams")[0].ngrams) == wanted


def test_a_code_book_alone_trains_a_model(tmp_path):
    book = write(tmp_path / "codes.csv", [("label", "text"), ("01", "pastry chef"), ("02", "bus driver")])
    command("train", "--label-file", book, "--model", "ngrams", "--output-dir", tmp_path / "out")
    assert best_labels(tmp_path / "out", write(tmp_path / "new.csv", [("text",), ("driver",), ("chef",)])) == [
        "02",
        "01",
    ]


def test_rows_with_several_labels_train_a_multi_label_model(tmp_path, one_fold):
    rng, words = random.Random(0), ["apple", "brick", "cloud", "drum", "eagle", "flute"]
    sets = [rng.sample(words, n % 3) for n in range(300)]
    lines = (json.dumps({"text": " ".join([*labels, f"n{n}"]), "labels": labels}) for n, labels in enumerate(sets))
    (file := tmp_path / "rows.jsonl").write_text("\n".join(lines))
    command("train", "--train-file", file, "--model", "ngrams", "--output-dir", tmp_path / "out")
    found = tf.pipeline("text-classification", str(tmp_path / "out"))("drum apple n7", top_k=None)
    assert {one["label"] for one in found if one["score"] > 0.5} == {"apple", "drum"}
