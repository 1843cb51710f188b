"""Writing a file that others may be reading, and knowing the package's own files."""

import contextlib
import functools
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO

PACKAGE = Path(__file__).parent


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
