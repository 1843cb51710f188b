"""Runs each kind of kernel on a tensor of more than 2^31 elements, and compares with NumPy. It needs 7 GB of memory.

python suites/large_tensors.py [--target cpu] [CASE ...]
"""

import argparse
import os
import sys
import time

import numpy as np
import onnx.parser

import tilewright

ROWS, COLUMNS = 2**19 + 3, 4099
PLACES = np.array([0, 2**19 - 1, ROWS - 1, -2])
CONSTANTS = {"places": PLACES, "first": [0], "last": [-1], "flat": [-1], "far": [-(2**62)], "pads": [1, 0, 0, 0]}
CONSTANTS |= {"ends": [2**31 - 1, 2**31, ROWS * COLUMNS - 1], "ones": np.ones((4, COLUMNS), np.int8)}
CONSTANTS |= {"weights": np.random.default_rng(1).integers(-2, 3, (COLUMNS, 2), np.int8), "zero": 0}


def scattered(x):
    x = x.copy()
    x[PLACES] = 1
    return x


# Each case has the nodes that make `y` of `x`, and NumPy's way.
CASES = {
    "negate": ("y = Neg(x)", np.negative),
    "transpose": ("y = Transpose(x)", np.transpose),
    "reverse": ("f = Reshape(x, flat)  y = Slice(f, last, far, first, last)", lambda x: x.ravel()[::-1]),
    "pad": ("p = Pad(x, pads)  y = ReduceMin(p, last)", lambda x: np.pad(x.min(1, keepdims=True), [(1, 0), (0, 0)])),
    "rows": ("y = ReduceMax(x, last)", lambda x: x.max(1, keepdims=True)),
    "columns": ("y = ReduceMax(x, first)", lambda x: x.max(0, keepdims=True)),
    "sum": ("w = Cast <to = 7> (x)  y = ReduceSum <keepdims = 0> (w)", lambda x: x.sum(dtype=np.int64)),
    "position": ("f = Reshape(x, flat)  y = ArgMax <keepdims = 0> (f)", np.argmax),
    "gather": ("y = Gather(x, places)", lambda x: x[PLACES]),
    "gather_flat": ("f = Reshape(x, flat)  y = Gather(f, ends)", lambda x: x.ravel()[CONSTANTS["ends"]]),
    "scatter": ("at = Unsqueeze(places, last)  y = ScatterND(x, at, ones)", scattered),
    "product": (
        "y = MatMulInteger(x, weights)",
        lambda x: np.concatenate([y.astype(np.float32) @ CONSTANTS["weights"] for y in np.array_split(x, 99)]),
    ),
}


def through_onnx(nodes, shape):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> g (int8{shape} x) => (y) {{ {nodes} }}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(x), name) for name, x in CONSTANTS.items())
    return lambda x: tilewright.compile(model)(x)[0]


def through_torch(x):
    import torch

    from tilewright.torch_backend.backend import compile_module

    device = "cuda" if os.environ["TILEWRIGHT_TARGET"] == "cuda" else "cpu"
    return torch.compile(torch.neg, backend=compile_module, dynamic=True)(torch.from_numpy(x).to(device)).cpu().numpy()


def through_jit(x):
    return np.asarray(tilewright.jit(lambda x: x.max(1))(x))


def are_equal(found, expected):
    """In pieces, which need little memory and stay in the cache."""
    pieces = (np.array_split(np.atleast_1d(x), 4096, np.argmax(found.shape or 0)) for x in (found, expected))
    return found.shape == np.shape(expected) and all(map(np.array_equal, *pieces))


def main():
    runs = {"torch.compile": (through_torch, np.negative), "jit": (through_jit, lambda x: x.max(1))}
    for name, (nodes, expected) in CASES.items():
        runs[name] = through_onnx(nodes, "[rows, columns]"), expected
        runs[f"{name}_static"] = through_onnx(nodes, [ROWS, COLUMNS]), expected
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(runs))
    parser.add_argument("--target", default="cpu")
    options = parser.parse_args()
    os.environ["TILEWRIGHT_TARGET"], failures = options.target, 0
    # The period is prime, so that an offset that wraps around finds another value. The last rows stand out.
    x = np.resize(np.random.default_rng(0).integers(-100, 100, 1_000_003, np.int8), (ROWS, COLUMNS))
    x[-1, -2], x[-2, 5] = 127, -127
    for name in options.cases or runs:
        (function, expected), start = runs[name], time.perf_counter()
        failures += not (is_right := are_equal(function(x), expected(x)))
        print(f"{name:20} {'right' if is_right else 'WRONG'} {time.perf_counter() - start:5.1f} s", flush=True)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
