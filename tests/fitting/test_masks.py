import numpy as np
import pandas
import pytest
import torch

from hf_mixradix.fitting.masks import MIN_REMEMBERED_ENTRIES, label_mask
from tests.helpers import tiny_model

NAMES = list("abcd")
B_AND_D = [False, True, False, True]


@pytest.fixture(scope="module")
def model():
    return tiny_model(label_names=NAMES)


def test_every_form_of_a_mask_gives_the_same_tensor(model):
    booleans = [make(B_AND_D) for make in (list, tuple, np.array, torch.tensor, pandas.Series)]
    names = [make(["d", "b"]) for make in (list, tuple, set, frozenset, np.array, pandas.Series)]
    for mask in [*booleans, *names, dict.fromkeys("bd").keys(), np.array(B_AND_D[::-1])[::-1]]:
        assert label_mask(model, mask, 3).tolist() == [B_AND_D]
        each = label_mask(model, [mask, None, ["a"], mask], 4)
        assert each.tolist() == [B_AND_D, [True] * 4, [True, False, False, False], B_AND_D]
    for make in (list, np.array, torch.tensor, pandas.Series, pandas.DataFrame):
        assert label_mask(model, make([B_AND_D, B_AND_D[::-1]]), 2).tolist() == [B_AND_D, B_AND_D[::-1]]


def test_booleans_with_names_go_by_the_names(model):
    series = pandas.Series(B_AND_D, NAMES)[::-1]
    assert label_mask(model, series, 1).tolist() == [B_AND_D]
    assert label_mask(model, pandas.DataFrame([series, ~series]), 2).tolist() == [B_AND_D, B_AND_D[::-1]]


def test_a_remembered_mask_follows_changes_to_the_list_and_to_the_labels(model):
    mask = ["b"] * MIN_REMEMBERED_ENTRIES
    label_mask(model, mask, 1)
    mask.append("d")
    assert label_mask(model, mask, 1).tolist() == [B_AND_D]
    assert label_mask(tiny_model(label_names=NAMES[::-1]), mask, 1).tolist() == [B_AND_D[::-1]]


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        ("a", "list of label names"),
        ({"a": False}, "list of label names"),
        ([1, 3], "boolean for each of the 4"),
        (["a", True], "boolean for each of the 4"),
        ([True], "boolean for each of the 4"),
        (torch.ones(2, 3, dtype=torch.bool), "3 booleans"),
        (["z"], "'z', which is not one"),
        ([], "allows no label"),
        ([["a"], []], "allows no label"),
        ([["a"]] * 3, "3 masks, for 2 inputs"),
    ],
)
def test_a_bad_mask_is_refused(model, mask, message):
    with pytest.raises(ValueError, match=message):
        label_mask(model, mask, 2)
