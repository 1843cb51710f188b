"""Polynomials, and smooth functions as polynomials. Coefficients are worked out on first use, so none is written."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from tilewright.dtypes import DType
from tilewright.graph.ops.elementwise import in_float64
from tilewright.graph.scalar import Scalar, apply, cast, check, literal, select

Function = Callable[[Scalar], Scalar]

_NODES = 96
_DEGREE_BITS = 24
_NOISE = 1e-15  # of a function that was evaluated in float64


def polynomial(coefficients: Sequence[float], x: Scalar) -> Scalar:
    """The constant comes first."""
    result: Scalar = literal(coefficients[-1], x.dtype)
    for coefficient in coefficients[-2::-1]:
        result = apply("fma", result, x, coefficient)
    return result


def fitted(function: Callable[[float], float], low: float, high: float) -> Function:
    """A Chebyshev series over that range, with as many terms as the argument's type can tell apart."""

    @functools.cache
    def coefficients() -> list[float]:
        series = np.polynomial.Chebyshev.interpolate(np.vectorize(function), _NODES - 1, (low, high))
        return [float(x) for x in series.coef]

    def evaluate(x: Scalar) -> Scalar:
        terms = coefficients()
        negligible = max(float(np.finfo(x.dtype.numpy).eps) / 4, _NOISE) * max(map(abs, terms))
        count = next(n for n in range(2, _NODES) if abs(terms[n]) + abs(terms[n + 1]) < 2 * negligible)
        centered = (x - (low + high) / 2) * (2 / (high - low))
        last: Scalar = literal(terms[count - 1], x.dtype)
        previous: Scalar = literal(0, x.dtype)
        for n in reversed(range(count - 1)):  # Clenshaw's recurrence
            last, previous = apply("fma", centered * 2 if n else centered, last, terms[n] - previous), last
        return last

    return evaluate


@in_float64
def chebyshev(kind: int, x: Scalar, degree: Scalar, shifted: bool, owner: str) -> Scalar:
    """Of the first to fourth `kind`, or zero for a negative degree. Each bit of the degree doubles the one reached."""
    x, count = x * 2 - 1 if shifted else x, cast(degree, DType.INT64)
    is_allowed = check(count < 1 << _DEGREE_BITS, f"{owner}: the degree must be below {1 << _DEGREE_BITS}")
    last: Scalar = literal(1, x.dtype)  # of the second kind
    previous: Scalar = literal(0, x.dtype)
    for bit in reversed(range(_DEGREE_BITS)):
        is_clear, even = apply("and", count, 1 << bit).equals(0), (last - previous) * (last + previous)
        below, above = previous * (last - x * previous) * 2, last * (x * last - previous) * 2
        last, previous = select(is_clear, even, above), select(is_clear, below, even)
    value = last - [x * previous, literal(0, x.dtype), previous, -previous][kind - 1]
    return select(is_allowed & (degree > -1), select(count.equals(0), 1, value), 0)
