"""A vocabulary as digits: a trainable table that is both a model's input embedding and its output layer."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ...codes.vocabulary import arbitrary_codes
from ...kernels.devices import is_transformed
from ...kernels.products import linear
from ..summed_rows import SummedRows
from .table import Table

# Chosen by hand.
CHUNK_TOKENS = 2**16
"""How many tokens' rows `forward` sums at once."""
MAX_KERNEL_QUERIES = 32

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
    bias: Tensor  # type: ignore[assignment]  # It is a buffer.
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
        # A token sums either its digits' logits or their rows. The rows pay once many queries share them.
        if flat.is_cpu and len(flat) <= MAX_KERNEL_QUERIES and not (torch.is_grad_enabled() or is_transformed()):
            from ...kernels.cpu.vocabulary import token_logits  # Numba takes a while to import.

            tokens = slice(None) if ids is None else ids
            digit_logits = F.linear(flat, self.weight).float()
            logits = token_logits(digit_logits, self.codes[tokens], self.bias[tokens], self.radix)
        else:
            chunks = self._token_ids(ids).split(CHUNK_TOKENS)
            parts = [linear(flat, self.read(chunk), self.bias[chunk].to(flat.dtype)).float() for chunk in chunks]
            logits = parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)
        return logits.unflatten(0, queries.shape[:-1])
