"""Reading a folder of images. If they are labelled, each label has a subfolder."""

import itertools
import os
from collections.abc import Iterator
from pathlib import Path

from ...messages import say
from ..columns import Columns
from .source import Fault, Record, Source

IMAGE_COLUMN = "image"
IMAGE_SUFFIXES = (".bmp", ".gif", ".jpeg", ".jpg", ".png", ".pgm", ".ppm", ".tif", ".tiff", ".webp")


def read_images(folder: Path, columns: Columns) -> Source:
    """Return a record for each image, with its path in place of a text."""
    paths = _find_images(folder)
    first = next(paths, None)
    if first is None:
        raise ValueError(f"{folder} is a folder with no images ({', '.join(IMAGE_SUFFIXES)}); for texts, give a file")

    numbered = enumerate(itertools.chain([first], paths), 1)
    records = (_record(number, path, folder, columns.needs_labels) for number, path in numbered)
    description = "images, with labels from their folders" if columns.needs_labels else "images"
    return Source(records, "image", description, header=[IMAGE_COLUMN])


def _find_images(folder: Path) -> Iterator[Path]:
    """Yield the images at any depth, in order of name. Hidden files, such as the `._` copies of macOS, are skipped."""
    other_files = []
    # By default, `os.walk` leaves out a folder that it cannot list.
    for parent, subfolders, files in os.walk(folder, onerror=_raise, followlinks=True):
        if _links_to_ancestor(Path(parent), folder):
            subfolders.clear()
            continue
        subfolders[:] = sorted(name for name in subfolders if not name.startswith((".", "__MACOSX")))
        for name in sorted(name for name in files if not name.startswith(".")):
            if name.lower().endswith(IMAGE_SUFFIXES):
                yield Path(parent, name)
            else:
                other_files.append(Path(parent, name))
    if other_files:
        say(f"Passed over {len(other_files):,} file(s) with no image's suffix, such as {other_files[0]}.")


def _raise(error: OSError) -> None:
    raise error


def _links_to_ancestor(path: Path, root: Path) -> bool:
    """Whether `path` is a link back to a folder between it and `root`, which would make the walk endless."""
    target = path.resolve()
    return any(ancestor.resolve() == target for ancestor in path.parents if ancestor.is_relative_to(root))


def _record(number: int, path: Path, folder: Path, is_labelled: bool) -> Record:
    relative = path.relative_to(folder)
    if is_labelled and len(relative.parts) != 2:
        return number, Fault(f"({path}) is not directly in a label's subfolder; move it there"), ()

    raw = [relative.as_posix()]
    fault = _decoding_fault(path)
    if fault:
        return number, fault, raw
    if is_labelled:
        return number, [str(path), relative.parent.name], raw
    return number, [str(path)], raw


def _decoding_fault(path: Path) -> Fault | None:
    """Decode an image, and return the reason if that fails."""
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
