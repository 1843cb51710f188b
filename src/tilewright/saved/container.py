"""A document and its arrays, in one file that is mapped into memory.

    prefix | header: the document and the arrays' places, as JSON | arrays, each on a 64-byte boundary

The prefix is the same in every version of the format, so any release can tell a newer file from a damaged one.
"""

import contextlib
import itertools
import json
import os
import shutil
import struct
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tilewright.dtypes import Array, DType
from tilewright.errors import Error
from tilewright.files import model_file, replacing
from tilewright.mapping import map_file

VERSION = 1
_MAGIC = b"\x89TILEW\r\n"
_PREFIX = struct.Struct("<8sIIQ")  # the magic, the checksum of all that follows, the version, the header's bytes
_CHECKED_FROM = 12
_ALIGNMENT = 64


def _padding(count: int) -> bytes:
    return bytes(-count % _ALIGNMENT)


def _holders(spans: Sequence[Array]) -> list[int]:
    """Of each span of bytes, the number of the largest one that it lies in. Its alignment is the same in the file."""
    holders, holder, end = list(range(len(spans))), 0, 0
    for start, negated, number in sorted((x.ctypes.data, -x.size, number) for number, x in enumerate(spans)):
        if start - negated <= end:
            holders[number] = holder
        elif not start % _ALIGNMENT:
            holder, end = number, start - negated
    return holders


def _pieces(document: Any, arrays: Sequence[Array]) -> Iterator[Any]:
    spans = [np.ascontiguousarray(x).reshape(-1).view(np.uint8) for x in arrays]
    written = sorted(set(holders := _holders(spans)))
    offsets = itertools.accumulate((spans[n].size + len(_padding(spans[n].size)) for n in written), initial=0)
    shifts = {n: offset - spans[n].ctypes.data for n, offset in zip(written, offsets, strict=False)}
    places = [
        {"offset": span.ctypes.data + shifts[holder], "type": str(DType.of(x.dtype)), "shape": x.shape}
        for x, span, holder in zip(arrays, spans, holders, strict=True)
    ]
    header = json.dumps({"arrays": places, "document": document}, separators=(",", ":")).encode()
    yield _PREFIX.pack(_MAGIC, 0, VERSION, len(header))[_CHECKED_FROM:] + header + _padding(_PREFIX.size + len(header))
    for number in written:
        yield from (spans[number], _padding(spans[number].size))


def write(path: str | os.PathLike[str], document: Any, arrays: Sequence[Array]) -> None:
    destination, checksum = Path(os.path.realpath(path)), 0
    try:
        if destination.exists() and not destination.is_file():
            raise OSError("it is not a regular file")
        with replacing(destination) as file:
            with contextlib.suppress(FileNotFoundError):
                shutil.copymode(destination, file.name)
            file.seek(_CHECKED_FROM)
            for piece in _pieces(document, arrays):
                file.write(piece)
                checksum = zlib.crc32(piece, checksum)
            file.seek(0)
            file.write(_PREFIX.pack(_MAGIC, checksum, 0, 0)[:_CHECKED_FROM])
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        raise Error(f"cannot write {os.fspath(path)!r}: {error.strerror or error}") from None


def read(path: str | os.PathLike[str]) -> tuple[Any, list[Array]]:
    """The arrays are read-only views of the file."""
    name = repr(os.fspath(path))
    with model_file(path) as file:
        content = map_file(file)
    if not (prefix := content[: _PREFIX.size].tobytes()) or not _MAGIC.startswith(prefix[: len(_MAGIC)]):
        raise Error(f"{name} is not a saved model; make one with `model.save` or `tilewright compile -o`")
    _, checksum, version, header_bytes = _PREFIX.unpack(prefix.ljust(_PREFIX.size, b"\xff"))
    if len(prefix) < _PREFIX.size or zlib.crc32(content[_CHECKED_FROM:].data) != checksum:
        raise Error(f"{name} is damaged or cut short: its {content.size} bytes fail their checksum; copy it again")
    if version > VERSION:
        raise Error(f"{name} has format version {version}, and this release reads up to {VERSION}; upgrade tilewright")
    end = _PREFIX.size + header_bytes
    header, data = json.loads(content[_PREFIX.size : end].tobytes()), content[end + len(_padding(end)) :]
    return header["document"], [
        np.ndarray(x["shape"], DType(x["type"]).numpy, data, x["offset"]) for x in header["arrays"]
    ]
