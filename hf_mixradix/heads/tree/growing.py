"""Adding labels to a tree. Old ids, rows and leading digits stay; a new label joins a group that search visits."""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...codes.clustering import assign_with_room, rank_among_equals
from ..fitted import Fitted
from ..head import MixedRadixClassificationHead
from ..initialise import class_sums
from ..state import IndexState
from .routing import init_routing
from .tree import Tree

# Chosen by hand.
NEAR_GROUPS = 4
NEAR_SHARE = 0.95
"""Groups grow until this share of the new labels is in one of the `NEAR_GROUPS` that their examples reach first."""
RADIX_GROWTH = 1 / 8
"""The share by which they grow for each try."""
NEW_NORM_RATIO = 0.85
"""A new row's norm over a trained one's. It points straight at its examples, and would otherwise win those of the
labels near it too."""
PEERS = 64
"""How many old labels, with about as many examples, a new label's norm and bias are taken from."""
PLAIN_MARGIN = 1.0
"""A new plain row beats the best old one by this logit on its own examples' mean, and trails it by as much on the
mean of all features."""
LABEL_CHUNK = 64
GROUP_CHUNK = 256
"""How many new labels are scored at once against all labels, and against all groups."""


class TextRows(NamedTuple):
    """Rows that were made from the texts of `m` of the new labels."""

    ids: Tensor
    weight: Tensor
    """`[m, width]`."""
    bias: Tensor
    shares: Tensor
    """`[m]`: each row's weight in an average with the row that was made from its label's examples."""


def check_can_grow(head: MixedRadixClassificationHead) -> None:
    plan = head.plan
    if not plan.has_rows or plan.options.label_shape or any(plan.orders):
        raise ValueError("labels can be added only to a tree of unordered labels, since only it has a row for each")
    plan.check_trainable()


@torch.no_grad()
def with_more_labels(
    head: MixedRadixClassificationHead,
    features: Tensor,
    labels: Tensor,
    counts: Tensor,
    text_rows: TextRows | None = None,
) -> MixedRadixClassificationHead:
    """Return a head with more labels, made from `[n, hidden]` features and their `[n]` new ids.

    Args:
        counts: `[new labels]`: how many examples each has, not counting its text.
    """
    check_can_grow(head)
    num_old = head.num_labels
    head.tree.state.refresh()
    means = _mean_queries(head.tree, features, labels - num_old, len(counts))
    last_radix, codes = _new_codes(head, means)

    grown = larger_copy(head, num_old + len(counts), last_radix)
    rows = grown.tree.rows
    weight, bias = _new_rows(head.tree, means)
    rows.weight[num_old:] = weight
    rows.bias[num_old:] = bias
    # A head knows its labels' counts if it is multi-label or reads their texts.
    if hasattr(head, "label_counts"):
        if head.plan.options.normalize and head.is_trained:
            _match_peers(grown.tree, head.label_counts[:-1].cpu(), counts)
        grown.keep_counts()
        grown.label_counts[:num_old] = head.label_counts[:-1]
        grown.label_counts[-1] = head.label_counts[-1]
    if text_rows is not None:
        _mix_in(grown.tree, text_rows)
    grown.tree.placement.place(codes)
    _carry_over_state(head.tree, grown.tree)
    return grown


def _mean_queries(tree: Tree, features: Tensor, classes: Tensor, num_classes: int) -> Tensor:
    """Return the fp32 `[classes, width]` mean query of each class."""
    weight = tree.rows.weight

    def queries(chunk: Tensor) -> Tensor:
        return tree.queries(chunk.to(weight.dtype))

    sums = class_sums(features, classes, queries, num_classes, tree.plan.width, weight.device)
    sizes = classes.bincount(minlength=num_classes).to(sums)
    return sums / sizes[:, None]


def larger_copy(head: MixedRadixClassificationHead, num_labels: int, last_radix: int) -> MixedRadixClassificationHead:
    """Return a head with this one's settings and weights. Its new rows and its placement are still to be set."""
    plan = head.plan
    options = replace(
        plan.options,
        radices=(last_radix, *head.radices[1:]),
        beam_width=head.chosen_beam,
        label_smoothing=head.label_smoothing,
    )
    if plan.options.placement == "taxonomy":
        options = replace(options, prefix_counts=(*plan.counts[:-1], num_labels))
    elif not plan.options.vocabulary:
        options = replace(options, placement="learned")
    grown = MixedRadixClassificationHead(head.hidden_size, num_labels, axis_weights=head.axis_weights, **vars(options))
    weight = head.tree.rows.weight
    grown.to(weight.device, weight.dtype).train(head.training)
    if head.class_weights is not None:
        num_new = num_labels - head.num_labels
        grown.class_weights = F.pad(head.class_weights, (0, num_new), value=float(head.class_weights.mean()))

    grown_tensors = grown.tree.state_dict()
    for name, tensor in head.tree.state_dict().items():
        if not name.startswith("layout."):
            grown_tensors[name][: len(tensor)] = tensor
    return grown


