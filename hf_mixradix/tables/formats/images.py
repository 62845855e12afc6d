"""A folder of images, with one subfolder for each label."""

import itertools
import os
from collections.abc import Iterator
from pathlib import Path

from ..columns import Columns
from .source import Fault, Record, Source

SUFFIXES = (".bmp", ".gif", ".jpeg", ".jpg", ".png", ".pgm", ".ppm", ".tif", ".tiff", ".webp")


def _images(folder: Path) -> Iterator[Path]:
    """Yield the images at any depth, in order of name. Hidden files, such as the ._ copies of macOS, are none."""
    for parent, folders, files in os.walk(folder, followlinks=True):
        if Path(parent).resolve() in (
            above.resolve() for above in Path(parent).parents if above.is_relative_to(folder)
        ):
            folders[:] = files = []  # A link back to a folder above it.
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__MACOSX")))
        yield from (Path(parent, name) for name in sorted(files) if name.lower().endswith(SUFFIXES) and name[0] != ".")


def read_images(folder: Path, columns: Columns) -> Source:
    """Return each image's path in place of a text."""
    paths, is_labelled = _images(folder), "label" in columns.asked
    if (first := next(paths, None)) is None:
        raise ValueError(f"{folder} is a folder with no images ({', '.join(SUFFIXES)}); for texts, give a file")

    def record(number: int, path: Path) -> Record:
        parts = path.relative_to(folder).parts
        if is_labelled and len(parts) != 2:
            return number, Fault(f"({path}) is not directly in a label's subfolder; move it there"), ()
        return number, _fault(path) or [str(path), parts[0]][: 1 + is_labelled], ["/".join(parts)]

    records = itertools.starmap(record, enumerate(itertools.chain([first], paths), 1))
    return Source(records, "image", "images" + ", with labels from their folders" * is_labelled, header=["image"])


def _fault(path: Path) -> Fault | None:
    try:
        from PIL import Image
    except ImportError:
        raise ImportError("reading images needs Pillow: pip install pillow") from None
    try:
        with Image.open(path) as image:
            image.draft(None, (1, 1))  # A JPEG is then decoded at an eighth of its size.
            image.load()
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        return Fault(f"({path}) cannot be read: {error}; replace or remove it")
    return None
