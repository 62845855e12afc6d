"""Compressing a pretrained token table: common tokens get more stages, and errors go where they change logits least."""

from typing import TypeVar

import torch
from torch import Tensor, nn

from ...kernels.reference import BLOCK
from ..digit_sizes import CENTROID_ROWS, MIN_BITS, ROUTING_BITS
from ..state import IndexState
from .digit_table import ERROR_LEFT, MAX_EXTRA_STAGES, DigitRows, DigitTable, allocate_stages
from .table import Int8Table, Table
from .weights import TreeWeights

Rows = TypeVar("Rows", bound=DigitRows)

# Chosen on distilgpt2, by its divergence on the texts of wikitext2 and melo_de.
MAX_FEWER_STAGES = 1
"""No token gets more than this many stages below the mean: one that seems rare may be common in another language."""
MIN_DAMPING = 0.3
"""What is added to each feature's variance, as a share of the median one. Other texts vary in other directions."""
CODEBOOK_SHARE = 0.5
"""The codebooks of all stages above the mean may take this share of the bytes of one stage's digits."""

# Chosen by hand.
USUAL_NORM_RATIO = 2.0
"""A row within this factor of the median norm is quantised as it is. Any other is scaled to within it first."""
MEAN_SAMPLE = 2**14
"""The most rows from which the mean row is estimated."""


def compressed_embedding(weight: Tensor, frequencies: Tensor, bits: float) -> DigitRows:
    """Quantise a `[tokens, width]` input embedding, given the tokens' positive `[tokens]` frequencies."""
    return _quantised(DigitRows, weight, _token_stages(frequencies, bits), torch.eye(weight.shape[1]))


def compressed_output_tables(tree: TreeWeights, features: Tensor, frequencies: Tensor, bits: float) -> list[Table]:
    """Return a language model's tables with `bits` a weight, or as int8 for few tokens. The tree stays as it is.

    Args:
        features: `[n, width]`: usual inputs of the output layer.
        frequencies: `[tokens]`, positive.
    """
    features = features.float().cpu()
    if not tree.plan.takes_digits:
        return [_as_int8(table, features.mean(0)) for table in tree.tables]
    metric = _damped_covariance(features)
    # The routing of a tree that was never placed is never read.
    routing_bits = MIN_BITS if tree.state.index is IndexState.ABSENT else min(bits, ROUTING_BITS)
    all_stages = [allocate_stages(torch.zeros(len(table.bias)), routing_bits) for table in tree.tables[:-1]]
    all_stages.append(_token_stages(frequencies, bits))

    tables: list[Table] = []
    for table, stages in zip(tree.tables, all_stages, strict=True):
        compressed = _quantised(DigitTable, table.weight, stages, metric).train(table.training)
        bias = table.bias.float() + _lost_logits(table, compressed, features.mean(0))
        compressed.register_buffer("bias", bias.bfloat16())
        tables.append(compressed)
    return tables


def _as_int8(table: Table, mean_feature: Tensor) -> Table:
    with_bias = Table(0, 0).train(table.training)  # An output layer may have had none.
    with_bias.weight = table.weight
    with_bias.bias = nn.Parameter(table.bias.clone(), requires_grad=False)
    compressed = Int8Table.of(with_bias)
    compressed.bias.add_(_lost_logits(table, compressed, mean_feature))
    return compressed


def _token_stages(frequencies: Tensor, bits: float) -> Tensor:
    affordable_stages = int(CODEBOOK_SHARE * len(frequencies) / CENTROID_ROWS)
    return allocate_stages(frequencies.log(), bits, max(MAX_EXTRA_STAGES, affordable_stages), MAX_FEWER_STAGES)


def _damped_covariance(features: Tensor) -> Tensor:
    """Return the `[width, width]` metric under which a row's error costs the variance that it adds to a logit."""
    n, width = features.shape
    covariance = features.T.cov(correction=0).view(width, width)
    usual_variance = covariance.diagonal().median().clamp_min(1e-30)
    damping = max(MIN_DAMPING, width / n)  # Few features miss some directions altogether.
    return covariance / usual_variance + damping * torch.eye(width)


def _quantised(table_class: type[Rows], weight: Tensor, stages: Tensor, metric: Tensor) -> Rows:
    """Most rows get a scale of 1, so that a large mean row, which many tables have, costs no bits."""
    norms = weight.norm(dim=1, keepdim=True).float()
    median = norms.median().clamp_min(1e-30)
    usual_norms = norms.clamp(median / USUAL_NORM_RATIO, median * USUAL_NORM_RATIO)
    scales = (norms / usual_norms).bfloat16()
    divisors = scales.float().where(scales > 0, 1)
    stride = len(weight) // MEAN_SAMPLE + 1
    mean = (weight[::stride] / divisors[::stride]).mean(0)
    # Quantising pulls a row towards the mean by the share of error that it leaves, which would lower its best logits.
    shrinkage = (1 - ERROR_LEFT ** stages[:, None]).to(weight.device)

    def read(ids: Tensor) -> Tensor:
        return mean + (weight[ids] / divisors[ids] - mean) / shrinkage[ids]

    table = table_class.fitted(read, stages, weight, metric)
    table.scale = scales
    return table


def _lost_logits(table: Table, compressed: Table, mean_feature: Tensor) -> Tensor:
    """Return the `[rows]` logits that quantising takes from the `[width]` mean feature, for the biases to put back."""
    mean_feature = mean_feature.to(table.weight.device)
    ids = torch.arange(len(table.bias), device=table.weight.device)
    chunks = ids.split(max(1, BLOCK // len(mean_feature)))
    return torch.cat([(table.read(chunk).float() - compressed.read(chunk).float()) @ mean_feature for chunk in chunks])
