"""What trained models can decide, whether their promises hold, and what they make of texts that fit no label."""

import random
import string
from pathlib import Path
from typing import Any

import torch

from hf_mixradix import Predictor, evaluate
from hf_mixradix.fitting.calibration import lowest_threshold

from .common import parser, report
from .features import read_rows

PRECISION, DRAWS, DRAWN_ROWS, STRANGE_ROWS = 0.9, 500, 2000, 2000
OFF_TOPIC = {"banking77": "icd10cm", "icd10cm": "onet"}
"""Whose texts each set's model is asked; banking77's for the others."""


def broken_share(scores: torch.Tensor, right: torch.Tensor) -> float:
    """Take these rows for the whole population, calibrate on samples of it, and count the promises that fail on it."""
    generator, wrong, broken = torch.Generator().manual_seed(0), scores.masked_fill(right, -1), 0
    for rows in torch.randint(len(scores), (DRAWS, DRAWN_ROWS), generator=generator):
        if (threshold := lowest_threshold(scores[rows], wrong[rows], PRECISION, 0.95)) is not None:
            broken += bool(right[scores >= threshold].double().mean() < PRECISION)
    return broken / DRAWS


def gibberish() -> list[str]:
    rng = random.Random(0)
    words = ("".join(rng.choices(string.ascii_lowercase, k=rng.randint(3, 9))) for _ in range(3 * STRANGE_ROWS))
    return [" ".join(next(words) for _ in range(1 + row % 3)) for row in range(STRANGE_ROWS)]


def measure(data: Path, name: str, folder: str) -> dict[str, Any]:
    predictor, rows = Predictor(folder), read_rows(data / name / "test.jsonl.gz")
    texts, labels = [row["text"] for row in rows], [row["label"] for row in rows]
    metrics, answers = evaluate(predictor, texts, labels).metrics, predictor.predict(texts, 1, PRECISION)
    tops = [(answer["predictions"] or [{"label": None, "score": 0}])[0] for answer in answers]
    right = torch.tensor([top["label"] == label for top, label in zip(tops, labels, strict=True)])
    decided = torch.tensor([answer["decision"] is not None for answer in answers])
    others = [row["text"] for row in read_rows(data / OFF_TOPIC.get(name, "banking77") / "test.jsonl.gz")]

    def percent_decided(strange: list[str]) -> float:
        return 100 * sum(one["decision"] is not None for one in predictor.predict(strange, 1, PRECISION)) / len(strange)

    return {
        "top-1": 100 * metrics["accuracy"],
        "calibration error": f"{metrics['calibration_error']:.3f}",
        "decided": 100 * float(decided.double().mean()),
        "of those, right": 100 * float(right[decided].double().mean()),
        "promises broken": 100 * broken_share(torch.tensor([top["score"] for top in tops]), right),
        "off-topic decided": percent_decided(others[:STRANGE_ROWS]),
        "gibberish decided": percent_decided(gibberish()),
    }


def main() -> None:
    arguments = parser(__doc__, data=True)
    arguments.add_argument("models", nargs="+", metavar="SET=FOLDER", help="a model that `train` made from that set")
    args = arguments.parse_args()
    pairs = [model.split("=", 1) for model in args.models]
    report([{"model": Path(folder).name, **measure(args.data, name, folder)} for name, folder in pairs], args.output)


if __name__ == "__main__":
    main()
