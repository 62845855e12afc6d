"""Updating a model from corrections and a new code book: checking that they agree, learning them, and measuring."""

import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
import torch

from ..codes.taxonomy import ancestors
from ..fitting.metrics import Rankings
from ..fitting.rulings import Rulings, can_rule, is_never, record_rulings
from ..messages import say, worded
from ..models.rulings import NEVER_DECIDE, folded
from ..tables.examples import Examples, Label
from ..tables.label_file import LabelFile
from ..tasks.base import MixedRadixModel
from .data import fully_coded
from .dataset import ExampleDataset
from .groups import guessed_labels
from .held_out import ENCODING_BATCH_SIZE, HeldOut, live_label_ids

# Chosen by hand.
MAX_ACCURACY_LOSS = 0.1
"""An update that loses more of the validation examples is a mistake."""
SHOWN_LABELS = 8
"""A message lists at most this many."""


class ChangedRow(NamedTuple):
    text: str
    label: Label
    before: str | None
    after: str | None
    """The model's first label, then and now."""


class Comparison(NamedTuple):
    """Of the answers that some examples got before and after an update, rulings included."""

    right_before: float
    right_after: float
    mended: list[ChangedRow]
    broken: list[ChangedRow]


class UpdateReport(NamedTuple):
    added: list[str]
    retired: list[str]
    learnt: Examples
    """The corrections that give a label, without those that a later one overrules."""
    corrections: Comparison | None
    validation: Comparison | None


def recode_model(
    model: MixedRadixModel, table: Sequence[tuple[str, str]], corrections: Examples, code_book: LabelFile | None
) -> None:
    """Follow a revision's pairs of old and new codes. The corrections and the code book are in the new ones."""
    live = live_label_ids(model)
    known = [(old, new) for old, new in table if old in live or old in model.config.code_book.groups]
    if not known:
        raise ValueError(f"no old code of --recode is one of the model's labels, which are spelt like {min(live)!r}")
    unknown = sorted({old for old, _ in set(table) - set(known)})
    if unknown:
        say(f"Passing over {listed_labels(unknown)} of --recode, which the model lacks.")
    new_codes = {new for old, new in known if old in live}
    abolished = sorted({old for old, _ in known}.intersection(corrections.counts()) - {new for _, new in known})
    if abolished:
        raise ValueError(
            f"the corrections have {listed_labels(abolished)}, which --recode replaces; update with them first"
        )
    texts = parents = None
    if code_book:
        code_book.check_has(new_codes, "--recode")
        texts, parents = code_book.texts, code_book.every_parent
    examples = corrections.without(corrections.counts().keys() - new_codes)
    model.recode(known, ExampleDataset(examples, model), label_texts=texts, label_parents=parents)


def update_model(
    model: MixedRadixModel,
    corrections: Examples,
    validation: Examples,
    code_book: LabelFile | None,
    retired: Collection[str],
    usual_accuracy: float | None,
) -> UpdateReport:
    """Update the model in place, and finish it on `validation`. That and `corrections` may be empty.

    Args:
        usual_accuracy: On the model's own held-out examples, if it is known. Far more shows training examples.
    """
    retired = sorted(set(retired))
    book = model.config.code_book
    if code_book:
        book = book.updated((), code_book.texts, code_book.every_parent)
        book = book.following_groups(model.config.code_book, {name: [name] for name in live_label_ids(model)})
    corrections = _newest(corrections)
    groups = set() if corrections.multi_label else book.groups - model.config.label2id.keys()
    labelled = corrections.without({name for name in corrections.counts() if name in groups or is_never(name)})
    corrected_labels = set(labelled.counts())
    wanted = corrected_labels | code_book.leaves if code_book else corrected_labels
    added = sorted(wanted - model.config.label2id.keys() - set(retired))
    _check_never(model, corrections)
    _check_retired(model, retired, corrected_labels)
    _check_code_book(model, code_book, added, retired, corrected_labels)
    validation = fully_coded(validation, model.config.label2id, book.parents)
    _check_validation(validation, {*live_label_ids(model), *added} - set(retired))

    corrected = HeldOut(labelled)
    held_out = HeldOut(validation)
    corrected_before = corrected.answers(model) if len(corrected) else None
    held_out_before = held_out.answers(model) if len(held_out) else None
    held_out.check_unseen(held_out.accuracy(model), usual_accuracy)

    model.config.code_book = book
    taught = labelled
    if can_rule(model):
        grouped = corrections.filter(corrections.has_label_in(groups))
        taught = _readable(model, corrected, added).followed_by(_to_teach_groups(model, grouped, retired))
        record_rulings(model, corrections.texts, corrections.labels)
    dataset = ExampleDataset(taught, model)
    encoded = held_out.encoded(model, added) if len(held_out) else None
    model.update(dataset, add=added, remove=retired, held_out=encoded, rule=False, batch_size=ENCODING_BATCH_SIZE)
    if held_out_before is not None:
        _check_not_collapsed(held_out_before, held_out.answers(model), held_out.rulings(model))
    model.trained_with = {"corrections": len(corrections), "labels added": len(added), "labels retired": len(retired)}
    comparisons = _compared(model, corrected, corrected_before), _compared(model, held_out, held_out_before)
    return UpdateReport(added, retired, labelled, *comparisons)


