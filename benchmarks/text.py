"""From raw text to label with `hf-mixradix train --model ngrams`: accuracy, training time, time a row and bytes."""

import resource
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer

from hf_mixradix import MixedRadixForSequenceClassification

from .common import hit_rates, milliseconds, parser, report
from .features import read_rows

BATCH = 256


def train(data: Path, folder: Path) -> float:
    """Run the command with its default settings, and return the CPU seconds that it took from start to exit."""
    files = ["--train-file", data / "train.jsonl.gz", "--validation-file", data / "validation.jsonl.gz"]
    command = [sys.executable, "-m", "hf_mixradix", "train", "--model", "ngrams", *files, "--output-dir", folder]
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run(command, check=True, stdout=sys.stderr)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


@torch.no_grad()
def measure(data: Path, folder: Path, device: torch.device) -> dict[str, Any]:
    model = MixedRadixForSequenceClassification.from_pretrained(folder).to(device)
    tokenizer, rows = AutoTokenizer.from_pretrained(folder), read_rows(data / "test.jsonl.gz")
    texts, labels = [row["text"] for row in rows], [model.config.label2id.get(row["label"], -1) for row in rows]

    def top_five(start: int, count: int) -> torch.Tensor:
        batch = tokenizer(texts[start : start + count], padding=True, truncation=True, return_tensors="pt")
        return model(**batch.to(device), top_k=5).top_labels

    top = torch.cat([top_five(start, BATCH) for start in range(0, len(texts), BATCH)])
    calls = {
        "bulk": lambda call: top_five(call * BATCH % (len(texts) - BATCH), BATCH),
        "alone": lambda call: top_five(call % len(texts), 1),
    }
    times = milliseconds(calls, average=True)
    return {
        "labels": model.config.num_labels,
        "n-grams": model.backbone.config.num_ngrams,
        **hit_rates(top, torch.tensor(labels)),
        "µs a row, in bulk": 1000 * times["bulk"] / BATCH,
        "µs for one text": 1000 * times["alone"],
        "MB": sum(path.stat().st_size for path in folder.iterdir()) / 1e6,
    }


def main() -> None:
    arguments = parser(__doc__, data=True)
    arguments.add_argument("--sets", nargs="+", default=["banking77", "onet", "icd10cm", "geonames"])
    arguments.add_argument("--models", type=Path, help="keep the models here, and do not train those that are there")
    args, rows = arguments.parse_args(), []
    with tempfile.TemporaryDirectory() as scratch:
        for name in args.sets:
            folder = (args.models or Path(scratch)) / name
            seconds = {} if folder.exists() else {"training, CPU s": train(args.data / name, folder)}
            rows.append({"data": name, **seconds, **measure(args.data / name, folder, args.device)})
    report(rows, args.output)


if __name__ == "__main__":
    main()
