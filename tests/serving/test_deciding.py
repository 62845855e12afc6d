import json
import random

import pytest
import torch

import hf_mixradix as mr
from examples.onnx_decisions import Coder
from hf_mixradix.serving.export import _thresholds_json
from hf_mixradix.serving.predictor import Predictor
from tests.cli.test_commands import command, write
from tests.cli.test_predict import answers
from tests.helpers import ROOT, run_python, tiny_model, tokenizer

NAMES = [f"0{index}" for index in range(12)]
PARENTS = {name: f"group {index // 2}" for index, name in enumerate(NAMES)}
TITLES = {name: f"=<b>{name}" for name in (*NAMES, *PARENTS.values())}


def drawn(count, seed, several):
    """Texts of a label's word, of two labels' words, or of neither, so that some can be decided and some cannot."""
    draw = random.Random(seed)
    for _ in range(count):
        ids = draw.sample(range(12), draw.choice([1, 1, 2]))
        ids[1:] = [ids[0] ^ 1] * len(ids[1:])
        words = [f"w{11 * (index % 8) + index // 8}" for index in ids] if draw.random() < 0.8 else ["w50"]
        yield (
            " ".join(sorted(words) + ["w89"] * draw.randrange(3)),
            [NAMES[index] for index in ids] if several else NAMES[ids[0]],
        )


@pytest.fixture(scope="module", params=["ngrams", "bert, multi-label"])
def saved(request, tmp_path_factory):
    several, folder = request.param != "ngrams", tmp_path_factory.mktemp("deciding")
    train, held = (list(drawn(600, seed, several)) for seed in (0, 1))
    if several:
        model, processor = tiny_model(label_names=NAMES, problem_type="multi_label_classification"), tokenizer()
    else:
        torch.manual_seed(0)
        backbone, processor = mr.fit_ngrams([text for text, _ in train])
        model = mr.MixedRadixForSequenceClassification.from_backbone(backbone, label_names=NAMES)
        # Unknown letters leave the features as they are, and make each text count as a draw of its own.
        texts = [text for text, _ in held]
        held = [(f"{text} {'x' * texts[:index].count(text)}", label) for index, (text, label) in enumerate(held)]
    train, held = ([{**processor(text), "labels": label} for text, label in rows] for rows in (train, held))
    model.eval().place_labels(train, progress=False)
    model.config.label_texts, model.config.label_parents = TITLES, PARENTS
    model.calibrate(held)
    for part in (model, processor):
        part.save_pretrained(folder)
    return folder


def new_texts(count=40):
    return ["", "жук", "[PAD] w0", "w0 " * 3000, *(text for text, _ in drawn(count, 2, False))]


def test_the_command_the_predictor_and_the_model_decide_alike(saved, tmp_path):
    coder, texts = Predictor(saved), new_texts()
    found = [row["decision"] for row in coder.predict(texts, top_k=1, precision=0.8)]
    batch = coder.processor(texts[1:], padding=True, truncation=True, return_tensors="pt")
    assert found == [None, *coder.model.decide(batch, 0.8)]
    assert 2 < found.count(None) < 35
    source = write(tmp_path / "new.csv", [("text", "decision"), *((text, "mine") for text in texts)])
    for suffix in ("jsonl", "parquet", "csv", "xlsx"):
        rows = answers(saved, source, suffix, "--precision", 0.8)
        decisions = [row["decision"] or None for row in rows]
        assert [json.loads(one) if str(one).startswith('["') else one for one in decisions] == found
        assert {row["input_decision"] for row in rows} == {"mine"}
    arguments = "predict", saved, "--input-file", source
    assert f"Decided {44 - found.count(None)} of 44 rows" in command(*arguments, "--precision", 0.8).stderr
    assert "The most that it can promise" in command(*arguments, "--precision", 0.999, code=1).output
    assert "--precision" in command(*arguments, "--back-off", code=2).output


