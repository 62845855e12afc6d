"""A text model learns the names of Unicode's characters, and is asked for them misspelt or with a word left out."""

import random
import statistics
import string
import sys
import time
import unicodedata
from collections.abc import Callable

from ..recipe.fit import fit
from ..serving.predictor import Predictor

# Chosen by hand, so that the whole demo takes under a minute.
EPOCHS = 2
TESTED_NAMES = 2000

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


def _top_names(predictor: Predictor, texts: list[str]) -> list[list[str]]:
    """Return each text's five likeliest names, best first. A text with no known n-gram has none."""
    answers = predictor.predict(texts, top_k=5)
    return [[prediction["label"] for prediction in answer["predictions"]] for answer in answers]


def _report(
    predictor: Predictor, names: list[str], title: str, corrupt: Callable[[str, random.Random], str], rng: random.Random
) -> None:
    """Print a line of the table: how often a corrupted name finds its original."""
    training_texts = set(names)
    texts = []
    originals = []
    for name in names[:TESTED_NAMES]:
        text = corrupt(name, rng)
        if text not in training_texts:
            texts.append(text)
            originals.append(name)

    _top_names(predictor, texts)  # A first call in bulk compiles kernels, which must not be timed.
    start = time.perf_counter()
    found = _top_names(predictor, texts)
    milliseconds = 1000 * (time.perf_counter() - start) / len(texts)

    pairs = list(zip(originals, found, strict=True))
    top_1 = statistics.fmean(original in best[:1] for original, best in pairs)
    top_5 = statistics.fmean(original in best for original, best in pairs)
    print(f"{title}{len(texts):>7,}{top_1:>8.1%}{top_5:>8.1%}{milliseconds:>10.3f} ms")


def learn_names(max_names: int | None) -> None:
    """Train on the names as they are written, and print how often other spellings find them."""
    rng = random.Random(0)
    names = character_names()
    count = len(names) if max_names is None else min(max_names, len(names))
    names = rng.sample(names, count)

    print(f"Learning {count:,} names of Unicode characters. A first run also compiles the kernels.", flush=True)
    start = time.perf_counter()
    # Each name is a label, and that label's only training example.
    predictor = Predictor(fit(names, names, model="ngrams", epochs=EPOCHS))
    print(f"Trained in {time.perf_counter() - start:.0f} s.\n")

    for text, best in zip(SHOWN_QUERIES, _top_names(predictor, SHOWN_QUERIES), strict=True):
        print(f"{text:<26}-> {best[0] if best else 'no match'}")
    print("\nunseen texts       count   top-1   top-5  time a text, in bulk")
    _report(predictor, names, "two typing errors", with_typing_errors, rng)
    _report(predictor, names, "one word left out", without_one_word, rng)
