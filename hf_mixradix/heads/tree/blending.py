"""Adding the labels' text embeddings to a trained tree's rows, so that predicting with them costs nothing.

A label's *text* here is the query of its text, scaled to length 1. A label is *seen* if it had a training example.
With five coefficients `a` to `e`, a seen label with `count` examples gets

    weight = (a + c / sqrt(count)) * weight + (b + d / sqrt(count)) * text
    bias = (a + c / sqrt(count)) * bias + e * log(1 + count)

An unseen label's row and bias are predicted from its text by ridge regression. They then get a *boost*: some more of
the text, and some more bias. The coefficients and the boost are fitted on held-out examples, if there are any.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...kernels.reference import NO_LABEL, chosen_logits, exact_topk
from ..fitted import Blend
from .lbfgs import minimise
from .table import Table

# Chosen by hand.
FEW_SHOT_COEFFICIENTS = (0.3, 0.6, 0.0, 0.0, 0.25)
"""The default coefficients where labels have very few examples."""
HALFWAY_EXAMPLES = 8
"""With this many examples a label, the default lies halfway between those and `IDENTITY_COEFFICIENTS`."""
DEFAULT_BOOST = (0.1, 1.4)
CANDIDATES = 48
"""The seen labels, and the unseen ones, that are ranked for each held-out example."""
RIDGE = 1.0
MIN_UNSEEN_EXAMPLES = 20
"""Fewer held-out examples of unseen labels cannot say how likely those are."""
UNSEEN_SHARE = 0.06
"""Without them, unseen labels may come first for this share of the examples, beyond what rare labels suggest."""

IDENTITY_COEFFICIENTS = (1.0, 0.0, 0.0, 0.0, 0.0)
NO_BOOST = (0.0, 0.0)


class HeldOut(NamedTuple):
    """Examples that were not trained on."""

    queries: Tensor
    """`[n, width]`."""
    labels: Tensor
    """`[n, max labels]`, padded."""

    def best_rows(self, weight: Tensor, bias: Tensor) -> Tensor:
        """Return the `[n, CANDIDATES]` indices of the rows that score best."""

        def logits(queries: Tensor, chunk: slice = slice(None)) -> Tensor:
            return F.linear(queries, weight[chunk], bias[chunk])

        _, indices, _ = exact_topk(logits, len(bias), self.queries, min(CANDIDATES, len(bias)))
        return indices

    def logits(self, indices: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """Return the logits of each example's own `[n, m]` rows."""
        if bias is None:
            bias = weight.new_zeros(len(weight))
        return chosen_logits(self.queries, weight, bias, indices)

    def is_right(self, ids: Tensor) -> Tensor:
        """Return which of `[n, m]` label ids are among their example's labels."""
        return (ids.unsqueeze(2) == self.labels.unsqueeze(1)).any(2)


class _Labels(NamedTuple):
    """The `m` seen labels or the `m` unseen ones, in fp32."""

    ids: Tensor
    weight: Tensor
    """`[m, width]`."""
    bias: Tensor
    texts: Tensor
    """`[m, width]`."""


class _Ranking(NamedTuple):
    """The `[n, CANDIDATES]` best seen labels of each held-out example, and their logits after blending."""

    ids: Tensor
    logits: Tensor


def blend(
    rows: Table, texts: Tensor, counts: Tensor, held_out: HeldOut | None, earlier: Blend | None, like: Blend | None
) -> Blend:
    """Blend the texts into the rows in place, and return how.

    Args:
        texts: `[labels, width]`.
        counts: `[labels]`: the training examples of each.
        earlier: What an earlier call on these rows returned.
        like: What a call on a like model's rows returned, to use in place of the defaults.
    """
    live = rows.bias.float() > NO_LABEL / 2
    seen_ids = (live & (counts > 0)).nonzero()[:, 0]
    unseen_ids = (live & (counts == 0)).nonzero()[:, 0]
    start = like or earlier
    boost = texts.new_tensor(DEFAULT_BOOST if start is None else start.boost)
    if not len(seen_ids):
        return Blend(*boost.tolist())

    seen = _Labels(seen_ids, rows.weight[seen_ids].float(), rows.bias[seen_ids].float(), texts[seen_ids])
    seen_counts = counts[seen_ids].float()
    coefficients = texts.new_tensor(IDENTITY_COEFFICIENTS)
    if like is not None and like.coefficients is not None:
        coefficients = texts.new_tensor(like.coefficients)
    elif earlier is None:  # Otherwise the rows hold their texts already.
        few_shot_share = HALFWAY_EXAMPLES / (HALFWAY_EXAMPLES + seen_counts.mean())
        coefficients = coefficients.lerp(texts.new_tensor(FEW_SHOT_COEFFICIENTS), few_shot_share)
    if held_out is not None:
        coefficients, seen_ranking = _fit_coefficients(held_out, seen, seen_counts, coefficients)
    seen = _blended(seen, seen_counts, coefficients)
    _write(rows, seen)
    if not len(unseen_ids):
        return Blend(float(boost[0]), float(boost[1]), coefficients.tolist())

    unseen_texts = texts[unseen_ids]
    weight, bias = rows_from_texts(unseen_texts, seen.texts, seen.weight, seen.bias, NO_BOOST)
    unseen = _Labels(unseen_ids, weight, bias, unseen_texts)
    if held_out is not None:
        boost = _fit_boost(held_out, unseen, seen_ranking, seen_counts, boost)
    text_boost, bias_boost = boost
    _write(rows, unseen._replace(weight=weight.add_(text_boost * unseen_texts), bias=bias + bias_boost))
    return Blend(float(boost[0]), float(boost[1]), coefficients.tolist())


