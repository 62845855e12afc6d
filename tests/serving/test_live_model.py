"""A Predictor follows its model's changes, and changes neither the model nor the tokenizer that it was given."""

import copy
import pickle
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.utils.prune
import transformers as tf

import hf_mixradix as mr
from tests.helpers import WORDS, bert_config, clustered, text_of, tiny_model, tokenizer

NAMES = ["head chef", "bus driver", "night nurse", "arc welder", "pilot", "mason"]
TEXTS = ["chef", "night bus", "a welder of arcs", "pilot"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    torch.manual_seed(0)
    draw = random.Random(0)
    backbone, processor = mr.fit_ngrams(NAMES, hidden_size=32)
    model = mr.MixedRadixForSequenceClassification.from_backbone(backbone, label_names=NAMES).eval()
    # Unknown characters leave the features as they are, and make each text count as a draw of its own.
    examples = [
        {**processor(f"{name} {draw.choice(NAMES)[:4]} {'0' * count}"), "labels": name}
        for count in range(30)
        for name in NAMES
    ]
    model.place_labels(examples, progress=False)
    model.calibrate(examples)
    path = tmp_path_factory.mktemp("ngrams")
    model.save_pretrained(path)
    processor.save_pretrained(path)
    return path


def optimizer_step(model, processor):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1, fused=True)
    model(**processor(TEXTS, padding=True, return_tensors="pt"), labels=torch.arange(4)).loss.backward()
    optimizer.step()


CHANGES = {
    "a fused step": optimizer_step,
    "an edit through data": lambda model, _: model.backbone.table.weight.data.neg_(),
    "removed labels": lambda model, _: model.remove_labels(NAMES[:2]),
    "added labels": lambda model, _: model.add_labels(["night pilot"]),
    "compression": lambda model, _: model.compress(),
    "pruning": lambda model, _: torch.nn.utils.prune.l1_unstructured(model.backbone.table, "weight", 0.5),
}


def assert_answers_as_the_model(predictor):
    """The Predictor is asked first, since a call of the model might bring it up to date."""
    answers = [predictor.predict(TEXTS[0], top_k=2), *predictor.predict(TEXTS[1:], top_k=2)]
    model = predictor.model
    with torch.no_grad():
        output = model(**predictor.processor(TEXTS, padding=True, return_tensors="pt"), top_k=2)
    for answer, labels, scores in zip(answers, output.top_labels, output.top_log_probs.exp(), strict=True):
        assert [one["label"] for one in answer["predictions"]] == [model.config.id2label[i] for i in labels.tolist()]
        assert [one["score"] for one in answer["predictions"]] == pytest.approx(scores.tolist(), rel=1e-3)


@pytest.mark.parametrize("change", CHANGES)
def test_after_a_change_it_answers_as_the_model_and_refuses_to_decide(folder, change):
    predictor = mr.Predictor(folder)
    assert predictor.predict("head chef", precision=0.9)["decision"] == "head chef"
    CHANGES[change](predictor.model, predictor.processor)
    assert_answers_as_the_model(predictor)
    with pytest.raises(ValueError, match="cannot promise" if change == "removed labels" else "calibrate"):
        predictor.predict("head chef", precision=0.9)


def test_a_hook_on_the_backbone_is_run(folder):
    predictor = mr.Predictor(folder)
    before = predictor.predict(TEXTS)
    predictor.model.backbone.register_forward_hook(
        lambda module, args, output: type(output)(pooler_output=output.pooler_output.roll(1, 1))
    )
    assert_answers_as_the_model(predictor)
    assert predictor.predict(TEXTS) != before


def test_it_pickles_after_deciding(folder):
    predictor = mr.Predictor(folder)
    expected = predictor.predict(NAMES, precision=0.9)
    assert pickle.loads(pickle.dumps(predictor)).predict(NAMES, precision=0.9) == expected


@pytest.mark.parametrize("options", [{}, {"top_k": 2}, {"top_k": None}, {"function_to_apply": "none"}], ids=str)
def test_the_pipeline_gives_no_label_to_a_text_with_no_known_ngram(folder, options):
    ours = mr.pipeline("text-classification", str(folder), device="cpu")
    stock = tf.pipeline("text-classification", str(folder), device="cpu")
    nothing = [] if "top_k" in options else {"label": None, "score": 0.0}
    assert mr.Predictor(folder).predict("жук") == {"predictions": []}
    for batch_size in (1, 3):
        found = ours(["жук", "chef", ""], batch_size=batch_size, **options)
        assert [found[0], found[2]] == [nothing, nothing]
        expected = stock(["chef"], **options)[0]
        assert found[1] == ([*map(pytest.approx, expected)] if "top_k" in options else pytest.approx(expected))


def test_the_callers_tokenizer_and_mode_are_left_as_they_were(tmp_path, monkeypatch):
    def train(module, mode=True):
        assert module is not model
        return torch.nn.Module.train(module, mode)

    def settings(tokenizer):
        return tokenizer.pad_token, tokenizer.model_max_length, tokenizer.backend_tokenizer.to_str()

    given = tf.BertTokenizer(vocab={word: index for index, word in enumerate(WORDS)}, eos_token="[SEP]")
    given.pad_token = None
    before = settings(given)
    model = tiny_model(label_names=NAMES).train()
    model.processing_class = given
    for predictor in (mr.Predictor(model), mr.Predictor(model, given)):
        assert len(predictor.predict(["w1 " * 100, "w2"])) == 2
    monkeypatch.setattr(type(model), "train", train)
    mr.export_folder(model, tmp_path)
    assert settings(given) == before
    assert settings(tf.AutoTokenizer.from_pretrained(tmp_path))[:2] == ("[SEP]", 64)


def with_dropout():
    torch.manual_seed(0)
    backbone = tf.BertModel(bert_config(hidden_dropout_prob=0.5, initializer_range=0.2))
    model = mr.MixedRadixForSequenceClassification.from_backbone(backbone, label_names=NAMES)
    model.head.place_labels(clustered(6, 32), torch.arange(6))
    return model.train()


def test_a_model_in_training_mode_is_never_switched_and_threads_see_no_dropout():
    model = with_dropout()
    texts = [text_of(index, 0) for index in range(4)]
    evaluating = mr.Predictor(copy.deepcopy(model).eval(), tokenizer())
    expected = [evaluating.predict(text) for text in texts]
    all_inside = threading.Barrier(len(texts), timeout=60)
    modes = []

    def meet(*_):
        modes.extend(module.training for module in model.modules())
        all_inside.wait()

    model.backbone.register_forward_pre_hook(meet)
    with ThreadPoolExecutor(len(texts)) as pool:
        assert list(pool.map(mr.Predictor(model, tokenizer()).predict, texts)) == expected
    assert set(modes) == {True}


def test_a_training_model_whose_forward_was_replaced_is_put_in_evaluation_mode():
    model = with_dropout()
    expected = mr.Predictor(model, tokenizer()).predict("w1")
    model.backbone.forward = model.backbone.forward  # Bound to this very module, as a compiled one is.
    assert mr.Predictor(model, tokenizer()).predict("w1") == expected
    assert not model.training


def test_a_decision_is_never_a_label_that_the_mask_forbids(folder):
    masks = [NAMES[:2], NAMES[1:], None]
    answers = mr.Predictor(folder).predict(["head chef"] * 3, precision=0.9, mask=masks)
    assert [answer["decision"] for answer in answers] == ["head chef", None, "head chef"]
    assert [len(answer["predictions"]) for answer in answers] == [2, 5, 5]
