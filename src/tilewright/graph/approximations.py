"""Cheaper forms of float32 expressions, for a GPU that will round their values to 16 bits.

They use its one-instruction exponential and reciprocal, only where no subtraction follows that would magnify the error.
"""

import functools
import math

import numpy as np

from tilewright.dtypes import DType
from tilewright.graph import scalar
from tilewright.graph.scalar import Apply, Contract, Literal, Scalar, apply, select

LOG2_E = math.log2(math.e)
_ERFC_RANGE, _ERFC_DEGREE = 3.5, 6


def roughly(root: Scalar) -> Scalar:
    return scalar.rewrite(scalar.rewrite(root, _special_functions), _plain_arithmetic)


def _plus_one(node: Scalar, operation: str) -> Scalar | None:
    """The `x` of `operation(x) + 1`."""
    if isinstance(node, Apply) and node.operation == "add":
        for function, other in node.operands, node.operands[::-1]:
            if (
                isinstance(function, Apply)
                and function.operation == operation
                and other is scalar.literal(1, node.dtype)
            ):
                return function.operands[0]
    return None


def _special_functions(node: Scalar) -> Scalar:
    if not isinstance(node, Apply) or node.dtype is not DType.FLOAT32:
        return node
    if x := _plus_one(node, "erf"):
        tail = _erfc(apply("abs", x))
        return select(x < 0, tail, 2 - tail)
    if x := _plus_one(node, "tanh"):
        return apply("rough_reciprocal", apply("exp", x * -2) + 1) * 2
    if node.operation == "divide" and _plus_one(node.operands[1], "exp"):
        return node.operands[0] * apply("rough_reciprocal", node.operands[1])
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
def _erfc_coefficients() -> list[float]:
    """Of log2(erfc(x)) / x, the highest first. That one is negative, so the result falls to zero past the range."""
    nodes = _ERFC_RANGE * (np.polynomial.chebyshev.chebpts1(200) + 1) / 2
    values = np.array(list(map(math.erfc, nodes)))
    return list(map(float, np.polyfit(nodes, np.log2(values) / nodes, _ERFC_DEGREE, w=nodes * values**0.125)))


def _erfc(x: Scalar) -> Scalar:
    first, *others = _erfc_coefficients()
    factor: Scalar = scalar.literal(first, x.dtype)
    for coefficient in others:
        factor = apply("fma", factor, x, coefficient)
    return apply("rough_exp2", factor * x)
