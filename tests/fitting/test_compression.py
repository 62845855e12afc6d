import copy
import json

import onnxruntime
import pytest
import torch
from torch.testing import assert_close

import hf_mixradix as mr
from hf_mixradix.fitting import compression
from tests import helpers
from tests.cli.test_commands import command

Model = mr.MixedRadixForSequenceClassification
JOBS = helpers.ROOT / "examples/jobs"
COUNT = 5100


def text(label, typo=0):
    letters = torch.randint(97, 123, (12,), generator=torch.Generator().manual_seed(label))
    letters[:typo] = ord("x")
    return bytes(letters.tolist()).decode()


@pytest.fixture(scope="module")
def large():
    torch.manual_seed(0)
    backbone, tokenizer = mr.fit_ngrams(texts := list(map(text, range(COUNT))), max_ngrams=3000, hidden_size=32)
    model = Model.from_backbone(backbone, num_labels=COUNT).eval()
    model.head.place_labels(model.encode(tokenizer(texts, return_tensors="pt"))[0], torch.arange(COUNT))
    model.processing_class = tokenizer
    return model, [{**tokenizer(text(label, label % 3)), "labels": label} for label in range(600)]


def accuracy(model, rows):
    top = model(input_ids=torch.tensor([row["input_ids"] for row in rows]), top_k=1).top_labels[:, 0]
    return float((top == torch.tensor([row["labels"] for row in rows])).double().mean())


def test_held_out_rows_choose_a_size_within_the_loss_and_give_new_thresholds(large, tmp_path):
    (model, loose), rows = (copy.deepcopy(large[0]) for _ in range(2)), large[1]
    model.calibrate(rows)
    report, looser = model.compress(rows, max_loss=0.03), loose.compress(rows, max_loss=0.5)
    assert report.accuracy_before == pytest.approx(accuracy(large[0], rows), abs=0.004)
    assert report.accuracy_after == pytest.approx(accuracy(model, rows), abs=0.004)
    assert looser.accuracy_after < report.accuracy_before - 0.03 <= report.accuracy_after
    assert looser.bytes_after < report.bytes_after < report.bytes_before / 2
    assert loose.calibration is None

    model.save_pretrained(tmp_path)
    loaded, inputs = (
        Model.from_pretrained(tmp_path),
        model.processing_class([text(1), "?"], padding=True, return_tensors="pt"),
    )
    assert (tmp_path / "model.safetensors").stat().st_size == pytest.approx(report.bytes_after, rel=0.02)
    assert_close(loaded.state_dict(), model.state_dict(), atol=0, rtol=0)
    assert loaded.calibration == model.calibration is not None
    assert loaded.head.index_state == "fresh"
    assert_close(loaded(**inputs).logits, model(**inputs).logits)
    loaded.remove_labels([1])
    assert 1 not in loaded(**inputs, top_k=5).top_labels


@pytest.mark.parametrize("extra", ["others", "repeats"])
def test_thresholds_that_rested_on_more_rows_are_dropped_and_not_loosened(extra, large, tmp_path, caplog):
    model, rows = copy.deepcopy(large[0]), large[1]
    wrong = [{"input_ids": row["input_ids"]} | ({"labels": 0} if extra == "repeats" else {}) for row in rows[1:200]]
    alone, cautious = model.calibrate(rows), model.calibrate(rows, **{extra: wrong})
    assert alone.levels[-1].precision >= 0.95 > cautious.levels[-1].precision
    model.save_pretrained(tmp_path)
    (loaded := Model.from_pretrained(tmp_path)).compress(rows, bits=1)
    assert loaded.calibration is None
    assert f"call calibrate with {extra}" in caplog.text


def test_a_multi_label_tree_with_label_texts_keeps_its_odds_as_digits(large, tmp_path):
    backbone, tokenizer, texts = copy.deepcopy(large[0].backbone), large[0].processing_class, [*map(text, range(COUNT))]
    options = {"label_names": texts, "label_texts": texts, "problem_type": "multi_label_classification"}
    model = Model.from_backbone(backbone, **options).eval()
    model.processing_class = tokenizer
    rows = [{**tokenizer(f"{texts[n]} {texts[n + 1]}"), "labels": texts[n : n + 2]} for n in range(0, 600, 2)]
    model.place_labels(rows, progress=False)
    model.blend_label_texts(rows)
    model.calibrate(rows)
    inputs = tokenizer(texts[::50], return_tensors="pt")  # Most of these labels have no row.
    before = model(**inputs, top_k=1)
    assert model.compress(rows, bits=5).label_bits == 5
    model.save_pretrained(tmp_path)
    after = (loaded := Model.from_pretrained(tmp_path))(**inputs, top_k=1)
    assert (after.top_labels == before.top_labels).double().mean() > 0.95
    assert (after.top_log_probs.exp() - before.top_log_probs.exp()).abs().mean() < 0.05
    assert loaded.calibration == model.calibration is not None
    assert loaded.config.label_texts[texts[1]] == texts[1]
    with pytest.raises(ValueError, match="can only predict"):
        loaded.blend_label_texts(rows)


