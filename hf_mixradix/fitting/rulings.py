"""Rulings: answers that people have fixed for particular texts, and that go before the model's own.

A correction is one, and so is a code book's title. They are found by a text, or else by its tokens.
"""

import copy
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from ..codes.taxonomy import ancestors
from ..models.names import LabelToId
from ..models.network import MixedRadixNetwork
from ..models.rulings import AS_READ, CORRECTION, NEVER, NEVER_DECIDE, READ_PREFIX, TITLE, folded, key_of
from ..models.saving import source_processor
from .encoded import EncodedExamples
from .learnt import common_copies
from .metrics import NO_LABEL, Rankings

RuledLabel = str | Sequence[str]
"""A label, a group of labels or `NEVER_DECIDE`; or for a multi-label model, a list of labels."""


class Ruling(NamedTuple):
    kind: str
    labels: Sequence[int] = ()
    group: str | None = None
    """Set in place of `labels`, if people could code the text no further than this."""


Rulings = dict[int, Ruling]
"""By the index of an input. Most inputs have none."""


def rule(model: MixedRadixNetwork, texts: Iterable[str], labels: Iterable[RuledLabel]) -> None:
    """Give these texts these labels from now on, whatever their case and spacing. A text's newest ruling wins.

    Nothing is learnt, so other texts' answers and the thresholds stay as they are.

    Args:
        labels: A name for each text; or for a multi-label model, a list of names. "never decide" leaves a text to
            people, and a parent's name decides it only when backing off.
    """
    if isinstance(texts, str) or isinstance(labels, str):
        raise ValueError("texts and labels must be lists, with one label for each text")
    texts = list(texts)
    labels = list(labels)
    if len(texts) != len(labels):
        raise ValueError(f"there are {len(texts):,} texts and {len(labels):,} labels; give one each")
    if not can_rule(model) or _tokenizer(model) is None:
        raise ValueError("rulings need a classifier of whole texts, with its tokenizer as model.processing_class")
    for text, label in zip(texts, labels, strict=True):
        _check_ruling(model, text, _names_in(label))
    record_rulings(model, texts, labels)


def _check_ruling(model: MixedRadixNetwork, text: object, names: list[str]) -> None:
    if not isinstance(text, str) or not text.strip():
        raise ValueError(f"texts holds {text!r:.60}, but each must be a string that is not blank")
    multi_label = model.head.plan.multi_label
    if not multi_label and len(names) != 1:
        raise ValueError(f"{text!r:.60} is given {len(names)} labels, but the model has one label a text")
    if is_never(names):
        return
    for name in names:
        if _live_id(model, name) is None and (multi_label or name not in model.config.code_book.groups):
            raise ValueError(f"labels holds {name!r:.60}, which is not the name of one of the model's labels")


def can_rule(model: MixedRadixNetwork) -> bool:
    return model.modality == "text" and not model.is_per_position and not model.can_generate()


def is_never(label: RuledLabel) -> bool:
    return [folded(str(name)) for name in _names_in(label)] == [NEVER_DECIDE]


def _names_in(label: RuledLabel) -> list[str]:
    return list(label) if isinstance(label, Iterable) and not isinstance(label, str) else [label]


def record_rulings(model: MixedRadixNetwork, texts: Sequence[str], labels: Iterable[RuledLabel]) -> None:
    """Do `rule` with no checks, for labels that may be yet to come."""
    entries = {}
    for text, reading, label in zip(texts, _readings_of_texts(model, texts), labels, strict=True):
        entry = [NEVER] if is_never(label) else [CORRECTION, *_names_in(label)]
        entries[key_of(folded(text))] = entry
        if reading:
            entries[READ_PREFIX + key_of(reading)] = entry
    _record(model, entries)


def record_token_rulings(model: MixedRadixNetwork, examples: EncodedExamples) -> None:
    """Make labelled examples rulings, for every text that has their tokens."""
    names = model.config.labels_by_id
    labels = examples.required_labels("corrections").tolist()
    entries = {}
    for reading, ids in zip(_readings_of_examples(model, examples), labels, strict=True):
        own = [names[label] for label in ids if label >= 0]
        if reading and (own or model.head.plan.multi_label):
            entries[READ_PREFIX + key_of(reading)] = [AS_READ, *own]
    _record(model, entries)


