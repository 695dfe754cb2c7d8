"""Compiled kernels on disk: one folder for each version of their source, and one object file for each variant."""

import contextlib
import functools
import hashlib
import os
import shutil
from pathlib import Path

import numba

from sparsum._atomic import replacing
from sparsum._kernels.cpu.runtime.host import cpu

# Besides this version's. Environments that share a cache must not keep evicting each other.
OTHER_VERSIONS_KEPT = 2
_SOURCES = Path(__file__).parents[2]
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


@functools.cache
def folders() -> list[Path]:
    """Where this version's kernels may lie, in Numba's order of preference."""
    version = _digest(b"".join(map(Path.read_bytes, sorted(_SOURCES.rglob("*.py")))) + numba.__version__.encode())
    if chosen := os.environ.get("NUMBA_CACHE_DIR"):
        return [Path(chosen, "sparsum", version)]
    own = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    return [_SOURCES / "__pycache__" / "kernels" / version, own / "sparsum" / version]


def name_for(kernel: str, variant: str) -> str:
    """The name of a variant's file and of its function. Machines of several kinds may share a folder."""
    return f"{kernel}_{_digest(repr((variant, cpu())).encode())}"


def read(name: str) -> bytes | None:
    """The object file, unless it is missing or damaged."""
    for folder in folders():
        with contextlib.suppress(OSError):
            content = (folder / f"{name}.o").read_bytes()
            if hashlib.sha256(content[_CHECKSUM_BYTES:]).digest() == content[:_CHECKSUM_BYTES]:
                return content[_CHECKSUM_BYTES:]
    return None


def _prune(current: Path) -> None:
    others = [path for path in current.parent.glob("[0-9a-f]" * len(current.name)) if path != current]
    for path in sorted(others, key=os.path.getmtime, reverse=True)[OTHER_VERSIONS_KEPT:]:
        shutil.rmtree(path, ignore_errors=True)


def writable_folder() -> Path:
    for folder in folders():
        with contextlib.suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            if os.access(folder, os.W_OK):
                return folder
    raise OSError(f"kernels cannot be written to {folder}: set NUMBA_CACHE_DIR to a folder that can be")


def write(name: str, object_file: bytes) -> None:
    """Keep an object file. If that fails, the next process compiles again."""
    with contextlib.suppress(OSError):
        with replacing((folder := writable_folder()) / f"{name}.o") as file:
            file.write(hashlib.sha256(object_file).digest() + object_file)
        _prune(folder)
