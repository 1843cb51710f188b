"""Transcendental functions of float32 and float64, from operations that every target has.

Each is a polynomial over a reduced range: a Taylor series for float64, and for float32 a shorter least-squares fit to
that series. The coefficients are made on first use, so the only constants here are the ranges and the degrees.
"""

import functools
import math
from collections.abc import Callable, Mapping
from decimal import Decimal
from typing import NamedTuple

import numpy as np

from tilewright.dtypes import DType
from tilewright.graph import scalar
from tilewright.graph.approximations import with_short_gates
from tilewright.graph.ops.gaussian import complementary_error
from tilewright.graph.ops.polynomials import Function, polynomial
from tilewright.graph.scalar import Apply, Scalar, ScalarLike, apply, bitcast, select
from tilewright.targets import Target

_LN2 = math.log(2)


class _Format(NamedTuple):
    integer: DType
    mantissa_bits: int
    bias: int
    vanishing: int  # exp is zero below minus this
    overflowing: int  # and infinite above this
    ln2: tuple[float, float]  # the first has few bits, so that its product with an exponent is exact


def _split_ln2(bits: int) -> tuple[float, float]:
    high = round(_LN2 * 2**bits) / 2**bits
    return high, float(Decimal(2).ln() - Decimal(high))


_FORMATS = {
    DType.FLOAT32: _Format(DType.INT32, 23, 127, 104, 89, _split_ln2(9)),
    DType.FLOAT64: _Format(DType.INT64, 52, 1023, 746, 710, _split_ln2(40)),
}


def _fit(function: Callable[[float], float], low: float, high: float, degree: int) -> Function:
    @functools.cache
    def coefficients() -> list[float]:
        nodes = low + (high - low) * (np.polynomial.chebyshev.chebpts1(200) + 1) / 2
        return [
            float(x) for x in np.polynomial.Polynomial.fit(nodes, list(map(function, nodes)), degree).convert().coef
        ]

    return lambda x: polynomial(coefficients(), x)


def _series(coefficient: Callable[[int], float], terms: int, low: float, high: float, degree: int) -> Function:
    """`terms` of the series serve float64 over that range, and a fit of `degree` serves float32."""
    coefficients = list(map(coefficient, range(terms)))
    short = _fit(lambda x: sum(c * x**n for n, c in enumerate(coefficients)), low, high, degree)
    return lambda x: short(x) if x.dtype is DType.FLOAT32 else polynomial(coefficients, x)


@functools.cache
def _tanh_coefficient(n: int) -> float:
    """Of `x ** (2 * n + 1)`, since the derivative is one less the square."""
    return -sum(_tanh_coefficient(k) * _tanh_coefficient(n - 1 - k) for k in range(n)) / (2 * n + 1) if n else 1.0


def _erf_coefficient(n: int) -> float:
    return 2 / math.sqrt(math.pi) * (-1 if n % 2 else 1) / (math.factorial(n) * (2 * n + 1)) - (n == 0)


# What is left of each function without its leading terms. Those of odd functions take the square of the argument.
_exp_tail = _series(lambda n: 1 / math.factorial(n + 2), 12, -_LN2 / 2, _LN2 / 2, 4)
_exp2_tail = _fit(lambda x: (2**x - 1) / x, -0.5, 0.5, 4)
_atanh_tail = _series(lambda n: 1 / (2 * n + 3), 11, 0, 0.172**2, 3)
_tanh_tail = _series(lambda n: _tanh_coefficient(n + 1), 20, 0, 0.625**2, 4)
_erf_tail = _series(_erf_coefficient, 18, 0, 1, 6)
_sine_tail = _series(lambda n: (-1) ** (n + 1) / math.factorial(2 * n + 3), 10, 0, (math.pi / 2) ** 2, 4)
_atan_tail = _series(lambda n: (-1) ** (n + 1) / (2 * n + 3), 20, 0, math.tan(math.pi / 8) ** 2, 4)
_log_tail = _fit(lambda f: (math.log1p(f) - f) / f**2, math.sqrt(0.5) - 1, math.sqrt(2) - 1, 9)
_log_erfc = _fit(lambda x: math.log(math.erfc(x + 1)), 0, 3, 8)


