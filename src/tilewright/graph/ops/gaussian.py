"""The error function's relatives, with a small relative error far into the tails."""

import functools
import math

from tilewright.graph.ops.elementwise import with_sign_of
from tilewright.graph.ops.polynomials import fitted
from tilewright.graph.ops.special import log_one_plus
from tilewright.graph.scalar import Scalar, apply, select

_ROOT_PI = math.sqrt(math.pi)


def _scaled_tail(x: float) -> float:
    """`exp(x * x) * erfc(x)`, by Laplace's continued fraction where that converges quickly."""
    if x < 1:
        return math.exp(x * x) * math.erfc(x)
    return 1 / (_ROOT_PI * functools.reduce(lambda rest, k: x + k / 2 / rest, range(400, 0, -1), x))


_tail_fit = fitted(lambda t: _scaled_tail(3 / t - 3) * (3 / t - 2.5), 0, 1)


def _positive_scaled_tail(x: Scalar) -> Scalar:
    return _tail_fit(3 / (x + 3)) / (x + 0.5)


def _exp_of_square(x: Scalar, sign: int) -> Scalar:
    """The square's rounding error would be a large relative one in the result."""
    x = apply("minimum", apply("abs", x), 30)
    return apply("exp", x * x * sign) * (apply("fma", x, x, -(x * x)) * sign + 1)


def complementary_error(x: Scalar) -> Scalar:
    tail = _exp_of_square(x, -1) * _positive_scaled_tail(apply("abs", x))
    return select(x < 0, 2 - tail, select(x.equals(0), 1, tail))


def scaled_complementary_error(x: Scalar) -> Scalar:
    """`exp(x * x) * erfc(x)`."""
    tail = _positive_scaled_tail(apply("abs", x))
    return select(x < 0, _exp_of_square(x, 1) * 2 - tail, tail)


def log_normal_distribution(x: Scalar) -> Scalar:
    """The logarithm of the probability that a standard normal number is below `x`."""
    scaled = _positive_scaled_tail(apply("abs", x) * math.sqrt(0.5)) * 0.5
    above = _exp_of_square(x * math.sqrt(0.5), -1) * scaled
    return select(x < 0, apply("log", scaled) - x * 0.5 * x, log_one_plus(-above))


def _root_over_depth(depth: float) -> float:
    """Of the `x` with `erfc(x) = exp(-depth ** 2)`, by Newton's method on the logarithms."""
    x = depth
    for _ in range(12):
        x += (math.log(tail := _scaled_tail(x)) + (depth - x) * (depth + x)) * tail * _ROOT_PI / 2
    return x / depth


def _root_over_value(value: float) -> float:
    """Of the `x` with `erf(x) = value`."""
    x = value
    for _ in range(8):
        x -= (math.erf(x) - value) * math.exp(x * x) * _ROOT_PI / 2
    return x / value


_central_fit = fitted(lambda square: _root_over_value(math.sqrt(square)), 0, 0.5)
_outer_fit = fitted(lambda logarithm: _root_over_depth(math.exp(logarithm / 2)), 0, math.log(746))


def _inverse_error(value: Scalar, complement: Scalar) -> Scalar:
    """`complement` is `1 - abs(value)`, which a caller may know more exactly."""
    logarithm = -apply("log", complement)
    outer = select(complement.equals(0), math.inf, apply("sqrt", logarithm) * _outer_fit(apply("log", logarithm)))
    return select(value * value < 0.5, value * _central_fit(value * value), with_sign_of(outer, value))


def inverse_error(x: Scalar) -> Scalar:
    return _inverse_error(x, 1 - apply("abs", x))


def normal_quantile(probability: Scalar) -> Scalar:
    return _inverse_error(probability * 2 - 1, apply("minimum", probability, 1 - probability) * 2) * math.sqrt(2)
