"""The n-gram backbone's tokenizer, which folds case and accents and gives one id for each character."""

import functools
import unicodedata
from collections.abc import Iterable
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, processors
from transformers import BatchEncoding, TokenizersBackend

from ...kernels.ngrams import PAD, SPACE, UNKNOWN

RESERVED_TOKENS = {"[PAD]": PAD, " ": SPACE, "[UNK]": UNKNOWN}
MAX_LENGTH = 4096
"""The number of characters at which a text is truncated."""
OPTIONAL_MARKS = (
    "\u0300-\u036f\u0483-\u0489\u1ab0-\u1aff\u1dc0-\u1dff\ufe20-\ufe2f"  # Latin, Greek and Cyrillic accents
    "\u0591-\u05bd\u05bf\u05c1\u05c2\u05c4\u05c5\u05c7\ufb1e"  # Hebrew points and cantillation
    "\u0640\u064b-\u065f\u0670"  # Arabic tatweel, vowels and hamza
    "\u0610-\u061a\u06d6-\u06dc\u06df-\u06e8\u06ea-\u06ed\u08d3-\u08e1\u08e3-\u08ff"  # Quranic annotation
    "\u0711\u0730-\u074a"  # Syriac vowels
    "\u0951-\u0954"  # Vedic accents
    "\u00ad\u200b-\u200d\u2060\ufeff"  # Soft hyphens, and spaces and joiners of no width
    "\u061c\u200e\u200f\u202a-\u202e\u2066-\u2069"  # Marks of writing direction
    "\u180b-\u180d\ufe00-\ufe0f\U000e0100-\U000e01ef"  # Variation selectors
)
"""Writers use or omit these at will. Other marks, such as Indic and Thai vowels, are part of the spelling."""
SEPARATORS = r"[\s\p{Cc},;:()\[\]\x{22}\x{60c}\x{61b}]"
"""Characters that always separate words. The last two are the Arabic comma and semicolon."""
PUNCTUATION = r"[.?\x{61f}!/'\p{Pd}\p{Pi}\p{Pf}]"
"""In sentences these separate words too. In a name or a code, they are part of the spelling.

A saved tokenizer has its own copy of both patterns.
"""
PLAIN_CODE_POINTS = 2**16 - 1
"""Only characters below this can be plain."""

# Chosen by hand.
MIN_TEXTS_AT_ONCE = 8
"""Fewer texts are encoded one by one, which is then quicker than the calls to NumPy."""


class _TranslationTable(dict[int, str]):
    """A lazily filled table for `str.translate`. It maps a character to its ids, each written as `chr(id)`."""

    def __init__(self, backend: Tokenizer) -> None:
        self.backend = backend

    def __missing__(self, code_point: int) -> str:
        normalized = self.backend.normalizer.normalize_str(chr(code_point))
        ids = [self.backend.token_to_id(character) for character in normalized]
        encoded = "".join(chr(UNKNOWN if token_id is None else token_id) for token_id in ids)
        self[code_point] = encoded
        return encoded


class _Encoder:
    """Finds the ids that a backend would, sooner.

    A *plain* character has one id wherever it stands. Texts of those alone are encoded together, by one lookup.
    """

    def __init__(self, backend: Tokenizer) -> None:
        self.translations = _TranslationTable(backend)
        self.plain_ids = np.full(PLAIN_CODE_POINTS + 1, PAD, np.int32)
        """By code point. It is `PAD` for a character that is not plain, or has not been seen yet."""
        self.seen = {"\0"}  # NumPy pads a string with this.

    def encode(self, text: str, max_length: int | None) -> str:
        """Return a text's ids as a string of `chr(id)`, so that lookup and truncation are `str` methods."""
        return (chr(SPACE) + _decomposed(text).translate(self.translations))[:max_length]

    def padded(self, texts: list[str], max_length: int | None) -> NDArray[np.int64]:
        """Return `[texts, longest]` ids."""
        if len(texts) < MIN_TEXTS_AT_ONCE or max_length == 1:
            return _code_points([self.encode(text, max_length) for text in texts]).astype(np.int64)
        lengths = np.fromiter(map(len, texts), np.int64, len(texts))
        if max_length is not None and lengths.max() >= max_length:
            lengths = np.minimum(lengths, max_length - 1)
        plain = self.plain_ids.take(_code_points(texts, lengths.max()), mode="clip")

        others = np.flatnonzero(np.count_nonzero(plain, axis=1) != lengths)
        other_texts = [texts[index] for index in others.tolist()]
        self._note_plain_characters("".join(other_texts))
        encoded = [self.encode(text, max_length) for text in other_texts]
        lengths[others] = [len(one) - 1 for one in encoded]

        longest = lengths.max()
        ids = np.full((len(texts), 1 + longest), PAD, np.int64)
        ids[:, 0] = SPACE
        ids[:, 1 : 1 + plain.shape[1]] = plain[:, :longest]
        if encoded:
            ids[others] = _code_points(encoded, 1 + longest)
        return ids

    def _note_plain_characters(self, characters: str) -> None:
        for character in set(characters) - self.seen:
            decomposed = _DECOMPOSITIONS[ord(character)]
            base = decomposed[0]
            ids = self.translations[ord(base)]
            # A mark that is kept may change places with its neighbours.
            keeps_mark = unicodedata.combining(base) or decomposed[1:].translate(self.translations)
            if len(ids) == 1 and not keeps_mark and ord(character) < PLAIN_CODE_POINTS:
                self.plain_ids[ord(character)] = ord(ids)
            self.seen.add(character)


