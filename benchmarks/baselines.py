"""The PyTorch peers, with the interface of our head, and the one training loop that all heads go through."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hf_mixradix import MixedRadixClassificationHead, RowAdamW
from hf_mixradix.kernels.products import linear

SCALE = 20.0


class Loss(NamedTuple):
    loss: Tensor


class Flat(nn.Module):
    """A softmax over centred, normalised features, started from class means; with `rank`, behind a projection."""

    centre: Tensor

    def __init__(self, hidden_size: int, num_labels: int, rank: int | None = None) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(hidden_size))
        self.projection = nn.Linear(hidden_size, rank, bias=False) if rank else nn.Identity()
        self.linear = nn.Linear(rank or hidden_size, num_labels)

    def state(self, features: Tensor) -> Tensor:
        return SCALE * F.normalize(self.projection(features - self.centre), dim=-1)

    @torch.no_grad()
    def place_labels(self, features: Tensor, labels: Tensor) -> None:
        def means(values: Tensor) -> Tensor:
            return F.normalize(
                values.new_zeros(self.linear.out_features, values.shape[1]).index_add_(0, labels, values)
            )

        self.centre.copy_(features.mean(0))
        if isinstance(self.projection, nn.Linear):
            centred = means(features - self.centre)
            self.projection.weight.copy_(torch.linalg.eigh(centred.T @ centred)[1][:, -self.linear.in_features :].T)
        self.linear.weight.copy_(means(self.state(features)))
        self.linear.bias.zero_()

    def forward(self, features: Tensor, labels: Tensor) -> Loss:
        return Loss(F.cross_entropy(self.linear(self.state(features)), labels))

    def topk(self, features: Tensor, k: int) -> Any:
        return self.linear(self.state(features)).log_softmax(-1).topk(k)


class Adaptive(nn.Module):
    """`nn.AdaptiveLogSoftmaxWithLoss` over labels sorted by frequency, on the same normalised features."""

    centre: Tensor
    by_frequency: Tensor
    places: Tensor

    def __init__(self, hidden_size: int, num_labels: int, divisor: float = 4.0) -> None:
        super().__init__()
        cutoffs = [max(2, num_labels // 50), num_labels // 5]
        self.softmax = nn.AdaptiveLogSoftmaxWithLoss(hidden_size, num_labels, cutoffs, divisor, head_bias=True)
        self.register_buffer("centre", torch.zeros(hidden_size))
        self.register_buffer("by_frequency", torch.arange(num_labels))
        self.register_buffer("places", torch.arange(num_labels))

    def state(self, features: Tensor) -> Tensor:
        return SCALE * F.normalize(features - self.centre, dim=-1)

    def place_labels(self, features: Tensor, labels: Tensor) -> None:
        self.centre.copy_(features.mean(0))
        self.by_frequency.copy_(labels.bincount(minlength=len(self.places)).argsort(descending=True))
        self.places.copy_(self.by_frequency.argsort())

    def forward(self, features: Tensor, labels: Tensor) -> Loss:
        return Loss(self.softmax(self.state(features), self.places[labels]).loss)

    def topk(self, features: Tensor, k: int) -> Any:
        log_probs, places = self.softmax.log_prob(self.state(features)).topk(k)
        return log_probs, self.by_frequency[places]

    def predict(self, features: Tensor) -> Tensor:
        return self.by_frequency[self.softmax.predict(self.state(features))]


class Sampled(MixedRadixClassificationHead):
    """Our head, start, products and optimizer, under a sampled softmax: the batch's labels, and others drawn evenly."""

    def __init__(self, hidden_size: int, num_labels: int, drawn: int) -> None:
        super().__init__(hidden_size, num_labels)
        self.drawn = min(drawn, num_labels // 2)

    def forward(self, features: Tensor, labels: Tensor) -> Loss:  # type: ignore[override]
        rows, drawn = self.tree.rows, torch.randint(self.num_labels, (self.drawn,), device=labels.device)
        ids, columns = torch.cat([labels, drawn]).unique(return_inverse=True)
        targets, sparse = columns[: len(labels)], rows.sparse
        # A rival stands for all the labels that were not drawn, and an example's own label only for itself.
        weights = torch.full_like(ids, math.log(self.num_labels / len(ids)), dtype=features.dtype)
        bias = rows.bias.gather(0, ids, sparse_grad=sparse) + weights
        logits = linear(self.tree.queries(features), F.embedding(ids, rows.weight, sparse=sparse), bias)
        return Loss(F.cross_entropy(logits.scatter_add(1, targets[:, None], -weights[targets, None]), targets))


def in_onednn(layer: nn.Linear) -> Callable[[Tensor], Tensor]:
    """Return the layer in oneDNN's own layout, which spares each call the rearranging that dominates small batches."""
    weight, bias = torch.ops.mkldnn._reorder_linear_weight(layer.weight.detach(), 64), layer.bias.detach()
    return lambda features: torch.ops.mkldnn._linear_pointwise.default(features, weight, bias, "none", [], "")


def fit(
    head: Any, features: Tensor, labels: Tensor, rate: float, epochs: int, batch_size: int, by_row: bool = True
) -> Any:
    """Start a head from the data, train it with a linear decay, and return it in evaluation mode."""
    head.to(features.device).place_labels(features, labels)
    ours = isinstance(head, MixedRadixClassificationHead)
    if ours and by_row:
        optimizer: torch.optim.Optimizer = RowAdamW(head, lr=rate)
    else:
        optimizer = torch.optim.AdamW(head.parameters(), rate, weight_decay=0, fused=True)
    steps = epochs * math.ceil(len(labels) / batch_size)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, steps)
    # Large dense heads train several times faster in bf16, where the hardware has it.
    fast = features.is_cuda or bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    mixed = fast and isinstance(head, Flat) and head.linear.out_features > 10_000
    for _ in range(epochs):
        for batch in torch.randperm(len(labels)).split(batch_size):
            with torch.autocast(features.device.type, torch.bfloat16, enabled=mixed):
                loss = head(features[batch], labels[batch]).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
    return head.eval()


@torch.no_grad()
def top5(head: Any, features: Tensor, **options: Any) -> tuple[Tensor, Tensor]:
    """Return `[n, 5]` probabilities and labels."""
    found = [head.topk(batch, 5, **options) for batch in features.split(256)]
    return torch.cat([best[0] for best in found]).exp(), torch.cat([best[1] for best in found])
