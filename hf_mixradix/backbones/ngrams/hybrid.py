"""Hybrid features: a Transformer's features, concatenated with the n-gram features of the same text.

The text's characters are recovered from the Transformer's own token ids, so its tokenizer and inputs stay as they are.
"""

import itertools
from collections.abc import Iterable, Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase

from ...kernels.ngrams import PAD
from .compressed import new_table
from .fitting import fit_ngrams
from .model import NgramConfig
from .tokenizer import MAX_LENGTH, RESERVED_TOKENS

PRIVATE_USE = range(0xF0000, 0x10FFFE)
"""Code points that Unicode gives no meaning."""
REPLACEMENT = "\N{REPLACEMENT CHARACTER}"
"""What a tokenizer decodes an incomplete character to."""

# Chosen by hand.
BACKBONE_DROPOUT_RATIO = 0.5
"""The dropout on the backbone's features, relative to that on the n-grams."""


class TokenNgrams(nn.Module):
    """Appends a text's n-gram features to the backbone's. `load_state_dict` resizes it to fit the state.

    The keyword-only arguments are saved in the model's config. Their defaults give a module that is not yet fitted.

    Args:
        hidden_size: The width of the backbone's features.
        width: The width of the n-gram features.
        dropout: The share of a text's n-grams that is left out in training.
        tokens: The size of the backbone's vocabulary.
        spelt: The total length of all its tokens, in characters.
        characters: The number of distinct characters.
        rows: The number of n-grams.
        digits: The `digit_sizes` of a compressed table.
    """

    spelling: Tensor
    """`[spelt]`: every token's character ids, concatenated."""
    starts: Tensor
    """`[tokens + 1]`: each token's offset in `spelling`."""
    centre: Tensor
    """`[hidden_size]`: the mean of the backbone's features."""
    mix: Tensor
    """A scalar: the norm of the n-gram features, where that of the backbone's is 1."""

    def __init__(
        self,
        hidden_size: int,
        width: int = NgramConfig.hidden_size,
        dropout: float = NgramConfig.dropout,
        *,
        tokens: int = 1,
        spelt: int = 1,
        characters: int = len(RESERVED_TOKENS),
        rows: int = 1,
        digits: Sequence[int] | None = None,
    ) -> None:
        super().__init__()
        NgramConfig(vocab_size=characters, num_ngrams=rows, hidden_size=width)  # It checks the table's size.
        self.width = width
        self.dropout = dropout
        self.part_dropout = (0.0, 0.0)
        """The shares of the training examples that lose all their backbone features, and all their n-grams."""
        self.register_buffer("spelling", torch.zeros(spelt, dtype=torch.int32))
        self.register_buffer("starts", torch.zeros(tokens + 1, dtype=torch.int32))
        self.register_buffer("centre", torch.zeros(hidden_size))
        self.register_buffer("mix", torch.ones(()))
        self.table = new_table(characters, rows, width, digits)
        nn.init.zeros_(self.table.weight)
        self.register_load_state_dict_pre_hook(_resize_to_state)

    @property
    def sizes(self) -> dict[str, int | list[int]]:
        """The constructor's arguments that rebuild a module of this shape."""
        sizes: dict[str, int | list[int]] = {
            "tokens": len(self.starts) - 1,
            "spelt": len(self.spelling),
            "width": self.width,
            "characters": len(self.table.codes),
            "rows": len(self.table.keys),
        }
        if self.table.digit_sizes:
            sizes["digits"] = self.table.digit_sizes
        return sizes

    @property
    def is_fitted(self) -> bool:
        return bool(self.starts[-1])

    def forward(self, features: Tensor, input_ids: Tensor, attention_mask: Tensor | None) -> Tensor:
        """Return `[batch, hidden_size + width]` hybrid features.

        Args:
            features: `[batch, hidden_size]`, from the backbone.
            input_ids: `[batch, length]`, the tokens that the backbone was given.
        """
        character_ids = self.character_ids(input_ids, attention_mask)
        ngram_features = self.mix * F.normalize(self.table(character_ids, self.dropout))
        backbone_features = self.backbone_part(features)
        if self.training and any(self.part_dropout):
            draws = torch.rand_like(features[:, :1])  # One draw for both, so that no example loses both.
            backbone_features = backbone_features * (draws >= self.part_dropout[0])
            ngram_features = ngram_features * (draws < 1 - self.part_dropout[1])
        return torch.cat([backbone_features, ngram_features], dim=1)

    def backbone_part(self, features: Tensor) -> Tensor:
        """Return the first `hidden_size` hybrid features, given the backbone's own."""
        return F.dropout(F.normalize(features - self.centre), BACKBONE_DROPOUT_RATIO * self.dropout, self.training)

    def character_ids(self, input_ids: Tensor, attention_mask: Tensor | None) -> Tensor:
        """Concatenate the characters of `[batch, length]` tokens into `[batch, characters]` ids, padded on the right.

        A token that was added to the tokenizer after fitting has no characters.
        """
        vocab_size = len(self.starts) - 1
        spelling_starts = self.starts[input_ids.clamp_max(vocab_size)].long()  # [batch, length]
        spelling_ends = self.starts[(input_ids + 1).clamp_max(vocab_size)]
        token_lengths = spelling_ends - spelling_starts
        if attention_mask is not None:
            token_lengths = token_lengths * attention_mask.bool()
        text_ends = token_lengths.cumsum(1)  # Where each token ends in its text.
        text_starts = text_ends - token_lengths

        # `int()` would fix the size in an exported graph.
        num_characters: int = text_ends.max().clamp(1, MAX_LENGTH).item()  # type: ignore[assignment]
        torch._check(num_characters > 0)
        positions = torch.arange(num_characters, device=text_ends.device)

        # The token at a position is found by counting the tokens that end at or before it.
        truncated_ends = text_ends.minimum(positions[-1] + 1)
        end_counts = text_ends.new_zeros(text_ends.shape[0], num_characters + 1)
        end_counts = end_counts.scatter_add(1, truncated_ends, torch.ones_like(text_ends))
        token_indices = end_counts.cumsum(1)[:, :-1].clamp_max(text_ends.shape[1] - 1)  # [batch, characters]

        offsets = (spelling_starts - text_starts).gather(1, token_indices) + positions
        character_ids = self.spelling[offsets.clamp_max(len(self.spelling) - 1)]
        return character_ids.where(positions < text_ends[:, -1:], PAD)


