"""A folder's tokenizer or processor files as they were when a model was loaded from it.

Building the tokenizer is slow and often not needed, so it waits for its first use. By then the folder may hold another.
"""

import contextlib
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from .staging import reading_one_model

PROCESSOR_PATTERNS = (
    *("config.json", "*_config.json", "tokenizer*.json", "added_tokens.json", "special_tokens_map.json", "*.jinja"),
    *("*vocab*.json", "*vocab*.txt", "merges.txt", "dict.txt", "bpe.codes", "*.tokenizer", "tekken.json"),
    *("tokenizer.model", "tiktoken.model", "sentencepiece*.model", "spiece.model", "spm*.model", "*.spm"),
    *("byte_maps.json", "emoji.json", "normalizer.json", "word_*.json"),
)
"""The files that Transformers' tokenizers and processors read."""


@dataclass(frozen=True, repr=False)
class ProcessorSnapshot:
    """It is immutable, so copies of a model share it."""

    folder: Path
    contents: dict[str, bytes]

    @classmethod
    def of(cls, folder: Path) -> Self:
        paths = [path for pattern in PROCESSOR_PATTERNS for path in folder.glob(pattern) if path.is_file()]
        contents = {}
        for path in paths:
            with contextlib.suppress(PermissionError):  # It may be no part of the model.
                contents[path.name] = path.read_bytes()
        return cls(folder.absolute(), contents)

    @contextlib.contextmanager
    def restored(self) -> Iterator[Path]:
        """Yield a folder that holds these files: the original if it still does, and otherwise a temporary one."""
        with reading_one_model(self.folder):
            if self.of(self.folder) == self:
                yield self.folder
                return
        with tempfile.TemporaryDirectory() as folder:
            for name, content in self.contents.items():
                Path(folder, name).write_bytes(content)
            yield Path(folder)

    def __deepcopy__(self, memo: object) -> Self:
        return self
