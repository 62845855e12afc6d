"""Changing a trained model without its training set: adding labels, removing them, and learning corrections."""

import contextlib
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import cast

import torch
from torch import Tensor

from ..backbones.batches import Collator, Example, Examples, row_count
from ..heads.fitted import Corrections
from ..heads.head import MixedRadixClassificationHead
from ..heads.tree.blending import HALFWAY_EXAMPLES, rows_from_texts
from ..heads.tree.growing import TextRows, check_can_grow, with_more_labels
from ..models.code_book import LabelEntries
from ..models.names import LabelNames, LabelToId
from ..models.network import MixedRadixNetwork
from ..models.saving import source_processor
from .calibration import check_not_learnt
from .collator import LabelCollator, check_not_removed
from .corrections import check_readable, repeats_of_corrections, teach
from .dataset_encoder import MAX_SAMPLE_VALUES
from .encoded import EncodedExamples
from .finishing import encode_held_out, finish
from .label_texts import SAMPLE_SIZE, LabelTexts, unit_queries
from .learnt import with_corrections
from .rulings import record_token_rulings
from .thresholds import after_removal


def add_labels(
    model: MixedRadixNetwork,
    names: Sequence[str],
    dataset: Examples | None = None,
    data_collator: Collator | None = None,
    *,
    label_texts: LabelEntries | None = None,
    label_parents: LabelEntries | None = None,
    batch_size: int = 32,
) -> None:
    """Add labels to a tree, after the old ones, whose ids, names and rows stay. Optimizers must be built anew.

    A name that was removed comes back, with its old id and row. After an error the model is as it was.

    Args:
        dataset: Examples of the new labels, labelled by name or by new id; others are passed over. They are learnt as
            `update` learns them. A text model reads the text, or else the name, of a label that has no example.
        label_texts, label_parents: Lists in the order of `names`, or mappings by name.
    """
    check_editable(model)
    first_new = model.head.num_labels
    with adding_names(model, names, label_texts, label_parents):
        examples = encoded_examples(model, dataset, data_collator, batch_size)
        if examples is not None:
            examples = examples.select((examples.required_labels("dataset") >= first_new).any(1))
        corrected = _corrections_after(model, examples)
        grow_head(model, examples)
    _record_corrections(model, corrected)
    if examples is not None and len(examples) and _can_be_taught(model) and model.head.is_trained:
        teach(model, examples, first_new, keep_old_rows=True)


def update(
    model: MixedRadixNetwork,
    corrections: Examples | None = None,
    data_collator: Collator | None = None,
    *,
    add: Sequence[str] = (),
    remove: Sequence[str] = (),
    held_out: Examples | EncodedExamples | None = None,
    rule: bool = True,
    batch_size: int = 32,
) -> None:
    """Learn from corrected examples, and add and remove labels, without the training set.

    Only the rows of their likeliest labels, or their rarer n-grams, change, so little else does.

    Args:
        held_out: A fair sample of labelled inputs, on which the search is tuned and the model calibrated afterwards.
            Those that repeat a correction are scored as they were before it. Without them, corrections and new labels
            cost the model its thresholds.
        rule: Also make each corrected text a ruling, as `rule` does, for every text that has its tokens.
    """
    check_editable(model)
    if corrections is not None and row_count(corrections) is None:
        corrections = list(itertools.islice(cast(Iterable[Example], corrections), _most_examples(model)))
    if corrections is not None and row_count(corrections) != 0:
        _check_corrections(model, corrections)
    first_new = model.head.num_labels
    with adding_names(model, add):
        removed = _removable_ids(model, remove)
        examples = encoded_examples(model, corrections, data_collator, batch_size)
        if examples is not None:
            check_not_removed(examples.required_labels("corrections"), removed, model.config.labels_by_id)
        encoded = is_repeat = repeats = None
        if held_out is not None:
            encoded = encode_held_out(model, held_out, _named(model, data_collator), batch_size)
            encoded.required_labels("held_out")
            if examples is not None:
                is_repeat = repeats_of_corrections(model, encoded, examples)
                repeats = encoded.select(is_repeat)
            check_not_learnt(model, encoded, is_repeat)
        corrected = _corrections_after(model, examples, repeats)
        grow_head(model, examples)
    _record_corrections(model, corrected)
    if len(removed):
        remove_labels(model, removed.tolist())
    if examples is not None:
        teach(model, examples, first_new, keep_old_rows=False)
        if rule:
            record_token_rulings(model, examples)
        model.head_is_stored = False
    if encoded is not None:
        finish(model, encoded, learnt=is_repeat)


