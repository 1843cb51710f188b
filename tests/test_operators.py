"""The commonest ONNX ops against ONNX Runtime, with static and with dynamic sizes."""

from typing import NamedTuple

import numpy as np
import pytest
from onnx import TensorProto, numpy_helper
from support import Builder, check, integers, model_of, normal

import tilewright

END = 2**63 - 1
SPECIAL = np.float32([0, -0.0, 1, -1, 0.5, 1.5, -2.5, 3e38, -3e38, np.inf, -np.inf, np.nan, 7])
MATRIX, CUBE, IMAGE = normal(7, 37), normal(5, 3, 13), normal(2, 5, 11, 7)
FLAGS = MATRIX > 0


class Case(NamedTuple):
    """`function(builder, *inputs)` gives the outputs."""

    function: object
    arrays: list
    opset: int = 20


def _unary(names):
    return lambda b, x: [b.node(name, x) for name in names.split()]


def _binary(names):
    return lambda b, x, y: [b.node(name, x, y) for name in names.split()]


def _reductions(axes, names="Sum Mean Max Min Prod", **attributes):
    return lambda b, x: [b.node(f"Reduce{name}", x, np.int64(axes), **attributes) for name in names.split()]


def _pools(**window):
    return lambda b, x: [b.MaxPool(x, **window), *(b.AveragePool(x, count_include_pad=n, **window) for n in (0, 1))]


def _size(b, x, axis):
    return b.Gather(b.Shape(x), axis)


