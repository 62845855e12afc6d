import pytest
import torch

from hf_mixradix import MixedRadix
from hf_mixradix.codes import clustering
from hf_mixradix.codes.clustering import cluster_codes, taxonomy_digits


@pytest.mark.parametrize("radices", [(7, 8, 9), (32, 16), (3, 3, 3, 3, 3, 3), (100, 100), (500,), (16, 4, 8), (2, 300)])
@pytest.mark.parametrize("make", [torch.randn, torch.zeros, torch.ones])
def test_every_label_gets_its_own_code(radices, make):
    code = MixedRadix(radices)
    codes = cluster_codes(make(500, 8), code)
    assert len(codes.unique()) == 500
    assert 0 <= codes.min() <= codes.max() < code.size


def test_similar_labels_share_a_prefix_and_no_global_randomness_is_used():
    families = torch.arange(400) % 20
    vectors = torch.randn(20, 32)[families] + 0.2 * torch.randn(400, 32)
    before = torch.get_rng_state()
    prefixes = cluster_codes(vectors, MixedRadix([20, 20])) // 20
    assert torch.equal(before, torch.get_rng_state())
    together = (prefixes[:, None] == prefixes)[families[:, None] == families]
    assert together.float().mean() > 0.75  # 0.05 by chance


@pytest.mark.parametrize("noise", [0.0, 0.3])
def test_many_labels_are_clustered_partition_by_partition(monkeypatch, noise):
    monkeypatch.setattr(clustering, "MAX_DIRECT_CLUSTERS", 64)
    families = torch.arange(6000) % 375
    vectors = torch.randn(25, 32)[families % 25] + torch.randn(375, 32)[families] + noise * torch.randn(6000, 32)
    codes = cluster_codes(vectors, code := MixedRadix([16, 16, 24]))
    assert len(codes.unique()) == 6000
    assert codes.max() < code.size
    assert ((codes // 16)[:-375] == (codes // 16)[375:]).float().mean() > 0.6  # 0.003 by chance


def test_a_taxonomy_may_be_ragged_and_repeat_paths():
    paths = [["a", "x"], ["a", "x"], ["a"], ["b", "x"], ["a", "y"]]
    assert taxonomy_digits(paths).flip(1).tolist() == [[0, 0, 0], [0, 0, 1], [0, 1, 0], [1, 0, 0], [0, 2, 0]]
    with pytest.raises(ValueError, match="list of categories"):
        taxonomy_digits(["a/x", "b/y"])
