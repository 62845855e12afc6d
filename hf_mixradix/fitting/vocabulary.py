"""Starting an untrained language model's vocabulary from its training sequences, and adding tokens later."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from ..backbones.batches import Collator, Examples
from ..codes.cooccurrence import cooccurrence_vectors, neighbours, steps
from ..codes.planner import whole_number
from ..codes.vocabulary import encode, fit_codebooks, made_distinct
from ..heads.options import MAX_DENSE_LABELS
from ..heads.state import IndexState
from ..heads.torch_utils import without_autocast
from ..heads.tree.growing import larger_copy
from ..heads.tree.negatives import smoothed_counts
from ..heads.tree.vocabulary_table import FIRST_OWN, RARE, VocabularyTable
from ..models.network import MixedRadixNetwork
from .corpus import Corpus, read_corpus

# Tuned on the validation parts of beauty and of the words of wiki_categories.
SELF_LOGIT = 3.2
"""The rows start so long that normalised features which point along one give it this logit; or as long as they were."""

# Chosen by hand.
MAX_TOKENS = 2**24
MAX_TOKENS_TO_COUNT = 2**18
"""How many tokens are read: to start a vocabulary from, or only to choose the negatives of a trained one."""
MAX_RANK = 256
"""Columns beyond these start at random."""
NOISE_SAMPLE = (4096, 256)
NOISE_MARGIN = 1.2
"""That many rows and columns are random if their largest singular value is within this factor of a random matrix's."""


@torch.no_grad()
def fit_vocabulary(
    model: MixedRadixNetwork, dataset: Examples, collator: Collator, vectors: Tensor | None = None
) -> bool:
    """Do for a language model what its training tokens alone can, and return whether that started it.

    An untrained vocabulary is started, one that was started earlier takes up its new tokens, and any counts its
    negatives. With several processes, call it on all of them.
    """
    head = model.head
    has_digits = bool(head.plan.options.vocabulary)
    may_change = head.tree.rows.weight.requires_grad or vectors is not None
    is_untrained = _is_untrained(model)
    if has_digits and is_untrained and not may_change:
        raise ValueError("this vocabulary of digits is frozen before it has been trained; train it without an adapter")
    starts = is_untrained and may_change
    if has_digits or head.plan.routed:
        from_scratch = starts or not head.plan.options.hard_negatives
        corpus = read_corpus(model, dataset, collator, MAX_TOKENS if from_scratch else MAX_TOKENS_TO_COUNT)
        if starts:
            _start(model, corpus, vectors)
            drop_hard_negatives(model)
        elif may_change and vectors is None and has_digits:
            _code_new_tokens(model, corpus)
        elif may_change and vectors is None and from_scratch and not model.config.bias:
            _raise_lowest_biases(model, corpus)
        head.tree.sample_by(smoothed_counts(corpus.counts))
    if vectors is not None and not starts:
        raise ValueError(f"vectors is for an untrained vocabulary: of digits, or of over {MAX_DENSE_LABELS:,} tokens")
    if dist.is_initialized() and not head.plan.options.hard_negatives:
        head.broadcast()
    return starts


def is_noise(table: Tensor) -> bool:
    """Whether `[tokens, width]` rows look like independent draws. A stock model keeps no record of being trained."""
    if table.is_meta:
        return True
    max_rows, max_columns = NOISE_SAMPLE
    sample = table.detach()[:: math.ceil(len(table) / max_rows), :max_columns].float().cpu()
    random_norm = sample.square().mean().sqrt() * sum(size**0.5 for size in sample.shape)
    return bool(torch.linalg.matrix_norm(sample, 2) <= NOISE_MARGIN * random_norm)


def _looks_untrained(backbone: nn.Module, tables: Iterable[Tensor]) -> bool:
    """Whether every normalisation's gains are still equal, and the `tables` and the linear layers are noise.

    Any step parts the gains, unless they were frozen, as under an adapter.
    """
    norms = (module for module in backbone.modules() if "norm" in type(module).__name__.lower())
    if not all(gain.min() == gain.max() for norm in norms for gain in norm.parameters()):
        return False
    linear_weights = (module.weight for module in backbone.modules() if isinstance(module, nn.Linear | Conv1D))
    return all(map(is_noise, (*tables, *linear_weights)))


def check_untrained(stock: PreTrainedModel) -> None:
    layers = (stock.get_input_embeddings(), stock.get_output_embeddings())
    if not _looks_untrained(stock, (cast(Tensor, layer.weight) for layer in layers if layer is not None)):
        raise ValueError(
            "vocabulary='digits' would discard this model's trained token table. To keep it in fewer bytes, load the "
            "model without vocabulary= and call compress(); to train from scratch, use from_config(its config)"
        )


