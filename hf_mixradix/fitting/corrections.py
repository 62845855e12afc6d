"""Teaching a trained model some examples, without its training set and without forgetting that.

A model with n-grams learns them in the examples' n-grams, each at a rate that falls with its document frequency, so
other texts barely change. Any other learns them in the rows of each example's likeliest labels, with pseudo-rehearsal:
queries are made up around those rows, and the tree is held to what it said of them before.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..backbones.ngrams.table import NgramTable
from ..heads.torch_utils import evaluating
from ..heads.tree.odds import Odds
from ..heads.tree.tree import Tree
from ..kernels.reference import BLOCK, NO_LABEL, SCALE, gradient_rows
from ..messages import warn
from ..models.network import MixedRadixNetwork
from .encoded import EncodedExamples
from .label_texts import unit_queries
from .metrics import rank_labels

# Chosen by hand. `benchmarks.update` measures the outcome on icd10cm.
HARD_NEGATIVES = 32
SMALL_LOSS = 0.3
"""A right label whose loss is lower is pushed no further, since that would only cost other labels their inputs."""
REHEARSED_LABELS = 6
"""For each example: its first candidates that are not new."""
REHEARSAL_WEIGHT = 3.0
REHEARSAL_COSINE = 0.4
"""A made-up query's cosine with its label's direction; the rest is noise. A new input's is a little higher."""
FAMILY_SHARE = 0.7
"""A row holds what sets its label apart, so that direction also gets this much of what the candidates share."""
EXAMPLE_COSINE = 0.5**0.5
"""An example's own query gets noise too, so that it stands for similar inputs."""
ROW_BATCH_SIZE = 256
ROW_EPOCHS = 6
ROW_LEAST_STEPS = 60
ROW_RATE = 0.015
"""As a share of a typical row's length."""
NGRAM_EPOCHS = 24
"""On banking77, onet and icd10cm, 6 learn 80 to 95% of the corrections and 24 learn 97% or more."""
NGRAM_RATE = 0.5
REPEAT_COSINE = 0.9
"""An input whose query is this close to a correction's counts as a repeat of it."""


class Candidates(NamedTuple):
    """Each example's right labels, and then its hard negatives."""

    ids: Tensor
    """`[n, most + negatives]`, with -1 for none."""
    most: int
    odds: Odds | None
    """A multi-label tree's."""

    @classmethod
    def of(cls, tree: Tree, features: Tensor, labels: Tensor) -> "Candidates":
        negatives = tree.best(features, min(HARD_NEGATIVES, tree.plan.num_labels)).labels
        is_right = (negatives[:, :, None] == labels[:, None]).any(2)
        negatives = negatives.masked_fill(is_right | ~tree.live[negatives], -1)
        return cls(torch.cat([labels.clamp_min(-1), negatives], 1), labels.shape[1], getattr(tree, "odds", None))

    def loss(self, logits: Tensor) -> Tensor:
        """Return the summed loss of the candidates' logits. Of several labels, each must also be on its side of 0.5."""
        is_real = self.ids >= 0
        right, wrong = logits.tensor_split([self.most], 1)
        losses = F.softplus(wrong.logsumexp(1, keepdim=True) - right)[is_real[:, : self.most]]
        if self.odds is not None:
            right, wrong = self.odds(logits.log_softmax(1), logits.logsumexp(1)).tensor_split([self.most], 1)
            losses = torch.cat([losses, F.softplus(torch.cat([-right, wrong], 1))[is_real]])
        return losses[losses > SMALL_LOSS].sum()

    def logits(self, tree: Tree, queries: Tensor) -> Tensor:
        """Return the candidates' logits under the tree's present rows, which get no gradient."""
        examples, columns = (self.ids >= 0).nonzero(as_tuple=True)  # One large label set pads all the others.
        ids = self.ids[examples, columns]
        rows = tree.rows.weight.detach()[ids].float()
        logits = (rows * queries.index_select(0, examples)).sum(1) + tree.rows.bias.detach()[ids].float()
        return logits.new_full(self.ids.shape, NO_LABEL).index_put((examples, columns), logits)


def check_readable(model: MixedRadixNetwork, examples: EncodedExamples) -> None:
    """Refuse examples of which n-grams can learn nothing, or nothing of a new label; and warn of any others."""
    is_readable = examples.features(model).any(1)
    if is_readable.all():
        return
    labels = examples.required_labels("the examples")
    problem = f"{int((~is_readable).sum()):,} of the {len(examples):,} texts have no n-gram that the model knows"
    way_out = "Its vocabulary is fixed, so train anew with texts in their script"
    lost = sorted(set(labels[labels >= model.head.num_labels].tolist()) - set(labels[is_readable].flatten().tolist()))
    if lost:
        name = model.config.labels_by_id[lost[0]]
        raise ValueError(f"{problem}, among them all those of the new label {name!r}. {way_out}")
    if not is_readable.any():
        raise ValueError(f"{problem}. {way_out}")
    warn(f"{problem}, and are not learnt. {way_out}.")


