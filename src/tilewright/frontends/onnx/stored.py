"""An ONNX model as a compiled model keeps it."""

from typing import NamedTuple

import onnx


class OnnxModel(NamedTuple):
    proto: onnx.ModelProto
