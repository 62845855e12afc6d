"""Running a model's backbone over a data set, or over a sample of it that has a few rows of every label."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from tqdm.auto import tqdm

from ..backbones.batches import Collator, batches, is_batch, is_stream, is_table, label_column, padded, shuffled_rows
from ..codes.clustering import rank_among_equals
from ..heads.labels import IGNORED, checked_labels
from ..heads.scorer import evaluating
from .names import NamedLabelCollator
from .network import MixedRadixNetwork

MAX_PER_LABEL = 32
USUAL_SAMPLE = 2**18
MAX_SAMPLE_VALUES = 2**30
"""Feature values in a sample: 4 GiB."""
LEAST_SCAN = 2**16


def table_labels(model: MixedRadixNetwork, dataset: Any) -> Tensor:
    """Check a table's whole label column, and return its ids: one a row, or all positions' one after another."""
    column = label_column(dataset.column_names)
    feature, own = dataset.features[column], model.config.names
    if own:  # A ClassLabel column has names of its own.
        own.check_same_ids(getattr(getattr(feature, "feature", feature), "names", ()), "the data set", "the model")
    found = [torch.zeros(0, dtype=torch.long)]
    for block in dataset.select_columns(column).with_format(None).iter(4096):
        values = block[column]
        if model.is_per_position and isinstance(values[0], list):
            values = list(itertools.chain.from_iterable(values))
        found.append(checked_labels(model.label_ids(values), [len(values)], model.head.plan.shape))
    return torch.cat(found)


def padding_collator(model: MixedRadixNetwork) -> Collator:
    """Return a collator that keeps the model's inputs, pads them on the right, and takes labels by name."""
    pad = getattr(model.config.get_text_config(), "pad_token_id", None) or 0
    return NamedLabelCollator(lambda rows: padded(rows, model.input_names, pad), model.label_ids)


@dataclass
class Sampler:
    """Runs a model's backbone over rows. With several processes, each takes a share and all get the whole."""

    model: MixedRadixNetwork
    collator: Collator | None = None
    batch_size: int = 32
    progress: bool = True
    max_tokens: int = 2**62
    """Batches of long texts are made smaller, to stay within this many tokens."""

    def labelled(self, dataset: Any) -> tuple[Tensor, Tensor, Tensor | None]:
        """Return `[n, hidden]` features and `[n]` labels, a bounded number for each label, and label counts."""
        head = self.model.head
        quota = max(2, min(MAX_PER_LABEL, USUAL_SAMPLE // head.num_labels))
        limit = min(max(LEAST_SCAN, 2 * quota * head.num_labels), MAX_SAMPLE_VALUES // head.hidden_size)
        rows: Iterable[Any]
        seen: Counter[int] = Counter()
        every = table_labels(self.model, dataset) if is_table(dataset) else None
        if every is not None and not self.model.is_per_position:
            order = torch.randperm(len(every), generator=torch.Generator().manual_seed(0))
            order = order[(rank_among_equals(every[order]) < quota) & (every[order] != IGNORED)]
            rows = dataset.select(order[:limit].sort().values.tolist())
        else:
            rows = self._within_quota(shuffled_rows(dataset, limit), quota, seen)

        features, labels = self.features(rows, limit, "Placing labels")
        if labels is None:
            raise ValueError("placing labels needs examples with a column named labels, label or label_ids")
        counts = None
        if head.plan.has_rows:
            every = every if every is not None else torch.tensor(list(seen.elements())) if seen else labels
            counts = every[every != IGNORED].bincount(minlength=head.num_labels)
        kept = labels != IGNORED
        if not head.is_trained:  # A trained head's routing is fitted to labels as often as they come.
            kept &= rank_among_equals(labels) < quota
        return (features, labels, counts) if kept.all() else (features[kept], labels[kept], counts)

    def _within_quota(self, rows: Iterable[Any], quota: int, seen: Counter[int]) -> Iterator[Any]:
        shape = self.model.head.plan.shape
        for row in rows:
            column = label_column(row) if isinstance(row, Mapping) else None
            if column is None or self.model.is_per_position or is_batch(row):
                yield row
                continue
            label = int(checked_labels(self.model.label_ids(row[column]), (), shape))
            seen[label] += 1
            if label != IGNORED and seen[label] <= quota:
                yield row

    @torch.no_grad()
    def features(self, rows: Iterable[Any], limit: int = 2**62, title: str = "") -> tuple[Tensor, Tensor | None]:
        """Return `[n, hidden]` features on the CPU, and `[n]` labels if the rows have some, stopping near `limit`.

        Rows are encoded in batches of similar length, and returned in their own order. A model that predicts at
        every position gives its positions one after another, batch by batch.
        """
        rank, world = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        total = -(-len(rows) // self.batch_size) if isinstance(rows, Sized) and not is_stream(rows) else None
        pending = batches(rows, self.collator or padding_collator(self.model), self.batch_size, self.max_tokens)
        found: list[tuple[Tensor, Tensor, Any]] = []
        count = 0
        with evaluating(self.model), tqdm(pending, title, total, disable=not self.progress or rank > 0) as progress:
            for batch in itertools.islice(progress, rank, None, world):
                features, labels = self.model.examples(batch())
                at = torch.tensor(batch.positions)
                found.append((at if len(at) == len(features) else at[:1].repeat(len(features)), features, labels))
                if (count := count + len(features) * world) >= limit:
                    break
        if world > 1:
            shares: list[Any] = [None] * world
            dist.all_gather_object(shares, found)
            found = list(itertools.chain(*shares))
        if not found:
            raise ValueError("the data set has no usable rows")
        order = torch.cat([at for at, _, _ in found]).argsort(stable=True)
        labels = None if found[0][2] is None else torch.cat([part for _, _, part in found])[order]
        features = torch.cat([part for _, part, _ in found])
        found.clear()
        return features[order], labels
