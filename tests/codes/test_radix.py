import math
import random

import pytest
import torch

from hf_mixradix import MixedRadix


def test_the_first_axis_is_the_least_significant():
    code = MixedRadix([2, 2, 2, 3, 3, 5])
    assert (code.size, code.num_outputs) == (360, 17)
    assert code.to_digits(1) == (1, 0, 0, 0, 0, 0)
    assert code.to_digits(359) == (1, 1, 1, 2, 2, 4)
    assert code.from_digits([0, 0, 0, 1, 0, 2]) == 8 + 2 * 72


def test_random_codes_follow_the_formula_and_round_trip():
    generator = random.Random(0)
    for _ in range(100):
        radices = [generator.randint(2, 200) for _ in range(generator.randint(1, 8))]
        code = MixedRadix(radices)
        ids = torch.randint(code.size, [generator.randint(0, 3) for _ in range(generator.randint(0, 3))])
        digits = code.to_digits(ids)
        assert torch.equal(sum(digits[..., axis] * math.prod(radices[:axis]) for axis in range(len(radices))), ids)
        assert torch.equal(code.from_digits(digits), ids)


@pytest.mark.parametrize("bad", [360, -1, torch.tensor([0, 360]), torch.tensor([1.0])])
def test_ids_never_wrap_or_round(bad):
    with pytest.raises(ValueError, match="360|-1|integers"):
        MixedRadix([18, 20]).to_digits(bad)


def test_bad_digits_and_radices_are_refused():
    with pytest.raises(ValueError, match="18 on axis 0"):
        MixedRadix([18, 20]).from_digits([18, 0])
    with pytest.raises(ValueError, match="2 axes"):
        MixedRadix([18, 20]).from_digits([1])
    for radices in ([], [0, 3], [2.0], [2] * 63):
        with pytest.raises(ValueError, match="radi"):
            MixedRadix(radices)
