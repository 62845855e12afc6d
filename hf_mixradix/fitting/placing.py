"""Placing a model's labels, and starting an untrained head, from a sample of a data set."""

from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor

from ..backbones.batches import Collator, Examples, is_read_once, row_count, shuffled_rows
from ..backbones.ngrams.model import NgramModel
from ..heads.head import MixedRadixClassificationHead
from ..heads.label_sets import joined_labels
from ..heads.tree.negatives import smoothed_counts
from ..models.network import MixedRadixNetwork
from .dataset_encoder import DatasetEncoder
from .finishing import SEARCH_EXAMPLES
from .hybrid import fit_hybrid_ngrams
from .label_texts import LabelTexts, texts_as_examples
from .sampling import labelled_sample
from .sequences import SequenceCollator
from .vocabulary import fit_vocabulary

# Chosen by hand.
ROUTING_FEATURES = 2048
"""The routing of a vocabulary that trained without it is fitted to this many positions. Only an export follows it."""
HELD_OUT_SHARE = 8
"""One in this many of a trained head's examples measures its new routing."""


def place_labels(
    model: MixedRadixNetwork,
    dataset: Examples | None = None,
    data_collator: Collator | None = None,
    *,
    batch_size: int = 32,
    progress: bool = True,
    restart: bool | None = None,
    vectors: Tensor | None = None,
) -> None:
    """Place the labels from a bounded sample of the data, as `MixedRadixTrainer` does before its first step.

    With several processes, call it on all of them.

    Args:
        dataset: Labelled model inputs: a data set, a list of examples, a stream or a DataLoader. A model with
            `label_texts` needs none: it can then predict from those alone.
        data_collator: Makes a batch from examples. The default pads on the right.
        restart: See the head's `place_labels`.
        vectors: `[vocabulary, any width]`, from which an untrained language model's rows or digits start, in place of
            the tokens that occur around each.
    """
    model.sync_config()
    head = model.head
    from_texts_alone = model.reads_label_texts and (dataset is None or row_count(dataset) == 0)
    if from_texts_alone:
        dataset = [{"input_ids": tokens} for tokens in LabelTexts.of(model).token_ids]
        data_collator = None
    elif dataset is None:
        raise ValueError("place_labels needs a dataset, unless the model has label_texts to read")
    if dist.is_initialized():  # Each process drew its own random start.
        head.broadcast()
        if isinstance(model.backbone, NgramModel):
            model.backbone.table.broadcast()

    if model.can_generate() and data_collator is None:
        data_collator = SequenceCollator(model)
    if model.can_generate() and not is_read_once(dataset):
        has_started = fit_vocabulary(model, dataset, cast(Collator, data_collator), vectors)
        if has_started or head.plan.options.vocabulary:
            return
    elif vectors is not None or head.plan.options.vocabulary:
        raise ValueError("vectors and digits are for a language model, on a data set that can be read twice")

    is_trained = head.is_trained
    restarts = not is_trained if restart is None else restart
    encoder = DatasetEncoder(model, data_collator, batch_size, progress)
    if restarts and not head.adopted:
        encoder.estimate_batch_norm(dataset)
    if restarts or not is_trained:
        fit_hybrid_ngrams(model, dataset, data_collator, batch_size)
    if from_texts_alone:
        features, labels = texts_as_examples(model)
        counts = None
    else:
        features, labels, counts = _sample_and_counts(encoder, dataset)
        if restarts and model.reads_label_texts:
            features, labels, counts = _with_label_texts(model, features, labels, counts)

    if not dist.is_initialized() or dist.get_rank() == 0:
        if is_trained and head.plan.routed and not restarts:
            _place_and_settle(head, features, labels, counts)
        else:
            head.place_labels(features, labels, counts=counts, restart=restarts)
    if dist.is_initialized():
        head.broadcast()
    if counts is not None and not model.can_generate():
        head.tree.sample_by(smoothed_counts(counts))


def place_trained_vocabulary(encoder: DatasetEncoder, dataset: Examples) -> None:
    """Group the tokens of a model that was trained without routing, so that it can search."""
    head = encoder.model.head
    features, labels = encoder.features(shuffled_rows(dataset, ROUTING_FEATURES), ROUTING_FEATURES)
    assert labels is not None  # A language model's are dummies.
    if not dist.is_initialized() or dist.get_rank() == 0:
        head.place_labels(features[:ROUTING_FEATURES], labels[:ROUTING_FEATURES], restart=False)
    if dist.is_initialized():
        head.broadcast()


def _sample_and_counts(encoder: DatasetEncoder, dataset: Examples) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return features, their labels and each label's count, which a head that saves its counts is given too."""
    head = encoder.model.head
    features, labels, counts = labelled_sample(encoder, dataset)
    if counts is None:
        return features, labels, None
    if hasattr(head, "label_counts"):
        head.label_counts.copy_(counts.to(head.device).maximum(head.label_counts))
    return features, labels, counts[:-1]


def _with_label_texts(
    model: MixedRadixNetwork, features: Tensor, labels: Tensor, counts: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Add each label's text to the sample, as one more example of it."""
    assert counts is not None  # Only a tree reads label texts.
    text_features, text_labels = texts_as_examples(model)
    return torch.cat([features, text_features]), joined_labels([labels, text_labels]), counts + 1


def _place_and_settle(
    head: MixedRadixClassificationHead, features: Tensor, labels: Tensor, counts: Tensor | None
) -> None:
    """Rows that were trained without routing may need any beam, so some examples are kept to measure it."""
    held = min(SEARCH_EXAMPLES, len(labels) // HELD_OUT_SHARE)
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    head.place_labels(features[order[held:]], labels[order[held:]], counts=counts, restart=False)
    if held:
        head.settle_beam(features[order[:held]], least=head.plan.default_beam)