def _write(rows: Table, labels: _Labels) -> None:
    rows.weight[labels.ids] = labels.weight.to(rows.weight)
    rows.bias[labels.ids] = labels.bias.to(rows.bias)


def _blended(seen: _Labels, counts: Tensor, coefficients: Tensor) -> _Labels:
    """Apply the module's formula. It overwrites `seen.weight`, which may be as large as the table."""
    a, b, c, d, e = coefficients
    rarity = counts.rsqrt()
    row_factors = a + c * rarity
    text_factors = b + d * rarity
    weight = seen.weight.mul_(row_factors[:, None]).addcmul_(text_factors[:, None], seen.texts)
    bias = row_factors * seen.bias + e * counts.log1p()
    return seen._replace(weight=weight, bias=bias)


def _fit_coefficients(held_out: HeldOut, seen: _Labels, counts: Tensor, start: Tensor) -> tuple[Tensor, _Ranking]:
    """Return the coefficients that rank the held-out examples' seen labels best, and that ranking."""
    row_factor, text_factor = start[:2]
    candidates = held_out.best_rows(seen.weight + seen.texts * text_factor / row_factor, seen.bias)
    row_logits = held_out.logits(candidates, seen.weight, seen.bias)
    text_logits = held_out.logits(candidates, seen.texts)
    rarity = counts.rsqrt()[candidates]
    log_counts = counts.log1p()[candidates]
    # A blended logit is linear in the coefficients.
    terms = torch.stack([row_logits, text_logits, row_logits * rarity, text_logits * rarity, log_counts], dim=2)
    ids = seen.ids[candidates]
    coefficients = _fit_ranking(terms, terms.new_zeros(()), held_out.is_right(ids), start)
    return coefficients, _Ranking(ids, terms @ coefficients)


def _fit_boost(held_out: HeldOut, unseen: _Labels, seen: _Ranking, seen_counts: Tensor, start: Tensor) -> Tensor:
    """Return the boost with which unseen labels rank best among the seen ones."""
    text_boost, bias_boost = start
    candidates = held_out.best_rows(unseen.weight + text_boost * unseen.texts, unseen.bias)
    row_logits = held_out.logits(candidates, unseen.weight, unseen.bias)
    text_logits = held_out.logits(candidates, unseen.texts)
    is_right = held_out.is_right(unseen.ids[candidates])

    if is_right.sum() >= MIN_UNSEEN_EXAMPLES:
        terms = torch.stack([text_logits, torch.ones_like(text_logits)], dim=2)
        # The seen candidates come first, and the boost does nothing to them.
        terms = F.pad(terms, (0, 0, seen.ids.shape[1], 0))
        offsets = torch.cat([seen.logits, row_logits], dim=1)
        return _fit_ranking(terms, offsets, torch.cat([held_out.is_right(seen.ids), is_right], dim=1), start)

    # By the Good-Turing estimate, labels with no example are about as likely as those with one.
    singleton_share = (seen_counts == 1).sum() / seen_counts.sum()
    allowed_share = (UNSEEN_SHARE + singleton_share).clamp_max(1)
    seen_leads = seen.logits.amax(1) - (row_logits + text_boost * text_logits).amax(1)
    return torch.stack([text_boost, bias_boost.minimum(seen_leads.quantile(allowed_share))])


def _fit_ranking(terms: Tensor, offsets: Tensor, is_right: Tensor, start: Tensor) -> Tensor:
    """Return the weights for which `terms @ weights + offsets` best ranks the right candidates above the wrong ones.

    Args:
        terms: `[n, candidates, weights]`.
        is_right: `[n, candidates]`.
    """

    def summed_loss(weights: Tensor) -> Tensor:
        logits = terms @ weights + offsets
        negative_mass = logits.masked_fill(is_right, NO_LABEL).logsumexp(1, keepdim=True)
        return F.softplus(negative_mass - logits)[is_right].sum()

    return minimise(summed_loss, start, len(terms))


def rows_from_texts(
    texts: Tensor, known: Tensor, weight: Tensor, bias: Tensor, extra: Sequence[float]
) -> tuple[Tensor, Tensor]:
    """Return rows and biases for `[m, width]` texts, by ridge regression from other labels' texts to their rows.

    Args:
        known, weight, bias: The other labels' `[labels, width]` texts, their rows and their biases.
        extra: The boost.
    """
    width = known.shape[1]
    mean_text = known.mean(0)
    inputs = known - mean_text
    targets = torch.cat([weight, bias[:, None]], dim=1)  # [labels, width + 1]
    identity = torch.eye(width, width + 1, device=known.device)
    # The regression shrinks towards this: a row is its text, at the length that the known texts have in their rows.
    prior = identity * (inputs * weight).sum() / inputs.square().sum().clamp_min(1e-6)
    gram = inputs.T @ inputs
    correction = torch.linalg.solve(gram + RIDGE * identity[:, :-1], inputs.T @ targets - gram @ prior)
    predicted = torch.addmm(targets.mean(0), texts - mean_text, prior + correction)
    text_boost, bias_boost = extra
    return predicted[:, :-1] + text_boost * texts, predicted[:, -1] + bias_boost
