import copy
import io

import pytest
import torch
from torch.testing import assert_close

from hf_mixradix import MixedRadixClassificationHead as Head
from hf_mixradix import RowAdamW, set_sparse_gradients
from hf_mixradix.heads.tree import table
from tests.helpers import blobs, gradients, random_head

COUNT = 7000


def steps(head, optimizer, seeds, pieces=1):
    for seed in seeds:
        generator = torch.Generator().manual_seed(seed)
        features = torch.randn(8, 16, generator=generator)
        labels = torch.randint(COUNT, (8,), generator=generator)
        for x, y in zip(features.chunk(pieces), labels.chunk(pieces), strict=True):
            head(x, y, num_items_in_batch=8).loss.backward()
        optimizer.clip_grad_norm_(1.0)
        optimizer.step()
        optimizer.zero_grad()


def test_sparse_gradients_and_their_clipping_equal_dense_ones(monkeypatch):
    monkeypatch.setattr(table, "UPDATED_ROWS", 10**6)
    head = random_head(COUNT, radices=[16, 16, 28])
    features = torch.randn(8, 16)
    labels = torch.randint(COUNT, (8,))
    dense = copy.deepcopy(head)
    optimizer = RowAdamW(head)
    for model in (head, dense):
        for _ in range(2):
            model(features, labels).loss.backward()
    assert head.scorer.rows.weight.grad.is_sparse
    assert_close(optimizer.clip_grad_norm_(0.5), torch.nn.utils.clip_grad_norm_(dense.parameters(), 0.5))
    assert_close([p.grad.to_dense() for p in head.parameters()], [p.grad for p in dense.parameters()])
    set_sparse_gradients(head, False)
    assert not torch.autograd.grad(head(features, labels).loss, head.scorer.rows.weight)[0].is_sparse


def test_the_kept_rows_hold_nearly_all_of_the_gradient():
    head = random_head(COUNT)
    features, labels = (part[:32] for part in blobs(COUNT, seed=1))
    whole = gradients(head.scorer.rows, head(features, labels).loss)[0]
    set_sparse_gradients(head, True)
    kept = gradients(head.scorer.rows, head(features, labels).loss)[0]
    assert (kept - whole).norm() < 0.02 * whole.norm()


def test_a_step_touches_few_rows_and_keeps_one_moment_a_row():
    head = random_head(COUNT)
    before = head.scorer.rows.weight.detach().clone()
    optimizer = RowAdamW(head, lr=0.01, weight_decay=0.1)
    steps(head, optimizer, [0])
    assert 8 <= (head.scorer.rows.weight != before).any(1).sum() <= 8 * table.UPDATED_ROWS
    assert sum(value.numel() for value in optimizer.state[head.scorer.rows.weight].values()) == COUNT + 2


def test_hooks_run_once_and_maximize_reverses_the_step():
    head = random_head(COUNT)
    calls = []
    start = copy.deepcopy(head)
    other = copy.deepcopy(head)
    torch.optim.Adam(head.parameters())  # This makes Adam's own step run the hooks too.
    optimizer = RowAdamW(head, lr=0.01)
    optimizer.register_step_post_hook(lambda *_: calls.append(1))
    steps(head, optimizer, [0])
    steps(other, RowAdamW(other, lr=0.01, maximize=True), [0])
    assert calls == [1]
    for before, down, up in zip(start.parameters(), head.parameters(), other.parameters(), strict=True):
        assert_close(down - before, before - up)


def test_accumulation_equals_the_full_batch():
    full = random_head(COUNT)
    accumulated = copy.deepcopy(full)
    steps(full, RowAdamW(full, lr=0.003), range(3))
    steps(accumulated, RowAdamW(accumulated, lr=0.003), range(3), pieces=2)
    assert_close(full.state_dict(), accumulated.state_dict(), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_resuming_is_exact(dtype):
    head = random_head(COUNT).to(dtype)
    optimizer = RowAdamW(head, lr=0.01)
    file = io.BytesIO()
    steps(head, optimizer, range(2))
    other = copy.deepcopy(head)
    torch.save(optimizer.state_dict(), file)
    resumed = RowAdamW(other, lr=0.5)
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    steps(head, optimizer, range(2, 4))
    steps(other, resumed, range(2, 4))
    assert_close(head.state_dict(), other.state_dict(), atol=0, rtol=0)


def test_a_gradient_scaler_unscales_and_skips():
    plain = random_head(COUNT)
    scaled = copy.deepcopy(plain)
    features = torch.randn(8, 16)
    labels = torch.randint(COUNT, (8,))
    optimizer = RowAdamW(scaled, lr=0.01)
    scaler = torch.amp.GradScaler("cpu")
    for factor in (torch.inf, 1.0):
        scaler.scale(factor * scaled(features, labels).loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    optimizer = RowAdamW(plain, lr=0.01)
    plain(features, labels).loss.backward()
    optimizer.step()
    assert_close(scaled.state_dict(), plain.state_dict())


def test_it_learns_as_well_as_adamw():
    features, labels = blobs(COUNT, 32, each=2, noise=0.8)
    test_features, test_labels = blobs(COUNT, 32, each=1, noise=0.8, seed=1)
    start = Head(32, COUNT)
    start.place_labels(features[:COUNT], labels[:COUNT])

    def accuracy(head):
        predicted = head.eval().topk(test_features, 1).labels[:, 0]
        return (predicted == test_labels).float().mean()

    def trained(make_optimizer):
        head = copy.deepcopy(start)
        optimizer = make_optimizer(head)
        for batch in torch.randperm(len(labels)).split(256):
            head(features[batch], labels[batch]).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return head

    untrained = accuracy(copy.deepcopy(start))
    by_row = accuracy(trained(lambda head: RowAdamW(head, lr=0.005)))
    dense = accuracy(trained(lambda head: torch.optim.AdamW(head.parameters(), lr=0.005)))
    assert by_row > untrained + 0.02
    assert by_row > dense - 0.01
