"""The Numba row kernels, against the reference."""

import pytest
import torch
from torch.testing import assert_close

from hf_mixradix.kernels import reference
from hf_mixradix.kernels.cpu import rows as cpu_rows


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(("n", "m", "width"), [(0, 5, 3), (1, 1, 1), (7, 37, 19), (300, 64, 64)])
def test_chosen_logits_match_the_reference(n, m, width):
    queries = torch.randn(n, width)
    weight = torch.randn(50, width)
    bias = torch.randn(50)
    ids = torch.randint(-1, 50, (n, m))
    found = cpu_rows.chosen_logits(queries, weight, bias, ids)
    assert_close(found, reference.chosen_logits(queries, weight, bias, ids), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("n", "m", "width"), [(0, 5, 3), (1, 1, 1), (7, 37, 19), (30, 6, 64)])
def test_query_gradients_match_the_reference(n, m, width):
    weight = torch.randn(50, width)
    ids = torch.randint(-20, 50, (n, m)).clamp_min(-1)
    grad = torch.randn(n, m) * (ids >= 0)
    expected = (grad.unsqueeze(2) * weight[ids]).sum(1)
    assert_close(cpu_rows.query_gradients(weight, ids, grad), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize(("n", "m", "width"), [(1, 1, 1), (7, 13, 19), (300, 64, 64)])
def test_row_gradients_match_the_reference(n, m, width, sparse):
    queries = torch.randn(n, width)
    rows = torch.randint(50, (n, m))
    for grad in (torch.randn(n, m).relu(), torch.zeros(n, m)):
        found = cpu_rows.row_gradients(queries, rows, grad, 50, sparse)
        expected = reference.row_gradients(queries, rows, grad, 50, sparse)
        for ours, theirs in zip(found, expected, strict=True):
            assert ours.is_sparse == sparse
            assert_close(ours.to_dense(), theirs.to_dense(), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("rows", [None, torch.tensor([1, 4, 8]), torch.zeros(0, dtype=torch.long)])
@pytest.mark.parametrize("width", [1, 37])
def test_updates_match_the_reference(rows, width):
    start = torch.randn(9, width)
    gradients = torch.randn(3, 9 if rows is None else len(rows), width)

    def updated(kernels):
        weights = start.clone()
        step = reference.RowStep(torch.zeros(10), torch.zeros(()), 0.1, 0.9, 1e-8, 0.2, -1)
        for values in gradients:
            kernels.update_rows(weights, rows, values, step)
        return weights, step.moments, step.steps

    assert_close(updated(cpu_rows), updated(reference))


@pytest.mark.parametrize("kernels", [cpu_rows, reference])
@pytest.mark.parametrize(("m", "k"), [(1, 1), (37, 37), (37, 5), (3125, 32)])
def test_largest_matches_topk_with_ties_and_infinities(kernels, m, k):
    values = torch.randn(6, m)
    values[1] = values[1].round()
    values[2] = -torch.inf
    values[3] = -values[3].abs()
    values[4, ::3] = torch.inf
    values[5, -1] = torch.nan
    columns = kernels.largest(values, k)
    assert [len(set(chosen)) for chosen in columns.tolist()] == [k] * 6
    assert_close(values.gather(1, columns).topk(k).values, values.topk(k).values, atol=0, rtol=0, equal_nan=True)
