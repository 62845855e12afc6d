"""The PyTorch peers, with the interface of our head, and the one training loop that all heads go through."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hf_mixradix import MixedRadixClassificationHead, RowAdamW
from hf_mixradix.heads.state import IndexState
from hf_mixradix.kernels.products import linear

FEATURE_NORM = 20.0
"""The length that features are scaled to, as in our head."""
BF16_ABOVE_LABELS = 10_000
PREDICTION_BATCH_SIZE = 256


class Loss(NamedTuple):
    loss: Tensor


def class_directions(features: Tensor, labels: Tensor, num_labels: int) -> Tensor:
    """Return each label's mean feature vector at length 1, `[num_labels, width]`."""
    sums = features.new_zeros(num_labels, features.shape[1]).index_add_(0, labels, features)
    return F.normalize(sums)


class Flat(nn.Module):
    """A softmax over centred, normalised features, initialised from class means; with `rank`, behind a projection."""

    centre: Tensor

    def __init__(self, hidden_size: int, num_labels: int, rank: int | None = None) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(hidden_size))
        self.projection = nn.Identity() if rank is None else nn.Linear(hidden_size, rank, bias=False)
        self.linear = nn.Linear(hidden_size if rank is None else rank, num_labels)

    def queries(self, features: Tensor) -> Tensor:
        return FEATURE_NORM * F.normalize(self.projection(features - self.centre), dim=-1)

    @torch.no_grad()
    def place_labels(self, features: Tensor, labels: Tensor) -> None:
        num_labels, width = self.linear.weight.shape
        self.centre.copy_(features.mean(0))
        if isinstance(self.projection, nn.Linear):
            means = class_directions(features - self.centre, labels, num_labels)
            principal_axes = torch.linalg.eigh(means.T @ means).eigenvectors[:, -width:]
            self.projection.weight.copy_(principal_axes.T)
        self.linear.weight.copy_(class_directions(self.queries(features), labels, num_labels))
        self.linear.bias.zero_()

    def forward(self, features: Tensor, labels: Tensor) -> Loss:
        return Loss(F.cross_entropy(self.linear(self.queries(features)), labels))

    def topk(self, features: Tensor, k: int) -> tuple[Tensor, Tensor]:
        return self.linear(self.queries(features)).log_softmax(-1).topk(k)


