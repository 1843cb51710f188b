"""Times single ops on the CPU beside ONNX Runtime, small and large, and writes a table of docs/cpu-operators.md.

`TILEWRIGHT_THREADS` sets the threads of both, and each count has a table of its own.
"""

import argparse
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

import tilewright
from benchmarks.tables import machine, markdown, microseconds, replace_table, row, summary
from tilewright.runtime.pool import thread_count

_PAGE = Path(__file__).parent.parent / "docs" / "cpu-operators.md"
_ROUNDS, _TURN_SECONDS = 3, 0.02
_TOLERANCE = 1e-3  # of the largest magnitude; ONNX Runtime adds long rows in float32, one element after another
_random = np.random.default_rng(0)


class Given(NamedTuple):
    """An input. Any other operand is a constant."""

    array: np.ndarray


class Case(NamedTuple):
    proto: onnx.ModelProto
    inputs: dict[str, np.ndarray]


def _weights(*shape: int) -> np.ndarray:
    return _random.standard_normal(shape, np.float32) / np.float32(shape[-1] ** 0.5)


def _x(*shape: int) -> Given:
    return Given(_random.standard_normal(shape, np.float32))


def _places(limit: int, *shape: int) -> Given:
    return Given(_random.integers(0, limit, shape))


def _op(name: str, *operands: Any, outputs: int = 1, **attributes: Any) -> Case:
    names = ["" if x is None else f"x{n}" for n, x in enumerate(operands)]
    inputs = {n: x.array for n, x in zip(names, operands, strict=True) if isinstance(x, Given)}
    constants = {n: np.asarray(x) for n, x in zip(names, operands, strict=True) if n and n not in inputs}
    results = [f"y{n}" for n in range(outputs)]
    graph = helper.make_graph(
        [helper.make_node(name, names, results, **attributes)],
        name,
        [
            helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for n, x in inputs.items()
        ],
        list(map(helper.make_empty_tensor_value_info, results)),
        [numpy_helper.from_array(x, n) for n, x in constants.items()],
    )
    return Case(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=10), inputs)


