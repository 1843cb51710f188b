"""Transcendental functions of float32, from operations that every target has.

Each is a polynomial over a reduced range. The coefficients are least-squares fits at Chebyshev nodes, made on first
use, so the only constants here are the ranges and the degrees.
"""

import functools
import math
from collections.abc import Callable

import numpy as np

from tilewright.dtypes import DType
from tilewright.graph import scalar
from tilewright.graph.scalar import Apply, Scalar, ScalarLike, apply, bitcast, select

_LN2 = math.log(2)
_LN2_HIGH = 355 / 512  # few bits, so that its product with an exponent is exact
_ROUNDER = 1.5 * 2**23  # adding this leaves the nearest integer in the low bits
_MANTISSA_BITS, _BIAS = 23, 127
_EXP_RANGE = 104  # beyond this, exp is zero or infinite
_PIECE_BITS, _PIECES = 29, 7  # such a piece times a float32 is exact in float64


def _fitted(function: Callable[[float], float], low: float, high: float, degree: int) -> Callable[[Scalar], Scalar]:
    @functools.cache
    def coefficients() -> list[float]:
        nodes = low + (high - low) * (np.polynomial.chebyshev.chebpts1(200) + 1) / 2
        return [
            float(x) for x in np.polynomial.Polynomial.fit(nodes, list(map(function, nodes)), degree).convert().coef
        ]

    def evaluate(x: Scalar) -> Scalar:
        result: Scalar = scalar.literal(coefficients()[-1], x.dtype)
        for coefficient in coefficients()[-2::-1]:
            result = _fma(result, x, coefficient)
        return result

    return evaluate


_exp_tail = _fitted(lambda r: (math.expm1(r) - r) / r**2, -_LN2 / 2, _LN2 / 2, 4)
_log_tail = _fitted(lambda f: (math.log1p(f) - f) / f**2, math.sqrt(0.5) - 1, math.sqrt(2) - 1, 9)
_atanh_tail = _fitted(lambda s: (math.atanh(math.sqrt(s)) / math.sqrt(s) - 1) / s, 0, 0.172**2, 3)
_tanh_tail = _fitted(lambda s: (math.tanh(math.sqrt(s)) / math.sqrt(s) - 1) / s, 0, 0.625**2, 4)
_erf_tail = _fitted(lambda s: math.erf(math.sqrt(s)) / math.sqrt(s) - 1, 0, 1, 6)
_log_erfc = _fitted(lambda x: math.log(math.erfc(x + 1)), 0, 3, 8)
_sine_tail = _fitted(lambda s: (math.sin(math.sqrt(s)) / math.sqrt(s) - 1) / s, 0, (math.pi / 2) ** 2, 4)
_atan_tail = _fitted(lambda s: (math.atan(math.sqrt(s)) / math.sqrt(s) - 1) / s, 0, 1, 9)


def _fma(left: ScalarLike, right: ScalarLike, addend: ScalarLike) -> Scalar:
    return apply("fma", left, right, addend)


def _power_of_two(exponent: Scalar) -> Scalar:
    return bitcast(apply("shift_left", exponent + _BIAS, _MANTISSA_BITS), DType.FLOAT32)


def _with_sign_of(magnitude: Scalar, x: Scalar) -> Scalar:
    sign = apply("and", bitcast(x, DType.INT32), -(2**31))
    return bitcast(bitcast(magnitude, DType.INT32) | sign, DType.FLOAT32)


def _exp_parts(x: Scalar, correction: Scalar | None = None) -> tuple[Scalar, Scalar]:
    """A factor near 1 and an integer exponent of 2. `correction` is what rounding took from `x`."""
    shifted = _fma(x, 1 / _LN2, _ROUNDER)
    whole = shifted - _ROUNDER
    rest = _fma(whole, _LN2_HIGH - _LN2, _fma(whole, -_LN2_HIGH, x))
    rest = rest if correction is None else rest + correction
    exponent = bitcast(shifted, DType.INT32) - bitcast(scalar.literal(_ROUNDER, x.dtype), DType.INT32)
    return _fma(_exp_tail(rest), rest * rest, rest) + 1, exponent


def _moderate_exp(x: Scalar) -> Scalar:
    """For arguments whose result is a normal number."""
    factor, exponent = _exp_parts(x)
    return factor * _power_of_two(exponent)


def _at_most(x: Scalar, limit: float) -> Scalar:
    return select(x > limit, limit, x)  # NaN stays


def _exp(x: Scalar, correction: Scalar | None = None) -> Scalar:
    # Results that round to zero are chosen, not computed: a CPU is slow to underflow, and masked scores all do.
    vanishes = x < -_EXP_RANGE
    factor, exponent = _exp_parts(select(vanishes, 0, _at_most(x, 89)), correction)
    half = apply("shift_right", exponent, 1)  # two steps reach subnormals and infinity
    return select(vanishes, 0, factor * _power_of_two(half) * _power_of_two(exponent - half))


def _log_parts(x: Scalar) -> tuple[Scalar, Scalar]:
    """A fraction near 0 and a whole number, with `x == (1 + fraction) * 2**whole`."""
    is_subnormal = x < 2.0**-126
    bits = bitcast(select(is_subnormal, x * 2.0**_MANTISSA_BITS, x), DType.INT32)
    exponent = apply(
        "shift_right", bits - bitcast(scalar.literal(math.sqrt(0.5), x.dtype), DType.INT32), _MANTISSA_BITS
    )
    fraction = bitcast(bits - apply("shift_left", exponent, _MANTISSA_BITS), x.dtype) - 1
    return fraction, scalar.cast(select(is_subnormal, exponent - _MANTISSA_BITS, exponent), x.dtype)