_COMPARISONS = "Equal Less LessOrEqual Greater GreaterOrEqual"
CASES = {
    "unary": Case(_unary("Abs Neg Ceil Floor Round Relu Identity Reciprocal"), [MATRIX * 3]),
    "functions": Case(_unary("Exp Log Sqrt Tanh Erf Sigmoid Gelu"), [MATRIX * 2]),
    "special unary": Case(_unary("Abs Neg Ceil Floor Round Sqrt IsNaN"), [SPECIAL]),
    "gelu by tanh": Case(lambda b, x: b.Gelu(x, approximate="tanh"), [MATRIX * 3]),
    "binary": Case(_binary("Add Sub Mul Div Max Min Sum"), [normal(5, 1, 13), normal(3, 1)]),
    "scalars": Case(_binary("Add Div Less"), [normal(), normal(seed=1)]),
    "special binary": Case(_binary(f"Add Sub Mul Div Max Min {_COMPARISONS}"), [SPECIAL[:, None], SPECIAL]),
    "integer binary": Case(_binary(f"Add Mul Div {_COMPARISONS}"), [integers(-9, 9, 7, 5), integers(1, 4, 5) * -1]),
    "variadic": Case(lambda b, *x: [b.Max(*x), b.Sum(*x), b.Min(x[0])], [CUBE, normal(13), normal(3, 1)]),
    "power": Case(lambda b, x, y: [b.Pow(x, y), b.Pow(x, 3.0), b.Pow(x, -2), b.Pow(x, 0.5)], [MATRIX, normal(37)]),
    "integer power": Case(lambda b, x: b.Pow(x, 3), [integers(-(2**15), 2**15, 11)]),
    "logic": Case(lambda b, x, y: [b.And(x, y), b.Or(x, y), b.Xor(x, y), b.Not(x)], [FLAGS, FLAGS[0]]),
    "where": Case(lambda b, *x: b.Where(*x), [normal(13, 1) > 0, SPECIAL, normal(2, 1, 1)]),
    "clip": Case(lambda b, x, y: [b.Clip(x, -1.0, y), b.Clip(x, "", y), b.Clip(x, 9.0, y)], [MATRIX, normal()]),
    "clip 10": Case(lambda b, x: [b.Clip(x, min=-0.5, max=1.0), b.Clip(x, max=0.0)], [MATRIX], 10),
    "cast": Case(lambda b, x, y: [b.Cast(x, to=TensorProto.INT32), b.CastLike(x, y)], [MATRIX * 9, FLAGS]),
    "constants": Case(
        lambda b, x: [
            b.Add(x, b.Constant(value=numpy_helper.from_array(normal(37)))),
            b.Constant(value_ints=[3, 1]),
            b.Constant(value_float=2.5),
            b.ConstantOfShape(b.Shape(x)),
            b.ConstantOfShape(b.Shape(x), value=numpy_helper.from_array(np.int32([7]))),
        ],
        [MATRIX],
    ),
    "shapes": Case(lambda b, x: [b.Shape(x), b.Shape(x, start=-2), b.Shape(x, start=2, end=1), b.Size(x)], [CUBE]),
    "range": Case(
        lambda b, x: [
            b.Range(0, _size(b, x, 1), 1),
            b.Range(_size(b, x, 1), _size(b, x, 0), -4),
            b.Range(_size(b, x, 1), 3, 2),
            b.Range(0.5, 3.0, 0.75),
            b.Range(*np.int32([10, 3, -3])),
        ],
        [MATRIX],
    ),
    "reshape": Case(lambda b, x: [b.Reshape(x, shape) for shape in ([0, -1], [13, 5, 3], [-1], [3, 1, -1])], [CUBE]),
    "reshape by arithmetic": Case(
        lambda b, x: b.Reshape(x, b.Concat(b.Div(b.Mul(_size(b, x, [0]), _size(b, x, [1])), [2]), [-1], axis=0)),
        [IMAGE],
    ),
    "reshape of nothing": Case(lambda b, x: b.Reshape(x, [0, 7], allowzero=1), [normal(3, 0)]),
    "flatten": Case(lambda b, x: [b.Flatten(x, axis=axis) for axis in (0, 1, -1, 3)], [CUBE]),
    "squeeze": Case(lambda b, x: [b.Squeeze(x), b.Squeeze(x, [-2]), b.Unsqueeze(x, [-1, 0])], [normal(1, 5, 1, 3)]),
    "squeeze 11": Case(lambda b, x: [b.Squeeze(x, axes=[0]), b.Unsqueeze(x, axes=[1, 3])], [normal(1, 5)], 11),
    "transpose": Case(lambda b, x: [b.Transpose(x), b.Transpose(x, perm=[0, 2, 3, 1])], [IMAGE]),
    "expand": Case(lambda b, x, y: [b.Expand(x, b.Shape(y)), b.Expand(x, [2, 1, 1])], [normal(3, 1), CUBE]),
    "slice": Case(
        lambda b, x: [
            b.Slice(x, [start], [end], [-1], [step])
            for start, end, step in [(2, END, 1), (-5, -1, 2), (99, -END, -3), (-99, 99, 4), (9, 3, 1), (-2, 4, -1)]
        ],
        [MATRIX],
    ),
    "slice in one stride": Case(
        lambda b, x: [b.Slice(x, [2], [END], [0], [END]), b.Slice(x, [-2], [-END], [1], [-(2**31)])], [MATRIX]
    ),
    "slice by sizes": Case(lambda b, x: b.Slice(x, [1, 0], b.Concat([-1], _size(b, x, [0]), axis=0)), [MATRIX]),
    "slice 9": Case(lambda b, x: b.Slice(x, starts=[1, -4], ends=[3, 1000], axes=[0, 2]), [CUBE], 9),
    "split": Case(
        lambda b, x: b.Split(x, [30, 0, 7], axis=1, outputs=3) + b.Split(x, num_outputs=3, outputs=3), [MATRIX]
    ),
    "split 11": Case(lambda b, x: b.Split(x, split=[2, 5], outputs=2), [MATRIX], 11),
    "concat": Case(lambda b, *x: b.Concat(*x, x[0], axis=-2), [CUBE, normal(5, 0, 13), normal(5, 1, 13)]),
    "concat of many": Case(lambda b, x, y: b.Concat(*[x, y] * 9, axis=1), [MATRIX, normal(7, 2)]),
    "pad": Case(
        lambda b, x, y: [b.Pad(x, [1, 0, 2, 3]), b.Pad(x, [-2, 4], y, [1]), b.Pad(x, [1, 1], -np.inf, [0])],
        [MATRIX, normal()],
    ),
    "pad 10": Case(lambda b, x: b.Pad(x, pads=[0, 2, 1, 0], value=1.5), [MATRIX], 10),
    "gather": Case(
        lambda b, x, at: [b.Gather(x, at), b.Gather(x, at, axis=-1), b.Gather(x, -1, axis=1)],
        [CUBE, integers(-5, 5, 2, 7, dtype=np.int32)],
    ),
    "gather of gather": Case(lambda b, x, at: b.Gather(x, b.Gather(at, at)), [MATRIX, integers(-7, 7, 11)]),
    "gather points": Case(
        lambda b, x, at: [b.GatherND(x, b.Reshape(at, [5, 3, 2]), batch_dims=n) for n in (0, 1)],
        [CUBE, integers(-3, 3, 30)],
    ),
    "reduce rows": Case(_reductions([-1]), [MATRIX]),
    "reduce columns": Case(_reductions([0], keepdims=0), [MATRIX]),
    "reduce apart": Case(_reductions([0, 2], "Sum Max", keepdims=0), [IMAGE]),
    "reduce all": Case(_reductions([], "Mean Min"), [CUBE]),
    "reduce none": Case(_reductions([], "Sum", noop_with_empty_axes=1), [CUBE]),
    "reduce nothing": Case(_reductions([1], "Sum Max Min Prod"), [normal(3, 0, 2)]),
    "reduce integers": Case(_reductions([1]), [integers(-9, 9, 5, 7, dtype=np.int32)]),
    "reduce flags": Case(_reductions([1], "Max Min"), [normal(31, 3) > 0]),
    "reduce 11": Case(lambda b, x: [b.ReduceSum(x, axes=[1]), b.ReduceMean(x, keepdims=0)], [CUBE], 11),
    "positions": Case(
        lambda b, x: [
            b.node(op, x, axis=axis, keepdims=last, select_last_index=last)
            for op, axis in (("ArgMax", -1), ("ArgMin", 0), ("ArgMax", 1))
            for last in (0, 1)
        ],
        [integers(0, 4, 11, 1, 37, dtype=np.float32)],
    ),
    "softmax": Case(lambda b, x: [b.Softmax(x), b.Softmax(x, axis=0), b.LogSoftmax(x, axis=1)], [CUBE * 30]),
    "softmax 11": Case(lambda b, x: [b.Softmax(x), b.LogSoftmax(x, axis=2)], [IMAGE], 11),
    "layer norm": Case(
        lambda b, x, y: [*b.LayerNormalization(x, y, y, axis=1, outputs=3), b.LayerNormalization(x, normal(13))],
        [CUBE + 3, normal(3, 13)],
    ),
    "batch norm": Case(lambda b, x, y: b.BatchNormalization(x, y, y, normal(5), b.Abs(y)), [IMAGE, normal(5, seed=1)]),
    "matmul": Case(lambda b, x, y: b.MatMul(x, y), [normal(2, 1, 7, 13), normal(3, 13, 5)]),
    "matmul of vectors": Case(
        lambda b, x, y: [b.MatMul(x, y), b.MatMul(y, b.Transpose(x)), b.MatMul(y, y)], [MATRIX, normal(37)]
    ),
    "matmul of integers": Case(lambda b, x, y: b.MatMul(x, y), [integers(-(2**28), 2**28, 3, 7), integers(0, 9, 7, 5)]),
    "matmul of doubles": Case(lambda b, x: b.MatMul(x, b.Transpose(x)), [normal(7, 13, dtype=np.float64)]),
    "matmul over nothing": Case(lambda b, x, y: b.MatMul(x, y), [normal(3, 0), normal(0, 5)]),
    "gemm": Case(
        lambda b, x, y: [b.Gemm(x, x, y, transB=1, alpha=0.5, beta=-2.0), b.Gemm(x, x, transA=1)], [MATRIX, normal(7)]
    ),
    "conv": Case(lambda b, x: b.Conv(x, normal(3, 5, 3, 2), normal(3), pads=[1, 0, 2, 1], strides=[2, 1]), [IMAGE]),
    "conv in groups": Case(lambda b, x: b.Conv(x, normal(10, 1, 3, 3), group=5, auto_pad="SAME_LOWER"), [IMAGE]),
    "pools": Case(_pools(kernel_shape=[3, 2], strides=[2, 1], pads=[1, 0, 1, 1]), [IMAGE - 3]),
    "pools that round up": Case(_pools(kernel_shape=[3, 2], strides=[3, 2], pads=[1, 1, 1, 1], ceil_mode=1), [IMAGE]),
    "pools that keep size": Case(_pools(kernel_shape=[4], strides=[2], auto_pad="SAME_UPPER"), [CUBE]),
    "dilated pools": Case(_pools(kernel_shape=[3], dilations=[2], pads=[2, 1]), [CUBE]),
    "global pools": Case(_unary("GlobalAveragePool GlobalMaxPool"), [IMAGE]),
}


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("name", CASES)
def test_operator(where, name, dynamic):
    function, arrays, opset = CASES[name]
    check(model_of(function, *arrays, dynamic=dynamic, opset=opset), where, arrays)


