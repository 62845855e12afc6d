import pytest
import torch
from torch.testing import assert_close

from hf_mixradix.kernels import reference
from hf_mixradix.kernels.cpu import rows as cpu_rows


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize(("examples", "each", "width"), [(1, 1, 1), (7, 13, 19), (300, 64, 64)])
def test_row_gradients_are_the_references(examples, each, width, sparse):
    torch.manual_seed(0)
    queries, rows = torch.randn(examples, width), torch.randint(50, (examples, each))
    for grad in (torch.randn(examples, each).relu(), torch.zeros(examples, each)):
        found, expected = (kernels.row_gradients(queries, rows, grad, 50, sparse) for kernels in (cpu_rows, reference))
        assert [part.is_sparse for part in found] == [sparse] * 2
        assert_close([p.to_dense() for p in found], [p.to_dense() for p in expected], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("rows", [None, torch.tensor([1, 4, 8]), torch.zeros(0, dtype=torch.long)])
@pytest.mark.parametrize("width", [1, 37])
def test_updates_are_the_references(rows, width):
    results = []
    for kernels in (cpu_rows, reference):
        torch.manual_seed(0)
        weights, step = (
            torch.randn(9, width),
            reference.RowStep(torch.zeros(10), *torch.tensor([0, 0.1]), 0.9, 1e-8, 0.2, -1),
        )
        for _ in range(3):
            kernels.update_rows(weights, rows, torch.randn(9 if rows is None else len(rows), width), step)
        results.append((weights, step.moments, step.steps))
    assert_close(*results)


@pytest.mark.parametrize(("count", "k"), [(1, 1), (37, 37), (37, 5), (3125, 32)])
def test_the_largest_are_topks_with_ties_and_infinities(count, k):
    torch.manual_seed(0)
    values = torch.randn(6, count)
    values[1], values[2], values[3] = values[1].round(), -torch.inf, -values[3].abs()
    values[4, ::3], values[5, -1] = torch.inf, torch.nan
    columns = cpu_rows.largest(values, k)
    assert [len(set(row)) for row in columns.tolist()] == [k] * 6
    assert_close(values.gather(1, columns).topk(k).values, values.topk(k).values, atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize(("examples", "each", "width"), [(0, 5, 3), (1, 1, 1), (7, 37, 19), (300, 64, 64)])
def test_chosen_logits_are_the_references(examples, each, width):
    torch.manual_seed(0)
    given = (
        torch.randn(examples, width),
        torch.randn(50, width),
        torch.randn(50),
        torch.randint(-1, 50, (examples, each)),
    )
    assert_close(cpu_rows.chosen_logits(*given), reference.chosen_logits(*given), atol=1e-4, rtol=1e-4)
