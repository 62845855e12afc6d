"""The one mechanism that notices a change to weights, however it was made.

It has two steps. A *stamp* of each tensor tells, in a fraction of a microsecond, that it may have been written. Only
then are the values read, into a *fingerprint*, which tells whether they differ and can be saved.
"""

import itertools
import sys
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

import torch
import xxhash
from torch import Tensor, nn

from ..kernels.forking import fork_safe_lock

HASHED_AT_ONCE = 2**18
"""Values. Their rounded copies stay in the processor's cache."""

Stamp = tuple[int, int, int]
"""A tensor's address, its version, and a number that changes whenever its `data` or `grad` is used."""

_lock = fork_safe_lock()
_watch_numbers = itertools.count(1)


class Fingerprint(NamedTuple):
    """Hashes of some weights after rounding to each half precision, so that a cast to either is no change."""

    bfloat16: int
    float16: int


def unchanged(saved: Fingerprint | None, current: Fingerprint | None) -> bool:
    """Whether the weights are those that `saved` was taken of. Offloaded ones, which cannot be edited, count as so."""
    if current is None:
        return True
    return saved is not None and (saved.bfloat16 == current.bfloat16 or saved.float16 == current.float16)


class WeightWatcher:
    """Watches the parameters, buffers and children of some modules.

    Args:
        list_modules: Returns those modules. It is called again after each change, since one may have been replaced.
        ignored: The names of tensors that the fingerprint leaves out.
    """

    def __init__(self, list_modules: Callable[[], Iterable[nn.Module]], ignored: Collection[str] = ()) -> None:
        self._list_modules = list_modules
        self._ignored = ignored
        self._modules: list[nn.Module] = []
        self._tensor_dicts: list[dict[str, Any]] = []
        self._child_dicts: list[dict[str, nn.Module | None]] = []
        self._stamps: tuple[list[Stamp], list[int]] | None = None
        self._fingerprint: Fingerprint | None = None
        self._revision = 0

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self._list_modules, self._ignored)  # A copy's tensors have other addresses.

    def revision(self) -> int:
        """Return a number that differs from the last call's if the weights do. It never waits for a GPU."""
        if self._read_stamps() != self._stamps:
            with _lock:
                self._take_new_stamps()
        return self._revision

    def fingerprint(self) -> Fingerprint | None:
        """Return the weights' fingerprint, or None if some are offloaded. They are read once for each revision."""
        with _lock:
            self.revision()
            if self._fingerprint is None:
                self._fingerprint = self._read_fingerprint()
            return self._fingerprint

    def invalidate(self) -> None:
        """Start a new revision, after a write that torch does not count, such as one through a NumPy array."""
        self._stamps = None

    def _read_stamps(self) -> tuple[list[Stamp], list[int]]:
        tensors = [
            (tensor.data_ptr(), tensor.is_inference() or tensor._version, getattr(tensor, "watch_number", 0))
            if type(tensor) is _WatchedParameter or type(tensor) is Tensor or _start_watching(tensor)
            else (id(tensor), getattr(tensor, "_version", 0), 0)
            for tensors in self._tensor_dicts
            for tensor in tensors.values()
        ]
        return tensors, [id(child) for children in self._child_dicts for child in children.values()]

    def _take_new_stamps(self) -> None:
        self._modules = list(self._list_modules())
        self._tensor_dicts = [own for module in self._modules for own in (module._parameters, module._buffers) if own]
        self._child_dicts = [module._modules for module in self._modules if module._modules]
        stamps = self._read_stamps()
        if stamps == self._stamps:  # Another thread came first.
            return
        earlier = self._fingerprint
        self._fingerprint = None
        # Using `data` or `grad` is often only a read. On a CPU, finding out costs less than rebuilding a search.
        if self._only_touched(stamps) and all(tensor.is_cpu for tensor in self._saved_tensors()):
            self._fingerprint = self._read_fingerprint()
        if earlier is None or self._fingerprint != earlier:
            self._revision += 1
        self._stamps = stamps

    def _only_touched(self, stamps: tuple[list[Stamp], list[int]]) -> bool:
        """Whether the same tensors are at the same addresses and versions as before."""
        if self._stamps is None or stamps[1] != self._stamps[1]:
            return False
        return [stamp[:2] for stamp in stamps[0]] == [stamp[:2] for stamp in self._stamps[0]]

    def _saved_tensors(self) -> list[Tensor]:
        """Return the tensors that a checkpoint would hold, in an order that loading one keeps."""
        tensors = []
        for module in self._modules:
            named = {**module._parameters, **module._buffers}
            names = named.keys() - module._non_persistent_buffers_set - set(self._ignored)
            tensors += [named[name] for name in sorted(names)]
        return [tensor.detach() for tensor in tensors if tensor is not None and tensor.numel()]

    def _read_fingerprint(self) -> Fingerprint | None:
        tensors = self._saved_tensors()
        if any(tensor.is_meta for tensor in tensors):
            return None
        hashes = {torch.bfloat16: xxhash.xxh3_64(), torch.float16: xxhash.xxh3_64()}
        for block in itertools.chain.from_iterable(map(_blocks, tensors)):
            for dtype, running in hashes.items():
                rounded = block.to(dtype) if block.is_floating_point() else block
                running.update(rounded.cpu().contiguous().view(torch.uint8).numpy().data)
        return Fingerprint(*(running.intdigest() >> 1 for running in hashes.values()))  # Each must fit an int64.


def _blocks(tensor: Tensor) -> Iterable[Tensor]:
    """Return a tensor's size, and then its values in pieces. A sharded, packed or sparse tensor gives only its size."""
    size = torch.tensor([tensor.numel()], device="cpu")
    if type(tensor) is not Tensor or tensor.is_quantized or tensor.layout != torch.strided:
        return [size]
    return [size, *tensor.flatten().split(HASHED_AT_ONCE)]


def _ending_the_watch(attribute: Any) -> property:
    """Wrap an attribute of `Tensor`, so that using it turns a `_WatchedParameter` back into a plain one."""

    def unwatched(parameter: Tensor) -> Tensor:
        if not torch.compiler.is_compiling():  # The compiler reads attributes, and relies on types.
            parameter.__class__ = nn.Parameter
        return parameter

    def get(parameter: Tensor) -> object:
        return attribute.__get__(unwatched(parameter))

    def assign(parameter: Tensor, value: object) -> None:
        attribute.__set__(unwatched(parameter), value)

    return property(get, assign)


class _WatchedParameter(nn.Parameter):
    """A parameter that becomes a plain one again as soon as its `data` or its `grad` is used.

    A tensor's version counts its edits, except those made through `data` and by fused optimizers, which read `grad`.
    """

    watch_number = 0
    data = _ending_the_watch(Tensor.data)
    grad = _ending_the_watch(Tensor.grad)

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return nn.Parameter(*args, **kwargs)

    def detach(self) -> Tensor:
        # `nn.Parameter(tensor)` refuses a subclass whose detached form has another type.
        if not torch.compiler.is_compiling() and sys._getframe(1).f_code is nn.Parameter.__new__.__code__:
            return nn.Parameter(self.data)
        return super().detach()


def _start_watching(tensor: Tensor | None) -> bool:
    """Turn a plain parameter into a watched one. Return False for anything else, such as a sharded tensor."""
    if type(tensor) is nn.Parameter:
        vars(tensor)["watch_number"] = next(_watch_numbers)
        tensor.__class__ = _WatchedParameter
    return type(tensor) is _WatchedParameter
