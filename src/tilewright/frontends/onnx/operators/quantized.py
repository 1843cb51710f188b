"""Quantised tensors, and products of them."""

from collections.abc import Sequence

import onnx

from tilewright.dtypes import DType
from tilewright.errors import Error
from tilewright.frontends.onnx.node import Node, translates
from tilewright.frontends.onnx.operators.casts import convert, numbers, type_at
from tilewright.frontends.onnx.operators.layers import windows_of
from tilewright.frontends.onnx.values import Coded, any_type, element_type
from tilewright.graph.ir import Tensor
from tilewright.graph.ops import convolutions, elementwise, quantization, views
from tilewright.graph.ops.elementwise import arithmetic, cast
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


def per_row(parameter: Tensor | None) -> Tensor | None:
    """A vector that belongs to a left operand has one element for each row."""
    if parameter is None or parameter.rank != 1:
        return parameter
    return views.reshape(parameter, [] if parameter.size is ONE else [parameter.size, ONE])


def integer_product(left: Tensor, left_zero: Tensor | None, right: Tensor, right_zero: Tensor | None) -> Tensor:
    if left.dtype.bytes != 1 or right.dtype.bytes != 1:
        raise Error(f"the operands are {left.dtype} and {right.dtype}; they must be int8 or uint8")
    return quantization.exact_matmul(
        quantization.centered(left, per_row(left_zero)), quantization.centered(right, right_zero)
    )


@translates("MatMulInteger")
def _integer_matmul(node: Node) -> Tensor:
    return integer_product(node[0], node.optional(2), node[1], node.optional(3))


def _integer_convolution(node: Node, weight: Tensor, zeros: Sequence[Tensor | None], bias: Tensor | None) -> Tensor:
    x, centered = (
        cast(quantization.centered(y, zero and quantization.spread(zero, y, axis)), DType.INT32)
        for y, zero, axis in zip((node[0], weight), zeros, (1, 0), strict=True)
    )
    return convolutions.convolution(x, centered, bias, windows_of(node, weight.shape[2:]), node.attribute("group", 1))


@translates("ConvInteger")
def _convolve_integers(node: Node) -> Tensor:
    return _integer_convolution(node, node[1], [node.optional(2), node.optional(3)], None)


@translates("QLinearMatMul", "QLinearConv")
def _requantized(node: Node) -> Tensor:
    if node.op == "QLinearConv":
        totals = _integer_convolution(node, node[3], [node[2], node[5]], node.optional(8))
        scales = [quantization.spread(node[position], totals, 1) for position in (1, 4, 6)]
    else:
        totals = integer_product(node[0], node[2], node[3], node[5])
        scales = [per_row(node[1]) or node[1], node[4], per_row(node[6]) or node[6]]
    wide = (cast(x, DType.FLOAT32) for x in (totals, *scales))
    scaled = arithmetic(lambda total, left, right, own: total * (left * right / own), *wide)
    return quantization.quantize(scaled, per_row(node[7]), node[7].dtype)
