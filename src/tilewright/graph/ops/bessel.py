"""Bessel functions of orders 0 and 1: power series near zero, and elsewhere fits to their integrals."""

import functools
import math

import numpy as np

from tilewright.graph.ops.elementwise import in_float64
from tilewright.graph.ops.polynomials import Function, fitted, polynomial
from tilewright.graph.scalar import Scalar, apply, select

_NEAR = 2
_TERMS = range(14)


@functools.cache
def _growing_fit(order: int) -> Function:
    """Of `exp(-x) * I(x) * (x + 1) ** (order + 0.5) / x ** order`, in `8 / (x + 8)`."""
    angles = (np.arange(4096) + 0.5) * (math.pi / 4096)

    def value(t: float) -> float:
        mean = np.mean(np.exp(-2 * (8 / t - 8) * np.sin(angles / 2) ** 2) * np.sin(angles) ** (2 * order))
        return float(mean * (8 / t - 7) ** (order + 0.5))

    return fitted(value, 0, 1)


def scaled_modified_first_kind(order: int, x: Scalar) -> Scalar:
    """`exp(-abs(x)) * I(x)`."""
    size = apply("abs", x)
    value = _growing_fit(order)(8 / (size + 8)) / apply("sqrt", size + 1)
    return value * select(size.equals(math.inf), 1, x / (size + 1)) if order else select(x.equals(0), 1, value)


def modified_first_kind(order: int, x: Scalar) -> Scalar:
    root = apply("exp", apply("abs", x) * 0.5)
    return scaled_modified_first_kind(order, x) * root * root


@functools.cache
def _amplitude_fit(order: int, direction: complex, part: str) -> Function:
    """Of a part of `sqrt(2 * z / pi) * exp(z) * K(z)`, where `z = direction * x`, in `1 / x`."""
    roots = (np.arange(128) + 0.5) / 16

    def value(inverse: float) -> float:
        factors = (1 + roots**2 * inverse / (2 * direction)) ** (order - 0.5)
        total = np.sum(np.exp(-(roots**2)) * roots ** (2 * order) * factors)
        return float(getattr(total, part)) / (8 * math.gamma(order + 0.5))

    return fitted(value, 0, 1 / _NEAR)


def _series(order: int, x: Scalar, sign: int) -> tuple[Scalar, Scalar]:
    """J or I by the `sign`, and the logarithmic series of its partner of the second kind."""
    plain = [sign**k / (math.factorial(k) * math.factorial(k + order)) for k in _TERMS]
    digammas = [sum(1 / n for n in range(1, k + 1)) - np.euler_gamma for k in range(len(plain) + 1)]
    weighted = [plain[k] * (digammas[k] + digammas[k + order]) / 2 for k in _TERMS]
    first, second = (polynomial(coefficients, x * x * 0.25) for coefficients in (plain, weighted))
    second = (apply("log", x) - math.log(2)) * first - second
    return (first * x * 0.5, second * x * 0.5 + sign / x) if order else (first, second)


def _waves(order: int, x: Scalar) -> tuple[Scalar, Scalar]:
    """J and Y far from zero. The phase is added after the sine and cosine, as it would be rounded away before."""
    real, imaginary = (_amplitude_fit(order, -1j, part)(1 / x) for part in ("real", "imag"))
    cosine, sine = apply("cos", x) + apply("sin", x), apply("sin", x) - apply("cos", x)
    cosine, sine = (sine, -cosine) if order else (cosine, sine)
    scale = 1 / (apply("sqrt", x) * math.sqrt(math.pi))
    return (real * cosine - imaginary * sine) * scale, (real * sine + imaginary * cosine) * scale


@in_float64
def first_kind(order: int, x: Scalar) -> Scalar:
    size = apply("abs", x)
    value = select(size < _NEAR, _series(order, size, -1)[0], _waves(order, size)[0])
    return select(x < 0, -value, value) if order else value


@in_float64
def second_kind(order: int, x: Scalar) -> Scalar:
    near = select(x.equals(0), -math.inf, _series(order, x, -1)[1] * (2 / math.pi))
    return select(x < _NEAR, near, _waves(order, x)[1])


@in_float64
def modified_second_kind(order: int, x: Scalar, scaled: bool = False) -> Scalar:
    """K, or if `scaled` then `exp(x) * K(x)`."""
    series = _series(order, x, 1)[1]
    near = select(x.equals(0), math.inf, series if order else -series)
    far = _amplitude_fit(order, 1, "real")(1 / x) * apply("sqrt", math.pi / 2 / x)
    if scaled:
        return select(x < _NEAR, near * apply("exp", x), far)
    return select(x < _NEAR, near, far * apply("exp", -x))


def spherical_first_kind(x: Scalar) -> Scalar:
    """Of order 0."""
    return select(x.equals(0), 1, select(apply("abs", x).equals(math.inf), 0, apply("sin", x) / x))
