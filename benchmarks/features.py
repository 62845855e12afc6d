"""Frozen all-MiniLM-L6-v2 features of a text data set, computed once."""

import gzip
import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoTokenizer

from hf_mixradix import MixedRadixForSequenceClassification
from hf_mixradix.fitting.dataset_encoder import DatasetEncoder

from .common import MINILM

Splits = dict[str, tuple[Tensor, Tensor]]
ROWS_PER_LABEL = {"geonames": 3}
"""Training rows kept for each label, so that a flat head can be tuned on a CPU."""


def read_rows(path: Path) -> list[dict[str, Any]]:
    with gzip.open(path, "rt", encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


def first_of_each_label(rows: list[dict[str, Any]], count: int) -> Iterator[dict[str, Any]]:
    seen: Counter[str] = Counter()
    for row in rows:
        seen[row["label"]] += 1
        if seen[row["label"]] <= count:
            yield row


def embed(texts: list[str], device: torch.device) -> Tensor:
    """Return `[texts, 384]` mean-pooled features."""
    model = MixedRadixForSequenceClassification.from_pretrained(MINILM, num_labels=2).to(device)
    ids = AutoTokenizer.from_pretrained(MINILM)(texts, truncation=True, max_length=128)["input_ids"]
    return DatasetEncoder(model, batch_size=128).features([{"input_ids": row} for row in ids])[0]


def load_features(name: str, data: Path, cache: Path, device: torch.device) -> Splits:
    """Return the features and label ids of the splits `train`, `validation` and `test`."""
    path = cache / f"{name}.pt"
    if not path.exists():
        rows = {split: read_rows(data / name / f"{split}.jsonl.gz") for split in ("train", "validation", "test")}
        if name in ROWS_PER_LABEL:
            rows["train"] = list(first_of_each_label(rows["train"], ROWS_PER_LABEL[name]))
        ids = {label: index for index, label in enumerate(sorted({row["label"] for row in rows["train"]}))}
        made = {
            split: (embed([row["text"] for row in part], device), torch.tensor([ids[row["label"]] for row in part]))
            for split, part in rows.items()
        }
        cache.mkdir(parents=True, exist_ok=True)
        torch.save(made, path)
    splits: Splits = torch.load(path, mmap=True, map_location=device)
    return splits
