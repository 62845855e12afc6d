"""Examples that a backbone has read once, and that can be turned into features again after the head's side changes."""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
import xxhash
from torch import Tensor

from ..backbones.batches import Batch, Collator, Examples, shuffled_rows
from ..backbones.ngrams.model import NgramModel
from ..heads.label_sets import joined_labels
from ..heads.labels import IGNORED
from ..heads.torch_utils import evaluating
from ..kernels.ngrams import SPACE
from ..models.network import MixedRadixNetwork
from .dataset_encoder import UNLIMITED, DatasetEncoder
from .dataset_labels import check_class_names
from .repeats import distinct_share

TOKEN_INPUTS = ("input_ids", "attention_mask")


@dataclass(frozen=True, eq=False)
class EncodedExamples:
    """Holds, on the CPU, a backbone's pooled features and the tokens, from which n-grams are quickly found again."""

    batches: list[dict[str, Tensor]]
    """Each is an argument of `model.encode`."""
    positions: list[Tensor]
    """For each batch, its examples' indices."""
    labels: Tensor | None
    """`[n, most]`, padded with -100. An id from `num_labels` up stands for a label that the model lacks."""
    hashes: Tensor
    """`[n]`, of their inputs. A model that labels each position has zeros."""
    independence: float
    """The share of them that a promise counts as independent draws: an input counts once, however often it comes."""

    @classmethod
    def of(
        cls,
        model: MixedRadixNetwork,
        dataset: Examples,
        collator: Collator | None = None,
        batch_size: int = 32,
        *,
        sample: int | None = None,
        limit: int = UNLIMITED,
        progress: bool = False,
    ) -> "EncodedExamples":
        """Run the backbone over a data set, in order. With several processes, call it on all of them.

        Args:
            sample: Draw this many examples at random instead.
            limit: Stop near this many features. A model that labels each position has one for each.
        """
        check_class_names(model, dataset)
        if sample is not None:
            dataset = shuffled_rows(dataset, sample)
        encoder = DatasetEncoder(model, collator, batch_size, progress)
        batches, order, labels = encoder.map(lambda batch: _read(model, batch), dataset, limit, "Encoding")
        hashes = torch.cat([batch.pop("hashes") for batch in batches])[order]
        positions = order.argsort().split([len(next(iter(batch.values()))) for batch in batches])
        columns = None if labels is None else _as_columns(labels)
        return cls(batches, list(positions), columns, hashes, distinct_share(hashes.numpy()))

    def __len__(self) -> int:
        return sum(map(len, self.positions))

    @property
    def has_tokens(self) -> bool:
        return all("input_ids" in batch for batch in self.batches)

    def required_labels(self, argument: str) -> Tensor:
        """Return the labels, or raise a ValueError that names the `argument` which the examples came from."""
        if self.labels is None:
            raise ValueError(f"{argument} needs a column named labels, label or label_ids")
        return self.labels

    def with_labels(self, labels: Tensor) -> "EncodedExamples":
        """Return these examples with `[n]` or `[n, most]` label ids."""
        if len(labels) != len(self):
            raise ValueError(f"there are {len(self):,} examples and {len(labels):,} labels; give one each")
        return replace(self, labels=_as_columns(labels))

    def select(self, kept: Tensor) -> "EncodedExamples":
        """Return the examples at which an `[n]` mask is true."""
        new_indices = kept.cumsum(0) - 1
        batches = []
        positions = []
        for batch, indices in zip(self.batches, self.positions, strict=True):
            if kept[indices].any():
                batches.append({name: values[kept[indices]] for name, values in batch.items()})
                positions.append(new_indices[indices[kept[indices]]])
        labels = None if self.labels is None else self.labels[kept]
        return replace(self, batches=batches, positions=positions, labels=labels, hashes=self.hashes[kept])

    def sample(self, kept: Tensor) -> "EncodedExamples":
        """Do `select`, and count the independent draws among those that are left."""
        if kept.all():
            return self
        selected = self.select(kept)
        gain = distinct_share(selected.hashes.numpy()) / distinct_share(self.hashes.numpy())
        return replace(selected, independence=min(1.0, gain * self.independence))

    def followed_by(self, other: "EncodedExamples") -> "EncodedExamples":
        """Return these labelled examples, and then the other's."""
        labels = joined_labels([self.required_labels("the first part"), other.required_labels("the second part")])
        positions = self.positions + [indices + len(self) for indices in other.positions]
        hashes = torch.cat([self.hashes, other.hashes])
        independence = (self.independence * len(self) + other.independence * len(other)) / len(hashes)
        return EncodedExamples(self.batches + other.batches, positions, labels, hashes, independence)

    @torch.no_grad()
    def features(self, model: MixedRadixNetwork) -> Tensor:
        """Return the `[n, hidden]` inputs of a model's head, on the CPU. The model must share the backbone."""
        if not self.batches:
            return torch.zeros(0, model.head.hidden_size)
        with evaluating(model):
            features = [model.encode(model.backbone_inputs(batch))[0].cpu() for batch in self.batches]
        return torch.cat(features)[torch.cat(self.positions).argsort()]


def _read(model: MixedRadixNetwork, batch: Batch) -> tuple[dict[str, Tensor], Tensor | None]:
    features, labels = model.examples(batch, ngrams=False)
    if model.is_per_position:
        return {"features": features, "hashes": torch.zeros(len(features), dtype=torch.long)}, labels
    tensors = {"hashes": _input_hashes(model, batch, features)}
    if "input_ids" in batch:
        tensors |= {name: torch.as_tensor(batch[name]).cpu() for name in TOKEN_INPUTS if name in batch}
    if not isinstance(model.backbone, NgramModel) or "features" in batch:
        tensors["features"] = features
    return tensors, labels


def _input_hashes(model: MixedRadixNetwork, batch: Batch, features: Tensor) -> Tensor:
    """Return `[n]` hashes of the examples' tokens, pixels or samples, whatever their padding; or of their features."""
    values = torch.as_tensor(batch.get(model.main_input_name, features)).cpu()
    if len(values) != len(features):  # Some backbones take all the images' patches as one sequence.
        values = features
    is_content = values != 0
    if isinstance(model.backbone, NgramModel):
        is_content &= values != SPACE
    if "attention_mask" in batch:
        mask = torch.as_tensor(batch["attention_mask"]).cpu()
        if mask.shape == values.shape:
            is_content &= mask.bool()
    pairs = zip(values.float().numpy(), is_content.numpy(), strict=True)
    return torch.tensor([xxhash.xxh3_64_intdigest(own[kept].data) >> 1 for own, kept in pairs])  # Each fits an int64.


def _as_columns(labels: Tensor) -> Tensor:
    if labels.ndim == 1:
        return labels[:, None]
    return F.pad(labels, (0, 1), value=IGNORED) if labels.shape[1] == 0 else labels
