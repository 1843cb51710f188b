"""Quotients rounded to whole numbers, and their remainders.

`owner` names the op in the error that an integer division by zero raises.
"""

import numpy as np

from tilewright.graph.ops.elementwise import divide, truncate, with_sign_of
from tilewright.graph.scalar import Scalar, apply, cast, select


def truncated_quotient(left: Scalar, right: Scalar, owner: str) -> Scalar:
    return truncate(left / right) if left.dtype.is_float else divide(left, right, owner)


def truncated_remainder(left: Scalar, right: Scalar, owner: str) -> Scalar:
    """Has the sign of `left`. It is exact for floats too, by long division."""
    if not left.dtype.is_float:
        return left - divide(left, right, owner) * right
    limits = np.finfo(left.dtype.numpy)
    rest, divisor = apply("abs", left), apply("abs", right)
    for shift in reversed(range(0, limits.maxexp - limits.minexp + limits.nmant, limits.nmant - 1)):
        multiple = divisor * 2.0 ** (shift // 3) * 2.0 ** (shift // 3) * 2.0 ** (shift - shift // 3 * 2)
        rest = select(
            apply("abs", rest) < multiple, rest, apply("fma", apply("round", rest / multiple), -multiple, rest)
        )
    return with_sign_of(select(rest < 0, rest + divisor, rest), left)


def _was_rounded_up(remainder: Scalar, right: Scalar) -> Scalar:
    return ~remainder.equals(0) & apply("xor", remainder < 0, right < 0)


def floor_remainder(left: Scalar, right: Scalar, owner: str) -> Scalar:
    """Has the sign of `right`."""
    remainder = truncated_remainder(left, right, owner)
    return select(_was_rounded_up(remainder, right), remainder + right, remainder)


def floor_quotient(left: Scalar, right: Scalar, owner: str) -> Scalar:
    """The floor of the exact quotient, which for floats is not always that of the rounded one."""
    remainder = truncated_remainder(left, right, owner)
    excess = cast(_was_rounded_up(remainder, right), left.dtype)
    if not left.dtype.is_float:
        return divide(left, right, owner) - excess
    return select(right.equals(0), left / right, apply("round", (left - remainder) / right - excess))
