"""Turning a taxonomy that is given as `placement` into radices and codes."""

from dataclasses import replace

from torch import Tensor

from ..codes.clustering import taxonomy_digits
from ..codes.radix import MixedRadix
from .options import HeadOptions


def resolve_taxonomy(options: HeadOptions, num_labels: int | None) -> tuple[HeadOptions, Tensor | None]:
    """If `placement` is a taxonomy, return the options that describe its shape, and the `[labels]` codes."""
    paths = options.placement
    if paths is None or isinstance(paths, str):
        return options, None
    if not hasattr(paths, "__len__") or len(paths) != num_labels or len(paths) < 2:
        raise ValueError(
            f"a taxonomy needs one path for each of the {num_labels} labels, but placement is {paths!r:.80}"
        )
    digits = taxonomy_digits(paths)  # [labels, axes]
    code = MixedRadix((digits.amax(0) + 1).tolist())
    if options.radices is not None and tuple(options.radices) != code.radices:
        raise ValueError(f"radices is {options.radices}, but the taxonomy needs {code.radices}; leave radices out")
    codes = code.from_digits(digits)
    prefix_counts = tuple(len((codes // stride).unique()) for stride in reversed(code.strides))
    return replace(options, placement="taxonomy", radices=code.radices, prefix_counts=prefix_counts), codes
