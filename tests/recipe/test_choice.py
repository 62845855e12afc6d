"""Which model the recipe keeps when the user names none."""

import logging
import random

import pytest
import torch
import transformers as tf

from hf_mixradix import Predictor, fit
from hf_mixradix.models.token_embedding import DigitEmbedding
from hf_mixradix.recipe import stages, token_table, trial
from hf_mixradix.recipe.held_out import HeldOut
from hf_mixradix.recipe.options import DEFAULT_MODEL, MULTILINGUAL_MODEL, FitOptions
from hf_mixradix.recipe.tokens import reads_better
from tests.helpers import WORDS, bert_config, save_backbone, text_of, tokenizer, use_as_default

pytestmark = pytest.mark.usefixtures("one_fold")

THAI = ["กขค", "งจฉ", "ชซญ", "ฐฑฒ"]


@pytest.fixture
def english(tmp_path, monkeypatch):
    use_as_default(save_backbone(tmp_path / "english"), monkeypatch)
    monkeypatch.setattr(stages, "MIN_HELD_OUT_TO_COMPARE", 10)


def tokenizer_of(words):
    return tf.BertTokenizer(vocab={word: index for index, word in enumerate(words)}, model_max_length=64)


def hits(won, lost, tied):
    dearer = [True] * won + [False] * lost + [True] * tied
    cheaper = [False] * won + [True] * lost + [True] * tied
    return torch.tensor(dearer), torch.tensor(cheaper)


@pytest.mark.parametrize(
    ("won", "lost", "tied", "expected"),
    [(0, 0, 100, False), (55, 45, 1900, False), (56, 44, 1900, True), (6, 4, 90, True), (5, 4, 91, False)],
)
def test_a_dearer_model_must_gain_a_standard_error_or_a_point(won, lost, tied, expected):
    assert stages.is_worth_its_cost(*hits(won, lost, tied)) is expected


@pytest.mark.parametrize("has_validation", [False, True])
def test_a_backbone_that_gains_nothing_gives_way_to_the_plain_ngram_model(english, monkeypatch, has_validation):
    monkeypatch.setattr(trial, "FAR_BEHIND", 2)  # The trial keeps the backbone.
    rows = [(f"{text_of(n % 4, 0)} w{61 + n % 29}", f"job {n % 4}") for n in range(116)]
    validation = tuple(zip(*rows[96:], strict=True)) if has_validation else None
    model = fit(*zip(*rows[:96], strict=True), validation=validation, epochs=1, learning_rate=1e-5)
    expected = fit(*zip(*rows[:96], strict=True), validation=validation, model="ngrams")
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), atol=0, rtol=0)
    assert model.calibration == expected.calibration


def test_a_backbone_that_sees_what_ngrams_cannot_is_kept(english, caplog):
    """The label is the order of two words that are never adjacent."""
    rng = random.Random(0)
    rows = []
    for n in range(240):
        first, last = ("w1", "w2") if n % 2 else ("w2", "w1")
        rows.append((f"w5 {first} w5 w{rng.randrange(10, 90)} w{rng.randrange(10, 90)} w5 {last} w5", first))
    texts, labels = zip(*rows[:200], strict=True)
    with caplog.at_level(logging.INFO, "hf_mixradix"):
        model = fit(texts, labels, validation=tuple(zip(*rows[200:], strict=True)), learning_rate=1e-2)
    assert "Keeping the backbone" in caplog.text
    assert model.fitted.metrics["accuracy"] > 0.9


@pytest.mark.parametrize(
    ("backbone", "can_cascade", "expected"),
    [(DEFAULT_MODEL, False, "plain"), (DEFAULT_MODEL, True, "hybrid"), (MULTILINGUAL_MODEL, False, "hybrid")],
)
def test_ngrams_that_gain_nothing_stay_for_speed_or_other_languages(monkeypatch, backbone, can_cascade, expected):
    monkeypatch.setattr(HeldOut, "hits", lambda self, model: torch.ones(200, dtype=torch.bool))
    monkeypatch.setattr(stages, "can_cascade", lambda model: can_cascade)
    candidates = stages.Candidates("plain", "hybrid", HeldOut([]))
    assert stages.better_candidate(candidates, FitOptions(model=backbone)) == expected


def test_a_tokenizer_reads_better_if_it_knows_more_or_splits_less():
    whole_words = tokenizer_of([*WORDS, "w1abc", *THAI])
    assert reads_better(whole_words, tokenizer(), THAI)
    assert reads_better(whole_words, tokenizer(), ["W1ABC w2"])
    assert not reads_better(whole_words, tokenizer(), ["w1 w2"] * 50 + ["w1abc"])
    assert not reads_better(tokenizer(), whole_words, THAI)
    assert not reads_better(whole_words, tokenizer(), [])


def test_other_languages_get_the_multilingual_backbone_with_its_table_as_digits(english, tmp_path, monkeypatch):
    words = [*WORDS, *THAI, *(f"rare{n}" for n in range(5000))]
    tf.BertModel(bert_config(vocab_size=len(words), initializer_range=0.2)).save_pretrained(tmp_path / "multilingual")
    tokenizer_of(words).save_pretrained(tmp_path / "multilingual")
    monkeypatch.setattr(trial, "MULTILINGUAL_MODEL", str(tmp_path / "multilingual"))
    monkeypatch.setattr(token_table, "MIN_TOKENS", len(words))
    texts = [f"{THAI[n % 4]} w{n // 4}" for n in range(80)]
    labels = [f"dish {n % 4}" for n in range(80)]

    model = fit(texts, labels, ngrams=True, epochs=1, checkpoint_dir=tmp_path / "checkpoints")
    model.save_pretrained(tmp_path / "out")
    loaded = Predictor(tmp_path / "out")
    assert isinstance(loaded.model.backbone.get_input_embeddings(), DigitEmbedding)
    assert loaded.predict(texts) == Predictor(model).predict(texts)
    assert [answer["predictions"][0]["label"] for answer in loaded.predict(texts)] == labels

    again = fit(texts, labels, model=tmp_path / "out", epochs=1)
    tables = [one.backbone.get_input_embeddings().state_dict() for one in (model, again)]
    torch.testing.assert_close(*tables, atol=0, rtol=0)
    model.update([{"input_ids": model.processing_class("w80 w81")["input_ids"], "labels": "dish 3"}])
    model.compress()
    assert Predictor(model).predict("w80 w81")["predictions"][0]["label"] == "dish 3"

    english_model = fit([text_of(n % 4, n // 4) for n in range(16)], labels[:16], epochs=1)
    assert english_model.backbone.config.vocab_size == len(WORDS)
