"""Finding damaged values among a checkpoint's tensors.

Weights may be edited, so they need only be finite. The tables that index them must also be consistent.
"""

import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from ..kernels.digit_format import ROWS_PER_START
from ..kernels.ngrams import BUCKET_SIZE, KEYS, Vocabulary
from .mapping import is_plain

Tensors: TypeAlias = Mapping[str, Tensor]

HEAD_TABLE = r"(^|\.)scorer\.(rows|routing\.\d+)\."
HEAD_BIAS = re.compile(HEAD_TABLE + "bias$")
"""A removed label's is -1e30, which is -inf in fp16."""
NEVER_NEGATIVE = re.compile(
    rf"({HEAD_TABLE}|\.table\.(rows\.)?|\.encoder\.layer\..*\.)(scale|steps)$|classifier\.label_counts$"
)
LEAST_LAST_RADIX = 2
"""The last axis of a vocabulary of digits always has one for unseen tokens, and one for rare tokens."""
COMPRESSED_KEYS = 2**32
"""A compressed n-gram table keeps its keys modulo this."""


class Damage(NamedTuple):
    name: str
    problem: str


def check_values(tensors: Tensors, file_of: Callable[[str], str], unbounded: Collection[str] = ()) -> None:
    """Raise a ValueError that names the file and the tensor, if one is damaged. Each is read once.

    Args:
        tensors: A state dict, under any prefix. Sharded, offloaded and packed tensors are skipped.
        file_of: Returns the file that a tensor came from.
        unbounded: The names of tensors that may be infinite.
    """
    readable = {name: tensor.detach() for name, tensor in tensors.items() if is_plain(tensor) and tensor.numel()}
    for name, problem in _damage(readable, unbounded):
        raise ValueError(f"{file_of(name)} is damaged: {name} {problem}; restore the file from a good copy")


def _damage(tensors: Tensors, unbounded: Collection[str]) -> Iterator[Damage]:
    """Yield what is wrong. Only the first may be asked for, since each check relies on those before it."""
    for name, tensor in tensors.items():
        if name not in unbounded:
            yield from _range_damage(name, tensor)
        elif tensor.isnan().any():
            yield Damage(name, "holds NaN")

    for prefix, vocabulary in _modules_with(Vocabulary._fields, tensors):
        yield from _vocabulary_damage(prefix, Vocabulary(*vocabulary))
    for prefix, parts in _modules_with(("spelling", "starts", "table.codes"), tensors):
        yield from _spelling_damage(prefix, *parts)
    for prefix, parts in _modules_with(("centres", "starts", "offsets", "weight"), tensors):
        yield from _digit_table_damage(prefix, *parts)
    for prefix, parts in _modules_with(("codes", "weight"), tensors):
        if re.search(HEAD_TABLE + "$", prefix):
            yield from _token_code_damage(prefix, *parts)


def _modules_with(fields: tuple[str, ...], tensors: Tensors) -> Iterator[tuple[str, list[Tensor]]]:
    """Yield the prefix of each module that has all these tensors, and the tensors."""
    for name in tensors:
        prefix = name.removesuffix(fields[0])
        if prefix != name and all(prefix + field in tensors for field in fields):
            yield prefix, [tensors[prefix + field] for field in fields]


def _range_damage(name: str, tensor: Tensor) -> Iterator[Damage]:
    never_negative = NEVER_NEGATIVE.search(name)
    can_be_nan = tensor.is_floating_point() and tensor.itemsize > 1  # Torch has no reductions for 8-bit floats.
    if not (can_be_nan or never_negative):
        return
    lowest, highest = map(float, tensor.aminmax())  # Unlike `isfinite`, this allocates nothing. It passes NaN on.
    if math.isnan(lowest):
        yield Damage(name, "holds NaN")
    if highest == math.inf or (lowest == -math.inf and not HEAD_BIAS.search(name)):
        yield Damage(name, f"holds a value that is infinite in {tensor.dtype}")
    if never_negative and lowest < 0:
        yield Damage(name, f"holds {lowest:g}, but must not be negative")