@torch.no_grad()
def repeats_of_corrections(model: MixedRadixNetwork, held_out: EncodedExamples, corrections: EncodedExamples) -> Tensor:
    """Return `[n]`: which held-out examples repeat a correction, if only nearly. Call it before those are learnt."""
    return _repeats(
        unit_queries(model, held_out.features(model)),
        held_out.required_labels("held_out"),
        unit_queries(model, corrections.features(model)),
        corrections.required_labels("corrections"),
    )


def _repeats(queries: Tensor, labels: Tensor, corrected: Tensor, corrected_labels: Tensor) -> Tensor:
    """Return whether each example is nearly the same as its nearest correction, and shares a label with it.

    One that a correction contradicts must be scored by the new model, which may now get it wrong.
    """
    blocks = [(block @ corrected.T).max(1) for block in queries.split(max(1, BLOCK // len(corrected)))]
    cosines = torch.cat([block.values for block in blocks]).cpu()
    nearest = torch.cat([block.indices for block in blocks]).cpu()
    is_shared = (labels[:, :, None] == corrected_labels[nearest][:, None]).any(2) & (labels >= 0)
    return (cosines >= REPEAT_COSINE) & is_shared.any(1)


@torch.no_grad()
def teach(model: MixedRadixNetwork, examples: EncodedExamples, first_new: int, keep_old_rows: bool) -> None:
    """Teach a model labelled examples.

    Args:
        first_new: Labels from this id on are described by these examples alone, and so need no rehearsal.
        keep_old_rows: Leave the other labels' rows as they are, as is always done if there are n-grams to learn in.
    """
    labels = examples.required_labels("the examples").to(model.head.device)
    table = model.ngram_table if examples.has_tokens else None
    keep_old_rows = keep_old_rows or table is not None
    # Rows come first: what a new label's row can learn need not move n-grams that other labels' texts have too.
    if not keep_old_rows or first_new < model.head.num_labels:
        _teach_rows(model, examples, labels, first_new, keep_old_rows)
    if table is None:
        return
    examples = examples.select(~_learnt_by_new_rows(model, examples, first_new))
    with evaluating(model):
        _teach_ngrams(model, table, examples)


def _learnt_by_new_rows(model: MixedRadixNetwork, examples: EncodedExamples, first_new: int) -> Tensor:
    """Return `[n]`: which examples have only new labels, and rank those first."""
    labels = examples.required_labels("the examples")
    sizes = (labels >= 0).sum(1)
    is_new = (sizes > 0) & ((labels >= first_new).sum(1) == sizes)
    if not is_new.any():
        return is_new
    hits = rank_labels(model.head, examples.features(model), labels, k=int(sizes.max())).hits
    return is_new & (hits.cumprod(1).sum(1) == sizes)


def _teach_rows(
    model: MixedRadixNetwork, examples: EncodedExamples, labels: Tensor, first_new: int, keep_old_rows: bool
) -> None:
    head = model.head
    features = examples.features(model).to(head.device, head.tree.dtype)
    has_features = features.any(1)  # A text may have no known n-gram.
    if not has_features.any():
        return
    ids, change = _row_changes(head.tree, features[has_features], labels[has_features], first_new, keep_old_rows)
    rows = head.tree.rows.weight
    if keep_old_rows:  # The routing already leads each new label's examples to it.
        with head.tree.state.editing():
            rows.index_add_(0, ids, change.to(rows))
    else:
        rows.index_add_(0, ids, change.to(rows))


def _teach_ngrams(model: MixedRadixNetwork, table: NgramTable, examples: EncodedExamples) -> None:
    """Take SGD steps on the examples' n-grams, scaled by their inverse document frequency."""
    tree = model.head.tree
    labels = examples.required_labels("the examples").to(model.head.device)
    squared_length = table.weight[::64].square().sum(1).mean()
    rates = NGRAM_RATE * (table.idf - table.idf.max()).exp() * squared_length

    def features_of(batch: dict[str, Tensor]) -> Tensor:
        return model.encode(model.backbone_inputs(batch))[0].to(tree.dtype)

    batches = zip(examples.batches, examples.positions, strict=True)
    steps = [(batch, Candidates.of(tree, features_of(batch), labels[indices])) for batch, indices in batches]
    was_sparse = table.sparse
    was_trainable = table.weight.requires_grad
    table.sparse = True
    table.weight.requires_grad_()
    try:
        for batch, candidates in steps * NGRAM_EPOCHS:
            with torch.enable_grad():
                queries = tree.queries(features_of(batch)).float()
                loss = candidates.loss(candidates.logits(tree, queries))
                (gradient,) = torch.autograd.grad(loss, table.weight)
            rows, values = gradient_rows(gradient)
            assert rows is not None
            table.weight.index_add_(0, rows, values * rates[rows, None], alpha=-1)
    finally:
        table.sparse = was_sparse
        table.weight.requires_grad_(was_trainable)


class _RowLoss:
    """The loss of a change to the candidates' rows: that of the examples, plus what the old labels forget."""

    def __init__(self, tree: Tree, features: Tensor, labels: Tensor, first_new: int, keep_old_rows: bool) -> None:
        self.candidates = Candidates.of(tree, features, labels)
        listed = self.candidates.ids
        self.ids, self.places = listed.clamp_min(0).unique(return_inverse=True)
        self.rows = tree.rows.weight[self.ids].float()
        self.bias = tree.rows.bias[self.ids].float()[self.places].masked_fill(listed < 0, NO_LABEL)
        self.directions = F.normalize(self.rows - tree.rows.weight.float().mean(0))
        self.is_old = (listed >= 0) & (listed < first_new)
        self.can_move = ~self.is_old if keep_old_rows else torch.ones_like(self.is_old)
        self.queries = F.normalize(tree.queries(features).float())
        self.generator = torch.Generator().manual_seed(0)
        most = self.candidates.most
        used_columns = ((labels >= 0) * torch.arange(1, most + 1, device=labels.device)).amax(1)
        self.padded_sizes = (2 ** used_columns.clamp_min(HARD_NEGATIVES).log2().ceil()).long().clamp_max(most)

    def _noisy(self, vectors: Tensor, cosine: float) -> Tensor:
        """Return random queries with about this cosine to `[..., width]` vectors."""
        noise = F.normalize(torch.randn(vectors.shape, generator=self.generator), dim=-1).to(vectors)
        return SCALE * F.normalize(cosine * F.normalize(vectors, dim=-1) + (1 - cosine**2) ** 0.5 * noise, dim=-1)

    def __call__(self, change: Tensor, batch: Tensor) -> Tensor:
        """Return the mean loss of a `batch` of example indices, for a `[len(ids), width]` change."""
        sizes = self.padded_sizes[batch]  # Sets of like size go together, so that a large one pads no others.
        parts = [self._summed(change, batch[sizes == size], size) for size in sizes.unique().tolist()]
        return torch.stack(parts).sum() / len(batch)

    def _summed(self, change: Tensor, batch: Tensor, size: int) -> Tensor:
        """Return the summed loss of examples whose labels are all in their first `size` columns."""
        most = self.candidates.most

        def trimmed(values: Tensor) -> Tensor:
            return torch.cat([values[batch, :size], values[batch, most:]], 1)

        candidates = self.candidates._replace(ids=trimmed(self.candidates.ids), most=size)
        places = trimmed(self.places)
        is_old = trimmed(self.is_old)
        rehearsed = is_old.float().argsort(dim=1, descending=True, stable=True)[:, :REHEARSED_LABELS]
        is_rehearsed = is_old.gather(1, rehearsed)[..., None]
        directions = self.directions[places.gather(1, rehearsed)] * is_rehearsed
        family = F.normalize(directions.sum(1))[:, None]
        made_up = self._noisy(directions + FAMILY_SHARE * family, REHEARSAL_COSINE)
        queries = torch.cat([self._noisy(self.queries[batch, None], EXAMPLE_COSINE), made_up], 1)

        # Both are [batch, 1 + rehearsed, candidates].
        before = queries @ self.rows[places].mT + trimmed(self.bias)[:, None]
        after = before + queries @ (F.embedding(places, change) * trimmed(self.can_move)[..., None]).mT
        targets = before[:, 1:].masked_fill(~is_old[:, None], NO_LABEL).softmax(2) * is_rehearsed
        forgetting = -(targets * after[:, 1:].log_softmax(2)).sum()
        return candidates.loss(after[:, 0]) + REHEARSAL_WEIGHT * forgetting


def _row_changes(
    tree: Tree, features: Tensor, labels: Tensor, first_new: int, keep_old_rows: bool
) -> tuple[Tensor, Tensor]:
    """Return `[m]` label ids, and what to add to their rows to learn `[n, hidden]` features' `[n, most]` labels."""
    loss = _RowLoss(tree, features, labels, first_new, keep_old_rows)
    change = torch.zeros_like(loss.rows, requires_grad=True)
    steps = max(ROW_LEAST_STEPS, ROW_EPOCHS * math.ceil(len(features) / ROW_BATCH_SIZE))
    optimizer = torch.optim.Adam([change], ROW_RATE * tree.median_row_norm / tree.plan.width**0.5, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, steps)
    order = torch.randperm(len(features), generator=loss.generator).to(features.device)
    offsets = torch.arange(ROW_BATCH_SIZE, device=features.device)
    with torch.enable_grad():
        for step in range(steps):
            batch = order[(step * ROW_BATCH_SIZE + offsets) % len(order)]
            optimizer.zero_grad()
            loss(change, batch).backward(inputs=[change])
            optimizer.step()
            schedule.step()
    return loss.ids, change.detach()