def _resize_to_state(module: TokenNgrams, state: Mapping[str, Tensor], prefix: str, *_: object) -> None:
    """Give each tensor the shape that it has in `state`, in place, so that an existing optimizer keeps the table."""
    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        if name == "centre":  # Its size is the backbone's, so a mismatch must stay an error.
            continue
        loaded = state.get(prefix + name)
        if loaded is not None and loaded.shape != tensor.shape:
            tensor.data = tensor.new_zeros(loaded.shape)
            tensor.grad = None


def token_texts(tokenizer: PreTrainedTokenizerBase) -> list[str]:
    """Return the text that each token adds. One that starts a word has a leading space; a special one is a space."""
    # Decoders drop the space before a first token, so each token is decoded after an anchor, which is then removed.
    anchor = tokenizer("a", add_special_tokens=False)["input_ids"][:1]
    pairs = [[*anchor, token] for token in range(len(tokenizer))]
    anchor_text, *pair_texts = tokenizer.batch_decode([anchor, *pairs], clean_up_tokenization_spaces=False)

    texts = []
    for token, pair_text in enumerate(pair_texts):
        # Each token that holds only some of a character's bytes becomes a character of its own.
        own_character = chr(PRIVATE_USE[token % len(PRIVATE_USE)])
        texts.append(pair_text.removeprefix(anchor_text).replace(REPLACEMENT, own_character))
    for token in tokenizer.all_special_ids:
        texts[token] = f" {REPLACEMENT} " if token == tokenizer.unk_token_id else " "
    return texts


def fitted_state(
    tokenizer: PreTrainedTokenizerBase,
    example_ids: Iterable[Sequence[int]],
    label_text_ids: Iterable[Sequence[int]],
    width: int,
) -> dict[str, Tensor]:
    """Fit an n-gram vocabulary, and return it as the state of a `TokenNgrams`, without `centre` and `mix`.

    Args:
        example_ids: The token ids of each training text.
        label_text_ids: The token ids of each label's text.
    """
    pieces = token_texts(tokenizer)
    texts = _decode(example_ids, pieces)
    label_texts = _decode(label_text_ids, pieces)
    model, character_tokenizer = fit_ngrams(texts, label_texts=label_texts, hidden_size=width)

    # The first id is the space that the tokenizer puts before every text.
    spellings = [ids[1:] for ids in character_tokenizer(pieces)["input_ids"]]
    spelling = list(itertools.chain.from_iterable(spellings))
    starts = list(itertools.accumulate(map(len, spellings), initial=0))
    return {"spelling": torch.tensor(spelling), "starts": torch.tensor(starts), **model.state_dict()}


def _decode(sequences: Iterable[Sequence[int]], pieces: Sequence[str]) -> list[str]:
    """Return the text of each sequence of token ids, given each token's text."""
    try:
        return ["".join([pieces[token] for token in ids]) for ids in sequences]
    except IndexError:
        raise ValueError(
            f"input_ids holds an id past the tokenizer's {len(pieces)} tokens; "
            "set model.processing_class to the tokenizer that made the examples"
        ) from None
