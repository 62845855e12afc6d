"""Keeping a backbone's BatchNorm statistics the same in label placement, training and prediction.

A tree head is initialised from the features that the backbone gives in evaluation mode. If training then normalises by
each batch's own statistics, on data unlike the pretraining data, the features shift and that initialisation is lost.
"""

import itertools
from collections.abc import Iterator
from typing import TypeAlias

from torch import nn

BatchNorm: TypeAlias = nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d | nn.SyncBatchNorm


def batch_norms(backbone: nn.Module) -> list[BatchNorm]:
    """Return the BatchNorm layers that keep running statistics, and so behave differently in training."""
    return [layer for layer in backbone.modules() if isinstance(layer, BatchNorm) and layer.track_running_stats]


def estimate_statistics(backbone: nn.Module, forward_passes: Iterator[object]) -> None:
    """Replace the running statistics by their mean over some batches.

    Args:
        forward_passes: A lazy iterator. Each step runs the backbone on one batch, and yields anything but None.
    """
    layers = batch_norms(backbone)
    saved_settings = [(layer, layer.momentum, layer.training) for layer in layers]
    try:
        for batch_number in itertools.count(1):
            for layer in layers:
                layer.train()
                layer.momentum = 1 / batch_number  # This makes the moving average a plain mean.
            if next(forward_passes, None) is None:
                break
    finally:
        for layer, momentum, was_training in saved_settings:
            layer.train(was_training)
            layer.momentum = momentum
