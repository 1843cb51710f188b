"""Reads an ONNX file so that its initializers' data goes straight into arrays, and protobuf parses only the rest."""

import io
from typing import IO

import onnx
from google.protobuf.message import DecodeError

from tilewright.dtypes import Array
from tilewright.runtime import arrays

_RAW_DATA = (
    onnx.ModelProto.GRAPH_FIELD_NUMBER,
    onnx.GraphProto.INITIALIZER_FIELD_NUMBER,
    onnx.TensorProto.RAW_DATA_FIELD_NUMBER,
)
_VARINT, _DELIMITED, _FIXED_BYTES = 0, 2, {1: 8, 5: 4}  # protobuf's wire types


def parse_model(file: IO[bytes]) -> tuple[onnx.ModelProto, list[Array | None]]:
    """The model, and the bytes that each initializer of its main graph lacks."""
    file = file if file.seekable() else io.BytesIO(file.read())
    end, found = file.seek(0, io.SEEK_END), list[Array | None]()
    file.seek(0)
    return onnx.ModelProto.FromString(_without(_RAW_DATA, file, end, found)), found


def _without(path: tuple[int, ...], file: IO[bytes], end: int, found: list[Array | None]) -> bytes:
    """The message up to `end`, less the field that `path` leads to. `found` gets that field of each owner."""
    if len(path) == 1:
        found.append(None)
    kept = bytearray()
    while file.tell() < end:
        number, kind = divmod(key := _read_varint(file), 8)
        if kind == _VARINT:
            kept += _varint(key) + _varint(_read_varint(file))
            continue
        count = _read_varint(file) if kind == _DELIMITED else _FIXED_BYTES.get(kind)
        if count is None or count > end - file.tell():
            raise DecodeError("a field is cut short, or of no known kind")
        if kind != _DELIMITED:
            kept += _varint(key) + file.read(count)
        elif (number,) == path:
            found[-1] = data = arrays.aligned_bytes(count)
            if file.readinto(data) != count:  # type: ignore[attr-defined]
                raise DecodeError("the file became shorter")
        else:
            inner = _without(path[1:], file, file.tell() + count, found) if number == path[0] else file.read(count)
            kept += _varint(key) + _varint(len(inner)) + inner
    if file.tell() > end:
        raise DecodeError("a number runs past the end of its message")
    return bytes(kept)


def _read_varint(file: IO[bytes]) -> int:
    value = 0
    for shift in range(0, 70, 7):
        if not (byte := file.read(1)):
            break
        value |= (byte[0] & 127) << shift
        if byte[0] < 128:
            return value
    raise DecodeError("a number is cut short, or too long")


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)
