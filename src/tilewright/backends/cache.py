"""The disk cache of what workers compute, keyed by content.

An entry is its own checksum and the result. One that is damaged, or cannot be written, is simply computed. Entries
appear whole, by renaming, so processes need no lock.
"""

import contextlib
import functools
import hashlib
import os
import pickle
import tempfile
from pathlib import Path
from typing import Any

import llvmlite

from tilewright.backends.workers import call_in_worker

_DIGEST_BYTES = 32
_MOST_BYTES, _BYTES_PER_TRIM = 1 << 30, 16 << 20
_ENTRY_NAME = "[0-9a-f]" * 2 * _DIGEST_BYTES  # the folder may hold other files


def _folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "tilewright")
    return Path(os.environ.get("TILEWRIGHT_CACHE") or default).expanduser()


@functools.cache
def _version_of(code: Path) -> bytes:
    """Of a file, or of all the modules in a folder."""
    sources = [path.read_bytes() for path in sorted(code.rglob("*.py")) or [code]]
    return hashlib.sha256(b"".join([llvmlite.__version__.encode(), *sources])).digest()


def cached_call(function: str, arguments: bytes, code: Path) -> Any:
    """`code` is what the result depends on, besides the arguments."""
    path = _folder() / hashlib.sha256(_version_of(code) + arguments).hexdigest()
    with contextlib.suppress(OSError):
        entry = path.read_bytes()
        if hashlib.sha256(entry[_DIGEST_BYTES:]).digest() == entry[:_DIGEST_BYTES]:
            with contextlib.suppress(OSError):  # a read-only cache still serves
                os.utime(path)
            return pickle.loads(entry[_DIGEST_BYTES:])
    result = call_in_worker(function, arguments)
    with contextlib.suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            (draft := Path(folder, "entry")).write_bytes(hashlib.sha256(result).digest() + result)
            draft.replace(path)
        # The name draws the lot, so the work of trimming follows the bytes written with no count to keep.
        if int(path.name, 16) % _BYTES_PER_TRIM < len(result):
            _trim(path.parent)
    return pickle.loads(result)


def _trim(folder: Path) -> None:
    """Keep the entries that were used last."""
    entries, total = [], 0
    for path in folder.glob(_ENTRY_NAME):
        with contextlib.suppress(FileNotFoundError):  # another process is trimming too
            entries.append(((status := path.stat()).st_mtime_ns, status.st_size, path))
    for _, size, path in sorted(entries, reverse=True):
        if (total := total + size) > _MOST_BYTES:
            path.unlink(missing_ok=True)
