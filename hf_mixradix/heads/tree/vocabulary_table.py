"""A vocabulary as digits: a trainable table that is both a model's input embedding and its output layer."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...codes.vocabulary import arbitrary_codes
from ...kernels.products import linear
from ..summed_rows import SummedRows
from .table import Table

# Chosen by hand.
CHUNK_TOKENS = 2**16
"""How many tokens `forward` scores at once."""

# The digits of the last axis. Those from `FIRST_OWN` on each belong to one of the commonest tokens.
UNSEEN = 0
"""No training sequence has had this token yet, so its other digits are arbitrary."""
RARE = 1
FIRST_OWN = 2


class VocabularyTable(SummedRows, Table):
    """A `Table` in which similar tokens share digits, and the commonest have a row of their own besides.

    Args:
        sizes: The number of shared axes, their radix, and the number of tokens with a row of their own.
    """

    codes: Tensor
    """uint8 `[tokens, axes + 2]`. The last axis takes two bytes, the low one first: processes cannot send int16."""
    bias: Tensor
    """`[tokens]`. It comes from the tokens' counts and is not trained, so that the optimizer has no state for it."""

    def __init__(self, tokens: int, width: int, sizes: Sequence[int]) -> None:
        self.axes, self.radix, self.num_own = sizes
        super().__init__([*[self.radix] * self.axes, FIRST_OWN + self.num_own], width)
        self.register_buffer("codes", torch.empty(tokens, self.axes + 2, dtype=torch.uint8))
        self.register_buffer("bias", torch.empty(tokens))
        self.sparse = False

    def reset_parameters(self, std: float) -> None:
        self.weight.normal_(std=std / (self.axes + 1) ** 0.5)
        self.codes[:, : self.axes] = arbitrary_codes(self._token_ids(None), self.axes, self.radix)
        self.codes[:, self.axes :] = UNSEEN
        self.bias.zero_()

    @property
    def _has_kernels(self) -> bool:
        return False

    def label_digits(self, ids: Tensor) -> Tensor:
        shared, low, high = self.codes[ids].long().split([self.axes, 1, 1], dim=-1)
        return torch.cat([shared, low + 256 * high], dim=-1)

    def set_digits(self, ids: Tensor, shared: Tensor, last: Tensor) -> None:
        """Give `[n]` tokens their uint8 `[n, axes]` shared digits, and their `[n]` digits on the last axis."""
        last_bytes = torch.stack([last % 256, last // 256], dim=1).byte()
        self.codes[ids] = torch.cat([shared, last_bytes], dim=1).to(self.codes.device)

    @property
    def is_seen(self) -> Tensor:
        """`[tokens]`: whether a token's digits were learnt."""
        return self.codes[:, self.axes :].amax(1) != UNSEEN

    def _token_ids(self, ids: slice | Tensor | None) -> Tensor:
        if isinstance(ids, Tensor):
            return ids
        start, stop, step = (slice(None) if ids is None else ids).indices(len(self.bias))
        return torch.arange(start, stop, step, dtype=torch.long, device=self.bias.device)

    def read(self, ids: slice | Tensor | None) -> Tensor:
        return self.summed(self.weight, self._token_ids(ids))

    def forward(self, queries: Tensor, ids: slice | None = None) -> Tensor:
        """As `Table.forward`. A token's logit is its bias, and one logit for each of its digits."""
        if torch.compiler.is_compiling():
            return super().forward(queries, ids)
        flat = queries.flatten(0, -2)
        # A token sums either its digits' rows or their logits, whichever are fewer numbers.
        digit_logits = linear(self.weight, flat).float() if 0 < len(flat) < flat.shape[1] else None
        logits = []
        for tokens in self._token_ids(ids).split(CHUNK_TOKENS):
            bias = self.bias[tokens]
            if digit_logits is None:
                logits.append(linear(flat, self.read(tokens), bias.to(flat.dtype)).float())
            else:
                logits.append(self.summed(digit_logits, tokens).T + bias)
        joined = logits[0] if len(logits) == 1 else torch.cat(logits, dim=1)
        return joined.contiguous().unflatten(0, queries.shape[:-1])
