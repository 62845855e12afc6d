"""`hf-mixradix update` against training anew: a share of the labels is left out of training, and added afterwards."""

import json
import random
import tempfile
import time
from pathlib import Path

from hf_mixradix import Predictor, evaluate
from hf_mixradix.cli.main import main as command

from .common import parser, report
from .features import Example, labels_of, read_examples, texts_of
from .results import Measurements

ADDED_SHARE = 1 / 20
FOLDERS = {"before": "before", "updated": "updated", "trained anew": "anew"}


def command_seconds(*words: str | Path) -> float:
    """Run the command in this process, whose imports and compiled kernels are therefore not counted."""
    start = time.process_time()
    command(list(map(str, words)), standalone_mode=False)
    return time.process_time() - start


def write_examples(path: Path, examples: list[Example]) -> None:
    path.write_text("".join(json.dumps(example) + "\n" for example in examples))


def old_and_new(examples: list[Example], new_labels: set[str]) -> tuple[list[Example], list[Example]]:
    old = [example for example in examples if example["label"] not in new_labels]
    new = [example for example in examples if example["label"] in new_labels]
    return old, new


def make_models(data: Path, folder: Path, old: list[Example], new: list[Example]) -> dict[str, float]:
    """Fill `folder` with the three models, and return the CPU seconds of those that were made now."""
    write_examples(folder / "old.jsonl", old)
    write_examples(folder / "new.jsonl", new)
    train = ["train", "--model", "ngrams", "--validation-file", data / "validation.jsonl.gz"]
    commands = {
        "before": [*train, "--train-file", folder / "old.jsonl"],
        "trained anew": [*train, "--train-file", data / "train.jsonl.gz"],
        "updated": ["update", folder / "before", "--train-file", folder / "new.jsonl"],
    }
    seconds = {}
    for name, words in commands.items():
        output = folder / FOLDERS[name]
        if name == "updated" or not (output / "config.json").exists():
            seconds[name] = command_seconds(*words, "--output-dir", output, "--overwrite")
    return seconds


def accuracies(folder: Path, test: list[Example], new_labels: set[str]) -> dict[str, float]:
    predictor = Predictor(folder)

    def top_1(examples: list[Example]) -> float:
        return 100 * evaluate(predictor, texts_of(examples), labels_of(examples)).metrics["accuracy"]

    old, new = old_and_new(test, new_labels)
    return {"top-1, all labels": top_1(test), "top-1, old labels": top_1(old), "top-1, new labels": top_1(new)}


def main() -> None:
    arguments = parser(__doc__, data=True)
    arguments.add_argument("--set", default="icd10cm")
    arguments.add_argument("--split", default="test")
    arguments.add_argument("--models", type=Path, help="keep the models here, and do not train those that are there")
    args = arguments.parse_args()
    data = args.data / args.set
    train = read_examples(data, "train")
    test = read_examples(data, args.split)
    labels = sorted(set(labels_of(train)))
    new_labels = set(random.Random(0).sample(labels, round(ADDED_SHARE * len(labels))))

    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch) if args.models is None else args.models
        folder.mkdir(exist_ok=True)
        seconds = make_models(data, folder, *old_and_new(train, new_labels))
        for name, subfolder in FOLDERS.items():
            row: Measurements = {"data": args.set, "model": name, **accuracies(folder / subfolder, test, new_labels)}
            if name in seconds:
                row["CPU s"] = seconds[name]
            rows.append(row)
    report(args, "update", ["data", "model"], rows)


if __name__ == "__main__":
    main()
