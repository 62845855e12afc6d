"""Reading the labels' texts with a model's own backbone: in each training step, and to blend them into the rows."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from ..backbones.batches import Examples, is_read_once
from ..backbones.ngrams.model import NgramModel
from ..heads.fitted import Blend, Fitted
from ..heads.label_sets import joined_labels
from ..heads.labels import IGNORED
from ..heads.torch_utils import evaluating, without_autocast
from ..heads.tree.blending import HeldOut, blend
from ..heads.tree.rescaling import rescale
from ..models.network import MixedRadixNetwork
from ..models.saving import source_processor
from .dataset_encoder import DatasetEncoder
from .sampling import count_labels, random_sample

MAX_TOKENS = 128
TOKENS_AT_ONCE = 2**13
TEXTS_A_STEP = (8, 512)
"""The least and the most that a training step reads."""
TOKEN_SHARES = {True: 4, False: 1}
"""The tokens of text that a step reads for each of its batch's: with n-grams alone to train, and otherwise."""
SAMPLE_ROWS = 4096


class LabelTexts:
    """The labels' tokenized texts, with a frozen backbone's features for them. A label with none has its name read."""

    def __init__(self, model: MixedRadixNetwork) -> None:
        config, tokenizer = model.config, source_processor(model)
        if tokenizer is None:
            raise ValueError(
                "reading the labels' texts needs the tokenizer: pass processing_class to the Trainer, "
                "or set model.processing_class"
            )
        self.source, book = (config.label_names_sha256, config.label_texts_sha256), config.code_book.texts
        texts = [book.get(name, name) for name in config.labels_by_id.values()]
        limit = (
            {}
            if isinstance(model.backbone, NgramModel)
            else {"max_length": min(MAX_TOKENS, tokenizer.model_max_length)}
        )
        self.rows = [np.array(row or [0], np.int32) for row in tokenizer(texts, truncation=True, **limit)["input_ids"]]
        self.lengths = torch.tensor([len(row) for row in self.rows])
        self.pad = getattr(config.get_text_config(), "pad_token_id", None) or 0
        self.pooled: Tensor | None = None

    @classmethod
    def of(cls, model: Any) -> "LabelTexts":
        """Return those that the model holds, unless its labels have changed."""
        source = model.config.label_names_sha256, model.config.label_texts_sha256
        if model.label_text_cache is None or model.label_text_cache.source != source:
            model.label_text_cache = cls(model)
        return model.label_text_cache

    def _inputs(self, model: MixedRadixNetwork, ids: Tensor) -> dict[str, Tensor]:
        lengths = self.lengths[ids]
        mask = torch.arange(int(lengths.max())) < lengths[:, None]
        tokens = torch.from_numpy(np.concatenate([self.rows[index] for index in ids.tolist()])).long()
        inputs = {
            "input_ids": torch.full(mask.shape, self.pad).masked_scatter_(mask, tokens),
            "attention_mask": mask.long(),
        }
        return model.backbone_inputs(inputs)

    @torch.no_grad()
    def _each(self, model: MixedRadixNetwork, ids: Tensor, read: Any) -> Tensor:
        """Return `read(ids)` in evaluation mode, on the CPU, from batches of texts of similar length."""
        order, found = self.lengths[ids].argsort(descending=True), []
        with evaluating(model):
            waiting = ids[order]
            while len(waiting):
                count = 1 + TOKENS_AT_ONCE // int(self.lengths[waiting[0]])
                found.append(read(waiting[:count]).cpu())
                waiting = waiting[count:]
        return torch.cat(found)[order.argsort()]

    def _pooled(self, model: MixedRadixNetwork, ids: Tensor) -> Tensor:
        return self._each(model, ids, lambda part: model.pooled(self._inputs(model, part))[0])

    def _from_pooled(self, model: MixedRadixNetwork, ids: Tensor) -> Tensor:
        if self.pooled is None:
            self.pooled = self._pooled(model, torch.arange(len(self.rows)))
        tokens = self._inputs(model, ids) if model.ngrams else {}
        return model.encode({**tokens, "features": self.pooled[ids].to(model.device)})[0]

    def features(self, model: MixedRadixNetwork, ids: Tensor | None = None) -> Tensor:
        """Return what the head reads for some labels' texts, or for all, on the CPU."""
        if ids is not None:
            return self._each(model, ids, lambda part: model.encode(self._inputs(model, part))[0])
        ids = torch.arange(len(self.rows))
        few = ids[:: len(ids) // 8 + 1]
        if self.pooled is not None and not torch.allclose(self._pooled(model, few), self.pooled[few], 1e-3, 1e-4):
            self.pooled = None  # The backbone has changed.
        return self._each(model, ids, lambda part: self._from_pooled(model, part))

    @torch.compiler.disable
    def for_step(self, model: MixedRadixNetwork, inputs: Mapping[str, Any], labels: Tensor) -> tuple[Tensor, Tensor]:
        """Return as many of a batch's label ids as are cheap to read, and their texts' features with gradients."""
        ids = labels.cpu().clamp_min(0).max()[None] if (labels < 0).all() else labels[labels >= 0].cpu().unique()
        ids = ids[torch.randperm(len(ids))[: TEXTS_A_STEP[1]]]
        weights = itertools.chain(model.backbone.parameters(), getattr(model, "dense", model.backbone).parameters())
        frozen = inputs.get("features") is not None or not any(weight.requires_grad for weight in weights)
        if (tokens := inputs.get("input_ids")) is not None and (model.ngrams or not frozen):
            budget = TOKEN_SHARES[frozen or isinstance(model.backbone, NgramModel)] * tokens.numel()
            ids = ids[: max(TEXTS_A_STEP[0], int((self.lengths[ids].cumsum(0) <= budget).sum()))]
        if frozen:
            return ids.to(model.device), self._from_pooled(model, ids)
        self.pooled = None
        return ids.to(model.device), model.encode(self._inputs(model, ids))[0]


def with_texts(model: MixedRadixNetwork, features: Any, labels: Any, counts: Any) -> tuple[Tensor, Tensor, Any]:
    """Return `labelled_sample`'s three results, which may be None, with each label's text as one more example."""
    texts, ids = LabelTexts.of(model).features(model), torch.arange(model.head.num_labels)
    ids = F.pad(ids[:, None], (0, 1), value=IGNORED) if model.head.plan.multi_label else ids
    if features is None:
        return texts, ids, None
    return torch.cat([features, texts]), joined_labels([labels, ids]), counts + 1


def unit_queries(model: MixedRadixNetwork, features: Tensor) -> Tensor:
    """Return the fp32 queries of features, at length 1, on the head's device."""
    tree, device = model.head.tree, model.head.device
    return torch.cat([F.normalize(tree.queries(part.to(device, tree.dtype)).float()) for part in features.split(4096)])


@torch.no_grad()
def blend_texts(encoder: DatasetEncoder, train: Examples, held_out: Sequence[Tensor] | None) -> None:
    """Put the labels' texts into the trained rows.

    Args:
        train: The training set, which says how many examples each label had.
        held_out: `[n, hidden]` features and `[n, most]` labels, on which the texts' share is chosen.
    """
    model: Any = encoder.model
    model.sync_config()
    head = model.head
    tree = head.tree
    head.plan.check_trainable()
    if not is_read_once(train):
        head.label_counts.copy_(head.label_counts.maximum(count_labels(encoder, train).to(head.device)))
    counts = head.label_counts[:-1]
    text_features = LabelTexts.of(model).features(model)
    # The rows of labels with no example are made anew, and lie elsewhere than those that the groups were made of.
    must_place = head.plan.routed and bool((counts == 0).any())

    def on_head(features: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        return features.to(head.device, tree.dtype), labels.to(head.device)

    held = None if held_out is None else on_head(*held_out)
    typical = held
    if (must_place or (head.plan.multi_label and held is None)) and not is_read_once(train):
        typical = on_head(*random_sample(encoder, train, SAMPLE_ROWS, "dataset"))
    with without_autocast(head.status):
        judge = None if held is None else HeldOut(tree.queries(held[0]).float(), held[1])
        extras = blend(tree.rows, unit_queries(model, text_features), counts, judge, head.fitted.blend)
        tree.state.record_fitted(Fitted(blend=Blend(*extras)))
        if must_place:
            tree.place(text_features if typical is None else typical[0], counts, None, restart=False)
        examples = held or typical
        if head.plan.multi_label and examples is not None:
            normaliser = tree.best(examples[0], 1).normalisers.median()
            with tree.state.editing():
                tree.odds.start(normaliser)
            rescale(tree, *examples)
    if dist.is_initialized():
        head.broadcast()
    model.label_text_cache = None
