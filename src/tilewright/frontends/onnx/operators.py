"""Translators from ONNX operators to the op library."""

import functools
import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from onnx import numpy_helper

from tilewright.dtypes import DType
from tilewright.errors import Error
from tilewright.frontends.onnx.node import Node, element_type
from tilewright.graph import scalar
from tilewright.graph.ir import Constant, Tensor
from tilewright.graph.ops import contractions, convolutions, elementwise, reductions, views
from tilewright.graph.ops.elementwise import arithmetic
from tilewright.graph.ops.views import normalize_axis
from tilewright.graph.ops.windows import Window, average_pool, max_pool
from tilewright.graph.scalar import Literal, Scalar, apply
from tilewright.graph.sizes import assume_equal, assume_nonnegative, known_indices, known_scalars
from tilewright.indexing.expression import ONE, ZERO, Index, as_index, ceil_divide, maximum, minimum, product, total

Translator = Callable[[Node], Tensor | Sequence[Tensor]]
TRANSLATORS: dict[str, Translator] = {}

# Exporters write "to the end" as a huge number, of either integer width.
_FAR_END = 2**31 - 1


def translates(*names: str) -> Callable[[Translator], Translator]:
    def register(translator: Translator) -> Translator:
        TRANSLATORS.update(dict.fromkeys(names, translator))
        return translator

    return register


_UNARY: dict[str, Callable[[Scalar], Scalar]] = {
    **{
        name: partial(apply, name.lower())
        for name in ("Abs", "Ceil", "Erf", "Exp", "Floor", "Log", "Round", "Sqrt", "Tanh")
    },
    "IsNaN": elementwise.is_nan,
    "Neg": Scalar.__neg__,
    "Not": Scalar.__invert__,
    "Reciprocal": lambda x: 1 / x,
    "Relu": elementwise.relu,
    "Sigmoid": elementwise.sigmoid,
}
_BINARY: dict[str, Callable[[Scalar, Scalar], Scalar]] = {
    "Add": Scalar.__add__,
    "And": Scalar.__and__,
    "Equal": Scalar.equals,
    "Greater": Scalar.__gt__,
    "GreaterOrEqual": lambda left, right: apply("less_equal", right, left),
    "Less": Scalar.__lt__,
    "LessOrEqual": partial(apply, "less_equal"),
    "Mul": Scalar.__mul__,
    "Or": Scalar.__or__,
    "Sub": Scalar.__sub__,
    "Xor": partial(apply, "xor"),
}
_VARIADIC = {"Max": "maximum", "Min": "minimum", "Sum": "add"}
_REDUCTIONS = {
    "ReduceMax": "maximum",
    "ReduceMean": "mean",
    "ReduceMin": "minimum",
    "ReduceProd": "multiply",
    "ReduceSum": "add",
}

TRANSLATORS |= {
    **dict.fromkeys(_BINARY, lambda node: arithmetic(_BINARY[node.proto.op_type], node[0], node[1])),
    "Cast": lambda node: elementwise.cast(node[0], element_type(node.attribute("to"))),
    "CastLike": lambda node: elementwise.cast(node[0], node[1].dtype),
    "Concat": lambda node: views.concatenate(node.operands, node.axis()),
    "Div": lambda node: arithmetic(partial(elementwise.divide, owner=str(node)), node[0], node[1]),
    "Expand": lambda node: views.expand(node[0], known_indices(node[1])),
    "Gather": lambda node: views.take(node[0], node[1], node.axis(0), str(node)),
    "GatherND": lambda node: views.take_points(node[0], node[1], node.attribute("batch_dims", 0), str(node)),
    "GlobalAveragePool": lambda node: reductions.reduce("mean", node[0], range(2, node[0].rank), keep_axes=True),
    "GlobalMaxPool": lambda node: reductions.reduce("maximum", node[0], range(2, node[0].rank), keep_axes=True),
    "Identity": lambda node: node[0],
    "MatMul": lambda node: elementwise.cast(contractions.matmul(node[0], node[1]), node[0].dtype),
    "Shape": lambda node: views.from_sizes(node[0].shape[node.attribute("start", 0) : node.attribute("end", None)]),
    "Size": lambda node: views.full((), scalar.index_value(node[0].size)),
    "Transpose": lambda node: views.transpose(node[0], node.attribute("perm", range(node[0].rank)[::-1])),
    "Where": lambda node: elementwise.where(node[0], node[1], node[2]),
}


