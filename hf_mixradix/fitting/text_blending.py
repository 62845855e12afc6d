"""Blending the labels' texts into a trained model's rows."""

from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.distributed as dist
from torch import Tensor

from ..backbones.batches import Examples, is_read_once
from ..heads.fitted import Blend
from ..heads.torch_utils import without_autocast
from ..heads.tree.blending import HeldOut, blend
from ..heads.tree.rescaling import Sample, rescale
from ..heads.tree.tree import Tree
from ..models.network import MixedRadixNetwork
from .dataset_encoder import DatasetEncoder
from .label_texts import SAMPLE_SIZE, LabelTexts, unit_queries
from .sampling import count_labels, random_sample


@torch.no_grad()
def blend_texts(
    encoder: DatasetEncoder, train: Examples, held_out: Sequence[Tensor] | None, like: Blend | None = None
) -> None:
    """Blend the embeddings of the labels' texts into the trained rows.

    Args:
        train: The training set, which says how many examples each label had.
        held_out: `[n, hidden]` features and `[n, max labels]` ids, on which the blend's coefficients are fitted.
        like: Another model's blend, to use in place of those.
    """
    model = encoder.model
    model.sync_config()
    head = model.head
    tree = head.tree
    head.plan.check_trainable()
    can_read_train = not is_read_once(train)
    if can_read_train:
        head.label_counts.copy_(head.label_counts.maximum(count_labels(model, train).to(head.device)))
    counts = head.label_counts[:-1]
    text_features = LabelTexts.of(model).features(model)

    def on_head(features: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        return features.to(head.device, tree.dtype), labels.to(head.device)

    # The rows of labels with no example are made anew, and so no longer fit the groups that they are in.
    must_place = head.plan.routed and bool((counts == 0).any())
    held = None if held_out is None else on_head(*held_out)
    needs_training_sample = must_place or (head.plan.multi_label and held is None)
    typical = held
    if needs_training_sample and can_read_train:
        typical = on_head(*random_sample(encoder, train, SAMPLE_SIZE, "dataset"))

    with without_autocast(head.status):
        _blend_rows(model, text_features, counts, held, like)
        if must_place:
            routing_features = text_features if typical is None else typical[0]
            tree.place(routing_features, counts, None, restart=False)
        examples = typical if held is None else held
        if head.plan.multi_label and examples is not None:
            _refit_log_odds(tree, *examples)
    if dist.is_initialized():
        head.broadcast()
    LabelTexts.forget(model)


def _blend_rows(
    model: MixedRadixNetwork,
    text_features: Tensor,
    counts: Tensor,
    held_out: tuple[Tensor, Tensor] | None,
    like: Blend | None,
) -> None:
    """Change the rows, and record the blend, which labels that are added later will use."""
    tree = model.head.tree
    validation = None
    if held_out is not None:
        features, labels = held_out
        validation = HeldOut(tree.queries(features).float(), labels)
    texts = unit_queries(model, text_features)
    blended = blend(tree.rows, texts, counts, validation, model.head.fitted.blend, like)
    tree.state.record_fitted(replace(tree.state.current.after_head_change(), blend=blended))


def _refit_log_odds(tree: Tree, features: Tensor, labels: Tensor) -> None:
    """Fit a multi-label tree's log-odds again, since blending has changed the scale of its logits."""
    normaliser = tree.best(features, 1).normalisers.median()
    with tree.state.editing():
        tree.odds.start(normaliser)
    rescale(tree, [Sample(tree, features, labels)])
