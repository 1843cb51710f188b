"""Reads an ONNX file, and the data that it keeps beside it."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx.external_data_helper import uses_external_data

from tilewright.dtypes import Array
from tilewright.errors import Error
from tilewright.files import model_file
from tilewright.frontends.onnx.stored import OnnxModel, place
from tilewright.frontends.onnx.wire import parse_model
from tilewright.mapping import map_file, release
from tilewright.saved.weights import Weight

_MOST_MAPS = 64  # each holds a file descriptor, and a model may have a file for every tensor
_HOLDERS = {"Attribute", "Function", "Graph", "Node", "SparseTensor", "Tensor"}  # the messages that lead to tensors


def load_model(path: str | os.PathLike[str]) -> OnnxModel:
    with model_file(path) as file:
        try:
            model, found = parse_model((content := map_file(file)).data)
        except DecodeError as error:
            raise Error(f"{os.fspath(path)!r} is not a whole ONNX model: {error}") from None
    weights: dict[str, Weight] = {}
    opened: dict[Path, Array] = {}
    for tensor, data in zip(model.graph.initializer, found, strict=True):
        if uses_external_data(tensor):
            place(tensor, _take_external(tensor, path, opened), weights)
        elif data is not None:
            place(tensor, data, weights)
    for tensor in filter(uses_external_data, _tensors_in(model)):
        tensor.raw_data = bytes(_take_external(tensor, path, opened))
    release(content, *opened.values())
    return OnnxModel(model, weights)


def _tensors_in(message: Any) -> Iterator[onnx.TensorProto]:
    if isinstance(message, onnx.TensorProto):
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type and field.message_type.name.removesuffix("Proto") in _HOLDERS:
            for inner in [value] if hasattr(value, "ListFields") else value:
                yield from _tensors_in(inner)


def _take_external(tensor: onnx.TensorProto, path: str | os.PathLike[str], opened: dict[Path, Array]) -> memoryview:
    """The tensor's data, after which it no longer refers to a file. `path` is the model's."""
    entries = {entry.key: entry.value for entry in tensor.external_data}
    tensor.data_location = onnx.TensorProto.DEFAULT
    del tensor.external_data[:]
    try:
        data_path = _data_path(Path(path), entries.get("location", ""))
        if data_path not in opened:
            with model_file(data_path) as file:
                opened[data_path] = map_file(file) if len(opened) < _MOST_MAPS else np.frombuffer(file.read(), np.uint8)
        size, start = opened[data_path].size, int(entries.get("offset", 0))
        end = start + int(entries["length"]) if "length" in entries else size
        if not 0 <= start <= end <= size:
            raise Error(f"it is bytes {start} to {end} of {str(data_path)!r}, which has only {size}")
        return opened[data_path][start:end].data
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
