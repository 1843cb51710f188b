"""Conversions, and the ops that take the types that kernels do not compute in."""

import math

from tilewright.dtypes import DType
from tilewright.errors import Error
from tilewright.frontends.onnx.node import TRANSLATORS, Node, translates
from tilewright.frontends.onnx.values import Coded, any_type
from tilewright.graph import scalar
from tilewright.graph.ir import Tensor
from tilewright.graph.ops import codes, elementwise
from tilewright.graph.ops.codes import Format
from tilewright.graph.ops.elementwise import arithmetic, cast, pointwise, widen
from tilewright.graph.scalar import apply, select


def numbers(node: Node, position: int) -> Tensor:
    """An input, in a type that kernels compute in."""
    return codes.decode(*value) if isinstance(value := node.value(position), Coded) else node[position]


def type_at(node: Node, position: int) -> DType | Format:
    return value.form if isinstance(value := node.value(position), Coded) else node[position].dtype


def convert(node: Node, x: Tensor, to: DType | Format) -> Tensor | Coded:
    if isinstance(to, DType):
        return cast(x, to)
    if not to.is_float:
        return Coded(pointwise(lambda value: codes.encode_integer(widen(value), to), x), to)
    saturates, rounding = bool(node.attribute("saturate", 1)), node.choice("round_mode", "up", "down", "nearest")
    if node.opset < 24 and to.name.endswith("uz") and x.dtype.is_float:  # then, infinity did not saturate in these
        x = arithmetic(lambda value: select(apply("abs", value).equals(math.inf), math.nan, value), x)
    return Coded(pointwise(lambda value: codes.encode_float(value, to, saturates, rounding), x), to)


TRANSLATORS |= {
    "Cast": lambda node: convert(node, numbers(node, 0), any_type(node.attribute("to"))),
    "CastLike": lambda node: convert(node, numbers(node, 0), type_at(node, 1)),
    "IsNaN": lambda node: arithmetic(elementwise.is_nan, numbers(node, 0)),
}


@translates("IsInf")
def _is_infinite(node: Node) -> Tensor:
    elementwise.require_floats(x := numbers(node, 0))
    high, low = (math.inf if node.attribute(f"detect_{sign}", 1) else math.nan for sign in ("positive", "negative"))
    return arithmetic(lambda value: value.equals(high) | value.equals(-low), x)


@translates("BitCast")
def _reinterpret(node: Node) -> Tensor | Coded:
    def bits(dtype: DType | Format) -> int:
        return 8 * dtype.bytes if isinstance(dtype, DType) else int(dtype.limits.bits)

    source, to = type_at(node, 0), any_type(node.attribute("to"))
    if bits(source) != bits(to):
        raise Error(f"{source} and {to} differ in width; use Cast")
    x = value.codes if isinstance(value := node.value(0), Coded) else node[0]
    stored = DType.UINT8 if isinstance(to, Format) else to
    if stored.bytes > 1:
        return pointwise(lambda value: scalar.bitcast(value, stored), x)
    return Coded(cast(x, stored), to) if isinstance(to, Format) else cast(x, stored)
