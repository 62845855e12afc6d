"""The learnt affine map from a multi-label tree's softmax to each label's own log-odds."""

import torch
from torch import Tensor, nn

# Chosen by hand. Saved weights depend on it, so it cannot change.
SHIFT_SCALE = 10.0
"""The shift has further to go than the other two weights, and all three have one learning rate."""


class Odds(nn.Module):
    """Computes `slope * log_prob + share * normaliser + shift`, which keeps the order of an example's labels.

    Its `weight` holds `log(slope)`, `share - 1` and `shift / SHIFT_SCALE`. With all three at 0, the log-odds are the
    label rows' own logits.

    Args:
        plain: Whether the rows are a linear layer's. Their logits are log-odds already, so `weight` is not trained.
    """

    def __init__(self, plain: bool) -> None:
        super().__init__()
        self.plain = plain
        if plain:
            self.register_buffer("weight", torch.empty(3))
        else:
            self.weight = nn.Parameter(torch.empty(3))

    def start(self, normaliser: Tensor | float) -> None:
        """Initialise the weights, so that an example whose logits have this logsumexp expects about one label."""
        self.weight.zero_()
        if not self.plain:
            self.weight[2] = -normaliser / SHIFT_SCALE

    def forward(self, log_probs: Tensor, normalisers: Tensor) -> Tensor:
        """Return log-odds, from a softmax's `[n, m]` log-probabilities and the `[n]` logsumexp of its logits."""
        log_slope, extra_share, scaled_shift = self.weight.float()
        intercepts = (1 + extra_share) * normalisers + SHIFT_SCALE * scaled_shift
        return torch.addcmul(intercepts[:, None], log_probs, log_slope.exp())
