"""The options of `fit` and of `hf-mixradix train`. Each is declared here once, with its default, help and range."""

import difflib
import math
import numbers
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from ..heads.options import KINDS, option_help
from ..messages import option_name, worded

DEFAULT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
MULTILINGUAL_MODEL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
DEFAULT_IMAGE_MODEL = "facebook/dinov2-small"
NGRAMS = "ngrams"
"""The `model` that is built from the training texts, and needs no download."""
DEFAULT_MAX_LENGTH = 256
MAX_SEED = 2**32 - 1
"""NumPy's limit."""


@dataclass(frozen=True)
class OptionSpec:
    """The values that an option takes. The command builds its flag from this, and `FitOptions` checks against it."""

    value_type: type
    help: str
    minimum: int | None = None
    excludes_minimum: bool = False
    maximum: int | None = None
    choices: tuple[str, ...] = ()

    def checked(self, name: str, value: object) -> object:
        """Return the value as a plain Python one, which can be saved as JSON, or raise a ValueError."""
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        if not self._allows(value):
            raise ValueError(f"{option_name(name)} is {value!r:.60}, but must be {self._allowed()}")
        return self.value_type(value)

    def _allows(self, value: object) -> bool:
        if self.choices:
            return isinstance(value, str) and value in self.choices
        if self.value_type in (str, bool):
            return isinstance(value, self.value_type) and value != ""
        if isinstance(value, bool) or not isinstance(value, numbers.Real):
            return False
        if self.value_type is int and not isinstance(value, numbers.Integral):
            return False
        return self._in_range(float(value))

    def _in_range(self, number: float) -> bool:
        if not math.isfinite(number) or (self.excludes_minimum and number == self.minimum):
            return False
        if self.minimum is not None and number < self.minimum:
            return False
        return self.maximum is None or number <= self.maximum

    def _allowed(self) -> str:
        if self.choices:
            return f"one of {', '.join(self.choices)}"
        if self.value_type is bool:
            return "True or False"
        if self.value_type is str:
            return "a name or a path"
        number = "a whole number" if self.value_type is int else "a number"
        if self.maximum is not None:
            return f"{number} from {self.minimum} to {self.maximum:,}"
        if self.excludes_minimum:
            return f"{number} above {self.minimum}"
        return f"{number} of at least {self.minimum}"


def _option(default: object, value_type: type, help: str, **limits: Any) -> Any:
    return field(default=default, metadata={"spec": OptionSpec(value_type, help, **limits)})


@dataclass(frozen=True, kw_only=True)
class FitOptions:
    """What to train, and how. `None` lets the recipe choose."""

    model: str | None = _option(
        None,
        str,
        f"A backbone or a saved model, by Hub id or folder; or ngrams. The default is ngrams, {DEFAULT_MODEL}, "
        f"or for other languages than English {MULTILINGUAL_MODEL}.",
    )
    ngrams: bool | None = _option(
        None, bool, "Whether the model reads n-grams as well as the backbone. The default is chosen on held-out data."
    )
    freeze_backbone: bool = _option(False, bool, "Train the head alone, on features that are computed once.")
    epochs: float | None = _option(
        None, float, "The default follows the number of examples.", minimum=0, excludes_minimum=True
    )
    batch_size: int | None = _option(
        None, int, "For each device. The default follows the number of examples.", minimum=1
    )
    learning_rate: float | None = _option(None, float, "The backbone's. The default follows its size.", minimum=0)
    max_length: int | None = _option(
        None,
        int,
        f"Texts are cut to this many tokens. The default is {DEFAULT_MAX_LENGTH}, or for ngrams 4096 characters.",
        minimum=4,
    )
    kind: str | None = _option(None, str, option_help("kind"), choices=KINDS)
    rank: int | None = _option(None, int, option_help("rank"), minimum=1)
    seed: int = _option(42, int, "For holding out, initial weights and shuffling.", minimum=0, maximum=MAX_SEED)

    def __post_init__(self) -> None:
        for option in fields(self):
            value = getattr(self, option.name)
            is_left_open = value is None and option.default is None
            if not is_left_open:
                object.__setattr__(self, option.name, OPTION_SPECS[option.name].checked(option.name, value))
        if self.model == NGRAMS:
            self._check_suits_ngram_model()

    @property
    def asks_for_backbone(self) -> bool:
        """Whether an option is set that makes sense only with one."""
        return self.ngrams is not None or self.freeze_backbone

    def _check_suits_ngram_model(self) -> None:
        model = worded("model='ngrams'", "--model ngrams")
        if self.freeze_backbone:
            raise ValueError(f"{model} starts with nothing learnt, so leave out {option_name('freeze_backbone')}")
        if self.ngrams is False:
            no_ngrams = worded("ngrams=False", "--no-ngrams")
            raise ValueError(f"{model} reads nothing else, so leave out {no_ngrams} or choose a backbone")

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any], others: Iterable[str]) -> "FitOptions":
        """Build the options from `fit`'s keywords. An error lists its `others` too, which are not options."""
        known = [*OPTION_SPECS, *others]
        for name in keywords:
            if name not in OPTION_SPECS:
                similar = difflib.get_close_matches(name, known, n=1)
                hint = f" (did you mean {similar[0]!r}?)" if similar else ""
                raise TypeError(
                    f"fit got an unexpected keyword argument {name!r}{hint}; its keywords are {', '.join(known)}"
                )
        return cls(**keywords)


OPTION_SPECS: dict[str, OptionSpec] = {option.name: option.metadata["spec"] for option in fields(FitOptions)}
