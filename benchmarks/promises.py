"""Whether the promises and the accuracy that `fit` gives by default hold, on long tails and on heavy repeats.

Each draw makes a population from a data set's training split, trains on a random sample of it with no validation
set, and checks the model on a larger sample.
"""

import argparse
from statistics import mean
from typing import NamedTuple

import numpy as np

from hf_mixradix import Predictor, evaluate, fit

from .common import parser, report
from .features import Example, labels_of, read_examples, texts_of
from .results import Measurements

SETS = ("banking77", "onet", "icd10cm", "geonames", "wordnet", "melo_de", "melo_pl")
PRECISIONS = (0.5, 0.6, 0.7, 0.8, 0.9, 0.95)
LONG_TAIL_POOL = 9000
LONG_TAIL_SIZE = 1500
REPEATS_POOL = 3000
REPEATS_SIZE = 6000
REPEATS_TEST_SIZE = 20_000

Split = tuple[list[Example], list[Example]]


def by_label(examples: list[Example], random: np.random.Generator) -> list[list[Example]]:
    groups: dict[str, list[Example]] = {}
    for example in examples:
        groups.setdefault(example["label"], []).append(example)
    listed = list(groups.values())
    return [listed[index] for index in random.permutation(len(listed))]


def long_tail(examples: list[Example], random: np.random.Generator) -> Split:
    """Thin each label to a random share of its examples, mostly a small one, and train on a few of those."""
    pool: list[Example] = []
    for group in by_label(examples, random):
        share = random.random() ** 2
        pool += [example for example in group if random.random() < share]
        if len(pool) >= LONG_TAIL_POOL:
            break
    pool = [pool[index] for index in random.permutation(len(pool))]
    size = min(LONG_TAIL_SIZE, len(pool) // 4)
    return pool[:size], pool[size:]


def heavy_repeats(examples: list[Example], random: np.random.Generator) -> Split:
    """Draw from the examples of some labels with replacement, at Zipf's frequencies."""
    pool = [example for group in by_label(examples, random) for example in group][:REPEATS_POOL]
    weights = 1 / (1.0 + random.permutation(len(pool)))
    indices = random.choice(len(pool), REPEATS_SIZE + REPEATS_TEST_SIZE, p=weights / weights.sum())
    drawn = [pool[index] for index in indices]
    return drawn[:REPEATS_SIZE], drawn[REPEATS_SIZE:]


POPULATIONS = {"long tail": long_tail, "heavy repeats": heavy_repeats}


class Draw(NamedTuple):
    accuracy: float
    printed: float
    promises: int
    broken: int
    coverage: float
    """At a precision of 0.8; 0 if that cannot be promised."""


def one_draw(train: list[Example], test: list[Example], model_name: str, seed: int) -> Draw:
    model = fit(texts_of(train), labels_of(train), model=model_name, seed=seed)
    rankings = evaluate(Predictor(model), texts_of(test), labels_of(test)).rankings
    levels = [level for level in model.calibration.levels if level.precision in PRECISIONS]
    coverage, precision = rankings.decided([level.threshold for level in levels])
    broken = sum(bool(found < level.precision) for level, found in zip(levels, precision, strict=True))
    at_80 = sum(float(share) for level, share in zip(levels, coverage, strict=True) if level.precision == 0.8)
    return Draw(100 * rankings.accuracy, 100 * model.fitted.metrics["accuracy"], len(levels), broken, 100 * at_80)


def summary(draws: list[Draw]) -> Measurements:
    gaps = [draw.printed - draw.accuracy for draw in draws]
    return {
        "draws": len(draws),
        "top-1": mean(draw.accuracy for draw in draws),
        "printed less true, least": min(gaps),
        "printed less true, most": max(gaps),
        "promises": sum(draw.promises for draw in draws),
        "broken": sum(draw.broken for draw in draws),
        "draws with one broken, %": 100 * mean(draw.broken > 0 for draw in draws),
        "decided at 0.8, %": mean(draw.coverage for draw in draws),
    }


def main() -> None:
    arguments = parser(__doc__, data=True)
    arguments.add_argument("--sets", nargs="+", default=SETS)
    arguments.add_argument("--populations", nargs="+", default=list(POPULATIONS), choices=list(POPULATIONS))
    arguments.add_argument("--model", default="ngrams")
    arguments.add_argument("--draws", type=int, default=3)
    arguments.add_argument("--first-seed", type=int, default=0)
    args = arguments.parse_args()
    seeds = range(args.first_seed, args.first_seed + args.draws)
    every_draw = []
    for name in args.sets:
        examples = read_examples(args.data / name, "train")
        for population in args.populations:
            split = POPULATIONS[population]
            draws = [one_draw(*split(examples, np.random.default_rng(seed)), args.model, seed) for seed in seeds]
            every_draw += draws
            _report(args, name, population, draws)
    if args.sets == SETS and args.populations == list(POPULATIONS):
        _report(args, "all", "both", every_draw)


def _report(args: argparse.Namespace, name: str, population: str, draws: list[Draw]) -> None:
    row = {"data": name, "population": population, "model": args.model.rpartition("/")[2], **summary(draws)}
    report(args, "promises", ["data", "population", "model"], [row])


if __name__ == "__main__":
    main()
