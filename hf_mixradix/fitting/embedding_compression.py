"""Copies of a backbone whose input embedding is compressed. They share every other weight with it."""

import contextlib
import copy
import logging
from collections.abc import Iterator
from typing import TypeVar, cast

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..backbones import inspection
from ..heads.digit_sizes import MAX_INT8_LABELS
from ..heads.tree.digit_table import DigitRows
from ..heads.tree.table import Table
from ..heads.tree.token_compressing import compressed_embedding
from ..models.network import MixedRadixNetwork
from ..models.token_embedding import DigitEmbedding, TiedEmbedding, embedding_scale, replace_embedding

logger = logging.getLogger(__name__)

Module = TypeVar("Module", bound=nn.Module)

# Chosen by hand.
PROBE_TOKENS = 16
PROBE_TOLERANCE = 0.05
"""The relative change that counts as rounding, in half precision too."""


def sharing_copy(module: Module, *kept: object) -> Module:
    """Compressing replaces tensors and writes to none, so a copy can share them. It shares the `kept` objects too."""
    return copy.deepcopy(module, {id(shared): shared for shared in (*module.parameters(), *module.buffers(), *kept)})


def backbone_copy(model: MixedRadixNetwork) -> PreTrainedModel:
    configs = [getattr(module, "config", None) for module in model.backbone.modules()]
    return sharing_copy(model.backbone, *configs, getattr(model.backbone, "generation_config", None))


@contextlib.contextmanager
def using_backbone(model: MixedRadixNetwork, backbone: PreTrainedModel) -> Iterator[None]:
    original = model.backbone
    model.backbone = backbone
    try:
        yield
    finally:
        model.backbone = original


def stock_embedding(model: MixedRadixNetwork) -> nn.Embedding | None:
    """Return the backbone's token table, if it is a plain matrix in memory."""
    if model.main_input_name != "input_ids":
        return None
    try:
        stock = model.backbone.get_input_embeddings()
    except (AttributeError, NotImplementedError):  # A tower may be a bare `nn.Module`, and some models read bytes.
        return None
    if not isinstance(stock, nn.Embedding) or "weight" not in stock._parameters:
        return None
    return stock if stock.weight.is_floating_point() and not stock.weight.is_meta else None


def takes_digits(model: MixedRadixNetwork, stock: nn.Embedding) -> bool:
    """Whether digits of its own can take an embedding's place, and would save more than their codebooks cost."""
    return stock.num_embeddings > MAX_INT8_LABELS and is_replaceable(model, stock)


def is_replaceable(model: MixedRadixNetwork, stock: nn.Embedding) -> bool:
    """Whether the backbone only looks up its embedding's rows. Some read its `weight`, or do more than scale them."""
    same_rows = Table(stock.num_embeddings, 0, bias=False).to(stock.weight.device)
    same_rows.weight = cast(nn.Parameter, stock.weight)
    try:
        backbone = with_embedding(model, same_rows)
    except RuntimeError as error:  # `embedding_scale` has run a subclass's own `forward` on a table of one row.
        logger.debug("The input embedding cannot be replaced: %s", error)
        return False
    _, expected = inspection.probe(model.backbone)
    _, found = inspection.probe(backbone)
    if expected is None or found is None or not _is_close(found[0], expected[0]):
        return False
    # That probe has only one token, which may be padding.
    ids = torch.linspace(0, stock.num_embeddings - 1, PROBE_TOKENS, device=stock.weight.device).long()[None]
    return _is_close(backbone.get_input_embeddings()(ids), stock(ids))


def _is_close(found: Tensor, expected: Tensor) -> bool:
    return bool((found - expected).float().norm() <= PROBE_TOLERANCE * expected.float().norm())


def check_finite(weight: Tensor) -> None:
    if not all(extreme.isfinite() for extreme in weight.aminmax()):
        raise ValueError("the token table holds NaN or infinite values, so it cannot be compressed")


def with_digit_embedding(model: MixedRadixNetwork, frequencies: Tensor, bits: float) -> PreTrainedModel:
    """Return a copy of the backbone whose embedding has `bits` a weight, given the tokens' `[tokens]` frequencies."""
    weight = cast(Tensor, model.backbone.get_input_embeddings().weight)
    return with_embedding(model, compressed_embedding(weight, frequencies, bits))


@torch.no_grad()
def with_embedding(model: MixedRadixNetwork, table: Table | DigitRows) -> PreTrainedModel:
    """Return a copy of the backbone whose input embedding reads a head's `Table`, or owns bare `DigitRows`."""
    backbone = backbone_copy(model)
    stock = cast(nn.Embedding, backbone.get_input_embeddings())
    embedding_class = TiedEmbedding if isinstance(table, Table) else DigitEmbedding
    embedding = embedding_class(stock, stock.weight, embedding_scale(backbone))
    embedding.tie(table)
    replace_embedding(backbone, embedding.train(stock.training))
    return backbone