def _newest(corrections: Examples) -> Examples:
    """Leave out the corrections whose text a later one codes otherwise."""
    if corrections.are_images:
        return corrections
    keys = list(map(folded, corrections.texts))
    labels = [label if isinstance(label, str) else set(label) for label in corrections.labels]
    last = dict(zip(keys, labels, strict=True))
    holds = np.array([last[key] == label for key, label in zip(keys, labels, strict=True)], bool)
    if not holds.all():
        text = corrections.texts[int(holds.argmin())]
        say(
            f"A later row codes the text of {(~holds).sum():,} row(s) otherwise, such as {text!r:.80}. The last counts."
        )
    return corrections.filter(holds)


def _readable(model: MixedRadixModel, corrected: HeldOut, added: list[str]) -> Examples:
    """Leave out an old label's texts that have no known n-gram: they can only be ruled, and not learnt."""
    if not len(corrected):
        return corrected.examples
    has_features = corrected.encoded(model).features(model).any(1).numpy()
    return corrected.examples.filter(has_features | corrected.examples.has_label_in(added))


def _to_teach_groups(model: MixedRadixModel, grouped: Examples, retired: list[str]) -> Examples:
    """Return the examples that the model puts outside their group, each with a label inside it."""
    if not len(grouped):
        return grouped
    parents = model.config.code_book.parents
    given = _first_labels(model, HeldOut(grouped).rankings(model))
    pairs = zip(given, grouped.labels, strict=True)
    is_outside = np.array([name is not None and group not in ancestors(name, parents) for name, group in pairs])
    return guessed_labels(model, grouped.filter(is_outside), parents, seed=0).without(retired)


def _first_labels(model: MixedRadixModel, rankings: Rankings) -> list[str | None]:
    return list(map(model.config.labels_by_id.get, rankings.top[:, 0].tolist()))


def _compared(model: MixedRadixModel, held_out: HeldOut, before: Rankings | None) -> Comparison | None:
    if before is None:
        return None
    after = held_out.answers(model)
    columns = (
        held_out.examples.texts,
        held_out.examples.labels,
        _first_labels(model, before),
        _first_labels(model, after),
    )
    rows = list(map(ChangedRow, *columns))
    gains = (after.hits[:, 0].int() - before.hits[:, 0].int()).tolist()
    mended = [row for row, gain in zip(rows, gains, strict=True) if gain > 0]
    broken = [row for row, gain in zip(rows, gains, strict=True) if gain < 0]
    return Comparison(before.exact_match, after.exact_match, mended, broken)


def _check_not_collapsed(before: Rankings, after: Rankings, rulings: Rulings) -> None:
    """Refuse an update that made the model clearly and far worse on the examples whose labels it still has."""
    counted = after.is_labelled & ~after.has_unseen_label
    counted[torch.tensor(list(rulings), dtype=torch.long)] = False  # They may have been coded before the ruling.
    was_right = before.hits[counted, 0]
    is_right = after.hits[counted, 0]
    lost = int(was_right.sum() - is_right.sum())
    standard_error = float((was_right != is_right).sum()) ** 0.5
    if lost > max(MAX_ACCURACY_LOSS * len(is_right), 3 * standard_error):
        name = worded("validation", "--validation-file")
        raise ValueError(
            f"the update took {name} from {was_right.double().mean():.1%} right to {is_right.double().mean():.1%}, so "
            f"nothing was saved. Check that the corrections' labels are in the right rows, and that {name} is coded "
            "by the same rules; or leave it out to update without measuring"
        )


