"""Adding labels to a model: their names, and the features that their rows are made from."""

from collections.abc import Sequence
from typing import Any

import torch

from ..backbones.batches import Collator
from ..heads.tree.new_labels import with_more_labels
from .collator import LabelCollator
from .features import MAX_SAMPLE_VALUES, Sampler
from .names import LabelNames, LabelToId
from .network import MixedRadixNetwork
from .saving import source_processor


def add_labels(model: MixedRadixNetwork, names: Sequence[str], dataset: Any, collator: Collator | None) -> None:
    """Do `model.add_labels`. After an error the model is as it was."""
    config, head = model.config, model.head
    if model.can_generate() or model.classifier is not head:
        raise ValueError("labels cannot be added to a language model, or under PEFT before merge_and_unload")
    if not (added := LabelNames(names).names):
        return
    old, before = head.num_labels, config.names
    if taken := [name for name in added if name in LabelToId(config.labels_by_id)]:
        raise ValueError(f"the model already has a label named {taken[0]!r}")
    config.label_names = LabelNames([*config.labels_by_id.values(), *added], distinct=False)
    try:
        limit = MAX_SAMPLE_VALUES // head.hidden_size
        features, labels = torch.zeros(0, head.hidden_size), torch.zeros(0, dtype=torch.long)
        if dataset is not None:
            sampler = Sampler(model, collator and LabelCollator(collator, model), progress=False)
            features, found = sampler.features(dataset, limit, "Adding labels")
            if found is None:
                raise ValueError("the examples of new labels need a label column")
            features, labels = features[found >= old], found[found >= old]
        if absent := sorted(set(range(old, old + len(added))) - set(labels.tolist())):
            tokenizer = source_processor(model) if model.task == "text-classification" else None
            if tokenizer is None or model.is_per_position:
                raise ValueError(
                    f"the new label {config.labels_by_id[absent[0]]!r} has no example, and its name cannot be read: "
                    "give examples, or set model.processing_class to a text model's tokenizer"
                )
            rows = [{**tokenizer(config.labels_by_id[label], truncation=True), "labels": label} for label in absent]
            named, named_labels = Sampler(model, progress=False).features(rows, limit, "Reading names")
            features, labels = torch.cat([features, named]), torch.cat([labels, torch.as_tensor(named_labels)])
        model.classifier = with_more_labels(head, features, labels, len(added))
    except BaseException:
        config.label_names, config.num_classes = before, old
        raise
    config.adopt(model.head.plan.options)
    model.head_is_stored, model.results = False, {}
