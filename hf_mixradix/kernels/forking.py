"""Lets a forked process, such as a worker of `gunicorn --preload`, go on using what its parent loaded.

Only the thread that forks lives on in the child. The child would wait for ever for OpenMP's other threads, and for any
lock that another thread held.
"""

import contextlib
import ctypes
import importlib
import os
import sys
import threading

import torch

OMP_PAUSE_SOFT = 1

openmp = ctypes.CDLL(torch._C.__file__)
"""Has the functions of the OpenMP library that torch links, if it links one."""

_locks: list[contextlib.AbstractContextManager[bool]] = []
_forking = threading.local()
"""What the thread that is forking has done: the locks that it `held`, and whether it `ended_openmp`."""


def fork_safe_lock() -> contextlib.AbstractContextManager[bool]:
    """Return a reentrant lock, for a module to keep, that a fork waits for.

    A thread that holds one may go on to take an older one, but never a newer one.
    """
    lock = threading.RLock()
    _locks.append(lock)
    return lock


def _before_fork() -> None:
    _forking.held = contextlib.ExitStack()
    for lock in reversed(_locks):
        _forking.held.enter_context(lock)
    # The CPU's kernels load on first use. Importing one waits for any thread that is still doing so.
    for name in list(sys.modules):
        if name.startswith(f"{__package__}.cpu."):
            importlib.import_module(name)
    compiler_lock = getattr(sys.modules.get("numba.core.compiler_lock"), "global_compiler_lock", None)
    if compiler_lock is not None:
        _forking.held.enter_context(compiler_lock)
    # Each process starts new threads when it next needs them.
    pause = getattr(openmp, "omp_pause_resource_all", None)
    _forking.ended_openmp = pause is not None and pause(OMP_PAUSE_SOFT) == 0


def _after_fork() -> None:
    getattr(_forking, "held", contextlib.ExitStack()).close()
    vars(_forking).clear()


def _after_fork_in_child() -> None:
    if not getattr(_forking, "ended_openmp", False):  # GNU's OpenMP cannot end its threads before version 9.
        torch.set_num_threads(1)
    _after_fork()


if sys.platform != "win32":
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork_in_child)
