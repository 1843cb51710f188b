"""Signs, roots, roundings and quotients that have a value for every argument, and so never end a call."""

import math

from tilewright.graph.ops import division
from tilewright.graph.ops.elementwise import truncate, with_sign_of
from tilewright.graph.scalar import Scalar, apply, select


def sign(x: Scalar) -> Scalar:
    """Zeros and NaN stay as they are."""
    return select(x > 0, 1, select(x < 0, -1, x))


def round_away(x: Scalar) -> Scalar:
    """To the nearest whole number, with ties away from zero."""
    return select(apply("abs", x - truncate(x)) < 0.5, truncate(x), truncate(x) + sign(x))


def cube_root(x: Scalar) -> Scalar:
    """A step of Newton's method makes up for the rounding of the exponent."""
    size = apply("abs", x)
    root = apply("power", size, 1 / 3)
    return select((size > 0) & (size < math.inf), with_sign_of(root + (size / (root * root) - root) / 3, x), x)


def total_quotient(left: Scalar, right: Scalar) -> Scalar:
    """An integer division by zero gives all ones."""
    if left.dtype.is_float:
        return left / right
    return select(right.equals(0), -1, left / select(right.equals(0), 1, right))


def total_remainder(left: Scalar, right: Scalar) -> Scalar:
    """That of an integer division by zero is `left`."""
    if left.dtype.is_float:
        return division.truncated_remainder(left, right, "")
    return left - total_quotient(left, right) * right
