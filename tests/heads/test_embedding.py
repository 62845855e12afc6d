"""The embedding with a row for each digit."""

import pytest
import torch
from torch.testing import assert_close

from hf_mixradix import MixedRadix, MixedRadixEmbedding


def test_a_label_is_the_sum_of_its_digits_rows():
    embedding = MixedRadixEmbedding(360, 8)
    labels = torch.arange(360).view(4, 90)
    assert embedding.weight.shape == (17, 8)
    # The rows are stored from the most significant axis down, and `radices` has the least significant first.
    tables = embedding.weight.split(embedding.radices[::-1])[::-1]
    digits = MixedRadix(embedding.radices).to_digits(labels)
    assert_close(embedding(labels), sum(table[digits[..., axis]] for axis, table in enumerate(tables)))
    assert len(embedding(labels).flatten(0, 1).unique(dim=0)) == 360


def test_no_label_is_zero_and_a_wrong_one_is_refused():
    embedding = MixedRadixEmbedding(None, 8, label_shape=(161, 161), gray=True)
    assert not embedding(torch.tensor([-100])).any()
    with pytest.raises(ValueError, match="holds 25921"):
        embedding(torch.tensor([25921]))
