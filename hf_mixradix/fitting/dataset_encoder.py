"""Running a model's backbone over a data set, in one process or in several."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias, cast

import torch
import torch.distributed as dist
from torch import Tensor
from tqdm.auto import tqdm

from ..backbones.batch_norm import batch_norms, estimate_statistics
from ..backbones.batches import (
    Batch,
    Collator,
    Example,
    Examples,
    PendingBatch,
    batches,
    is_batch,
    is_read_once,
    row_count,
    shuffled_rows,
)
from ..heads.label_sets import joined_labels
from ..heads.torch_utils import evaluating
from ..models.network import MixedRadixNetwork
from .collator import padding_collator

# Chosen by hand.
BATCH_NORM_BATCHES = 32
"""BatchNorm's statistics are estimated from this many batches."""

UNLIMITED = 2**62
MAX_SAMPLE_VALUES = 2**30
"""The most feature values that are held in memory: 4 GiB in fp32."""

BatchReader: TypeAlias = Callable[[Batch], tuple[dict[str, Tensor], Tensor | None]]
"""Returns some `[outputs, ...]` tensors on the CPU, and their labels or None.

There is an output for each example, or for each of its positions.
"""


class _BatchResult(NamedTuple):
    sort_keys: Tensor
    """`[outputs]`: where each output belongs in the data set's order."""
    tensors: dict[str, Tensor]
    labels: Tensor | None


@dataclass
class DatasetEncoder:
    """Runs a model's backbone over examples. With several processes, each encodes a share and all get the whole."""

    model: MixedRadixNetwork
    collator: Collator | None = None
    batch_size: int = 32
    progress: bool = True
    ngrams: bool = True
    """Whether a hybrid model's features include those of its n-grams."""

    def features(
        self, examples: Examples, limit: int = UNLIMITED, title: str = "", size: int | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """Return `[n, hidden]` features on the CPU, and their labels if there are some. See `map`."""

        def read(batch: Batch) -> tuple[dict[str, Tensor], Tensor | None]:
            features, labels = self.model.examples(batch, self.ngrams)
            return {"features": features}, labels

        outputs, order, labels = self.map(read, examples, limit, title, size)
        features = torch.cat([output["features"] for output in outputs])
        outputs.clear()  # Reordering makes another copy, so this one is freed first.
        return features[order], labels

    @torch.no_grad()
    def map(
        self, read: BatchReader, examples: Examples, limit: int = UNLIMITED, title: str = "", size: int | None = None
    ) -> tuple[list[dict[str, Tensor]], Tensor, Tensor | None]:
        """Call `read` on batches of examples of similar length, in evaluation mode, stopping near `limit` outputs.

        Args:
            title: The progress bar's.
            size: The number of examples, for the progress bar, if they are a stream.

        Returns:
            Each batch's tensors; the indices that put their concatenation in the examples' order, in which a batch's
            positions stay together; and the labels in that order.
        """
        results = _gather(self._read_own_share(read, examples, limit, title, size))
        if not results:
            raise ValueError("the data set has no usable examples")
        order = torch.cat([result.sort_keys for result in results]).argsort(stable=True)
        labels = None
        if results[0].labels is not None:
            labels = joined_labels([cast(Tensor, result.labels) for result in results])[order]
        return [result.tensors for result in results], order, labels

    @torch.no_grad()
    def estimate_batch_norm(self, dataset: Examples) -> None:
        """Estimate the statistics of unfrozen BatchNorm layers, so that evaluation gives the features of training."""
        model = self.model
        if model.config.freeze_batch_norm or not batch_norms(model.backbone) or is_read_once(dataset):
            return
        examples = shuffled_rows(dataset, BATCH_NORM_BATCHES * self.batch_size)
        pending = self._batches(examples)
        # A single example has no variance.
        usable = (batch for batch in pending if len(batch.rows) > 1 or is_batch(batch.rows[0]))
        with evaluating(model):
            forward_passes = (model.examples(batch()) for batch in itertools.islice(usable, BATCH_NORM_BATCHES))
            estimate_statistics(model.backbone, forward_passes)

    def _batches(self, examples: Examples) -> Iterator[PendingBatch]:
        collator = padding_collator(self.model) if self.collator is None else self.collator
        return batches(cast(Iterable[Example], examples), collator, self.batch_size)

    def _read_own_share(
        self, read: BatchReader, examples: Examples, limit: int, title: str, size: int | None
    ) -> list[_BatchResult]:
        """Read the batches that fall to this process, which are dealt out in turn."""
        rank = dist.get_rank() if dist.is_initialized() else 0
        world_size = dist.get_world_size() if dist.is_initialized() else 1
        if not size:
            size = row_count(examples)
        num_batches = math.ceil(size / self.batch_size) if size else None
        pending = self._batches(examples)

        results = []
        total_outputs = 0  # An estimate, for all processes together.
        show_bar = self.progress and rank == 0
        with evaluating(self.model), tqdm(pending, title, num_batches, disable=not show_bar) as progress:
            for batch in itertools.islice(progress, rank, None, world_size):
                tensors, labels = read(batch())
                num_outputs = len(next(iter(tensors.values())))
                results.append(_BatchResult(_sort_keys(batch, num_outputs), tensors, labels))
                total_outputs += num_outputs * world_size
                if total_outputs >= limit:
                    break
        return results


def _sort_keys(batch: PendingBatch, num_outputs: int) -> Tensor:
    """Return each example's index. Outputs that are not one to an example all get the first, and so stay together."""
    indices = torch.tensor(batch.positions)
    if len(indices) == num_outputs:
        return indices
    return indices[:1].repeat(num_outputs)


def _gather(own: list[_BatchResult]) -> list[_BatchResult]:
    """Return every process's results."""
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return own
    shares: list[list[_BatchResult]] = [[] for _ in range(dist.get_world_size())]
    dist.all_gather_object(shares, own)
    return list(itertools.chain.from_iterable(shares))
