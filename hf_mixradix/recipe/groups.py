"""Examples that were coded only to a group. Each teaches a label below that group, drawn as a model expects it."""

import random
from collections.abc import Mapping
from dataclasses import replace

from transformers import set_seed

from ..codes.taxonomy import ancestors
from ..serving.predictor import Predictor
from ..tables.examples import Examples
from ..tasks.base import MixedRadixModel
from .data import TrainingData
from .dataset import ExampleDataset
from .first_model import first_model
from .held_out import HeldOut, live_label_ids
from .options import NGRAMS, FitOptions
from .trainer_run import run_trainer

# Chosen by hand.
CANDIDATES = 20
"""A label is drawn among so many of the group's likeliest."""


def with_guessed_labels(data: TrainingData, seed: int) -> TrainingData:
    """Add the grouped examples to the training set, with labels from n-grams that have learnt the others."""
    if data.grouped is None:
        return data
    options = FitOptions(model=NGRAMS, seed=seed)
    set_seed(seed)
    model = first_model(options, data)
    run_trainer(model, options, ExampleDataset(data.train, model), HeldOut(data.train.take([])), "Reading the groups")
    guessed = guessed_labels(model, data.grouped, data.label_parents or {}, seed)
    return replace(data, train=data.train.followed_by(guessed), grouped=None, guessed=len(guessed))


def guessed_labels(model: MixedRadixModel, examples: Examples, parents: Mapping[str, str], seed: int) -> Examples:
    """Return the examples with a label below their group, without any whose group has none.

    The likeliest label would make the model sure of texts that are too vague for any, so each is drawn at random.
    """
    below: dict[str, list[str]] = {group: [] for group in examples.counts()}
    for name in live_label_ids(model):
        for group in below.keys() & ancestors(name, parents):
            below[group].append(name)
    examples = examples.without({group for group, names in below.items() if not names})
    masks = [below[str(group)] for group in examples.labels]
    answers = Predictor(model).predict(examples.texts, CANDIDATES, mask=masks) if masks else []
    draw = random.Random(seed)
    labels = []
    for answer, names in zip(answers, masks, strict=True):
        scores = {one["label"]: one["score"] for one in answer["predictions"]} or dict.fromkeys(names, 1.0)
        labels += draw.choices(list(scores), list(scores.values()))
    return examples.with_labels(labels)
