"""However the weights change, the search answers from them as they are now."""

import copy
import pickle
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close

import hf_mixradix as mr
from hf_mixradix.heads.state import IndexState
from hf_mixradix.heads.tree.growing import with_more_labels
from hf_mixradix.heads.tree.tree import Tree
from tests.helpers import clustered

COUNT, HIDDEN = 6000, 96
FEATURES = clustered(COUNT, HIDDEN)


@pytest.fixture(scope="module")
def placed():
    torch.manual_seed(0)
    head = mr.MixedRadixClassificationHead(HIDDEN, COUNT)
    head.place_labels(FEATURES, torch.arange(COUNT))
    return head


def train(head, chance):
    """Teach the first features other labels, in any mode, with any optimizer and loss."""
    make = chance.choice(
        [
            lambda: torch.optim.AdamW(head.parameters(), 0.05, fused=True),
            lambda: torch.optim.AdamW([head.scorer.rows.weight], 0.05, fused=True),
            lambda: torch.optim.SGD(head.parameters(), 3.0),
            lambda: mr.RowAdamW(head, lr=0.05),
        ]
    )
    loss = chance.choice(
        [
            lambda x, y: head(x, y).loss,
            lambda x, y: torch.nn.functional.nll_loss(head.log_probs(x), y),
            lambda x, y: -head.distribution(x).log_prob(y).mean(),
        ]
    )
    head.train(chance.random() < 0.5)
    optimizer, labels = make(), torch.randint(COUNT, (64,))
    for _ in range(2):
        head.zero_grad()
        loss(FEATURES[:64], labels).backward()
        head.topk(FEATURES[:1])  # Between the gradient and its step.
        optimizer.step()
    head.zero_grad()
    mr.set_sparse_gradients(head, False)


def move_a_row(head, chance):
    rows, source = head.scorer.rows.weight, chance.randrange(64)
    rows.data[chance.randrange(64, COUNT)] = 1.1 * rows.detach()[source]


def shuffle_rows(head, chance):
    rows, some = head.scorer.rows.weight, torch.randperm(COUNT)[: chance.choice([300, COUNT])]
    rows.data = rows.detach().index_copy(0, some, rows.detach()[some.roll(1)])


def retire_labels(head, chance):
    head.scorer.rows.bias.data[head.topk(FEATURES[:8]).labels] = -1e4


def raise_a_bias(head, chance):
    head.scorer.rows.bias.data[chance.randrange(COUNT)] += 15


def scramble_routing(head, chance):
    with torch.no_grad():
        head.scorer.routing[0].weight.normal_()


def edit_through_numpy(head, chance):
    rows = head.scorer.rows.weight.detach().numpy()
    rows[:] = rows[::-1].copy()


def add_labels(head, chance):
    return with_more_labels(
        head, FEATURES[:40] + 0.3 * torch.randn(40, HIDDEN), head.num_labels + torch.arange(40), torch.ones(40)
    )


def reload(head, chance):
    other = copy.deepcopy(head)
    other.scorer.state.declare(IndexState.ABSENT, is_trained=False)
    other.load_state_dict(head.state_dict())
    return chance.choice([other, pickle.loads(pickle.dumps(head))])


EDITS = [train, move_a_row, shuffle_rows, retire_labels, raise_a_bias, scramble_routing]


def assert_as_good_as_exact(head, search=None):
    features = FEATURES[:200] + 0.1 * torch.randn(200, HIDDEN)
    found, exact = (search or head.topk)(features, 3), head.log_probs(features).detach()
    true = exact.gather(1, found.labels)
    assert (true[:, 0] > exact.amax(1) - 1e-4).all()
    assert_close(found.log_probs.diff(), true.diff(), atol=2e-3, rtol=1e-3)
    assert (found.log_probs.exp() - true.exp()).abs().mean() < 0.01


@pytest.mark.parametrize("seed", range(8))
def test_search_matches_exact_scoring_after_any_sequence_of_changes(placed, seed):
    torch.manual_seed(seed)
    head, chance = copy.deepcopy(placed), random.Random(seed)
    for _ in range(8):
        change = chance.choice([*EDITS, train, edit_through_numpy, add_labels, reload])
        head = change(head, chance) or head
        if chance.random() < 0.7:
            assert_as_good_as_exact(head)


@pytest.mark.parametrize("change", EDITS)
def test_stale_routing_is_not_followed_by_a_set_beam_a_saved_head_or_a_graph(placed, change):
    head = copy.deepcopy(placed)
    head.beam_width = 3
    torch.compiler.reset()
    compiled = torch.compile(head.topk, fullgraph=True, backend="eager")
    assert_close(compiled(FEATURES[:200], 3), head.topk(FEATURES[:200], 3))
    assert head.index_state == "fresh"
    change(head, random.Random(0))
    assert_as_good_as_exact(head, compiled)
    assert reload(head, random.Random(1)).index_state == head.index_state == "stale"
    program = mr.export_program(head.eval(), {"features": FEATURES[:2]}, top_k=3).module()
    assert torch.equal(program(features=FEATURES[:200])[1], head.topk(FEATURES[:200], 3, exact=True).labels)
    head.settle_beam(FEATURES[:100])
    assert head.index_state == "fresh"


