"""The negatives that a step's examples share, against the full softmax."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from hf_mixradix import MixedRadixClassificationHead, set_sparse_gradients
from hf_mixradix.heads.tree.negatives import NegativeSampler, smoothed_counts

CPU = torch.device("cpu")


@pytest.mark.parametrize("seed", range(4))
def test_each_label_is_counted_once_on_average(seed):
    generator = torch.Generator().manual_seed(seed)
    counts = (torch.rand(300, generator=generator) ** -seed).long() * (torch.rand(300, generator=generator) < 0.8)
    sampler = NegativeSampler(smoothed_counts(counts).clamp_max(1000), 100)
    totals = torch.zeros(300)
    for step in range(1000):
        sampler.seed(step)
        samples = [sample for sample in sampler.shared(CPU, anew=True) if sample is not None]
        assert len(torch.cat([sample.ids for sample in samples]).unique()) == 100
        for sample in samples:
            totals[sample.ids] += torch.as_tensor(sample.log_weights).exp()
    assert_close(totals / 1000, torch.ones(300), atol=0.2, rtol=0)


@pytest.mark.parametrize("options", [{}, {"sparse": True}, {"bias": False, "vocabulary": "digits"}])
def test_the_sampled_loss_and_its_gradient_are_close_to_the_exact_ones(options):
    torch.manual_seed(0)
    options = dict(options)
    is_sparse = options.pop("sparse", False)
    head = MixedRadixClassificationHead(8, 3000, normalize=False, hard_negatives=False, **options)
    frequencies = 1 / (1 + torch.randperm(3000))
    rows = head.tree.rows
    rows.weight.data.normal_(std=0.05)
    rows.bias.data.copy_(frequencies.log())
    head.tree.sample_by(frequencies)
    features = torch.randn(64, 8)
    labels = torch.multinomial(frequencies, 64, True)

    exact = F.cross_entropy(F.linear(features, rows.read(None), rows.bias), labels)
    (exact_gradient,) = torch.autograd.grad(exact, rows.weight)
    set_sparse_gradients(head, is_sparse)
    sampled = head.train()(features, labels).loss
    (gradient,) = torch.autograd.grad(sampled, rows.weight)
    assert gradient.is_sparse == is_sparse
    assert sampled != exact
    assert_close(sampled, exact, atol=0.01, rtol=0)
    assert (gradient.to_dense() - exact_gradient).norm() < 0.05 * exact_gradient.norm()