def _fma(left: ScalarLike, right: ScalarLike, addend: ScalarLike) -> Scalar:
    return apply("fma", left, right, addend)


def _bits(x: Scalar) -> Scalar:
    return bitcast(x, _FORMATS[x.dtype].integer)


def _power_of_two(exponent: Scalar, dtype: DType) -> Scalar:
    return bitcast(apply("shift_left", exponent + _FORMATS[dtype].bias, _FORMATS[dtype].mantissa_bits), dtype)


def _with_sign_of(magnitude: Scalar, x: Scalar) -> Scalar:
    return bitcast(_bits(magnitude) | _bits(x) & _bits(scalar.literal(-0.0, x.dtype)), x.dtype)


def _rounder(dtype: DType) -> Scalar:
    """Adding it leaves the nearest integer in the low bits."""
    return scalar.literal(1.5 * 2 ** _FORMATS[dtype].mantissa_bits, dtype)


def _exp_parts(x: Scalar, correction: Scalar | None = None) -> tuple[Scalar, Scalar]:
    """A factor near 1 and an integer exponent of 2. `correction` is what rounding took from `x`."""
    (high, low), rounder = _FORMATS[x.dtype].ln2, _rounder(x.dtype)
    shifted = _fma(x, 1 / _LN2, rounder)
    whole = shifted - rounder
    rest = _fma(whole, -low, _fma(whole, -high, x))
    rest = rest if correction is None else rest + correction
    return _fma(_exp_tail(rest), rest * rest, rest) + 1, _bits(shifted) - _bits(rounder)


def _moderate_exp(x: Scalar) -> Scalar:
    """For arguments whose result is a normal number."""
    factor, exponent = _exp_parts(x)
    return factor * _power_of_two(exponent, x.dtype)


def _at_most(x: Scalar, limit: float) -> Scalar:
    return select(x > limit, limit, x)  # NaN stays


def _scaled(x: Scalar, exponent: Scalar) -> Scalar:
    half = apply("shift_right", exponent, 1)  # two steps reach subnormals and infinity
    return x * _power_of_two(half, x.dtype) * _power_of_two(exponent - half, x.dtype)


def _scaled_at_once(x: Scalar, exponent: Scalar) -> Scalar:
    return Apply("ldexp", x.dtype, (x, exponent)) if x.dtype is DType.FLOAT32 else _scaled(x, exponent)


def _exp(x: Scalar, correction: Scalar | None = None, scaled: Callable[[Scalar, Scalar], Scalar] = _scaled) -> Scalar:
    # Results that round to zero are chosen, not computed: a CPU is slow to underflow, and masked scores all do.
    vanishes = x < -_FORMATS[x.dtype].vanishing
    factor, exponent = _exp_parts(select(vanishes, 0, _at_most(x, _FORMATS[x.dtype].overflowing)), correction)
    return select(vanishes, 0, scaled(factor, exponent))


def _rough_exp2(x: Scalar) -> Scalar:
    """The least exponent has the bits of zero and the greatest those of infinity, so neither needs a test."""
    bias, rounder = _FORMATS[x.dtype].bias, _rounder(x.dtype)
    x = _at_most(select(x < -bias, -bias, x), bias + 1)
    shifted = x + (rounder + bias)
    rest = x - (shifted - (rounder + bias))
    power = bitcast(apply("shift_left", _bits(shifted), _FORMATS[x.dtype].mantissa_bits), x.dtype)
    return _fma(_exp2_tail(rest), rest, 1) * power


def _log_parts(x: Scalar) -> tuple[Scalar, Scalar]:
    """A fraction near 0 and a whole number, with `x == (1 + fraction) * 2**whole`."""
    digits = _FORMATS[x.dtype].mantissa_bits
    is_subnormal = x < 2.0 ** (1 - _FORMATS[x.dtype].bias)
    bits = _bits(select(is_subnormal, x * 2.0**digits, x))
    exponent = apply("shift_right", bits - _bits(scalar.literal(math.sqrt(0.5), x.dtype)), digits)
    fraction = bitcast(bits - apply("shift_left", exponent, digits), x.dtype) - 1
    return fraction, scalar.cast(select(is_subnormal, exponent - digits, exponent), x.dtype)