def _unless_special(logarithm: Scalar, x: Scalar) -> Scalar:
    special = select(x.equals(0), -math.inf, select(x < 0, math.nan, x))
    return select((x > 0) & (x < math.inf), logarithm, special)


def _log(x: Scalar) -> Scalar:
    fraction, whole = _log_parts(x)
    small = _fma(_log_tail(fraction), fraction * fraction, whole * (_LN2 - _LN2_HIGH)) + fraction
    return _unless_special(_fma(whole, _LN2_HIGH, small), x)


def _precise_log(x: Scalar) -> tuple[Scalar, Scalar]:
    """The logarithm and its rounding error, by `log(1 + f) = 2 * atanh(f / (2 + f))`."""
    fraction, whole = _log_parts(x)
    inverse = 1 / (fraction + 2)
    ratio = fraction * inverse
    ratio_error, square = _fma(-ratio, fraction, _fma(ratio, -2, fraction)) * inverse, ratio * ratio
    tail = _fma(_fma(_atanh_tail(square), ratio, ratio_error), square, ratio_error)
    large = _fma(whole, _LN2_HIGH, ratio * 2)
    small = _fma(tail, 2, _fma(whole, _LN2 - _LN2_HIGH, _fma(whole, _LN2_HIGH, -large) + ratio * 2))
    return _unless_special(large + small, x), large - (large + small) + small


def _tanh(x: Scalar) -> Scalar:
    magnitude, square = apply("abs", x), x * x
    large = 1 - 2 / (_moderate_exp(_at_most(magnitude, 10) * 2) + 1)
    return _with_sign_of(select(magnitude < 0.625, _fma(_tanh_tail(square) * square, magnitude, magnitude), large), x)


def _erf(x: Scalar) -> Scalar:
    magnitude = apply("abs", x)
    large = 1 - _moderate_exp(_log_erfc(_at_most(magnitude, 4) - 1))
    return _with_sign_of(select(magnitude < 1, _fma(_erf_tail(x * x), magnitude, magnitude), large), x)


def _power(base: Scalar, exponent: Scalar) -> Scalar:
    magnitude = apply("abs", base)
    is_one = exponent.equals(0) | magnitude.equals(1) & exponent.equals(exponent) | base.equals(1)
    # An error in the product is a relative one in the result, so float32 alone would be off by up to 100 ulps.
    logarithm, error = _precise_log(magnitude)
    product = exponent * logarithm
    correction = _fma(exponent, error, _fma(exponent, logarithm, -product))
    result = select(is_one, 1, _exp(product, select(apply("abs", product) < _EXP_RANGE, correction, 0)))
    is_whole = apply("floor", exponent).equals(exponent)
    is_odd = is_whole & ~apply("floor", exponent * 0.5).equals(exponent * 0.5)
    has_no_value = (base < 0) & (base > -math.inf) & ~is_whole
    return select(has_no_value, math.nan, select(is_odd, _with_sign_of(result, base), result))


@functools.cache
def _inverse_pi_pieces() -> list[float]:
    """Numbers of few bits whose sum is 1 / pi, from Machin's formula in integers."""
    bits = _PIECE_BITS * _PIECES
    one = 1 << (2 * bits)

    def arc_cotangent(n: int) -> int:
        return sum((-1 if k % 2 else 1) * (one // (n ** (2 * k + 1) * (2 * k + 1))) for k in range(bits))

    digits = (one << bits) // (16 * arc_cotangent(5) - 4 * arc_cotangent(239))
    shifts = reversed(range(0, bits, _PIECE_BITS))
    return [math.ldexp((digits >> shift) % (1 << _PIECE_BITS), shift - bits) for shift in shifts]


def _sine(x: Scalar, lead_in_turns: float = 0) -> Scalar:
    """Whole turns drop out of each exact partial product, so the largest arguments are as accurate as small ones."""
    products = (scalar.cast(x, DType.FLOAT64) * (piece / 2) for piece in _inverse_pi_pieces())
    turns = functools.reduce(Scalar.__add__, (part - apply("round", part) for part in products)) + lead_in_turns
    half_turns = apply("round", turns * 2) * 0.5
    angle = scalar.cast((turns - half_turns) * math.tau, x.dtype)
    angle = select(apply("floor", half_turns).equals(half_turns), angle, -angle)
    value = _fma(_sine_tail(angle * angle) * (angle * angle), angle, angle)
    value = apply("maximum", apply("minimum", value, 1), -1)
    return value if lead_in_turns else select(x.equals(0), x, value)


def _atan(x: Scalar) -> Scalar:
    magnitude = apply("abs", x)
    ratio = select(magnitude > 1, 1 / magnitude, magnitude)
    acute = _fma(_atan_tail(ratio * ratio) * (ratio * ratio), ratio, ratio)
    return _with_sign_of(select(magnitude > 1, math.pi / 2 - acute, acute), x)


_EXPANSIONS: dict[str, Callable[..., Scalar]] = {
    "atan": _atan,
    "cos": functools.partial(_sine, lead_in_turns=0.25),
    "erf": _erf,
    "exp": _exp,
    "log": _log,
    "power": _power,
    "sin": _sine,
    "tanh": _tanh,
}


def expand_functions(root: Scalar) -> Scalar:
    def expand(node: Scalar) -> Scalar:
        return (
            _EXPANSIONS[node.operation](*node.operands)
            if isinstance(node, Apply) and node.operation in _EXPANSIONS
            else node
        )

    return scalar.rewrite(root, expand)
