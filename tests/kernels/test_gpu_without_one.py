"""What can be checked of the GPU's code on any machine."""

import importlib.util

import pytest
import torch
from torch.testing import assert_close

from hf_mixradix.heads.tree import weights
from hf_mixradix.kernels import reference
from tests.helpers import KINDS, ROOT, random_head, run_python

needs_triton = pytest.mark.skipif(importlib.util.find_spec("triton") is None, reason="needs Triton")


@needs_triton
def test_the_kernels_match_the_reference_in_the_interpreter():
    run_python(ROOT / "tests/kernels/triton_checks.py", "cpu", env={"TRITON_INTERPRET": "1"})


@needs_triton
def test_the_kernels_compile_for_an_h100():
    run_python(ROOT / "tests/kernels/triton_build.py")


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(("kind", "count"), [*((kind, 60) for kind in KINDS), ("tree", 3000), ("tree", 4000)])
def test_nothing_is_read_back_from_a_device(kind, count, training, monkeypatch):
    """Tensors on the meta device have no values, so reading one fails, as does a shape that depends on one."""
    monkeypatch.setattr(weights, "DENSE_WEIGHTS", 3000 * 16)
    head = random_head(count, kind=kind, class_weights=torch.rand(count), label_smoothing=0.1)
    head.to("meta").train(training)
    features = torch.empty(4, 16, device="meta")
    labels = torch.empty(4, dtype=torch.long, device="meta")
    head(features, labels, top_k=3, num_items_in_batch=4).loss.backward()
    assert all(parameter.grad is not None for parameter in head.parameters())
    policy = head.distribution(features)
    assert policy.log_prob(policy.sample()).shape == (4,)


def test_repeated_rows_merged_at_a_fixed_shape_give_the_same_update():
    def updated(rows, values):
        table = torch.ones(30, 3)
        step = reference.RowStep(torch.zeros(31), torch.zeros(()), 0.1, 0.99, 1e-8, 0.1, -1.0)
        reference.update_rows(table, rows, values, step)
        return table, step.moments

    rows = torch.randint(20, (50,))
    values = torch.randn(50, 3)
    expected = updated(*reference.distinct_rows(rows, values))
    assert_close(updated(rows, reference.merged_repeats(rows, values)), expected)


@pytest.mark.parametrize("sparse", [False, True])
def test_the_gradients_of_rows_need_no_embedding_bag_on_mps(sparse, monkeypatch):
    weight = torch.randn(20, 3)
    queries = torch.randn(4, 3)
    ids = torch.randint(20, (4, 9))
    grad = torch.randn(4, 9)

    def gradients():
        weight_grad, bias_grad = reference.row_gradients(queries, ids, grad, 20, sparse)
        return reference.query_gradients(weight, ids, grad), weight_grad.to_dense(), bias_grad.to_dense()

    expected = gradients()
    monkeypatch.setattr(torch.Tensor, "is_mps", True)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    monkeypatch.delattr(torch.nn.functional, "embedding_bag")
    assert_close(gradients(), expected)