def _unless_special(logarithm: Scalar, x: Scalar) -> Scalar:
    special = select(x.equals(0), -math.inf, select(x < 0, math.nan, x))
    return select((x > 0) & (x < math.inf), logarithm, special)


def _log(x: Scalar) -> Scalar:
    if x.dtype is DType.FLOAT64:
        return _precise_log(x)[0]
    (fraction, whole), (high, low) = _log_parts(x), _FORMATS[x.dtype].ln2
    small = _fma(_log_tail(fraction), fraction * fraction, whole * low) + fraction
    return _unless_special(_fma(whole, high, small), x)


def _precise_log(x: Scalar) -> tuple[Scalar, Scalar]:
    """The logarithm and its rounding error, by `log(1 + f) = 2 * atanh(f / (2 + f))`."""
    (fraction, whole), (high, low) = _log_parts(x), _FORMATS[x.dtype].ln2
    inverse = 1 / (fraction + 2)
    ratio = fraction * inverse
    ratio_error, square = _fma(-ratio, fraction, _fma(ratio, -2, fraction)) * inverse, ratio * ratio
    tail = _fma(_fma(_atanh_tail(square), ratio, ratio_error), square, ratio_error)
    large = _fma(whole, high, ratio * 2)
    small = _fma(tail, 2, _fma(whole, low, _fma(whole, high, -large) + ratio * 2))
    return _unless_special(large + small, x), large - (large + small) + small


def _odd(tail: Function, x: Scalar) -> Scalar:
    return _fma(tail(x * x) * (x * x), x, x)


def _tanh(x: Scalar) -> Scalar:
    magnitude = apply("abs", x)
    large = 1 - 2 / (_moderate_exp(_at_most(magnitude, 20) * 2) + 1)
    return _with_sign_of(select(magnitude < 0.625, _odd(_tanh_tail, magnitude), large), x)


def _erf(x: Scalar) -> Scalar:
    magnitude = apply("abs", x)
    if x.dtype is DType.FLOAT64:
        complement = _expanded(complementary_error(magnitude), _EXPANSIONS)
    else:
        complement = _moderate_exp(_log_erfc(_at_most(magnitude, 4) - 1))
    return _with_sign_of(select(magnitude < 1, _fma(_erf_tail(x * x), magnitude, magnitude), 1 - complement), x)


def _power(base: Scalar, exponent: Scalar) -> Scalar:
    magnitude = apply("abs", base)
    is_one = exponent.equals(0) | magnitude.equals(1) & exponent.equals(exponent) | base.equals(1)
    # An error in the product is a relative one in the result, which would be off by up to 100 ulps.
    logarithm, error = _precise_log(magnitude)
    product = exponent * logarithm
    correction = _fma(exponent, error, _fma(exponent, logarithm, -product))
    is_in_range = apply("abs", product) < _FORMATS[base.dtype].vanishing
    result = select(is_one, 1, _exp(product, select(is_in_range, correction, 0)))
    is_whole = apply("floor", exponent).equals(exponent)
    is_odd = is_whole & ~apply("floor", exponent * 0.5).equals(exponent * 0.5)
    has_no_value = (base < 0) & (base > -math.inf) & ~is_whole
    return select(has_no_value, math.nan, select(is_odd, _with_sign_of(result, base), result))


