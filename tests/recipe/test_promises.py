"""What the recipe prints and promises is true of the rows that arrive, and stays so through updates."""

import copy
import random
import string

import pytest

from hf_mixradix import Predictor, evaluate, fit
from hf_mixradix.recipe.updating import update_model
from hf_mixradix.tables.examples import Examples
from hf_mixradix.tables.reading import Row


def word(seed):
    return "".join(random.Random(seed).choices(string.ascii_lowercase, k=7))


def long_tail(count, seed):
    """Seven rows in ten have one of six labels. Each other has a label of its own, and reads like one of those six."""
    draw = random.Random(seed)
    texts, labels = [], []
    for number in range(count):
        topic = draw.randrange(6)
        texts.append(f"{word(topic)} {word(f'{seed} {number}')}")
        labels.append(f"common {topic}" if draw.random() < 0.7 else f"rare {seed} {number}")
    return texts, labels


def clean(count, seed, topics=range(12)):
    draw = random.Random(seed)
    drawn = draw.choices(topics, k=count)
    return [f"{word(topic)} {word(draw.random())}" for topic in drawn], [f"topic {topic}" for topic in drawn]


def rows(model, texts, labels):
    return [{**model.processing_class(text), "label": label} for text, label in zip(texts, labels, strict=True)]


def examples(texts, labels):
    return Examples.of([Row(0, *pair) for pair in zip(texts, labels, strict=True)])


def precisions(model):
    return [level.precision for level in model.calibration.levels]


@pytest.fixture(scope="module")
def trained():
    return fit(*clean(300, 0), validation=clean(400, 1), model="ngrams", epochs=2, batch_size=32)


@pytest.fixture
def model(trained):
    return copy.deepcopy(trained)


def test_a_long_tail_is_measured_with_its_rare_labels_and_every_row_is_learnt():
    texts, labels = long_tail(400, seed=0)
    model = fit(texts, labels, model="ngrams", batch_size=64)
    arriving = evaluate(Predictor(model), *long_tail(2000, seed=1)).rankings
    assert model.calibration.rows == model.trained_with["training rows"] == 400
    assert model.fitted.metrics["accuracy"] == pytest.approx(arriving.accuracy, abs=0.05)
    assert 0.5 <= max(precisions(model)) < 0.75  # No row tells that its label is rare, so 0.7 is the truth.
    assert evaluate(Predictor(model), texts, labels).rankings.hits.any(1).all()


def test_copies_of_a_few_texts_promise_no_more_than_those_texts():
    texts, labels = clean(30, seed=0)
    model = fit(texts * 10, labels * 10, model="ngrams", batch_size=64)
    assert model.fitted.metrics["accuracy"] == 1
    with pytest.raises(ValueError, match="at least 42 different held-out rows, and only 30"):
        model.calibration.level(0.9)


def test_corrections_do_not_vouch_for_the_model_that_learns_them(model):
    texts, _ = clean(100, seed=2, topics=[0])
    corrections = rows(model, texts, ["topic 1"] * 100)
    held_out = corrections + rows(model, *clean(100, seed=3, topics=range(2, 12)))
    model.update(corrections, held_out=held_out)
    assert model.calibration.rows == 200
    assert model.fitted.metrics["accuracy"] == pytest.approx(0.5)
    for again in (model.calibrate, model.compress, lambda rows: model.update(remove=["topic 2"], held_out=rows)):
        with pytest.raises(ValueError, match="the last update learnt some rows of held_out"):
            again(held_out)
    with pytest.raises(ValueError, match="all 100 rows of held_out repeat a correction"):
        model.update(corrections, held_out=corrections)


def test_rows_that_the_corrections_contradict_are_scored_by_the_new_model(model):
    texts, _ = clean(100, seed=2, topics=[0])
    held_out = rows(model, *clean(100, seed=3, topics=[0])) + rows(model, *clean(100, seed=3, topics=range(2, 12)))
    model.update(rows(model, texts, ["topic 1"] * 100), held_out=held_out)
    assert model.fitted.metrics["accuracy"] == pytest.approx(0.5)


def test_retiring_a_label_keeps_the_precisions_that_still_hold(model, tmp_path):
    assert max(precisions(model)) == 0.98
    model.remove_labels(["topic 0"])
    model.save_pretrained(tmp_path)
    predictor = Predictor(tmp_path)
    assert 0.8 <= max(precisions(predictor.model)) < 11 / 12
    texts, labels = clean(1000, seed=4)
    decisions = [answer["decision"] for answer in predictor.predict(texts, precision=0.8)]
    right = [decision == label for decision, label in zip(decisions, labels, strict=True) if decision]
    assert len(right) > 800
    assert sum(right) / len(right) > 0.8


def test_retiring_does_not_renew_thresholds_that_an_uncounted_write_outdated(model):
    weight = model.head.tree.rows.weight.detach().numpy()
    assert model.calibration is not None
    weight *= 3
    model.remove_labels(["topic 0"])
    assert model.calibration is None


def test_an_update_that_ruins_the_model_is_refused(model):
    texts, labels = clean(1200, seed=5)
    shifted = [f"topic {(int(label.split()[1]) + 1) % 12}" for label in labels]
    with pytest.raises(ValueError, match="from 100.0% right to .*, so nothing was saved"):
        update_model(model, examples(texts, shifted), examples(*clean(200, seed=6)), None, [], None)


def test_a_new_label_whose_texts_have_no_known_ngram_is_refused(model):
    with pytest.raises(ValueError, match="all those of the new label 'nurse'"):
        model.add_labels(["nurse"], rows(model, ["медсестра"], ["nurse"]))
    assert model.config.num_labels == 12
    assert model.calibration is not None


def test_the_labels_of_other_rows_are_not_read(model):
    held_out = rows(model, *clean(200, seed=7))
    others = rows(model, *clean(200, seed=8))
    model.calibrate(held_out, others=others)
    assert model.fitted.metrics["accuracy"] == pytest.approx(0.5)


def test_a_rank_above_the_usual_width_of_few_labels_is_allowed():
    model = fit(*clean(20, seed=0), model="ngrams", rank=128, epochs=1)
    assert model.config.rank == 128
