"""Parses an ONNX file but for its initializers' data, which protobuf would copy. That stays where it is."""

import onnx
from google.protobuf.message import DecodeError

_RAW_DATA = (
    onnx.ModelProto.GRAPH_FIELD_NUMBER,
    onnx.GraphProto.INITIALIZER_FIELD_NUMBER,
    onnx.TensorProto.RAW_DATA_FIELD_NUMBER,
)
_VARINT, _DELIMITED, _FIXED_BYTES = 0, 2, {1: 8, 5: 4}  # protobuf's wire types


def parse_model(data: memoryview) -> tuple[onnx.ModelProto, list[memoryview | None]]:
    """The model, and the bytes that each initializer of its main graph lacks."""
    found: list[memoryview | None] = []
    return onnx.ModelProto.FromString(_without(_RAW_DATA, data, found)), found


def _without(path: tuple[int, ...], message: memoryview, found: list[memoryview | None]) -> bytes:
    """The message less the field that `path` leads to. `found` gets that field of each owner."""
    if len(path) == 1:
        found.append(None)
    kept, end = bytearray(), 0
    while (start := end) < len(message):
        key, after_key = _read_varint(message, start)
        number, kind = divmod(key, 8)
        if kind in _FIXED_BYTES:
            count, body = _FIXED_BYTES[kind], after_key
        elif kind in (_VARINT, _DELIMITED):
            count, body = _read_varint(message, after_key)
        else:
            raise DecodeError("a field is of no known kind")
        if (end := body if kind == _VARINT else body + count) > len(message):
            raise DecodeError("a field is cut short")
        if (number, kind) != (path[0], _DELIMITED):
            kept += message[start:end]
        elif len(path) == 1:
            found[-1] = message[body:end]
        else:
            inner = _without(path[1:], message[body:end], found)
            kept += _varint(key) + _varint(len(inner)) + inner
    return bytes(kept)


def _read_varint(message: memoryview, start: int) -> tuple[int, int]:
    """Its value, and where it ends."""
    value = 0
    for number, byte in enumerate(message[start : start + 10]):
        value |= (byte & 127) << 7 * number
        if byte < 128:
            return value, start + number + 1
    raise DecodeError("a number is cut short, or too long")


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)
