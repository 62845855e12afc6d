import functools
import math
import random

import pytest

from hf_mixradix import plan_radices
from hf_mixradix.codes.planner import plan_tree


@functools.cache
def all_plans(number, least=2):
    """Every ascending list that reaches `number` with no axis to spare, and a last radix no larger than needed."""
    plans = [(max(least, number),)]
    for radix in range(least, min(number, 24)):
        plans += [(radix, *rest) for rest in all_plans(-(-number // radix), radix)]
    return plans


def best(plans):
    return min(plans, key=lambda plan: (sum(plan), len(plan), sum(radix**2 for radix in plan)))


def test_the_documented_plans():
    assert plan_radices(360) == (3, 3, 3, 4, 4)
    assert plan_radices(360, num_axes=3) == (7, 7, 8)
    assert plan_radices(360, num_axes=2, uniform=True) == (19, 19)
    assert plan_radices(360, num_axes=3, uniform=True) == (8, 8, 8)
    assert plan_radices(360, exact=True) == (2, 3, 3, 4, 5)
    assert plan_radices(10**12, num_axes=3, uniform=True) == (10**4,) * 3
    assert plan_radices(10**12 + 1, num_axes=3, uniform=True) == (10**4 + 1,) * 3


def test_plans_match_an_exhaustive_search():
    for number in range(2, 400):
        plans = all_plans(number)
        assert plan_radices(number) == best(plans)
        exact = [plan for plan in plans if math.prod(plan) == number]
        assert plan_radices(number, exact=True) == best(exact)
        for axes in {len(plan) for plan in plans}:
            assert plan_radices(number, axes) == best(plan for plan in plans if len(plan) == axes)
        for axes in {len(plan) for plan in exact}:
            assert plan_radices(number, axes, exact=True) == best(plan for plan in exact if len(plan) == axes)


def test_large_plans_cover_their_count_with_the_least_sum():
    def largest_product(total):
        threes, rest = divmod(total - 2, 3)
        return 3**threes * (rest + 2)

    generator = random.Random(0)
    for number in [10**12, 963761198400, 999999999989, *(generator.randrange(10, 10**12) for _ in range(30))]:
        plan = plan_radices(number)
        assert math.prod(plan) >= number > largest_product(sum(plan) - 1)
        assert math.prod(plan_radices(number, exact=True)) == number
        assert number <= math.prod(plan_tree(number)) < 1.3 * number


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"num_labels": 1}, "num_labels is 1"),
        ({"num_labels": 3.5}, "whole number"),
        ({"num_labels": 10**30}, "num_labels"),
        ({"num_labels": 360, "num_axes": 0}, "num_axes is 0"),
        ({"num_labels": 359, "num_axes": 2, "exact": True}, "not a product"),
    ],
)
def test_impossible_plans_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        plan_radices(**arguments)
