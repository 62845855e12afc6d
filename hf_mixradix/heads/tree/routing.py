"""Fitting a tree's routing levels to its label rows, which stay as they are."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ...kernels.reference import NO_LABEL
from ..initialise import mean_feature, strided_sample, whitening
from .table import Table

# For distillation. Chosen by hand.
BATCH_SIZE = 256
EPOCHS = 2
MIN_STEPS = 100
LEARNING_RATE = 1.0
"""Before it is divided by the square root of the width."""
SHRINKAGE = 0.05
"""Of the whitening of the inputs."""
TARGET_RANGE = 2.0
"""The teacher's temperature is set so that an example's best and last labels differ by this many nats on average. Soft
targets teach the rare prefixes too."""
START_SHARPNESS = 3.0
"""The student's logits start at this many times the teacher's scale."""


def init_routing(routing: Sequence[Table], rows: Table, prefixes: Sequence[Tensor], unit: bool) -> None:
    """Set each prefix's row and bias to the mean of its labels'. A prefix whose labels were all removed is masked.

    Args:
        prefixes: For each level, the `[labels]` prefix of each label.
        unit: Scale the mean rows to length 1, for normalised features.
    """
    live = rows.bias.float() > NO_LABEL / 2
    for table, label_prefixes in zip(routing, prefixes, strict=False):
        num_prefixes = len(table.weight)
        counts = torch.bincount(label_prefixes, minlength=num_prefixes)
        row_sums = torch.zeros_like(table.weight).index_add_(0, label_prefixes, rows.weight)
        mean_rows = row_sums / counts.clamp_min(1)[:, None]
        table.weight.copy_(F.normalize(mean_rows, dim=1) if unit else mean_rows)

        live_counts = torch.bincount(label_prefixes[live], minlength=num_prefixes)
        bias_sums = torch.zeros_like(table.bias).index_add_(0, label_prefixes[live], rows.bias[live])
        mean_biases = bias_sums / live_counts.clamp_min(1)
        all_removed = (live_counts == 0) & (counts > 0)
        table.bias.copy_(mean_biases.float().masked_fill(all_removed, NO_LABEL))


def distil_routing(table: Table, queries: Tensor, targets: Tensor, log_probs: Tensor) -> None:
    """Distil the label rows into a routing level, which learns how much probability lies below each of its prefixes.

    Args:
        queries: `[n, width]` inputs to the level.
        targets: The `[n, k]` prefixes of each example's likeliest labels.
        log_probs: `[n, k]`, of those labels, best first.
    """
    # Only the labels' order matters, so the teacher's logits and the student's are brought to one scale.
    mean_range = (log_probs[:, 0] - log_probs[:, -1]).mean()
    teacher_scale = TARGET_RANGE / mean_range.clamp_min(1e-6)
    soft_targets = (teacher_scale * log_probs).softmax(1)
    student_scale = teacher_scale * START_SHARPNESS

    # Whitened inputs make one learning rate suit features and rows of any scale.
    centre = mean_feature(queries)
    sample = strided_sample(queries) - centre
    whiten = whitening(sample, SHRINKAGE)
    rms_norm = (sample @ whiten).square().sum(1).mean().sqrt()
    whiten /= rms_norm.clamp_min(1e-6)
    inputs = (queries.float() - centre) @ whiten

    weight = student_scale * table.weight.float() @ torch.linalg.inv(whiten)
    bias = student_scale * (table.bias.float() + table.weight.float() @ centre)
    _train_softmax(weight, bias, inputs, targets, soft_targets)
    unwhitened = weight @ whiten
    table.weight.copy_(unwhitened)
    table.bias.copy_(bias - unwhitened @ centre)


@torch.enable_grad()
def _train_softmax(weight: Tensor, bias: Tensor, inputs: Tensor, targets: Tensor, target_probs: Tensor) -> None:
    """Train a linear softmax in place, on `[n, width]` inputs with `[n, k]` classes and their probabilities."""
    num_examples, width = inputs.shape
    steps = max(MIN_STEPS, EPOCHS * num_examples // BATCH_SIZE)
    parameters = [weight.requires_grad_(), bias.requires_grad_()]
    optimizer = torch.optim.Adam(parameters, lr=LEARNING_RATE / width**0.5, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, start_factor=1.0, end_factor=0.0, total_iters=steps)
    generator = torch.Generator().manual_seed(0)
    for _ in range(steps):
        batch = torch.randint(num_examples, (BATCH_SIZE,), generator=generator).to(inputs.device)
        log_probs = F.linear(inputs[batch], weight, bias).log_softmax(1)
        loss = (-log_probs.gather(1, targets[batch]) * target_probs[batch]).sum(1).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
