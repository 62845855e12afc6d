import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from hf_mixradix.kernels import products


@pytest.mark.parametrize("stride", [1, 3])
def test_linear_and_its_first_two_derivatives_match_torch(stride, monkeypatch):
    monkeypatch.setattr(products, "MIN_MULTIPLICATIONS", 0)
    torch.manual_seed(0)
    tensors = [torch.randn(shape, requires_grad=True) for shape in ((33, 41), (150, 41), (150,))]
    inputs, weight, bias = tensors

    def output_and_derivatives(linear):
        output = linear(inputs, weight[::stride], bias[::stride])
        first = torch.autograd.grad((output / 8).sin().sum(), tensors, create_graph=True)
        second = torch.autograd.grad(sum(grad.square().sum() for grad in first), tensors)
        return output, first, second

    found = output_and_derivatives(products.linear)
    assert_close(found, output_and_derivatives(F.linear), atol=1e-3, rtol=1e-3)
    used_onednn = found[0].grad_fn.name() == "_OneDnnLinearBackward"
    assert used_onednn == products.HAS_MKL_AND_ONEDNN
