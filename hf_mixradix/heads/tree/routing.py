"""Fitting a tree's routing levels to its label rows, which stay as they are."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ...kernels.reference import NO_LABEL
from ..initialise import STATISTICS_SAMPLE, mean_feature, whitening
from .table import Table

BATCH = 256
EPOCHS = 2
LEAST_STEPS = 100
RATE = 1.0
SHRINKAGE = 0.05
START_SHARPNESS = 3.0
TARGET_RANGE = 2.0
"""In nats, from the best of an input's labels to the last. Soft targets teach the rare prefixes too."""


def start_routing(routing: Sequence[Table], rows: Table, prefixes: Sequence[Tensor], unit: bool) -> None:
    """Set each prefix's weights to the mean of the label rows below it. One whose labels are all retired is too.

    Args:
        prefixes: For each level, the `[labels]` prefix of each label.
        unit: Scale the means to length 1, for normalised features.
    """
    live = rows.bias.float() > NO_LABEL / 2
    for level, above in zip(routing, prefixes, strict=False):
        sizes, lives = (torch.bincount(part, minlength=len(level.weight)) for part in (above, above[live]))
        means = torch.zeros_like(level.weight).index_add_(0, above, rows.weight) / sizes.clamp_min(1)[:, None]
        level.weight.copy_(F.normalize(means, dim=1) if unit else means)
        biases = torch.zeros_like(level.bias).index_add_(0, above[live], rows.bias[live]) / lives.clamp_min(1)
        level.bias.copy_(biases.float().masked_fill((lives == 0) & (sizes > 0), NO_LABEL))


def distil_routing(level: Table, queries: Tensor, targets: Tensor, log_probs: Tensor) -> None:
    """Teach a routing level how much probability lies below each of its prefixes.

    Args:
        queries: `[n, width]` inputs to the level.
        targets: `[n, k]` prefixes of each input's likeliest labels.
        log_probs: `[n, k]`, of those labels, best first.
    """
    # Only the labels' order matters, so the teacher's scores and the level's are brought to one scale.
    scale = TARGET_RANGE / (log_probs[:, 0] - log_probs[:, -1]).mean().clamp_min(1e-6)
    probabilities = (scale * log_probs).softmax(1)
    scale *= START_SHARPNESS
    # Whitened inputs make one rate suit features and rows of any scale.
    centre = mean_feature(queries)
    sample = queries[:: -(-len(queries) // STATISTICS_SAMPLE)].float() - centre
    forward = whitening(sample, SHRINKAGE)
    forward /= (sample @ forward).square().sum(1).mean().sqrt().clamp_min(1e-6)
    inputs = (queries.float() - centre) @ forward
    weight = (scale * level.weight.float() @ torch.linalg.inv(forward)).requires_grad_()
    bias = (scale * (level.bias.float() + level.weight.float() @ centre)).requires_grad_()
    steps = max(LEAST_STEPS, EPOCHS * len(queries) // BATCH)
    optimizer = torch.optim.Adam([weight, bias], lr=RATE / queries.shape[1] ** 0.5, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, steps)
    generator = torch.Generator().manual_seed(0)
    with torch.enable_grad():
        for _ in range(steps):
            batch = torch.randint(len(queries), (BATCH,), generator=generator).to(queries.device)
            log_probs = F.linear(inputs[batch], weight, bias).log_softmax(1)
            optimizer.zero_grad()
            (-log_probs.gather(1, targets[batch]) * probabilities[batch]).sum(1).mean().backward()
            optimizer.step()
            schedule.step()
    level.weight.copy_(weight @ forward)
    level.bias.copy_(bias - weight @ forward @ centre)
