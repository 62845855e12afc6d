"""The compiled search against exact scoring."""

import multiprocessing
import platform

import pytest
import torch
from torch.testing import assert_close
from torch.utils.data import DataLoader

from hf_mixradix import MixedRadixClassificationHead as Head
from hf_mixradix.heads.state import IndexState
from hf_mixradix.kernels.cpu import prefilter
from tests.helpers import clustered, random_head, run_python

COUNT = 5003
INT4_PRODUCTS_SCRIPT = """
import numba, numpy as np, torch
from hf_mixradix.kernels.cpu import four_bits, int4_products, sign_bits, simd
from tests.helpers import random_head

@numba.njit
def multiply(tiles, queries, out):
    simd.store(out, 0, int4_products.tile_products(tiles, 1, queries, (1,))[0])

rows = torch.randint(-7, 8, (32, 96)).float()
queries = torch.randint(-127, 128, (2, 96), dtype=torch.int8)
# The extremes would show an overflow.
rows[16], rows[17] = 7, -7
queries[1, :40], queries[1, 40:80] = 127, -127
tiles = four_bits.empty_tiles(2, 96)
four_bits.pack(rows, tiles)
out = np.empty(16, np.float32)
multiply(tiles, queries.numpy(), out)
assert out.tolist() == ((rows[16:] + 8) @ queries[1].float()).tolist()

@numba.njit
def multiply_signs(tiles, tables, out):
    simd.store(out, 0, sign_bits.sign_products(tiles, 1, tables))

signs = sign_bits.empty_signs(2, 96)
sign_bits.pack_signs(rows.view(2, 16, 96), signs)
tables = torch.randint(128, (24, 16), dtype=torch.uint8)
tables[:, 15] = 127
multiply_signs(signs, tables.numpy(), out)
codes = ((rows[16:] > 0).view(16, 24, 4) * torch.tensor([1, 2, 4, 8])).sum(2)
assert out.tolist() == tables[torch.arange(24), codes].sum(1).tolist()

head = random_head(5003, 40)
features = torch.randn(9, 40)
assert torch.equal(head.topk(features, 3).labels, head.log_probs(features).topk(3).indices)
"""


def assert_finds_the_best(head, features, k=4):
    full_scan = head.scorer.topk(features, k, scan=True)
    adaptive = head.topk(features, k)
    exact = head.float().log_probs(features)
    best = exact.topk(k).values
    assert_close(exact.gather(1, full_scan.labels), best, atol=1e-4, rtol=1e-4)
    assert (exact.gather(1, adaptive.labels) > best[:, -1:] - 1e-4).float().mean() > 0.995
    for found in (full_scan, adaptive):
        assert not found.exact
        assert_close(found.log_probs.exp(), best.exp(), atol=0.03, rtol=0)


@pytest.mark.parametrize(
    ("hidden", "options"),
    [
        (3, {}),
        (33, {"radices": [100, 51]}),
        (20, {"radices": [8, 7, 95], "placement": "gray", "rank": 7}),
        (16, {"placement": [[label % 2400 if label % 3 else -1] for label in range(COUNT)]}),
    ],
    ids=["narrow", "large groups", "three levels", "uneven"],
)
def test_awkward_shapes(hidden, options):
    head = random_head(COUNT, hidden, **options)
    for examples, k in [(1, 1), (65, 4), (131, 30)]:
        assert_finds_the_best(head, torch.randn(hidden, examples).T, k)


@pytest.mark.parametrize(("dtype", "quantized"), [(torch.bfloat16, False), (torch.float16, True)])
def test_stored_types(dtype, quantized):
    head = random_head(COUNT).to(dtype)
    if quantized:
        head.quantize()
    assert_finds_the_best(head, torch.randn(20, 16).to(dtype).float())


def test_what_is_not_finite_gives_what_exact_scoring_does():
    head = random_head(COUNT)
    features = torch.randn(4, 16)
    features[1, 3] = torch.nan
    features[2, 0] = torch.inf
    head.scorer.rows.bias.data[10:] = -torch.inf
    for k in (3, 12):
        found = head.topk(features, k)
        exact = head.topk(features, k, exact=True)
        assert_close(found.log_probs, exact.log_probs, equal_nan=True, atol=0.05, rtol=0)
        assert 0 <= found.labels.min() <= found.labels.max() < COUNT
    head.scorer.rows.weight.data[7] = torch.nan
    assert head.topk(features, 3).log_probs.isnan().all()


def test_huge_feature_columns_neither_hide_a_label_nor_force_exact_scoring(monkeypatch):
    head = Head(40, COUNT, normalize=False)
    features = torch.randn(200, 40) + 0.3
    features[:, [3, 17]] = 100 + 40 * features[:, [3, 17]]
    head.scorer.rows.weight.data.normal_(0, 0.3)[:, [3, 17]] *= 0.03
    head.scorer.centre.copy_(features.mean(0))
    head.scorer.state.declare(IndexState.FRESH, is_trained=True)
    monkeypatch.setattr(head.scorer, "_exact_topk", None)
    assert_finds_the_best(head, features)


def test_a_region_with_a_long_row_is_not_skipped(monkeypatch):
    monkeypatch.setattr(prefilter, "FLAT_GROUPS", 64)
    head = Head(48, 8000)
    features = clustered(8000, 48)
    head.place_labels(features, torch.arange(8000))
    head.scorer.rows.weight.data[::500] *= 5
    found = head.topk(features[:100], 5).log_probs.exp()
    exact = head.topk(features[:100], 5, exact=True).log_probs.exp()
    assert (found - exact).abs().max() < 0.1


