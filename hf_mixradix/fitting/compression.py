"""Compressing a model: writing its label rows, n-grams and token table as digits, as small as held-out data allows."""

import logging
import math
from typing import cast

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..backbones.batches import Collator, Examples
from ..backbones.int8 import bert_layers
from ..backbones.int8_weights import store_in_int8
from ..backbones.ngrams.compressed import CompressedNgrams
from ..backbones.ngrams.model import NgramModel
from ..heads.digit_sizes import CENTROID_ROWS, DEFAULT_BITS, MAX_LOSS, MAX_PERPLEXITY_RISE, checked_bits
from ..heads.head import MixedRadixClassificationHead
from ..heads.promises import Calibration
from ..models.network import MixedRadixNetwork
from . import embedding_compression as embeddings
from .calibration import can_calibrate, check_not_learnt
from .compression_report import INT8_BITS, CompressionReport, stored_bytes
from .compression_trials import HeldOutReader, Judge, Parts, Trial, grow_until_good, parts_of
from .encoded import EncodedExamples
from .finishing import CONFIDENCE, finish
from .language_compression import compress_language_model
from .token_frequencies import counted_frequencies, guessed_frequencies

logger = logging.getLogger(__name__)

LABEL_BITS = (1.0, 1.25, 1.5, 1.75, 2.0, 2.5, 3.0, 3.5, 4.0, 5.0, 6.0)
NGRAM_BITS = (0.625, 0.75, 1.0, 1.25, 1.5, 2.0, 3.0, 4.0, 6.0)
TOKEN_BITS = (2.5, 3.0, 4.0, 6.0)
"""The bits a weight that are tried. A token table's start higher: no text can vouch for the tokens that it lacks."""
UNCOMPRESSED = math.inf
"""The last size that is tried for a classifier's token table."""

# Chosen by hand. `benchmarks.compression` measures the outcome.
LEAST_EXAMPLES = 500
"""Fewer held-out examples can show that a size is too small, but not that one below the default is large enough."""
MIN_TABLE_SHARE = 0.1
"""A classifier's token table stays as it is unless it has this share of the backbone's bytes."""


@torch.no_grad()
def compress(
    model: MixedRadixNetwork,
    held_out: Examples | EncodedExamples | None = None,
    data_collator: Collator | None = None,
    *,
    max_loss: float | None = None,
    bits: float | None = None,
    batch_size: int = 32,
) -> CompressionReport:
    """Write the label rows, any n-grams and a large token table as digits, in place. The model can then only predict.

    The layers of a classifier's BERT are stored in int8. After an error the model is as it was.

    Args:
        held_out: Labelled examples that training did not see; for a language model, sequences of token ids. The size is
            chosen on them. A classifier's search is tuned on them, and a calibrated one is calibrated on them again.
            Without them, or if it was calibrated with `others` or `repeats`, it loses its thresholds.
        max_loss: The share of those examples whose top label may go from right to wrong, less the reverse: by default
            0.005. For a language model, the share by which its perplexity may rise: by default 0.02.
        bits: Choose the size instead: the mean for a weight of the label rows and of the token table. N-grams get half
            as many.
    """
    if model.classifier is not model.head or hasattr(model, "peft_config"):
        raise ValueError("a model under PEFT cannot be compressed before merge_and_unload")
    if bits is not None and max_loss is not None:
        raise ValueError("max_loss and bits each choose the size, so give only one of them")
    is_language_model = model.can_generate()
    if max_loss is None:
        max_loss = MAX_PERPLEXITY_RISE if is_language_model else MAX_LOSS
    if not isinstance(max_loss, int | float) or not 0 < max_loss < 1:
        raise ValueError(f"max_loss is {max_loss!r}, but must be above 0 and below 1; half a point is 0.005")
    model.head.check_compressible(with_backbone=is_language_model)
    if bits is not None:
        bits = checked_bits(bits)
    if is_language_model:
        sequences = cast(Examples | None, held_out)
        return compress_language_model(model, sequences, data_collator, max_loss, bits, batch_size)
    reader = None if held_out is None else HeldOutReader(model, held_out, data_collator, batch_size)
    return _compress_classifier(model, reader, max_loss, bits)


def _compress_classifier(
    model: MixedRadixNetwork, held_out: HeldOutReader | None, max_loss: float, bits: float | None
) -> CompressionReport:
    calibration = model.calibration
    judge = None
    if held_out is not None:
        check_not_learnt(model, held_out.original)
        judge = Judge(model, held_out)

    trials = _first_trials(model, judge, bits)
    if judge is not None and bits is None:
        grow_until_good(judge, trials, max_loss)
    parts = parts_of(trials)
    has_new_token_table = parts.backbone is not None and _large_token_table(model) is not None
    report = CompressionReport(
        bytes_before=stored_bytes(model),
        bytes_after=0,
        label_bits=trials["head"].bits if model.head.plan.takes_digits else INT8_BITS,
        ngram_bits=None if parts.ngrams is None else trials["ngrams"].bits,
        token_bits=trials["backbone"].bits if has_new_token_table else None,
    )
    if judge is not None:
        accuracy_after = judge.accuracy - judge.loss(parts).measured
        report = report._replace(rows=len(judge.labels), accuracy_before=judge.accuracy, accuracy_after=accuracy_after)

    as_served = None if held_out is None else held_out.read_by(parts.backbone)
    _install(model, parts)
    # Whoever encodes the examples can include those whose label the model lacks.
    _finish_again(model, as_served, calibration, has_others=held_out is not None and held_out.was_encoded)
    return report._replace(bytes_after=stored_bytes(model))


