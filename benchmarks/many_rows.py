"""The command's peak memory as the training file grows, with the vocabulary and the labels nearly fixed."""

import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

from .common import parser, report
from .features import Example, read_examples
from .results import Measurements

STEPS = 100
BATCH_SIZE = 256


def write_examples(path: Path, titles: list[Example], count: int, rng: random.Random) -> None:
    """Write `count` titles, each with a random word added so that few are the same."""
    words = sorted({word for title in titles for word in title["text"].split()})[::10]
    with path.open("w") as lines:
        for title in rng.choices(titles, k=count):
            print(json.dumps({"text": f"{title['text']} {rng.choice(words)}", "label": title["label"]}), file=lines)


def measure(titles: list[Example], count: int, rng: random.Random) -> Measurements:
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "examples.jsonl")
        output = Path(folder, "out")
        write_examples(file, titles, count, rng)
        command = [sys.executable, "-m", "hf_mixradix", "train", "--model=ngrams"]
        command += [f"--train-file={file}", f"--epochs={STEPS * BATCH_SIZE / count}", f"--output-dir={output}"]
        process = subprocess.Popen(command, stdout=sys.stderr)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit("training failed")
        return {
            "examples": count,
            "file, MB": file.stat().st_size / 1e6,
            "model, MB": (output / "model.safetensors").stat().st_size / 1e6,
            "peak memory, MB": 1024 * usage.ru_maxrss / 1e6,
        }


def main() -> None:
    arguments = parser(__doc__, data=True)
    arguments.add_argument("--rows", nargs="+", type=int, default=[100_000, 3_000_000], help="of the training file")
    args = arguments.parse_args()
    titles = read_examples(args.data / "onet", "train")
    rng = random.Random(0)
    report(args, "many_rows", ["examples"], [measure(titles, count, rng) for count in args.rows])


if __name__ == "__main__":
    main()
