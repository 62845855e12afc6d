"""Doing ahead of time what a model's first answer would wait for."""

import os

import torch

from ..heads.head import MixedRadixClassificationHead
from ..heads.tree.policy import LABELS_PER_RESULT, SMALL_LABELS_FOR_LARGE_K
from ..models.network import Processor
from ..tasks.base import MixedRadixModel
from .predictor import Predictor

RETRIEVAL_K = 100
"""So many labels are found by another kernel than a few are."""


def warm_up(model: Predictor | MixedRadixModel | str | os.PathLike[str], processor: Processor | None = None) -> None:
    """Compile the kernels that a model's predictions and decisions need, and save them in the disk cache.

    Call it when building an image. The cache is `NUMBA_CACHE_DIR` if that is set, and may be read-only afterwards. It
    holds for one kind of processor. A model that stays loaded also keeps its search's index, for workers to share.

    Args:
        model, processor: A `Predictor`, or the arguments of one.
    """
    predictor = model if isinstance(model, Predictor) else Predictor(model, processor)
    if not predictor.reads_images:
        predictor.features(["one text"])
        predictor.features(["two", "texts"])
    _search_in_every_way(predictor.model.head)
    _ = predictor.model.calibration  # The first use checks it against every weight.


def _search_in_every_way(head: MixedRadixClassificationHead) -> None:
    features = torch.ones(2, head.hidden_size, device=head.device)
    head.topk(features, exact=True)  # As for a score near a threshold.
    head.topk(features)
    if head.plan.has_rows:  # The other kinds take masks and any `k` without another kernel.
        head.topk(features, full_scan=True)
        head.topk(features, mask=torch.ones(head.num_labels, dtype=torch.bool))
        head.topk(features[:1], k=min(head.num_labels, RETRIEVAL_K))
        head.topk(features[:1], k=min(head.num_labels, SMALL_LABELS_FOR_LARGE_K // LABELS_PER_RESULT))
