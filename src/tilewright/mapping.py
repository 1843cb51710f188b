"""Arrays that are views of a file. They take memory only while they are in use, which a compile makes the most of."""

import mmap
from collections.abc import Iterator
from typing import IO, Any

import numpy as np

from tilewright.dtypes import Array

_PIECE_BYTES = 4 << 20


def map_file(file: IO[bytes]) -> Array:
    """Its bytes, read-only. What cannot be mapped, such as a pipe or an empty file, is read."""
    try:
        return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
    except (OSError, ValueError):
        return np.frombuffer(file.read(), np.uint8)


def map_of(array: Array) -> mmap.mmap | None:
    owner: Any = array
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    return owner if isinstance(owner, mmap.mmap) and memoryview(owner).readonly else None


def release(*arrays: Array) -> None:
    """Give back the memory of the files that they lie in. Whatever is used again is mapped again."""
    for mapped in filter(None, set(map(map_of, arrays))):
        mapped.madvise(mmap.MADV_DONTNEED)


def in_pieces(array: Array) -> Iterator[Any]:
    """Indices that cover the array. If it lies in a file, only one piece is in memory at a time."""
    if not array.ndim or not map_of(array):
        yield ...
        return
    rows = max(1, _PIECE_BYTES * len(array) // max(1, array.nbytes))
    for start in range(0, len(array), rows):
        yield slice(start, start + rows)
        release(array)
