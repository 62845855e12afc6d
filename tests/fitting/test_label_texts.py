import copy
import json

import numpy as np
import peft
import pytest
import torch
import transformers as tf
from torch.testing import assert_close

import hf_mixradix as mr
from hf_mixradix.heads.tree.blending import rows_from_texts
from tests.helpers import arguments, batch, rows, save_backbone, text_of, tiny_model, tokenizer, trainer

M = mr.MixedRadixForSequenceClassification
MULTI = {"problem_type": "multi_label_classification"}
RANDOM = np.random.default_rng(0)
WORDS = ["".join(RANDOM.choice(list("abcdefghijklmnop"), 6)) for _ in range(260)]
NAMES = [f"{index:03}" for index in range(60)]
TEXTS = [f"{WORDS[index]} {WORDS[60 + index]}" for index in range(60)]


def said(label, random):
    """A row shares one word with its label's text, and has two that mean nothing."""
    return " ".join([WORDS[label + 60 * random.integers(2)], *random.choice(WORDS[120:], 2)])


def examples(tokenize, labels, each, seed=0, several=False):
    random = np.random.default_rng(seed)
    sets = [[label, *random.choice(labels, int(several))] for label in [*labels] * each]
    return [
        {
            **tokenize(" ".join(said(label, random) for label in own)),
            "labels": [NAMES[label] for label in own] if several else NAMES[own[0]],
        }
        for own in sets
    ]


def ngram_model(count=60, **options):
    torch.manual_seed(0)
    backbone, tokenize = mr.fit_ngrams([*TEXTS, *WORDS], hidden_size=128)
    model = M.from_backbone(backbone, label_names=NAMES[:count], label_texts=TEXTS[:count], **options)
    model.processing_class = tokenize
    return model, tokenize


def train(model, path, data, held_out=None, resume=None, **options):
    args = arguments(path, per_device_train_batch_size=32, **options)
    mr.MixedRadixTrainer(model, args, None, data, held_out, model.processing_class).train(resume)


def accuracy(model, labels):
    random = np.random.default_rng(1)
    texts = model.processing_class([said(label, random) for label in [*labels] * 5], padding=True, return_tensors="pt")
    return (model.eval()(**texts, top_k=1).top_labels[:, 0] == torch.tensor([*labels] * 5)).float().mean()


@pytest.mark.parametrize(("several", "judged"), [(False, True), (False, False), (True, True), (True, False)])
def test_labels_with_no_example_are_predicted_from_their_texts(tmp_path, several, judged):
    model, tokenize = ngram_model(55, **MULTI if several else {})
    held_out = examples(tokenize, range(50), 2, seed=2, several=several) if judged else None
    train(model, tmp_path, examples(tokenize, range(50), 6, several=several), held_out)
    assert model.head.label_counts[50:55].tolist() == [0] * 5
    model.save_pretrained(tmp_path)
    tokenize.save_pretrained(tmp_path)
    model = M.from_pretrained(tmp_path)
    model.add_labels(NAMES[55:], label_texts=TEXTS[55:], label_parents=dict.fromkeys(NAMES[55:], "new"))
    model.processing_class = tokenize
    assert accuracy(model, range(50)) > 0.95
    assert min(accuracy(model, range(50, 55)), accuracy(model, range(55, 60))) > 0.4
    assert (model.config.label_texts["059"], model.config.label_parents["059"]) == (TEXTS[59], "new")


def test_a_label_that_comes_back_scores_as_it_did(tmp_path):
    model, inputs = tiny_model(label_names=NAMES).eval(), batch()
    model.head.tree.rows.bias.data.normal_()
    before = model(**inputs).logits
    model.remove_labels(NAMES[:2])
    model.remove_labels(NAMES[1:4])
    model.save_pretrained(tmp_path)
    (model := M.from_pretrained(tmp_path)).add_labels(NAMES[:4])
    assert_close(model(**inputs).logits, before)


