"""Functions of floats that are built from the transcendental operations, without cancellation or early overflow."""

import math

from tilewright.graph.ops import elementwise
from tilewright.graph.ops.elementwise import has_sign_bit, with_sign_of
from tilewright.graph.scalar import Scalar, apply, select

_LARGE = 2.0**28  # beyond this, adding 1 to the square changes nothing


def log_one_plus(x: Scalar) -> Scalar:
    return select(x.equals(math.inf), x, elementwise.log_one_plus(x))


def binary_logarithm(x: Scalar) -> Scalar:
    """Exact for powers of two."""
    estimate = apply("log", x) / math.log(2)
    whole = apply("round", estimate)
    return select(apply("power", 2, whole).equals(x), whole, estimate)


def exp_minus_one(x: Scalar) -> Scalar:
    half = apply("tanh", x * 0.5)
    return select(apply("abs", x) < 1, half * 2 / (1 - half), apply("exp", x) - 1)


def exponential_linear(x: Scalar, alpha: Scalar, scale: Scalar, input_scale: Scalar) -> Scalar:
    return select(x > 0, x, exp_minus_one(x * input_scale) * alpha) * scale


def hyperbolic_cosine(x: Scalar) -> Scalar:
    root = apply("exp", apply("abs", x) * 0.5)
    return root * 0.5 * root + 0.5 / (root * root)


def hyperbolic_sine(x: Scalar) -> Scalar:
    return apply("tanh", x) * hyperbolic_cosine(x)


def inverse_hyperbolic_sine(x: Scalar) -> Scalar:
    size = apply("abs", x)
    moderate = log_one_plus(size + x * x / (apply("sqrt", x * x + 1) + 1))
    return with_sign_of(select(size > _LARGE, apply("log", size) + math.log(2), moderate), x)


def inverse_hyperbolic_cosine(x: Scalar) -> Scalar:
    moderate = log_one_plus(x - 1 + apply("sqrt", x - 1) * apply("sqrt", x + 1))
    return select(x > _LARGE, apply("log", x) + math.log(2), moderate)


def inverse_hyperbolic_tangent(x: Scalar) -> Scalar:
    return (log_one_plus(x) - log_one_plus(-x)) * 0.5


def angle(y: Scalar, x: Scalar) -> Scalar:
    """Of the point (x, y), from -pi to pi."""
    rise, run = apply("abs", y), apply("abs", x)
    acute = apply("atan", select(rise.equals(run), select(rise.equals(0), rise, 1), rise / run))
    return with_sign_of(select(has_sign_bit(x), math.pi - acute, acute), y)


def _other_leg(x: Scalar) -> Scalar:
    return apply("sqrt", (1 - x) * (x + 1))


def arc_sine(x: Scalar) -> Scalar:
    return apply("atan", x / _other_leg(x))


def arc_cosine(x: Scalar) -> Scalar:
    return angle(_other_leg(x), x)


def hypotenuse(x: Scalar, y: Scalar) -> Scalar:
    legs = apply("abs", x), apply("abs", y)
    long, short = apply("maximum", *legs), apply("minimum", *legs)
    ratio = select(long.equals(0), 0, short / long)
    is_infinite = legs[0].equals(math.inf) | legs[1].equals(math.inf)
    return select(is_infinite, math.inf, long * apply("sqrt", ratio * ratio + 1))
