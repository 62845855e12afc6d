import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from hf_mixradix.kernels import products


@pytest.mark.parametrize("step", [1, 3])
def test_a_product_and_its_first_two_gradients_are_torchs(step, monkeypatch):
    monkeypatch.setattr(products, "LEAST_PRODUCTS", 0)
    torch.manual_seed(0)
    given, results = [torch.randn(shape, requires_grad=True) for shape in ((33, 41), (150, 41), (150,))], []
    for linear in (products.linear, F.linear):
        output = linear(given[0], given[1][::step], given[2][::step])
        first = torch.autograd.grad((output / 8).sin().sum(), given, create_graph=True)
        results.append((output, first, torch.autograd.grad(sum(part.square().sum() for part in first), given)))
    assert_close(*results, atol=1e-3, rtol=1e-3)
    assert (results[0][0].grad_fn.name() == "_LinearBackward") == products.HAS_BOTH
