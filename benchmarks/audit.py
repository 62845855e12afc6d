"""How many changed labels `audit` puts first, beside cleanlab's rankings of the same out-of-fold probabilities.

It needs the `peers` extra.
"""

import random
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from hf_mixradix.recipe.auditing import doubts_of, out_of_fold
from hf_mixradix.recipe.fit import checked_data
from hf_mixradix.recipe.options import DEFAULT_MODEL, FitOptions

from .common import parser, report
from .features import labels_of, read_examples, texts_of
from .results import Measurements

CHANGED_SHARE = 0.05
FAMILIES: dict[str, Callable[[str], str]] = {
    "onet": lambda code: code[:4],  # Its minor group.
    "banking77": lambda name: name.split("_")[0],
}
"""Siblings share this."""


def changed_labels(labels: list[str], family: Callable[[str], str]) -> list[str]:
    """Give a share of the examples another label of their family."""
    draw = random.Random(0)
    members: dict[str, list[str]] = {}
    for name in sorted(set(labels)):
        members.setdefault(family(name), []).append(name)
    changeable = [index for index, name in enumerate(labels) if len(members[family(name)]) > 1]
    changed = list(labels)
    for index in draw.sample(changeable, round(CHANGED_SHARE * len(labels))):
        changed[index] = draw.choice([name for name in members[family(labels[index])] if name != labels[index]])
    return changed


def cleanlab_orders(ids: NDArray[np.int64], probabilities: NDArray[np.float32]) -> dict[str, NDArray[np.int64]]:
    from cleanlab.filter import find_label_issues
    from cleanlab.rank import get_label_quality_scores

    quality = get_label_quality_scores(ids, probabilities)
    is_issue = find_label_issues(ids, probabilities, n_jobs=1)
    return {"cleanlab's quality scores": np.argsort(quality), "cleanlab's issues": np.lexsort((quality, ~is_issue))}


def measure(texts: list[str], right: list[str], given: list[str], model: str) -> Measurements:
    data = checked_data(texts, given, None, None, None)
    blocks = list(out_of_fold(data.train, data, FitOptions(model=model)))
    doubts = doubts_of(data.train, data, iter(blocks))
    probabilities = np.empty((len(texts), len(data.label_names)), np.float32)
    for block in blocks:
        probabilities[block.indices] = block.log_probs.exp().numpy()
    orders = {"audit": np.argsort(-doubts.scores)}
    orders |= cleanlab_orders(np.searchsorted(data.label_names, given), probabilities)
    is_changed = np.array(given) != np.array(right)
    row: Measurements = {name: 100 * is_changed[order[: is_changed.sum()]].mean() for name, order in orders.items()}
    is_suggested = np.array(doubts.suggestions) == np.array(right)
    return row | {"suggestion right": 100 * is_suggested[is_changed].mean()}


def main() -> None:
    arguments = parser(__doc__, data=True)
    arguments.add_argument("--sets", nargs="+", default=list(FAMILIES), choices=list(FAMILIES))
    arguments.add_argument("--model", default=DEFAULT_MODEL)
    args = arguments.parse_args()
    rows = []
    for name in args.sets:
        train = read_examples(args.data / name, "train")
        right = labels_of(train)
        for change, family in {"any label": lambda _: "", "a sibling": FAMILIES[name]}.items():
            row: Measurements = {"data": name, "model": args.model.split("/")[-1], "changed to": change}
            rows.append(row | measure(texts_of(train), right, changed_labels(right, family), args.model))
    report(args, "audit", ["data", "model", "changed to"], rows)


if __name__ == "__main__":
    main()
