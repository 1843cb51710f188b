"""Compiles an ONNX model once, saves it, and loads it as a server would: without the compiler."""

import tempfile
from pathlib import Path

import numpy as np
import onnx.parser

import tilewright

source = onnx.parser.parse_model("""
    <ir_version: 10, opset_import: ["": 20]>
    similarity (float[count, 64] vectors) => (float[count, count] cosines) {
        units = LpNormalization(vectors)
        columns = Transpose(units)
        cosines = MatMul(units, columns)
    }
""")

with tempfile.TemporaryDirectory() as folder:
    path = Path(folder, "similarity.tw")
    tilewright.compile(source).save(path)
    model = tilewright.load(path)

vectors = np.random.default_rng(0).standard_normal((5, 64), np.float32)
units = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
np.testing.assert_allclose(model(vectors=vectors)["cosines"], units @ units.T, atol=1e-5)
print(model, "matches NumPy")