def _record(model: MixedRadixNetwork, entries: Mapping[str, list[str]]) -> None:
    book = model.config.code_book
    model.config.code_book = replace(book, rulings={**book.rulings, **entries})


def rule_titles(model: MixedRadixNetwork, coded: Iterable[tuple[str, RuledLabel]]) -> None:
    """Have each label's title give that label, unless one of these texts and labels codes it otherwise."""
    book = model.config.code_book
    if not book.texts or model.head.plan.multi_label or not can_rule(model):
        return
    contested = set(book.contested_titles or ())
    for text, label in coded:
        title = folded(text)
        owners = book.names_by_title.get(title)
        if owners and not any(label == owner or label in ancestors(owner, book.parents) for owner in owners):
            contested.add(key_of(title))
    model.config.code_book = replace(book, contested_titles=sorted(contested))


def rulings_of_texts(model: MixedRadixNetwork, texts: Sequence[str]) -> Rulings:
    book = model.config.code_book
    if not book.has_rulings:
        return {}
    found = _look_up(model, list(map(folded, texts)), "", book.names_by_title)
    if book.has_token_rulings:  # Any later ruling on the same text would have replaced one of these.
        for index, reading in enumerate(_readings_of_texts(model, texts)):
            entry = book.rulings.get(READ_PREFIX + key_of(reading))
            if entry and entry[0] == AS_READ:
                found[index] = _ruling_of(model, entry)
    return found


def rulings_of_tokens(model: MixedRadixNetwork, input_ids: Tensor | None) -> Rulings:
    """Find the rulings of a batch's `[n, length]` tokens. A text with an unknown token has none."""
    if input_ids is None or not model.config.code_book.has_rulings:
        return {}
    if _tokenizer(model) is None:
        raise ValueError("the model has rulings, which need its tokenizer; set that as model.processing_class")
    return _look_up_readings(model, _readings(model, torch.as_tensor(input_ids).tolist()))


def not_ruled(model: MixedRadixNetwork, examples: EncodedExamples) -> Tensor:
    """Return `[n]`: the held-out examples that may calibrate a model, which rulings will keep the others from.

    A corrected text counts once, since leaving out the rows that the model got wrong would flatter it too.
    If every example was copied alike, it counts as often as the others.
    """
    kept = torch.ones(len(examples), dtype=torch.bool)
    if not model.config.code_book.has_rulings:
        return kept
    readings = _readings_of_examples(model, examples)
    copies = common_copies(examples.hashes)
    seen: Counter[str] = Counter()
    for index, ruling in _look_up_readings(model, readings).items():
        kept[index] = ruling.kind != TITLE and seen[readings[index]] < copies
        seen[readings[index]] += 1
    return kept if kept.any() else ~kept


def _look_up_readings(model: MixedRadixNetwork, readings: list[str]) -> Rulings:
    book = model.config.code_book
    titles: Mapping[str, list[str]] = {}
    if book.contested_titles is not None and any(readings):
        titles = model.head.scorer.state.cached(("titles as read", book.digest), _names_by_reading, model)
    return _look_up(model, readings, READ_PREFIX, titles)


def _names_by_reading(model: MixedRadixNetwork) -> dict[str, list[str]]:
    titles = model.config.code_book.names_by_title
    texts = model.config.code_book.texts
    readings = _readings_of_texts(model, [texts[names[0]] for names in titles.values()])
    by_reading: dict[str, list[str]] = {}
    for reading, names in zip(readings, titles.values(), strict=True):
        if reading:
            by_reading.setdefault(reading, []).extend(names)
    return by_reading


def _look_up(model: MixedRadixNetwork, texts: list[str], prefix: str, titles: Mapping[str, list[str]]) -> Rulings:
    """Find the rulings of folded texts. A correction goes before a title."""
    book = model.config.code_book
    stored = book.rulings
    if book.contested_titles is None:
        titles = {}
    found = {}
    for index, text in enumerate(texts):
        if stored and (entry := stored.get(prefix + key_of(text))):
            found[index] = _ruling_of(model, entry)
        elif text in titles and (label := title_label(model, titles[text])) is not None:
            found[index] = Ruling(TITLE, [label])
    return found


