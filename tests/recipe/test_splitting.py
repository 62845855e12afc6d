from collections import Counter

from hf_mixradix.recipe import splitting
from hf_mixradix.tables.examples import Examples
from hf_mixradix.tables.reading import Row


def numbered(pairs):
    return [Row(0, *pair) for pair in pairs]


def hold_out(rows, seed):
    return tuple([row._replace(number=0) for row in part] for part in splitting.hold_out(Examples.of(rows), seed))


def test_a_tenth_is_held_out_and_no_row_is_lost():
    rows = numbered((f"text {index}", str(index % 40)) for index in range(200))
    train, held = hold_out(rows, 0)
    assert len(held) == len({row.label for row in held}) == 20
    assert sorted(train + held) == sorted(rows)
    assert hold_out(rows[:49], 0) == (rows[:49], [])


def test_repeats_of_a_held_text_are_neither_trained_on_nor_counted():
    forms = ("job {}", "job {}", " Job  {}.")
    train, held = hold_out(numbered((form.format(i), str(i % 5)) for i in range(100) for form in forms), 0)
    jobs = [{row.text.split()[1].rstrip(".") for row in rows} for rows in (train, held)]
    assert (len(train), len(held), len(jobs[0]), len(jobs[1])) == (270, 10, 90, 10)


def test_no_label_is_starved():
    rare = [(f"rare {index}", f"rare {index // 2}") for index in range(900)]
    common = [(f"common {index}", "common") for index in range(30)]
    mostly_one_text = [("teacher", "t")] * 500 + [(f"tutor {index}", "t") for index in range(9)]
    for seed in range(10):
        counts = Counter(row.label for row in hold_out(numbered(rare + common + mostly_one_text), seed)[0])
        assert (counts.pop("common"), counts.pop("t"), set(counts.values()), len(counts)) == (27, 508, {2}, 450)


def test_a_text_with_two_labels_starves_neither():
    rows = numbered([(f"text {index}", label) for index in range(40) for label in ("common", f"rare {index // 2}")])
    assert hold_out(rows, 0) == (rows, [])


def test_multi_label_rows_are_drawn_at_random_with_their_repeats():
    rows = numbered((f"text {index % 100}", [f"rare {index}", "common"][: index % 3]) for index in range(200))
    train, held = hold_out(rows, 0)
    assert (len(train), len(held)) == (180, 10)
    assert {row.text for row in train}.isdisjoint(row.text for row in held)
    assert hold_out(rows, 0)[1] == held != hold_out(rows, 1)[1]


def test_a_random_draw_spares_the_common_texts():
    rows = numbered([*((f"title {n % 10}", "a") for n in range(600)), *((f"rare {n}", "b") for n in range(190))])
    train, held = splitting.hold_out(Examples.of(rows), 0, at_random=True)
    assert (train.counts(), held.counts()) == ({"a": 600, "b": 170}, {"b": 20})
    assert splitting.sample_of_repeats(train, 20, 0).counts() == {"a": 20 * 590 // 180}
