"""The command's peak memory as the training rows grow, with the vocabulary and the labels nearly fixed."""

import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

from .common import parser, report
from .features import read_rows

STEPS, BATCH = 100, 256


def main() -> None:
    arguments = parser(__doc__, data=True)
    arguments.add_argument("--rows", nargs="+", type=int, default=[100_000, 3_000_000])
    args, found = arguments.parse_args(), []
    titles, rng = read_rows(args.data / "onet/train.jsonl.gz"), random.Random(0)
    words = sorted({word for row in titles for word in row["text"].split()})[::10]
    for count in args.rows:
        with tempfile.TemporaryDirectory() as folder:
            with (file := Path(folder, "rows.jsonl")).open("w") as lines:
                for row in rng.choices(titles, k=count):
                    print(json.dumps({"text": f"{row['text']} {rng.choice(words)}", "label": row["label"]}), file=lines)
            flags = ["--model", "ngrams", "--epochs", STEPS * BATCH / count, "--output-dir", Path(folder, "out")]
            command = [sys.executable, "-m", "hf_mixradix", "train", "--train-file", file, *flags]
            _, status, usage = os.wait4(subprocess.Popen(list(map(str, command)), stdout=sys.stderr).pid, 0)
            if status:
                sys.exit("training failed")
            sizes = {"file": file.stat().st_size, "model": Path(folder, "out/model.safetensors").stat().st_size}
            sizes["peak memory"] = 1024 * usage.ru_maxrss
            found.append({"rows": count, **{f"{name}, MB": size / 1e6 for name, size in sizes.items()}})
    report(found, args.output)


if __name__ == "__main__":
    main()
