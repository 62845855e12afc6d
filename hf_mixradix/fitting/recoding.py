"""Following a revision of the code book: labels are renamed, merged and split, without the training set."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from ..backbones.batches import Collator, Examples
from ..heads.tree.growing import check_can_grow
from ..kernels.reference import SCALE
from ..models.code_book import CodeBook
from ..models.names import LabelNames
from ..models.network import MixedRadixNetwork
from .editing import adding_names, check_editable, encoded_examples, grow_head, remove_labels
from .encoded import EncodedExamples
from .label_texts import LabelTexts, unit_queries
from .rulings import is_never

# Chosen by hand. `benchmarks.monthly` measures the outcome on onet.
SPLIT_TILT = 0.5
"""How far a part's row leans towards its own texts, as a share of the old row's length."""
MEMBER_COSINE = 0.5
"""A usual cosine of an input's query with its label's row."""
RANK_TOLERANCE = 0.05
"""Merged rows that are so nearly parallel count as one direction."""

Codes = dict[str, list[str]]
"""For each old code its new ones, or the reverse."""


@torch.no_grad()
def recode(
    model: MixedRadixNetwork,
    table: Iterable[tuple[str, str]],
    dataset: Examples | None = None,
    data_collator: Collator | None = None,
    *,
    label_texts: Mapping[str, str | None] | None = None,
    label_parents: Mapping[str, str | None] | None = None,
    batch_size: int = 32,
) -> None:
    """Give the labels their codes in a revised book. A label that the table does not list keeps its own.

    A ruling follows its label, unless that is split. Renaming keeps the thresholds, and merging or splitting does not.

    Args:
        table: Pairs of an old and a new code, which all apply at once. An old code with several pairs is split, and
            those that share a new code are merged.
        dataset: Examples in the new codes. With the `label_texts`, they tell the parts of a split label apart.
        label_texts, label_parents: By new code. A renamed or merged label otherwise keeps what it had.
    """
    check_editable(model)
    model.sync_config()
    removed = set(model.removed_ids.tolist())
    ids = {name: label for label, name in model.config.labels_by_id.items() if label not in removed}
    targets = _targets(table, ids, model.config.code_book)
    groups = {old: targets.pop(old) for old in targets.keys() - ids.keys()}
    sources: Codes = {}
    for old, new_codes in targets.items():
        for new in new_codes:
            sources.setdefault(new, []).append(old)
    changed = [new for new, olds in sources.items() if len(olds) > 1 or len(targets[olds[0]]) > 1]
    if changed:
        check_can_grow(model.head)

    heirs = _heirs(sources)
    earlier = model.config.code_book
    book = _recoded_book(earlier, targets, sources, groups)
    for new in sources:
        if new in book.groups and new not in ids and new not in (label_parents or ()):
            raise ValueError(f"the new code {new!r} is a group of other labels; give a code with none below it")
    book = book.updated((), label_texts, label_parents)
    book = book.following_groups(earlier, {name: targets.get(name, [name]) for name in ids})
    names = [heirs.get(name) if label not in removed else None for label, name in model.config.labels_by_id.items()]
    model.config.label_names = LabelNames(_filled(names, model.config.labels_by_id.values(), sources), distinct=False)
    model.config.code_book = book
    model.head_is_stored = False
    with adding_names(model, [new for new in sources if new not in heirs.values()]):
        examples = encoded_examples(model, dataset, data_collator, batch_size) if changed else None
        grow_head(model, examples)
    if changed:
        _set_rows(model, {new: sources[new] for new in changed}, targets, ids, examples)
        remove_labels(model, [ids[old] for old in targets if old not in heirs])
    model.sync_config()


def _targets(table: Iterable[tuple[str, str]], ids: Mapping[str, int], book: CodeBook) -> Codes:
    """Return the new codes of each label or group that the revision touches."""
    targets: Codes = {}
    for pair in table.items() if isinstance(table, Mapping) else table:
        if isinstance(pair, str) or len(pair) != 2 or not all(isinstance(code, str) and code for code in pair):
            raise ValueError(f"table holds {pair!r:.60}, but must hold pairs of an old and a new code, as strings")
        old, new = pair
        if is_never(new):
            raise ValueError(f"{old!r} is recoded to {new!r}, which is no code; retire the label instead")
        if old not in ids and old not in book.groups:
            raise ValueError(f"the model has no label {old!r} to recode; its own are spelt like {min(ids)!r}")
        targets[old] = list(dict.fromkeys([*targets.get(old, ()), new]))
    for new in [new for old, new_codes in targets.items() if old in ids for new in new_codes]:
        if new in ids:
            targets.setdefault(new, [new])
    return targets


def _heirs(sources: Codes) -> dict[str, str]:
    """Return, for an old code, the new one that takes over its id. A code that stays keeps its own."""
    heirs = {new: new for new, olds in sources.items() if new in olds}
    for new, olds in sources.items():
        free = [old for old in olds if old not in heirs]
        if free and new not in olds:
            heirs[free[0]] = new
    return heirs


def _filled(heirs: list[str | None], old_names: Iterable[str], taken: Iterable[str]) -> list[str]:
    """Return a name for each id. One with no heir keeps its old name, unless a new code has taken that."""
    old_names = list(old_names)
    taken = set(taken)
    names: list[str] = []
    for heir, name in zip(heirs, old_names, strict=True):
        if heir is None and name in taken:
            name = f"{name} (retired, id {len(names)})"
        names.append(heir or name)
    return names


def _recoded_book(book: CodeBook, targets: Codes, sources: Codes, groups: Codes) -> CodeBook:
    """A new code gets the parent of its first source, and its text too unless that was split."""
    texts = {name: text for name, text in book.texts.items() if name not in targets and name not in sources}
    parents = {name: parent for name, parent in book.parents.items() if name not in targets and name not in sources}
    for new, olds in sources.items():
        first = new if new in olds else olds[0]
        if first in book.texts and (first == new or len(targets[first]) == 1):
            texts[new] = book.texts[first]
        if first in book.parents:
            parents[new] = book.parents[first]

    def renamed(name: str) -> str:
        return groups.get(name, [name])[0]

    # A group's new code may be a label's old one, so only what is no new label is renamed.
    texts = {name if name in sources else renamed(name): text for name, text in texts.items()}
    parents = {name if name in sources else renamed(name): renamed(parent) for name, parent in parents.items()}
    # Only a new book can say which part of a split group each label is in.
    unknown = {new for new_codes in groups.values() if len(new_codes) > 1 for new in new_codes}
    parents = {name: parent for name, parent in parents.items() if parent not in unknown}
    moves = {old: new_codes[0] if len(new_codes) == 1 else None for old, new_codes in targets.items()}
    return replace(book.with_rulings_moved(moves), texts=texts, parents=parents)


def _set_rows(
    model: MixedRadixNetwork,
    sources: Codes,
    targets: Codes,
    old_ids: Mapping[str, int],
    examples: EncodedExamples | None,
) -> None:
    """Make each new code's row from those of its sources, which no step before this has changed."""
    tree = model.head.tree
    centre = tree.rows.weight[: max(old_ids.values()) + 1].float().mean(0)
    new_ids = model.config.label2id
    parts = sorted({new for new_codes in targets.values() if len(new_codes) > 1 for new in new_codes})
    directions = dict(zip(parts, _directions(model, parts, examples), strict=True))
    found = {}
    for new, olds in sources.items():
        rows = tree.rows.weight[[old_ids[old] for old in olds]].float() - centre
        biases = tree.rows.bias[[old_ids[old] for old in olds]].float()
        for index, old in enumerate(olds):
            if len(targets[old]) > 1:
                shared = torch.stack([directions[part] for part in targets[old]]).mean(0)
                rows[index] += SPLIT_TILT * rows[index].norm() * (directions[new] - shared)
                biases[index] -= math.log(len(targets[old]))
        found[new_ids[new]] = _merged(rows, biases)
    for label, (row, bias) in found.items():
        tree.rows.weight[label] = row + centre
        tree.rows.bias[label] = bias