def test_a_new_label_starts_like_the_old_ones_with_as_many_examples(tmp_path):
    model, tokenize = ngram_model(55, **MULTI)
    train(model, tmp_path, examples(tokenize, range(20), 6, several=True))
    biases = model.head.tree.rows.bias.detach().clone()
    new = examples(tokenize, range(55, 60), 6)
    (bare := copy.deepcopy(model)).add_labels(NAMES[55:], new)
    assert biases[:20].median() != biases.median()
    assert_close(bare.head.tree.rows.bias[55:], biases[:20].median().expand(5))
    model.add_labels(NAMES[55:], new, label_texts=TEXTS[55:])
    assert accuracy(model, range(55, 60)) > 0.7
    assert accuracy(model, range(20)) > 0.9


def test_a_code_book_alone_gives_a_model(tmp_path):
    model, _ = ngram_model()
    train(model, tmp_path, [])
    assert accuracy(model, range(60)) > 0.9
    centre = model.head.tree.centre.clone()
    train(model, tmp_path, examples(model.processing_class, range(60), 1), max_steps=1)
    assert not torch.equal(model.head.tree.centre, centre)  # The first rows place the labels anew.


def test_resuming_and_training_again_blend_the_texts_once(tmp_path):
    options = {"max_steps": 4, "save_strategy": "steps", "save_steps": 2}
    (model, tokenize), (resumed, _) = ngram_model(), ngram_model()
    data = examples(tokenize, range(50), 2)
    train(model, tmp_path, data, **options)
    train(resumed, tmp_path, data, resume=str(tmp_path / "checkpoint-2"), **options)
    assert_close(resumed.state_dict(), model.state_dict(), atol=0, rtol=0)
    model.blend_label_texts(data[:3])
    assert_close(model.head.tree.rows.weight, resumed.head.tree.rows.weight, atol=1e-4, rtol=0)


@pytest.mark.parametrize("way", ["fine-tuned", "frozen", "frozen, n-grams", "adapter"])
def test_a_transformer_reads_the_texts_however_it_is_trained(tmp_path, way):
    count = 2100 if way == "frozen" else 40
    described = {"label_texts": [text_of(label, 0) for label in range(count)], "ngrams": "n-grams" in way}
    core = model = M.from_pretrained(save_backbone(tmp_path / "backbone"), num_labels=count, **described)
    data = [row for row in rows(count, 200) if row["labels"] % 10]
    if way == "adapter":
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS", target_modules=["query"]))
    training = trainer(model, tmp_path, core.precompute_features(data) if "frozen" in way else data, max_steps=5)
    training.train()
    training.save_model(tmp_path / "saved")
    loaded, unseen = M.from_pretrained(tmp_path / "saved"), list(range(0, 40, 10))
    inputs = tokenizer()([text_of(label, 0) for label in unseen], return_tensors="pt")
    assert_close(loaded(**inputs).logits, model.eval()(**inputs).logits)
    assert all(label in top for label, top in zip(unseen, loaded(**inputs, top_k=5).top_labels.tolist(), strict=True))
    assert loaded.config.label_texts["LABEL_7"] == text_of(7, 0)


def test_rows_follow_a_linear_rule_that_the_known_texts_show():
    texts, rule = torch.randn(500, 8), torch.randn(8, 9)
    made = texts @ rule + 1
    weight, bias = rows_from_texts(texts[:20], texts[20:], made[20:, :8], made[20:, 8], (0.5, 2.0))
    assert_close((weight, bias), (made[:20, :8] + 0.5 * texts[:20], made[:20, 8] + 2), atol=0.05, rtol=0)


