"""The one scorer of every system in the text benchmark, against figures worked out by hand."""

import math

import pytest

from benchmarks.text import figures


def test_one_label_an_example_counts_a_missing_answer_as_wrong():
    answers, truth = [["a", "b"], ["a", "b"], ["a", "b"], []], [["a"], ["b"], ["c"], ["a"]]
    assert figures(answers, truth, None) == {"top-1": 25, "top-5": 50}


def test_psp_weighs_rare_labels_more_and_counts_unseen_ones():
    training = [["common"]] * 9 + [["common", "rare"]]
    common, rare, unseen = (1 + (math.log(10) - 1) * 2.5**0.55 * (count + 1.5) ** -0.55 for count in (10, 1, 0))
    answers, truth = [["common", "rare"], ["common", "rare"]], [["common", "unseen"], ["rare"]]
    expected = {"P@1": 50, "PSP@5": 100 * (common + rare) / (common + unseen + rare)}
    assert figures(answers, truth, training) == pytest.approx(expected)


def test_the_five_rarest_true_labels_are_a_perfect_answer():
    training = [list("abcdefg"[:count]) for count in range(1, 8)]
    assert figures([list("cdefg")], [list("abcdefg")], training) == pytest.approx({"P@1": 100, "PSP@5": 100})
