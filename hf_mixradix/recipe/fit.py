"""`fit`: the recipe of `hf-mixradix train`, for texts and labels that are in memory."""

import contextlib
import os
import random
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..tables.label_file import LabelFile, check_parents_kept_their_zeros
from ..tasks.base import MixedRadixModel
from .checkpoints import Checkpoints
from .data import TrainingData, training_data
from .inputs import read_examples, read_label_parents, read_label_texts, read_validation
from .options import OPTION_SPECS, FitOptions
from .training import train_model

Texts = Iterable[str] | Iterable[os.PathLike[str]]
LabelName = str | int
Labels = Iterable[LabelName] | Iterable[Iterable[LabelName]]


def fit(
    texts: Texts,
    labels: Labels,
    *,
    validation: tuple[Texts, Labels] | None = None,
    label_texts: Mapping[str, str] | Mapping[int, str] | None = None,
    label_parents: Mapping[str, str | None] | Mapping[int, int | None] | None = None,
    checkpoint_dir: str | os.PathLike[str] | None = None,
    resume: bool = False,
    **options: Any,
) -> MixedRadixModel:
    """Train a classifier, and calibrate it on held-out examples, as `hf-mixradix train` does.

    The model is in eval mode, and has its tokenizer as `processing_class`.

    Args:
        texts: Strings; or for images, `pathlib.Path`s.
        labels: A label for each text, or for multi-label data a list of labels for each. A label is a string or an
            integer. An integer is a name and not an id: the model calls 7 "7".
        validation: `(texts, labels)` to measure and calibrate on. By default, folds of the examples do that.
        label_texts: A title for each label, which teaches those with few examples. Each key becomes a label, even
            with no example, unless it is only a parent.
        label_parents: Each label's group, for decisions that back off to it.
        checkpoint_dir: A folder for checkpoints, which are removed on success. By default none are written.
        resume: Go on from the last whole checkpoint in `checkpoint_dir`.
    """
    fit_options = FitOptions.from_keywords(options, others=fit.__kwdefaults__ or ())
    if resume and checkpoint_dir is None:
        raise ValueError("resume=True needs the checkpoint_dir of the interrupted run")
    data = checked_data(texts, labels, validation, label_texts, label_parents)

    checkpoints = None if checkpoint_dir is None else Checkpoints(Path(checkpoint_dir), resume)
    with restoring_random_state():
        model = train_model(data, fit_options, checkpoints)
    if checkpoints is not None:
        checkpoints.remove(spared=fit_options.model)
    return model


if fit.__doc__:  # `python -OO` strips it.
    # The options are declared once, so their help is copied from there.
    _indent = fit.__doc__.partition("resume:")[0].rpartition("\n")[2]
    fit.__doc__ = fit.__doc__.rstrip() + "".join(
        f"\n{_indent}{name}: {spec.help}" for name, spec in OPTION_SPECS.items()
    )


def checked_data(
    texts: object, labels: object, validation: object, label_texts: object, label_parents: object
) -> TrainingData:
    given = read_examples(texts, labels)
    train = given.examples
    validation_examples = None if validation is None else read_validation(validation, train)
    if len(train) == 0 and validation_examples is not None:
        train = validation_examples.take([])  # Only these can show whether the labels come in lists.
    data = training_data(
        train,
        validation_examples,
        label_texts=None if label_texts is None else read_label_texts(label_texts, train),
        label_parents=None if label_parents is None else read_label_parents(label_parents),
    )
    if data.label_parents:
        check_parents_kept_their_zeros(LabelFile("label_texts", dict(data.label_texts or {}), dict(data.label_parents)))
        if data.label_parents.keys().isdisjoint(data.label_names):
            raise ValueError(f"label_parents has none of the labels, such as {data.label_names[0]!r}; spell them alike")
    if given.has_integer_labels and all(name.removeprefix("-").isdecimal() for name in data.label_names):
        # In numeric order, the labels 0 to n - 1 are their own ids, so it does not matter which a number is taken for.
        return replace(data, label_names=sorted(data.label_names, key=int))
    return data


@contextlib.contextmanager
def restoring_random_state() -> Iterator[None]:
    """Undo the seeding of the global generators, which would otherwise make the caller's next draws repeat."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    try:
        # Naming the GPUs that are in use avoids starting CUDA just to read its state.
        gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
        with torch.random.fork_rng(gpus):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