def _carry_over_state(tree: Tree, grown: Tree) -> None:
    """Give the grown tree what still holds of the old one's state, and routing if it has only now come to need it."""
    fitted = tree.state.fitted
    index = tree.state.index
    # The early-stop margin was tuned without the new labels.
    search = None if fitted.search is None else fitted.search._replace(early_stop=0)
    if grown.plan.routed and not tree.plan.routed:
        all_labels = torch.arange(grown.plan.num_labels, device=grown.rows.weight.device)
        prefixes = grown.layout.prefixes(all_labels)
        init_routing(grown.tables[:-1], grown.rows, prefixes, unit=tree.plan.options.normalize)
        # This routing has not been measured.
        search = None
        if index is not IndexState.ABSENT:
            index = IndexState.STALE
    grown.state.declare(index, tree.state.is_trained)
    grown.state.record_fitted(Fitted(blend=fitted.blend, search=search))
    grown.state.was_calibrated = tree.state.was_calibrated
    if not tree.live.all():  # A new label may have joined a group whose labels were all removed.
        grown.set_live(grown.live)


def _new_rows(tree: Tree, means: Tensor) -> tuple[Tensor, Tensor]:
    """Return `[m, width]` rows and `[m]` biases for labels whose mean queries are `means`."""
    if not tree.plan.options.normalize:
        return _new_plain_rows(tree, means)
    norm = tree.median_row_norm
    if tree.state.is_trained:
        norm *= NEW_NORM_RATIO
    median_bias = tree.rows.bias[tree.live].float().median()
    return F.normalize(means) * norm, median_bias.expand(len(means))


def _new_plain_rows(tree: Tree, means: Tensor) -> tuple[Tensor, Tensor]:
    """Plain rows have no set scale, so a label starts from the best old row for its examples, tilted towards them."""
    nearest = torch.cat([tree.rows(chunk.to(tree.dtype)).argmax(1) for chunk in means.split(LABEL_CHUNK)])
    centre = tree.centre.float()
    centred = means - centre
    tilts = 2 * PLAIN_MARGIN * centred / centred.square().sum(1, keepdim=True).clamp_min(1e-12)
    weight = tree.rows.weight[nearest].float() + tilts
    if not tree.plan.options.bias:
        return weight, weight.new_zeros(len(weight))
    return weight, tree.rows.bias[nearest].float() - tilts @ centre - PLAIN_MARGIN


def _match_peers(tree: Tree, old_counts: Tensor, new_counts: Tensor) -> None:
    """Give new rows the norm and the bias of old labels with as many examples, since most old ones may have none."""
    rows = tree.rows
    num_old = len(old_counts)
    seen = (tree.live[:num_old].cpu() & (old_counts > 0)).nonzero()[:, 0]
    if not len(seen):
        return
    for count in new_counts[new_counts > 0].unique().tolist():
        distances = (old_counts[seen] / count).log().abs()
        peers = seen[distances.topk(min(PEERS, len(seen)), largest=False).indices]
        ids = num_old + (new_counts == count).nonzero()[:, 0]
        norm = NEW_NORM_RATIO * rows.weight[peers].norm(dim=1).median()
        rows.weight[ids] = norm * F.normalize(rows.weight[ids])
        rows.bias[ids] = rows.bias[peers].median()


def _mix_in(tree: Tree, text_rows: TextRows) -> None:
    weight = tree.rows.weight
    bias = tree.rows.bias
    ids = text_rows.ids
    shares = text_rows.shares.to(weight)
    weight[ids] = weight[ids].lerp(text_rows.weight.to(weight), shares[:, None])
    bias[ids] = bias[ids].lerp(text_rows.bias.to(weight), shares)


def _new_codes(head: MixedRadixClassificationHead, means: Tensor) -> tuple[int, Tensor]:
    """Assign each new label to a group of siblings. Return the last level's radix, and the codes of all labels."""
    tree = head.tree
    old_labels = torch.arange(head.num_labels, device=means.device)
    old_codes = head.code.from_digits(head.digits(old_labels))
    old_radix = head.radices[0]
    group_codes, old_groups, group_sizes = (old_codes // old_radix).unique(return_inverse=True, return_counts=True)

    # A group is represented by its routing row, or else by the sum of its labels' rows.
    group_rows = means.new_zeros(len(group_codes), means.shape[1])
    if tree.plan.routed:
        parents = tree.layout.prefixes(old_labels)[-2]
        group_rows[old_groups] = tree.tables[-2].weight[parents].float()
    else:
        group_rows.index_add_(0, old_groups, tree.rows.weight.float())
    vectors = means if tree.plan.options.normalize else means - tree.centre.float()

    min_radix = max(old_radix, math.ceil((head.num_labels + len(means)) / len(group_codes)))
    if tree.plan.routed:
        radix, new_groups = _assign_to_near_groups(vectors, group_rows, group_sizes, min_radix)
    else:  # Every label is scored, so any group will do.
        radix = min_radix
        new_groups = assign_with_room(vectors, group_rows, radix - group_sizes)

    new_digits = group_sizes[new_groups] + rank_among_equals(new_groups)
    last_digits = torch.cat([rank_among_equals(old_groups), new_digits])
    groups = torch.cat([old_groups, new_groups])
    return radix, group_codes[groups] * radix + last_digits


def _assign_to_near_groups(vectors: Tensor, group_rows: Tensor, group_sizes: Tensor, radix: int) -> tuple[int, Tensor]:
    """Raise `radix` until most of `[m, width]` vectors find room in a near group. Return it, and their `[m]` groups."""
    num_near = min(NEAR_GROUPS, len(group_rows))
    near_groups = torch.cat([(chunk @ group_rows.T).topk(num_near).indices for chunk in vectors.split(GROUP_CHUNK)])
    while True:
        groups = assign_with_room(vectors, group_rows, radix - group_sizes)
        is_near = (near_groups == groups[:, None]).any(1)
        if is_near.float().mean() >= NEAR_SHARE:
            return radix, groups
        radix += max(1, int(radix * RADIX_GROWTH))
