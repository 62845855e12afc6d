"""Routing without routing weights: every label is scored in int8, and each group is ranked by its best.

It costs a fraction of a flat head, and misses next to nothing, so it serves where a beam would have to be wide.
"""

import functools
import warnings
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from .table import Level

SCREENED_GROUPS = 12
SAMPLED_GROUPS = 64
"""Groups that are then scored exactly: for the best labels, and for a language model to sample from."""
SCREEN_COST = 32
"""Screening costs about as much as a search of this share of the groups: one in 32."""
LEAST_LABELS = 16_384
EXAMPLES_AT_ONCE = 64


@functools.cache
def has_vnni() -> bool:
    """Without these instructions, `torch._int_mm` is slower than a product in fp32."""
    return torch.backends.mkldnn.is_available() and bool(torch.cpu.get_capabilities().get("avx512_vnni"))


def has_int8_products() -> bool:
    return has_vnni() or torch.backends.quantized.engine in ("x86", "fbgemm")


def int8_product(weight: Tensor) -> Callable[[Tensor], Tensor]:
    """Return a function that multiplies `[n, width]` floats within 127 of zero, rounded, by int8 `[rows, width]`."""
    if has_vnni():
        return lambda features: torch._int_mm(features.round().to(torch.int8), weight.T)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Quantized tensors are deprecated, but nothing else is as fast with AVX2.
        packed = torch.ops.quantized.linear_prepack(torch._make_per_tensor_quantized_tensor(weight, 1.0, 0), None)
    # Features keep seven bits, since AVX2 adds pairs of products in sixteen.
    product = torch.ops.quantized.linear_with_input_q_dq_qweight_dq_output_fp32
    return lambda features: product(features, 2.0, 64, packed)


class Screen:
    def __init__(self, rows: Level, children: Tensor, centre: Tensor) -> None:
        """`children` is `[groups, radix]`, and `centre` is a typical state, which is taken out before rounding."""
        self.centre, self.empty = centre.float(), children.amax(1) < 0
        members = children.where(children >= 0, children.amax(1, keepdim=True).clamp_min(0)).T
        # What all labels share cannot change their order, and would waste the few bits.
        common = rows.read(slice(None, None, 16)).float().mean(0)
        extents, offsets = torch.zeros(members.shape), torch.zeros(members.shape)
        for ids, extent, offset in zip(members, extents, offsets, strict=True):
            weight = rows.read(ids).float() - common
            extent.copy_(weight.abs().amax(1))
            offset.copy_(weight @ self.centre + rows.bias[ids])
        # A group's best offset is added exactly. The rest become a column, read by a constant feature.
        self.offsets = offsets.amax(0)
        offsets -= self.offsets
        self.constant = max(float(offsets.abs().amax(0).mean() / extents.amax(0).mean().clamp_min(1e-30)), 1e-6)
        self.scales = torch.maximum(extents, offsets.abs() / self.constant).amax(0).clamp_min(1e-30) / 127
        weight = torch.empty(*members.shape, len(common) + 1, dtype=torch.int8)
        for ids, offset, slab in zip(members, offsets, weight, strict=True):
            columns = torch.cat([rows.read(ids).float() - common, offset[:, None] / self.constant], dim=1)
            slab.copy_((columns / self.scales[:, None]).round_())
        self.product = int8_product(weight.flatten(0, 1))

    def __call__(self, state: Tensor, count: int) -> Tensor:
        """Return the `[n, count]` groups that hold the best labels."""
        features = F.pad(state.float() - self.centre, (0, 1), value=self.constant)
        steps = features.abs().amax(1, keepdim=True) / 127
        best = self.product(features / steps).view(len(features), -1, len(self.scales)).amax(1)
        scores = torch.addcmul(self.offsets, best * steps, self.scales).masked_fill_(self.empty, -torch.inf)
        return scores.topk(count, sorted=False).indices
