"""Runs the Triton kernels against the reference: on a GPU, or on the CPU in Triton's interpreter."""

import copy
import sys

import torch
from torch.testing import assert_close

from hf_mixradix import MixedRadixClassificationHead as Head
from hf_mixradix.heads.digits.compiled import on_gpu
from hf_mixradix.heads.digits.masks import Tempered
from hf_mixradix.heads.digits.walk import follow
from hf_mixradix.kernels import reference
from hf_mixradix.kernels.bounds import Weights
from hf_mixradix.kernels.gpu import rows as gpu_rows
from hf_mixradix.kernels.gpu.search import GroupSearch
from tests.helpers import clustered, random_head


def check_search(device, count, hidden, examples, k, dtype=torch.float32, quantized=False, **options):
    features, head = clustered(count, hidden).to(device), Head(hidden, count, **options).to(device)
    head.place_labels(features, torch.arange(count))
    tree = head.to(dtype).scorer
    tree.rows.bias.data.normal_(0, 0.5)
    if quantized:
        head.quantize()
    features = torch.cat([features[: examples - 1], torch.randn(1, hidden, device=device)]).to(dtype)
    exact = copy.deepcopy(head).float().log_probs(features.float()).detach()
    best = exact.topk(k).values
    weights = Weights(tree.centre, tree.projection, tree.rows.weight, tree.rows.scales, tree.rows.bias)
    for groups in (None, tree.placement.even_groups()):
        with torch.no_grad():
            search = GroupSearch(tree.rows, groups, weights)
        found = search.search(features, k, scan=False)
        assert_close(exact.gather(1, found.labels), best, atol=2e-3, rtol=0)
        assert_close(found.log_probs.exp(), best.exp(), atol=0.02, rtol=0)
        logits = copy.deepcopy(tree).float().rows(tree.queries(features).float()).gather(1, found.labels)
        assert_close(
            found.log_probs + found.normalisers[:, None], logits, atol=2e-3 if dtype == torch.float32 else 0.2, rtol=0
        )
        assert torch.equal(search.search(features[:1], k, scan=False).labels, found.labels[:1])
        damaged = search.search(torch.full_like(features[:1], torch.nan), k, scan=False)
        assert damaged.log_probs.isnan().all()
        assert 0 <= damaged.labels.min() <= damaged.labels.max() < count


def check_rows(device, width, dtype=torch.float32):
    tolerance = {"atol": 1e-4, "rtol": 1e-4} if dtype == torch.float32 else {"atol": 0.2, "rtol": 0.03}
    weight, bias, queries = (torch.randn(*shape).to(device, dtype) for shape in [(90, width), (90,), (3, width)])
    ids = torch.randint(-1, 90, (3, 70), dtype=torch.int32, device=device)
    grad = torch.randn(3, 70, device=device) * (ids >= 0)
    for name, args in [("chosen_logits", (queries, weight, bias, ids)), ("query_gradients", (weight, ids, grad))]:
        assert_close(getattr(gpu_rows, name)(*args), getattr(reference, name)(*args), **tolerance)
    for rows in (None, torch.randperm(90)[:40].to(device)):
        values, results = 1e-6 * torch.randn(90 if rows is None else 40, width).to(weight), []
        for kernels in (gpu_rows, reference):
            state = weight.clone(), torch.full((91,), 1e-15, device=device), torch.full((), 2.0, device=device)
            rate = torch.full((), 0.1, device=device)
            kernels.update_rows(state[0], rows, values, reference.RowStep(*state[1:], rate, 0.99, 1e-8, 0.1, -1.0))
            results.append((state[0], 1e14 * state[1], state[2]))
        assert_close(*results, **tolerance)


@torch.no_grad()
def check_chain(device, paths, temperature=1.0, **options):
    """The kernel's draws are torch's, so each sample can be checked exactly: it inverts the digits' distributions."""
    head = random_head(None, place=False, kind="chained", placement="positional", **options).to(device)
    kind, features = head.scorer, 2 * torch.randn(3, 16, device=device)
    kernels, states = on_gpu(kind), kind.begin(features)
    torch.manual_seed(1)
    labels = kernels.sample(states, (paths, 3), temperature)
    torch.manual_seed(1)
    draws, digits = torch.rand(3 * paths, len(head.radices), device=device), kind.layout.digits(labels.flatten())
    assert 0 <= labels.min() <= labels.max() < head.num_labels
    expected = 0
    for level, log_probs in enumerate(follow(Tempered(kind, temperature), states.repeat(paths, 1, 1), digits)):
        own, upper = (part.gather(1, digits[:, level, None])[:, 0] for part in (log_probs, log_probs.exp().cumsum(1)))
        assert ((upper - own.exp() - 1e-4 <= draws[:, level]) & (draws[:, level] <= upper + 1e-4)).all()
        expected = expected + own
    assert_close(kernels.log_probs(states, labels, temperature).flatten(), expected, atol=1e-4, rtol=1e-4)


CHAINS = [
    {"label_shape": (360,), "label_order": "circular"},
    {"label_shape": (5, 23, 2), "radices": (2, 6, 5, 2, 3), "rank": 7, "temperature": 2.5},
    {"label_shape": (10**5, 10**7), "label_order": "linear", "temperature": 0.7},
]

if __name__ == "__main__":
    torch.manual_seed(0)
    check_search(sys.argv[1], 2100, 70, 3, 5)
    check_rows(sys.argv[1], 70)
    for chain in CHAINS:
        check_chain(sys.argv[1], 3, **chain)
