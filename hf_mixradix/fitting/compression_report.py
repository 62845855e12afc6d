"""What `compress` returns."""

from typing import NamedTuple

from torch import nn

INT8_BITS = 8


class CompressionReport(NamedTuple):
    """What `compress` did. The bytes are those of all the model's tensors."""

    bytes_before: int
    bytes_after: int
    label_bits: float
    ngram_bits: float | None
    """The mean for a weight."""
    rows: int = 0
    accuracy_before: float | None = None
    accuracy_after: float | None = None
    """The share of that many held-out examples whose top label is right."""
    token_bits: float | None = None
    """The mean for a weight of the input embedding; None if that stayed as it was."""
    tokens: int = 0
    perplexity_before: float | None = None
    perplexity_after: float | None = None
    """A language model's, on that many held-out tokens."""

    def __str__(self) -> str:
        said = f"The weights went from {self.bytes_before / 1e6:,.1f} MB to {self.bytes_after / 1e6:,.1f} MB"
        if self.tokens:
            change = f"from {self.perplexity_before:,.2f} to {self.perplexity_after:,.2f}"
            return f"{said}, and the perplexity on {self.tokens:,} held-out tokens {change}."
        if not self.rows:
            return f"{said}. Without held-out rows, the loss of accuracy was not measured."
        change = f"from {self.accuracy_before:.1%} to {self.accuracy_after:.1%}"
        return f"{said}, and the top label's accuracy on {self.rows:,} held-out rows {change}."


def stored_bytes(model: nn.Module) -> int:
    """Return the bytes of a model's saved tensors. Tied ones count once."""
    tensors = {id(tensor): tensor for tensor in model.state_dict(keep_vars=True).values()}
    return sum(tensor.nbytes for tensor in tensors.values())
