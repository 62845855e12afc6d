"""Remembering what a model said of its corrections before it learnt them, so that none of them vouches for it.

The record has each one's input hash and top logits, and no text. Calibration scores such an example by those logits.
"""

from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..codes.clustering import rank_among_equals
from ..heads.fitted import Corrections
from ..heads.head import MixedRadixClassificationHead
from ..heads.tree.earlier import EarlierLogits
from ..kernels.ood import mix_uniform
from ..models.network import MixedRadixNetwork
from .encoded import EncodedExamples
from .metrics import NO_LABEL, Rankings, decision_top_k


@torch.no_grad()
def with_corrections(model: MixedRadixNetwork, parts: list[EncodedExamples]) -> Corrections:
    """Return the model's record of corrections, with these too. Call it before they are learnt."""
    k = decision_top_k(model.head.plan.multi_label)
    recorded = model.head.fitted.corrections
    tables = [] if recorded is None else [recorded.entries()]
    for examples in parts:
        earlier = EarlierLogits.of(model.head.tree, examples.features(model), k)
        table = np.empty(len(examples), Corrections.entry_type(k))
        table["hash"] = examples.hashes.numpy()
        table["labels"] = earlier.labels.numpy()
        table["logits"] = earlier.logits.numpy()
        tables.append(table)
    entries = np.concatenate(tables)
    _, firsts = np.unique(entries["hash"], return_index=True)  # Only an input's first entry predates its learning.
    return Corrections.of(entries[firsts])


def common_copies(hashes: Tensor) -> int:
    """Return how many times the inputs were all copied alike: 2 for a file that was joined to itself."""
    return int(np.gcd.reduce(hashes.unique(return_counts=True)[1].numpy()))


def earlier_logits(
    model: MixedRadixNetwork, hashes: Tensor, every_repeat: Tensor | None = None
) -> EarlierLogits | None:
    """Look up `[n]` held-out inputs among the corrections. Return None if none is there.

    A correction accounts for its input's first occurrence. Any more show that the input recurs, so the model would
    have learnt it without them. That is not so if every input was copied alike.

    Args:
        every_repeat: `[n]`: examples that count however often their input has come before.
    """
    recorded = model.head.fitted.corrections
    if recorded is None:
        return None
    entries = recorded.entries()
    entries = entries[np.searchsorted(entries["hash"], hashes.numpy()).clip(max=len(entries) - 1)]
    counts = rank_among_equals(hashes) < common_copies(hashes)
    if every_repeat is not None:
        counts |= every_repeat
    is_learnt = counts & torch.from_numpy(entries["hash"] == hashes.numpy())
    if not is_learnt.any():
        return None
    labels = torch.from_numpy(entries["labels"].astype(np.int64))
    return EarlierLogits(is_learnt, labels, torch.from_numpy(entries["logits"].astype(np.float32)))


def without_contradicted(earlier: EarlierLogits, present: Rankings) -> EarlierLogits | None:
    """Leave out the examples that were right and are now wrong: the model learnt another label for them."""
    was_right = (earlier.labels[:, :1] == present.labels).any(1)
    is_learnt = earlier.is_learnt & (present.hits[:, 0] | ~was_right) & (present.top[:, 0] != NO_LABEL)
    return earlier._replace(is_learnt=is_learnt) if is_learnt.any() else None


@torch.no_grad()
def as_before(
    present: Rankings, head: MixedRadixClassificationHead, features: Tensor, earlier: EarlierLogits
) -> Rankings:
    """Return the rankings of `[n, hidden]` features, with those of the learnt examples as they were."""
    tree = head.tree
    is_learnt = earlier.is_learnt
    best = earlier.best(tree, features, present.top.shape[1])
    log_probs = best.log_probs
    if head.plan.multi_label:
        log_probs = F.logsigmoid(tree.odds(log_probs, best.normalisers))
    elif head.fitted.ood is not None:
        log_probs = mix_uniform(log_probs, best.normalisers, features[is_learnt].to(head.device), head.fitted.ood)

    scores = present.scores.index_put((is_learnt,), log_probs.cpu().double().exp())
    top = present.top.index_put((is_learnt,), best.labels.cpu()).where(scores > 0, NO_LABEL)
    axis_hits = present.axis_hits
    if axis_hits is not None:
        axis_hits = axis_hits & (top[:, :1] == present.top[:, :1])
    return replace(present, top=top, scores=scores, axis_hits=axis_hits)
