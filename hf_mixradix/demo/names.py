"""A text model learns the names of Unicode's characters, and is asked for them misspelt or with a word left out."""

import random
import string
import sys
import tempfile
import time
import unicodedata
from typing import Any

import torch
from transformers import PrinterCallback, TrainingArguments

from ..backbones.ngrams.fitting import fit_ngrams
from ..tasks import MixedRadixForSequenceClassification
from ..training.trainer import MixedRadixTrainer

BATCH_SIZE = 256
QUERIES = 2000
EXAMPLES = ("snoman without snow", "greek smal leter lambda", "face tears joy")


def character_names() -> list[str]:
    """Return the names that Python knows, but for those that only spell a number or a syllable."""
    names = ((unicodedata.name(chr(point), ""), f"-{point:X}") for point in range(sys.maxunicode + 1))
    return [name.lower() for name, number in names if name and not name.endswith(number) and "HANGUL SYL" not in name]


def misspelt(name: str, rng: random.Random) -> str:
    """Drop, add, replace or swap a letter, twice."""
    for _ in range(2):
        at, letter = rng.randrange(len(name)), rng.choice(string.ascii_lowercase)
        pair = name[at : at + 2]
        name = name[:at] + rng.choice([pair[1:], letter + pair, letter + pair[1:], pair[::-1]]) + name[at + 2 :] or name
    return name


def partial(name: str, rng: random.Random) -> str:
    """Leave one word out. What is left may fit several names, but only its own counts as right."""
    words = name.split()
    if len(words) > 1:
        del words[rng.randrange(len(words))]
    return " ".join(words)


def _trained(names: list[str]) -> tuple[Any, Any]:
    backbone, tokenizer = fit_ngrams(names, hidden_size=128)
    model = MixedRadixForSequenceClassification.from_backbone(backbone, label_names=names)
    rows = [{"input_ids": ids, "labels": label} for label, ids in enumerate(tokenizer(names)["input_ids"])]
    with tempfile.TemporaryDirectory() as folder:
        args = TrainingArguments(
            folder,
            num_train_epochs=2,
            per_device_train_batch_size=BATCH_SIZE,
            use_cpu=True,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        trainer = MixedRadixTrainer(model, args, train_dataset=rows, processing_class=tokenizer)
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    return model.eval(), tokenizer


def learn_names(most: int | None) -> None:
    """Train on the names as they are written, and print how often other spellings find them."""
    rng, names, start = random.Random(0), character_names(), time.perf_counter()
    names = rng.sample(names, min(most or len(names), len(names)))
    print(f"Learning {len(names):,} names of Unicode characters. A first run also compiles the kernels.", flush=True)
    model, tokenizer = _trained(names)

    @torch.no_grad()
    def best(texts: list[str]) -> torch.Tensor:
        return model(**tokenizer(texts, padding=True, return_tensors="pt"), top_k=min(5, len(names))).top_labels

    print(f"Trained in {time.perf_counter() - start:.0f} s.\n")
    for text, labels in zip(EXAMPLES, best(list(EXAMPLES)).tolist(), strict=True):
        print(f"{text:<26}-> {names[labels[0]]}")
    print("\nunseen texts       count   top-1   top-5  time a text, in bulk")
    known = set(names)
    for kind, change in (("two typing errors", misspelt), ("one word left out", partial)):
        changed = ((change(name, rng), label) for label, name in enumerate(names[:QUERIES]))
        texts, labels = zip(*((text, label) for text, label in changed if text not in known), strict=True)
        start = time.perf_counter()
        found = torch.cat([best(list(texts[at : at + BATCH_SIZE])) for at in range(0, len(texts), BATCH_SIZE)])
        each, hits = (time.perf_counter() - start) / len(texts), (found == torch.tensor(labels)[:, None]).float()
        print(f"{kind}{len(texts):>7,}{hits[:, 0].mean():>8.1%}{hits.sum(1).mean():>8.1%}{1000 * each:>10.3f} ms")
