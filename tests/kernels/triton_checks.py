"""Runs the Triton kernels against the reference: on a GPU, or on the CPU in Triton's interpreter."""

import copy
import sys

import torch
from torch.testing import assert_close

from hf_mixradix import MixedRadixClassificationHead
from hf_mixradix.heads.digits.compiled import on_gpu
from hf_mixradix.heads.digits.masks import Tempered
from hf_mixradix.heads.digits.walk import follow
from hf_mixradix.kernels import reference
from hf_mixradix.kernels.devices import gpu_kernels
from hf_mixradix.kernels.types import Weights
from tests.helpers import clustered, random_head

gpu = gpu_kernels()

CHAINS = [
    {"label_shape": (360,), "label_order": "circular"},
    {"label_shape": (5, 23, 2), "radices": (2, 6, 5, 2, 3), "rank": 7, "temperature": 2.5},
    {"label_shape": (10**5, 10**7), "label_order": "linear", "temperature": 0.7},
]


def check_search(device, num_labels, hidden, examples, k, dtype=torch.float32, quantized=False, **options):
    label_features = clustered(num_labels, hidden).to(device)
    head = MixedRadixClassificationHead(hidden, num_labels, **options).to(device)
    head.place_labels(label_features, torch.arange(num_labels))
    tree = head.to(dtype).scorer
    tree.rows.bias.data.normal_(0, 0.5)
    if quantized:
        head.quantize()
    # The last example is near no label, so few of its groups can be pruned.
    features = torch.cat([label_features[: examples - 1], torch.randn(1, hidden, device=device)]).to(dtype)
    exact_log_probs = copy.deepcopy(head).float().log_probs(features.float()).detach()
    exact_logits = copy.deepcopy(tree).float().rows(tree.queries(features).float())
    best = exact_log_probs.topk(k).values
    logit_tolerance = 2e-3 if dtype == torch.float32 else 0.2

    weights = Weights(tree.centre, tree.projection, tree.rows.weight, tree.rows.scales, tree.rows.bias)
    for groups in (None, tree.placement.even_groups()):
        with torch.no_grad():
            search = gpu.GroupSearch(tree.rows, groups, weights).search
        found = search(features, k, full_scan=False)
        assert_close(exact_log_probs.gather(1, found.labels), best, atol=2e-3, rtol=0)
        assert_close(found.log_probs.exp(), best.exp(), atol=0.02, rtol=0)
        logits = found.log_probs + found.normalisers[:, None]
        assert_close(logits, exact_logits.gather(1, found.labels), atol=logit_tolerance, rtol=0)

        alone = search(features[:1], k, full_scan=False)
        assert torch.equal(alone.labels, found.labels[:1])

        not_finite = search(torch.full_like(features[:1], torch.nan), k, full_scan=False)
        assert not_finite.log_probs.isnan().all()
        assert 0 <= not_finite.labels.min() <= not_finite.labels.max() < num_labels


def check_rows(device, width, dtype=torch.float32):
    tolerance = {"atol": 1e-4, "rtol": 1e-4} if dtype == torch.float32 else {"atol": 0.2, "rtol": 0.03}
    weight = torch.randn(90, width).to(device, dtype)
    bias = torch.randn(90).to(device, dtype)
    queries = torch.randn(3, width).to(device, dtype)
    ids = torch.randint(-1, 90, (3, 70), dtype=torch.int32, device=device)
    grad = torch.randn(3, 70, device=device).masked_fill(ids < 0, 0)
    for name, args in [("chosen_logits", (queries, weight, bias, ids)), ("query_gradients", (weight, ids, grad))]:
        assert_close(getattr(gpu.rows, name)(*args), getattr(reference, name)(*args), **tolerance)

    def updated(kernels, rows, values):
        weights = weight.clone()
        moments = torch.full((91,), 1e-15, device=device)
        steps = torch.full((), 2.0, device=device)
        kernels.update_rows(weights, rows, values, reference.RowStep(moments, steps, 0.1, 0.99, 1e-8, 0.1, -1.0))
        return weights, 1e14 * moments, steps  # The moments are scaled up to where the tolerance means something.

    for rows in (None, torch.randperm(90)[:40].to(device)):
        values = 1e-6 * torch.randn(90 if rows is None else 40, width).to(weight)
        assert_close(updated(gpu.rows, rows, values), updated(reference, rows, values), **tolerance)


@torch.no_grad()
def check_chain(device, samples, temperature=1.0, **options):
    """The kernel inverts each digit's CDF at uniforms that torch draws, so every sample can be checked exactly."""
    head = random_head(None, place=False, kind="chained", placement="positional", **options).to(device)
    scorer = head.scorer
    kernels = on_gpu(scorer)
    states = scorer.begin(2 * torch.randn(3, 16, device=device))
    torch.manual_seed(1)
    labels = kernels.sample(states, (samples, 3), temperature)
    assert 0 <= labels.min() <= labels.max() < head.num_labels

    torch.manual_seed(1)
    uniforms = torch.rand(3 * samples, len(head.radices), device=device)
    digits = scorer.layout.digits(labels.flatten())
    expected = 0
    for level, log_probs in enumerate(follow(Tempered(scorer, temperature), states.repeat(samples, 1, 1), digits)):
        digit = digits[:, level, None]
        log_prob = log_probs.gather(1, digit)[:, 0]
        upper = log_probs.exp().cumsum(1).gather(1, digit)[:, 0]
        lower = upper - log_prob.exp()
        assert (lower - 1e-4 <= uniforms[:, level]).all()
        assert (uniforms[:, level] <= upper + 1e-4).all()
        expected = expected + log_prob
    assert_close(kernels.log_probs(states, labels, temperature).flatten(), expected, atol=1e-4, rtol=1e-4)


if __name__ == "__main__":
    device = sys.argv[1]
    torch.manual_seed(0)
    check_search(device, num_labels=2100, hidden=70, examples=3, k=5)
    check_rows(device, width=70)
    for chain in CHAINS:
        check_chain(device, samples=3, **chain)
