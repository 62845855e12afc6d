"""Turning raw texts or images into batches of model inputs."""

import copy
import os
from collections.abc import Iterator, Sequence, Sized
from typing import TYPE_CHECKING, TypeAlias

import numpy as np
from numpy.typing import NDArray
from torch import nn
from transformers import BaseImageProcessor, BatchEncoding, PreTrainedTokenizerBase

from ..backbones.batches import Batch
from ..backbones.inspection import max_length
from ..backbones.ngrams.model import NgramModel
from ..backbones.ngrams.tokenizer import NgramTokenizer

if TYPE_CHECKING:  # Pillow is needed only for images.
    from PIL.Image import Image

# Chosen by hand.
DEFAULT_MAX_LENGTH = 4096
"""Tokens, for a model that states no limit."""
TOKENS_PER_BATCH = 4096
CHARACTERS_PER_BATCH = 2**16
"""For an n-gram model, which has one id for each character."""
IMAGES_PER_BATCH = 32
MAX_PADDING = 0.25
"""A batch ends before a text that would have more than this share of padding..."""
MIN_FILL = 1 / 16
"""...unless it holds less than this share of its tokens, which would be too few to be efficient."""

RawInput: TypeAlias = "str | os.PathLike[str] | Image"
"""A text; or an image, or its path."""
IndexedBatches: TypeAlias = Iterator[tuple[NDArray[np.intp], Batch]]
"""Batches, each after the indices of its examples among the inputs."""


def prepare_tokenizer(tokenizer: PreTrainedTokenizerBase, backbone: nn.Module, longest: int | None = None) -> None:
    """Give the tokenizer a padding token, and no more length than `longest` or than the backbone has positions for."""
    if isinstance(backbone, NgramModel) and len(tokenizer) != backbone.config.vocab_size:
        raise ValueError(
            f"the tokenizer has {len(tokenizer)} tokens, but the n-grams were made for {backbone.config.vocab_size}; "
            "it belongs to another model"
        )
    if not tokenizer.pad_token:
        tokenizer.pad_token = tokenizer.eos_token
    limits = [limit for limit in (longest, max_length(backbone)) if limit is not None and limit > 0]
    tokenizer.model_max_length = min(tokenizer.model_max_length, min(limits, default=DEFAULT_MAX_LENGTH))


def prepared_copy(tokenizer: PreTrainedTokenizerBase, backbone: nn.Module) -> PreTrainedTokenizerBase:
    """Return a prepared tokenizer that shares nothing with the caller's.

    A shallow copy would not do: each call leaves its truncation and padding set on the backend, which saves them.
    """
    own = copy.deepcopy(tokenizer)
    prepare_tokenizer(own, backbone)
    return own


def tokenized(tokenizer: PreTrainedTokenizerBase, texts: str | list[str], as_tensors: bool = False) -> BatchEncoding:
    """Truncate, and never pad. Threads share the backend's settings, so every call must have the same ones."""
    return tokenizer(texts, truncation=True, return_tensors="pt" if as_tensors else None)


def text_batches(tokenizer: PreTrainedTokenizerBase, texts: Sequence[str]) -> IndexedBatches:
    """Yield batches of texts of similar length, the longest first, so that little of any is padding."""
    if isinstance(tokenizer, NgramTokenizer):  # Its fast path, for plain strings, sets nothing on the backend.
        for indices in _by_length(texts, CHARACTERS_PER_BATCH):
            chosen = [str(texts[index]) for index in indices.tolist()]
            yield indices, tokenizer(chosen, padding=True, truncation=True, return_tensors="pt")
        return
    columns = tokenized(tokenizer, list(texts))
    for indices in _by_length(columns["input_ids"], TOKENS_PER_BATCH):
        batch = {name: [column[index] for index in indices.tolist()] for name, column in columns.items()}
        yield indices, tokenizer.pad(batch, padding_side="right", return_tensors="pt")


def _by_length(sequences: Sequence[Sized], budget: int) -> Iterator[NDArray[np.intp]]:
    """Yield the indices of each batch's sequences, given a batch's limit of padded tokens."""
    lengths = np.array(list(map(len, sequences)))
    remaining = np.argsort(-lengths, kind="stable")
    while len(remaining):
        indices, remaining = np.split(remaining, [_batch_size(lengths[remaining], budget)])
        yield indices


def _batch_size(lengths: NDArray[np.int64], budget: int) -> int:
    """Return how many texts the next batch takes, given their descending lengths and its limit of padded tokens."""
    longest = max(lengths[0], 1)  # A tokenizer may drop every character of a text.
    similar = np.count_nonzero(lengths >= (1 - MAX_PADDING) * longest)
    size = np.clip(similar, int(MIN_FILL * budget) // longest, budget // longest)
    return max(1, int(size))


def image_batches(processor: BaseImageProcessor, images: Sequence[RawInput]) -> IndexedBatches:
    for start in range(0, len(images), IMAGES_PER_BATCH):
        opened = opened_images(images[start : start + IMAGES_PER_BATCH])
        yield start + np.arange(len(opened)), processor(opened, return_tensors="pt")


def opened_images(images: Sequence[object]) -> list["Image"]:
    """Return upright RGB images, for paths or for anything else that a `datasets.Image` column takes."""
    import datasets

    feature = datasets.Image()
    opened = []
    for image in images:
        # An absolute path cannot be taken for a URL.
        source = os.path.abspath(image) if isinstance(image, str | os.PathLike) else image
        opened.append(_to_rgb(feature.decode_example(feature.encode_example(source))))
    return opened


def _to_rgb(image: "Image") -> "Image":
    """Return an image as a viewer shows it. `convert` alone clips values past 8 bits, and ignores transparency."""
    import PIL.Image

    if image.mode == "F" or image.mode.startswith("I"):
        image = PIL.Image.fromarray(_to_8_bits(np.asarray(image, np.float32), image.mode))
    if image.mode in ("RGBA", "LA", "PA") or "transparency" in image.info:
        background = PIL.Image.new("RGBA", image.size, "white")
        image = PIL.Image.alpha_composite(background, image.convert("RGBA"))
    return image.convert("RGB")


def _to_8_bits(values: NDArray[np.float32], mode: str) -> NDArray[np.uint8]:
    """Rescale a float or 16- or 32-bit grey image, taking for white the lowest usual maximum that holds its values."""
    usual_maxima = {"F": (1, 255, 65535), "I": (255, 65535)}.get(mode, (65535,))
    values = np.nan_to_num(values)
    brightest = values.max()
    white = next((maximum for maximum in usual_maxima if brightest <= maximum), brightest)
    return (values.clip(0) * (255 / white)).round().astype(np.uint8)
