import random

import pytest
import torch

import hf_mixradix as mr
from examples.onnx_decisions import Coder
from tests.helpers import tiny_model, tokenizer

NAMES = [f"c{index}" for index in range(8)]
PARENTS = {name: f"g{index // 4}" for index, name in enumerate(NAMES)}
WORDS = ["baker", "nurse", "pilot", "clerk", "judge", "miner", "coach", "guard"]
TITLES = dict(zip(NAMES, ["Oven staff", "Ward staff", "Crew", "Crew", "Bench", "Pit", "Gym", "Gate"], strict=True))
TITLES |= {"g0": "Indoors", "g1": "Outdoors"}


def drawn(count, seed):
    draw = random.Random(seed)
    labels = draw.choices(range(8), k=count)
    return [f"{WORDS[label]} {draw.randrange(10**6)}" for label in labels], [NAMES[label] for label in labels]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    texts, labels = drawn(400, 0)
    texts += ["baker"] * 100 + ["bench", "pit"]
    labels += ["c0"] * 100 + ["c7", "g1"]
    options = {"label_texts": TITLES, "label_parents": PARENTS, "validation": drawn(200, 1)}
    folder = tmp_path_factory.mktemp("rulings")
    mr.fit(texts, labels, model="ngrams", **options).save_pretrained(folder)
    return folder


@pytest.fixture
def model(folder):
    predictor = mr.Predictor(folder)
    predictor.model.processing_class = predictor.processor
    return predictor.model


def tokenized(model, texts, labels):
    return [{**model.processing_class(text), "label": label} for text, label in zip(texts, labels, strict=True)]


def ruled(model, *texts, **options):
    answers = mr.Predictor(model).predict(texts, precision=0.9, **options)
    return [(answer["decision"], answer.get("ruling")) for answer in answers]


def test_every_interface_obeys_and_the_files_hold_no_text(model, tmp_path):
    model.rule(["baker", "Baker ", "nurse 1", "pilot", "жук"], ["c4", "c5", "Never Decide", "g1", "c6"])
    model.update(tokenized(model, ["Judge, 22"], ["c1"]), held_out=tokenized(model, *drawn(200, 1)))
    model.compress(tokenized(model, *drawn(200, 1)), bits=4)
    model.save_pretrained(tmp_path / "saved")
    mr.export_folder(model, tmp_path / "served")
    texts = ["  BAKER", "nurse\xa01", "pilot", "JUDGE,  22", "ward  STAFF", "miner 5", "ЖУК"]
    wanted = ["c5", None, "g1", "c1", "c1", "c5", "c6"]
    kinds = ["correction", "never", "correction", "correction", "title", None, "correction"]

    loaded = mr.Predictor(tmp_path / "saved")
    assert ruled(loaded.model, *texts, back_off=True) == list(zip(wanted, kinds, strict=True))
    assert Coder(tmp_path / "served", 0.9, back_off=True).decide(texts) == wanted
    assert Coder(tmp_path / "served", 0.9).decide(["pilot"]) == [None]
    assert ruled(loaded.model, "pilot") == [(None, "correction")]
    batch = loaded.processor([*texts[:-1], "щук"], padding=True, return_tensors="pt")
    assert loaded.model.decide(batch, 0.9, back_off=True) == [*wanted[:-1], None]
    assert [one["label"] for one in loaded.predict("baker", top_k=2)["predictions"]] == ["c5", "c0"]

    pipeline = mr.pipeline("text-classification", str(tmp_path / "saved"))
    assert pipeline("baker")[0] == {"label": "c5", "score": 1.0}
    batched = pipeline(["miner 5", "BAKER", "guard 7"], top_k=2, batch_size=2)
    assert [[one["label"] for one in answer][: 1 + (index == 1)] for index, answer in enumerate(batched)] == [
        ["c5"],
        ["c5", "c0"],
        ["c7"],
    ]
    results = mr.evaluate(loaded, ["baker", "nurse 1", "miner 5"], ["c5", "c1", "c5"]).metrics
    assert (results["accuracy"], results["ruled_rows"], results["decided_at_0.9"]) == (1, 2, 2 / 3)
    for path in tmp_path.glob("*/*"):
        assert not [word for word in WORDS if word.encode() in path.read_bytes().lower()], path


