"""The data that the recipe trains on, checked. Nothing here needs torch, so faults are found at once."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from ..codes.taxonomy import ancestors
from ..messages import say, warn, worded
from ..tables.examples import Examples
from .copies import copied_to
from .splitting import MIN_EXAMPLES, Mask, count_repeated

# Chosen by hand.
MAX_COPIED_SHARE = 0.5
"""If the validation set copies more of the training examples, a model without those says little of one with them."""
MAX_GROUPED_SHARE = 0.5
"""If more of the examples are coded to parents, those are what people want, and are labels."""


@dataclass(frozen=True)
class TrainingData:
    train: Examples
    held_out: Examples
    """The validation set. It may be empty."""
    label_names: list[str]
    """In id order: the labels of the training examples, and those that have only a label text."""
    label_texts: Mapping[str, str] | None = None
    label_parents: Mapping[str, str] | None = None
    """Both also cover the taxonomy's groups, which are no labels."""
    copied: Mask | None = None
    """The training examples that the validation set has copies of. The model that it measures must lack them."""
    grouped: Examples | None = None
    """Further training examples, which are coded only to a group of labels."""
    guessed: int = 0
    """So many of the last training examples were those, and have a label that a model gave them."""

    @property
    def coded(self) -> list[Examples]:
        """All that people have coded."""
        return [self.train, self.held_out, *filter(None, [self.grouped])]

    @property
    def multi_label(self) -> bool:
        return self.train.multi_label

    @property
    def are_images(self) -> bool:
        return self.train.are_images


def training_data(
    examples: Examples,
    validation: Examples | None = None,
    validation_name: str = "validation",
    label_texts: Mapping[str, str] | None = None,
    label_parents: Mapping[str, str] | None = None,
) -> TrainingData:
    """Find the labels, and check any validation set."""
    label_texts = label_texts or None
    label_parents = label_parents or None
    grouped = None
    groups = _coded_groups(examples, label_texts or {}, label_parents or {})
    if groups:
        grouped = examples.filter(examples.has_label_in(groups))
        examples = examples.without(groups)
        items = worded("examples", "rows")
        say(f"{len(grouped):,} {items} are coded only to a group, such as {min(groups)!r}. They teach the codes below.")
    names = _label_names(examples, label_texts or {}, label_parents or {})
    data = TrainingData(examples, examples.take([]), names, label_texts, label_parents, grouped=grouped)
    if validation is None:
        return data
    validation = fully_coded(validation, names, label_parents or {})
    _check_validation(validation, validation_name, examples, names)
    data = replace(data, held_out=validation)
    return _minding_copies(data, validation_name)


def _coded_groups(examples: Examples, label_texts: Mapping[str, str], label_parents: Mapping[str, str]) -> set[str]:
    """Return the examples' codes that have other labels below them, and so are not to be labels themselves."""
    if not label_parents or examples.multi_label or examples.are_images:
        return set()
    counts = examples.counts()
    names = _label_names(examples, label_texts, label_parents)
    groups = counts.keys() & {group for name in names for group in ancestors(name, label_parents)}
    are_few = sum(counts[group] for group in groups) <= MAX_GROUPED_SHARE * len(examples)
    return groups if are_few and len(names) - len(groups) > 1 else set()


def fully_coded(held_out: Examples, labels: Collection[str], parents: Mapping[str, str]) -> Examples:
    """Leave out the examples that are coded only to a group, since they cannot show whether a label is right."""
    groups = set() if held_out.multi_label else set(parents.values()).difference(labels)
    kept = held_out.without(groups)
    if len(kept) < len(held_out):
        say(f"Leaving out {len(held_out) - len(kept):,} held-out {worded('examples', 'rows')} that have only a group.")
    return kept


def _minding_copies(data: TrainingData, name: str) -> TrainingData:
    """Note the training examples that the validation set copies, or drop that set if they are most of them."""
    copied = copied_to(data.held_out, data.train)
    if not copied.any():
        return data
    items = worded("examples", "rows")
    problem = f"{name} repeats {copied.sum():,} of the {len(copied):,} training {items}, more than chance explains"
    if copied.mean() <= MAX_COPIED_SHARE:
        warn(f"{problem}. It will measure a second model, which is trained without them.")
        return replace(data, copied=copied)
    instead = f"; {items} are held out of training instead" if len(copied) >= MIN_EXAMPLES else ""
    warn(f"{problem}. It is not used{instead}.")
    return replace(data, held_out=data.held_out.take([]))


def _label_names(examples: Examples, label_texts: Mapping[str, str], label_parents: Mapping[str, str]) -> list[str]:
    leaves = label_texts.keys() - set(label_parents.values())
    names = sorted(examples.counts().keys() | leaves)
    if len(names) < 2:
        data = worded("examples", "rows")
        raise ValueError(f"the training {data} hold {len(names)} label(s), but a classifier needs at least 2")
    return names


def _check_validation(validation: Examples, name: str, train: Examples, label_names: list[str]) -> None:
    if validation.are_images != train.are_images:
        raise ValueError(
            worded(
                "texts and validation must both hold strings, or both hold the paths of images",
                f"--validation-file is {name}; give a folder for images, and a table for texts",
            )
        )
    item = worded("example", "row")
    if validation.counts().keys().isdisjoint(label_names):
        raise ValueError(
            f"no {item} of {name} has one of the training labels, such as {label_names[0]!r}; "
            f"spell the labels alike in both, or give {worded('other examples', 'another --validation-file')}"
        )
    repeated = count_repeated(validation, train)
    if repeated:
        say(f"{repeated:,} of the {len(validation):,} {item}s of {name} repeat a training text.")
