import json
import random
import re
from collections import Counter
from html.parser import HTMLParser

import numpy as np
import pytest
import torch
import transformers as tf
from PIL import Image

import hf_mixradix as mr
from hf_mixradix.serving import inputs, predictor
from hf_mixradix.serving.evaluation import evaluate
from hf_mixradix.serving.predictor import Predictor
from hf_mixradix.serving.report import report_page
from tests.cli.test_commands import command, write
from tests.helpers import rows, text_of, tiny_model, tokenizer

NAMES = [f"<i>{index}" for index in range(30)]
TEXTS = [text_of(index % 30, index % 11) + " <img src=x>" * (index % 2) for index in range(90)]
MULTI_LABEL = {"problem_type": "multi_label_classification"}


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(predictor, "ROWS_AT_ONCE", 40)
    monkeypatch.setattr(inputs, "TOKENS_PER_BATCH", 100)


def started(**options):
    model = tiny_model(label_names=NAMES, **options)
    model.place_labels(rows(30, 200), progress=False)
    return model


def probabilities(model, text):
    with torch.no_grad():
        logits = model(**tokenizer()(text, return_tensors="pt")).logits[0].double()
    return logits.sigmoid() if model.config.problem_type else logits.exp()


class Tags(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.found = Counter()
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        self.found.update([tag, *(f"{name}={value}" for name, value in attributes if name in ("src", "href"))])


@pytest.mark.parametrize("options", [{}, MULTI_LABEL])
def test_batched_answers_are_those_of_each_text_alone(options):
    model = started(**options).train()
    found = Predictor(model, tokenizer()).predict([*TEXTS, " "], top_k=3)
    assert model.training
    assert found.pop() == {"predictions": []}
    for text, row in zip(TEXTS, found, strict=True):
        scores, ids = probabilities(model.eval(), text).topk(3)
        pairs = zip(ids.tolist(), scores.tolist(), strict=True)
        assert row["predictions"] == [{"label": NAMES[i], "score": pytest.approx(p, rel=2e-3)} for i, p in pairs]


def test_wrong_inputs_are_named():
    coder = Predictor(started(), tokenizer())
    assert coder.predict([]) == []
    assert coder.predict("w1", 1)["predictions"][0]["label"] == coder.predict(["w1", ""])[0]["predictions"][0]["label"]
    for options, message in (
        ({}, "holds None"),
        ({"precision": 0.9}, "not calibrated"),
        ({"back_off": True}, "give a"),
    ):
        with pytest.raises(ValueError, match=message):
            coder.predict(["w1", None], **options)
    with pytest.raises(ValueError, match="processor="):
        Predictor(started())
    with pytest.raises(ValueError, match="1 inputs and 2 labels"):
        evaluate(coder, ["w1"], NAMES[:2])


@pytest.mark.parametrize("options", [{}, MULTI_LABEL])
def test_metrics_and_report_match_brute_force(options):
    model, draw = started(**options).eval(), random.Random(0)
    if options:  # Some rows are to have more likely labels than a first search returns.
        with torch.no_grad():
            model.head.tree.odds.weight.copy_(torch.tensor([0.2, 0.0, 1.0]))
    scores = [probabilities(model, text) for text in TEXTS]
    chosen = [{NAMES[i] for i in ((p > 0.5).nonzero() if options else [p.argmax()])} for p in scores]
    right = [{draw.choice([NAMES[index % 30]] * 3 + ["new", NAMES[0]])} for index in range(90)]
    right = (
        [set(draw.sample([*labels, NAMES[1], "newer"], draw.randrange(4))) for labels in right] if options else right
    )
    results = evaluate(Predictor(model, tokenizer()), TEXTS, [sorted(row) if options else min(row) for row in right])
    pairs = list(zip(right, chosen, strict=True))
    f1 = {
        label: 2 * sum(label in a & b for a, b in pairs) / sum((label in a) + (label in b) for a, b in pairs)
        for label in set().union(*right, *chosen)
    }
    assert results.metrics["macro_f1"] == pytest.approx(np.mean(list(f1.values())))
    assert results.metrics["unseen_label_rows"] == sum(bool(labels - set(NAMES)) for labels in right)
    first = [NAMES[p.argmax()] in labels for p, labels in zip(scores, right, strict=True) if labels]
    assert results.metrics["precision_at_1" if options else "accuracy"] == pytest.approx(np.mean(first))
    assert not options or max(map(len, chosen)) > 10

    page = report_page(results, "<title>")
    titles = ["How much can be coded", "Accuracy", "Weakest labels", "Commonest confusions", "Rare and common labels"]
    assert [title.partition(",")[0] for title in re.findall("<h2>(.*?)</h2>", page)] == titles
    tags = Tags(page).found
    assert (tags["polyline"], tags["title"], tags["i"] + tags["img"] + tags["script"]) == (1, 1, 0)
    assert [name for name in tags if "=" in name] == ["href=data:,"]
    instead = [
        max(b - a, key=lambda name: p[NAMES.index(name)], default=None) for (a, b), p in zip(pairs, scores, strict=True)
    ]
    confusions = Counter(
        (label, wrong) for (a, b), wrong in zip(pairs, instead, strict=True) for label in a - b if wrong
    )
    shown = re.findall(r'"right label">(.*?)<.*?"given">(.*?)<.*?"rows">(\d+)<', page)
    assert [int(count) for *_, count in shown] == [count for _, count in confusions.most_common(12)]
    plain = str.maketrans({"<": "&lt;", ">": "&gt;"})
    assert set(shown) <= {(a.translate(plain), b.translate(plain), str(n)) for (a, b), n in confusions.items()}


def test_the_commands_take_a_multi_label_model(tmp_path):
    for part in (started(**MULTI_LABEL), tokenizer()):
        part.save_pretrained(tmp_path)
    file = write(tmp_path / "a.csv", [("text", "labels"), (text_of(1, 0), "<i>1;new"), (text_of(2, 0), "")])
    metrics = json.loads(command("evaluate", tmp_path, "--input-file", file, "--label-separator", ";").stdout)
    assert metrics.items() >= {"rows": 2, "unseen_label_rows": 1, "precision_at_1": 1, "recall_at_5": 0.5}.items()


def test_the_commands_take_a_folder_of_images(tmp_path):
    config = tf.ViTConfig(image_size=8, patch_size=4, hidden_size=8, num_hidden_layers=1, num_attention_heads=1)
    colours, processor = ["blue", "red"], tf.ViTImageProcessorPil(size={"height": 8, "width": 8})
    torch.manual_seed(0)
    model = mr.MixedRadixForImageClassification.from_backbone(tf.ViTModel(config), label_names=colours, pooling="mean")
    images = [Image.new("RGB", (9, 9), colour) for colour in colours]
    model.place_labels(
        [
            {"pixel_values": pixels, "labels": i}
            for i, pixels in enumerate(processor(images, return_tensors="pt").pixel_values)
        ],
        progress=False,
    )
    for part in (model, processor):
        part.save_pretrained(tmp_path / "model")
    for name, image in (("blue/a.png", images[0].convert("P")), ("red/b.jpg", images[1]), ("red/c.png", images[0])):
        (tmp_path / "images" / name).parent.mkdir(parents=True, exist_ok=True)
        image.save(tmp_path / "images" / name)
    arguments = tmp_path / "model", "--input-file", tmp_path / "images"
    found = map(json.loads, command("predict", *arguments).stdout.splitlines())
    assert {row["image"]: row["predictions"][0]["label"] for row in found} == {
        "blue/a.png": "blue",
        "red/b.jpg": "red",
        "red/c.png": "blue",
    }
    assert json.loads(command("evaluate", *arguments, "--report", tmp_path / "a.html").stdout)["accuracy"] == 2 / 3
    assert "<li>red/c.png</li>" in (tmp_path / "a.html").read_text()
    assert "reads images, so give a folder" in command("predict", *arguments[:2], tmp_path / "a.html", code=1).output
    assert [row["predictions"][0]["label"] for row in Predictor(model, processor).predict(images)] == colours


@pytest.mark.parametrize("options", [{}, MULTI_LABEL, {"kind": "chained"}])
def test_a_report_needs_no_error_no_answer_and_no_known_label(options):
    coder = Predictor(started(**options).eval(), tokenizer())
    best = coder.predict("w1")["predictions"][0]["label"]
    for text, label in (("w1", best), ("", best), ("w1", "new"), *[("w1", [])] * coder.multi_label):
        results = evaluate(coder, [text], [label])
        assert "nan" not in report_page(results)
        assert results.metrics.get("accuracy", results.metrics.get("precision_at_1", 0)) == (
            (text, label) == ("w1", best)
        )