def _are_offsets(starts: Tensor, total: int, shortest: int, longest: int) -> bool:
    """Whether `[n + 1]` offsets cut `total` items into consecutive runs, each of an allowed length."""
    lengths = starts.long().diff()
    if len(lengths) == 0 or int(starts[0]) != 0 or int(starts[-1]) != total:
        return False
    return bool(lengths.min() >= shortest and lengths.max() <= longest)


def _vocabulary_damage(prefix: str, vocabulary: Vocabulary) -> Iterator[Damage]:
    codes, keys, starts, idf = vocabulary
    if not (codes.any() or keys.any() or starts.any()):  # It is not fitted yet.
        return
    is_repeated = codes.sort(dim=0).values.diff(dim=0) == 0
    if codes.is_floating_point() or codes.min() < 0 or codes.max() >= KEYS or is_repeated.any():
        yield Damage(f"{prefix}codes", "must hold a different 48-bit number for each character")
    if idf.min() <= 0:
        yield Damage(f"{prefix}idf", f"holds {float(idf.min()):g}, but must be positive")
    if not _are_offsets(starts, len(keys), 0, BUCKET_SIZE):
        yield Damage(f"{prefix}starts", f"must rise from 0 to {len(keys)}, in steps of at most {BUCKET_SIZE}")
    if not _keys_fit_buckets(keys, starts):
        yield Damage(f"{prefix}keys", f"does not match the buckets of {prefix}starts")


def _keys_fit_buckets(keys: Tensor, starts: Tensor) -> bool:
    """Whether each key is in the bucket where a lookup seeks it, as far as its stored bits can tell."""
    buckets = torch.repeat_interleave(starts.long().diff())
    num_buckets = len(starts) - 1
    num_repeats = int((keys[1:] == keys[:-1]).sum())
    if keys.dtype == torch.int32:
        modulus = math.gcd(num_buckets, COMPRESSED_KEYS)
        # A few neighbours may agree in the bits that are kept.
        return num_repeats <= len(keys) // 100 and torch.equal(keys.long() % modulus, buckets % modulus)
    in_range = keys.dtype == torch.int64 and bool(keys.min() >= 0 and keys.max() < KEYS)
    return in_range and num_repeats == 0 and torch.equal(keys % num_buckets, buckets)


def _spelling_damage(prefix: str, spelling: Tensor, starts: Tensor, codes: Tensor) -> Iterator[Damage]:
    if not codes.any():  # It is not fitted yet.
        return
    if spelling.min() < 0 or spelling.max() >= len(codes) or not spelling.any():
        yield Damage(f"{prefix}spelling", f"must hold character ids below {len(codes)}, and not only padding")
    if not _are_offsets(starts, len(spelling), 0, len(spelling)):
        yield Damage(f"{prefix}starts", f"must rise from 0 to {len(spelling)}")


def _token_code_damage(prefix: str, codes: Tensor, weight: Tensor) -> Iterator[Damage]:
    """A vocabulary has a row for each digit of its shared axes, which have one radix, and of its last axis."""
    shared = codes[:, :-2]
    last = codes[:, -2].int() + 256 * codes[:, -1].int()
    rows_needed = shared.shape[1] * (int(shared.max()) + 1) + max(int(last.max()) + 1, LEAST_LAST_RADIX)
    if codes.dtype != torch.uint8 or rows_needed > len(weight):
        yield Damage(
            f"{prefix}codes", f"must hold only digits that have one of the {len(weight)} rows of {prefix}weight"
        )


def _digit_table_damage(
    prefix: str, centroids: Tensor, starts: Tensor, offsets: Tensor, digits: Tensor
) -> Iterator[Damage]:
    first_stages = starts.repeat_interleave(ROWS_PER_START)[: len(offsets)] + offsets
    if not _are_offsets(first_stages, len(digits), 1, len(centroids)):
        problem = f"and {prefix}offsets must give each row 1 to {len(centroids)} of the {len(digits)} stages, in order"
        yield Damage(f"{prefix}starts", problem)
