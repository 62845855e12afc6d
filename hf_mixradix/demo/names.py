"""A text model learns the names of Unicode's characters, and is asked for them misspelt or with a word left out."""

import random
import string
import sys
import tempfile
import time
import unicodedata
from collections.abc import Callable

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase, PrinterCallback, TrainingArguments

from ..backbones.ngrams.fitting import fit_ngrams
from ..tasks import MixedRadixForSequenceClassification
from ..training.trainer import MixedRadixTrainer

# Chosen by hand, so that the whole demo takes under a minute.
HIDDEN_SIZE = 128
EPOCHS = 2
BATCH_SIZE = 256
TESTED_NAMES = 2000

TOP_K = 5
SHOWN_QUERIES = ["snoman without snow", "greek smal leter lambda", "face tears joy"]


def character_names() -> list[str]:
    """Return the names that Python knows, except those that only spell a code point or a Hangul syllable."""
    names = []
    for code_point in range(sys.maxunicode + 1):
        name = unicodedata.name(chr(code_point), "")
        if name and not name.endswith(f"-{code_point:X}") and "HANGUL SYL" not in name:
            names.append(name.lower())
    return names


def with_typing_errors(name: str, rng: random.Random) -> str:
    """Drop, add, replace or swap a letter, twice."""
    for _ in range(2):
        position = rng.randrange(len(name))
        letter = rng.choice(string.ascii_lowercase)
        pair = name[position : position + 2]
        mistyped_pair = rng.choice([pair[1:], letter + pair, letter + pair[1:], pair[::-1]])
        mistyped = name[:position] + mistyped_pair + name[position + 2 :]
        if mistyped:
            name = mistyped
    return name


def without_one_word(name: str, rng: random.Random) -> str:
    """Leave one word out. What is left may fit several names, but only its own counts as right."""
    words = name.split()
    if len(words) > 1:
        del words[rng.randrange(len(words))]
    return " ".join(words)


class NameFinder:
    """An n-gram classifier in which each name is a label, and that label's only training example."""

    def __init__(self, names: list[str]) -> None:
        self.names = names
        self.tokenizer: PreTrainedTokenizerBase
        backbone, self.tokenizer = fit_ngrams(names, hidden_size=HIDDEN_SIZE)
        self.model = MixedRadixForSequenceClassification.from_backbone(backbone, label_names=names)

    def train(self) -> None:
        token_ids = self.tokenizer(self.names)["input_ids"]
        examples = [{"input_ids": ids, "labels": label} for label, ids in enumerate(token_ids)]
        with tempfile.TemporaryDirectory() as folder:
            args = TrainingArguments(
                folder,
                num_train_epochs=EPOCHS,
                per_device_train_batch_size=BATCH_SIZE,
                use_cpu=True,
                save_strategy="no",
                report_to="none",
                disable_tqdm=True,
            )
            trainer = MixedRadixTrainer(self.model, args, train_dataset=examples, processing_class=self.tokenizer)
            trainer.remove_callback(PrinterCallback)
            trainer.train()
        self.model.eval()

    @torch.no_grad()
    def top_labels(self, texts: list[str]) -> Tensor:
        """Return each text's likeliest labels, `[texts, k]`, best first."""
        k = min(TOP_K, len(self.names))
        found = []
        for start in range(0, len(texts), BATCH_SIZE):
            batch = self.tokenizer(texts[start : start + BATCH_SIZE], padding=True, return_tensors="pt")
            found.append(self.model(**batch, top_k=k).top_labels)
        return torch.cat(found)


def _report(finder: NameFinder, title: str, corrupt: Callable[[str, random.Random], str], rng: random.Random) -> None:
    """Print a line of the table: how often a corrupted name finds its original."""
    training_texts = set(finder.names)
    texts = []
    labels = []
    for label, name in enumerate(finder.names[:TESTED_NAMES]):
        text = corrupt(name, rng)
        if text not in training_texts:
            texts.append(text)
            labels.append(label)

    start = time.perf_counter()
    found = finder.top_labels(texts)
    milliseconds = 1000 * (time.perf_counter() - start) / len(texts)

    hits = found == torch.tensor(labels)[:, None]  # [texts, k]
    top_1 = hits[:, 0].float().mean()
    top_5 = hits.any(1).float().mean()
    print(f"{title}{len(texts):>7,}{top_1:>8.1%}{top_5:>8.1%}{milliseconds:>10.3f} ms")


def learn_names(max_names: int | None) -> None:
    """Train on the names as they are written, and print how often other spellings find them."""
    rng = random.Random(0)
    names = character_names()
    count = len(names) if max_names is None else min(max_names, len(names))
    names = rng.sample(names, count)

    print(f"Learning {count:,} names of Unicode characters. A first run also compiles the kernels.", flush=True)
    start = time.perf_counter()
    finder = NameFinder(names)
    finder.train()
    print(f"Trained in {time.perf_counter() - start:.0f} s.\n")

    for text, labels in zip(SHOWN_QUERIES, finder.top_labels(SHOWN_QUERIES).tolist(), strict=True):
        print(f"{text:<26}-> {names[labels[0]]}")
    print("\nunseen texts       count   top-1   top-5  time a text, in bulk")
    _report(finder, "two typing errors", with_typing_errors, rng)
    _report(finder, "one word left out", without_one_word, rng)
