"""Calibrating a model on held-out rows, and telling whether a calibration still describes its weights."""

import hashlib
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..backbones.batches import row_count, shuffled_rows
from ..codes.taxonomy import ancestors
from ..heads.label_sets import joined_labels
from ..heads.labels import IGNORED
from ..heads.scorer import TopK
from ..heads.tree.rescaling import rescale
from ..models.network import MixedRadixNetwork
from .decisions import PRECISIONS, Calibration, PrecisionLevel, ancestor_scores, decision, lowest_threshold
from .sampling import DatasetEncoder

MAX_ROWS = 2**15
TOP_K = {False: 5, True: 10}
"""For one label a row, and for several."""
BINS = 15
SAMPLED_VALUES = 1024
SEARCH_ERROR = (0.85, 1.03)
"""The least and the most that an exact score is, over that of a search."""


def can_calibrate(model: MixedRadixNetwork) -> bool:
    """The bound needs independent examples, which the positions of one sequence are not."""
    return not model.is_per_position and not model.can_generate()


@torch.no_grad()
def calibrate(sampler: DatasetEncoder, held_out: Any, others: Any, repeats: Any, confidence: float) -> Calibration:
    """Do `model.calibrate`."""
    model, head = sampler.model, sampler.model.head
    if not can_calibrate(model):
        raise ValueError("calibrate is for models that label a whole input, but this one labels each position")
    if not isinstance(confidence, float) or not 0.5 <= confidence < 1:
        raise ValueError(f"confidence is {confidence!r}, but must be at least 0.5 and less than 1")
    features, labels = _examples(sampler, held_out, others)
    if head.plan.has_rows:
        rescale(head.tree, features.to(head.device, head.tree.dtype), labels.to(head.device))
        if dist.is_initialized():
            head.broadcast()
            dist.broadcast_object_list(shared := [head.plan.options.doubt])
            head.tree.set_doubt(shared[0])
        model.config.doubt = head.plan.options.doubt
        # Only the metrics of the labels' order stay true.
        model.results = {name: value for name, value in model.results.items() if "accuracy" in name or "_at_" in name}
    k = min(TOP_K[head.plan.multi_label], head.num_labels)
    top, scores, right, wrong_scores = _outcomes(head, features, labels, k)
    draws = [(scores[:, 0], wrong_scores)]
    if repeats is not None:
        _, more, _, more_wrong = _outcomes(head, *_examples(sampler, repeats, None), k)
        draws.append((torch.cat([scores, more])[:, 0], torch.cat([wrong_scores, more_wrong])))
    parents = None if head.plan.multi_label else model.config.label_parents
    above = _ancestor_outcomes(model.config.labels_by_id, parents, top, scores, labels[:, 0]) if parents else None
    levels = [level for precision in PRECISIONS if (level := _level(precision, confidence, draws, above))]
    given = {"others": others, "repeats": repeats}
    extra = [name for name, rows in given.items() if rows is not None and row_count(rows) != 0]
    error = calibration_error(scores[:, 0], right[:, 0])
    return Calibration(len(labels), confidence, error, k, levels, weights_digest(model), extra)


