"""Putting a table of digits in the place of a stock model's input embedding."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self, cast

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel

from ..heads.digit_sizes import checked_digit_sizes
from ..heads.labels import require
from ..heads.tree.digit_table import DigitRows
from ..heads.tree.table import Table
from .output_layer import forget_ties

MIN_UNALLOCATED_TOKENS = 2**16
"""No other dimension of a model that is worth building on a CPU is mistaken for a vocabulary as large as this."""


class TiedEmbedding(nn.Module):
    """An input embedding that reads the head's table.

    It has no weights: the table is the head's submodule, and is saved and moved with that.
    """

    table: Table | DigitRows

    def __init__(self, stock: "nn.Embedding | TiedEmbedding", like: Tensor, scale: float) -> None:
        super().__init__()
        self.scale = scale
        self.embedding_dim: int = stock.embedding_dim
        self.padding_idx: int | None = stock.padding_idx
        # Some models read their dtype or device from the embedding's `weight`.
        self.register_buffer("weight", like.new_empty(0, stock.embedding_dim), persistent=False)

    def tie(self, table: Table | DigitRows) -> None:
        vars(self)["table"] = table  # An assignment would make it a submodule.

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Freezing the embedding freezes the table, as it would a tied stock one."""
        self.table.requires_grad_(requires_grad and self.table.weight.is_floating_point())
        return self

    @property
    def num_embeddings(self) -> int:
        return len(self._one_for_each_token)

    @property
    def _one_for_each_token(self) -> Tensor:
        return self.table.bias if isinstance(self.table, Table) else self.table.scale

    def forward(self, input_ids: Tensor) -> Tensor:
        if not torch.compiler.is_compiling():  # Indexing would count a negative id from the end.
            in_range = (input_ids >= 0) & (input_ids < self.num_embeddings)
            require(in_range.all(), f"input_ids must be from 0 to {self.num_embeddings - 1}")
        # Under DataParallel, the table is on the first device alone.
        rows = self.table.read(input_ids.to(self._one_for_each_token.device)).to(input_ids.device)
        return rows if self.scale == 1 else rows * self.scale


class DigitEmbedding(TiedEmbedding):
    """A compressed input embedding that no output layer shares, so that its table is its own submodule."""

    table: DigitRows

    def tie(self, table: Table | DigitRows) -> None:
        self.table = cast(DigitRows, table)


@torch.no_grad()
def embedding_scale(model: PreTrainedModel) -> float:
    """Return what a stock model's input embedding multiplies its rows by. Gemma's, for one, is not 1."""
    stock = model.get_input_embeddings()
    if not isinstance(stock, nn.Embedding):
        raise ValueError(f"the input embedding of {type(model).__name__} is not an nn.Embedding, so it must stay")
    device = next(weight.device for weight in model.parameters() if not weight.is_meta)
    probe = copy.copy(stock)
    probe.padding_idx = None
    probe._parameters = {**stock._parameters, "weight": nn.Parameter(torch.ones(1, stock.embedding_dim, device=device))}
    return float(probe(torch.zeros(1, 1, dtype=torch.long, device=device)).mean())


def remove_embedding(model: PreTrainedModel, output_layer: str, scale: float) -> None:
    """Replace a stock model's input embedding by one that is yet to be tied. Call it before the output layer goes."""
    stock = model.get_input_embeddings()
    layer = model.get_submodule(output_layer)
    if not isinstance(stock, nn.Embedding) or stock.weight.shape != layer.weight.shape:
        raise ValueError(
            f"{type(model).__name__} cannot have a vocabulary of digits: its input embedding and its output layer "
            "are not two tables of one shape"
        )
    like = next(weight for weight in model.parameters() if weight.shape != stock.weight.shape)
    replace_embedding(model, TiedEmbedding(stock, like, scale))
    layer.weight = nn.Parameter(like.new_empty(0, stock.embedding_dim))
    remove_second_bias(model, output_layer)


def add_digit_embedding(model: PreTrainedModel, sizes: object, scale: float) -> None:
    """Replace a stock model's input embedding by a compressed one of these `DigitRows.sizes`, yet to be loaded."""
    stock = model.get_input_embeddings()
    if isinstance(stock, DigitEmbedding):
        return
    if not isinstance(stock, nn.Embedding):
        raise ValueError(f"embedding_digit_sizes is set, but {type(model).__name__} has no token table")
    table = DigitRows(stock.num_embeddings, stock.embedding_dim, checked_digit_sizes(sizes, stock.num_embeddings))
    embedding = DigitEmbedding(stock, stock.weight, scale)
    embedding.tie(table.to(stock.weight.device, stock.weight.dtype))
    replace_embedding(model, embedding)


def replace_embedding(model: PreTrainedModel, embedding: TiedEmbedding) -> None:
    """Put `embedding` in the place of a stock model's input embedding, and of any other that is tied to that."""
    first_name, *other_names = _embedding_names(model)
    other = embedding
    if isinstance(embedding, DigitEmbedding):  # Under a second name, its table would be saved twice.
        other = TiedEmbedding(embedding, cast(Tensor, embedding.weight), embedding.scale).train(embedding.training)
        other.tie(embedding.table)
    forget_ties(model, [first_name, *other_names])
    model.set_submodule(first_name, embedding)
    for name in other_names:
        model.set_submodule(name, other)


def _embedding_names(model: PreTrainedModel) -> list[str]:
    """Return the input embedding's own name first. While a model is being loaded, its ties are only declared."""
    stock = model.get_input_embeddings()
    modules = dict(model.named_modules(remove_duplicate=False))
    own_names = [name for name, module in modules.items() if module is stock]
    ties = getattr(model, "all_tied_weights_keys", {})

    def source(name: str) -> str:
        return ties.get(f"{name}.weight", f"{name}.weight")

    sources = set(map(source, own_names))
    embeddings = [name for name, module in modules.items() if isinstance(module, nn.Embedding) and module is not stock]
    return own_names + [name for name in embeddings if source(name) in sources]


def remove_second_bias(model: PreTrainedModel, output_layer: str) -> None:
    """Empty the output layer's bias where the stock model holds it under another name."""
    bias_name = second_bias_name(model, output_layer)
    if bias_name is not None:
        owner_name, _, attribute = bias_name.rpartition(".")
        owner = model.get_submodule(owner_name)
        empty = getattr(owner, attribute).new_empty(0)
        delattr(owner, attribute)
        owner.register_buffer(attribute, empty, persistent=False)


def second_bias_name(model: PreTrainedModel, output_layer: str) -> str | None:
    """Return the other name that a stock model gives its output layer's bias, as BERT does."""
    return (type(model)._tied_weights_keys or {}).get(f"{output_layer}.bias")


class UnallocatedTables(TorchFunctionMode):
    """Within the block, a large matrix with a row for each token is made on the meta device, and takes no memory."""

    def __init__(self, num_tokens: int) -> None:
        super().__init__()
        self.num_tokens = num_tokens

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> object:
        options = dict(kwargs or {})
        shape = args[0] if func is torch.empty and args else None
        if isinstance(shape, tuple) and len(shape) == 2 and shape[0] == self.num_tokens >= MIN_UNALLOCATED_TOKENS:
            options["device"] = "meta"
        return func(*args, **options)
