"""The heads' arithmetic on plain tensors: in torch (the reference), in Numba (`cpu`) and in Triton (`gpu`)."""

import hashlib
from pathlib import Path


def _sources_digest() -> str | None:
    """Return a hash of every kernel's source, or None where there are no source files, as in a frozen program."""
    digests = [hashlib.sha256(path.read_bytes()).digest() for path in sorted(Path(__file__).parent.rglob("*.py"))]
    return hashlib.sha256(b"".join(digests)).hexdigest() if digests else None


SOURCES_DIGEST = _sources_digest()
"""It is taken on import, and not on first use, since an upgrade may replace the files under a running process."""
