"""Reading the tokens of a language model's training set, without running the model."""

from collections.abc import Iterable
from typing import NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from ..backbones.batches import Batch, Collator, Example, Examples, batches, label_column, shuffled_rows
from ..heads.labels import IGNORED, checked_labels
from ..models.network import MixedRadixNetwork

# Chosen by hand.
BATCH_SIZE = 64


class Corpus(NamedTuple):
    tokens: Tensor
    """int32 `[n]`: the inputs without their padding, and -1 after each sequence."""
    counts: Tensor
    """`[vocabulary]`: how often each token is a label."""


def read_corpus(model: MixedRadixNetwork, dataset: Examples, collator: Collator, limit: int) -> Corpus:
    """Read about `limit` tokens, from examples in a random order, or from a stream in its own.

    They are collated as for training, since a collator may be what makes their tokens or their labels.
    """
    examples = cast(Iterable[Example], shuffled_rows(dataset, limit))
    tokens = []
    labels = []
    num_read = 0
    for pending in batches(examples, collator, BATCH_SIZE):
        batch_tokens, batch_labels = _tokens_and_labels(pending(), model.head.num_labels)
        tokens.append(batch_tokens.int())
        labels.append(batch_labels.int())
        num_read += max(len(batch_tokens), len(batch_labels))
        if num_read >= limit:
            break
    if not any(map(len, labels)):
        raise ValueError(f"the data set has no token to learn: it is empty, or all its labels are {IGNORED}")
    return Corpus(torch.cat(tokens), torch.cat(labels).bincount(minlength=model.head.num_labels))


def _tokens_and_labels(batch: Batch, vocabulary: int) -> tuple[Tensor, Tensor]:
    """Return a batch's part of `Corpus.tokens`, and its `[m]` labels. Either column stands in for a missing other."""
    column = label_column(batch) or ("shift_labels" if "shift_labels" in batch else "input_ids")
    if column not in batch:
        raise ValueError(f"a batch has {', '.join(batch)}, but a language model needs input_ids or labels")
    given = torch.as_tensor(batch[column]).cpu()
    if given.is_floating_point() and given.ndim == 3:  # Soft labels count as their likeliest token.
        given = given.argmax(2).where(given[..., 0] != IGNORED, IGNORED)
    labels = checked_labels(given, None, (vocabulary,))
    inputs = torch.as_tensor(batch.get("input_ids", labels)).cpu()
    if labels.shape != inputs.shape:
        raise ValueError(f"{column} has shape {tuple(labels.shape)}, but input_ids has {tuple(inputs.shape)}")
    mask = batch.get("attention_mask")
    is_token = labels != IGNORED
    if mask is not None and mask.shape == inputs.shape:
        is_token = torch.as_tensor(mask).cpu().bool()
    if "sample_weights" in batch:  # What has a weight of 0 is to teach nothing.
        is_weighted = torch.as_tensor(batch["sample_weights"]).cpu().view(len(labels), -1) > 0
        labels = labels.where(is_weighted, IGNORED)
        is_token = is_token & is_weighted.any(1, keepdim=True)
    if is_token.any() and not 0 <= inputs[is_token].min() <= inputs[is_token].max() < vocabulary:
        raise ValueError(f"input_ids must be from 0 to {vocabulary - 1}; set the config's vocab_size to fit the data")
    with_ends = F.pad(inputs, (0, 1), value=-1)
    return with_ends[F.pad(is_token, (0, 1), value=True)], labels[is_token & (labels != IGNORED)]
