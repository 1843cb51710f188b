"""The gamma function's relatives. Each steps its argument up until an asymptotic series holds, in float64."""

import functools
import math
from fractions import Fraction

from tilewright.dtypes import DType
from tilewright.graph import scalar
from tilewright.graph.ir import Tensor, new_loops
from tilewright.graph.ops.elementwise import in_float64, is_nan, log_one_plus, pointwise
from tilewright.graph.ops.polynomials import polynomial
from tilewright.graph.ops.reductions import reduce_over
from tilewright.graph.ops.special import exp_minus_one
from tilewright.graph.scalar import Scalar, apply, select

_STEPS = 7
_ORDERS = range(2, 22, 2)
_NODES, _NODES_PER_UNIT, _FIRST_NODE = 128, 16, -3.5


@functools.cache
def _bernoulli(n: int) -> Fraction:
    return -sum((math.comb(n + 1, k) * _bernoulli(k) for k in range(n)), Fraction()) / (n + 1) if n else Fraction(1)


def _is_whole(x: Scalar) -> Scalar:
    return apply("floor", x).equals(x)


def _angle(x: Scalar) -> Scalar:
    """`pi * x`, less whole half turns."""
    return (x - apply("round", x)) * math.pi


def _stirling_rest(x: Scalar) -> Scalar:
    """`log_gamma(x) - x * (log(x) - 1)`, for large `x`."""
    tail = polynomial([float(_bernoulli(n) / (n * (n - 1))) for n in _ORDERS], 1 / (x * x)) / x
    return tail + (math.log(math.tau) - apply("log", x)) * 0.5


@in_float64
def log_gamma(x: Scalar) -> Scalar:
    """Of the absolute value."""
    positive = select(x < 0, 1 - x, x)
    is_small = positive < _STEPS
    large = select(is_small, positive + _STEPS, positive)
    skipped = select(is_small, functools.reduce(Scalar.__mul__, (positive + k for k in range(_STEPS))), 1)
    stirling = large * (apply("log", large) - 1) + _stirling_rest(large)
    value = select(positive.equals(1) | positive.equals(2), 0, stirling - apply("log", apply("abs", skipped)))
    reflected = math.log(math.pi) - apply("log", apply("abs", apply("sin", _angle(x)))) - value
    return select(x.equals(math.inf) | (x < 0) & _is_whole(x), math.inf, select(x < 0, reflected, value))


@in_float64
def digamma(x: Scalar) -> Scalar:
    positive = select(x < 0, 1 - x, x)
    large = positive + _STEPS
    tail = polynomial([0, *(float(_bernoulli(n) / n) for n in _ORDERS)], 1 / (large * large))
    value = apply("log", large) - 0.5 / large - tail - 1 / positive
    value = functools.reduce(Scalar.__sub__, (1 / (positive + k) for k in range(1, _STEPS)), value)
    reflected = value - apply("cos", _angle(x)) / apply("sin", _angle(x)) * math.pi
    return select(x < 0, select(_is_whole(x), math.nan, reflected), value)


def _zeta_of_positive(power: Scalar, start: Scalar) -> Scalar:
    """By the Euler-Maclaurin formula."""
    *terms, last = (apply("exp", apply("log", start + k) * -power) for k in range(_STEPS + 1))
    large = start + _STEPS
    total, derivative = functools.reduce(Scalar.__add__, terms) + last * 0.5, last * power / large
    for n in _ORDERS:
        total = total + derivative * float(_bernoulli(n) / math.factorial(n))
        derivative = derivative * ((power + (n - 1)) * (power + n) / (large * large))
    return total + apply("exp", apply("log", large) * (1 - power)) / (power - 1)


@in_float64
def zeta(power: Scalar, start: Scalar) -> Scalar:
    """Hurwitz's: the sum of `(start + k) ** -power`. Its terms below zero are a difference of two such sums."""
    first = select(start < 0, start - apply("floor", start), start)
    below = _zeta_of_positive(power, apply("ceil", start) - start) - _zeta_of_positive(power, 1 - start)
    below = select(_is_whole(power), select(_is_whole(power * 0.5), below, -below), math.nan)
    value = _zeta_of_positive(power, first) + select(start < 0, below, 0)
    value = select(power.equals(math.inf) & (start > 0), apply("power", start, -power), value)
    has_pole = power.equals(1) | ~(start > 0) & _is_whole(start)
    return select(power < 1, math.nan, select(has_pole, math.inf, value))


def polygamma(order: int, x: Scalar) -> Scalar:
    @in_float64
    def derivative(x: Scalar) -> Scalar:
        factorial = math.prod(map(float, range(1, order + 1)))
        return zeta(scalar.literal(order + 1, x.dtype), x) * (factorial if order % 2 else -factorial)

    return derivative(x) if order else digamma(x)


def _log_of_change(a: Scalar, x: Scalar, step: Scalar, distance: Scalar) -> Scalar:
    """Of `t**a * exp(-t)`, as `t` goes from `x` to `x * exp(step)`, which is `x + distance`."""
    curvature = polynomial([0, 0, *(1 / math.factorial(n) for n in range(2, 12))], step)
    return select(apply("abs", step) < 0.1, (a - x) * step - x * curvature, a * step - distance)


def incomplete_gamma(shapes: Tensor, limits: Tensor, upper: bool) -> Tensor:
    """The share of the gamma integral below each limit, or above it.

    The side without the peak is integrated over `u = abs(log(t / limit))`, by double-exponential quadrature, so the
    work is the same for any arguments.
    """
    loops = new_loops([_NODES])
    node = scalar.cast(scalar.index_value(loops[0]), DType.FLOAT64) / _NODES_PER_UNIT + _FIRST_NODE

    def goes_up(a: Scalar, x: Scalar) -> Scalar:
        return x > apply("maximum", a, 1)

    def integral(*operands: Scalar) -> Scalar:
        a, x = (scalar.cast(operand, DType.FLOAT64) for operand in operands)
        decay = apply("maximum", select(goes_up(a, x), x - a, a - x), 0) + apply("minimum", a, apply("sqrt", a))
        u = apply("exp", node - apply("exp", -node)) / decay
        step = select(goes_up(a, x), u, -u)
        density = apply("exp", _log_of_change(a, x, step, x * exp_minus_one(step)))
        return reduce_over("add", loops, density * u * (apply("exp", -node) + 1) / _NODES_PER_UNIT)

    @in_float64
    def share(a: Scalar, x: Scalar, total: Scalar) -> Scalar:
        step = select(apply("abs", x - a) < a * 0.5, log_one_plus((x - a) / a), apply("log", x) - apply("log", a))
        peak = select(a < _STEPS, a * (apply("log", a) - 1) - log_gamma(a), -_stirling_rest(a))
        tail = apply("minimum", apply("exp", peak + _log_of_change(a, a, step, x - a)) * total, 1)
        is_all, is_none = a.equals(0) | x.equals(math.inf), x.equals(0) | a.equals(math.inf)
        is_upper = is_all | goes_up(a, x)
        tail = select(is_all | is_none, 0, tail)
        has_no_value = (a < 0) | (x < 0) | is_all & is_none | is_nan(a + x)
        return select(has_no_value, math.nan, select(is_upper if upper else ~is_upper, tail, 1 - tail))

    return pointwise(share, shapes, limits, pointwise(integral, shapes, limits))