def title_label(model: MixedRadixNetwork, owners: list[str]) -> int | None:
    """Return the label that a title gives, of the names that have it; None if it is shared or was coded otherwise."""
    book = model.config.code_book
    live = {label: name for name in owners if (label := _live_id(model, name)) is not None}
    if len(live) != 1:
        return None
    ((label, name),) = live.items()
    return None if book.is_contested(name) else label


def _ruling_of(model: MixedRadixNetwork, entry: list[str]) -> Ruling:
    kind, *names = entry
    kind = CORRECTION if kind == AS_READ else kind
    labels = [label for name in names if (label := _live_id(model, name)) is not None]
    is_group = not labels and len(names) == 1 and names[0] in model.config.code_book.groups
    return Ruling(kind, labels, names[0] if is_group else None)


def _live_id(model: MixedRadixNetwork, name: str) -> int | None:
    label = LabelToId(model.config.labels_by_id).get(name)
    return None if str(label) in (model.config.removed_biases or ()) else label


def _tokenizer(model: MixedRadixNetwork) -> PreTrainedTokenizerBase | None:
    """Return a private copy, since tokenizing changes the settings of a backend that other threads may be using."""
    if not can_rule(model):
        return None
    key = ("tokenizer", id(model.processing_class))
    tokenizer = model.head.scorer.state.cached(key, lambda: copy.deepcopy(source_processor(model)))
    return cast(PreTrainedTokenizerBase | None, tokenizer)


def _readings_of_texts(model: MixedRadixNetwork, texts: Sequence[str]) -> list[str]:
    tokenizer = _tokenizer(model)
    if tokenizer is None or not len(texts):
        return [""] * len(texts)
    return _readings(model, tokenizer(list(map(str, texts)), truncation=True)["input_ids"])


def _readings_of_examples(model: MixedRadixNetwork, examples: EncodedExamples) -> list[str]:
    readings = [""] * len(examples)
    if examples.has_tokens:
        for batch, indices in zip(examples.batches, examples.positions, strict=True):
            for index, reading in zip(indices.tolist(), _readings(model, batch["input_ids"].tolist()), strict=True):
                readings[index] = reading
    return readings


def _readings(model: MixedRadixNetwork, input_ids: list[list[int]]) -> list[str]:
    """Return folded texts as the tokenizer reads them; "" where an unknown token would make other texts read alike."""
    tokenizer = _tokenizer(model)
    if tokenizer is None or not input_ids:
        return [""] * len(input_ids)
    decoded = tokenizer.decode(input_ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
    unknown = None if tokenizer.unk_token_id == tokenizer.pad_token_id else tokenizer.unk_token_id
    return ["" if unknown in ids else folded(text) for ids, text in zip(input_ids, decoded, strict=True)]


def under_mask(rulings: Rulings, mask: Tensor | None) -> Rulings:
    """Take out what a `[1 or n, labels]` mask forbids, and any group. A ruling with nothing left decides nothing."""
    if mask is None:
        return rulings
    return {
        index: Ruling(ruling.kind, [label for label in ruling.labels if mask[index % len(mask), label]])
        for index, ruling in rulings.items()
    }


def obeying(rankings: Rankings, rulings: Rulings) -> Rankings:
    """Return the rankings as they are served. A row that a ruling leaves to people keeps its labels, with no score."""
    top = rankings.top.clone()
    scores = rankings.scores.clone()
    put_first(rulings, top.numpy(), scores.numpy(), rankings.multi_label)
    scores[[index for index, ruling in rulings.items() if not ruling.labels]] = 0
    return replace(rankings, top=top, scores=scores)


def put_first(rulings: Rulings, labels: NDArray[np.int64], scores: NDArray[np.float64], multi_label: bool) -> None:
    """Start `[n, k]` shortlists with their ruled labels, at a score of 1. A multi-label one keeps no other."""
    k = labels.shape[1]
    for index, ruling in rulings.items():
        listed = [(label, 1.0) for label in ruling.labels]
        if not multi_label or ruling.kind == NEVER:
            own = zip(labels[index].tolist(), scores[index].tolist(), strict=True)
            listed += [(label, score) for label, score in own if label not in ruling.labels]
        padded = listed + [(NO_LABEL, 0.0)] * k
        labels[index], scores[index] = zip(*padded[:k], strict=True)
