"""ONNX models written as text."""

import numpy as np
import onnx.parser
from onnx import numpy_helper


def parse(text, opset=21, **constants):
    """`text` is a graph, perhaps followed by functions of the domain `local`. Keywords become initializers."""
    domains = f'["": {opset}, "com.microsoft": 1, "local": 1]'
    model = onnx.parser.parse_model(f"<ir_version: 10, opset_import: {domains}>\n{text}")
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(x), name) for name, x in constants.items())
    return model
