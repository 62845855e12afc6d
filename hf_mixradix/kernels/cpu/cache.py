"""The disk cache of compiled kernels.

Numba's own does not suit. It notices changes only to a kernel's own file, though kernels inline code and constants from
others; it reads no folder that it cannot write to; and it stops at a full disk or a damaged file.
"""

import contextlib
import functools
import hashlib
import logging
import pickle
import sys
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llvmlite
import numba
import numpy as np
from numba.core import config, serialize
from numba.core.caching import NullCache
from numba.core.compiler import CompileResult
from numba.core.cpu import CPUContext
from numba.core.runtime import rtsys
from numba.misc.appdirs import AppDirs

from .. import SOURCES_DIGEST

logger = logging.getLogger(__name__)

CHECKSUM_BYTES = hashlib.sha256().digest_size


class KernelCache(NullCache):
    """Keeps one kernel's machine code, in a file for each signature and processor.

    A file starts with a checksum that also covers the kernels' sources, so an outdated one is passed over as a damaged
    one is, and then replaced.
    """

    def __init__(self, function: Callable[..., object]) -> None:
        self.name = f"{function.__module__.rpartition('.')[2]}.{function.__name__}"

    def load_overload(self, sig: object, target_context: CPUContext) -> CompileResult | None:
        name = self._file_name(sig, target_context)
        for folder in cache_folders():
            try:
                content = (folder / name).read_bytes()
            except OSError:
                continue
            payload = content[CHECKSUM_BYTES:]
            if content[:CHECKSUM_BYTES] == _checksum(name, payload):
                rtsys.initialize(target_context)  # Numba's `refresh` would also import all that compiling needs.
                return CompileResult._rebuild(target_context, *pickle.loads(payload))
        return None

    def save_overload(self, sig: object, cres: Any) -> None:
        """Save a `CompileResult`, whose fields mypy cannot see."""
        if cres.library.has_dynamic_globals:  # It holds addresses in this process.
            return
        name = self._file_name(sig, cres.target_context)
        payload = serialize.dumps(cres._reduce())
        content = _checksum(name, payload) + payload
        if not any(_write(folder / name, content) for folder in cache_folders()):
            _warn_once()

    def _file_name(self, signature: object, context: CPUContext) -> str:
        versions = sys.implementation.cache_tag, numba.__version__, llvmlite.__version__, np.__version__
        key = repr((signature, context.codegen().magic_tuple(), versions))
        return f"{self.name}-{hashlib.sha256(key.encode()).hexdigest()[:16]}.nbc"


def cache_folders() -> list[Path]:
    """Return `NUMBA_CACHE_DIR` if it is set; otherwise the installation's folder, and then the user's."""
    if SOURCES_DIGEST is None:
        return []
    chosen_folder = getattr(config, "CACHE_DIR", "")
    if chosen_folder:
        return [Path(chosen_folder, "hf_mixradix")]
    user_folder = AppDirs(appname="numba", appauthor=False).user_cache_dir
    return [Path(__file__).with_name("__pycache__"), Path(user_folder, "hf_mixradix")]


def _checksum(name: str, payload: bytes) -> bytes:
    return hashlib.sha256(f"{SOURCES_DIGEST} {name}".encode() + payload).digest()


def _write(path: Path, content: bytes) -> bool:
    """Write a file so that no other process sees a part of it. Return whether that worked."""
    partial = path.with_suffix(f".{uuid.uuid4().hex}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(content)
        partial.replace(path)
    except OSError:
        with contextlib.suppress(OSError):
            partial.unlink()
        return False
    return True


@functools.cache
def _warn_once() -> None:
    logger.warning(
        "The compiled kernels could not be saved, so the next process will compile them again. "
        "Set NUMBA_CACHE_DIR to a folder that can be written to."
    )
