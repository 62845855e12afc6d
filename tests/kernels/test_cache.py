"""The disk cache of compiled kernels can only cost time."""

import errno
import shutil
from pathlib import Path

import pytest

from hf_mixradix import kernels
from hf_mixradix.kernels.cpu import cache
from hf_mixradix.kernels.cpu.compiling import compiled

FACTOR = 2


def scaled(value):
    return FACTOR * value


def run_afresh():
    """Return the result of a kernel as a new process would make it, and whether it came from the cache."""
    kernel = compiled(scaled)
    return kernel(3), bool(kernel.stats.cache_hits)


@pytest.fixture(autouse=True)
def _empty_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "cache_folders", lambda: [tmp_path / "cache"])


def test_an_upgrade_never_runs_old_machine_code(monkeypatch):
    assert [run_afresh(), run_afresh()] == [(6, False), (6, True)]
    monkeypatch.setitem(globals(), "FACTOR", 5)
    monkeypatch.setattr(cache, "SOURCES_DIGEST", "of a newer version")
    assert [run_afresh(), run_afresh()] == [(15, False), (15, True)]


def test_the_digest_covers_the_files_that_kernels_import(tmp_path, monkeypatch):
    copy = shutil.copytree(
        Path(kernels.__file__).parent, tmp_path / "copy", ignore=shutil.ignore_patterns("__pycache__")
    )
    monkeypatch.setattr(kernels, "__file__", str(copy / "__init__.py"))
    digests = [kernels._sources_digest()]
    for name in ("reference.py", "cpu/simd.py"):
        (copy / name).write_text("SCALE = 10.0")
        digests.append(kernels._sources_digest())
    assert digests[0] == kernels.SOURCES_DIGEST
    assert len(set(digests)) == 3


@pytest.mark.parametrize("damage", [lambda _: b"", lambda content: content[:500] + bytes(100) + content[600:]])
def test_a_damaged_file_is_replaced(tmp_path, damage):
    run_afresh()
    (path,) = (tmp_path / "cache").iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert [run_afresh(), run_afresh()] == [(6, False), (6, True)]


def test_a_cache_that_cannot_be_written_is_still_read(tmp_path, monkeypatch):
    def fill_the_disk(path, content):
        path.touch()
        raise OSError(errno.ENOSPC, "No space left on device")

    run_afresh()
    monkeypatch.setattr(Path, "write_bytes", fill_the_disk)
    assert run_afresh() == (6, True)
    assert compiled(scaled)(1.5) == 3.0
    assert len(list((tmp_path / "cache").iterdir())) == 1