def _first_trials(model: MixedRadixNetwork, judge: Judge | None, bits: float | None) -> dict[str, Trial]:
    """Return each part that can be compressed, by its name in `Parts`, at its smallest size."""

    def compressed_head(bits: float) -> MixedRadixClassificationHead:
        head = embeddings.sharing_copy(model.head)
        head.compress(bits)
        return head

    label_bits = DEFAULT_BITS if bits is None else bits
    label_sizes, ngram_sizes = _sizes_to_try(model, judge if bits is None else None, label_bits)
    trials = {"head": Trial(compressed_head, label_sizes, _weight_count(model.head.tree.rows.weight))}
    table = model.ngram_table
    if table is not None and not table.digit_sizes:
        trials["ngrams"] = Trial(
            lambda bits: CompressedNgrams.of(table, bits), ngram_sizes, _weight_count(table.weight)
        )
    backbone = _backbone_trial(model, None if judge is None else judge.held_out, bits)
    if backbone is not None:
        trials["backbone"] = backbone
    return trials


def _sizes_to_try(model: MixedRadixNetwork, judge: Judge | None, label_bits: float) -> tuple[list[float], list[float]]:
    """Return the bits for the label rows and for the n-grams, ascending. With no `judge` there is one of each."""
    ngram_bits = max(0.5, label_bits / 2)
    if judge is None:
        return [label_bits], [ngram_bits]
    has_enough = len(judge.labels) >= LEAST_EXAMPLES
    label_sizes = [size for size in LABEL_BITS if has_enough or size >= label_bits]
    ngram_sizes = [size for size in NGRAM_BITS if has_enough or size >= ngram_bits]
    return label_sizes if model.head.plan.takes_digits else label_sizes[-1:], ngram_sizes


def _backbone_trial(model: MixedRadixNetwork, held_out: HeldOutReader | None, bits: float | None) -> Trial | None:
    """Return a trial of backbones with a token table of digits and layers in int8; None if neither can be done."""
    stock = _large_token_table(model)
    layers = None if model.config.int8_layers else bert_layers(model.backbone)
    if stock is None and layers is None:
        return None
    if held_out is not None and not held_out.has_tokens:
        logger.warning("The backbone stays as it is: held_out has features, and not the tokens that would judge it.")
        return None
    frequencies = None if stock is None else _token_frequencies(model, stock, held_out)

    def compressed_backbone(bits: float) -> PreTrainedModel | None:
        if bits == UNCOMPRESSED:
            return None
        if frequencies is None:
            backbone = embeddings.backbone_copy(model)
        else:
            backbone = embeddings.with_digit_embedding(model, frequencies, bits)
        if layers is not None:
            store_in_int8(cast(nn.Module, backbone.encoder))
        return backbone

    sizes = [INT8_BITS] if stock is None else list(TOKEN_BITS)
    weights = model.backbone.num_parameters() if stock is None else _weight_count(stock.weight)
    return Trial(compressed_backbone, [*sizes, UNCOMPRESSED] if bits is None else [bits], weights)


def _large_token_table(model: MixedRadixNetwork) -> nn.Embedding | None:
    """Return the backbone's token table, unless digits would save little or cannot take its place."""
    stock = embeddings.stock_embedding(model)
    if stock is None or stock.weight.nbytes < MIN_TABLE_SHARE * stored_bytes(model.backbone):
        return None
    return stock if embeddings.takes_digits(model, stock) else None


def _token_frequencies(model: MixedRadixNetwork, stock: nn.Embedding, held_out: HeldOutReader | None) -> Tensor:
    embeddings.check_finite(stock.weight)
    frequencies = guessed_frequencies(model, stock.num_embeddings)
    if held_out is not None:
        frequencies += counted_frequencies(held_out.token_batches(), stock.num_embeddings)
    return frequencies


def _install(model: MixedRadixNetwork, parts: Parts) -> None:
    head = cast(MixedRadixClassificationHead, parts.head)
    model.head.scorer = head.scorer.train(model.head.training)
    if parts.backbone is not None:
        model.backbone = parts.backbone
    table = parts.ngrams
    if table is not None and isinstance(model.backbone, NgramModel):
        backbone = embeddings.sharing_copy(model.backbone)  # Another model may share it.
        backbone.table = table.train(backbone.training)
        backbone.config.num_ngrams = len(table.keys)
        backbone.config.digit_sizes = table.digit_sizes
        model.backbone = backbone
        model.config.backbone_config = backbone.config
    elif table is not None and model.ngrams is not None:
        model.ngrams.table = table.train(model.ngrams.training)
    model.head_is_stored = False
    model.sync_config()


def _finish_again(
    model: MixedRadixNetwork, held_out: EncodedExamples | None, earlier: Calibration | None, has_others: bool
) -> None:
    can_repeat = earlier is not None and not earlier.extra_rows
    if held_out is not None:
        calibrates = can_calibrate(model) and (can_repeat or has_others)
        finish(model, held_out, calibrate=calibrates, confidence=earlier.confidence if earlier else CONFIDENCE)
    if earlier is not None and model.calibration is None:
        again = f" with {' and '.join(earlier.extra_rows)}, as before" if earlier.extra_rows else ""
        logger.warning("The thresholds no longer hold, and are dropped. For new ones, call calibrate%s.", again)
        model.drop_calibration()


def _weight_count(rows: Tensor) -> int:
    return (len(rows) + CENTROID_ROWS) * rows.shape[1]
