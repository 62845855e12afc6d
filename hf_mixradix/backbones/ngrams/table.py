"""The n-gram embedding table: a hashed vocabulary of n-grams, and a trainable row for each."""

import functools
import weakref
from types import ModuleType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...codes.clustering import rank_among_equals
from ...heads.torch_utils import broadcast_tensors
from ...kernels import ngrams
from ...kernels.devices import row_kernels
from ...kernels.reference import query_gradients, sparse_rows, weighted_sums

# Saved models depend on these.
INIT_STD = 0.02
"""The standard deviation of a new table's weights. The output is divided by it, so that it starts at unit scale."""
BUCKETS_PER_ROW = 2
"""The size of the vocabulary's hash table, relative to the number of n-grams."""


def hash_table_order(keys: Tensor, buckets_per_key: int) -> tuple[Tensor, Tensor]:
    """Lay out `[n]` n-gram keys as a hash table, in which a key's bucket is its remainder by the number of buckets.

    A lookup reads at most `BUCKET_SIZE` keys of a bucket, so any further ones are dropped. That is very rare.

    Returns:
        The `[kept]` indices of the keys, sorted by bucket, and the `[buckets + 1]` position where each bucket starts.
    """
    kept = torch.arange(len(keys), device=keys.device)
    while True:
        num_buckets = buckets_per_key * len(kept)
        buckets = keys[kept] % num_buckets
        has_room = rank_among_equals(buckets) < ngrams.BUCKET_SIZE
        if has_room.all():
            break
        kept = kept[has_room]  # This changes the number of buckets, so every key moves.
    sorted_buckets, order = buckets.sort(stable=True)
    starts = torch.searchsorted(sorted_buckets, torch.arange(num_buckets + 1, device=keys.device))
    return kept[order], starts


