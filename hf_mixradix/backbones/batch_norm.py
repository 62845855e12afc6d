"""Keeping a backbone's BatchNorm statistics the same in placement, training and prediction.

A tree starts from the features that the backbone gives in evaluation mode. If training then normalises by each
batch's own statistics, on data unlike the pretraining's, the head reads other features and its start is lost.
"""

import itertools
from collections.abc import Iterator

from torch import nn

BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


def batch_norms(backbone: nn.Module) -> list[nn.Module]:
    """Return the layers that normalise by the batch in training, and by running statistics otherwise."""
    return [layer for layer in backbone.modules() if isinstance(layer, BATCH_NORMS) and layer.track_running_stats]


def estimate_statistics(backbone: nn.Module, passes: Iterator[object]) -> None:
    """Replace the running statistics by their mean over `passes`, each item of which runs the backbone on a batch."""
    momenta = {layer: layer.momentum for layer in batch_norms(backbone)}
    modes = {layer: layer.training for layer in momenta}
    try:
        for count in itertools.count(1):
            for layer in momenta:
                layer.train().momentum = 1 / count  # type: ignore[assignment]
            if next(passes, None) is None:
                break
    finally:
        for layer, momentum in momenta.items():
            layer.train(modes[layer]).momentum = momentum
