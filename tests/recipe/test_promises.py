"""What the recipe prints and promises is true of the rows that arrive, and stays so through updates."""

import copy
import random
import string

import numpy as np
import pytest

from hf_mixradix import Predictor, evaluate, fit
from hf_mixradix.messages import command_line_messages
from hf_mixradix.recipe.cross_fitting import _design_effect
from hf_mixradix.recipe.data import training_data
from hf_mixradix.recipe.held_out import HeldOut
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


def test_a_validation_set_that_copies_training_rows_does_not_vouch(caplog):
    texts, labels = ambiguous(200, seed=0)
    model = fit(texts, labels, validation=(texts[:100], labels[:100]), model="ngrams", batch_size=32)
    assert "measure a second model" in caplog.text
    assert model.calibration.rows == 100
    assert model.fitted.metrics["accuracy"] < 0.85
    assert evaluate(Predictor(model), texts, labels).rankings.accuracy > 0.95


def test_a_validation_set_that_is_the_training_set_gives_way_to_folds(caplog):
    given = examples(*clean(200, seed=0))
    assert len(training_data(given, given).held_out) == 0
    assert "repeats 200 of the 200 training examples" in caplog.text


def test_a_labels_only_two_examples_count_as_one():
    def effect(size):
        given = examples(*zip(*[(f"job {n}", f"label {n // size}") for n in range(60)], strict=True))
        return _design_effect(given, [given.take(np.arange(30)), given.take(np.arange(30, 60))])

    assert [effect(size) for size in (1, 2, 3, 30)] == [1, 2, 1.5, 1]


def test_easy_held_out_rows_let_no_doubtful_decision_through(model):
    texts, labels = clean(600, seed=2)
    mixed = [f"{word(0)} {word(1)} {word(2)[:size]}" for size in range(7)]
    model.calibrate(rows(model, texts + mixed, labels + ["topic 3"] * 7))
    assert model.calibration.level(0.9).threshold >= 0.5
    assert model.calibration.level(0.95).threshold >= 0.75


def test_corrections_do_not_vouch_for_the_model_that_learns_them(model):
    texts, _ = clean(100, seed=2, topics=[0])
    corrections = rows(model, texts, ["topic 1"] * 100)
    held_out = corrections + rows(model, *clean(100, seed=3, topics=range(2, 12)))
    model.update(corrections, held_out=held_out)
    assert model.calibration.rows == 200
    assert model.fitted.metrics["accuracy"] == pytest.approx(0.5)
    for again in (model.calibrate, lambda rows: model.update(iter(corrections), held_out=rows)):
        again(held_out)
        assert model.fitted.metrics["accuracy"] == pytest.approx(0.5)
    with pytest.raises(ValueError, match="all 100 rows of held_out repeat a correction"):
        model.update(corrections, held_out=corrections)
    with pytest.raises(ValueError, match="all 100 rows of held_out repeat a correction"):
        model.compress(corrections)


def ambiguous(count, seed):
    """A quarter of the texts are random words, which say nothing of their labels."""
    texts, labels = clean(count, seed)
    texts[::4] = [" ".join(word(f"{seed} {index} {part}") for part in range(3)) for index in range(0, count, 4)]
    return texts, labels


def test_corrections_do_not_vouch_in_a_later_calibration(model, tmp_path):
    texts, labels = ambiguous(400, seed=2)
    held_out = rows(model, texts, labels)
    before = evaluate(Predictor(model), texts, labels).rankings
    model.update(row for row, is_right in zip(held_out, before.hits[:, 0], strict=True) if not is_right)
    assert evaluate(Predictor(model), texts, labels).rankings.accuracy > 0.9
    model.add_labels(["new"], rows(model, [word(0)[::-1]], ["new"]))
    model.save_pretrained(tmp_path)
    assert (tmp_path / "fitted.json").stat().st_size < 7000

    predictor = Predictor(tmp_path)
    model = predictor.model
    model.processing_class = predictor.processor
    for copies in (2, 1):
        model.calibrate(held_out * copies)
        assert model.fitted.metrics["accuracy"] <= before.accuracy
    arriving = evaluate(predictor, *ambiguous(2000, seed=3))
    assert model.fitted.metrics["accuracy"] == pytest.approx(arriving.rankings.accuracy, abs=0.06)
    assert HeldOut(examples(texts, labels)).accuracy(model) == model.fitted.accuracy
    assert arriving.promises
    assert all(check.precision >= check.promised for check in arriving.promises)


def test_a_corrected_text_that_recurs_counts_once(model):
    texts, _ = clean(1, seed=2, topics=[0])
    model.update(rows(model, texts, ["topic 1"]))
    model.calibrate(rows(model, texts * 50, ["topic 1"] * 50) + rows(model, *clean(50, seed=3, topics=range(2, 12))))
    assert model.fitted.metrics["accuracy"] == pytest.approx(50 / 51)


def test_corrections_of_several_labels_do_not_vouch():
    def paired(count, seed, shift=0):
        texts, labels = clean(count, seed)
        return texts, [[f"topic {(int(label[6:]) + shift) % 12}"] for label in labels]

    model = fit(*paired(200, 0), validation=paired(50, 1), model="ngrams", epochs=2, batch_size=32)
    corrections = rows(model, *paired(10, 2, shift=1))
    model.update(corrections)
    model.calibrate(corrections + rows(model, *paired(40, 3)))
    assert 0.7 <= model.fitted.accuracy <= 0.8


def test_backing_off_lapses_with_the_parents_and_not_with_names(model):
    model.config.label_parents = {f"topic {topic}": f"group {topic % 3}" for topic in range(12)}
    model.calibrate(rows(model, *clean(100, seed=2)))
    batch = model.processing_class([word(0)], return_tensors="pt")
    model.config.label_names = [name.upper() for name in model.config.label_names]
    assert model.decide(batch, 0.9, back_off=True) == ["TOPIC 0"]
    model.config.label_parents = {"TOPIC 0": "group 1"}
    assert model.decide(batch, 0.9) == ["TOPIC 0"]
    with pytest.raises(ValueError, match="parents have changed since this model was calibrated; for back_off, call"):
        model.decide(batch, 0.9, back_off=True)
    with command_line_messages(), pytest.raises(ValueError, match="for --back-off, run `hf-mixradix update`"):
        model.decide(batch, 0.9, back_off=True)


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


@pytest.mark.parametrize("call", ["calibrate", "update", "compress"])
def test_a_few_held_out_examples_promise_no_more_for_being_repeated(model, call):
    held_out = rows(model, *clean(30, seed=2)) * 10
    getattr(model, call)(held_out=held_out)
    with pytest.raises(ValueError, match="at least 42 different held-out rows, and only 30"):
        model.calibration.level(0.9)
