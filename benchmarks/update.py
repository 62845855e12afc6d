"""`hf-mixradix update` against training anew: a share of the labels is left out of training, and added afterwards."""

import json
import random
import tempfile
import time
from pathlib import Path
from typing import Any

from hf_mixradix import Predictor, evaluate
from hf_mixradix.cli.main import main as command

from .common import parser, report
from .features import read_rows

SHARE = 1 / 20


def seconds(*words: Any) -> float:
    """Run the command in this process, whose imports and compiled kernels are therefore not counted."""
    start = time.process_time()
    command(list(map(str, words)), standalone_mode=False)
    return time.process_time() - start


def written(path: Path, rows: list[dict[str, Any]]) -> Path:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def accuracies(folder: Path, test: list[dict[str, Any]], new: set[str]) -> dict[str, float]:
    parts = {
        "all": test,
        "old": [r for r in test if r["label"] not in new],
        "new": [r for r in test if r["label"] in new],
    }
    columns = {name: ([row["text"] for row in rows], [row["label"] for row in rows]) for name, rows in parts.items()}
    predictor = Predictor(folder)
    return {f"top-1, {name}": 100 * evaluate(predictor, *columns[name]).metrics["accuracy"] for name in parts}


def main() -> None:
    arguments = parser(__doc__, data=True)
    arguments.add_argument("--set", default="icd10cm")
    arguments.add_argument("--split", default="test")
    arguments.add_argument("--models", type=Path, help="keep the models here, and do not train those that are there")
    args = arguments.parse_args()
    train, test = (read_rows(args.data / args.set / f"{split}.jsonl.gz") for split in ("train", args.split))
    labels = sorted({row["label"] for row in train})
    new, held = (
        set(random.Random(0).sample(labels, round(SHARE * len(labels)))),
        args.data / args.set / "validation.jsonl.gz",
    )
    with tempfile.TemporaryDirectory() as scratch:
        (folder := args.models or Path(scratch)).mkdir(exist_ok=True)
        old, added = (
            written(folder / f"{n}.jsonl", [r for r in train if (r["label"] in new) == n]) for n in (False, True)
        )
        fresh = "train", "--model", "ngrams", "--validation-file", held, "--train-file"
        runs = {"before": (*fresh, old), "anew": (*fresh, args.data / args.set / "train.jsonl.gz")}
        runs = {name: words for name, words in runs.items() if not (folder / name / "config.json").exists()}
        runs["updated"] = "update", folder / "before", "--train-file", added
        times = {name: seconds(*words, "--output-dir", folder / name, "--overwrite") for name, words in runs.items()}
        rows = [
            {"model": name, **accuracies(folder / name, test, new), "CPU s": times.get(name, "")}
            for name in ("before", "updated", "anew")
        ]
    report(rows, args.output)


if __name__ == "__main__":
    main()
