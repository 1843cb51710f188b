"""The disk cache of what workers compute, keyed by content.

An entry is a checksum of its name and the result, and then the result. One that is damaged, or cannot be written, is
simply computed. Entries appear whole, by renaming, so processes need no lock. They hold code that will run, so one that
another user could have written counts as damaged.
"""

import contextlib
import hashlib
import os
import pickle
import stat
from pathlib import Path
from typing import Any

import llvmlite

from tilewright.backends.workers import call_in_worker
from tilewright.files import digest_of, replacing

_DIGEST_BYTES = 32
_MOST_BYTES, _BYTES_PER_TRIM = 1 << 30, 16 << 20
_ENTRY_NAME = "[0-9a-f]" * 2 * _DIGEST_BYTES  # the folder may hold other files


def cache_folder() -> Path:
    base = os.environ.get("XDG_CACHE_HOME", "")
    default = Path(base if os.path.isabs(base) else "~/.cache", "tilewright")
    folder = os.path.expanduser(os.environ.get("TILEWRIGHT_CACHE") or default)
    return Path(os.devnull if folder.startswith("~") else folder)  # a user with no home has no cache


def cached_call(function: str, arguments: bytes, code: Path) -> Any:
    """`code` is what the result depends on, besides the arguments."""
    path = cache_folder() / hashlib.sha256((llvmlite.__version__ + digest_of(code)).encode() + arguments).hexdigest()
    with contextlib.suppress(OSError):
        if (result := _read(path)) is not None:
            return pickle.loads(result)
    result = call_in_worker(function, arguments)
    with contextlib.suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with replacing(path, mode=0o644) as file:
            file.write(_checksum(path, result) + result)
        # The name draws the lot, so the work of trimming follows the bytes written with no count to keep.
        if int(path.name, 16) % _BYTES_PER_TRIM < len(result):
            _trim(path.parent)
    return pickle.loads(result)


def _checksum(path: Path, result: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + result).digest()


def _read(path: Path) -> bytes | None:
    with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK)) as file:
        status = os.fstat(file.fileno())
        is_private = status.st_uid in (0, os.geteuid()) and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
        if not is_private or file.read(_DIGEST_BYTES) != _checksum(path, result := file.read()):
            return None
        with contextlib.suppress(OSError):  # a read-only cache still serves
            os.utime(file.fileno())
    return result


def _trim(folder: Path) -> None:
    """Keep the entries that were used last. The drafts of killed processes count among them."""
    entries, total = [], 0
    for path in (*folder.glob(_ENTRY_NAME), *folder.glob(f"{_ENTRY_NAME}.*.draft")):
        with contextlib.suppress(FileNotFoundError):  # another process is trimming too
            entries.append(((status := path.stat()).st_mtime_ns, status.st_size, path))
    for _, size, path in sorted(entries, reverse=True):
        if (total := total + size) > _MOST_BYTES:
            path.unlink(missing_ok=True)