def test_compressed_ngrams_are_the_same_in_the_kernel_in_torch_and_exported(large, tmp_path):
    model = copy.deepcopy(large[0])
    inputs = model.processing_class([text(1), "a b " + text(2), "?"], padding=True, return_tensors="pt")
    before = model.encode(inputs)[0].detach()
    model.compress(bits=6)
    with torch.no_grad():
        compiled = model.encode(inputs)[0]
    assert_close(model.encode(inputs)[0], compiled, atol=1e-4, rtol=1e-4)
    assert 0 < (compiled - before).norm() < 0.2 * before.norm()
    assert not compiled[2].any()
    mr.export_onnx(model, tmp_path / "model.onnx", inputs, top_k=2)
    found = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {k: v.numpy() for k, v in inputs.items()})
    assert_close(torch.from_numpy(found[0]), model(**inputs).logits.topk(2).values, atol=1e-3, rtol=1e-3)


def test_a_model_that_shares_the_ngrams_stays_as_it_was_and_can_be_compressed_too(large, tmp_path):
    model, rows = copy.deepcopy(large[0]), large[1]
    before = accuracy(model, rows)
    (other := model.with_new_head()).compress(bits=1)
    assert (model.backbone.table.digit_sizes, model.backbone.config.digit_sizes) == (None, None)
    assert accuracy(model, rows) == before
    model.compress(bits=6)
    (third := Model.from_backbone(other.backbone, num_labels=3)).compress()  # Its n-grams are digits already.
    for number, one in enumerate((model, other, third)):
        one.save_pretrained(folder := tmp_path / str(number))
        assert accuracy(Model.from_pretrained(folder), rows) == accuracy(one.eval(), rows)


def test_refused_training_keeps_the_thresholds(large, tmp_path):
    model, rows = copy.deepcopy(large[0]), large[1]
    model.compress(bits=1)
    calibration = model.calibrate(rows)
    with pytest.raises(ValueError, match="can only predict"):
        mr.MixedRadixTrainer(model, helpers.arguments(tmp_path), train_dataset=rows).train()
    assert model.calibration == calibration


def test_after_an_error_the_model_is_as_it_was(large, monkeypatch):
    model, rows = copy.deepcopy(large[0]), large[1]
    monkeypatch.setattr(compression, "LABEL_BITS", (0.5,))
    monkeypatch.setattr(compression, "NGRAM_BITS", (0.5,))
    for given, options, message in [
        (rows, {}, "even the largest size"),
        (rows[:50], {"max_loss": 5}, "max_loss is 5"),
        (rows[:50], {"max_loss": 0.01, "bits": 2}, "only one of them"),
        (iter(rows), {}, "even the largest size"),
        ([{"input_ids": [1, 3]}], {}, "label"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.compress(given, **options)
    assert_close(model.state_dict(), large[0].state_dict(), atol=0, rtol=0)


def test_a_multi_label_transformer_with_ngrams_and_label_texts(tmp_path, caplog):
    texts, names = [helpers.text_of(label, 0) for label in range(60)], [f"n{label}" for label in range(60)]
    options = {"label_names": names, "label_texts": texts, "problem_type": "multi_label_classification"}
    model = Model.from_pretrained(helpers.save_backbone(tmp_path / "bert"), ngrams=True, **options)
    rows = [row | {"labels": [names[row["labels"]]]} for row in helpers.rows(60, 300)]
    model.place_labels(rows, progress=False)
    model.calibrate(rows)
    report = copy.deepcopy(model).compress(rows, max_loss=0.05)
    assert (report.rows, report.label_bits) == (300, 8)
    assert report.accuracy_after > 0.9
    before = model(**helpers.batch(), top_k=1).top_labels
    model.compress()
    assert "thresholds no longer hold" in caplog.text
    model.save_pretrained(tmp_path / "small")
    loaded = Model.from_pretrained(tmp_path / "small")
    assert torch.equal(loaded(**helpers.batch(), top_k=1).top_labels, before)
    assert loaded.config.label_texts["n1"] == texts[1]
    for call in (helpers.trainer(loaded, tmp_path, rows, max_steps=1).train, lambda: loaded.update(rows)):
        with pytest.raises(ValueError, match="can only predict"):
            call()


def test_the_command(tmp_path):
    old, new, test = tmp_path / "old", tmp_path / "new", JOBS / "test.csv"
    command("train", "--train-file", JOBS / "jobs.csv", "--model", "ngrams", "--output-dir", old)
    said = command("compress", old, "--validation-file", test, "--max-loss", 0.02, "--output-dir", new).stdout
    assert "accuracy on 200 held-out rows" in said
    assert 3 * (new / "model.safetensors").stat().st_size < (old / "model.safetensors").stat().st_size
    before, after = (
        json.loads(command("evaluate", one, "--input-file", test).stdout)["accuracy"] for one in (old, new)
    )
    assert after >= before - 0.02
    assert mr.Predictor(new).model.calibration.rows == 200
    assert "It is compressed" in (new / "README.md").read_text()
    for name in (["compress"], ["update", "--train-file", JOBS / "corrections.csv"]):
        seen = command(*name, old, "--validation-file", JOBS / "jobs.csv", "--output-dir", tmp_path / "no", code=1)
        assert "look like training rows" in seen.output
    assert str(tmp_path) not in (new / "README.md").read_text()
    assert "are dropped" in command("compress", old, "--bits", 2, "--output-dir", tmp_path / "other").stdout
    for name, *flags in (("update",), ("train", "--model")):
        refused = command(name, *flags, new, "--train-file", JOBS / "jobs.csv", "--output-dir", tmp_path / name, code=1)
        assert "saved before compress" in refused.output
