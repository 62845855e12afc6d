"""Putting the labels' texts into a trained tree's rows, so that predicting with them costs nothing.

Here a label's *text* is its text's query, scaled to length 1. A label is *unseen* if it had no example.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...kernels.reference import NO_LABEL, chosen_logits, exact_topk
from .rescaling import minimum
from .table import Table

UNCHANGED = (1.0, 0.0, 0.0, 0.0, 0.0)
FEW_EXAMPLES = (0.3, 0.6, 0.0, 0.0, 0.25)
"""What a row keeps of itself, and what it takes of its text; how much more of each if its label has one example, which
falls with the root of the count; and what its bias takes of its log count."""
HALFWAY = 8
"""With this many examples a label, the default lies halfway between those two."""
UNSEEN = (0.1, 1.4)
"""The default extra length and bias of an unseen label's row."""
LISTED = 48
RIDGE = 1.0
LEAST_UNSEEN = 20
"""Fewer held-out examples of unseen labels cannot say how likely those are."""
UNSEEN_ROWS = 0.06
"""Without them, unseen labels may come first for this share of the rows, beyond what rare labels suggest."""


class HeldOut(NamedTuple):
    queries: Tensor
    labels: Tensor
    """`[n, most]`, padded."""

    def best(self, weight: Tensor, bias: Tensor) -> Tensor:
        """Return the `[n, LISTED]` best of these rows."""

        def logits(queries: Tensor, part: slice = slice(None)) -> Tensor:
            return F.linear(queries, weight[part], bias[part])

        return exact_topk(logits, len(bias), self.queries, min(LISTED, len(bias)))[1]

    def logits(self, ids: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return chosen_logits(self.queries, weight, weight.new_zeros(len(weight)) if bias is None else bias, ids)

    def right(self, ids: Tensor) -> Tensor:
        return (ids.unsqueeze(2) == self.labels.unsqueeze(1)).any(2)


def blend(
    rows: Table, texts: Tensor, counts: Tensor, held: HeldOut | None, earlier: Sequence[float] | None
) -> list[float]:
    """Add their texts to the rows of labels with examples, and make the others' rows from their texts alone.

    Args:
        texts: `[labels, width]`.
        earlier: What an earlier call on these rows returned, which is the last argument of `rows_for`.
    """
    weight, bias = rows.weight.float(), rows.bias.float()
    live = bias > NO_LABEL / 2
    seen, unseen = ((live & part).nonzero()[:, 0] for part in (counts > 0, counts == 0))
    extra = texts.new_tensor(earlier or UNSEEN)
    if not len(seen):
        return extra.tolist()
    weight, bias, own, sizes = weight[seen], bias[seen], texts[seen], counts[seen].float()
    shares, logs, rarity = texts.new_tensor(UNCHANGED), sizes.log1p(), sizes.rsqrt()
    if earlier is None:
        shares = shares.lerp(texts.new_tensor(FEW_EXAMPLES), HALFWAY / (HALFWAY + sizes.mean()))
    if held is not None:
        ids = held.best(weight + own * shares[1] / shares[0], bias)
        terms = torch.stack([held.logits(ids, weight, bias), held.logits(ids, own)], dim=2)
        terms = torch.cat([terms, terms * rarity[ids, None], logs[ids, None]], dim=2)
        shares = _fitted(terms, terms.new_zeros(()), held.right(seen[ids]), shares)
    kept, taken = shares[:2, None] + shares[2:4, None] * rarity
    weight, bias = weight.mul_(kept[:, None]).addcmul_(taken[:, None], own), kept * bias + shares[4] * logs
    rows.weight[seen], rows.bias[seen] = weight.to(rows.weight), bias.to(rows.bias)
    if not len(unseen):
        return extra.tolist()

    others = texts[unseen]
    new_weight, new_bias = rows_for(others, own, weight, bias, (0.0, 0.0))
    if held is not None:
        found = held.best(new_weight + extra[0] * others, new_bias)
        old, new, added = (terms @ shares), held.logits(found, new_weight, new_bias), held.logits(found, others)
        right = held.right(torch.cat([seen[ids], unseen[found]], 1))
        if right[:, ids.shape[1] :].sum() >= LEAST_UNSEEN:
            terms = F.pad(torch.stack([added, torch.ones_like(added)], dim=2), (0, 0, ids.shape[1], 0))
            extra = _fitted(terms, torch.cat([old, new], 1), right, extra)
        else:  # Labels with one example are about as likely as those with none (Good and Turing).
            share = (UNSEEN_ROWS + (sizes == 1).sum() / sizes.sum()).clamp_max(1)
            extra[1] = extra[1].minimum((old.amax(1) - (new + extra[0] * added).amax(1)).quantile(share))
    rows.weight[unseen] = new_weight.add_(extra[0] * others).to(rows.weight)
    rows.bias[unseen] = (new_bias + extra[1]).to(rows.bias)
    return extra.tolist()


def rows_for(
    texts: Tensor, known: Tensor, weight: Tensor, bias: Tensor, extra: Sequence[float]
) -> tuple[Tensor, Tensor]:
    """Return rows and biases for `texts`, by ridge regression from the `known` texts to their trained rows.

    Args:
        extra: How much more of its text each row gets, and how much more bias.
    """
    centre, targets = known.mean(0), torch.cat([weight, bias[:, None]], 1)
    inputs, mean = known - centre, targets.mean(0)
    eye = torch.eye(known.shape[1], known.shape[1] + 1, device=known.device)
    # Where the known texts say nothing, a row is its text, at the length that those have in their rows.
    start = eye * (inputs * weight).sum() / inputs.square().sum().clamp_min(1e-6)
    gram = inputs.T @ inputs
    change = torch.linalg.solve(gram + RIDGE * eye[:, :-1], inputs.T @ targets - gram @ start)
    found = torch.addmm(mean, texts - centre, start + change)
    return found[:, :-1] + extra[0] * texts, found[:, -1] + extra[1]


def _fitted(terms: Tensor, rest: Tensor, right: Tensor, start: Tensor) -> Tensor:
    """Return the weights of `[n, candidates, terms]` under which the `right` candidates rank best."""

    def total(weights: Tensor) -> Tensor:
        logits = terms @ weights + rest
        return F.softplus(logits.masked_fill(right, NO_LABEL).logsumexp(1, keepdim=True) - logits)[right].sum()

    return minimum(total, start, len(terms))
