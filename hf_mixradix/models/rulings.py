"""The record of what people have ruled for particular texts. It holds hashes, and no text."""

import hashlib
import unicodedata
from collections.abc import Mapping

NEVER_DECIDE = "never decide"
"""In place of a label: the text is always left to people."""

CORRECTION = "correction"
TITLE = "title"
NEVER = "never"
"""The kinds of ruling, as answers name them."""

KEY_DIGITS = 16
READ_PREFIX = "read:"
"""Starts the key of a text as the tokenizer reads it, for the calls that see only tokens."""
AS_READ = "as read"
"""The kind of a correction that was given as tokens. It holds for every text that the tokenizer reads alike."""

StoredRulings = dict[str, list[str]]
"""By key: the kind, and then the names of the labels or of one group."""


def folded(text: str) -> str:
    """Return one spelling for the texts that differ only in case, spacing or Unicode form."""
    if not text.isascii():
        text = unicodedata.normalize("NFKC", text)
    return " ".join(text.casefold().split())


def key_of(folded_text: str) -> str:
    return hashlib.sha256(folded_text.encode(errors="surrogatepass")).hexdigest()[:KEY_DIGITS]


def with_new_names(rulings: StoredRulings, new_names: Mapping[str, str | None]) -> StoredRulings:
    """Return the rulings under other names. One that has a name which maps to None lapses."""
    kept = {}
    for key, (kind, *names) in rulings.items():
        renamed = [new_names.get(name, name) for name in names]
        if None not in renamed:
            kept[key] = [kind, *dict.fromkeys(filter(None, renamed))]
    return kept
