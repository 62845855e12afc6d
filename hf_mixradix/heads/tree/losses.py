"""Which labels a tree scores for its loss: all, or hard and shared negatives. `objective` has the formulas."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ...kernels.products import linear
from ...kernels.reference import BLOCK, NO_LABEL
from ..labels import require
from ..limits import MAX_SCORES, check_size
from ..scorer import Targets, cross_entropy
from . import objective
from .beam import candidates
from .negatives import Sample
from .table import UPDATED_ROWS, Table, largest
from .weights import TreeWeights

# Chosen by hand.
CPU_CHUNK_SCORES = 4 * BLOCK
GPU_CHUNK_SCORES = 32 * BLOCK
"""How many logits a full softmax computes at once."""
MIN_CHUNK_EXAMPLES = 16
HUGE_LABELS = 2**21
"""From here on even `MIN_CHUNK_EXAMPLES` would take too much memory."""


def tree_losses(tree: TreeWeights, features: Tensor, targets: Targets, log_probs: Tensor | None) -> Tensor:
    """Return the `[n, levels]` weighted losses, as `Scorer.losses` describes them."""
    _check_not_removed(tree, targets)
    if targets.shares is not None:
        losses = _soft_losses(tree, features, targets, targets.shares, log_probs)
    elif not tree.uses_sampled_softmax:
        losses = _full_losses(tree, features, targets, log_probs)
    elif tree.plan.multi_label:
        losses = _sampled_set_losses(tree, tree.queries(features), targets)
    elif tree.trains_routing and tree.sampler is not None:
        losses = _mined_losses(tree, tree.queries(features), targets)
    else:
        losses = _sampled_losses(tree, tree.queries(features), targets)

    levels_without_loss = len(tree.plan.radices) - losses.shape[1]
    if levels_without_loss:
        losses = F.pad(losses, (levels_without_loss, 0))
    is_outside_ddp = tree.rows.sparse
    if tree.plan.routed and torch.is_grad_enabled() and not tree.trains_routing and not is_outside_ddp:
        # DDP waits for a gradient of every parameter.
        losses = losses + 0 * sum(parameter.flatten()[0] for parameter in tree.routing.parameters())
    return losses


def _check_not_removed(tree: TreeWeights, targets: Targets) -> None:
    if targets.shares is None:
        is_removed = tree.rows.bias.detach()[targets.labels.clamp_min(0)].float() < NO_LABEL / 2
    else:
        is_removed = targets.shares.detach() @ (~tree.live).float() > 0
    is_learnt = is_removed & (targets.weights > 0)
    require(~is_learnt.any(), "labels holds a label that was removed; drop it, or bring it back with add_labels")


def _soft_losses(
    tree: TreeWeights, features: Tensor, targets: Targets, shares: Tensor, log_probs: Tensor | None
) -> Tensor:
    """Score every label, even in a large tree: a sample would raise every label of a teacher, and lower only some."""
    if not tree.trains_routing and not tree.uses_sampled_softmax:
        log_probs = _log_probs(tree, features) if log_probs is None else log_probs
        return objective.soft_losses([], log_probs, tree.layout, targets, shares)
    queries = tree.queries(features)
    tables = tree.tables if tree.trains_routing else [tree.rows]
    if tree.uses_sampled_softmax:
        # Each table's gradient is sparse or dense as it is for ids, which another process may have in this step.
        logits = [table.score_all(queries) for table in tables[:-1][:1]]
        logits += [_every_logit(table, queries) for table in tables[len(logits) :]]
    else:
        logits = [table(queries) for table in tables]
    return objective.soft_losses(logits[:-1], logits[-1].log_softmax(1), tree.layout, targets, shares)


def _every_logit(table: Table, queries: Tensor) -> Tensor:
    """Return `table(queries)`, with a gradient that has every row, but is in sparse form if the table's is."""
    weight, bias = table.read_shared(torch.arange(len(table.bias), device=queries.device), learns=True)
    return linear(queries, weight, bias.to(queries.dtype)).float()


