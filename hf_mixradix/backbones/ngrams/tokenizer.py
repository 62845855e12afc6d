"""The tokenizer, which folds case and accents and gives one id for each character."""

import functools
import unicodedata
from collections.abc import Iterable
from typing import Any, Self

import numpy as np
import torch
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, processors
from transformers import BatchEncoding, TokenizersBackend

from ...kernels.ngrams import PAD, SPACE, UNKNOWN

RESERVED = {"[PAD]": PAD, " ": SPACE, "[UNK]": UNKNOWN}
MAX_LENGTH = 4096
ACCENTS = r"[\x{300}-\x{36f}]"
"""Those of Latin, Greek and Cyrillic letters. Other scripts' marks, such as Thai vowels, are part of the spelling."""
SEPARATORS = r"[\s\p{Cc},;:()\[\]\x{22}]"
PUNCTUATION = r"[.?!/'\p{Pd}\p{Pi}\p{Pf}]"
"""In sentences these part words too. In a name or a code, they are part of the spelling."""


class _Spellings(dict[int, str]):
    """For `str.translate`: each character's ids, as code points. It asks the backend once for each."""

    def __init__(self, backend: Tokenizer) -> None:
        self.backend = backend

    def __missing__(self, point: int) -> str:
        ids = map(self.backend.token_to_id, self.backend.normalizer.normalize_str(chr(point)))
        return self.setdefault(point, "".join(chr(UNKNOWN if found is None else found) for found in ids))


class NgramTokenizer(TokenizersBackend):
    """Its tokenizer.json is an ordinary one. This class only answers the usual calls faster, with the same ids."""

    model_input_names = ["input_ids"]  # noqa: RUF012

    @classmethod
    def of_characters(cls, characters: Iterable[str], in_sentences: bool = False) -> Self:
        """Return a tokenizer that knows these characters, in any case and with any accents."""
        steps = [normalizers.NFKD(), normalizers.Lowercase(), normalizers.Replace(Regex(ACCENTS), "")]
        separators = f"{SEPARATORS}|{PUNCTUATION}" if in_sentences else SEPARATORS
        normalizer = normalizers.Sequence([*steps, normalizers.Replace(Regex(separators), " ")])
        known = sorted(set(normalizer.normalize_str("".join(characters))) - RESERVED.keys())
        vocabulary = RESERVED | {character: index for index, character in enumerate(known, len(RESERVED))}
        backend = Tokenizer(models.BPE(vocabulary, [], unk_token="[UNK]"))
        backend.normalizer, backend.decoder = normalizer, decoders.Fuse()
        # The leading space gives an empty text one id, and parts the texts of a pair.
        backend.post_processor = processors.TemplateProcessing(
            ["S", "$A"], ["S", "$A", "S", "$B"], [{"id": "S", "ids": [SPACE], "tokens": [" "]}]
        )
        return cls(
            tokenizer_object=backend,
            pad_token="[PAD]",
            unk_token="[UNK]",
            split_special_tokens=True,
            model_max_length=MAX_LENGTH,
            model_input_names=cls.model_input_names,
        )

    @functools.cached_property
    def spellings(self) -> _Spellings:
        return _Spellings(self.backend_tokenizer)

    def __call__(self, text: Any = None, *args: Any, **options: Any) -> BatchEncoding:
        texts = [text] if isinstance(text, str) else text
        if args or not self._is_usual(texts, **options):
            return super().__call__(text, *args, **options)
        spellings, limit = self.spellings, self.model_max_length if options.get("truncation") else None
        rows = [(chr(SPACE) + unicodedata.normalize("NFKD", one).translate(spellings))[:limit] for one in texts]
        if options.get("padding"):
            longest = max(map(len, rows))
            rows = [row.ljust(longest, chr(PAD)) for row in rows]
        if options.get("return_tensors") is None:
            ids = [list(map(ord, row)) for row in rows]
            return BatchEncoding({"input_ids": ids[0] if isinstance(text, str) else ids})
        points = np.frombuffer("".join(rows).encode("utf-32-le", "surrogatepass"), "<u4")
        array = points.astype(np.int64).reshape(len(rows), -1)
        return BatchEncoding({"input_ids": torch.from_numpy(array) if options["return_tensors"] == "pt" else array})

    def _is_usual(
        self, texts: Any, padding: Any = False, truncation: Any = False, return_tensors: Any = None, **others: Any
    ) -> bool:
        return (
            isinstance(texts, list)
            and set(map(type, texts)) == {str}
            and others in ({}, {"return_attention_mask": False})
            and {padding, truncation} <= {True, False}
            and (return_tensors is None or (return_tensors in ("pt", "np") and (padding or len(texts) == 1)))
            and self.padding_side == self.truncation_side == "right"
            and self.model_input_names == ["input_ids"]
        )
