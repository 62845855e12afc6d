"""What turns a multi-label tree's scores into each label's own log-odds."""

import torch
from torch import Tensor, nn

SHIFT_SCALE = 10.0
"""The shift has further to go than the other two weights, and all three learn at one rate."""


class Odds(nn.Module):
    """`slope * log_prob + share * normaliser + shift`, which keeps the order of an example's labels.

    Its `weight` holds the slope's logarithm, the share less 1, and the shift over `SHIFT_SCALE`. With all three at
    0, the log-odds are the rows' own logits.

    Args:
        plain: Whether the rows are a linear layer's. Their logits are log-odds already, so training leaves this alone.
    """

    def __init__(self, plain: bool) -> None:
        super().__init__()
        self.plain = plain
        if plain:
            self.register_buffer("weight", torch.empty(3))
        else:
            self.weight = nn.Parameter(torch.empty(3))

    def start(self, normaliser: Tensor | float) -> None:
        """Expect about one label of an example whose logits have this logsumexp."""
        self.weight.zero_()
        self.weight[2] = 0 if self.plain else -normaliser / SHIFT_SCALE

    def forward(self, log_probs: Tensor, normalisers: Tensor) -> Tensor:
        """Return log-odds, from a softmax's `[n, m]` log-probabilities and the `[n]` logsumexp of its logits."""
        slope, share, shift = self.weight.float()
        return torch.addcmul(((1 + share) * normalisers + SHIFT_SCALE * shift)[:, None], log_probs, slope.exp())
