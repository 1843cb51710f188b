"""Functions of how a float is written."""

import math

import numpy as np

from tilewright.dtypes import DType
from tilewright.graph.ops.elementwise import has_sign_bit, is_nan, widen
from tilewright.graph.scalar import Scalar, apply, bitcast, cast, select


def _bits(x: Scalar) -> Scalar:
    return bitcast(x, DType(f"int{8 * x.dtype.bytes}"))


def next_after(x: Scalar, goal: Scalar) -> Scalar:
    """The neighbour in the type that `x` is stored in."""
    value, target = widen(x), widen(goal)
    start = select(value.equals(0), apply("and", _bits(goal), -(1 << 8 * x.dtype.bytes - 1)), _bits(x))
    grows = value.equals(0) | apply("xor", target > value, has_sign_bit(value))
    moved = bitcast(select(grows, start + 1, start - 1), x.dtype)
    return select(is_nan(value), x, select(is_nan(target) | value.equals(target), goal, moved))


def _is_ordinary(x: Scalar) -> Scalar:
    return (apply("abs", x) > 0) & (apply("abs", x) < math.inf)


def fraction_and_exponent(x: Scalar) -> tuple[Scalar, Scalar]:
    """`x == fraction * 2**exponent`, with a fraction from a half to 1 in size. Other values are their own fraction."""
    limits = np.finfo(x.dtype.numpy)
    is_subnormal = apply("abs", x) < float(limits.tiny)
    normal = select(is_subnormal, x * 2.0**limits.nmant, x)
    exponent = apply("shift_right", _bits(apply("abs", normal)), limits.nmant) + limits.minexp
    fraction = bitcast(_bits(normal) - apply("shift_left", exponent, limits.nmant), x.dtype)
    exponent = cast(select(is_subnormal, exponent - limits.nmant, exponent), DType.INT32)
    return select(_is_ordinary(x), fraction, x), select(_is_ordinary(x), exponent, 0)
