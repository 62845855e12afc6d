"""Updating a model from corrections and a new code book: checking that they agree, learning them, and measuring."""

from collections.abc import Collection
from typing import NamedTuple

from ..fitting.metrics import Rankings
from ..messages import say, worded
from ..tables.examples import Examples
from ..tables.label_file import LabelFile
from ..tasks.base import MixedRadixModel
from .dataset import ExampleDataset
from .held_out import ENCODING_BATCH_SIZE, HeldOut, live_label_ids

# Chosen by hand.
MAX_ACCURACY_LOSS = 0.1
"""An update that loses more of the validation examples is a mistake."""
SHOWN_LABELS = 8
"""A message lists at most this many."""


class UpdateReport(NamedTuple):
    added: list[str]
    retired: list[str]
    corrections_right_before: float
    corrections_right_after: float
    accuracy_before: float
    """On the held-out examples. The model's own metrics have the new one."""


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
    corrected_labels = set(corrections.counts())
    wanted = corrected_labels | code_book.leaves if code_book else corrected_labels
    added = sorted(wanted - model.config.label2id.keys() - set(retired))
    _check_retired(model, retired, corrected_labels)
    _check_code_book(model, code_book, added, retired, corrected_labels)
    _check_validation(validation, {*live_label_ids(model), *added} - set(retired))

    corrected = HeldOut(corrections)
    held_out = HeldOut(validation)
    right_before = _learnt_share(model, corrected)
    accuracy_before = held_out.accuracy(model)
    rankings_before = held_out.rankings(model) if len(held_out) else None
    held_out.check_unseen(accuracy_before, usual_accuracy)

    if code_book:
        parents = {name: code_book.parents.get(name) for name in code_book.texts}
        model.config.code_book = model.config.code_book.updated((), code_book.texts, parents)
    dataset = ExampleDataset(corrections, model)
    encoded = held_out.encoded(model, added) if len(held_out) else None
    model.update(dataset, add=added, remove=retired, held_out=encoded, batch_size=ENCODING_BATCH_SIZE)
    if rankings_before is not None:
        _check_not_collapsed(rankings_before, held_out.rankings(model))
    model.trained_with = {"corrections": len(corrections), "labels added": len(added), "labels retired": len(retired)}
    return UpdateReport(added, retired, right_before, _learnt_share(model, corrected), accuracy_before)


def _check_not_collapsed(before: Rankings, after: Rankings) -> None:
    """Refuse an update that made the model clearly and far worse on the examples whose labels it still has."""
    counted = after.is_labelled & ~after.has_unseen_label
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


def _learnt_share(model: MixedRadixModel, corrections: HeldOut) -> float:
    """A correction is learnt if the model gives its label, or for a multi-label model exactly its labels."""
    return corrections.rankings(model).exact_match if len(corrections) else 0.0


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
        return
    code_book.check_has(corrected_labels.intersection(added), "the corrections")
    unlisted = sorted(live_label_ids(model).keys() - code_book.texts.keys() - set(retired))
    if unlisted:
        retire = worded("retire", "--retire")
        say(f"{code_book.name} lacks {listed_labels(unlisted)}, which the model keeps unless you {retire} them.")


def _check_validation(validation: Examples, final_labels: set[str]) -> None:
    if len(validation) == 0:
        return
    name = worded("validation", "--validation-file")
    if final_labels.isdisjoint(validation.counts()):
        raise ValueError(f"no row of {name} has one of the model's labels, which are spelt like {min(final_labels)!r}")
