"""Teaching a trained tree some corrected examples, without its training set and without forgetting that.

Only the rows of each example's likeliest labels move. So that those labels keep their own inputs, each is rehearsed:
a query is made up that points roughly along its row, and the tree is held to what it said of that query before.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...kernels.reference import NO_LABEL, SCALE
from .odds import Odds
from .tree import Tree

RIVALS = 32
ENOUGH = 0.3
"""A right label whose loss is lower is pushed no further, since that would only cost its rivals their own inputs."""
REHEARSED = 6
"""For each example, its first rivals."""
REHEARSAL_WEIGHT = 3.0
LIKENESS = 0.4
"""A made-up query's cosine with its label's direction; the rest is noise. A new input's is a little higher."""
FAMILY_SHARE = 0.7
"""A row holds what sets its label apart, so that direction also gets this much of what the rivals share."""
BATCH, EPOCHS, LEAST_STEPS = 256, 6, 60
RATE = 0.015
"""As a share of a typical row's length."""


class Shortlists(NamedTuple):
    """Each example's right labels, and then its likeliest wrong ones."""

    ids: Tensor
    """`[n, most + rivals]`, with -1 for none."""
    most: int
    odds: Odds | None
    """A multi-label tree's."""

    @classmethod
    def of(cls, tree: Tree, features: Tensor, labels: Tensor) -> "Shortlists":
        rivals = tree.best(features, min(RIVALS, tree.plan.num_labels)).labels
        rivals = rivals.masked_fill((rivals[:, :, None] == labels[:, None]).any(2) | ~tree.live[rivals], -1)
        return cls(torch.cat([labels.clamp_min(-1), rivals], 1), labels.shape[1], getattr(tree, "odds", None))

    def missed(self, logits: Tensor, examples: Tensor | slice = slice(None)) -> Tensor:
        """Return the summed loss of some examples' logits. Of several labels, each must also be on its side of 0.5."""
        real = self.ids[examples] >= 0
        right, wrong = logits[:, : self.most], logits[:, self.most :]
        losses = F.softplus(wrong.logsumexp(1, keepdim=True) - right)[real[:, : self.most]]
        if self.odds is not None:
            odds = self.odds(logits.log_softmax(1), logits.logsumexp(1))
            losses = torch.cat([losses, F.softplus(torch.cat([-odds[:, : self.most], odds[:, self.most :]], 1))[real]])
        return losses[losses > ENOUGH].sum()

    def loss(self, tree: Tree, queries: Tensor) -> Tensor:
        """Return `missed` for the tree's present rows, which get no gradient."""
        rows, bias = tree.rows.weight.detach()[self.ids].float(), tree.rows.bias.detach()[self.ids].float()
        return self.missed(((rows @ queries[:, :, None])[..., 0] + bias).masked_fill(self.ids < 0, NO_LABEL))


def learn_corrections(tree: Tree, features: Tensor, labels: Tensor, is_new: Tensor, only_new: bool) -> None:
    """Move a tree's rows towards `[n, hidden]` features and their `[n, most]` padded labels.

    Args:
        is_new: `[labels]`, true for those that these examples alone describe, and that need no rehearsal.
        only_new: Whether the others' rows stay as they are.
    """
    listed = (shortlists := Shortlists.of(tree, features, labels)).ids
    ids, places = listed.clamp_min(0).unique(return_inverse=True)
    rows, bias = tree.rows.weight[ids].float(), tree.rows.bias[ids].float()[places].masked_fill(listed < 0, NO_LABEL)
    directions, old = F.normalize(rows - tree.rows.weight.float().mean(0)), (listed >= 0) & ~is_new[listed]
    queries = F.normalize(tree.queries(features).float())
    generator = torch.Generator().manual_seed(0)

    def blurred(vectors: Tensor, likeness: float) -> Tensor:
        noise = F.normalize(torch.randn(vectors.shape, generator=generator), dim=-1).to(vectors)
        return SCALE * F.normalize(likeness * F.normalize(vectors, dim=-1) + (1 - likeness**2) ** 0.5 * noise, dim=-1)

    def loss(batch: Tensor) -> Tensor:
        own, is_old = places[batch], old[batch]
        first = is_old.float().argsort(dim=1, descending=True, stable=True)[:, :REHEARSED]
        counted = is_old.gather(1, first)
        near = directions[own.gather(1, first)] * counted[..., None]
        made_up = blurred(near + FAMILY_SHARE * F.normalize(near.sum(1))[:, None], LIKENESS)
        asked = torch.cat([blurred(queries[batch, None], 0.5**0.5), made_up], 1)
        before = asked @ rows[own].mT + bias[batch, None]
        after = before + asked @ (F.embedding(own, change) * ~(is_old & only_new)[..., None]).mT
        kept = before[:, 1:].masked_fill(~is_old[:, None], NO_LABEL).softmax(2) * counted[..., None]
        forgotten = -(kept * after[:, 1:].log_softmax(2)).sum()
        return (shortlists.missed(after[:, 0], batch) + REHEARSAL_WEIGHT * forgotten) / len(batch)

    change = torch.zeros_like(rows, requires_grad=True)
    steps = max(LEAST_STEPS, EPOCHS * math.ceil(len(queries) / BATCH))
    optimizer = torch.optim.Adam([change], RATE * tree.typical_length / rows.shape[1] ** 0.5, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, steps)
    order = torch.randperm(len(queries), generator=generator).to(queries.device)
    with torch.enable_grad():
        for step in range(steps):
            optimizer.zero_grad()
            loss(order[(step * BATCH + torch.arange(BATCH, device=order.device)) % len(order)]).backward(
                inputs=[change]
            )
            optimizer.step()
            schedule.step()
    tree.rows.weight.index_add_(0, ids, change.detach().to(tree.rows.weight))
