"""Quantised tensors, and products of them."""

from collections.abc import Sequence

import onnx

from tilewright.dtypes import DType
from tilewright.errors import Error
from tilewright.frontends.onnx.node import TRANSLATORS, Node, translates
from tilewright.frontends.onnx.operators.casts import convert, numbers, type_at
from tilewright.frontends.onnx.operators.layers import windows_of
from tilewright.frontends.onnx.values import Coded, any_type, element_type
from tilewright.graph.ir import Tensor
from tilewright.graph.ops import elementwise, quantization, views
from tilewright.graph.ops.contractions import matmul
from tilewright.graph.ops.convolutions import convolution
from tilewright.graph.ops.elementwise import arithmetic, cast
from tilewright.graph.ops.quantization import centered
from tilewright.graph.scalar import Scalar
from tilewright.indexing.expression import ONE


def _parameters(node: Node, x: Tensor) -> tuple[Tensor, Tensor | None]:
    """The scale and the zero, made to broadcast to `x`."""

    def spread(position: int) -> Tensor:
        axis, block = node.attribute("axis", 1), node.attribute("block_size", 0)
        return quantization.spread(numbers(node, position), x, axis, block)

    return spread(1), None if node.value(2) is None else spread(2)


@translates("QuantizeLinear", "com.microsoft.QuantizeLinear")
def _quantize(node: Node) -> Tensor | Coded:
    scale, zero = _parameters(node, node[0])
    to = type_at(node, 2) if zero else any_type(node.attribute("output_dtype", 0) or onnx.TensorProto.UINT8)
    dtype = element_type(code) if (code := node.attribute("precision", 0)) else scale.dtype
    dtype = dtype if dtype.is_float else DType.FLOAT64
    x = arithmetic(Scalar.__truediv__, cast(node[0], dtype), cast(scale, dtype))
    if isinstance(to, DType):
        return quantization.quantize(x, zero, to)
    if not to.is_float:
        return convert(node, quantization.round_into(x, zero, to.limits.min, to.limits.max), to)
    return convert(node, arithmetic(Scalar.__add__, x, cast(zero, dtype)) if zero else x, to)


@translates("DequantizeLinear", "com.microsoft.DequantizeLinear")
def _dequantize(node: Node) -> Tensor:
    scale, zero = _parameters(node, x := numbers(node, 0))
    dtype = element_type(code) if (code := node.attribute("output_dtype", 0)) else scale.dtype
    return quantization.dequantize(x, scale, zero, dtype)


@translates("DynamicQuantizeLinear")
def _quantize_by_range(node: Node) -> Sequence[Tensor]:
    elementwise.require_floats(node[0])
    return quantization.quantize_by_range(node[0])


def _per_row(parameter: Tensor | None) -> Tensor | None:
    """A vector that belongs to a left operand has one element for each row."""
    if parameter is None or parameter.rank != 1:
        return parameter
    return views.reshape(parameter, [] if parameter.size is ONE else [parameter.size, ONE])


def _require_bytes(left: Tensor, right: Tensor) -> None:
    if left.dtype.bytes != 1 or right.dtype.bytes != 1:
        raise Error(f"the operands are {left.dtype} and {right.dtype}; they must be int8 or uint8")


def integer_product(left: Tensor, left_zero: Tensor | None, right: Tensor, right_zero: Tensor | None) -> Tensor:
    _require_bytes(left, right)
    return matmul(centered(left, _per_row(left_zero), DType.INT32), centered(right, right_zero, DType.INT32))


def rescaled(totals: Tensor, left_scale: Tensor, right_scale: Tensor) -> Tensor:
    scales = arithmetic(Scalar.__mul__, _per_row(left_scale) or left_scale, right_scale)
    return quantization.dequantize(totals, scales, None, scales.dtype)


def _integer_convolution(node: Node, *positions: int) -> Tensor:
    """The positions of the input's zero, the weight, and its zero."""
    x, weight, groups = node[0], node.of_rank(positions[1], max(node[0].rank, 3)), node.attribute("group", 1)
    _require_bytes(x, weight)
    x, weight = (
        centered(y, zero and quantization.spread(zero, y, axis), DType.INT32)
        for y, zero, axis in zip((x, weight), map(node.optional, positions[::2]), (1, 0), strict=True)
    )
    return convolution(x, weight, None, windows_of(node, weight.shape[2:]), groups)


TRANSLATORS |= {
    "ConvInteger": lambda node: _integer_convolution(node, 2, 1, 3),
    "MatMulInteger": lambda node: integer_product(node[0], node.optional(2), node[1], node.optional(3)),
}


@translates("QLinearMatMul", "QLinearConv")
def _requantized(node: Node) -> Tensor:
    if node.op == "QLinearConv":
        totals = _integer_convolution(node, 2, 3, 5)
        if node.optional(8):
            totals = arithmetic(Scalar.__add__, totals, quantization.spread(node[8], totals, 1))
        scales = [quantization.spread(node[position], totals, 1) for position in (1, 4, 6)]
    else:
        totals = integer_product(node[0], node[2], node[3], node[5])
        scales = [_per_row(node[1]) or node[1], node[4], _per_row(node[6]) or node[6]]
    wide = (cast(x, DType.FLOAT32) for x in (totals, *scales))
    scaled = arithmetic(lambda total, left, right, own: total * (left * right / own), *wide)
    return quantization.quantize(scaled, _per_row(node[7]), node[7].dtype)
