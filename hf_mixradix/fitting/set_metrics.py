"""The metrics of a multi-label model, from each example's best labels."""

import math

import torch
from torch import Tensor

LARGEST_SET = 100
"""The Trainer looks for an example's predicted set among this many of its best labels."""
PROPENSITY_A, PROPENSITY_B = 0.55, 1.5
"""The usual constants of Jain, Prabhu and Varma (2016)."""


def set_metrics(
    top: Tensor, log_probs: Tensor, labels: Tensor, k: int = 5, counts: Tensor | None = None, threshold: float = 0.5
) -> dict[str, float]:
    """Return precision at 1, precision, recall, nDCG and propensity-scored precision at `k`, and micro and macro F1.

    An example with no label counts towards F1 alone. Macro F1 is over the labels that are right or chosen somewhere.

    Args:
        top: `[n, k or more]` predicted ids, best first.
        log_probs: Theirs. The labels whose probability is above `threshold` are the predicted set.
        labels: `[n, most]` right ids, padded with -100. An id past the model's last is one that it cannot predict.
        counts: A head's `label_counts`, for propensities.
    """
    right, chosen = labels >= 0, log_probs > math.log(threshold)
    hits, metrics = torch.zeros_like(chosen), {}
    for column in labels.T:
        hits |= top == column[:, None]
    if (labelled := right.any(1)).any():
        found, sizes = hits[labelled, :k].double(), right[labelled].sum(1)
        gains = 1 / torch.arange(2, k + 2).double().log2()
        means = {
            "precision_at_1": found[:, 0],
            f"precision_at_{k}": found.sum(1) / k,
            f"recall_at_{k}": found.sum(1) / sizes,
            f"ndcg_at_{k}": found @ gains[: found.shape[1]] / gains.cumsum(0)[sizes.clamp_max(k) - 1],
        }
        metrics = {name: float(values.mean()) for name, values in means.items()}
        if counts is not None and counts[-1] > math.e:
            best = (_rarity(labels, counts) * right).topk(min(k, labels.shape[1])).values
            metrics[f"psp_at_{k}"] = float((_rarity(top[:, :k], counts) * hits[:, :k]).sum() / best.sum())
    sizes = torch.cat([top[chosen], labels[right]]).bincount().double()
    both = 2 * top[chosen & hits].bincount(minlength=len(sizes))
    if sizes.any():
        metrics |= {"micro_f1": float(both.sum() / sizes.sum()), "macro_f1": float((both / sizes)[sizes > 0].mean())}
    return metrics


def _rarity(labels: Tensor, counts: Tensor) -> Tensor:
    """Return the inverse propensities of some label ids."""
    seen = counts[labels.clamp(0, len(counts) - 1)].where(labels < len(counts) - 1, 0).double()
    return 1 + (math.log(counts[-1]) - 1) * ((PROPENSITY_B + 1) / (seen + PROPENSITY_B)) ** PROPENSITY_A