def _full_losses(tree: TreeWeights, features: Tensor, targets: Targets, log_probs: Tensor | None) -> Tensor:
    """Score every label, for a chunk of the examples at a time."""
    num_examples = len(features)
    num_labels = tree.plan.num_labels
    with_routing = tree.trains_routing
    chunk_scores = CPU_CHUNK_SCORES if features.is_cpu else GPU_CHUNK_SCORES
    chunk_size = max(MIN_CHUNK_EXAMPLES if num_labels < HUGE_LABELS else 1, chunk_scores // num_labels)

    chunk_losses = _chunk_losses
    if torch.is_grad_enabled():
        if not with_routing:
            check_size("The number of scores", num_examples * num_labels, MAX_SCORES, "call place_labels, and train()")
        elif num_examples > chunk_size:  # The backward pass computes each chunk's logits again, so none is kept.
            chunk_losses = functools.partial(checkpoint, _chunk_losses, use_reentrant=False, preserve_rng_state=False)
    # An empty batch gets one empty chunk.
    chunks = [slice(first, first + chunk_size) for first in range(0, max(1, num_examples), chunk_size)]
    return torch.cat([chunk_losses(tree, features, targets, log_probs, chunk, with_routing) for chunk in chunks])


def _chunk_losses(
    tree: TreeWeights, features: Tensor, targets: Targets, log_probs: Tensor | None, chunk: slice, with_routing: bool
) -> Tensor:
    """Return the losses of a `chunk` of the examples over every label, and if `with_routing` over every prefix too."""
    targets = targets.select(chunk)
    if tree.plan.multi_label:
        return _full_set_losses(tree, tree.queries(features[chunk]), targets, with_routing)
    if with_routing:
        queries = tree.queries(features[chunk])
        logits = tree.rows(queries)
        routing_logits = [table(queries) for table in tree.routing]
        prefixes = tree.layout.prefixes(targets.labels)
        return objective.level_losses(routing_logits, logits.log_softmax(1), slice(None), prefixes, targets)
    chunk_log_probs = _log_probs(tree, features[chunk]) if log_probs is None else log_probs[chunk]
    return objective.exact_losses(chunk_log_probs, tree.layout, targets)


def _log_probs(tree: TreeWeights, features: Tensor) -> Tensor:
    """Return `[n, labels]` log-probabilities. In evaluation they are those of prediction, with any OOD weight."""
    if tree.training:
        return tree.rows(tree.queries(features)).log_softmax(1)
    return tree.log_probs(features)


def _full_set_losses(tree: TreeWeights, queries: Tensor, targets: Targets, with_routing: bool) -> Tensor:
    """Return multi-label losses in which every other label is a negative."""
    logits = tree.rows(queries)
    routing_logits = [table(queries) for table in tree.routing] if with_routing else []
    ids = targets.labels.clamp_min(0)
    is_padding = targets.labels < 0
    positives = logits.gather(1, ids).masked_fill(is_padding, NO_LABEL)
    negatives = logits.scatter_add(1, ids, torch.where(is_padding, 0.0, NO_LABEL))
    label_losses = objective.set_losses(tree.odds, positives, targets.weights, (negatives, 0.0))
    if not with_routing:
        return label_losses[:, None]
    routing_losses = _routing_set_losses(tree, queries, routing_logits, ids, targets.weights)
    return torch.stack([*routing_losses, label_losses], dim=1)


def _sampled_losses(tree: TreeWeights, queries: Tensor, targets: Targets) -> Tensor:
    """Return a sampled softmax's losses, over the right label, any hard negatives, and the shared negatives."""
    if tree.trains_routing:  # The beam always holds the right label.
        digits = tree.layout.digits(targets.labels)
        found = candidates(tree.placement, tree.tables[:-1], queries, objective.TRAINING_BEAM, include=digits)
        scored = found.labels
        routing_logits = found.routing
        right_columns = digits.unbind(1)
    else:
        scored = targets.labels[:, None]
        routing_logits = []
        right_columns = (torch.zeros_like(targets.labels),)

    shared = [logits for logits, _ in _shared_logits(tree, queries, scored, sample_learns=not tree.trains_routing)]
    log_probs = torch.cat([tree.rows.score(queries, scored), *shared], dim=1).log_softmax(1)
    if tree.trains_routing or not targets.smoothing:
        return objective.level_losses(routing_logits, log_probs[:, : scored.shape[1]], scored, right_columns, targets)
    return cross_entropy(log_probs, right_columns[0], targets)[:, None]


def _mined_losses(tree: TreeWeights, queries: Tensor, targets: Targets) -> Tensor:
    """As `_sampled_losses`, with only the beam's hardest negatives, and a sample that learns in place of the others.

    Every label that is scored then gets its whole gradient. Otherwise the labels outside an example's `UPDATED_ROWS`
    are never lowered, and where examples are ambiguous the rare labels come to take most of the probability.
    """
    digits = tree.layout.digits(targets.labels)
    found = candidates(tree.placement, tree.tables[:-1], queries, objective.TRAINING_BEAM, include=digits)
    with torch.no_grad():
        wrong = found.labels.scatter(1, digits[:, -1:], -1)
        hardest = largest(tree.rows.score(queries, wrong), min(UPDATED_ROWS - 1, wrong.shape[1]))
    scored = torch.cat([targets.labels[:, None], wrong.gather(1, hardest)], dim=1)

    own = (tree.rows.score(queries, scored), Sample(scored, 0.0))
    label_losses = objective.sampled_cross_entropy([own, *_shared_logits(tree, queries, scored, True)], targets)
    routing_losses = objective.routing_losses(found.routing, digits.unbind(1), targets)
    return torch.stack([*routing_losses, label_losses], dim=1)


def _shared_logits(
    tree: TreeWeights, queries: Tensor, scored: Tensor, sample_learns: bool
) -> list[tuple[Tensor, Sample]]:
    """Return the `[n, m]` logits of a sample and of the common labels, without the `scored` ones, and their labels.

    Args:
        sample_learns: If not, the sample only estimates the rest of the normaliser, and is fixed.
    """
    common, sample = tree.shared_negatives(anew=sample_learns)
    parts = [(objective.sample_logits(tree.rows, queries, scored, sample, sample_learns), sample)]
    if common is not None:
        parts.append((objective.sample_logits(tree.rows, queries, scored, common, learns=True), common))
    return parts


def _sampled_set_losses(tree: TreeWeights, queries: Tensor, targets: Targets) -> Tensor:
    """Return multi-label losses against hard negatives from a beam, and a sample of the other labels."""
    labels = targets.labels.clamp_min(-1)  # [n, max labels], padded as candidates are.
    ids = labels.clamp_min(0)
    found = candidates(tree.placement, tree.tables[:-1], queries, objective.TRAINING_BEAM)
    last_digits = tree.layout.digits(ids)[..., -1]
    hard_negatives = objective.hard_negatives(found.labels, labels, last_digits, tree.plan.radices[0])

    scored = torch.cat([hard_negatives, labels], dim=1)
    logits = tree.rows.score(queries, scored)
    hard_logits, positives = logits.split([hard_negatives.shape[1], labels.shape[1]], dim=1)
    parts = _shared_logits(tree, queries, scored, sample_learns=not tree.trains_routing)
    shared = [(logits, sample.log_weights) for logits, sample in parts]
    label_losses = objective.set_losses(tree.odds, positives, targets.weights, (hard_logits, 0.0), *shared)
    routing_losses = _routing_set_losses(tree, queries, found.routing, ids, targets.weights)
    return torch.stack([*routing_losses, label_losses], dim=1)


def _routing_set_losses(
    tree: TreeWeights, queries: Tensor, routing_logits: list[Tensor], ids: Tensor, weights: Tensor
) -> list[Tensor]:
    """Return each routing level's `[n]` losses for `[n, max labels]` ids, given the logits that it scored."""
    tables = tree.tables
    level_prefixes = tree.layout.prefixes(ids.flatten())
    losses = []
    for level, logits in enumerate(routing_logits):
        prefixes = level_prefixes[level].view_as(ids)
        if level > 0 and tree.uses_sampled_softmax:  # Below the first level, the beam may lack the right prefixes.
            neg_log_probs = logits.logsumexp(1, keepdim=True) - tables[level].score(queries, prefixes)
        else:
            neg_log_probs = -logits.log_softmax(1).gather(1, prefixes)
        losses.append(objective.ROUTING_WEIGHT * (weights * F.softplus(neg_log_probs)).sum(1))
    return losses