def test_a_title_rules_unless_it_is_shared_or_coded_otherwise(model):
    kinds = [kind for _, kind in ruled(model, "oven staff", "crew", "bench", "pit")]
    assert kinds == ["title", None, None, "title"]
    model.remove_labels(["c3"])
    model.rule(["Oven staff"], ["c6"])
    answers = mr.Predictor(model).predict(["crew", "oven staff"])
    assert [answer["predictions"][0]["label"] for answer in answers] == ["c2", "c6"]


def test_the_newest_ruling_wins_whether_given_as_text_or_tokens(model):
    def first():
        return mr.Predictor(model).predict("Baker")["predictions"][0]["label"]

    model.rule(["baker"], ["c1"])
    model.update(tokenized(model, ["baker"], ["c2"]))
    assert first() == "c2"
    model.rule(["baker"], ["c3"])
    model.update(tokenized(model, ["baker"], ["c4"]), rule=False)
    assert first() == "c3"
    model.remove_labels(["c3"])
    model.add_labels(["c3"])
    assert "ruling" not in mr.Predictor(model).predict("baker")


def test_a_mask_goes_before_a_ruling(model):
    model.rule(["baker"], ["c5"])
    assert ruled(model, "baker", "baker", mask=[["c0", "c1"], ["c0", "c5"]]) == [
        (None, "correction"),
        ("c5", "correction"),
    ]
    assert [one["label"] for one in mr.Predictor(model).predict("baker", mask=["c0"])["predictions"]] == ["c0"]


def test_ruled_rows_do_not_vouch_for_the_model(model):
    texts, labels = drawn(100, 2)
    labels[:30] = ["c7"] * 30
    alone = model.calibrate(tokenized(model, texts, labels))
    model.rule(["baker"], ["c0"])
    padded = model.calibrate(tokenized(model, texts + ["baker", "GATE"] * 200, labels + ["c0", "c7"] * 200))
    assert padded.rows == 101
    assert [level.precision for level in padded.levels] == [level.precision for level in alone.levels]


def test_a_multi_label_ruling_is_the_whole_set():
    model = tiny_model(label_names=NAMES, problem_type="multi_label_classification").eval()
    model.processing_class = tokenizer()
    model.rule(["w1 w2", "w3"], [["c6", "c2"], []])
    answers = mr.Predictor(model).predict(["W1  w2", "w3"])
    assert [[one["label"] for one in answer["predictions"]] for answer in answers] == [["c6", "c2"], []]
    model.remove_labels(["c2"])
    assert "ruling" not in mr.Predictor(model).predict("w1 w2")


@pytest.mark.parametrize(
    ("texts", "labels", "message"),
    [
        (["a"], ["c9"], "not the name"),
        (["a"], [3], "not the name"),
        (["a"], [["c1", "c2"]], "one label a text"),
        ([" "], ["c1"], "not blank"),
        (["a", "b"], ["c1"], "one each"),
        ("ab", "c1", "must be lists"),
    ],
)
def test_a_bad_ruling_is_refused(model, texts, labels, message):
    with pytest.raises(ValueError, match=message):
        model.rule(texts, labels)
    assert not model.config.code_book.rulings


