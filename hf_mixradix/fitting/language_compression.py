"""Compressing a language model's token tables, guided by text that it writes itself and by any held-out text."""

import functools
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn
from transformers import GenerationConfig, GenerationMixin, LogitsProcessorList, PreTrainedModel

from ..backbones.batches import Batch, Collator, Examples, batches, label_column, shuffled_rows
from ..backbones.inspection import max_length
from ..heads.labels import IGNORED
from ..heads.torch_utils import evaluating, without_autocast
from ..heads.tree.table import Table
from ..heads.tree.token_compressing import compressed_output_tables
from ..heads.tree.tree import Tree
from ..models.network import MixedRadixNetwork
from ..models.token_embedding import remove_second_bias
from . import embedding_compression as embeddings
from .collator import LabelCollator
from .compression_report import INT8_BITS, CompressionReport, stored_bytes
from .sequences import SequenceCollator
from .token_frequencies import counted_frequencies, guessed_frequencies

# Chosen on distilgpt2, by its divergence on the texts of wikitext2 and melo_de.
TOKEN_BITS = (2.75, 3.25, 4.0, 5.0, 6.0)
"""The bits a weight that are tried."""
OWN_TEXT_OVERSTATEMENT = 1.25
"""Samples from random first tokens are full of rare tokens, and diverge about so many times as far as real text."""
GUESS_WEIGHT = 0.3
"""Of the frequencies that are guessed from token ids, where the model's own predictions weigh 1."""

# Chosen by hand.
GUIDING_TEXTS = 64
CHECKING_TEXTS = 16
GENERATED_LENGTH = 32
"""The model writes texts of so many tokens. Some guide the fitting, and the rest stand in for held-out text."""
MEASURED_TOKENS = 2**13
"""Held-out text is read until it has given so many."""
LOGITS_AT_ONCE = 2**24


class _Candidate(NamedTuple):
    """A compressed model's two parts."""

    backbone: PreTrainedModel
    tree: Tree


class _Comparison(NamedTuple):
    """The means over some tokens, in nats."""

    loss_before: float
    loss_after: float
    divergence: float
    """The rise that the original model's own probabilities predict, which is less noisy."""


