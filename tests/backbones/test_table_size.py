import random

import pytest

from hf_mixradix import fit_ngrams
from hf_mixradix.backbones.ngrams.model import usual_options


@pytest.mark.parametrize(
    ("num_labels", "single", "multi"),
    [(2, 64, 128), (32, 64, 128), (33, 128, 256), (77, 256, 512), (41_218, 256, 512), (72_834, 256, 256)],
)
def test_the_width_follows_the_number_of_labels(num_labels, single, multi):
    assert usual_options(False, num_labels)["hidden_size"] == single
    assert usual_options(True, num_labels)["hidden_size"] == multi


def test_only_ngrams_of_one_text_are_left_out_of_a_narrow_table():
    characters = [chr(0x4E00 + index) for index in range(2000)]
    texts = ["".join(random.Random(seed).choices(characters, k=100)) for seed in range(300)]

    def num_rows(texts, **options):
        return fit_ngrams(texts, hidden_size=8, **options)[0].config.num_ngrams

    assert 65_000 < num_rows(texts) <= 65_536
    assert num_rows(texts * 2) == num_rows(texts, min_count=1) > 85_000
