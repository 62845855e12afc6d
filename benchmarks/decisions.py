"""What trained models can decide, whether their promises hold, and what they make of texts that fit no label."""

import random
import string
from pathlib import Path

import torch
from torch import Tensor

from hf_mixradix import NgramModel, Predictor, evaluate
from hf_mixradix.fitting.thresholds import lowest_threshold, probability_floor

from .common import parser, percent, report
from .features import labels_of, read_examples, texts_of
from .results import Measurements

PRECISION = 0.9
CONFIDENCE = 0.95
SAMPLES = 500
SAMPLE_SIZE = 2000
OOD_TEXTS = 2000
OFF_TOPIC = {"banking77": "icd10cm", "icd10cm": "onet"}
"""Whose texts each set's model is asked; banking77's for the others."""


def broken_promises(scores: Tensor, right: Tensor) -> float:
    """Take these examples for the whole population, calibrate on samples of it, and return the percentage that fail."""
    generator = torch.Generator().manual_seed(0)
    wrong_scores = scores.masked_fill(right, -1)
    broken = 0
    for sample in torch.randint(len(scores), (SAMPLES, SAMPLE_SIZE), generator=generator):
        threshold = lowest_threshold(
            scores[sample], wrong_scores[sample], PRECISION, CONFIDENCE, floor=probability_floor(PRECISION)
        )
        if threshold is not None and right[scores >= threshold].double().mean() < PRECISION:
            broken += 1
    return 100 * broken / SAMPLES


def random_letters() -> list[str]:
    """Return texts of one to three random words."""
    rng = random.Random(0)

    def word() -> str:
        return "".join(rng.choices(string.ascii_lowercase, k=rng.randint(3, 9)))

    return [" ".join(word() for _ in range(1 + index % 3)) for index in range(OOD_TEXTS)]


def is_decided(predictor: Predictor, texts: list[str]) -> Tensor:
    return torch.tensor([answer["decision"] is not None for answer in predictor.predict(texts, 1, PRECISION)])


def top_scores(predictor: Predictor, texts: list[str], labels: list[str]) -> tuple[Tensor, Tensor]:
    """Return each text's top score and whether its label is right. A text with no prediction is wrong, at 0."""
    scores = torch.zeros(len(texts))
    right = torch.zeros(len(texts), dtype=torch.bool)
    for index, answer in enumerate(predictor.predict(texts, 1, PRECISION)):
        if answer["predictions"]:
            top = answer["predictions"][0]
            scores[index] = top["score"]
            right[index] = top["label"] == labels[index]
    return scores, right


def measure(data: Path, name: str, folder: str) -> Measurements:
    predictor = Predictor(folder)
    examples = read_examples(data / name, "test")
    texts = texts_of(examples)
    labels = labels_of(examples)
    metrics = evaluate(predictor, texts, labels).metrics
    scores, right = top_scores(predictor, texts, labels)
    decided = is_decided(predictor, texts)
    off_topic = texts_of(read_examples(data / OFF_TOPIC.get(name, "banking77"), "test"))[:OOD_TEXTS]
    return {
        "data": name,
        "model": "ngrams" if isinstance(predictor.model.backbone, NgramModel) else "default",
        "top-1": 100 * metrics["accuracy"],
        "calibration error": metrics["calibration_error"],
        "decided, %": percent(decided),
        "of those, right, %": percent(right[decided]),
        "promises broken, % (5 allowed)": broken_promises(scores, right),
        "another set's texts decided, %": percent(is_decided(predictor, off_topic)),
        "random letters decided, %": percent(is_decided(predictor, random_letters())),
    }


def main() -> None:
    arguments = parser(__doc__, data=True)
    arguments.add_argument(
        "models", nargs="+", metavar="SET=FOLDER", help="what `train` made from that set: its default model or n-grams"
    )
    args = arguments.parse_args()
    rows = [measure(args.data, *model.split("=", 1)) for model in args.models]
    report(args, "decisions", ["data", "model"], rows)


if __name__ == "__main__":
    main()
