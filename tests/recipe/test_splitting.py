import numpy as np
import pytest

from hf_mixradix.fitting.repeats import distinct_share
from hf_mixradix.recipe.splitting import folds, hold_out_texts, text_hashes
from hf_mixradix.tables.examples import Examples
from hf_mixradix.tables.reading import Row


def examples(pairs):
    return Examples.of([Row(0, *pair) for pair in pairs])


@pytest.mark.parametrize(
    ("count", "sizes"),
    [(50, [7] * 7 + [1]), (800, [100] * 8), (10_000, [1250] * 3), (40_000, [5000]), (1_000_000, [8000])],
)
def test_folds_are_disjoint_and_fewer_as_the_examples_grow(count, sizes):
    masks = folds(count, seed=0)
    assert [mask.sum() for mask in masks] == sizes
    assert np.sum(masks, axis=0).max() == 1


@pytest.mark.parametrize(("count", "size"), [(500, 100), (6000, 1000), (40_000, 5000)])
def test_a_single_fold_takes_a_larger_share_of_few_examples(count, size):
    assert [mask.sum() for mask in folds(count, seed=0, single=True)] == [size]


def test_a_fold_follows_the_seed_and_not_the_order_of_the_file():
    first, again, other = (folds(40_000, seed)[0] for seed in (0, 0, 1))
    assert (first == again).all()
    assert (first != other).any()
    assert first[:20_000].sum() == pytest.approx(2500, abs=150)


def test_case_spacing_and_closing_punctuation_make_no_new_text():
    forms = ("job {}", "job {}", " Job  {}.", "JOB {}!")
    assert distinct_share(text_hashes(examples((form.format(i), "a") for i in range(9) for form in forms))) == 1 / 4


def test_the_trial_holds_out_rare_texts_with_their_repeats():
    common = [(f"title {n % 10}", "common") for n in range(600)]
    rare = [(f"job {n % 190}", "rare") for n in range(380)]
    train, held_out = hold_out_texts(examples(common + rare), seed=0)
    assert (train.counts(), held_out.counts()) == ({"common": 600, "rare": 340}, {"rare": 20})
    assert set(train.texts).isdisjoint(held_out.texts)