@functools.cache
def _inverse_tau_digits(digit_bits: int, count: int) -> list[int]:
    """Of 1 / (2 * pi) in the base `2 ** digit_bits`, from Machin's formula in integers."""
    bits = digit_bits * count
    one = 1 << (2 * bits)

    def arc_cotangent(n: int) -> int:
        return sum((-1 if k % 2 else 1) * (one // (n ** (2 * k + 1) * (2 * k + 1))) for k in range(bits // 2))

    digits = (one << bits) // (32 * arc_cotangent(5) - 8 * arc_cotangent(239))
    return [(digits >> shift) % (1 << digit_bits) for shift in reversed(range(0, bits, digit_bits))]


def _fraction(x: Scalar) -> Scalar:
    return x - apply("round", x)


def _turns_of_float32(x: Scalar) -> tuple[Scalar, ScalarLike]:
    """A digit of 29 bits times a float32 is exact in float64."""
    digits = enumerate(_inverse_tau_digits(29, 7), 1)
    products = (scalar.cast(x, DType.FLOAT64) * math.ldexp(digit, -29 * place) for place, digit in digits)
    return functools.reduce(Scalar.__add__, map(_fraction, products)), 0


def _turns_of_float64(x: Scalar) -> tuple[Scalar, ScalarLike]:
    """With the sum's rounding error. Leading digits give a large argument whole turns, so a window slides past them."""
    digits = _inverse_tau_digits(53, 23)
    window: list[Scalar] = [scalar.literal(digit, x.dtype) for digit in digits[:5]]
    scale: Scalar = scalar.literal(1, x.dtype)
    for skipped in range(1, 19):
        is_large = apply("abs", x) > 2.0 ** (53 * (skipped + 1))
        window = [select(is_large, digit, old) for digit, old in zip(digits[skipped:], window, strict=False)]
        scale = select(is_large, 2.0 ** (-53 * skipped), scale)
    turns = error = x - x
    for place, digit in enumerate(window, 1):
        scaled = x * scale * 2.0 ** (-53 * place)
        for part in map(_fraction, (scaled * digit, _fma(scaled, digit, -(scaled * digit)))):
            added = turns + part - turns
            turns, error = _fraction(turns + part), error + ((turns - (turns + part - added)) + (part - added))
    return turns, error


def _sine(x: Scalar, lead_in_turns: float = 0) -> Scalar:
    """Whole turns drop out of each exact partial product, so the largest arguments are as accurate as small ones."""
    turns, error = _turns_of_float32(x) if x.dtype is DType.FLOAT32 else _turns_of_float64(x)
    half_turns = apply("round", (turns + lead_in_turns) * 2) * 0.5
    angle = scalar.cast((turns - (half_turns - lead_in_turns) + error) * math.tau, x.dtype)
    angle = select(apply("floor", half_turns).equals(half_turns), angle, -angle)
    value = apply("maximum", apply("minimum", _odd(_sine_tail, angle), 1), -1)
    return select(apply("abs", x) < 2.0**-27, 1 if lead_in_turns else x, value)


def _atan(x: Scalar) -> Scalar:
    """The point (1, |x|) is first turned back by the nearest multiple of 45 degrees."""
    rise = apply("abs", x)
    is_flat, is_steep = rise < math.tan(math.pi / 8), rise > math.tan(3 * math.pi / 8)
    ratio = select(is_flat, rise, select(is_steep, -1, rise - 1) / select(is_steep, rise, rise + 1))
    turned = select(is_flat, 0, select(is_steep, math.pi / 2, scalar.literal(math.pi / 4, x.dtype)))
    return _with_sign_of(turned + _odd(_atan_tail, ratio), x)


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
_ON_CPUS = _EXPANSIONS | {
    "rough_exp2": _rough_exp2,
    "rough_reciprocal": lambda x: 1 / x,
    "rough_reciprocal_root": lambda x: 1 / apply("sqrt", x),
}
_WITH_LDEXP = _ON_CPUS | {"exp": functools.partial(_exp, scaled=_scaled_at_once)}


def _expanded(root: Scalar, expansions: Mapping[str, Callable[..., Scalar]]) -> Scalar:
    def expand(node: Scalar) -> Scalar:
        if isinstance(node, Apply) and node.operation in expansions:
            return expansions[node.operation](*node.operands)
        return node

    return scalar.rewrite(root, expand)


def expand_functions(root: Scalar, target: Target) -> Scalar:
    if not target.is_cpu:
        return _expanded(root, _EXPANSIONS)
    return _expanded(with_short_gates(root), _WITH_LDEXP if target.has_ldexp else _ON_CPUS)
