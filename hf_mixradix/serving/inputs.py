"""Turning raw texts or images into batches."""

import os
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from torch import nn

from ..backbones.inspection import max_length
from ..backbones.ngrams.tokenizer import NgramTokenizer

if TYPE_CHECKING:
    from PIL.Image import Image

RawInput: TypeAlias = "str | os.PathLike[str] | Image"
LONGEST = 4096
"""Tokens, for a model that states no limit."""
TOKENS_AT_ONCE = 4096
CHARACTERS_AT_ONCE = 2**16
IMAGES_AT_ONCE = 32
Batches = Iterator[tuple[NDArray[np.intp], Any]]
"""Each batch, after its rows' positions among the inputs."""


def prepare_tokenizer(tokenizer: Any, backbone: nn.Module, longest: int | None = None) -> None:
    """Give the tokenizer a padding token, and no more length than the backbone has positions for."""
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    limits = [limit for limit in (longest, max_length(backbone)) if limit and limit > 0]
    tokenizer.model_max_length = min(tokenizer.model_max_length, *(limits or [LONGEST]))


def text_batches(tokenizer: Any, texts: Sequence[str]) -> Batches:
    """Yield batches of texts of similar length, the longest first, so that little of any is padding."""
    if isinstance(tokenizer, NgramTokenizer):
        lengths, most, side = np.array(list(map(len, texts))), CHARACTERS_AT_ONCE, {}
    else:
        lengths = np.array(list(map(len, tokenizer(texts, truncation=True)["input_ids"])))
        most, side = TOKENS_AT_ONCE, {"padding_side": "right"}
    order = np.argsort(-lengths, kind="stable")
    while len(order):
        longest = lengths[order[0]]
        # A batch ends where over a quarter of a row would be padding, unless it is still too small to be efficient.
        count = np.clip(np.count_nonzero(4 * lengths[order] >= 3 * longest), most // 16 // longest, most // longest)
        at, order = np.split(order, [max(1, int(count))])
        part = [texts[index] for index in at.tolist()]
        yield at, tokenizer(part, padding=True, truncation=True, return_tensors="pt", **side)


def opened_images(images: Sequence[Any]) -> list[Any]:
    """Return upright RGB images, for paths or for anything else that a `datasets.Image` column takes."""
    from datasets import Image

    feature = Image()
    # An absolute path cannot be taken for a URL.
    given = (os.path.abspath(image) if isinstance(image, str | os.PathLike) else image for image in images)
    return [_as_seen(feature.decode_example(feature.encode_example(image))) for image in given]


def _as_seen(image: Any) -> Any:
    """Return an RGB image as a viewer shows it. `convert` alone clips deep values, and ignores transparency."""
    from PIL import Image

    if image.mode == "F" or image.mode.startswith("I"):
        values = np.nan_to_num(np.asarray(image, np.float32))
        usual = (1, 255, 65535) if image.mode == "F" else (255, 65535) if image.mode == "I" else (65535,)
        white = next((value for value in usual if values.max() <= value), values.max())
        image = Image.fromarray((values.clip(0) * (255 / white)).round().astype(np.uint8))
    if image.mode in ("RGBA", "LA", "PA") or "transparency" in image.info:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def image_batches(processor: Any, images: Sequence[Any]) -> Batches:
    for start in range(0, len(images), IMAGES_AT_ONCE):
        part = opened_images(images[start : start + IMAGES_AT_ONCE])
        yield start + np.arange(len(part)), processor(part, return_tensors="pt")
