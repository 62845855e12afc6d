"""The digit heads' kernels, against the torch implementation."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close

from hf_mixradix.heads.digits.walk import root, search
from hf_mixradix.kernels.cpu import compiling
from tests.helpers import random_head

TAXONOMY = [list(path) for path in ("aa", "aa", "aa", "aa", "aa", "ab", "b", "ca", "cb")]
HEADS = {
    "rotary": {"num_labels": 360, "label_order": "circular"},
    "rotary, with gaps": {"num_labels": 77, "label_order": "linear", "rank": 6, "radices": (5, 4, 7)},
    "rotary grid": {"num_labels": None, "label_shape": (19, 2, 23), "label_order": ("linear", None, "circular")},
    "gray grid": {"num_labels": None, "label_shape": (19, 3, 23), "placement": "gray", "rank": 33},
    "table": {"num_labels": 203, "kind": "chained"},
    "taxonomy": {"num_labels": 9, "kind": "chained", "placement": TAXONOMY},
    "independent": {"num_labels": 101, "kind": "independent", "label_order": "linear"},
    "independent table": {"num_labels": 50, "kind": "independent", "rank": 5},
    "one axis": {"num_labels": 7, "kind": "independent", "radices": (7,)},
}


def build(name):
    return random_head(hidden=19, **HEADS[name])


def torch_search(head, features, k, beam):
    with torch.no_grad():
        return search(head.scorer, head.scorer.begin(features), root(features), beam, k)


def assert_same(found, expected):
    assert_close(found[0], expected[0], atol=1e-4, rtol=1e-4)
    # Labels whose scores differ only by rounding may swap.
    assert (found[1] == expected[1]).float().mean() > 0.99


@pytest.mark.parametrize("name", HEADS)
def test_the_search_finds_what_a_beam_of_any_width_finds(name):
    head = build(name)
    features = 3 * torch.randn(19, 40).T
    assert head.scorer.compiled(head.scorer, features, 1)
    for k, beam in [(1, 1), (2, 3), (5, 5), (3, 32), (head.num_labels, head.num_labels)]:
        head.beam_width = beam
        assert_same(head.topk(features, k), torch_search(head, features, k, beam))
    best = head.topk(features, 4, exact=True)
    assert best.exact
    assert_same(best, head.log_probs(features).detach().topk(4))


@pytest.mark.parametrize("name", HEADS)
def test_samples_have_the_heads_probabilities(name):
    head = build(name)
    features = 2 * torch.randn(3, 19)
    count = 30_000
    samples = head.distribution(features).sample((count,))
    expected = head.log_probs(features).detach().exp()
    found = torch.stack([column.bincount(minlength=head.num_labels) for column in samples.T]) / count
    assert ((found - expected).abs() < 5 * (expected / count).sqrt() + 2 / count).all()


def test_a_temperature_on_a_huge_grid_applies_to_each_digit():
    head = random_head(None, place=False, label_shape=(1000,) * 6, label_order="linear")
    features = 3 * torch.randn(2, 16)
    assert_same(head.topk(features, 3), torch_search(head, features, 3, head.beam_width))
    policy = head.distribution(features, temperature=0.3)
    sampled_entropy = -policy.log_prob(policy.sample((2000,))).mean(0)
    assert_close(sampled_entropy, policy.entropy(num_samples=2000), atol=0.4, rtol=0)
    assert (sampled_entropy < head.distribution(features).entropy() - 3).all()


def test_samples_follow_the_seed_on_any_number_of_threads(monkeypatch):
    head = build("rotary")
    features = torch.randn(2, 50, 19)
    policy = head.distribution(features)
    best = head.topk(features, 5)

    def sample(seed):
        torch.manual_seed(seed)
        return policy.sample((3, 7))

    first = sample(0)
    assert first.shape == (3, 7, 2, 50)
    assert not torch.equal(first, sample(1))
    monkeypatch.setattr(compiling, "MICROSECONDS_PER_THREAD", 1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    assert torch.equal(first, sample(0))
    with ThreadPoolExecutor(3) as pool:
        assert all(torch.equal(found.labels, best.labels) for found in pool.map(head.topk, [features] * 9, [5] * 9))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
def test_every_edit_is_seen_in_every_dtype(dtype):
    head = build("table").to(dtype)
    features = torch.randn(8, 19).to(dtype)
    scorer = head.scorer
    edits = [
        lambda: None,
        lambda: scorer.weight.data.neg_(),
        lambda: setattr(scorer.moves, "data", scorer.moves.data.flip(0)),
        lambda: setattr(scorer, "projection", torch.nn.Parameter(torch.randn(19, 32).to(dtype).T / 4)),
        lambda: scorer.projection.data.mul_(2),
        lambda: scorer.layout.place(scorer.layout.codes.flip(0)),
        lambda: head.load_state_dict(build("table").to(dtype).state_dict(), assign=True),
        head.share_memory,
        lambda: scorer.offset.data.add_(1),
    ]
    for edit in edits:
        edit()
        assert_same(head.topk(features, 3), copy.deepcopy(head).float().log_probs(features).detach().topk(3))


def test_a_copy_reads_its_own_weights():
    head = build("rotary")
    features = torch.randn(8, 19)
    expected = head.topk(features, 3)
    copies = copy.deepcopy(head), pickle.loads(pickle.dumps(head))
    head.scorer.weight.data.neg_()
    for copied in copies:
        assert_same(copied.topk(features, 3), expected)


@pytest.mark.parametrize(
    "change", [lambda module, name: prune.l1_unstructured(module, name, 0.5), parametrizations.weight_norm]
)
def test_weights_that_are_computed_are_left_to_torch(change):
    head = build("rotary")
    features = torch.randn(8, 19)
    head.topk(features, 3)
    change(head.scorer, "weight")
    assert_same(head.topk(features, 3), head.log_probs(features).detach().topk(3))


@pytest.mark.parametrize("name", ["rotary, with gaps", "table", "independent"])
def test_values_that_are_not_finite_give_nan_and_real_labels(name):
    head = build(name)
    features = torch.randn(4, 19)
    features[0, 3] = torch.nan
    features[2, 5] = torch.inf
    scores, labels = head.topk(features, 3)
    assert scores[::2].isnan().all()
    assert_same((scores[1::2], labels[1::2]), head.topk(features[1::2], 3))
    head.scorer.weight.data.fill_(torch.nan)
    for found in (labels, head.distribution(features[1::2]).sample((20,))):
        assert ((found >= 0) & (found < head.num_labels)).all()


def test_a_damaged_table_is_never_followed_out_of_bounds():
    head = build("table")
    features = torch.randn(50, 19)
    for level in range(len(head.radices)):
        head.scorer.layout.table(level).flatten()[::2] = 2**30 if level % 2 else -(2**30)
    for found in (head.topk(features, 5).labels, head.distribution(features).sample()):
        assert ((found >= 0) & (found < head.num_labels)).all()