def _directions(model: MixedRadixNetwork, names: list[str], examples: EncodedExamples | None) -> Tensor:
    """Return the `[names, width]` unit mean query of each label's title and examples; zero if it has neither."""
    config = model.config
    sums = torch.zeros(len(names), model.head.plan.width, device=model.head.device)
    ids = torch.tensor([config.label2id[name] for name in names], dtype=torch.long)
    titled = torch.tensor([name in config.code_book.texts for name in names], dtype=torch.bool)
    if titled.any() and model.modality == "text":
        sums[titled] = unit_queries(model, LabelTexts.of(model).features(model, ids[titled]))
    if examples is not None and names:
        has_label = (examples.required_labels("dataset")[None] == ids[:, None, None]).any(2)
        sums += has_label.to(sums) @ unit_queries(model, examples.features(model))
    return F.normalize(sums)


def _merged(rows: Tensor, biases: Tensor) -> tuple[Tensor, Tensor]:
    """Return the shortest row, and a bias, that score a usual input of each of `[m, width]` rows as that one does."""
    bias = biases.mean()
    wanted = rows.norm(dim=1) + (biases - bias) / (SCALE * MEMBER_COSINE)
    return torch.linalg.pinv(F.normalize(rows), rtol=RANK_TOLERANCE) @ wanted, bias
