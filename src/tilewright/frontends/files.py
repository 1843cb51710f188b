"""Opens the files of a model, whatever its format."""

import contextlib
import io
import os
from collections.abc import Iterator

from tilewright.errors import Error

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