@translates(*_UNARY)
def _unary(node: Node) -> Tensor:
    if node.proto.op_type == "Reciprocal":
        elementwise.require_floats(node[0])
    return arithmetic(_UNARY[node.proto.op_type], node[0])


@translates(*_VARIADIC)
def _variadic(node: Node) -> Tensor:
    combine = partial(apply, _VARIADIC[node.proto.op_type])
    return functools.reduce(partial(arithmetic, combine), node.operands)


@translates("Pow")
def _power(node: Node) -> Tensor:
    base, exponent = node[0], node[1]
    if exponent.dtype.is_float and not base.dtype.is_float:
        raise Error(f"an integer to the power of a {exponent.dtype} is not supported; cast the base to float32")
    wide = (elementwise.cast(operand, base.dtype.computed) for operand in (base, exponent))
    return elementwise.cast(arithmetic(elementwise.power, *wide), base.dtype)


@translates("Gelu")
def _gelu(node: Node) -> Tensor:
    by_tanh = node.choice("approximate", "none", "tanh") == "tanh"
    return arithmetic(elementwise.gelu_by_tanh if by_tanh else elementwise.gelu, node[0])


@translates("Clip")
def _clip(node: Node) -> Tensor:
    result = node[0]
    for position, (name, operation) in enumerate([("min", "maximum"), ("max", "minimum")], start=1):
        limit = node.optional(position)
        if name in node.attributes:
            limit = views.full((), scalar.literal(node.attributes[name], result.dtype))
        if limit is not None:
            result = arithmetic(partial(apply, operation), result, limit)
    return result


@translates("Constant")
def _constant(node: Node) -> Tensor:
    for name, value in node.attributes.items():
        if name == "value":
            return Constant(numpy_helper.to_array(value), "")
        if name.startswith(("value_float", "value_int")):
            return Constant(np.array(value, np.float32 if "float" in name else np.int64), "")
    raise Error("only dense numeric constants are supported")


@translates("ConstantOfShape")
def _constant_of_shape(node: Node) -> Tensor:
    value = numpy_helper.to_array(node.attributes["value"]) if "value" in node.attributes else np.zeros(1, np.float32)
    if value.size != 1:
        raise Error(f"the value has {value.size} elements; it must have one")
    return views.full(known_indices(node[0]), scalar.literal(value.reshape(()), DType.of(value.dtype)))


@translates("Range")
def _range(node: Node) -> Tensor:
    dtype = elementwise.common_type(*node.operands)
    if any(operand.size is not ONE for operand in node.operands):
        raise Error("the start, the limit and the step must be scalars")
    start, stop, step = (elementwise.widen(known_scalars(node[position])[0]) for position in range(3))
    first, end = scalar.index_of(start), scalar.index_of(stop)
    if not isinstance(step, Literal) or step.value == 0:
        raise Error("the step must be a constant other than zero")
    if first and end:
        count = ceil_divide(end - first if step.value > 0 else first - end, abs(int(step.value)))
    elif isinstance(steps := (stop - start) / step, Literal) and math.isfinite(steps.value):
        count = as_index(math.ceil(steps.value))
    else:
        raise Error(
            "the limits decide a shape, so they must be finite constants, or integers that come from input shapes"
        )
    values = views.sequence(maximum(count, 0), start, step)
    return values if values.dtype is dtype else elementwise.cast(values, dtype)


@translates("Reshape")
def _reshape(node: Node) -> Tensor:
    x, shape = node[0], known_indices(node[1])
    if not node.attribute("allowzero", 0):
        for axis, extent in enumerate(shape[: x.rank]):
            if extent is ZERO:
                shape[axis] = x.shape[axis]
            elif extent.constant is None and extent is not x.shape[axis]:
                assume_nonnegative(extent - 1, f"the size {extent} is negative")  # a zero would mean "copy"
    if -ONE in shape:
        known = product(extent for extent in shape if extent is not -ONE)
        assume_nonnegative(known - 1, f"cannot infer a size of {shape}, whose other sizes hold no elements")
        shape[shape.index(-ONE)] = x.size // known
    return views.reshape(x, shape)


