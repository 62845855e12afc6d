"""Adding labels to a model, and removing them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..backbones.batches import Collator
from ..heads.tree.blending import HALFWAY, rows_for
from ..heads.tree.corrections import learn_corrections
from ..heads.tree.new_labels import has_peers, with_more_labels
from ..models.names import LabelNames, LabelToId
from ..models.network import MixedRadixNetwork
from ..models.saving import source_processor
from .collator import LabelCollator
from .label_texts import SAMPLE_ROWS, LabelTexts, unit_queries
from .sampling import MAX_SAMPLE_VALUES, DatasetEncoder


def remove_labels(model: MixedRadixNetwork, names: Sequence[str | int]) -> None:
    """Do `model.remove_labels`."""
    check_changeable(model)
    ids = model.label_ids([names] if isinstance(names, str) else list(names))
    if wrong := [label for label in ids if not (hasattr(label, "__index__") and 0 <= label < model.head.num_labels)]:
        raise ValueError(f"names holds {wrong[0]!r}, but must hold the model's label names or ids")
    live = model.head.tree.live
    live[torch.tensor(ids, dtype=torch.long)] = False
    if not live.any():
        raise ValueError("that would remove every label; at least one must stay")
    gone = (model.head.tree.live & ~live).nonzero()[:, 0]
    biases = dict(zip(map(str, gone.tolist()), model.head.tree.rows.bias[gone].tolist(), strict=True))
    model.config.removed_biases = (model.config.removed_biases or {}) | biases
    model.head.tree.set_live(live)
    model.head_is_stored, model.results = False, {}


def check_changeable(model: MixedRadixNetwork) -> None:
    if model.can_generate() or model.classifier is not model.head:
        raise ValueError("labels cannot be added or removed in a language model, or under PEFT before merge_and_unload")


@torch.no_grad()
def add_labels(
    model: MixedRadixNetwork, names: Sequence[str], dataset: Any, collator: Collator | None, texts: Any, parents: Any
) -> None:
    """Do `model.add_labels`. After an error the model is as it was."""
    check_changeable(model)
    model.sync_config()
    config, head, ids = model.config, model.head, LabelToId(model.config.labels_by_id)
    names, removed = LabelNames(names).names, set(model.removed_ids.tolist())
    if taken := [name for name in names if name in ids and ids[name] not in removed]:
        raise ValueError(f"the model already has a label named {taken[0]!r}")
    revived, added = [ids[name] for name in names if name in ids], [name for name in names if name not in ids]
    before = config.names, head.num_labels, config.code_book
    config.code_book = config.code_book.updated(names, texts, parents)
    try:
        if revived:
            head.tree.set_live(head.tree.live.index_fill(0, torch.tensor(revived, device=head.device), True))
        if added:
            config.label_names = LabelNames([*config.labels_by_id.values(), *added], distinct=False)
            model.classifier = _grown(model, dataset, collator)
    except BaseException:
        config.label_names, config.num_classes, config.code_book = before
        if revived:
            head.tree.set_live(head.tree.live.index_fill(0, torch.tensor(revived, device=head.device), False))
        raise
    biases = dict(config.removed_biases or {})
    with model.head.tree.keeping_state():
        for label in (label for label in revived if str(label) in biases):
            model.head.tree.rows.bias[label] = biases.pop(str(label))
    config.removed_biases = biases or None
    config.adopt(model.head.plan.options)
    model.sync_config()
    if names:
        model.head_is_stored, model.results = False, {}


def _grown(model: MixedRadixNetwork, dataset: Any, collator: Collator | None) -> Any:
    """Return the head with a row for each label that the config has gained."""
    config, head, old = model.config, model.head, model.head.num_labels
    features, labels = torch.zeros(0, head.hidden_size), torch.zeros(0, dtype=torch.long)
    examples = [features, labels]
    if dataset is not None:
        sampler = DatasetEncoder(model, collator and LabelCollator(collator, model), progress=False)
        features, found = sampler.features(dataset, MAX_SAMPLE_VALUES // head.hidden_size, "Adding labels")
        if found is None:
            raise ValueError("the examples of new labels need a label column")
        found = found.view(len(found), -1)
        examples = [part[(found >= old).any(1) & features.any(1)].to(head.device) for part in (features, found)]
        features, labels = features[(found >= old).nonzero()[:, 0]], found[found >= old]
    counts, given = (labels - old).bincount(minlength=config.num_labels - old), None
    absent = old + (counts == 0).nonzero()[:, 0]
    is_text_model = model.task == "text-classification" and not model.is_per_position
    if len(absent) and not (is_text_model and source_processor(model)):
        raise ValueError(
            f"the new label {config.labels_by_id[absent[0]]!r} has no example, and its name cannot be read: "
            "give examples, or set model.processing_class to a text model's tokenizer"
        )
    if len(read := torch.arange(old, config.num_labels) if model.reads_label_texts else absent):
        texts = LabelTexts.of(model).features(model, read)
        features, labels = torch.cat([features, texts]), torch.cat([labels, read])
        if config.unseen_shares:  # A bare name may be a code, which says nothing, so any example outweighs it.
            is_told = torch.tensor([config.labels_by_id[label] in config.code_book.texts for label in read.tolist()])
            shares = (HALFWAY / (HALFWAY + counts[read - old])).where(is_told | (counts[read - old] == 0), 0)
            given = (rows := _from_texts(model, read, texts)) and (*rows, shares)
    grown = with_more_labels(head, features, labels, counts.cpu(), given)
    if len(examples[0]) and has_peers(head):  # Such rows hold more than a mean, so a mean alone would lose to them.
        is_new = torch.arange(config.num_labels, device=head.device) >= old
        learn_corrections(grown.tree, examples[0].to(head.tree.dtype), examples[1], is_new, only_new=True)
    if model.reads_label_texts:
        grown.keep_counts(int(head.is_trained))
        config.counts_labels = True
    if hasattr(grown, "label_counts"):
        grown.label_counts[old:-1] = counts
    return grown


def _from_texts(model: MixedRadixNetwork, ids: Tensor, features: Tensor) -> tuple[Tensor, Tensor, Tensor] | None:
    """Return the ids, and rows and biases for their texts, made as blending made those of labels with no example."""
    head, rows = model.head, model.head.tree.rows
    seen = ((head.label_counts[:-1] > 0) & head.tree.live).nonzero()[:, 0].cpu()
    if not len(seen := seen[:: len(seen) // SAMPLE_ROWS + 1]):
        return None
    texts, known = (unit_queries(model, part) for part in (features, LabelTexts.of(model).features(model, seen)))
    weight, bias = rows.weight[seen].float(), rows.bias[seen].float()
    return ids, *rows_for(texts, known, weight, bias, model.config.unseen_shares or ())
