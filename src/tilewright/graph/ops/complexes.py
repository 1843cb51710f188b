"""Complex numbers, as pairs of reals. No later stage knows of them.

A `Number` holds the parts of one element, and `Parts` those of a whole tensor: one part if it is real, else two.
Addition, multiplication, division and conjugation take either kind, so an algorithm is written once for both.
"""

import math
from collections.abc import Callable, Iterable, Sequence

from tilewright.graph.ir import Structured, Tensor, compute, new_loops, positions
from tilewright.graph.ops import elementwise, special
from tilewright.graph.ops.elementwise import is_nan, widen, with_sign_of
from tilewright.graph.ops.views import At
from tilewright.graph.scalar import Scalar, apply, literal, select, within
from tilewright.indexing.expression import ONE, ZERO, Index
from tilewright.indexing.maps import Bound

Number = tuple[Scalar, ...]
Parts = tuple[Tensor, ...]


def compute_parts(shape: Sequence[Index], element: Callable[[At], Iterable[Scalar]]) -> Parts:
    """Like `compute`, for elements of several parts."""
    axes = new_loops(shape)
    return tuple(Structured(axes, part) for part in element(positions(axes)))


def split_parts(pairs: Tensor) -> Parts:
    """The last axis holds the parts, as it does in memory."""
    return compute_parts(pairs.shape[:-1], lambda at: (pairs.read([*at, part]) for part in (ZERO, ONE)))


def join_parts(x: Parts) -> Tensor:
    return compute(
        [*x[0].shape, 2], lambda at: select(within([Bound(at[-1], ONE)]), *(part.read(at[:-1]) for part in x))
    )


def with_parts(x: Parts, count: int) -> Parts:
    """Drops the imaginary part, or adds one of zeros."""
    return (*x, compute(x[0].shape, lambda _: literal(0, x[0].dtype)))[:count]


def read(x: Parts, at: Sequence[Index]) -> Number:
    return tuple(widen(part.read(at)) for part in x)


def bilinear(product: Callable[[Tensor, Tensor], Tensor], left: Parts, right: Parts) -> Parts:
    """Extends a product of real tensors, such as a convolution. One side may be real."""
    products = [product(x, y) for x in left for y in right]
    if len(products) < 4:
        return tuple(products)
    real = elementwise.arithmetic(Scalar.__sub__, products[0], products[3])
    return real, elementwise.arithmetic(Scalar.__add__, products[1], products[2])


def choose(condition: Scalar, chosen: Number, otherwise: Number) -> Number:
    return tuple(select(condition, x, y) for x, y in zip(chosen, otherwise, strict=True))


def subtract(z: Number, w: Number) -> Number:
    return tuple(map(Scalar.__sub__, z, w))


def conjugate(z: Number) -> Number:
    return z[0], *(-part for part in z[1:])


def multiply(z: Number, w: Number) -> Number:
    if len(w) == 1:
        return tuple(part * w[0] for part in z)
    return z[0] * w[0] - z[1] * w[1], z[0] * w[1] + z[1] * w[0]


def divide(z: Number, w: Number) -> Number:
    """Smith's method, which squares nothing and so does not overflow early."""
    if len(w) == 1:
        return tuple(part / w[0] for part in z)
    is_steep = apply("abs", w[0]) < apply("abs", w[1])
    (a, b), (c, d) = (choose(is_steep, (y, -x), (x, y)) for x, y in (z, w))
    ratio = select(d.equals(0) | apply("abs", c).equals(math.inf), 0, d / c)
    return divide((a + b * ratio, b - a * ratio), (c + d * ratio,))


def _real(value: float, like: Number) -> Number:
    return literal(value, like[0].dtype), literal(0, like[0].dtype)


def reciprocal(z: Number) -> Number:
    return divide(_real(1, z), z)


def is_zero(z: Number) -> Scalar:
    return z[0].equals(0) & z[1].equals(0)


def compare(relation: Callable[[Scalar, Scalar], Scalar], z: Number, w: Number) -> Scalar:
    """By the real parts, unless those are equal."""
    return select(z[0].equals(w[0]), relation(z[1], w[1]), relation(z[0], w[0]))


def maximum(z: Number, w: Number) -> Number:
    return choose(compare(Scalar.__lt__, z, w) | is_nan(w[0]), w, z)


def minimum(z: Number, w: Number) -> Number:
    return choose(compare(Scalar.__gt__, z, w) | is_nan(w[0]), w, z)


def magnitude(z: Number) -> Number:
    return (special.hypotenuse(*z),)


def sign(z: Number) -> Number:
    return choose(is_zero(z), z, divide(z, magnitude(z)))


def _scaled(factor: Scalar, by: Scalar) -> Scalar:
    """A zero stays one even if `by` has overflowed."""
    return select(factor.equals(0), factor, factor * by)


def exp(z: Number) -> Number:
    root = apply("exp", z[0] * 0.5)  # the whole may overflow where its product with a sine does not
    return tuple(_scaled(_scaled(apply(name, z[1]), root), root) for name in ("cos", "sin"))


def exp_minus_one(z: Number) -> Number:
    half_sine = apply("sin", z[1] * 0.5)
    return special.exp_minus_one(z[0]) * apply("cos", z[1]) - half_sine * half_sine * 2, exp(z)[1]


def _log_of_magnitude(x: Scalar, x_less_one: Scalar, y: Scalar) -> Scalar:
    excess = x_less_one * (x + 1) + y * y
    return select(
        apply("abs", excess) < 0.5, special.log_one_plus(excess) * 0.5, apply("log", special.hypotenuse(x, y))
    )


def log(z: Number) -> Number:
    return _log_of_magnitude(z[0], z[0] - 1, z[1]), special.angle(z[1], z[0])


def log_one_plus(z: Number) -> Number:
    return _log_of_magnitude(z[0] + 1, *z), special.angle(z[1], z[0] + 1)


def sqrt(z: Number) -> Number:
    x, y = z
    large = apply("sqrt", apply("abs", x) * 0.5 + special.hypotenuse(x * 0.5, y * 0.5))
    small = select(large.equals(0), 0, apply("abs", y) / (large * 2))
    small = select(apply("abs", y).equals(math.inf), math.inf, small)
    return select(x < 0, small, large), with_sign_of(select(x < 0, large, small), y)


def power(z: Number, w: Number) -> Number:
    result = choose(is_zero(z) & (w[0] > 0), _real(0, z), exp(multiply(w, log(z))))
    return choose(is_zero(w), _real(1, z), result)


def sigmoid(z: Number) -> Number:
    real, imaginary = exp((-z[0], -z[1]))
    return reciprocal((real + 1, imaginary))


def sine(z: Number) -> Number:
    x, y = z
    return _scaled(apply("sin", x), special.hyperbolic_cosine(y)), apply("cos", x) * special.hyperbolic_sine(y)


def cosine(z: Number) -> Number:
    x, y = z
    return apply("cos", x) * special.hyperbolic_cosine(y), -_scaled(apply("sin", x), special.hyperbolic_sine(y))


def tanh(z: Number) -> Number:
    """Both sides of the quotient are divided by the square of cosh(x), which would overflow."""
    slope, secant = apply("tanh", z[0]), 1 / special.hyperbolic_cosine(z[0])
    run, rise = (apply(name, z[1]) * secant for name in ("cos", "sin"))
    return divide((slope, run * rise), (slope * slope + run * run,))


def tangent(z: Number) -> Number:
    real, imaginary = tanh((-z[1], z[0]))
    return imaginary, -real