class _Text:
    """Batches of labelled sequences, and the original model's features at each position that has a next token."""

    def __init__(self, model: MixedRadixNetwork, given: Iterable[Batch]) -> None:
        self.model = model
        self.inputs: list[dict[str, Tensor]] = []
        self.targets: list[Tensor] = []
        self.num_tokens = 0
        for batch in given:
            if "input_ids" not in batch:
                raise ValueError(f"held_out needs input_ids, but has only {', '.join(batch)}")
            inputs = model.backbone_inputs(batch)
            targets = model.checked_labels(_labels(batch), inputs["input_ids"].shape).to(model.device)
            self.inputs.append(inputs)
            self.targets.append(targets)
            self.num_tokens += int((targets != IGNORED).sum())
            if self.num_tokens >= MEASURED_TOKENS:
                break
        if not self.num_tokens:
            raise ValueError("held_out has no token to predict; give sequences of at least two token ids")
        self.features = self._features()

    def _features(self) -> Tensor:
        model = self.model
        options = {"use_cache": False} if "use_cache" in model.input_names else {}
        features = []
        with evaluating(model):
            for inputs, targets in zip(self.inputs, self.targets, strict=True):
                hidden, _ = model.encode(inputs | options)
                features.append(hidden[targets.to(hidden.device) != IGNORED])
        return torch.cat(features).to(model.head.device, model.head.tree.dtype)

    def _log_probs(self, rows: Table, features: Tensor) -> Iterator[Tensor]:
        for chunk in features.split(max(1, LOGITS_AT_ONCE // len(rows.bias))):
            with without_autocast(chunk):
                logits = rows(chunk)
            yield logits.log_softmax(1)

    def predicted_frequencies(self) -> Tensor:
        """Return the model's mean `[tokens]` probabilities, which are above 0 for tokens that the text lacks too."""
        sums = [log_probs.exp().sum(0) for log_probs in self._log_probs(self.model.head.tree.rows, self.features)]
        return torch.stack(sums).sum(0).cpu() / self.num_tokens

    def compare(self, candidate: _Candidate) -> _Comparison:
        with embeddings.using_backbone(self.model, candidate.backbone):
            new_features = self._features()
        old_log_probs = self._log_probs(self.model.head.tree.rows, self.features)
        new_log_probs = self._log_probs(candidate.tree.rows, new_features)
        remaining = torch.cat([targets[targets != IGNORED] for targets in self.targets]).to(new_features.device)
        sums = new_features.new_zeros(3, dtype=torch.float32)
        for old, new in zip(old_log_probs, new_log_probs, strict=True):
            targets = remaining[: len(old), None]
            remaining = remaining[len(old) :]
            divergence = (old.exp() * (old - new)).nansum()  # A removed token may have -inf in both.
            sums += torch.stack([-old.gather(1, targets).sum(), -new.gather(1, targets).sum(), divergence])
        return _Comparison(*(sums / self.num_tokens).tolist())


def _labels(batch: Batch) -> Tensor:
    """Return a batch's `[batch, length]` labels, or its own tokens. No padded position predicts one."""
    labels = torch.as_tensor(batch[label_column(batch) or "input_ids"]).cpu()
    if "attention_mask" not in batch:
        return labels
    is_token = torch.as_tensor(batch["attention_mask"]).cpu().bool()
    return labels.where(is_token & is_token.roll(1, 1), IGNORED)


def compress_language_model(
    model: MixedRadixNetwork,
    held_out: Examples | None,
    collator: Collator | None,
    max_loss: float,
    bits: float | None,
    batch_size: int,
) -> CompressionReport:
    """As `compress`. `max_loss` is the share by which the perplexity may rise."""
    rows = model.head.tree.rows
    stock = embeddings.stock_embedding(model)
    is_tied = bool(model.config.tied_embedding)
    _check_tables(model, stock, is_tied)
    owns_digits = not is_tied and stock is not None and embeddings.takes_digits(model, stock)

    measured = None if held_out is None else _Text(model, _held_out_batches(model, held_out, collator, batch_size))
    written = _generated_texts(model)
    guide = _Text(model, [{"input_ids": written[:GUIDING_TEXTS]}])
    frequencies = guide.predicted_frequencies() + GUESS_WEIGHT * guessed_frequencies(model, len(rows.bias))
    if measured is not None:
        frequencies += counted_frequencies(measured.inputs, len(rows.bias))
    make = functools.partial(_candidate, model, guide.features, frequencies, is_tied, owns_digits)

    if bits is not None:
        candidate = make(bits)
        comparison = None if measured is None else measured.compare(candidate)
    else:
        text = _Text(model, [{"input_ids": written[GUIDING_TEXTS:]}]) if measured is None else measured
        has_choice = model.head.plan.takes_digits or owns_digits
        for bits in TOKEN_BITS if has_choice else TOKEN_BITS[-1:]:
            candidate = make(bits)
            comparison = text.compare(candidate)
            lost = _perplexity_rise(comparison, is_held_out=measured is not None)
            if lost <= max_loss:
                break
        else:
            raise ValueError(
                f"max_loss is {max_loss}, but even the largest size raises the perplexity by {lost:.4f} on "
                f"{text.num_tokens:,} tokens; raise it, or choose the size with bits"
            )

    label_bits = bits if model.head.plan.takes_digits else INT8_BITS
    report = CompressionReport(stored_bytes(model), 0, label_bits, ngram_bits=None)
    if is_tied or owns_digits:
        report = report._replace(token_bits=label_bits if is_tied else bits)
    if measured is not None and comparison is not None:
        report = report._replace(
            tokens=measured.num_tokens,
            perplexity_before=math.exp(comparison.loss_before),
            perplexity_after=math.exp(comparison.loss_after),
        )
    _install(model, candidate)
    return report._replace(bytes_after=stored_bytes(model))


def _check_tables(model: MixedRadixNetwork, stock: nn.Embedding | None, is_tied: bool) -> None:
    weight = model.head.tree.rows.weight
    if weight.is_meta:
        raise ValueError("the token table is offloaded, so it cannot be compressed; load the model into memory")
    embeddings.check_finite(weight)
    if stock is not None:
        embeddings.check_finite(stock.weight)
    if is_tied and (stock is None or stock.weight is not weight or not embeddings.is_replaceable(model, stock)):
        raise ValueError(
            f"{type(model.backbone).__name__} cannot be compressed: its output layer is tied to "
            f"{model.config.tied_embedding}, which it does not read as a plain nn.Embedding"
        )


def _held_out_batches(
    model: MixedRadixNetwork, held_out: Examples, collator: Collator | None, batch_size: int
) -> Iterator[Batch]:
    """Yield batches in a random order. They are not sorted by length, since only the first few are read."""
    checking = LabelCollator(SequenceCollator(model) if collator is None else collator, model)
    waiting = []
    for example in shuffled_rows(held_out, MEASURED_TOKENS):
        if isinstance(example, str):
            raise ValueError("held_out holds texts, but needs their token ids; tokenize it first")
        waiting.append(example)
        if len(waiting) == batch_size:
            yield from (batch() for batch in batches(waiting, checking, batch_size))
            waiting = []
    yield from (batch() for batch in batches(waiting, checking, batch_size))


def _generated_texts(model: MixedRadixNetwork) -> Tensor:
    """Return `[texts, length]` samples of the model from random first tokens. It uses no global random state."""
    generator = torch.Generator().manual_seed(0)

    def sample(input_ids: Tensor, scores: Tensor) -> Tensor:
        """Leave greedy search only a token that is drawn by its probability."""
        cumulative = scores.float().softmax(1).cumsum(1)
        draws = torch.rand(len(scores), 1, generator=generator).to(cumulative) * cumulative[:, -1:]
        tokens = torch.searchsorted(cumulative, draws).clamp_max(scores.shape[1] - 1)
        return torch.zeros_like(scores).scatter_(1, tokens, 1.0)

    num_positions = max_length(model.backbone.base_model)
    length = GENERATED_LENGTH if num_positions is None or num_positions < 2 else min(GENERATED_LENGTH, num_positions)
    prompts = torch.randint(model.head.num_labels, (GUIDING_TEXTS + CHECKING_TEXTS, 1), generator=generator)
    prompts = prompts.to(model.device)
    users_config = model.generation_config
    model.generation_config = GenerationConfig(max_new_tokens=length - 1, pad_token_id=0)
    try:
        with evaluating(model):
            options = {"attention_mask": torch.ones_like(prompts), "logits_processor": LogitsProcessorList([sample])}
            return cast(Tensor, cast(GenerationMixin, model).generate(prompts, **options))
    finally:
        model.generation_config = users_config


def _candidate(
    model: MixedRadixNetwork, features: Tensor, frequencies: Tensor, is_tied: bool, owns_digits: bool, bits: float
) -> _Candidate:
    tree = embeddings.sharing_copy(model.head).tree
    tree.replace_tables(compressed_output_tables(model.head.tree, features, frequencies, bits))
    backbone = model.backbone
    if is_tied:
        backbone = embeddings.with_embedding(model, tree.rows)
        remove_second_bias(backbone, str(model.config.output_layer))
    elif owns_digits:
        # An input embedding may have more rows than the output layer, for tokens that are never predicted.
        input_frequencies = guessed_frequencies(model, len(cast(Tensor, backbone.get_input_embeddings().weight)))
        input_frequencies[: len(frequencies)] = frequencies[: len(input_frequencies)]
        backbone = embeddings.with_digit_embedding(model, input_frequencies, bits)
    return _Candidate(backbone, tree)


def _perplexity_rise(comparison: _Comparison, is_held_out: bool) -> float:
    """On a model's own samples, the measured rise is only a noisy estimate of the divergence."""
    if not is_held_out:
        return math.expm1(comparison.divergence / OWN_TEXT_OVERSTATEMENT)
    return math.expm1(max(comparison.divergence, comparison.loss_after - comparison.loss_before))


def _install(model: MixedRadixNetwork, candidate: _Candidate) -> None:
    model.head.scorer = candidate.tree.train(model.head.training)
    model.backbone = candidate.backbone
    model.untie_flat_table()
    model.sync_config()
