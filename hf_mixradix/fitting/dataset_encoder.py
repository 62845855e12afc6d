"""Running a model's backbone over a data set."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from tqdm.auto import tqdm

from ..backbones.batch_norm import batch_norms, estimate_statistics
from ..backbones.batches import (
    Batch,
    Collator,
    Examples,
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

UNLIMITED = 2**62
MAX_SAMPLE_VALUES = 2**30
"""Feature values in a sample: 4 GiB."""
STATISTICS_BATCHES = 32


@dataclass
class DatasetEncoder:
    """Runs a model's backbone over rows. With several processes, each takes a share and all get the whole."""

    model: MixedRadixNetwork
    collator: Collator | None = None
    batch_size: int = 32
    progress: bool = True
    max_tokens: int = 2**62
    """Batches of long texts are made smaller, to stay within this many tokens."""
    ngrams: bool = True
    """Whether the features include those of any n-grams beside the backbone."""

    @torch.no_grad()
    def estimate_batch_norm(self, dataset: Any) -> None:
        """Make BatchNorm layers that training will update give, in evaluation mode, what they will give in training."""
        model = self.model
        if model.config.freeze_batch_norm or not batch_norms(model.backbone) or is_read_once(dataset):
            return
        rows = shuffled_rows(dataset, STATISTICS_BATCHES * self.batch_size)
        pending = batches(rows, self.collator or padding_collator(model), self.batch_size)
        usable = (batch for batch in pending if len(batch.rows) > 1 or is_batch(batch.rows[0]))
        with evaluating(model):
            passes = (model.examples(batch()) for batch in itertools.islice(usable, STATISTICS_BATCHES))
            estimate_statistics(model.backbone, passes)

    def features(
        self, examples: Examples, limit: int = UNLIMITED, title: str = "", size: int | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """Return `[n, hidden]` features on the CPU, and their labels if there are some. See `map`."""

        def read(batch: Batch) -> tuple[dict[str, Tensor], Tensor | None]:
            features, labels = self.model.examples(batch, self.ngrams)
            return {"features": features}, labels

        outputs, order, labels = self.map(read, examples, limit, title, size)
        features = torch.cat([output["features"] for output in outputs])
        outputs.clear()
        return features[order], labels

    @torch.no_grad()
    def map(
        self,
        read: Callable[[Batch], tuple[dict[str, Tensor], Tensor | None]],
        examples: Examples,
        limit: int = UNLIMITED,
        title: str = "",
        size: int | None = None,
    ) -> tuple[list[dict[str, Tensor]], Tensor, Tensor | None]:
        """Call `read` on batches of examples of similar length, in evaluation mode, stopping near `limit` outputs.

        Args:
            read: Returns some `[outputs, ...]` tensors on the CPU, and their labels or None. There is an output for
                each example, or for each of its positions.
            size: The number of examples, for the progress bar, if they are a stream.

        Returns:
            Each batch's tensors; the indices that put their concatenation in the examples' order, in which a batch's
            positions stay together; and the labels in that order.
        """
        rank = dist.get_rank() if dist.is_initialized() else 0
        world = dist.get_world_size() if dist.is_initialized() else 1
        size = size or row_count(examples)
        total = math.ceil(size / self.batch_size) if size else None
        pending = batches(examples, self.collator or padding_collator(self.model), self.batch_size, self.max_tokens)
        found: list[tuple[Tensor, dict[str, Tensor], Any]] = []
        count = 0
        with evaluating(self.model), tqdm(pending, title, total, disable=not self.progress or rank > 0) as progress:
            for batch in itertools.islice(progress, rank, None, world):
                tensors, labels = read(batch())
                outputs = len(next(iter(tensors.values())))
                positions = torch.tensor(batch.positions)
                found.append(
                    (positions if len(positions) == outputs else positions[:1].repeat(outputs), tensors, labels)
                )
                count += outputs * world
                if count >= limit:
                    break
        if world > 1:
            shares: list[Any] = [None] * world
            dist.all_gather_object(shares, found)
            found = list(itertools.chain(*shares))
        if not found:
            raise ValueError("the data set has no usable rows")
        order = torch.cat([positions for positions, _, _ in found]).argsort(stable=True)
        labels = None if found[0][2] is None else joined_labels([part for _, _, part in found])[order]
        return [tensors for _, tensors, _ in found], order, labels
