"""Cheaper forms of float32 expressions, most of them for a GPU that will round their values to 16 bits.

They use its one-instruction exponential and reciprocal, only where no subtraction follows that would magnify the error.
"""

import functools
import math

import numpy as np

from tilewright.dtypes import DType
from tilewright.graph import scalar
from tilewright.graph.scalar import Apply, Contract, Literal, Scalar, apply

LOG2_E = math.log2(math.e)
_ERFC_RANGE = 3.5
_ONE = scalar.literal(1, DType.FLOAT32)


def roughly(root: Scalar) -> Scalar:
    return nearly(scalar.rewrite(root, _special_functions))


def nearly(root: Scalar) -> Scalar:
    """Only the forms that are right to a few ulps of float32."""
    return scalar.rewrite(root, _plain_arithmetic)


def with_short_gates(root: Scalar) -> Scalar:
    """GELU adds 1 to `erf` or `tanh`, which rounds away the digits near 0 that make those two costly."""

    def rule(node: Scalar) -> Scalar:
        if node.dtype is DType.FLOAT32 and (x := _plus_one(node, "erf")):
            x, scale = _unscaled(_plain_arithmetic(x) if isinstance(x, Apply) and x.operation == "divide" else x)
            tail = _erfc_of_magnitude(x, scale, degree=7, emphasis=1)
            return scalar.select(x < 0, tail, 2 - tail)
        if node.dtype is DType.FLOAT32 and (x := _plus_one(node, "tanh")):
            return 2 / (apply("rough_exp2", x * (-2 * LOG2_E)) + 1)
        return node

    return scalar.rewrite(root, rule)


def _plus_one(node: Scalar, operation: str) -> Scalar | None:
    """The `x` of `operation(x) + 1`."""
    if isinstance(node, Apply) and node.operation == "add":
        for function, other in node.operands, node.operands[::-1]:
            if isinstance(function, Apply) and function.operation == operation and other is _ONE:
                return function.operands[0]
    return None


def _is_never_subnormal(node: Scalar) -> bool:
    """Such as a variance plus its epsilon."""
    is_sum = isinstance(node, Apply) and node.operation == "add"
    return is_sum and any(isinstance(x, Literal) and abs(x.value) > 2.0**-70 for x in node.children)


def _special_functions(node: Scalar) -> Scalar:
    match node:
        case Apply("cast", DType.BFLOAT16, (Apply("tanh", DType.FLOAT32, (argument,)),)):
            return scalar.cast(apply("rough_tanh", argument), node.dtype)
        case Apply("multiply", DType.FLOAT32, (factor, Apply("add", _, (Apply("bitcast") as erf, one)))) if one is _ONE:
            return apply("fma", factor, erf, factor)
        case Apply("divide", DType.FLOAT32, (dividend, divisor)) if _plus_one(divisor, "exp"):
            return dividend * apply("rough_reciprocal", divisor)
        case Apply("divide", DType.FLOAT32, (dividend, Apply("sqrt", _, (square,)))) if _is_never_subnormal(square):
            return dividend * apply("rough_reciprocal_root", square)
    if node.dtype is DType.FLOAT32 and (x := _plus_one(node, "erf")):
        return _erf(x) + 1
    if node.dtype is DType.FLOAT32 and (x := _plus_one(node, "tanh")):
        return apply("rough_reciprocal", apply("exp", x * -2) + 1) * 2
    return node


def _plain_arithmetic(node: Scalar) -> Scalar:
    if not isinstance(node, Apply) or node.dtype is not DType.FLOAT32:
        return node
    match node.operation, node.operands:
        case "exp", (Apply("subtract", _, (Apply("multiply", _, (Contract() as x, Literal() as scale)), offset)),):
            # Only for a bare product: a mask near the largest float must cancel before it is scaled.
            return apply("rough_exp2", apply("fma", x, scale * LOG2_E, offset * -LOG2_E))
        case "exp", (Apply("multiply", _, (x, Literal() as scale)),):
            return apply("rough_exp2", x * (scale * LOG2_E))
        case "exp", (x,):
            return apply("rough_exp2", x * LOG2_E)
        case "divide", (x, Literal() as divisor) if 2.0**-100 < abs(divisor.value) < 2.0**100:
            return x * (1 / divisor)
        case "multiply", (Literal() as one, x) if one.value == 1:
            return x
        case "add", (Apply("multiply", _, factors), addend):
            return apply("fma", *factors, addend)
    return node


@functools.cache
def _erfc_coefficients(degree: int, emphasis: float) -> list[float]:
    """Of log2(erfc(x)) / x, the highest first. That one must be negative, for the result to vanish past the range.

    An `emphasis` of 1 makes the absolute error even, and one of 0 the relative.
    """
    nodes = _ERFC_RANGE * (np.polynomial.chebyshev.chebpts1(200) + 1) / 2
    values = np.array(list(map(math.erfc, nodes)))
    return list(map(float, np.polyfit(nodes, np.log2(values) / nodes, degree, w=nodes * values**emphasis)))


def _unscaled(x: Scalar) -> tuple[Scalar, float]:
    """Without a moderate factor, which coefficients can take in."""
    match x:
        case Apply("multiply", _, (other, Literal() as scale)) if 0.1 < scale.value < 10:
            return other, float(scale.value)
    return x, 1.0


def _erfc_of_magnitude(x: Scalar, scale: float, degree: int, emphasis: float) -> Scalar:
    first, *others = (c * scale ** (degree + 1 - n) for n, c in enumerate(_erfc_coefficients(degree, emphasis)))
    factor: Scalar = scalar.literal(first, x.dtype)
    for coefficient in others:
        factor = apply("fma", factor, apply("abs", x), coefficient)
    return apply("rough_exp2", factor * apply("abs", x))


def _erf(x: Scalar) -> Scalar:
    """Right to 8e-5, and to 3e-4 of its distance from 1 or -1."""
    x, scale = _unscaled(x)
    magnitude = scalar.bitcast(1 - _erfc_of_magnitude(x, scale, degree=4, emphasis=0.125), DType.INT32)
    return scalar.bitcast(magnitude | apply("and", scalar.bitcast(x, DType.INT32), -(2**31)), x.dtype)
