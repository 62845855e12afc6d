"""Encoding the labels' texts with a model's own backbone: for placement, training steps and blending."""

import threading
from collections.abc import Callable, Mapping
from typing import Protocol, cast

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from ..backbones.ngrams.model import NgramModel
from ..heads.labels import IGNORED
from ..heads.torch_utils import evaluating
from ..models.network import MixedRadixNetwork
from ..models.saving import source_processor
from .collator import pad_token_id

# Chosen by hand.
MAX_TEXT_TOKENS = 128
"""A Transformer reads this many of a label text's tokens."""
MIN_TEXTS_PER_STEP = 8
MAX_TEXTS_PER_STEP = 512
NGRAM_TOKEN_RATIO = 4
TRANSFORMER_TOKEN_RATIO = 1
"""The tokens of label text that a step may read for each token of its batch, by what is being trained."""
MAX_PADDING_RATIO = 4
"""With their padding, the texts that a Transformer trains on may be this many times that budget."""
SAMPLE_SIZE = 4096
"""The training examples, or label texts, that stand for all of them."""
CACHE_PROBES = 8
CACHE_RTOL = 1e-3
CACHE_ATOL = 1e-4
"""Cached features are kept if at most this many texts, encoded again, match them this closely."""

# These bound memory.
TOKENS_PER_BATCH = 2**13
QUERIES_PER_BATCH = 4096

_tokenizing = threading.Lock()
"""DataParallel's replicas run in threads, and share a tokenizer that only one may use at a time."""


class _HasLabelTextCache(Protocol):
    """Every task class. They are defined in a higher layer."""

    label_text_cache: "LabelTexts | None"