def _is_untrained(model: MixedRadixNetwork) -> bool:
    """Whether the weights show nothing that a start would lose."""
    head = model.head
    rows = head.tree.rows
    if head.is_placed or head.plan.options.quantized:
        return False
    if head.plan.options.vocabulary:
        head.tree.state.refresh()
        return not head.tree.state.is_trained and _looks_untrained(model.backbone, ())
    tables = (rows.weight, cast(Tensor, model.get_input_embeddings().weight))
    return head.plan.routed and not rows.bias.any() and _looks_untrained(model.backbone, tables)


def drop_hard_negatives(model: MixedRadixNetwork) -> None:
    """From scratch, the shared negatives alone are as good, and far quicker. The config keeps the choice."""
    tree = model.head.tree
    tree.plan = replace(tree.plan, options=replace(tree.plan.options, hard_negatives=False))
    model.sync_config()


def _start(model: MixedRadixNetwork, corpus: Corpus, vectors: Tensor | None) -> None:
    """Set the tokens' biases from their counts, and their rows or digits from the tokens around them.

    Args:
        vectors: `[vocabulary, any width]`, to use in place of the tokens around them.
    """
    tree = model.head.tree
    rows = tree.rows
    width = tree.plan.width
    with without_autocast(corpus.counts):
        if vectors is None:
            tokens, vectors = _vectors_from_neighbours(corpus, min(width, MAX_RANK))
        else:
            tokens = corpus.counts.argsort(descending=True, stable=True)
            vectors = _principal_components(vectors, tree.plan.num_labels, width)[tokens]
        std = max(SELF_LOGIT / width, float(rows.read(tokens[: NOISE_SAMPLE[0]].to(rows.bias.device)).float().std()))
        vectors *= std

        if isinstance(rows, VocabularyTable):
            _start_digits(rows, tokens, vectors)
        else:
            for table in {rows.weight, _input_rows(model)}:
                table[tokens, : vectors.shape[1]] = vectors.to(table)
    rows.bias.copy_(_log_shares(corpus.counts).to(rows.bias).where(tree.live, rows.bias))
    # A routed tree is placed after training, when its rows say which tokens are alike.
    tree.state.declare(IndexState.ABSENT if tree.plan.routed else IndexState.FRESH, is_trained=False)


def _input_rows(model: MixedRadixNetwork) -> Tensor:
    """Return the input embedding's weight, if that is a trainable table like the head's; or else the head's."""
    output_rows = model.head.tree.rows.weight
    embedding = model.get_input_embeddings()
    if not isinstance(embedding, nn.Embedding) or embedding.weight.shape != output_rows.shape:
        return output_rows
    return embedding.weight if embedding.weight.requires_grad else output_rows


def _log_shares(counts: Tensor) -> Tensor:
    smoothed = smoothed_counts(counts)
    return smoothed.div_(smoothed.sum()).log_()


def _vectors_from_neighbours(corpus: Corpus, width: int) -> tuple[Tensor, Tensor]:
    """Return the `[n]` tokens that occur, the commonest first, and their `[n, width]` vectors."""
    counts = corpus.tokens[corpus.tokens >= 0].bincount(minlength=len(corpus.counts))
    tokens = counts.nonzero()[:, 0]
    tokens = tokens[counts[tokens].argsort(descending=True, stable=True)]
    ranks = torch.full((len(counts) + 1,), -1, dtype=torch.int32)  # The last is for the ends of the sequences.
    ranks[tokens] = torch.arange(len(tokens), dtype=torch.int32)
    return tokens, cooccurrence_vectors(ranks[corpus.tokens], len(tokens), width)


def _principal_components(vectors: Tensor, num_tokens: int, width: int) -> Tensor:
    """Return at most `width` principal components of a user's vectors, with a standard deviation of 1."""
    vectors = torch.as_tensor(vectors).detach().float().cpu()
    if vectors.ndim != 2 or len(vectors) != num_tokens or not vectors.isfinite().all():
        raise ValueError(f"vectors has shape {tuple(vectors.shape)}, but must be finite, and [{num_tokens}, any width]")
    centred = vectors - vectors.mean(0)
    _, directions = torch.linalg.eigh(centred.T @ centred)
    components = centred @ directions[:, -width:]
    return components / components.std().clamp_min(1e-12)


