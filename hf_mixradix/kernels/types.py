"""What a tree hands to its search kernels, and what it gets back."""

from typing import Any, NamedTuple, Protocol

from torch import Tensor


class Rows(Protocol):
    """A table with a row and a bias for each label."""

    @property
    def bias(self) -> Tensor: ...

    def read(self, ids: Tensor | slice) -> Tensor: ...


class Digits(NamedTuple):
    """Rows compressed by residual product quantisation, as `cpu.digit_fitting` explains."""

    digits: Tensor
    """uint8 `[all rows' stages, subspaces]`: the index of a centroid."""
    starts: Tensor
    """`[rows // 16 + 1]`."""
    offsets: Tensor
    """uint8 `[rows + 1]`. Row r's first stage is at `starts[r // 16] + offsets[r]` in `digits`."""
    centroids: Tensor
    """int8 `[stages, subspaces, 256, 16]`: the centroids."""
    centroid_scales: Tensor
    """`[stages, subspaces]`: the centroids' scales."""


class Weights(NamedTuple):
    """A tree's own tensors, from which a kernel computes exact logits. One that the tree lacks has length 0."""

    centre: Tensor
    """`[hidden]`: the mean of the features."""
    projection: Tensor
    """`[width, hidden]`."""
    rows: Any
    """`[labels, width]`; on a CPU it may also be `Digits`."""
    scales: Tensor
    """`[labels, 1]`, for quantised or compressed rows."""
    bias: Tensor
    """`[labels]`."""


class SearchResult(NamedTuple):
    """What a kernel's `search` returns."""

    log_probs: Tensor
    """`[n, k]`, best first."""
    labels: Tensor
    """`[n, k]`."""
    normalisers: Tensor
    """`[n]`: the logsumexp of the logits."""
    unmasked_normalisers: Tensor | None = None
    """`[n]`, if they were asked for: the same with the labels that a mask forbids."""
    unfinished: Tensor | None = None
    """The examples, if any, that need exact scoring: those that are not finite, or for which it is cheaper."""
    saw_edit: bool = False
    """Whether a row that was read differs from the one that the kernel was built from."""
