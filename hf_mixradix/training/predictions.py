"""What `compute_metrics` and `Trainer.predict` get when a score for every label would take too much memory."""

from collections.abc import Iterator
from types import EllipsisType
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

Selector = int | slice | list[int] | NDArray[np.int64] | NDArray[np.bool_] | EllipsisType | None
TopKPair = tuple[NDArray[np.int64], NDArray[np.float32]]


class TopKPredictions:
    """Stands in for `[examples, ..., labels]` logits that were never built. `argmax(-1)` works as on those.

    Attributes:
        top_labels: `[examples, ..., k]`, best first.
        top_log_probs: Their log-probabilities.
    """

    def __init__(self, top_labels: NDArray[np.int64], top_log_probs: NDArray[np.float32], num_labels: int) -> None:
        self.top_labels = top_labels
        self.top_log_probs = top_log_probs
        self.shape = (*top_labels.shape[:-1], num_labels)
        self.ndim = len(self.shape)

    def argmax(self, axis: int | None = None, out: None = None, keepdims: bool = False) -> NDArray[np.int64]:
        if axis not in (-1, self.ndim - 1) or out is not None:
            self._refuse()
        return self.top_labels[..., :1] if keepdims else self.top_labels[..., 0]

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Selector | tuple[Selector, ...]) -> "TopKPredictions":
        """Select examples or positions. An index that could reach the dimension of the labels is refused."""
        selectors = index if isinstance(index, tuple) else (index,)
        if any(selector is Ellipsis or selector is None for selector in selectors):
            self._refuse()
        if sum(map(_dimensions_indexed, selectors)) >= self.ndim:
            self._refuse()
        return TopKPredictions(self.top_labels[index], self.top_log_probs[index], self.shape[-1])

    def __iter__(self) -> Iterator["TopKPredictions"]:
        return (self[index] for index in range(len(self)))

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ValueError(
            f"these predictions hold each example's best {self.top_labels.shape[-1]} labels, not all {self.shape[-1]} "
            "scores. Use argmax(-1), .top_labels and .top_log_probs (eval_top_k sets how many), or reduce each "
            "batch's full logits with preprocess_logits_for_metrics"
        )

    __array__ = __neg__ = __sub__ = __gt__ = __lt__ = argsort = max = reshape = _refuse


def _dimensions_indexed(selector: Selector) -> int:
    if isinstance(selector, np.ndarray) and selector.dtype == np.bool_:
        return selector.ndim
    return 1


def as_top_k(
    gathered: TopKPair | list[TopKPair] | None, num_labels: int
) -> TopKPredictions | list[TopKPredictions] | None:
    """Wrap the `(labels, log_probs)` that the Trainer gathered: one pair, or with batches kept apart a list of them."""
    if gathered is None:
        return None
    if isinstance(gathered, list):
        return [TopKPredictions(labels, log_probs, num_labels) for labels, log_probs in gathered]
    return TopKPredictions(*gathered, num_labels)