def _start_digits(table: VocabularyTable, tokens: Tensor, vectors: Tensor) -> None:
    """Code the `[n]` tokens, which come commonest first, so that their rows approximate their `[n, rank]` vectors."""
    codebooks = fit_codebooks(vectors, table.axes, table.radix)
    common = tokens[: table.num_own]
    last_digits = torch.full_like(tokens, RARE)
    last_digits[: len(common)] = FIRST_OWN + torch.arange(len(common))
    table.set_digits(tokens, made_distinct(encode(vectors, codebooks), table.radix), last_digits)

    columns = table.weight[:, : vectors.shape[1]]
    shared, last = columns.split([table.axes * table.radix, FIRST_OWN + table.num_own])
    shared.copy_(codebooks.flatten(0, 1))
    last.zero_()
    errors = vectors[: len(common)].to(last) - table.summed(columns, common.to(last.device))
    last[FIRST_OWN : FIRST_OWN + len(common)] = errors


def _code_new_tokens(model: MixedRadixNetwork, corpus: Corpus) -> None:
    """Give digits and biases to the tokens that a trained vocabulary of digits meets for the first time.

    Each starts at the mean of its known neighbours' rows, or with none at its own vector in this corpus. No other
    token's row changes.
    """
    tree = model.head.tree
    table = cast(VocabularyTable, tree.rows)
    is_known = torch.cat([table.is_seen.cpu(), torch.tensor([False])])  # The last is for the ends of sequences.
    positions = (~is_known[corpus.tokens] & (corpus.tokens >= 0)).nonzero()[:, 0]
    if not len(positions) or not is_known.any():  # A model may have been trained with its arbitrary codes.
        return
    tokens, places = corpus.tokens[positions].long().unique(return_inverse=True)
    weight = table.weight.float().cpu()
    sums = torch.zeros(len(tokens), weight.shape[1])
    totals = torch.zeros(len(tokens))
    for step in steps():
        found = neighbours(corpus.tokens, positions, step).long()
        usable = is_known[found]
        rows = table.read(found[usable].to(table.codes.device)).float().cpu()
        sums.index_add_(0, places[usable], rows, alpha=1 / abs(step))
        totals += places[usable].bincount(minlength=len(tokens)) / abs(step)

    num_shared = table.axes * table.radix
    with without_autocast(sums):
        vectors = sums / totals.clamp_min(1e-9)[:, None] - weight[num_shared + RARE]
        if not totals.all():
            occurring, own_vectors = _vectors_from_neighbours(corpus, weight.shape[1])
            ascending, order = occurring.sort()
            strangers = order[torch.searchsorted(ascending, tokens[totals == 0])]
            vectors[totals == 0] = own_vectors[strangers] * weight[: table.radix].std()
        codes = encode(vectors, weight[:num_shared].view(table.axes, table.radix, -1))
    known_codes = table.codes.cpu()[is_known[:-1], : table.axes]
    codes = made_distinct(torch.cat([known_codes, codes]), table.radix)[len(known_codes) :]
    biases = _log_shares(corpus.counts)[tokens].to(table.bias)
    with tree.state.editing():
        table.set_digits(tokens, codes, torch.full_like(tokens, RARE))
        table.bias[tokens] = biases.where(tree.live[tokens], table.bias[tokens])


def _raise_lowest_biases(model: MixedRadixNetwork, corpus: Corpus) -> None:
    """Give the tokens that earlier training never saw their biases in this corpus, since those are not trained."""
    tree = model.head.tree
    bias = tree.rows.bias
    is_new = (bias == bias[tree.live].min()) & (corpus.counts > 0).to(bias.device)
    if is_new.any() and bias.any():
        bias.copy_(_log_shares(corpus.counts).to(bias).maximum(bias).where(is_new, bias))


@torch.no_grad()
def add_tokens(model: MixedRadixNetwork, num_tokens: int) -> None:
    """Grow a vocabulary of digits. The new tokens have arbitrary codes, and the lowest bias of the old ones."""
    old = model.head
    if whole_number("new_num_tokens", num_tokens, old.num_labels) == old.num_labels:
        return
    old.tree.state.refresh()
    head = larger_copy(old, num_tokens, num_tokens)
    head.adopt(None)
    rows = head.tree.rows
    rows.weight = old.tree.rows.weight  # An optimizer may hold it.
    rows.bias[old.num_labels :] = old.tree.rows.bias[old.tree.live].min()
    head.tree.state.declare(old.tree.state.index, old.tree.state.is_trained)

    model.classifier = head
    model.tie_vocabulary()
    model.head_is_stored = False
    model.config.num_labels = num_tokens
    model.config.radices = [num_tokens]
    model.config.get_text_config().vocab_size = num_tokens