def _window(op: str, taps: int, stride: int) -> Callable[..., Case]:
    return lambda *s: _op(op, _x(*s), kernel_shape=[taps] * 2, strides=[stride] * 2, pads=[(taps - 1) // 2] * 4)


def _depthwise(taps: int, stride: int) -> Callable[..., Case]:
    settings = {"strides": [stride] * 2, "pads": [taps // 2] * 4}
    return lambda *s: _op("Conv", _x(*s), _weights(s[1], 1, taps, taps), group=s[1], **settings)


def _transposed(*s: int) -> Case:
    axes = len(s) - 2
    return _op("ConvTranspose", _x(*s), _weights(s[1], s[1] // 2, *[4] * axes), strides=[2] * axes, pads=[1, 1] * axes)


def _resize(mode: str, scale: float) -> Callable[..., Case]:
    return lambda *s: _op("Resize", _x(*s), None, np.float32([1, 1, scale, scale]), mode=mode)


def _recurrent(op: str, gates: int) -> Callable[..., Case]:
    return lambda *s: _op(op, _x(*s), *(_weights(1, gates * s[2], s[2]) for _ in range(2)), hidden_size=s[2])


_ROWS, _SQUARES, _LINES = ((16, 384), (1024, 1024)), ((64, 64), (1000, 1000)), ((1000,), (1000000,))
_IMAGES, _PHOTOS = ((1, 32, 14, 14), (1, 64, 112, 112)), ((1, 3, 32, 32), (1, 3, 360, 640))
_STEPS = (16, 1, 64), (128, 16, 256)

# How each op is made from the shape of its first input, and a small and a large shape.
OPS: dict[str, tuple[Callable[..., Case], Sequence[tuple[int, ...]]]] = {
    "Add": (lambda *s: _op("Add", _x(*s), _x(*s)), _ROWS),
    "Add, a value for each channel": (lambda *s: _op("Add", _x(*s), _x(s[1], 1, 1)), _IMAGES),
    "Where": (lambda *s: _op("Where", Given(_x(*s).array > 0), _x(*s), _x(*s)), _ROWS),
    "Cast to int32": (lambda *s: _op("Cast", _x(*s), to=onnx.TensorProto.INT32), _ROWS),
    **{x: (lambda *s, x=x: _op(x, _x(*s)), _ROWS) for x in ("Exp", "Erf", "Tanh", "Sigmoid", "Sin", "Gelu", "Softmax")},
    "Log": (lambda *s: _op("Log", Given(abs(_x(*s).array) + 1)), _ROWS),
    "Pow": (lambda *s: _op("Pow", Given(abs(_x(*s).array)), _x(*s)), _ROWS),
    "Softmax over channels": (lambda *s: _op("Softmax", _x(*s), axis=1), _IMAGES),
    "LayerNormalization": (lambda *s: _op("LayerNormalization", _x(*s), _weights(s[1]), _weights(s[1])), _ROWS),
    "InstanceNormalization": (lambda *s: _op("InstanceNormalization", _x(*s), *_weights(2, s[1])), _IMAGES),
    "ReduceSum of rows": (lambda *s: _op("ReduceSum", _x(*s), [1]), _ROWS),
    "ReduceSum of columns": (lambda *s: _op("ReduceSum", _x(*s), [0]), _ROWS),
    "ReduceMax of all": (lambda *s: _op("ReduceMax", _x(*s)), _LINES),
    "ArgMax": (lambda *s: _op("ArgMax", _x(*s), axis=1), _ROWS),
    "CumSum along rows": (lambda *s: _op("CumSum", _x(*s), 1), _ROWS),
    "CumSum down columns": (lambda *s: _op("CumSum", _x(*s), 0), _ROWS),
    "CumSum of one row": (lambda *s: _op("CumSum", _x(*s), 0), _LINES),
    "TopK, 10": (lambda *s: _op("TopK", _x(*s), [10], outputs=2), ((1, 1000), (16, 50257))),
    "TopK, all of each row": (lambda *s: _op("TopK", _x(*s), s[-1:], outputs=2), ((8, 100), (64, 1000))),
    "TopK, all of one row": (lambda *s: _op("TopK", _x(*s), s, outputs=2), ((1000,), (100000,))),
    "Gather of rows": (lambda *s: _op("Gather", _x(*s), _places(s[0], s[0])), _ROWS),
    "Gather of columns": (lambda *s: _op("Gather", _x(*s), _places(s[1], s[1]), axis=1), _ROWS),
    "GatherElements": (lambda *s: _op("GatherElements", _x(*s), _places(s[1], *s), axis=1), _ROWS),
    "ScatterElements, adding": (
        lambda *s: _op("ScatterElements", _x(*s), _places(s[1], *s), _x(*s), axis=1, reduction="add"),
        _ROWS,
    ),
    "ScatterND of rows": (
        lambda *s: _op("ScatterND", _x(*s), Given(_random.permutation(s[0])[:, None]), _x(*s)),
        _ROWS,
    ),
    "NonZero": (lambda *s: _op("NonZero", Given(_x(*s).array > 0)), _SQUARES),
    "Transpose": (lambda *s: _op("Transpose", _x(*s)), _SQUARES),
    "Transpose to channels last": (lambda *s: _op("Transpose", _x(*s), perm=[0, 2, 3, 1]), _IMAGES),
    "Transpose of heads": (lambda *s: _op("Transpose", _x(*s), perm=[1, 0, 2]), ((16, 12, 32), (1024, 16, 64))),
    "Concat": (lambda *s: _op("Concat", _x(*s), _x(*s), axis=1), _ROWS),
    "Slice with a step": (lambda *s: _op("Slice", _x(*s), [0], s[1:], [1], [2]), _ROWS),
    "Pad with zeros": (lambda *s: _op("Pad", _x(*s), [0, 0, 1, 1] * 2), _IMAGES),
    "Pad by reflection": (lambda *s: _op("Pad", _x(*s), [0, 0, 3, 3] * 2, mode="reflect"), _IMAGES),
    "Resize, nearest x2": (_resize("nearest", 2), _IMAGES),
    "Resize, linear x2": (_resize("linear", 2), _IMAGES),
    "Resize, cubic x0.6": (_resize("cubic", 0.6), _PHOTOS),
    "MaxPool 3x3, stride 2": (_window("MaxPool", 3, 2), _IMAGES),
    "AveragePool 2x2, stride 2": (_window("AveragePool", 2, 2), _IMAGES),
    "AveragePool 3x3": (_window("AveragePool", 3, 1), _IMAGES),
    "GlobalAveragePool": (lambda *s: _op("GlobalAveragePool", _x(*s)), ((1, 256, 7, 7), (1, 64, 112, 112))),
    "Depthwise 3x3": (_depthwise(3, 1), _IMAGES),
    "Depthwise 5x5, stride 2": (_depthwise(5, 2), _IMAGES),
    "ConvTranspose, 1 axis": (_transposed, ((1, 32, 64), (1, 128, 4096))),
    "ConvTranspose, 2 axes": (_transposed, ((1, 32, 8, 8), (1, 128, 56, 56))),
    "LSTM": (_recurrent("LSTM", 4), _STEPS),
    "GRU": (_recurrent("GRU", 3), _STEPS),
}


def _session(case: Case) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = thread_count(), 3
    return onnxruntime.InferenceSession(case.proto.SerializeToString(), options, ["CPUExecutionProvider"])


def _least_seconds(function: Callable[..., Any], /, *positional: Any, **named: Any) -> float:
    marks = [time.perf_counter()]
    while len(marks) < 4 or marks[-1] - marks[0] < _TURN_SECONDS:
        function(*positional, **named)
        marks.append(time.perf_counter())
    return min(end - start for start, end in itertools.pairwise(marks))


def measure(case: Case, target: str) -> tuple[float, float]:
    """Each turn has a new session, whose spinning threads end with it."""
    model = tilewright.compile(case.proto, target=target)
    for found, expected in zip(model(**case.inputs), _session(case).run(None, case.inputs), strict=True):
        if found.dtype.kind == "f":
            np.testing.assert_allclose(found, expected, rtol=0, atol=_TOLERANCE * np.abs(expected).max())
        else:
            np.testing.assert_array_equal(found, expected)
    turns = [
        (_least_seconds(model, **case.inputs), _least_seconds(_session(case).run, None, case.inputs))
        for _ in range(_ROUNDS)
    ]
    return min(ours for ours, _ in turns), min(theirs for _, theirs in turns)


def table(names: Sequence[str], target: str) -> str:
    speedups = []

    def cells(name: str) -> Iterator[str]:
        make, shapes = OPS[name]
        for shape in shapes:
            ours, theirs = measure(make(*shape), target)
            speedups.append(theirs / ours)
            yield from ("x".join(map(str, shape)), microseconds(ours), microseconds(theirs), f"{theirs / ours:.2f}x")

    columns = "Tilewright", "ONNX Runtime", "Speed-up"
    rows = [row(name, *cells(name)) for name in names]
    return f"{markdown(['Op', 'Small', *columns, 'Large', *columns], rows)}\n\n{summary(speedups)} {machine('cpu')}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cpu_operators", description=__doc__)
    parser.add_argument("words", nargs="*", help="time only the ops whose names hold one of these, and write nothing")
    parser.add_argument("--target", default="cpu", help="another than this machine's CPU, which also writes nothing")
    arguments = parser.parse_args()
    names = [name for name in OPS if any(word in name for word in arguments.words or [""])]
    print(text := table(names, arguments.target))
    if not arguments.words and arguments.target == "cpu":
        replace_table(_PAGE, f"threads-{thread_count()}", text)


if __name__ == "__main__":
    main()