@torch.no_grad()
def remove_labels(model: MixedRadixNetwork, names: Sequence[str | int]) -> None:
    """Stop a tree from ever predicting these labels. Every id and name stays, and `add_labels` brings one back.

    Their rulings lapse. A calibrated model keeps the precisions that still hold if every decision that this could
    change goes wrong.
    """
    check_editable(model)
    tree = model.head.tree
    ids = _removable_ids(model, names).to(model.head.device)
    ids = ids[tree.live[ids]]
    if not len(ids):
        return
    biases = dict(zip(map(str, ids.tolist()), tree.rows.bias[ids].tolist(), strict=True))
    model.config.removed_biases = (model.config.removed_biases or {}) | biases
    lapsed = dict.fromkeys(model.config.labels_by_id[label] for label in ids.tolist())
    model.config.code_book = model.config.code_book.with_rulings_moved(lapsed)
    tree.state.invalidate()  # What holds now is recorded again below, so no uncounted write may go unnoticed.
    fitted = model.fitted
    tree.set_live(tree.live.index_fill(0, ids, False))
    model.head_is_stored = False
    ood = None if fitted.ood is None else fitted.ood._replace(log_count=math.log(tree.live.sum()))
    calibration = None if fitted.calibration is None else after_removal(fitted.calibration, ids.tolist())
    model.record_fitted(replace(model.fitted, ood=ood, calibration=calibration))


def check_editable(model: MixedRadixNetwork) -> None:
    if model.can_generate() or model.classifier is not model.head:
        raise ValueError("labels cannot be added or removed in a language model, or under PEFT before merge_and_unload")


def _can_be_taught(model: MixedRadixNetwork) -> bool:
    plan = model.head.plan
    return plan.has_rows and plan.options.normalize and not model.is_per_position


def _most_examples(model: MixedRadixNetwork) -> int:
    return MAX_SAMPLE_VALUES // model.head.hidden_size


def _check_corrections(model: MixedRadixNetwork, corrections: Examples) -> None:
    model.head.plan.check_trainable()
    if not _can_be_taught(model):
        raise ValueError(
            "corrections need a tree that labels whole inputs, and was not converted; train this one again"
        )
    if (row_count(corrections) or 0) >= _most_examples(model):
        raise ValueError(f"the corrections must be fewer than {_most_examples(model):,}; with so many, train anew")


def _corrections_after(model: MixedRadixNetwork, *parts: EncodedExamples | None) -> Corrections | None:
    """Return the record of corrections that will hold once the model has learnt these examples."""
    given = [examples for examples in parts if examples is not None and len(examples)]
    if not given or not _can_be_taught(model):
        return model.head.fitted.corrections
    return with_corrections(model, given)


def _record_corrections(model: MixedRadixNetwork, corrections: Corrections | None) -> None:
    state = model.head.scorer.state
    state.restore_fitted(replace(state.record, corrections=corrections))


def _removable_ids(model: MixedRadixNetwork, names: Sequence[str | int]) -> Tensor:
    """Return the ids of labels to remove, having checked that they exist and that another stays."""
    ids = model.label_ids([names] if isinstance(names, str) else list(names))
    count = model.config.num_labels
    for label in ids:
        if not (hasattr(label, "__index__") and 0 <= label < count):
            raise ValueError(f"names holds {label!r}, but must hold the model's label names or ids")
    ids = [int(label) for label in ids]
    if len({*ids, *model.removed_ids.tolist()}) == count:
        raise ValueError("that would remove every label; at least one must stay")
    return torch.tensor(ids, dtype=torch.long)


def _named(model: MixedRadixNetwork, collator: Collator | None) -> Collator | None:
    """Let a user's collator take the labels, new ones too, by name."""
    return None if collator is None else LabelCollator(collator, model)


def encoded_examples(
    model: MixedRadixNetwork, dataset: Examples | None, collator: Collator | None, batch_size: int
) -> EncodedExamples | None:
    if dataset is None or row_count(dataset) == 0:
        return None
    most = _most_examples(model)
    return EncodedExamples.of(model, dataset, _named(model, collator), batch_size, sample=most, limit=most)


