"""N-grams beside a Transformer. They are read from its own token ids, so its tokenizer stays as it is."""

import itertools
from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...kernels.ngrams import PAD
from .compressed import new_table
from .fitting import fit_ngrams
from .model import NgramConfig
from .tokenizer import MAX_LENGTH

PRIVATE_USE = range(0xF0000, 0x10FFFE)


class TokenNgrams(nn.Module):
    """Appends a text's n-gram features to its backbone's. It takes its sizes from the state that it loads.

    Args:
        hidden_size: The width of the backbone's features.
        width, dropout: Those of the n-grams. The backbone's features get half of that dropout.
        tokens, spelt, characters, rows, digits: Its `sizes`. The defaults are those of one that knows no n-gram yet.
    """

    spelling: Tensor
    """Every token's character ids, one after another."""
    starts: Tensor
    """`[tokens + 1]`: where each token's begin."""
    centre: Tensor
    """The backbone's mean feature."""
    mix: Tensor
    """The length of the n-grams' features, where that of the backbone's is 1."""

    def __init__(
        self,
        hidden_size: int,
        width: int = NgramConfig.hidden_size,
        dropout: float = NgramConfig.dropout,
        *,
        tokens: int = 1,
        spelt: int = 1,
        characters: int = 3,
        rows: int = 1,
        digits: Any = None,
    ) -> None:
        super().__init__()
        NgramConfig(vocab_size=characters, num_ngrams=rows, hidden_size=width)  # It checks the table's size.
        self.width, self.dropout = width, dropout
        self.register_buffer("spelling", torch.zeros(spelt, dtype=torch.int32))
        self.register_buffer("starts", torch.zeros(tokens + 1, dtype=torch.int32))
        self.register_buffer("centre", torch.zeros(hidden_size))
        self.register_buffer("mix", torch.ones(()))
        self.table = new_table(characters, rows, width, digits)
        nn.init.zeros_(self.table.weight)
        self.register_load_state_dict_pre_hook(_take_sizes)

    @property
    def sizes(self) -> dict[str, Any]:
        own = {"tokens": len(self.starts) - 1, "spelt": len(self.spelling), "width": self.width}
        digits = {"digits": self.table.digit_sizes} if self.table.digit_sizes else {}
        return own | {"characters": len(self.table.codes), "rows": len(self.table.keys)} | digits

    @property
    def is_fitted(self) -> bool:
        return bool(self.starts[-1])

    def forward(self, features: Tensor, input_ids: Tensor, attention_mask: Tensor | None) -> Tensor:
        """Return `[n, hidden + width]` features, given the backbone's and the `[n, length]` tokens that they are of."""
        ngrams = self.table(self._characters(input_ids, attention_mask), self.dropout)
        own = F.dropout(F.normalize(features - self.centre), self.dropout / 2, self.training)
        return torch.cat([own, self.mix * F.normalize(ngrams)], dim=1)

    def _characters(self, input_ids: Tensor, attention_mask: Tensor | None) -> Tensor:
        """Return the `[n, characters]` ids that the tokens spell. A token that was added since fitting spells none."""
        last = len(self.starts) - 1
        firsts = self.starts[input_ids.clamp_max(last)].long()
        sizes = self.starts[(input_ids + 1).clamp_max(last)] - firsts
        sizes = sizes if attention_mask is None else sizes * attention_mask.bool()
        ends = sizes.cumsum(1)
        width: Any = ends.max().clamp(1, MAX_LENGTH).item()
        torch._check(width > 0)
        at = torch.arange(width, device=ends.device)
        ended = ends.new_zeros(ends.shape[0], width + 1).scatter_add(1, ends.minimum(at[-1] + 1), torch.ones_like(ends))
        token = ended.cumsum(1)[:, :-1].clamp_max(ends.shape[1] - 1)
        places = (firsts + sizes - ends).gather(1, token) + at
        return self.spelling[places.clamp_max(len(self.spelling) - 1)].where(at < ends[:, -1:], PAD)


def _take_sizes(module: TokenNgrams, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """Resize in place, so that an optimizer that was built earlier keeps the table."""
    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        if (new := state.get(prefix + name)) is not None and new.shape != tensor.shape and name != "centre":
            tensor.data, tensor.grad = tensor.new_zeros(new.shape), None


def token_texts(tokenizer: Any) -> list[str]:
    """Return what each token adds to a text: a special one a space, and one that starts a word its leading space."""
    anchor = tokenizer("a", add_special_tokens=False)["input_ids"][:1]
    pairs = [[*anchor, token] for token in range(len(tokenizer))]
    start, *texts = tokenizer.batch_decode([anchor, *pairs], clean_up_tokenization_spaces=False)
    texts = [text.removeprefix(start) for text in texts]
    # Each token that holds only part of a character's bytes becomes a character of its own.
    texts = [
        text.replace("\N{REPLACEMENT CHARACTER}", chr(PRIVATE_USE[token % len(PRIVATE_USE)]))
        for token, text in enumerate(texts)
    ]
    for token in tokenizer.all_special_ids:
        texts[token] = " \N{REPLACEMENT CHARACTER} " if token == tokenizer.unk_token_id else " "
    return texts


def fitted_state(
    tokenizer: Any, rows: Iterable[list[int]], titles: Iterable[list[int]], width: int
) -> dict[str, Tensor]:
    """Return the state, but for `centre`, of a `TokenNgrams` that knows the n-grams of rows and of label texts."""
    pieces = token_texts(tokenizer)
    try:
        texts, label_texts = (["".join([pieces[token] for token in row]) for row in part] for part in (rows, titles))
    except IndexError:
        raise ValueError(
            f"input_ids holds an id past the tokenizer's {len(pieces)} tokens; "
            "set model.processing_class to the tokenizer that made the rows"
        ) from None
    model, speller = fit_ngrams(texts, label_texts=label_texts, hidden_size=width)
    spelt = [ids[1:] for ids in speller(pieces)["input_ids"]]  # Without the space that starts every text.
    own = {"spelling": [*itertools.chain(*spelt)], "starts": [0, *itertools.accumulate(map(len, spelt))]}
    return {name: torch.tensor(values) for name, values in own.items()} | model.state_dict()