def test_texts_and_parents_are_saved_beside_the_config_and_follow_their_labels(tmp_path):
    tiny_model(label_names=["a", "b"]).save_pretrained(tmp_path)
    texts = {"a": "Äpfel", "b": None, "fruit": "Any fruit"}
    M.from_pretrained(tmp_path, label_texts=texts, label_parents=["fruit", float("nan")]).save_pretrained(tmp_path)
    assert "fruit" not in (tmp_path / "config.json").read_text()
    for config in (tf.AutoConfig.from_pretrained(tmp_path), M.from_pretrained(tmp_path).with_new_head().config):
        assert (config.label_texts, config.label_parents) == ({"a": "Äpfel", "fruit": "Any fruit"}, {"a": "fruit"})
    assert M.from_pretrained(tmp_path, label_names=["x", "y"]).config.label_parents == {"x": "fruit"}
    assert M.from_pretrained(tmp_path, num_labels=3, ignore_mismatched_sizes=True).config.label_texts is None
    (tmp_path / "label_texts.json").write_text(json.dumps({"texts": {"a": "Pears"}}))
    with pytest.raises(ValueError, match="not the one saved"):
        M.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"label_texts": ["one"]}, "each of the 2 labels"),
        ({"label_texts": {"a": "one"}}, "no entry for 1 label.*'b'"),
        ({"label_texts": ["one", 2]}, "'b' the value 2"),
        ({"label_parents": {"a": "top", "top": "b", "b": "a"}}, "circle"),
    ],
)
def test_a_faulty_code_book_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        tiny_model(label_names=["a", "b"], **options)


@pytest.mark.parametrize(("count", "options"), [(30, {}), (6000, {}), (6000, MULTI)])
def test_a_removed_label_is_never_predicted_until_it_is_added_again(tmp_path, count, options):
    model, inputs = tiny_model(num_labels=count, **options).eval(), batch()
    model.place_labels(rows(count, 300), progress=False)
    before = model(**inputs).logits
    gone = before.topk(2).indices.unique()
    names = [f"LABEL_{label}" for label in gone]
    model.remove_labels(names)
    model.save_pretrained(tmp_path)
    model = M.from_pretrained(tmp_path)
    expected = before.index_fill(1, gone, -torch.inf).argmax(1)
    assert_close(model(**inputs).logits.argmax(1), expected)
    graph = mr.export_program(model.head, {"features": (features := model.encode(inputs)[0].detach())}, 3).module()
    for top in (model(**inputs, top_k=3).top_labels, graph(features=features)[1]):
        assert_close(top[:, 0], expected)
        assert not torch.isin(top, gone).any()

    with pytest.raises(ValueError, match=f"{names[0]}', which was removed"):
        trainer(model, tmp_path, [{**rows(count, 1)[0], "labels": names[0]}]).train()
    with pytest.raises(ValueError, match="was removed"):
        model(**inputs, labels=gone[:1].repeat(4))
    trainer(model, tmp_path, [row for row in rows(count, 40) if row["labels"] not in gone], max_steps=2).train()
    assert_close(model.removed_ids, gone)
    model.add_labels(names)
    assert model.config.num_labels == count
    assert torch.isin(model.eval()(**inputs, top_k=5).top_labels, gone).any()


@pytest.mark.parametrize("top_k", [4, None])
@pytest.mark.parametrize("options", [{}, MULTI])
def test_a_pipeline_lists_only_labels_that_are_allowed(options, top_k):
    model = tiny_model(label_names=NAMES, **options).eval()
    model.remove_labels(["003"])
    predict = mr.pipeline("text-classification", model, tokenizer=tokenizer())
    assert len(predict("w1 w2", top_k=None)) == 59
    logits = model(**tokenizer()("w1 w2", return_tensors="pt")).logits[0, :3]
    expected = dict(zip(NAMES, (logits.sigmoid() if options else logits.softmax(0)).tolist(), strict=False))
    for mask in (NAMES[:4], torch.arange(60) < 4):
        found = predict("w1 w2", top_k=top_k, mask=mask)
        assert {entry["label"]: entry["score"] for entry in found} == pytest.approx(expected, abs=1e-6)
    with pytest.raises(ValueError, match="must be some label names"):
        predict("w1", mask=[1, 2])


@pytest.mark.parametrize("strategy", ["none", "average"])
def test_a_token_pipeline_takes_a_mask(strategy):
    model = tiny_model(mr.MixedRadixForTokenClassification, label_names=NAMES)
    predict = mr.pipeline("token-classification", model, tokenizer=tokenizer(), aggregation_strategy=strategy)
    found = predict(["w1 w2", "w3"], mask=["007"], batch_size=2)
    assert {entry.get("entity", entry.get("entity_group")) for text in found for entry in text} == {"007"}
