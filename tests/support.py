"""Building ONNX models in a few lines, and comparing what they give with a reference."""

import numpy as np
import onnxruntime
from onnx import helper, numpy_helper

import tilewright

# Relative to each value, plus the same fraction of the largest one, which is what a sum that cancels needs.
TOLERANCES = {"float64": 1e-13, "float32": 1e-5, "float16": 1e-3, "bfloat16": 8e-3}


def code_of(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def normal(*shape, seed=0, dtype=np.float32):
    return np.asarray(np.random.default_rng([seed, *shape]).standard_normal(shape)).astype(dtype)


def integers(low, high, *shape, seed=0, dtype=np.int64):
    return np.asarray(np.random.default_rng([seed, *shape]).integers(low, high, shape)).astype(dtype)


class Builder:
    """`b.Relu(b.Add(x, bias))` adds two nodes. Operands are names; anything else becomes an initializer."""

    def __init__(self, opset=20):
        self.opset, self.inputs, self.nodes, self.initializers = opset, [], [], []

    def input(self, name, shape, dtype=np.float32):
        self.inputs.append(helper.make_tensor_value_info(name, code_of(dtype), shape))
        return name

    def constant(self, value):
        array = np.asarray(value, np.float32 if type(value) is float else None)
        self.initializers.append(numpy_helper.from_array(array, f"constant{len(self.initializers)}"))
        return self.initializers[-1].name

    def weight(self, *shape, scale=1.0, dtype=np.float32):
        return self.constant((normal(*shape, seed=len(self.initializers)) * scale).astype(dtype))

    def node(self, op, *operands, outputs=1, name=None, **attributes):
        name = name or f"{op.lower()}{len(self.nodes)}"
        names = [name, *(f"{name}_{number}" for number in range(1, outputs))]
        inputs = [x if isinstance(x, str) else self.constant(x) for x in operands]
        self.nodes.append(helper.make_node(op, inputs, names, name, **attributes))
        return names if outputs > 1 else name

    def __getattr__(self, op):
        if not op[0].isupper():
            raise AttributeError(op)
        return lambda *operands, **attributes: self.node(op, *operands, **attributes)

    def model(self, *outputs):
        declared = list(map(helper.make_empty_tensor_value_info, outputs))
        graph = helper.make_graph(self.nodes, "test", self.inputs, declared, self.initializers)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", self.opset)], ir_version=10)


def model_of(function, *arrays, dynamic=False, opset=20):
    """The model `function(builder, *inputs)`. With `dynamic`, each axis longer than 1 has a size of its own."""
    builder = Builder(opset)
    inputs = [
        builder.input(f"x{number}", [None if dynamic and n != 1 else n for n in array.shape], array.dtype)
        for number, array in enumerate(arrays)
    ]
    outputs = function(builder, *inputs)
    return builder.model(*([outputs] if isinstance(outputs, str) else outputs))


def run(where, function, *arrays, dynamic=False, opset=20):
    return tilewright.compile(model_of(function, *arrays, dynamic=dynamic, opset=opset), **where)(*arrays)


def reference(proto):
    """ONNX Runtime, as a function of the inputs in order."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(proto.SerializeToString(), options, ["CPUExecutionProvider"])
    names = [value.name for value in proto.graph.input]
    return lambda *arrays: session.run(None, dict(zip(names, arrays, strict=True)))


def assert_close(actual, expected, tolerance=None):
    """Shapes, types, integers and the places of NaN and infinity must be the same."""
    expected = np.asarray(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if expected.dtype.name not in TOLERANCES:
        np.testing.assert_array_equal(actual, expected)
        return
    tolerance = TOLERANCES[expected.dtype.name] if tolerance is None else tolerance
    with np.errstate(invalid="ignore"):  # a signalling NaN
        actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance * largest)


def assert_all_close(actual, expected, tolerance=None):
    for pair in zip(actual, expected, strict=True):
        assert_close(*pair, tolerance)


def check(proto, where, *calls, tolerance=None, **options):
    """Compile once, and compare each call's outputs with ONNX Runtime's."""
    model, expected = tilewright.compile(proto, **where, **options), reference(proto)
    for arrays in calls:
        assert_all_close(model(*arrays), expected(*arrays), tolerance)
    return model
