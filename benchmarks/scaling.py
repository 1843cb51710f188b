"""Times the compile of random ONNX graphs of two sizes, each with an empty cache, to show that it grows linearly."""

import argparse
import os
import random
import tempfile
import time

import numpy as np
import onnx
from onnx import helper, numpy_helper

import tilewright
from benchmarks.tables import markdown, row

_WIDTH, _REACH = 32, 8  # a residual comes from at most this many ops back
_COUNTS = 1_000, 10_000


def _model(count: int) -> onnx.ModelProto:
    choices, numbers = random.Random(0), np.random.default_rng(0)
    nodes, weights, names = [], [], ["x"]
    for number in range(count):
        op, operands = choices.choice(["Relu", "Add", "MatMul", "Softmax", "Mul", "Tanh"]), names[-1:]
        if op == "Add":
            operands.append(choices.choice(names[-_REACH:]))
        elif op in ("MatMul", "Mul"):
            array = numbers.standard_normal((_WIDTH,) * (1 + (op == "MatMul")), np.float32)
            weights.append(numpy_helper.from_array(array, f"weight{number}"))
            operands.append(weights[-1].name)
        names.append(f"value{number}")
        nodes.append(helper.make_node(op, operands, names[-1:]))
    inputs = [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, [16, _WIDTH])]
    graph = helper.make_graph(nodes, "scaling", inputs, [helper.make_empty_tensor_value_info(names[-1])], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)])


def _seconds(count: int, target: str) -> float:
    model = _model(count)
    with tempfile.TemporaryDirectory() as os.environ["TILEWRIGHT_CACHE"]:
        started = time.perf_counter()
        tilewright.compile(model, target=target)
        return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scaling", description=__doc__)
    parser.add_argument("--target", default="cpu")
    target = parser.parse_args().target
    _seconds(10, target)  # imports and workers would flatter the ratio
    times = [_seconds(count, target) for count in _COUNTS]
    rows = [row(f"{n:,}", f"{x:.1f} s", f"{x / times[0]:.1f}") for n, x in zip(_COUNTS, times, strict=True)]
    print(markdown(("Ops", "Compile time", "Ratio"), rows))


if __name__ == "__main__":
    main()
