"""Replays on a CPU. A stand-in for a CUDA graph records operations, and repeats them on the same memory."""

import contextlib
import copy
import gc
from unittest import mock

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from hf_mixradix.heads import labels as label_checks
from hf_mixradix.heads import loss
from hf_mixradix.kernels import replay
from tests.helpers import gradients, random_head


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.pool = [], lambda: None

    def capture_begin(self, pool, capture_error_mode):
        self.__enter__()

    def capture_end(self):
        self.__exit__(None, None, None)

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        assert operation is not torch.ops.aten._local_scalar_dense.default
        assert not gc.isenabled()
        self.calls.append((operation, args, kwargs or {}, operation(*args, **kwargs or {})))
        return self.calls[-1][-1]

    @torch.no_grad()
    @torch.autocast("cpu", enabled=False)
    def replay(self):
        for operation, args, kwargs, results in self.calls:
            again = [] if operation.is_view else tree_leaves(operation(*args, **kwargs))
            for old, new in zip(tree_leaves(results), again, strict=False):
                if old is not new:
                    old.data.copy_(new)


@pytest.fixture
def recorded(monkeypatch):
    stream = mock.Mock(device="cpu")
    fakes = {"CUDAGraph": Recording, "stream": contextlib.nullcontext, "current_device": int}
    for name, fake in (fakes | {"current_stream": lambda: stream}).items():
        monkeypatch.setattr(torch.cuda, name, fake)
    for name, fake in {"GPU_KERNELS": True, "can_capture": bool, "_stream": lambda _: stream}.items():
        monkeypatch.setattr(replay, name, fake)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: 0, raising=False)
    monkeypatch.setattr(label_checks, "is_unseen", lambda _: True)
    monkeypatch.setattr(loss, "counted_rows", lambda _: None)


@pytest.mark.parametrize("kind", ["chained", "independent", "tree"])
def test_replayed_losses_and_gradients_are_the_plain_ones(kind, recorded):
    head = random_head(50, kind=kind, label_smoothing=0.1)
    for step in range(4):
        features, labels = torch.randn(2, 8, 16, requires_grad=True), torch.randint(50, (2, 8))
        labels[:, step], results = -100, []
        for own in (head, copy.deepcopy(head)):
            with torch.autocast("cpu"), mock.patch.object(replay, "GPU_KERNELS", own is head):
                first, second = map(own, features, labels)  # The second overwrites what the first's gradients need.
            total = 3 * first.loss + second.axis_losses[step % 2]
            results.append((first.loss, second.label_losses, gradients(own, total, features)))
        assert_close(*results)
        head.scorer.get_parameter("rows.weight" if kind == "tree" else "weight").data.mul_(1.5)
    assert len(head.scorer.replays._graphs) == 1
    assert gc.isenabled()
