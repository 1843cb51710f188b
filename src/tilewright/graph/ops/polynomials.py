"""Polynomials, and smooth functions as polynomials. Coefficients are worked out on first use, so none is written."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from tilewright.graph.scalar import Scalar, apply, literal

Function = Callable[[Scalar], Scalar]

_NODES = 96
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