class LabelTexts:
    """The labels' tokenized texts, with a frozen backbone's features for them. A label with no text uses its name."""

    def __init__(self, model: MixedRadixNetwork) -> None:
        self.digests = _label_digests(model)
        self.token_ids = _tokenize_label_texts(model)
        """One array for each label."""
        self.lengths = torch.tensor([len(ids) for ids in self.token_ids])
        self.pad_token_id = pad_token_id(model)
        self.pooled: Tensor | None = None
        """`[num_labels, hidden]` on the CPU: the backbone's pooled features, without any n-grams'."""

    @classmethod
    def of(cls, model: MixedRadixNetwork) -> "LabelTexts":
        """Return the model's cached instance, or make and cache one if it has none or its labels have changed."""
        owner = cast(_HasLabelTextCache, model)
        with _tokenizing:
            if owner.label_text_cache is None or owner.label_text_cache.digests != _label_digests(model):
                owner.label_text_cache = cls(model)
            return owner.label_text_cache

    @staticmethod
    def forget(model: MixedRadixNetwork) -> None:
        """Free the model's cached instance."""
        cast(_HasLabelTextCache, model).label_text_cache = None

    def features(self, model: MixedRadixNetwork, labels: Tensor | None = None) -> Tensor:
        """Return the head's `[n, hidden]` inputs for the texts of `[n]` labels, or of all labels, on the CPU."""
        if labels is not None:
            return self._in_batches(self._encode, model, labels)
        self._drop_stale_features(model)
        return self._in_batches(self._encode_from_cache, model, torch.arange(len(self.token_ids)))

    def for_step(self, model: MixedRadixNetwork, inputs: Mapping[str, Tensor], labels: Tensor) -> tuple[Tensor, Tensor]:
        """Choose as many of a training batch's labels as are cheap to encode.

        Returns:
            `[n]` distinct label ids, and their texts' `[n, hidden]` features, with gradients.
        """
        chosen = labels[labels >= 0].cpu().unique()
        if not len(chosen):  # The loss needs at least one text.
            chosen = chosen.new_zeros(1)
        chosen = chosen[torch.randperm(len(chosen))[:MAX_TEXTS_PER_STEP]]

        is_frozen = inputs.get("features") is not None or not _trains_backbone(model)
        reads_tokens = model.ngrams is not None or not is_frozen
        input_ids = inputs.get("input_ids")
        if reads_tokens and input_ids is not None:
            only_ngrams = is_frozen or isinstance(model.backbone, NgramModel)
            ratio = NGRAM_TOKEN_RATIO if only_ngrams else TRANSFORMER_TOKEN_RATIO
            chosen = self._within_budget(chosen, ratio * input_ids.numel(), encodes_padding=not only_ngrams)

        if is_frozen:
            features = self._encode_from_cache(model, chosen)
        else:
            self.pooled = None
            features = self._encode(model, chosen)
        return chosen.to(model.device), features

    def _within_budget(self, labels: Tensor, max_tokens: int, encodes_padding: bool) -> Tensor:
        """Return the first labels whose texts together have at most `max_tokens`, but `MIN_TEXTS_PER_STEP` at least."""
        lengths = self.lengths[labels]
        fits = lengths.cumsum(0) <= max_tokens
        if encodes_padding:  # One long text makes all the others as long.
            padded_sizes = lengths.cummax(0).values * torch.arange(1, len(labels) + 1)
            fits &= padded_sizes <= MAX_PADDING_RATIO * max_tokens
        return labels[: max(MIN_TEXTS_PER_STEP, int(fits.sum()))]

    def _model_inputs(self, model: MixedRadixNetwork, labels: Tensor) -> dict[str, Tensor]:
        """Return the labels' texts as a batch, padded on the right."""
        lengths = self.lengths[labels]
        mask = torch.arange(int(lengths.max())) < lengths[:, None]
        tokens = np.concatenate([self.token_ids[label] for label in labels.tolist()])
        input_ids = torch.full(mask.shape, self.pad_token_id).masked_scatter_(mask, torch.from_numpy(tokens).long())
        return model.backbone_inputs({"input_ids": input_ids, "attention_mask": mask.long()})

    def _encode(self, model: MixedRadixNetwork, labels: Tensor) -> Tensor:
        features, _ = model.encode(self._model_inputs(model, labels))
        return features

    def _pool(self, model: MixedRadixNetwork, labels: Tensor) -> Tensor:
        features, _ = model.pooled(self._model_inputs(model, labels))
        return features

    def _encode_from_cache(self, model: MixedRadixNetwork, labels: Tensor) -> Tensor:
        """Do `_encode` with the backbone's cached features. N-grams may be training, so theirs are computed anew."""
        if self.pooled is None:
            self.pooled = self._in_batches(self._pool, model, torch.arange(len(self.token_ids)))
        inputs = {} if model.ngrams is None else self._model_inputs(model, labels)
        inputs["features"] = self.pooled[labels].to(model.device)
        features, _ = model.encode(inputs)
        return features

    def _drop_stale_features(self, model: MixedRadixNetwork) -> None:
        """Forget the cached features if the backbone now gives others for a few of the texts."""
        if self.pooled is None:
            return
        num_labels = len(self.token_ids)
        probes = torch.arange(0, num_labels, num_labels // CACHE_PROBES + 1)
        current = self._in_batches(self._pool, model, probes)
        if not torch.allclose(current, self.pooled[probes], CACHE_RTOL, CACHE_ATOL):
            self.pooled = None

    @torch.no_grad()
    def _in_batches(
        self, encode: Callable[[MixedRadixNetwork, Tensor], Tensor], model: MixedRadixNetwork, labels: Tensor
    ) -> Tensor:
        """Return `encode(model, labels)` on the CPU, computed in evaluation mode on texts of similar length."""
        longest_first = self.lengths[labels].argsort(descending=True)
        remaining = labels[longest_first]
        features = []
        with evaluating(model):
            while len(remaining):
                batch_size = 1 + TOKENS_PER_BATCH // int(self.lengths[remaining[0]])
                features.append(encode(model, remaining[:batch_size]).cpu())
                remaining = remaining[batch_size:]
        return torch.cat(features)[longest_first.argsort()]


def required_tokenizer(model: MixedRadixNetwork, purpose: str) -> PreTrainedTokenizerBase:
    """Return a text model's tokenizer, or raise a ValueError that names what it is needed for."""
    tokenizer = source_processor(model)
    if tokenizer is None:
        raise ValueError(
            f"{purpose} needs the tokenizer: pass processing_class to the Trainer, or set model.processing_class"
        )
    return cast(PreTrainedTokenizerBase, tokenizer)


def _label_digests(model: MixedRadixNetwork) -> tuple[str | None, str | None]:
    return model.config.label_names_sha256, model.config.label_texts_sha256


def _tokenize_label_texts(model: MixedRadixNetwork) -> list[NDArray[np.int32]]:
    tokenizer = required_tokenizer(model, "reading the labels' texts")
    text_of_name = model.config.code_book.texts
    texts = [text_of_name.get(name, name) for name in model.config.labels_by_id.values()]
    if isinstance(model.backbone, NgramModel):
        encoded = tokenizer(texts, truncation=True)
    else:
        encoded = tokenizer(texts, truncation=True, max_length=min(MAX_TEXT_TOKENS, tokenizer.model_max_length))
    # An empty text gets one token, since pooling needs a position.
    return [np.array(ids if ids else [0], np.int32) for ids in encoded["input_ids"]]


def _trains_backbone(model: MixedRadixNetwork) -> bool:
    """Whether any weight that the pooled features depend on is being trained."""
    parts = (model.backbone, model.dense) if model.config.dense_layers else (model.backbone,)
    if next(model.parameters(), None) is not None:
        return any(weight.requires_grad for part in parts for weight in part.parameters())
    # A DataParallel replica has no parameters: its copies of them are plain attributes.
    attributes = (value for part in parts for module in part.modules() for value in vars(module).values())
    return any(isinstance(value, Tensor) and value.requires_grad for value in attributes)


def texts_as_examples(model: MixedRadixNetwork) -> tuple[Tensor, Tensor]:
    """Return every label's text as an example of it: `[num_labels, hidden]` features, and their labels."""
    features = LabelTexts.of(model).features(model)
    labels = torch.arange(model.head.num_labels)
    if model.head.plan.multi_label:
        labels = F.pad(labels[:, None], (0, 1), value=IGNORED)
    return features, labels


def unit_queries(model: MixedRadixNetwork, features: Tensor) -> Tensor:
    """Return the tree's queries for `[n, hidden]` features, L2-normalised, in fp32 and on the head's device."""
    tree = model.head.tree
    queries = []
    for batch in features.split(QUERIES_PER_BATCH):
        batch = batch.to(model.head.device, tree.dtype)
        queries.append(F.normalize(tree.queries(batch).float()))
    return torch.cat(queries)
