"""Opening the files of models, replacing files that others may be reading, and knowing the package's own."""

import contextlib
import functools
import hashlib
import io
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from tilewright.errors import Error

PACKAGE = Path(__file__).parent
_POINTER = b"version https://git-lfs.github.com/spec/"


@contextlib.contextmanager
def model_file(path: str | os.PathLike[str]) -> Iterator[io.BufferedReader]:
    name = os.fspath(path)
    if "\0" in name:
        raise Error(f"cannot read {name!r}: a path cannot hold a null character")
    try:
        with open(path, "rb") as file:
            if file.peek().startswith(_POINTER):
                raise Error(f"{name!r} is a Git LFS pointer, and not the file that it stands for; run git lfs pull")
            yield file
    except OSError as error:
        raise Error(f"cannot read {name!r}: {error.strerror or error}") from None


@contextlib.contextmanager
def replacing(path: Path, mode: int = 0o666) -> Iterator[IO[bytes]]:
    """A draft that takes the place of `path` once it is whole. Until then, and after a failure, the old file stays."""
    draft = path.with_name(f"{path.name}.{os.urandom(4).hex()}.draft")
    try:
        with open(draft, "xb", opener=functools.partial(os.open, mode=mode)) as file:
            yield file
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@functools.cache
def digest_of(code: Path) -> str:
    """Of a module, or of all those in a folder. Unlike a version number, it changes whenever they do."""
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(code.rglob("*.py")) or [code])).hexdigest()
