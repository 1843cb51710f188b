"""Quotients rounded to whole numbers, and their remainders.

`owner` names the op in the error that an integer division by zero raises.
"""

import math

from tilewright.dtypes import DType
from tilewright.errors import Error
from tilewright.graph.ops.elementwise import divide, truncate, with_sign_of
from tilewright.graph.scalar import Scalar, apply, cast, select

_STEP_BITS = 28  # a quotient this long times a float32 is exact in float64
_FLOAT32_RANGE_BITS = 277


def truncated_quotient(left: Scalar, right: Scalar, owner: str) -> Scalar:
    return truncate(left / right) if left.dtype.is_float else divide(left, right, owner)


def truncated_remainder(left: Scalar, right: Scalar, owner: str) -> Scalar:
    """Has the sign of `left`. It is exact for floats too, by long division."""
    if not left.dtype.is_float:
        return left - divide(left, right, owner) * right
    if left.dtype is DType.FLOAT64:
        raise Error("a remainder of float64 is not supported; cast to float32 first")
    rest, divisor = (cast(apply("abs", x), DType.FLOAT64) for x in (left, right))
    for shift in reversed(range(0, _FLOAT32_RANGE_BITS, _STEP_BITS)):
        multiple = divisor * 2.0**shift
        rest = rest - apply("floor", rest / multiple) * multiple
    is_smaller = (apply("abs", left) < math.inf) & divisor.equals(math.inf)
    return select(is_smaller, left, with_sign_of(cast(rest, left.dtype), left))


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