def test_titles_stand_beside_labels_and_parents(saved, tmp_path):
    source = write(tmp_path / "new.csv", [("text",), ("w0",), *zip(new_texts()[4:])])
    for suffix in ("jsonl", "parquet"):
        assert (
            answers(saved, source, suffix)[0]["predictions"][0].items()
            >= {"label": "00", "label_text": "=<b>00"}.items()
        )
    flags = "--precision", 0.8, "--back-off"
    if Predictor(saved).multi_label:
        assert "one label a row" in command("predict", saved, "--input-file", source, *flags, code=1).output
        return
    rows = answers(saved, source, "xlsx", *flags)
    assert all(row["decision_text"] == TITLES.get(row["decision"]) for row in rows)
    assert {row["decision"] for row in rows} & set(PARENTS.values())
    assert all(row["label_text_2"] == TITLES[row["label_2"]] for row in rows)


@pytest.mark.parametrize("saved", ["ngrams"], indirect=True)
def test_a_mask_only_takes_out_the_ancestors_below_which_it_allows_nothing(saved):
    coder = Predictor(saved)
    texts = new_texts()[4:]

    def decisions(mask):
        return [answer["decision"] for answer in coder.predict(texts, precision=0.8, back_off=True, mask=mask)]

    unmasked = decisions(None)
    assert set(unmasked) & set(PARENTS.values())
    for mask in (NAMES[::2], NAMES[1::2], NAMES[:3], NAMES[7:]):
        possible = {*mask, *(PARENTS[name] for name in mask)}
        expected = [decision if decision in possible else None for decision in unmasked]
        assert decisions(mask) == decisions([mask] * len(texts)) == expected


@pytest.mark.parametrize("saved", ["ngrams"], indirect=True)
def test_an_export_does_not_back_off_to_parents_that_have_changed(saved):
    model = Predictor(saved).model
    before = _thresholds_json(model)["levels"]
    model.config.label_parents = {name: f"group {index % 6}" for index, name in enumerate(NAMES)}
    after = _thresholds_json(model)["levels"]
    assert any(level["parent_threshold"] for level in before)
    assert after == [level | {"parent_threshold": None, "parent_coverage": 0.0} for level in before]


def test_evaluate_checks_the_promises(saved, tmp_path):
    coder = Predictor(saved)
    rows = list(drawn(200, 3, coder.multi_label))
    source = write(tmp_path / "a.csv", [("text", "label"), *rows])
    metrics = json.loads(command("evaluate", saved, "--input-file", source, "--report", tmp_path / "a.html").stdout)
    decisions = [row["decision"] for row in coder.predict([text for text, _ in rows], precision=0.8)]
    right = [
        set(one) <= set(label) if coder.multi_label else one == label
        for one, (_, label) in zip(decisions, rows, strict=True)
        if one
    ]
    assert (metrics["decided_at_0.8"], metrics["right_at_0.8"]) == pytest.approx(
        (len(right) / 200, sum(right) / len(right))
    )
    assert f'"coded here">{len(right) / 200:.1%}<' in (tmp_path / "a.html").read_text()
    assert "<small>=&lt;b&gt;0" in (tmp_path / "a.html").read_text()


def test_an_exported_folder_decides_alike_without_torch(saved, tmp_path):
    command("export", saved, "--output-dir", tmp_path, "--top-k", 1)
    texts, coder = new_texts(), Predictor(saved)
    result = run_python(
        "-X", "importtime", ROOT / "examples/onnx_decisions.py", tmp_path, "--precision", 0.8, input="\n".join(texts)
    )
    expected = [row["decision"] for row in coder.predict(texts, precision=0.8)]
    assert [json.loads(line)["decision"] for line in result.stdout.splitlines()] == expected
    assert not {"torch", "transformers", "hf_mixradix"} & set(result.stderr.split())
    if not coder.multi_label:
        backed_off = [row["decision"] for row in coder.predict(texts, precision=0.8, back_off=True)]
        assert Coder(tmp_path, 0.8, back_off=True).decide(texts) == backed_off != expected
    exported = Coder(tmp_path, 0.8).tokenizer
    assert [exported.encode(text).ids for text in texts] == coder.processor(texts, truncation=True)["input_ids"]
    assert "holds a saved model" in command("export", saved, "--output-dir", saved, "--overwrite", code=1).output
