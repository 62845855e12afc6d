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

NEAR_GROUPS = 4
"""A new label must sit in one of the groups that its examples are routed to first."""
NEAR_SHARE = 0.95
PEERS = 64
NEW_LENGTH = 0.85
"""A new row's, over a trained one's. It points straight at its examples, and would otherwise take its rivals' too."""


class TextRows(NamedTuple):
    """Rows that were made from `[m]` new labels' texts, and the share that each has beside its examples' row."""

    ids: Tensor
    weight: Tensor
    bias: Tensor
    shares: Tensor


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
    examples: Tensor,
    given: TextRows | None = None,
) -> MixedRadixClassificationHead:
    """Return a head with more labels, made from `[n, hidden]` features and their `[n]` new ids.

    Args:
        examples: How many each new label has, not counting its text.
    """
    plan, old, count = head.plan, head.num_labels, len(examples)
    check_can_grow(head)
    tree, rows = head.tree, head.tree.rows.weight
    tree.state.refresh()
    sums = class_sums(features, labels - old, lambda x: tree.queries(x.to(rows.dtype)), count, plan.width, rows.device)
    means = sums / (labels - old).bincount(minlength=count).to(sums)[:, None]
    radix, codes = _new_codes(head, tree, means)

    radices = (radix, *head.radices[1:])
    options = replace(plan.options, radices=radices, beam_width=head.chosen_beam, label_smoothing=head.label_smoothing)
    if plan.options.placement == "taxonomy":
        options = replace(options, prefix_counts=(*plan.counts[:-1], old + count))
    else:
        options = replace(options, placement="learned")
    grown = MixedRadixClassificationHead(head.hidden_size, old + count, axis_weights=head.axis_weights, **vars(options))
    grown.to(rows.device, rows.dtype).train(head.training)
    if head.class_weights is not None:
        grown.class_weights = F.pad(head.class_weights, (0, count), value=float(head.class_weights.mean()))
    new = grown.tree
    tensors = new.state_dict()
    for name, tensor in tree.state_dict().items():
        if not name.startswith("layout."):
            tensors[name][: len(tensor)] = tensor
    new.rows.weight[old:], new.rows.bias[old:] = _new_rows(tree, means)
    if _has_peers(head):
        _match_peers(new, head.label_counts[:-1].cpu(), examples)
    if given is not None:
        ids, (weight, bias, shares) = given[0], (part.to(rows) for part in given[1:])
        new.rows.weight[ids] = new.rows.weight[ids].lerp(weight, shares[:, None])
        new.rows.bias[ids] = new.rows.bias[ids].lerp(bias, shares)
    new.placement.place(codes)
    if hasattr(head, "label_counts"):
        grown.keep_counts()
        grown.label_counts[:old], grown.label_counts[-1] = head.label_counts[:-1], head.label_counts[-1]

    fitted = tree.state.fitted
    index, search = tree.state.index, fitted.search and fitted.search._replace(early_stop=0)
    if grown.plan.routed and not plan.routed:
        everyone = new.layout.prefixes(torch.arange(old + count, device=rows.device))
        init_routing(new.tables[:-1], new.rows, everyone, unit=plan.options.normalize)
        index = IndexState.STALE if head.is_placed else index  # This routing has not been measured.
        search = None
    new.state.declare(index, tree.state.is_trained)
    new.state.record_fitted(Fitted(blend=fitted.blend, search=search))
    new.state.was_calibrated = tree.state.was_calibrated
    if not tree.live.all():  # A new label may have joined a group whose labels were all removed.
        new.set_live(new.live)
    return grown


def _new_rows(tree: Tree, means: Tensor) -> tuple[Tensor, Tensor]:
    """Return `[count, width]` rows and `[count]` biases for labels whose mean queries are `means`."""
    weight, bias = tree.rows.weight.float(), tree.rows.bias.float()
    if tree.plan.options.normalize:
        length = tree.typical_length * (NEW_LENGTH if tree.state.is_trained else 1)
        return F.normalize(means) * length, bias[tree.live].median().expand(len(means))
    # Plain rows have no set scale, so a label starts from its closest rival's row, tilted towards its own examples.
    rivals = torch.cat([tree.rows(block.to(tree.dtype)).argmax(1) for block in means.split(64)])
    away = means - tree.centre.float()
    tilt = 2 * away / away.square().sum(1, keepdim=True).clamp_min(1e-12)
    return weight[rivals] + tilt, (bias[rivals] - tilt @ tree.centre.float() - 1) * tree.plan.options.bias


def _has_peers(head: MixedRadixClassificationHead) -> bool:
    """Whether this trained tree knows its labels' counts, as one does that is multi-label or reads their texts."""
    return hasattr(head, "label_counts") and head.plan.options.normalize and head.is_trained


def _match_peers(tree: Tree, counts: Tensor, examples: Tensor) -> None:
    """Give the last rows the length and the bias of old labels with as many examples, since most may have none."""
    peers = (tree.live[: len(counts)].cpu() & (counts > 0)).nonzero()[:, 0]
    for size in examples[examples > 0].unique().tolist() if len(peers) else ():
        like = peers[(counts[peers] / size).log().abs().topk(min(PEERS, len(peers)), largest=False).indices]
        own, rows = len(counts) + (examples == size).nonzero()[:, 0], tree.rows
        rows.weight[own] = NEW_LENGTH * rows.weight[like].norm(dim=1).median() * F.normalize(rows.weight[own])
        rows.bias[own] = rows.bias[like].median()


def _new_codes(head: MixedRadixClassificationHead, tree: Tree, means: Tensor) -> tuple[int, Tensor]:
    """Return the last level's radix, and the codes of old and new labels."""
    everyone = torch.arange(head.num_labels, device=means.device)
    old_codes, radix = head.code.from_digits(head.digits(everyone)), head.radices[0]
    prefixes, members, sizes = (old_codes // radix).unique(return_inverse=True, return_counts=True)
    if tree.plan.routed:
        centres = torch.zeros(len(prefixes), means.shape[1], device=means.device)
        centres[members] = tree.tables[-2].weight[tree.layout.prefixes(everyone)[-2]].float()
    else:
        centres = means.new_zeros(len(prefixes), means.shape[1]).index_add_(0, members, tree.rows.weight.float())
    vectors = means if tree.plan.options.normalize else means - tree.centre.float()
    near = torch.cat([(block @ centres.T).topk(min(NEAR_GROUPS, len(centres))).indices for block in vectors.split(256)])

    wider = max(radix, math.ceil((head.num_labels + len(means)) / len(prefixes)))
    while True:
        groups = assign_with_room(vectors, centres, wider - sizes)
        if not tree.plan.routed or (near == groups[:, None]).any(1).float().mean() >= NEAR_SHARE:
            break
        wider += max(1, wider // 8)
    digits = torch.cat([rank_among_equals(members), sizes[groups] + rank_among_equals(groups)])
    return wider, prefixes[torch.cat([members, groups])] * wider + digits