@translates("Flatten")
def _flatten(node: Node) -> Tensor:
    x = node[0]
    axis = x.rank if node.attribute("axis", 1) == x.rank else node.axis(1)
    return views.reshape(x, [product(x.shape[:axis]), product(x.shape[axis:])])


@translates("Squeeze")
def _squeeze(node: Node) -> Tensor:
    x, axes = node[0], node.integers("axes", 1)
    if axes is None:
        axes = [axis for axis, extent in enumerate(x.shape) if extent is ONE]
        for extent in x.shape:
            if extent.constant is None:
                assume_nonnegative(extent - 2, "")  # a size of 1 would change the rank
    axes = [normalize_axis(axis, x.rank) for axis in axes]
    for axis in axes:
        assume_equal(x.shape[axis], ONE, f"axis {axis} of {list(x.shape)} must have size 1")
    return views.reshape(x, [extent for axis, extent in enumerate(x.shape) if axis not in axes])


@translates("Unsqueeze")
def _unsqueeze(node: Node) -> Tensor:
    shape, axes = list(node[0].shape), node.integers("axes", 1) or []
    for axis in sorted([normalize_axis(axis, len(shape) + len(axes)) for axis in axes]):
        shape.insert(axis, ONE)
    return views.reshape(node[0], shape)


def _is_far(distance: int, length: Index) -> bool:
    """Whether `distance` is a huge number that passes the end of a dynamic axis."""
    if distance < _FAR_END or length.constant is not None:
        return False
    assume_nonnegative(distance - length if distance < 2**32 else ZERO, "")
    return True


def _slice_end(position: Index, length: Index, lowest: int, highest: Index) -> Index:
    if position.constant is not None and _is_far(abs(position.constant), length):
        return highest if position.constant > 0 else minimum(lowest, highest)
    return views.clamp_position(position, length, lowest, highest)


@translates("Slice")
def _slice(node: Node) -> Tensor:
    x, starts, ends = node[0], node.sizes("starts", 1), node.sizes("ends", 2)
    axes = node.integers("axes", 3) or list(range(len(starts)))
    steps = node.integers("steps", 4) or [1] * len(starts)
    if not len(starts) == len(ends) == len(axes) == len(steps) or 0 in steps:
        raise Error("starts, ends, axes and steps must have one length, and no step may be 0")
    for start, end, axis, step in zip(starts, ends, axes, steps, strict=True):
        axis = normalize_axis(axis, x.rank)
        length = x.shape[axis]
        highest = length if step > 0 else length - 1
        start, end = _slice_end(start, length, 0, highest), _slice_end(end, length, 0 if step > 0 else -1, highest)
        distance = end - start if step > 0 else start - end
        if _is_far(abs(step), length):
            distance, step = minimum(distance, 1), 1  # the step itself would overflow an index
        x = views.strided_slice(x, axis, start, maximum(ceil_divide(distance, abs(step)), 0), step)
    return x


@translates("Split")
def _split(node: Node) -> list[Tensor]:
    x, axis, count = node[0], node.axis(0), len(node.proto.output)
    length = x.shape[axis]
    if "split" in node.attributes or node.optional(1):
        lengths = node.sizes("split", 1)
    else:
        lengths = [ceil_divide(length, count)] * (count - 1)
        lengths.append(length - total(lengths))
    problem = f"cannot split a size of {length} into {lengths}"
    assume_equal(total(lengths), length, problem)
    for part in lengths:
        assume_nonnegative(part, problem)
    return [views.strided_slice(x, axis, total(lengths[:n]), part) for n, part in enumerate(lengths)]


@translates("Pad")
def _pad(node: Node) -> Tensor:
    node.choice("mode", "constant")
    x, amounts, value = node[0], node.sizes("pads", 1), node.optional(2)
    axes = [normalize_axis(axis, x.rank) for axis in node.integers("axes", 3) or range(x.rank)]
    if len(amounts) != 2 * len(axes):
        raise Error(f"there are {len(amounts)} pads for {len(axes)} axes; give two for each")
    if value is not None and (value.size is not ONE or value.dtype is not x.dtype):
        raise Error(f"the value is {value.dtype}{list(value.shape)}; it must be one {x.dtype}")
    before, after = (dict(zip(axes, half, strict=False)) for half in (amounts, amounts[len(axes) :]))
    fill = scalar.literal(node.attribute("value", 0), x.dtype) if value is None else value.read([ZERO] * value.rank)
    low, high = ([side.get(axis, ZERO) for axis in range(x.rank)] for side in (before, after))
    return views.pad(x, low, high, fill)