def listed_labels(names: list[str]) -> str:
    shown = ", ".join(map(repr, names[:SHOWN_LABELS]))
    more = f" and {len(names) - SHOWN_LABELS:,} more" if len(names) > SHOWN_LABELS else ""
    return f"{len(names):,} label(s): {shown}{more}"


def _check_never(model: MixedRadixModel, corrections: Examples) -> None:
    for label in corrections.labels:
        names = [label] if isinstance(label, str) else label
        if any(map(is_never, names)) and not (len(names) == 1 and can_rule(model)):
            raise ValueError(f"the corrections have {label!r:.80}, but 'never decide' must be a text's only label")


def _check_retired(model: MixedRadixModel, retired: list[str], corrected_labels: set[str]) -> None:
    live = live_label_ids(model)
    absent = [name for name in retired if name not in model.config.label2id]
    if absent:
        raise ValueError(
            f"{worded('retired', '--retire')} names {listed_labels(absent)}, which the model lacks; "
            f"its own are spelt like {min(live)!r}"
        )
    retired_earlier = model.config.label2id.keys() - live.keys()
    still_used = sorted(corrected_labels & {*retired, *retired_earlier})
    if still_used:
        raise ValueError(
            f"the corrections have {listed_labels(still_used)}, which are retired; give those rows a new code"
        )


def _check_code_book(
    model: MixedRadixModel,
    code_book: LabelFile | None,
    added: list[str],
    retired: list[str],
    corrected_labels: set[str],
) -> None:
    if code_book is None:
        if added and model.config.label_texts:
            raise ValueError(
                f"the model's code book lacks {listed_labels(added)}; "
                f"mend the rows, or give the new {worded('code_book', '--label-file')}"
            )
        _check_not_misspelt(model, added)
        return
    code_book.check_has(corrected_labels.intersection(added), "the corrections")
    parents = sorted(live_label_ids(model).keys() & set(code_book.parents.values()) - model.config.code_book.groups)
    if parents:
        say(f"{code_book.name} has codes below {listed_labels(parents)}, which stay labels unless you --recode them.")
    unlisted = sorted(live_label_ids(model).keys() - code_book.texts.keys() - set(retired))
    if unlisted:
        retire = worded("retire", "--retire")
        say(f"{code_book.name} lacks {listed_labels(unlisted)}, which the model keeps unless you {retire} them.")


def _check_not_misspelt(model: MixedRadixModel, added: list[str]) -> None:
    """Refuse a new label that is an old one without its zeros or case, a mistyped list of them, or "never"."""
    if not added:
        return
    known = {_spelling(name): name for name in [*live_label_ids(model), NEVER_DECIDE]}
    for name in added:
        parts = re.split(r"[,;|]", name) if model.head.plan.multi_label else []
        is_never_misspelt = re.fullmatch(r"never( decid\w*)?", folded(name))
        spellings = map(_spelling, [NEVER_DECIDE if is_never_misspelt else name, *parts])
        meant = next((known[spelling] for spelling in spellings if spelling in known), None)
        if meant is not None:
            raise ValueError(
                f"the corrections have the label {name!r}, which looks like a slip for {meant!r}; mend those rows, "
                "or if it is a new code, list it in a --label-file"
            )


def _spelling(name: str) -> str:
    """Return a label without what a spreadsheet or a typist changes: its case, quotation marks and outer zeros."""
    bare = folded(name).strip("[]'\" \u201c\u201d\u2018\u2019")
    return bare.strip("0").removesuffix(".") if re.fullmatch(r"\d+\.\d+", bare) else bare.lstrip("0")


def _check_validation(validation: Examples, final_labels: set[str]) -> None:
    if len(validation) == 0:
        return
    name = worded("validation", "--validation-file")
    if final_labels.isdisjoint(validation.counts()):
        raise ValueError(f"no row of {name} has one of the model's labels, which are spelt like {min(final_labels)!r}")