@pytest.mark.parametrize("step", [2, -1, -3])
def test_slices_clamp_at_every_length(where, single_compile, step):
    limits = [(-END, -2), (-END, -END), (END, -END), (-END, 99), (3, -9), (-4, 1)]
    proto = model_of(
        lambda b, x: [b.Slice(x, [start], [end], [0], [step]) for start, end in limits], SPECIAL, dynamic=True
    )
    check(proto, where, *([normal(length)] for length in range(7)))


def _sweeps(b, x):
    joined = b.Concat(x, b.Relu(x), axis=1)
    return [
        b.Transpose(joined),
        b.ReduceSum(x, [0]),
        b.ReduceMax(joined, [1]),
        b.Softmax(x),
        b.Pad(b.Slice(x, [1], [END], [1], [2]), [1, 2], 1.0, [1]),
    ]


EDGE_SHAPES = [(0, 0), (0, 5), (3, 0), (1, 1), (1, 67), (131, 1), (17, 257)]


def test_one_compile_serves_empty_single_and_prime_sizes(where, single_compile):
    check(model_of(_sweeps, MATRIX, dynamic=True), where, *([normal(*shape)] for shape in EDGE_SHAPES))


@pytest.mark.parametrize("shape", EDGE_SHAPES, ids=str)
def test_static_empty_single_and_prime_sizes(where, shape):
    check(model_of(_sweeps, normal(*shape)), where, [normal(*shape)])


def test_an_empty_constant_may_have_a_dynamic_size(where):
    b = Builder()
    model = tilewright.compile(b.model(b.ConstantOfShape(b.Shape(b.input("x", [0, "n"])))), **where)
    assert model(normal(0, 3))[0].shape == (0, 3)
