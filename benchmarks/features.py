"""Reading a text data set, and its frozen all-MiniLM-L6-v2 features, which are computed once."""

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

SPLITS = ("train", "validation", "test")
EXAMPLES_PER_LABEL = {"geonames": 3}
"""The training examples kept for each label, so that a flat head can be tuned on a CPU."""

Example = dict[str, Any]
"""A line of a data set's file: `text`, and `label` or `labels`."""
Splits = dict[str, tuple[Tensor, Tensor]]
"""Each split's features, `[n, 384]`, and label ids, `[n]`."""


def read_examples(folder: Path, split: str) -> list[Example]:
    with gzip.open(folder / f"{split}.jsonl.gz", "rt", encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


def texts_of(examples: list[Example]) -> list[str]:
    return [example["text"] for example in examples]


def labels_of(examples: list[Example]) -> list[str]:
    return [example["label"] for example in examples]


def first_of_each_label(examples: list[Example], count: int) -> Iterator[Example]:
    seen: Counter[str] = Counter()
    for example in examples:
        seen[example["label"]] += 1
        if seen[example["label"]] <= count:
            yield example


def embed(texts: list[str], device: torch.device) -> Tensor:
    """Return `[texts, 384]` mean-pooled features."""
    model = MixedRadixForSequenceClassification.from_pretrained(MINILM, num_labels=2).to(device)
    token_ids = AutoTokenizer.from_pretrained(MINILM)(texts, truncation=True, max_length=128)["input_ids"]
    return DatasetEncoder(model, batch_size=128).features([{"input_ids": ids} for ids in token_ids])[0]


def load_features(name: str, data: Path, cache: Path, device: torch.device) -> Splits:
    path = cache / f"{name}.pt"
    if not path.exists():
        cache.mkdir(parents=True, exist_ok=True)
        torch.save(_compute_features(name, data, device), path)
    return torch.load(path, mmap=True, map_location=device)


def _compute_features(name: str, data: Path, device: torch.device) -> Splits:
    examples = {split: read_examples(data / name, split) for split in SPLITS}
    if name in EXAMPLES_PER_LABEL:
        examples["train"] = list(first_of_each_label(examples["train"], EXAMPLES_PER_LABEL[name]))
    label_ids = {label: index for index, label in enumerate(sorted(set(labels_of(examples["train"]))))}
    splits = {}
    for split, part in examples.items():
        labels = torch.tensor([label_ids[label] for label in labels_of(part)])
        splits[split] = (embed(texts_of(part), device), labels)
    return splits