@translates(*_REDUCTIONS)
def _reduce(node: Node) -> Tensor:
    x, axes = node[0], node.integers("axes", 1)
    if not axes and node.attribute("noop_with_empty_axes", 0):
        return x
    reduced = {normalize_axis(axis, x.rank) for axis in axes or range(x.rank)}
    return reductions.reduce(_REDUCTIONS[node.proto.op_type], x, reduced, bool(node.attribute("keepdims", 1)))


@translates("ArgMax", "ArgMin")
def _position_of_extremum(node: Node) -> Tensor:
    combiner = "maximum" if node.proto.op_type == "ArgMax" else "minimum"
    keep_axis, last = bool(node.attribute("keepdims", 1)), bool(node.attribute("select_last_index", 0))
    return reductions.position_of_extremum(combiner, node[0], node.axis(0), keep_axis, last)


@translates("Softmax", "LogSoftmax")
def _softmax(node: Node) -> Tensor:
    axes = [node.axis(-1)] if node.opset >= 13 else range(node.axis(1), node[0].rank)
    return reductions.softmax(node[0], axes, logarithm=node.proto.op_type == "LogSoftmax")


@translates("LayerNormalization")
def _layer_normalization(node: Node) -> Sequence[Tensor]:
    axes = range(node.axis(-1), node[0].rank)
    result, *statistics = reductions.layer_norm(
        node[0], axes, node[1], node.optional(2), node.attribute("epsilon", 1e-5)
    )
    return [result, *(elementwise.cast(value, element_type(node.attribute("stash_type", 1))) for value in statistics)]


@translates("BatchNormalization")
def _batch_normalization(node: Node) -> Tensor:
    if node.attribute("training_mode", 0) or node[0].rank < 2:
        raise Error("only inference on an input with a channel axis is supported; export the model in evaluation mode")
    return reductions.batch_norm(node[0], node[1], node[2], node[3], node[4], node.attribute("epsilon", 1e-5))


@translates("Gemm")
def _gemm(node: Node) -> Tensor:
    if not node[0].rank == node[1].rank == 2:
        raise Error(f"the operands have ranks {node[0].rank} and {node[1].rank}; use matrices, or MatMul")
    left, right = (
        views.transpose(node[position], [1, 0] if node.attribute(name, 0) else [0, 1])
        for position, name in enumerate(["transA", "transB"])
    )
    alpha, beta = (node.attribute(name, 1.0) for name in ("alpha", "beta"))
    result = contractions.scale_and_add(contractions.matmul(left, right), alpha, node.optional(2), beta)
    return elementwise.cast(result, left.dtype)


def _windows(node: Node, taps: Sequence[Index]) -> list[Window]:
    rank, padding = len(taps), node.choice("auto_pad", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
    strides, dilations = (node.attribute(name, [1] * rank) for name in ("strides", "dilations"))
    pads = list(map(as_index, node.attribute("pads", [0] * 2 * rank)))
    if not node[0].rank - 2 == rank == len(strides) == len(dilations) == len(pads) / 2:
        raise Error(f"the input {list(node[0].shape)}, strides, dilations and pads must fit {rank} spatial axes")
    round_up = bool(node.attribute("ceil_mode", 0))
    windows = [
        Window(*fields, round_up) for fields in zip(taps, strides, dilations, pads[:rank], pads[rank:], strict=True)
    ]
    if padding.startswith("SAME"):
        lengths = node[0].shape[2:]
        return [w.padded_to_keep_size(n, padding == "SAME_UPPER") for w, n in zip(windows, lengths, strict=True)]
    return windows


@translates("Conv")
def _convolution(node: Node) -> Tensor:
    windows = _windows(node, node[1].shape[2:])
    return convolutions.convolution(node[0], node[1], node.optional(2), windows, node.attribute("group", 1))


@translates("MaxPool", "AveragePool")
def _pool(node: Node) -> Tensor:
    windows = _windows(node, list(map(as_index, node.attribute("kernel_shape"))))
    if node.proto.op_type == "MaxPool":
        return max_pool(node[0], windows)
    return average_pool(node[0], windows, bool(node.attribute("count_include_pad", 0)))
