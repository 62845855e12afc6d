import itertools

import pytest

from hf_mixradix.tables.label_lists import check_single_labels

PAIRS = list(itertools.combinations(["bread", "cheese", "sauce", "oven"], 2))


@pytest.mark.parametrize(
    "join", [";".join, " | ".join, ", ".join, " ".join, "\n".join, "/".join, str, lambda p: str([*p])]
)
def test_joined_labels_are_refused(join):
    with pytest.raises(ValueError, match="several labels.*--whole-labels"):
        check_single_labels({"bread", *map(join, PAIRS)})


@pytest.mark.parametrize("cell", ["a;z", "[1, 2]", "['a' 'b']"])
def test_one_list_among_single_labels_is_refused(cell):
    with pytest.raises(ValueError, match="1 of the 3"):
        check_single_labels({"a", "b", cell})


@pytest.mark.parametrize(
    "labels",
    [
        ["Cooks", "Cooks, fast food", "Cooks, restaurant", "Farming, fishing, and forestry"],
        ["card arrival", "lost card", "card not working", "top up by card", "top up failed"],
        ["very good", "good", "bad", "very bad"],
        ["Home|Kitchen|Knives", "Home|Garden", "Toys|Garden"],
        ["[0, 10)", "[10, 20)", "N/A", "[none]"],
    ],
)
def test_single_labels_may_hold_punctuation(labels):
    check_single_labels(labels)