def test_reading_copying_or_rounding_the_weights_is_no_change(placed):
    head = copy.deepcopy(placed)
    head.topk(FEATURES[:1])
    loss = head(FEATURES[:4], torch.arange(4)).loss
    assert all(parameter.data.isfinite().all() and parameter.grad is None for parameter in head.parameters())
    loss.backward()
    assert {type(parameter) for parameter in head.parameters()} == {torch.nn.Parameter}
    assert (head.bfloat16().index_state, head.is_trained) == ("fresh", False)
    head.quantize()
    assert head.index_state == "fresh"


@pytest.mark.parametrize("factor", [-0.3, -1.0])
def test_a_row_is_found_among_neighbours_that_point_the_other_way(placed, factor):
    head = copy.deepcopy(placed)
    head.scorer.rows.weight.data[200:] *= factor
    assert_as_good_as_exact(head)


@pytest.mark.parametrize("wrap", [parametrizations.weight_norm, lambda rows: prune.identity(rows, "weight")])
def test_rows_that_are_computed_from_other_tensors_are_all_scored(placed, wrap):
    head = copy.deepcopy(placed)
    head.topk(FEATURES[:1])
    wrap(head.scorer.rows)
    head.topk(FEATURES[:1])
    with torch.no_grad():
        max(head.scorer.rows.parameters(), key=torch.numel).neg_()
    assert_as_good_as_exact(head)


@pytest.mark.parametrize("loaded", [False, True])
def test_averaging_that_damages_the_placement_ends_the_search(placed, loaded):
    head = copy.deepcopy(placed)
    head.topk(FEATURES[:1])
    state = copy.deepcopy(head.state_dict()) if loaded else head.state_dict()
    for name, tensor in state.items():
        if "layout" in name:
            tensor.copy_(0.9 * tensor + 0.1 * tensor.flip(0))
    if loaded:
        head.load_state_dict(state)
    assert head.topk(FEATURES[:9], 3).exact
    head.check_loaded("the average")
    assert_as_good_as_exact(head)


@pytest.mark.parametrize("whole", [False, True])
def test_loading_edited_rows_makes_the_routing_stale(placed, whole):
    head, rows = copy.deepcopy(placed), {"scorer.rows.weight": placed.scorer.rows.weight.flip(0)}
    head.load_state_dict(
        {name: value.bfloat16() if value.is_floating_point() else value for name, value in head.state_dict().items()}
    )
    assert head.index_state == "fresh"
    head.load_state_dict(placed.state_dict() | rows if whole else rows, strict=False)
    assert head.index_state == "stale"


@pytest.mark.filterwarnings("ignore")
def test_tracing_and_vmap_follow_their_inputs(placed):
    expected = placed.topk(FEATURES[4:8], 3, exact=True).labels
    assert torch.equal(torch.vmap(lambda x: placed.topk(x, 3).labels)(FEATURES[4:8]), expected)
    frozen = copy.deepcopy(placed).requires_grad_(False)
    assert torch.equal(torch.jit.trace(lambda x: frozen.topk(x, 3).labels, FEATURES[:4])(FEATURES[4:8]), expected)


def test_threads_share_one_kernel(placed, monkeypatch):
    head, builds, build = copy.deepcopy(placed), [], Tree._build_index
    monkeypatch.setattr(Tree, "_build_index", lambda *args: builds.append(1) or build(*args))
    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(lambda features: head.topk(features, 3).labels, FEATURES[:160].split(10)))
    head.scorer.rows.weight.data.norm()
    assert torch.equal(torch.cat(found), head.topk(FEATURES[:160], 3).labels)
    assert builds == [1]


@pytest.mark.parametrize("way", ["exact", "adaptive", "full scan", "beam", "compiled"])
def test_the_normaliser_gives_back_the_logits(placed, way):
    head, features = copy.deepcopy(placed), FEATURES[:300]
    head.beam_width = 4 if way == "beam" else None
    torch.compiler.reset()
    search = torch.compile(head.tree.best, fullgraph=True, backend="eager") if way == "compiled" else head.tree.best
    best = search(features, 3, exact=way == "exact", scan=way == "full scan")
    logits = head.tree.rows(head.tree.queries(features)).gather(1, best.labels)
    assert_close(best.log_probs + best.normalisers[:, None], logits, atol=1e-4, rtol=1e-4)
    assert best.exact == (way == "exact")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_retired_labels_are_not_found_and_force_no_exact_scoring(placed, dtype, monkeypatch):
    head, features = copy.deepcopy(placed).to(dtype), FEATURES[:100].to(dtype)
    retired = torch.cat([head.topk(features, 3).labels.flatten(), torch.arange(0, COUNT, 2)])
    head.tree.rows.bias.data[retired] = torch.tensor(-1e30).to(dtype)
    expected = copy.deepcopy(head).float().log_probs(features.float()).argmax(1)
    monkeypatch.setattr(head.tree, "_exact_topk", None)
    found = head.topk(features, 5).labels
    assert not torch.isin(found, retired).any()
    assert torch.equal(found[:, 0], expected)
