"""Moving loaded tensors off their memory-mapped files, so that overwriting a file cannot change or crash a model.

Transformers' own `disable_mmap=True` holds each file in memory twice, as bytes and as tensors.
"""

import ctypes
import mmap
from collections.abc import Iterable

import torch
from torch import Tensor, nn

COPIED_AT_ONCE = 2**24
"""Bytes. At most this many are in memory twice."""


def is_plain(tensor: object) -> bool:
    """Whether it is a dense tensor that holds its own values, and is not sharded, offloaded or packed."""
    # `isinstance` would also accept a DTensor or any other tensor subclass that is only flagged as a parameter.
    if not isinstance(tensor, Tensor) or not (type(tensor) is Tensor or issubclass(type(tensor), nn.Parameter)):
        return False
    # bitsandbytes can pack 4-bit values into a floating-point dtype, and then only `quant_state` tells.
    return tensor.layout == torch.strided and not (tensor.is_meta or hasattr(tensor, "quant_state"))


def unmap(tensors: Iterable[Tensor]) -> None:
    """Give each tensor that a loader has just mapped its own memory, in place. Those that share memory still do.

    The old memory is discarded, so pass every tensor that views it.
    """
    # Only a storage that torch did not allocate cannot be resized.
    mapped = [tensor for tensor in tensors if is_plain(tensor) and tensor.is_cpu and not _storage_is_own(tensor)]
    storages = [tensor.untyped_storage() for tensor in mapped]  # Kept, so that no address is used again meanwhile.
    copies: dict[tuple[int, int], torch.UntypedStorage] = {}
    for tensor, storage in zip(mapped, storages, strict=True):
        span = (storage.data_ptr(), storage.nbytes())
        if span not in copies:
            copies[span] = _moved(storage)
        tensor.data = tensor.new_empty(0).set_(copies[span], tensor.storage_offset(), tensor.shape, tensor.stride())


def _storage_is_own(tensor: Tensor) -> bool:
    return tensor.untyped_storage().resizable()


def _moved(storage: torch.UntypedStorage) -> torch.UntypedStorage:
    source = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)
    target = torch.empty_like(source)
    for source_part, target_part in zip(source.split(COPIED_AT_ONCE), target.split(COPIED_AT_ONCE), strict=True):
        target_part.copy_(source_part)
        _discard_pages(source_part.data_ptr(), len(source_part))
    return target.untyped_storage()


def _discard_pages(address: int, size: int) -> None:
    """Release the pages that lie wholly in a range. A mapping would keep them until the file's last tensor is gone."""
    skipped = -address % mmap.PAGESIZE
    length = (size - skipped) // mmap.PAGESIZE * mmap.PAGESIZE
    if length > 0 and hasattr(mmap, "MADV_DONTNEED"):
        ctypes.CDLL(None).madvise(ctypes.c_void_p(address + skipped), ctypes.c_size_t(length), mmap.MADV_DONTNEED)
