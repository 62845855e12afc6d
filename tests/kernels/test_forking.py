"""A forked process can go on from wherever its parent was."""

import multiprocessing
import threading
import time
from types import SimpleNamespace

import pytest
import torch
from numba.core.compiler_lock import global_compiler_lock

from hf_mixradix.heads import state, watch
from hf_mixradix.kernels import forking
from tests.helpers import random_head

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


def in_a_child(function):
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe()
    child = context.Process(target=lambda: sender.send(function()), daemon=True)
    child.start()
    try:
        assert receiver.poll(60), "the child hangs"
        return receiver.recv()
    finally:
        child.kill()


@pytest.fixture
def _two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.mark.usefixtures("_two_threads")
@pytest.mark.parametrize("is_old_openmp", [False, True])
def test_both_processes_go_on_after_the_parent_used_its_threads(monkeypatch, is_old_openmp):
    if is_old_openmp:
        monkeypatch.setattr(forking, "openmp", SimpleNamespace())
    head = random_head(999)
    features = torch.randn(2000, 16)

    def work():
        return head.topk(features).labels.tolist(), float(torch.ones(2**20).sum())

    expected = work()
    assert in_a_child(work) == expected
    assert work() == expected


@pytest.mark.parametrize("lock", [state._lock, watch._lock, global_compiler_lock], ids=["state", "watch", "numba"])
def test_a_lock_that_another_thread_holds_is_free_in_the_child(lock):
    is_held = threading.Event()

    def hold():
        with lock:
            is_held.set()
            time.sleep(0.2)

    def take():
        with lock:
            return True

    threading.Thread(target=hold).start()
    is_held.wait()
    assert in_a_child(take)