def test_rows_that_all_tie():
    head = Head(16, COUNT)
    head.scorer.rows.weight.data[:] = 0.1
    head.scorer.state.declare(IndexState.FRESH, is_trained=True)
    found = head.topk(torch.randn(3, 16), 5)
    assert_close(found.log_probs.exp(), torch.full((3, 5), 1 / COUNT), atol=0, rtol=0.01)
    assert all(len(set(labels)) == 5 for labels in found.labels.tolist())


def test_threads_change_no_result():
    head = random_head(COUNT)
    features = torch.randn(301, 16)
    threads_before = torch.get_num_threads()
    results = []
    for threads in (1, 3):
        torch.set_num_threads(threads)
        results.append(head.topk(features, 3))
    torch.set_num_threads(threads_before)
    assert_close(*results, atol=0, rtol=0)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_process_and_a_loaders_worker_can_search():
    head = random_head(COUNT)
    features = torch.randn(300, 16)
    expected = head.topk(features, 3).labels.tolist()
    context = multiprocessing.get_context("fork")
    results = context.Queue()
    child = context.Process(target=lambda: results.put(head.topk(features, 3).labels.tolist()), daemon=True)
    child.start()
    assert results.get(timeout=60) == expected
    options = {"num_workers": 1, "multiprocessing_context": context, "timeout": 60}
    loader = DataLoader(features, 300, collate_fn=lambda batch: head.topk(torch.stack(batch), 3).labels, **options)
    assert next(iter(loader)).tolist() == expected


def test_a_table_damaged_unseen_is_never_read_out_of_bounds():
    head = random_head(COUNT, beam_width=4)
    features = torch.randn(20, 16)
    head.settle_beam(features)
    tables = [head.scorer.layout.table(level).numpy() for level in range(2)]
    assert not head.topk(features, 3).exact
    tables[0][:, ::3] = tables[1][:, ::2] = 2**30
    with pytest.raises(IndexError):
        head.topk(features, 3)


@pytest.mark.parametrize("features", ["", "+avx,+avx2"], ids=["portable", "avx2"])
def test_other_instructions_and_no_place_for_a_cache(features):
    if features and (platform.machine() != "x86_64" or torch.backends.cpu.get_cpu_capability() == "DEFAULT"):
        pytest.skip("needs AVX2")
    nowhere = {} if features else {"NUMBA_CACHE_DIR": __file__}  # No folder can be made below a file.
    run_python("-c", INT4_PRODUCTS_SCRIPT, env={"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": features, **nowhere})


@pytest.mark.parametrize("count", [77, 999])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_small_head_is_scored_exactly(count, dtype):
    head = random_head(count, 37).to(dtype)
    features = torch.randn(35, 37).to(dtype)
    features[3, 5] = torch.nan
    found = [head.topk(features, k) for k in (1, 6, count)]
    assert_close(tuple(head.topk(features[8], 6)), tuple(part[8] for part in found[1]), atol=0, rtol=0)
    exact = head.float().log_probs(features.float())
    for result in found:
        assert result.exact
        assert_close(result.log_probs, exact.topk(result.labels.shape[1]).values, atol=1e-4, rtol=1e-5, equal_nan=True)
        assert_close(result.log_probs, exact.gather(1, result.labels), atol=1e-4, rtol=1e-5, equal_nan=True)


@pytest.mark.parametrize("share", [0.0, 0.01, 0.1, 0.9])
@pytest.mark.parametrize(
    ("count", "options"), [(300, {}), (COUNT, {}), (COUNT, {"scan": True}), (COUNT, {"exact": True})]
)
def test_a_mask_leaves_the_best_allowed_labels(count, options, share):
    head = Head(64, count)
    features = clustered(count, 64)
    head.place_labels(features, torch.arange(count))
    features = features[:300]
    masks = torch.rand(300, count) < share
    masks[:, [5, 200]] = True
    for mask in (masks, masks[0]):
        exact = head.log_probs(features).masked_fill(~mask, -torch.inf).log_softmax(1)
        best = exact.topk(4).values
        found = head.tree.best(features, 4, mask=mask, **options)
        assert torch.isclose(exact.gather(1, found.labels), best, atol=1e-4).float().mean() > 0.995
        assert (found.log_probs.exp() - best.exp()).abs().mean() < 0.005
        assert torch.equal(found.log_probs.isinf(), best.isinf())
        assert (found.labels.sort().values.diff() > 0).all()
    with pytest.raises(ValueError, match="must be bool"):
        head.tree.best(features, 4, mask=masks[:, 1:])


def test_regions_and_early_stopping_keep_the_top_label_of_familiar_and_unlike_inputs(monkeypatch):
    monkeypatch.setattr(prefilter, "FLAT_GROUPS", 64)
    head, centres = Head(128, 8000), clustered(8000, 128)
    head.place_labels(centres, torch.arange(8000))
    head.settle_beam(centres[:600] + 0.5 * torch.randn(600, 128))
    assert head.fitted.search.early_stop > 0
    for features in (centres[600:900] + 0.5 * torch.randn(300, 128), torch.randn(300, 128)):
        assert (head.topk(features).labels == head.topk(features, exact=True).labels).float().mean() > 0.98
    other = Head(128, 8000)
    other.load_state_dict(head.state_dict())
    assert other.fitted.search == head.fitted.search
    head.beam_width = 16
    head.settle_beam(centres[:600])
    assert head.fitted.search.early_stop == 0
