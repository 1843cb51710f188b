"""Reads an ONNX file, and the data that it keeps beside it."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError
from onnx.external_data_helper import uses_external_data

from tilewright.errors import Error
from tilewright.files import model_file
from tilewright.frontends.onnx.stored import OnnxModel, place
from tilewright.frontends.onnx.wire import parse_model
from tilewright.saved.weights import Weight

_HOLDERS = {"Attribute", "Function", "Graph", "Node", "SparseTensor", "Tensor"}  # the messages that lead to tensors


def load_model(path: str | os.PathLike[str]) -> OnnxModel:
    with model_file(path) as file:
        try:
            model, found = parse_model(file)
        except DecodeError as error:
            raise Error(f"{os.fspath(path)!r} is not a whole ONNX model: {error}") from None
    weights: dict[str, Weight] = {}
    for tensor, data in zip(model.graph.initializer, found, strict=True):
        if uses_external_data(tensor):
            place(tensor, _take_external(tensor, path), weights)
        elif data is not None:
            place(tensor, data, weights)
    for tensor in filter(uses_external_data, _tensors_in(model)):
        tensor.raw_data = _take_external(tensor, path)
    return OnnxModel(model, weights)


def _take_external(tensor: onnx.TensorProto, path: str | os.PathLike[str]) -> bytes:
    data, tensor.data_location = external_bytes(tensor, path), onnx.TensorProto.DEFAULT
    del tensor.external_data[:]
    return data


def _tensors_in(message: Any) -> Iterator[onnx.TensorProto]:
    if isinstance(message, onnx.TensorProto):
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type and field.message_type.name.removesuffix("Proto") in _HOLDERS:
            for inner in [value] if hasattr(value, "ListFields") else value:
                yield from _tensors_in(inner)


def external_bytes(tensor: onnx.TensorProto, path: str | os.PathLike[str]) -> bytes:
    """`path` is the model's."""
    entries = {entry.key: entry.value for entry in tensor.external_data}
    try:
        data_path = _data_path(Path(path), entries.get("location", ""))
        with model_file(data_path) as file:
            size, start = data_path.stat().st_size, int(entries.get("offset", 0))
            end = start + int(entries["length"]) if "length" in entries else size
            if not 0 <= start <= end <= size:
                raise Error(f"it is bytes {start} to {end} of {str(data_path)!r}, which has only {size}")
            file.seek(start)
            return file.read(end - start)
    except (Error, ValueError) as error:
        raise Error(f"{os.fspath(path)!r} keeps the data of {tensor.name!r} in another file: {error}") from None


def _data_path(model: Path, location: str) -> Path:
    """Links are followed. If the model is one too, as in Hugging Face's cache, the folder that it leads to counts."""
    folders = [Path(os.path.realpath(model.parent)), Path(os.path.realpath(model)).parent]
    for folder in folders:
        found = Path(os.path.realpath(folder / location))
        if not any(map(found.is_relative_to, folders)):
            raise Error(f"{location!r} leads outside the model's folder; copy the file there")
        if os.path.isfile(found):
            return found
    raise Error(f"there is no file {location!r} in {str(folders[0])!r}; copy it there")