def _outcomes(head: Any, features: Tensor, labels: Tensor, k: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the `[n, k]` best labels, their scores, which are right, and the `[n]` best score of a wrong decision."""
    log_probs, top = (part.cpu() for part in head.topk(features.to(head.device), k, exact=True))
    # A row with no features, such as a text with no known n-gram, is never decided.
    scores, right = log_probs.double().exp() * features.any(1, keepdim=True), (top[..., None] == labels[:, None]).any(2)
    return top, scores, right, scores.masked_fill(right, -1)[:, : k if head.plan.multi_label else 1].amax(1)


def _examples(sampler: DatasetEncoder, held_out: Any, others: Any) -> tuple[Tensor, Tensor]:
    """Return `[n, hidden]` features, and `[n, most]` right labels padded with -100."""
    features, labels = sampler.sample(held_out, MAX_ROWS, "held_out")
    if not sampler.model.head.plan.multi_label:
        features, labels = (part[labels[:, 0] != IGNORED] for part in (features, labels))
    if not len(labels):
        raise ValueError(f"every label of held_out is {IGNORED}, so there is nothing to calibrate on")
    if others is not None and (count := row_count(others)) != 0:
        share = min(1.0, MAX_ROWS / (row_count(held_out) or 1))
        strange = sampler.features(shuffled_rows(others, math.ceil(share * (count or MAX_ROWS))))[0]
        features, labels = (
            torch.cat([features, strange]),
            joined_labels([labels, torch.full((len(strange), 1), IGNORED)]),
        )
    if not features.isfinite().all():
        raise ValueError("the model gives NaN or infinite features for held_out, so it cannot be calibrated")
    return features, labels


def _ancestor_outcomes(
    names: Mapping[int, str], parents: Mapping[str, str], top: Tensor, scores: Tensor, labels: Tensor
) -> Tensor:
    """Return `[2, n]`: the two arguments of `lowest_threshold`, for decisions that back off to an ancestor."""
    outcomes = []
    for ids, own, label in zip(top.tolist(), scores.tolist(), labels.tolist(), strict=True):
        above = ancestor_scores([names[index] for index in ids], own, parents)
        right = {names[label], *ancestors(names[label], parents)} if label != IGNORED else set()
        outcomes.append([max(above.values(), default=0), max((above[n] for n in above.keys() - right), default=-1)])
    return torch.tensor(outcomes, dtype=torch.float64).T


def _level(
    precision: float, confidence: float, draws: list[tuple[Tensor, Tensor]], above: Tensor | None
) -> PrecisionLevel | None:
    """Return the level that holds for every draw of scores and wrong scores, with its figures on the first."""
    thresholds = [found for draw in draws if (found := lowest_threshold(*draw, precision, confidence)) is not None]
    if len(thresholds) < len(draws):
        return None
    threshold, (scores, wrong) = max(thresholds), draws[0]
    decided, errors = int((scores >= threshold).sum()), int((wrong >= threshold).sum())
    level = PrecisionLevel(
        precision, threshold, round(decided / len(scores), 4), round(1 - errors / max(1, decided), 4)
    )
    if above is not None:
        left, left_wrong = above[:, scores < threshold]
        if (found := lowest_threshold(left, left_wrong, precision, confidence)) is not None:
            return level._replace(
                parent_threshold=found, parent_coverage=round(int((left >= found).sum()) / len(scores), 4)
            )
    return level


def calibration_error(scores: Tensor, right: Tensor) -> float:
    """Return the mean gap between `[n]` scores and how often they are right, over bins of equally many."""
    gaps = (scores - right.double())[scores.argsort()]
    return round(sum(abs(float(part.sum())) for part in gaps.tensor_split(BINS)) / len(gaps), 4)


@torch.no_grad()
def weights_digest(model: MixedRadixNetwork) -> str | None:
    """Return a digest that training or changing labels alters, and rounding to bf16 does not; None if offloaded."""
    parts = [model.backbone, model.head.scorer, model.ngrams, getattr(model, "dense", None)]
    unused = set() if model.config.pooling == "pooler" else {"pooler"}  # A checkpoint may lack it.
    tensors = [
        tensor
        for part in filter(None, parts)
        for name, tensor in part.state_dict().items()
        if tensor.is_floating_point() and unused.isdisjoint(name.split("."))
    ]
    if any(tensor.is_meta for tensor in tensors):
        return None
    digests = []
    for tensor in tensors:
        sample = tensor if tensor.ndim == 1 else tensor.flatten()[:: tensor.numel() // SAMPLED_VALUES | 1]
        digests.append(hashlib.sha256(sample.bfloat16().float().numpy(force=True).tobytes()).digest())
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()[:16]


def current_calibration(model: MixedRadixNetwork) -> Calibration | None:
    saved = model.config.calibration
    return Calibration.from_dict(saved) if saved and weights_digest(model) in (None, saved["weights"]) else None


def decider(model: MixedRadixNetwork, precision: float, back_off: bool) -> Callable[[Tensor], list[Any]]:
    """Do `model.decider`."""
    if (calibration := current_calibration(model)) is None:
        why = "has changed since it was" if model.config.calibration else "was not"
        raise ValueError(f"this model {why} calibrated; call calibrate, or train with held-out rows")
    level, names, several = calibration.level(precision), model.config.labels_by_id, model.head.plan.multi_label
    parents = model.config.label_parents if back_off else None
    if back_off and (several or not parents):
        raise ValueError("back_off needs a model with one label a row and with label_parents")

    def decisions(top: TopK, factors: Tensor) -> list[Any]:
        rows = zip(top.labels.tolist(), (top.log_probs.cpu().double().exp() * factors).tolist(), strict=True)
        return [decision([names[index] for index in ids], own, level, several, parents) for ids, own in rows]

    def decide(features: Tensor) -> list[Any]:
        top, read = model.head.topk(features, calibration.top_k), features.any(1, keepdim=True).cpu().double()
        if top.exact:
            return decisions(top, read)
        # Decisions go by exact scores, so that every device and an export agree. Few rows need them.
        found, hopeful = (decisions(top, factor * read) for factor in SEARCH_ERROR)
        near = [row for row, own in enumerate(found) if own != hopeful[row]]
        exact = decisions(model.head.topk(features[near], calibration.top_k, exact=True), read[near])
        for row, own in zip(near, exact, strict=True):
            found[row] = own
        return found

    return decide


def drop_calibration(model: MixedRadixNetwork) -> None:
    """Take away the thresholds and the doubt, as before training."""
    model.config.calibration = model.config.doubt = None
    if model.head.plan.has_rows:
        model.head.tree.set_doubt(None)
