import random
from collections import Counter

import pytest

from hf_mixradix.recipe.copies import copied_to, originals
from hf_mixradix.recipe.splitting import text_hashes
from tests.recipe.test_splitting import examples


def found(pairs):
    given = examples(pairs)
    return originals(given, text_hashes(given)).tolist()


def traffic(count, seed, texts=3000):
    """Texts at Zipf's frequencies, with 40 labels of unequal size."""
    drawn = random.Random(seed).choices(range(texts), [1 / (1 + rank) for rank in range(texts)], k=count)
    return [(f"job {number}", f"label {int((number * 7919 % 1600) ** 0.5)}") for number in drawn]


def distinct(sizes):
    return [(f"job {label} {n}", f"label {label}") for label, size in enumerate(sizes) for n in range(size)]


def test_copies_share_an_original_and_natural_repeats_do_not():
    rows = [(f"job {n}", "rare" if n < 20 else "common") for n in range(60)]
    natural = rows + rows[:5]
    assert found(natural) == list(range(65))
    assert found(rows * 3) == list(range(60)) * 3
    assert Counter(Counter(found(natural * 2)).values()) == {2: 65}
    assert found(rows + rows[:20]) == [*range(60), *range(20)]  # Oversampled to 40 examples of each label.


@pytest.mark.parametrize("seed", range(5))
def test_heavy_repeats_are_no_copies(seed):
    assert found(traffic(2000, seed)) == list(range(2000))
    assert not copied_to(examples(traffic(500, seed + 10)), examples(traffic(2000, seed))).any()


def test_a_fair_sample_beside_a_deduplicated_file_has_no_copies():
    assert not copied_to(examples(traffic(500, 1)), examples(sorted(set(traffic(5000, 0))))).any()


@pytest.mark.parametrize("sizes", [(200, 30), (200, 90, 8, 5, 3, 2, 1, 1)])
def test_rare_labels_that_were_resampled_to_any_count_are_copies(sizes):
    rows = distinct(sizes)
    rare = [row for row in rows if sizes[int(row[1][6:])] < 50]
    assert len(set(found(rows + random.Random(0).choices(rare, k=3 * len(rare))))) == len(rows)


def test_among_natural_repeats_a_floor_or_a_factor_shows_copies():
    natural = traffic(3000, 0, texts=500)
    natural = [row for row in natural if int(row[1][6:]) > 15]
    rare = [(text, f"rare {label}") for text, label in distinct((3, 5, 7, 9, 11))]
    filled = [
        row for label, count in Counter(label for _, label in rare).items() for row in _filled(rare, label, count)
    ]
    assert len(set(found(natural + filled))) == len(natural) + len(rare)
    tripled = [(text, "rare") for text, _ in distinct([12])] * 3
    assert len(set(found(natural + tripled))) == len(natural) + 12


def _filled(rows, label, count, floor=14):
    own = [row for row in rows if row[1] == label]
    return own + random.Random(0).choices(own, k=floor - count)


@pytest.mark.parametrize("train", [distinct((500, 300, 200)), traffic(2000, 0)])
@pytest.mark.parametrize("times", [1, 2])
def test_a_sample_of_the_training_rows_is_a_copy(train, times):
    sample = random.Random(0).sample(train, 300)
    copied = copied_to(examples(sample * times), examples(train))
    assert not Counter(sample) - Counter(row for row, is_copied in zip(train, copied, strict=True) if is_copied)


def test_a_split_after_oversampling_has_copies():
    rows = distinct((300, 60)) + distinct((0, 60)) * 4
    random.Random(0).shuffle(rows)
    validation = rows[:100]
    copied = copied_to(examples(validation), examples(rows[100:]))
    assert copied.tolist() == [row in validation for row in rows[100:]]


@pytest.mark.parametrize("times", [1, 2])
def test_exports_that_overlap_have_copies_in_any_order(times):
    rows = distinct(range(5, 35))
    joined = rows + random.Random(0).sample(rows, 150) * times
    random.Random(1).shuffle(joined)
    assert len(set(found(joined))) == len(rows)


def test_a_list_of_all_texts_joined_to_traffic_has_no_copies():
    rows = distinct(range(5, 200))
    joined = rows + random.Random(0).choices(rows, k=len(rows))
    assert len(set(found(joined))) == len(joined)


def test_copies_within_training_do_not_hide_those_in_validation():
    rows = distinct(range(5, 35))
    random.Random(0).shuffle(rows)
    train = rows[:400] * 2
    copied = copied_to(examples(rows[250:]), examples(train))
    assert copied.tolist() == [row in rows[250:] for row in train]