def _code_points(texts: list[str], length: int = 0) -> NDArray[np.uint32]:
    """Return `[texts, length]` code points, cut or padded with 0. The default length is the longest text's."""
    return np.array(texts, f"U{length}").view(np.uint32).reshape(len(texts), -1)


class _Decompositions(dict[int, str]):
    """A lazily filled table for `str.translate`, of each character's NFKD form."""

    def __missing__(self, code_point: int) -> str:
        self[code_point] = _NFKD.normalize_str(chr(code_point))
        return self[code_point]


_NFKD = normalizers.NFKD()
_DECOMPOSITIONS = _Decompositions()


def _decomposed(text: str) -> str:
    """Return the NFKD form that the backend finds, sooner.

    Python's own has another version of Unicode, and takes time quadratic in the length of a run of marks.
    """
    if text.isascii():
        return text
    decomposed = text.translate(_DECOMPOSITIONS)
    marks_are_in_order = unicodedata.is_normalized("NFKD", decomposed)
    return decomposed if marks_are_in_order else _NFKD.normalize_str(decomposed)


class NgramTokenizer(TokenizersBackend):
    """A character tokenizer with an ordinary tokenizer.json. This class adds a fast path that gives the same ids."""

    model_input_names = ["input_ids"]  # noqa: RUF012

    @classmethod
    def of_characters(cls, characters: Iterable[str], in_sentences: bool = False) -> Self:
        """Return a tokenizer that knows these characters, in any case and with any `OPTIONAL_MARKS`.

        Args:
            in_sentences: Whether punctuation separates words.
        """
        normalizer = _normalizer(in_sentences)
        normalized = set(normalizer.normalize_str("".join(characters)))
        vocabulary = dict(RESERVED_TOKENS)
        for character in sorted(normalized - RESERVED_TOKENS.keys()):
            vocabulary[character] = len(vocabulary)

        backend = Tokenizer(models.BPE(vocabulary, merges=[], unk_token="[UNK]"))
        backend.normalizer = normalizer
        backend.decoder = decoders.Fuse()
        backend.post_processor = leading_space()
        return cls(
            tokenizer_object=backend,
            pad_token="[PAD]",
            unk_token="[UNK]",
            split_special_tokens=True,
            model_max_length=MAX_LENGTH,
            model_input_names=cls.model_input_names,
        )

    @functools.cached_property
    def _encoder(self) -> _Encoder:
        return _Encoder(self.backend_tokenizer)

    def __call__(self, text: Any = None, *args: Any, **options: Any) -> BatchEncoding:
        texts = [text] if isinstance(text, str) else text
        if args or not self._has_fast_path(texts, **options):
            return super().__call__(text, *args, **options)

        encoder = self._encoder
        max_length = self.model_max_length if options.get("truncation") else None
        tensor_type = options.get("return_tensors")
        if tensor_type is None:
            if options.get("padding"):
                lists = encoder.padded(texts, max_length).tolist()
            else:
                lists = [list(map(ord, encoder.encode(one, max_length))) for one in texts]
            return BatchEncoding({"input_ids": lists[0] if isinstance(text, str) else lists})
        array = encoder.padded(texts, max_length)
        return BatchEncoding({"input_ids": torch.from_numpy(array) if tensor_type == "pt" else array})

    def _has_fast_path(
        self,
        texts: object,
        padding: object = False,
        truncation: object = False,
        return_tensors: object = None,
        **other_options: object,
    ) -> bool:
        """Whether the fast path covers a call with these arguments."""
        if not isinstance(texts, list) or set(map(type, texts)) != {str}:
            return False
        if other_options and other_options != {"return_attention_mask": False}:
            return False
        if not {padding, truncation} <= {True, False}:
            return False
        if return_tensors is not None:
            is_rectangular = padding or len(texts) == 1
            if return_tensors not in ("pt", "np") or not is_rectangular:
                return False
        return self.padding_side == self.truncation_side == "right" and self.model_input_names == ["input_ids"]


def leading_space() -> processors.TemplateProcessing:
    """Return the step that gives an empty text one id, and separates the texts of a pair.

    JavaScript's `tokenizers` ignores a template's ids, so the token must have its name in the vocabulary.
    """
    return processors.TemplateProcessing(single=[" ", "$A"], pair=[" ", "$A", " ", "$B"], special_tokens=[(" ", SPACE)])


def _normalizer(in_sentences: bool) -> normalizers.Normalizer:
    """Return the normalizer that folds width and case, drops optional marks, and turns separators into spaces."""
    separators = f"{SEPARATORS}|{PUNCTUATION}" if in_sentences else SEPARATORS
    steps = [
        normalizers.NFKD(),
        normalizers.Lowercase(),
        normalizers.Replace(Regex(f"[{OPTIONAL_MARKS}]"), ""),
        normalizers.Replace(Regex(separators), " "),
    ]
    return normalizers.Sequence(steps)
