"""Activation functions with parameters. All pass NaN on."""

from tilewright.graph.ops import special
from tilewright.graph.ops.elementwise import relu
from tilewright.graph.scalar import Scalar, ScalarLike, apply, literal, select


def clamp(x: Scalar, lowest: ScalarLike, highest: ScalarLike) -> Scalar:
    return apply("minimum", apply("maximum", x, lowest), highest)


def leaky_relu(x: Scalar, slope: ScalarLike) -> Scalar:
    return select(x < 0, x * slope, x)


def thresholded_relu(x: Scalar, threshold: float) -> Scalar:
    return select(apply("less_equal", x, threshold), 0, x)


def hard_sigmoid(x: Scalar, slope: float, shift: float) -> Scalar:
    return clamp(x * slope + shift, 0, 1)


def exponential_linear(x: Scalar, alpha: float, scale: float = 1) -> Scalar:
    return special.exponential_linear(x, *(literal(value, x.dtype) for value in (alpha, scale, 1)))


def softplus(x: Scalar) -> Scalar:
    return relu(x) + special.log_one_plus(apply("exp", -apply("abs", x)))


def softsign(x: Scalar) -> Scalar:
    return x / (apply("abs", x) + 1)
