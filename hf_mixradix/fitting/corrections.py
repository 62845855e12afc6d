"""Updating a trained model: corrections, new labels and retired ones, without its training set."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..backbones.batches import batches, is_read_once, label_column, row_count, shuffled_rows
from ..backbones.ngrams.table import NgramTable
from ..heads.label_sets import joined_labels
from ..heads.torch_utils import evaluating
from ..heads.tree.compressing import check_not_quantized
from ..heads.tree.corrections import Shortlists, learn_corrections
from ..kernels.reference import gradient_rows
from ..models.network import MixedRadixNetwork
from .new_labels import add_labels, check_changeable, remove_labels
from .sampling import MAX_SAMPLE_VALUES, DatasetEncoder, check_class_names, padding_collator

NGRAM_EPOCHS = 6
NGRAM_RATE = 0.5
Batch = tuple[dict[str, Tensor], Tensor]


@torch.no_grad()
def update(sampler: DatasetEncoder, dataset: Any, add: Sequence[str], remove: Sequence[str]) -> None:
    """Do `model.update`."""
    model, old = sampler.model, sampler.model.head.num_labels
    check_changeable(model)
    dataset = None if dataset is None or row_count(dataset) == 0 else dataset
    if dataset is not None:
        _check(model, dataset)
    if len(add):
        add_labels(model, add, dataset, sampler.collator, None, None)
    if len(remove):
        remove_labels(model, remove)
    if dataset is None:
        return
    with evaluating(model):
        found = labelled_batches(sampler, shuffled_rows(dataset, MAX_SAMPLE_VALUES), "the corrections")
        if table := model.ngrams.table if model.ngrams else getattr(model.backbone, "table", None):
            _teach_ngrams(model, table, found)
        features = torch.cat([model.encode(inputs)[0] for inputs, _ in found]).to(model.head.tree.dtype)
    labels, read = joined_labels([own for _, own in found]), features.any(1)  # A text may have no known n-gram.
    if read.any() and (table is None or model.head.num_labels > old):  #
        is_new = torch.arange(model.head.num_labels, device=labels.device) >= old
        learn_corrections(model.head.tree, features[read], labels[read], is_new, only_new=table is not None)
    model.head_is_stored, model.results = False, {}


def _check(model: MixedRadixNetwork, dataset: Any) -> None:
    head, limit = model.head, MAX_SAMPLE_VALUES // model.head.hidden_size
    check_not_quantized(head.plan)
    check_class_names(model, dataset)
    if not (head.plan.has_rows and head.plan.options.normalize) or model.is_per_position:
        raise ValueError(
            "corrections need a tree that labels whole inputs, and was not converted; train this one again"
        )
    if is_read_once(dataset) or not (row_count(dataset) or limit) < limit:
        raise ValueError(f"the corrections must be a list or a data set of fewer than {limit:,} rows")


def labelled_batches(sampler: DatasetEncoder, rows: Any, name: str) -> list[Batch]:
    """Return each batch's inputs and `[n, most]` labels. A backbone that is not n-grams is run once, here."""
    model, found = sampler.model, []
    for pending in batches(rows, sampler.collator or padding_collator(model), sampler.batch_size):
        if (column := label_column(batch := pending())) is None:
            raise ValueError(f"{name} must have a column named labels, label or label_ids")
        inputs = model.backbone_inputs(batch)
        if not isinstance(getattr(model.backbone, "table", None), NgramTable):
            tokens = {name: inputs[name] for name in inputs.keys() & {"input_ids", "attention_mask"}}
            inputs = tokens | {"features": model.pooled(inputs)[0]}
        count = len(next(iter(inputs.values())))
        labels = model.checked_labels(batch[column], [count]).view(count, -1)
        found.append((inputs, labels.to(model.head.device)))
    return found


def _teach_ngrams(model: MixedRadixNetwork, table: NgramTable, found: list[Batch]) -> None:
    """Move the corrections' n-grams, each the less the more training texts had it. Other texts then barely change."""
    tree, kept = model.head.tree, (table.sparse, table.weight.requires_grad)
    rates = NGRAM_RATE * (table.idf - table.idf.max()).exp() * table.weight[::64].square().sum(1).mean()
    lists = [Shortlists.of(tree, model.encode(inputs)[0].to(tree.dtype), labels) for inputs, labels in found]
    table.sparse, _ = True, table.weight.requires_grad_()
    try:
        for _ in range(NGRAM_EPOCHS):
            for (inputs, _), shortlists in zip(found, lists, strict=True):
                with torch.enable_grad():
                    queries = tree.queries(model.encode(inputs)[0].to(tree.dtype)).float()
                    (grad,) = torch.autograd.grad(shortlists.loss(tree, queries), table.weight)
                rows, values = gradient_rows(grad)
                assert rows is not None
                step = values * rates[rows, None]
                table.weight.index_add_(0, rows, step, alpha=-1)
    finally:
        table.sparse, _ = kept[0], table.weight.requires_grad_(kept[1])
