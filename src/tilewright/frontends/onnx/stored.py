"""An ONNX model with the data of its large initializers kept apart, in arrays.

Protobuf frees a message only as a whole, and gives its bytes only as copies, so it would hold a second set of weights.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from tilewright.dtypes import Array, DType
from tilewright.mapping import map_of
from tilewright.runtime import arrays
from tilewright.saved.contents import Portable
from tilewright.saved.weights import Weight, shared_with

_LEAST_BYTES = 4096
_TYPES: dict[int, DType] = {onnx.helper.np_dtype_to_tensor_dtype(dtype.numpy): dtype for dtype in DType}


@dataclass
class OnnxModel:
    proto: onnx.ModelProto
    weights: Mapping[str, Weight]  # their initializers are still listed, but have no data

    @staticmethod
    def of(proto: onnx.ModelProto) -> OnnxModel:
        """A copy, as a later call may read it again, whatever the caller has done to it since."""
        bare, weights = onnx.ModelProto(**_fields(proto, "graph")), dict[str, Weight]()
        bare.graph.CopyFrom(onnx.GraphProto(**_fields(proto.graph, "initializer")))
        for tensor in proto.graph.initializer:
            place(bare.graph.initializer.add(**_fields(tensor, "raw_data")), tensor.raw_data, weights)
        return OnnxModel(bare, weights)

    @staticmethod
    def restore(source: Portable) -> OnnxModel:
        return OnnxModel(onnx.ModelProto.FromString(source.graph), source.weights)

    def settle(self, constants: Sequence[Array]) -> None:
        """Once compiled, keep each weight in a constant if it is there, and none in a file, which may change."""
        self.weights = {
            name: x._replace(array=arrays.aligned(x.array)) if map_of(x.array) else x
            for name, x in shared_with(constants, self.weights).items()
        }

    def portable(self) -> Portable:
        return Portable("onnx", self.proto.SerializeToString(), self.weights)


def _fields(message: Any, left_out: str) -> dict[str, Any]:
    return {field.name: value for field, value in message.ListFields() if field.name != left_out}


def place(tensor: onnx.TensorProto, data: bytes | memoryview, weights: dict[str, Weight]) -> None:
    """Data that does not fit goes to the tensor too, for the importer to report."""
    dtype, shape = _TYPES.get(tensor.data_type), tuple(tensor.dims)
    if dtype and min(shape, default=0) > 0 and _LEAST_BYTES <= len(data) == math.prod(shape) * dtype.bytes:
        array = np.frombuffer(data, dtype.numpy).reshape(shape)
        weights[tensor.name] = Weight.of(array if map_of(array) else arrays.aligned(array))
    elif len(data):
        tensor.raw_data = bytes(data)
