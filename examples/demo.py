"""Compiles a small classifier for the best device present, checks it against NumPy, and times it."""

import statistics
import sys
import time

import numpy as np
from onnx import TensorProto, helper, numpy_helper

import tilewright

FEATURES, HIDDEN, CLASSES = 256, 1024, 100
TOLERANCE = 1e-5


def build_model(weights):
    nodes = [
        helper.make_node("Gemm", ["x", "hidden_weight", "hidden_bias"], ["hidden"]),
        helper.make_node("Relu", ["hidden"], ["active"]),
        helper.make_node("MatMul", ["active", "class_weight"], ["scores"]),
        helper.make_node("Softmax", ["scores"], ["probabilities"]),
    ]
    graph = helper.make_graph(
        nodes,
        "classifier",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["batch", FEATURES])],
        [helper.make_tensor_value_info("probabilities", TensorProto.FLOAT, ["batch", CLASSES])],
        [numpy_helper.from_array(array, name) for name, array in weights.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)])


def classify_with_numpy(x, hidden_weight, hidden_bias, class_weight):
    scores = np.maximum(x.astype(np.float64) @ hidden_weight + hidden_bias, 0) @ class_weight
    odds = np.exp(scores - scores.max(axis=1, keepdims=True))
    return odds / odds.sum(axis=1, keepdims=True)


def seconds_for(function, *arguments):
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def main():
    generator = np.random.default_rng(0)
    shapes = {"hidden_weight": (FEATURES, HIDDEN), "hidden_bias": (HIDDEN,), "class_weight": (HIDDEN, CLASSES)}
    weights = {name: generator.standard_normal(shape, np.float32) / shape[0] ** 0.5 for name, shape in shapes.items()}
    inputs = [generator.standard_normal((batch, FEATURES), np.float32) for batch in (1, 37, 512)]

    start = time.perf_counter()
    model = tilewright.compile(build_model(weights))
    print(f"Compiled once for {model.target} (device: {model.device}) in {time.perf_counter() - start:.1f} s")

    # Timing comes first, as NumPy's threads keep the cores busy for a while after a matrix product.
    times = [statistics.median(seconds_for(model, x) for _ in range(21)) for x in inputs]
    for x, seconds in zip(inputs, times, strict=True):
        error = np.abs(model(x)["probabilities"] - classify_with_numpy(x, **weights)).max()
        if not error <= TOLERANCE:
            sys.exit(f"batch {len(x)}: the result differs from NumPy's by {error:.1e}")
        print(f"batch {len(x):3}: {1e3 * seconds:6.3f} ms a call, matches NumPy to {error:.0e}")


if __name__ == "__main__":
    main()