class Adaptive(nn.Module):
    """`nn.AdaptiveLogSoftmaxWithLoss` over labels sorted by frequency, on the same normalised features."""

    centre: Tensor
    by_frequency: Tensor
    """The labels, commonest first."""
    places: Tensor
    """Each label's index in `by_frequency`."""

    def __init__(self, hidden_size: int, num_labels: int, divisor: float = 4.0) -> None:
        super().__init__()
        cutoffs = [max(2, num_labels // 50), num_labels // 5]
        self.softmax = nn.AdaptiveLogSoftmaxWithLoss(hidden_size, num_labels, cutoffs, divisor, head_bias=True)
        self.register_buffer("centre", torch.zeros(hidden_size))
        self.register_buffer("by_frequency", torch.arange(num_labels))
        self.register_buffer("places", torch.arange(num_labels))

    def queries(self, features: Tensor) -> Tensor:
        return FEATURE_NORM * F.normalize(features - self.centre, dim=-1)

    def place_labels(self, features: Tensor, labels: Tensor) -> None:
        self.centre.copy_(features.mean(0))
        self.by_frequency.copy_(labels.bincount(minlength=len(self.places)).argsort(descending=True))
        self.places.copy_(self.by_frequency.argsort())

    def forward(self, features: Tensor, labels: Tensor) -> Loss:
        return Loss(self.softmax(self.queries(features), self.places[labels]).loss)

    def topk(self, features: Tensor, k: int) -> tuple[Tensor, Tensor]:
        log_probs, places = self.softmax.log_prob(self.queries(features)).topk(k)
        return log_probs, self.by_frequency[places]


class Sampled(MixedRadixClassificationHead):
    """Our head under a sampled softmax, which scores the batch's labels and `negatives` others drawn uniformly."""

    def __init__(self, hidden_size: int, num_labels: int, negatives: int) -> None:
        super().__init__(hidden_size, num_labels)
        self.negatives = min(negatives, num_labels // 2)

    def forward(self, features: Tensor, labels: Tensor) -> Loss:
        rows = self.tree.rows
        negatives = torch.randint(self.num_labels, (self.negatives,), device=labels.device)
        scored, columns = torch.cat([labels, negatives]).unique(return_inverse=True)
        targets = columns[: len(labels)]
        # A negative stands for all the labels that were not drawn, and an example's own label only for itself.
        log_weights = torch.full_like(scored, math.log(self.num_labels / len(scored)), dtype=features.dtype)
        weight = F.embedding(scored, rows.weight, sparse=rows.sparse)
        bias = rows.bias.gather(0, scored, sparse_grad=rows.sparse) + log_weights
        logits = linear(self.tree.queries(features), weight, bias)
        logits = logits.scatter_add(1, targets[:, None], -log_weights[targets, None])
        return Loss(F.cross_entropy(logits, targets))


def skip_placement(head: MixedRadixClassificationHead) -> None:
    """Let a head train with its labels where they are. A step costs the same under any placement."""
    head.scorer.state.declare(IndexState.FRESH, is_trained=True)


def in_onednn(layer: nn.Linear) -> Callable[[Tensor], Tensor]:
    """Return the layer in oneDNN's own layout, which spares each call the rearranging that dominates small batches."""
    weight = torch.ops.mkldnn._reorder_linear_weight(layer.weight.detach(), 64)
    bias = layer.bias.detach()
    return lambda features: torch.ops.mkldnn._linear_pointwise.default(features, weight, bias, "none", [], "")


def train_head(
    head: nn.Module, features: Tensor, labels: Tensor, rate: float, epochs: int, batch_size: int, by_row: bool = True
) -> int:
    """Train a placed head with a linear decay, leave it in evaluation mode, and return the number of steps.

    Args:
        by_row: Whether our head gets `RowAdamW`. The peers always get AdamW.
    """
    if by_row and isinstance(head, MixedRadixClassificationHead):
        optimizer = RowAdamW(head, lr=rate)
    else:
        optimizer = torch.optim.AdamW(head.parameters(), rate, weight_decay=0, fused=True)
    steps = epochs * math.ceil(len(labels) / batch_size)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, steps)
    # Large dense heads train several times faster in bf16, where the hardware has it.
    has_bf16 = features.is_cuda or bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    use_bf16 = has_bf16 and isinstance(head, Flat) and head.linear.out_features > BF16_ABOVE_LABELS
    for _ in range(epochs):
        for batch in torch.randperm(len(labels)).split(batch_size):
            with torch.autocast(features.device.type, torch.bfloat16, enabled=use_bf16):
                loss = head(features[batch], labels[batch]).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
    head.eval()
    return steps


@torch.no_grad()
def top5(head: nn.Module, features: Tensor, **options: bool) -> tuple[Tensor, Tensor]:
    """Return `[n, 5]` probabilities and labels."""
    found = [head.topk(batch, 5, **options) for batch in features.split(PREDICTION_BATCH_SIZE)]
    log_probs = torch.cat([best[0] for best in found])
    labels = torch.cat([best[1] for best in found])
    return log_probs.exp(), labels


def probability_error(searched: tuple[Tensor, Tensor], exact: tuple[Tensor, Tensor]) -> float:
    """Return the mean distance of the top label's probability from its exact one, given two results of `top5`."""
    probabilities, labels = searched
    exact_probabilities, exact_labels = exact
    of_top_label = torch.where(exact_labels == labels[:, :1], exact_probabilities, 0).sum(1)
    return float((probabilities[:, 0] - of_top_label).abs().mean())