@contextlib.contextmanager
def adding_names(
    model: MixedRadixNetwork,
    names: Sequence[str],
    texts: LabelEntries | None = None,
    parents: LabelEntries | None = None,
) -> Iterator[None]:
    """Give the config the new names, and bring back the removed ones. Both are undone if the block fails."""
    model.sync_config()
    config, head = model.config, model.head
    names = LabelNames(names).names
    ids = LabelToId(config.labels_by_id)
    removed = set(model.removed_ids.tolist())
    for name in names:
        if name in ids and ids[name] not in removed:
            raise ValueError(f"the model already has a label named {name!r}")
    revived = torch.tensor([ids[name] for name in names if name in ids], dtype=torch.long, device=head.device)
    added = [name for name in names if name not in ids]
    if added:
        check_can_grow(head)

    before = config.names, head.num_labels, config.code_book, config.removed_biases
    record = head.scorer.state.record
    config.code_book = config.code_book.updated(names, texts, parents)
    try:
        if len(revived):
            _revive(model, revived)
        if added:
            config.label_names = LabelNames([*config.labels_by_id.values(), *added], distinct=False)
        yield
    except BaseException:
        config.label_names, config.num_classes, config.code_book, config.removed_biases = before
        if len(revived):
            head.tree.set_live(head.tree.live.index_fill(0, revived, False))
            head.scorer.state.restore_fitted(record)
        raise
    if names:
        model.head_is_stored = False


@torch.no_grad()
def _revive(model: MixedRadixNetwork, ids: Tensor) -> None:
    tree = model.head.tree
    tree.set_live(tree.live.index_fill(0, ids, True))
    biases = dict(model.config.removed_biases or {})
    with tree.state.editing():
        for label in ids.tolist():
            if str(label) in biases:
                tree.rows.bias[label] = biases.pop(str(label))
    model.config.removed_biases = biases or None


@torch.no_grad()
def grow_head(model: MixedRadixNetwork, examples: EncodedExamples | None) -> None:
    """Give the head a row for each label that the config has gained, from its examples and its text."""
    config, head = model.config, model.head
    first_new = head.num_labels
    if examples is not None:
        check_readable(model, examples)
    if config.num_labels == first_new:
        return
    features = torch.zeros(0, head.hidden_size)
    labels = torch.zeros(0, dtype=torch.long)
    if examples is not None:
        given = examples.required_labels("dataset")
        is_new = given >= first_new
        features = examples.features(model)[is_new.nonzero()[:, 0]]
        labels = given[is_new]
    counts = (labels - first_new).bincount(minlength=config.num_labels - first_new)

    text_rows = None
    read = _labels_to_read(model, counts)
    if len(read):
        text_features = LabelTexts.of(model).features(model, read)
        features = torch.cat([features, text_features])
        labels = torch.cat([labels, read])
        text_rows = _text_rows(model, read, text_features, counts[read - first_new])
    grown = with_more_labels(head, features, labels, counts, text_rows)
    _count_new_labels(model, grown, counts)
    grown.scorer.state.restore_fitted(replace(grown.scorer.state.record, has_added_labels=True))
    model.classifier = grown
    config.adopt(grown.plan.options)
    model.sync_config()


def _labels_to_read(model: MixedRadixNetwork, counts: Tensor) -> Tensor:
    """Return the new labels whose texts are read: all if the model learns from texts, or else those with no example."""
    new = model.head.num_labels + torch.arange(len(counts))
    without_examples = new[counts == 0]
    is_text_model = model.task == "text-classification" and not model.is_per_position
    if len(without_examples) and not (is_text_model and source_processor(model)):
        raise ValueError(
            f"the new label {model.config.labels_by_id[int(without_examples[0])]!r} has no example, and its name "
            "cannot be read: give examples, or set model.processing_class to a text model's tokenizer"
        )
    return new if model.reads_label_texts else without_examples


def _text_rows(model: MixedRadixNetwork, ids: Tensor, features: Tensor, counts: Tensor) -> TextRows | None:
    """Return rows for new labels' texts, made as blending made those of labels with no example; None if unblended."""
    config, head = model.config, model.head
    blend = head.fitted.blend
    if blend is None:
        return None
    seen = ((head.label_counts[:-1] > 0) & head.tree.live).nonzero()[:, 0].cpu()
    if not len(seen):
        return None
    seen = seen[:: len(seen) // SAMPLE_SIZE + 1]
    seen_texts = unit_queries(model, LabelTexts.of(model).features(model, seen))
    rows = head.tree.rows
    weight, bias = rows_from_texts(
        unit_queries(model, features), seen_texts, rows.weight[seen].float(), rows.bias[seen].float(), blend.boost
    )
    # A bare name may be a code, which says nothing, so any example outweighs it.
    has_text = torch.tensor([config.labels_by_id[label] in config.code_book.texts for label in ids.tolist()])
    shares = (HALFWAY_EXAMPLES / (HALFWAY_EXAMPLES + counts)).where(has_text | (counts == 0), 0)
    return TextRows(ids, weight, bias, shares)


def _count_new_labels(model: MixedRadixNetwork, grown: MixedRadixClassificationHead, counts: Tensor) -> None:
    if model.reads_label_texts:
        grown.keep_counts(int(model.head.is_trained))
        model.config.counts_labels = True
    if hasattr(grown, "label_counts"):
        grown.label_counts[model.head.num_labels : -1] = counts