def test_a_revision_renames_merges_and_splits(model):
    def firsts(*texts):
        return [answer["predictions"][0]["label"] for answer in mr.Predictor(model).predict(texts)]

    model.rule(["x1", "x2", "x3"], ["c0", "c3", "c4"])
    model.recode([("c0", "c1"), ("c1", "c0"), ("g0", "h0")])
    assert ruled(model, "baker 1", "x1", "oven staff") == [("c1", None), ("c1", "correction"), ("c1", "title")]
    assert model.config.label_parents["c1"] == "h0"

    examples = tokenized(model, ["judge 111", "judge 1111", "judge 777", "judge 7777"], ["low", "low", "high", "high"])
    model.recode([("c3", "c2"), ("c4", "low"), ("c4", "high"), ("c5", "c3")], examples)
    assert firsts("pilot 1", "clerk 1", "x2", "miner 1", "judge 11111", "judge 77777", "guard 1") == [
        *("c2", "c2", "c2", "c3", "low", "high", "c7")
    ]
    everything = mr.Predictor(model).predict("x3", top_k=99)
    assert "ruling" not in everything
    assert {one["label"] for one in everything["predictions"]} == {"c0", "c1", "c2", "c3", "low", "high", "c6", "c7"}
    assert model.calibration is None
    with pytest.raises(ValueError, match="no label 'c4'"):
        model.recode([("c4", "c9")])


def test_a_ruling_for_a_group_follows_its_labels(model):
    def decided():
        return list(model.config.code_book.rulings.values())[:1]

    model.rule(["worker"], ["g1"])
    model.recode([], label_parents={name: f"g{1 - index // 4}" for index, name in enumerate(NAMES)})
    assert decided() == [["correction", "g0"]]
    model.recode([("g0", "h")])
    assert decided() == [["correction", "h"]]
    model.recode([("h", "i"), ("h", "j")])
    assert decided() == []


@pytest.mark.parametrize(
    ("table", "message"),
    [([("c0", "g0")], "is a group"), ([("c0", "never decide")], "no code"), (["old", "new"], "must hold pairs")],
)
def test_a_bad_revision_is_refused(model, table, message):
    with pytest.raises(ValueError, match=message):
        model.recode(table)
    assert model.config.label_names == NAMES


def test_accuracy_at_each_level_counts_a_row_down_to_its_own_code(model):
    results = mr.evaluate(mr.Predictor(model), ["baker 1", "baker 2", "baker 3", "judge 4"], ["c0", "c1", "c7", "g1"])
    wanted = {"rows": 3, "unseen_label_rows": 0, "level_1_accuracy": 3 / 4, "level_2_accuracy": 1 / 3}
    assert wanted.items() <= results.metrics.items()
    page = mr.report_page(results).lower()
    assert "each level" in page
    assert not [word for word in ("radi", "axis", "beam") if word in page.partition("</style>")[2]]
    assert mr.evaluate(mr.Predictor(model), ["baker", "baker"], ["c0", "c9"]).metrics["level_2_accuracy"] == 0.5
    grouped = mr.evaluate(mr.Predictor(model), ["baker"], ["g0"])
    assert (grouped.metrics["level_1_accuracy"], "accuracy" in grouped.metrics) == (1, False)
    assert "each level" in mr.report_page(grouped)


@pytest.mark.parametrize("kind", ["ngrams", "bert", "multi-label"])
def test_an_explanation_has_the_words_whose_removal_costs_most(model, kind):
    words = ["nurse", "7", "baker", "zz", "15"]
    if kind != "ngrams":
        model = tiny_model(label_names=NAMES, problem_type="multi_label_classification" if kind != "bert" else None)
        model.processing_class = tokenizer()
        words = ["w1", "w2", "w3", "w4", "w5"]
    predictor = mr.Predictor(model)
    answer = predictor.predict(" ".join(words), explain=True)
    best = answer["predictions"][0]

    def score_without(word):
        listed = predictor.predict(" ".join(other for other in words if other != word), top_k=8)["predictions"]
        return next(one["score"] for one in listed if one["label"] == best["label"])

    counted = sorted((word for word in words if score_without(word) < best["score"] - 1e-7), key=score_without)
    assert answer["explanation"] == counted[:3] != []


def test_long_blank_and_ruled_texts_are_explained(model):
    long = " ".join([*(f"{'q' * (index % 20 + 1)}-{'z' * (index // 20)}" for index in range(200)), "Guard", "guard."])
    with torch.inference_mode():
        answers = mr.Predictor(model).predict([long, "", "Gate", "coach"], explain=True)
    assert [answer["explanation"][:1] for answer in answers] == [["Guard"], [], [], ["coach"]]