class Occurrences(NamedTuple):
    """A batch's n-grams without the padding, which one long text can make nearly all of the batch."""

    rows: Tensor
    """The distinct rows of the table, sorted."""
    places: Tensor
    """`[occurrences]`: the index of each one's row in `rows`."""
    examples: Tensor
    """`[occurrences]`: the text that each is in."""
    weights: Tensor
    """`[occurrences]`."""

    @classmethod
    def of(cls, rows: Tensor, weights: Tensor, num_rows: int) -> "Occurrences":
        """Unpad `[batch, ngrams]` row indices and weights. This waits for the device."""
        used_rows = rows.flatten().long()
        if rows.is_meta:  # There are no values to read, so the sizes are the largest possible.
            slots = torch.empty_like(used_rows)
            distinct_rows = used_rows.new_empty(min(num_rows, len(slots)))
            places = torch.empty_like(slots)
        else:
            is_kept = used_rows >= 0
            is_kept[:1] = True  # A gradient needs at least one row. If this is padding, its weight is 0.
            slots = is_kept.nonzero()[:, 0]
            distinct_rows, places = used_rows[slots].clamp_min(0).unique(return_inverse=True)
        return cls(distinct_rows, places, slots // rows.shape[1], weights.flatten()[slots])


class NgramTable(nn.Module):
    """An embedding bag over a text's n-grams, weighted by inverse document frequency (IDF).

    An untrained table is a random projection of the text's TF-IDF vector, so similar texts start close together.
    The four buffers are the fields of `kernels.ngrams.Vocabulary`, which describes them.
    """

    codes: Tensor
    keys: Tensor
    starts: Tensor
    idf: Tensor
    digit_sizes: list[int] | None = None
    """A compressed table's `DigitRows.sizes`."""

    def __init__(self, num_characters: int, num_ngrams: int, width: int) -> None:
        super().__init__()
        codes_per_character = ngrams.LONGEST + ngrams.WORD_PLACES
        self.register_buffer("codes", torch.zeros(num_characters, codes_per_character, dtype=torch.long))
        self.register_buffer("keys", torch.zeros(num_ngrams, dtype=torch.long))
        self.register_buffer("starts", torch.zeros(BUCKETS_PER_ROW * num_ngrams + 1, dtype=torch.int32))
        self.register_buffer("idf", torch.ones(num_ngrams))
        self.weight = nn.Parameter(torch.empty(num_ngrams, width))
        self.sparse = False
        """Whether the gradient is a sparse tensor."""

    @property
    def vocabulary(self) -> ngrams.Vocabulary:
        return ngrams.Vocabulary(self.codes, self.keys, self.starts, self.idf)

    def broadcast(self) -> None:
        """Give every process the first one's table, since each was initialised with its own random weights."""
        broadcast_tensors(self)

    def forward(self, ids: Tensor, dropout: float) -> Tensor:
        """Return `[batch, width]` features.

        Args:
            ids: `[batch, length]` character ids.
            dropout: The share of each text's n-grams to leave out in training.
        """
        use_cpu_kernels = ids.is_cpu and not torch.compiler.is_compiling()
        if use_cpu_kernels:
            highest_id = ids.numpy().max(initial=0)
            # `_buffers` avoids `nn.Module.__getattr__`, which is slow next to the few microseconds that a text takes.
            if highest_id >= len(self._buffers["codes"]):  # type: ignore[arg-type]
                raise ValueError(
                    f"input_ids holds {highest_id}, but this model knows {len(self.codes)} characters; "
                    "use the tokenizer that was made with it"
                )
            if not self.training and not torch.is_grad_enabled():
                arguments = self._fused_kernel_arguments()
                if arguments is not None:
                    return _cpu_kernels().row_sums(ids.long().contiguous().numpy(), 1 / INIT_STD, *arguments)

        kernels = _cpu_kernels() if use_cpu_kernels else ngrams
        rows, weights = kernels.weighted_rows(ids, self.vocabulary)
        if self.training and dropout:
            kept = torch.rand_like(weights) >= dropout
            rows = rows.where(kept, -1)
            weights = weights * kept / (1 - dropout)
        return self._weighted_sum(rows, weights / INIT_STD)

    def _weighted_sum(self, rows: Tensor, weights: Tensor) -> Tensor:
        """Return `[batch, width]` for `[batch, ngrams]` row indices and weights. Padding has index -1 and weight 0."""
        weights = weights.to(self.weight.dtype)
        if torch.compiler.is_exporting():  # ONNX has no embedding bag.
            embeddings = F.embedding(rows.clamp_min(0), self.weight)
            return torch.bmm(weights.unsqueeze(1), embeddings).squeeze(1)
        if torch.compiler.is_compiling():
            return query_gradients(self.weight, rows, weights)
        return _WeightedSum.apply(self.weight, rows, weights, self.sparse)

    def _fused_kernel_arguments(self) -> list[object] | None:
        """Return the table as the CPU's `row_sums` takes it, or None if that kernel cannot read this table.

        The arguments are NumPy views, which are cached because making them takes longer than encoding a text.
        """
        tensors = self._weight_tensors()
        if tensors is None:
            return None
        tensors += self._buffers.values()  # type: ignore[arg-type]
        # A cached view keeps its memory alive, so no other tensor can come to have the same address.
        addresses = [tensor.data_ptr() for tensor in tensors]
        cached = _cached_views.get(self)
        if cached is not None and cached[0] == addresses:
            return cached[1]
        arguments = [*self._weight_views(), *map(_cpu_kernels().view, self.vocabulary)]
        _cached_views[self] = (addresses, arguments)
        return arguments

    def _weight_tensors(self) -> list[Tensor] | None:
        """Return the tensors that hold the rows, or None unless those are ordinary fp32 tensors."""
        weight = self._parameters.get("weight")
        # `isinstance` would also accept a DTensor or any other tensor subclass that is only flagged as a parameter.
        if weight is not None and issubclass(type(weight), nn.Parameter) and weight.dtype == torch.float32:
            return [weight]
        return None

    def _weight_views(self) -> list[object]:
        """Return the width, a view of the rows, and a view of their scales."""
        no_scales = torch.empty(0, 1).numpy()
        return [self.weight.shape[1], _cpu_kernels().view(self.weight), no_scales]


_cached_views: weakref.WeakKeyDictionary[NgramTable, tuple[list[int], list[object]]] = weakref.WeakKeyDictionary()
"""For each table, the addresses of its tensors and the kernel arguments that view them."""


@functools.cache
def _cpu_kernels() -> ModuleType:
    from ...kernels.cpu import ngrams as cpu_ngrams  # Numba takes a while to import.

    return cpu_ngrams


class _WeightedSum(torch.autograd.Function):
    """A weighted sum of table rows. It is the transpose of scoring chosen labels, so it reuses that one's kernels."""

    @staticmethod
    def forward(ctx: Any, table: Tensor, rows: Tensor, weights: Tensor, sparse: bool) -> Tensor:
        ctx.save_for_backward(rows, weights)
        ctx.num_rows = len(table)
        ctx.sparse = sparse
        ctx.kernels = row_kernels(table)
        if table.is_mps:  # It has no embedding bag, so it would gather a row for each padded slot.
            found = Occurrences.of(rows, weights, len(table))
            return weighted_sums(table, found.rows[found.places], found.weights, found.examples, len(rows))
        return ctx.kernels.query_gradients(table.detach(), rows, weights)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, weights = ctx.saved_tensors
        grad = grad.to(weights.dtype)
        if rows.is_cpu:  # Its kernels already sum each row's terms as they go.
            table_grad, _ = ctx.kernels.row_gradients(grad, rows.long().clamp_min(0), weights, ctx.num_rows, ctx.sparse)
            return table_grad, None, None, None

        found = Occurrences.of(rows, weights, ctx.num_rows)
        if ctx.sparse:
            values = weighted_sums(grad, found.examples, found.weights, found.places, len(found.rows))
            table_grad = sparse_rows(found.rows, values, ctx.num_rows)
        else:
            table_grad = weighted_sums(grad, found.examples, found.weights, found.rows[found.places], ctx.num_rows)
        return table_grad, None, None, None
