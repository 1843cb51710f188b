"""The operations of `tilewright.arithmetic` and of indices, on terms.

wgpu reads no type below 32 bits. So a narrow integer is held extended to 32, and a 16-bit float as its bits.
"""

import dataclasses
import itertools
import math
import operator
from collections.abc import Callable

import numpy as np

from tilewright.backends.spirv.function import Term, integer_type
from tilewright.backends.spirv.words import Glsl, Op
from tilewright.dtypes import DType

_F32, _U32 = DType.FLOAT32, DType.UINT32
_INFINITY, _HALF_INFINITY, _HALF_QUIET = 0x7F800000, 0x7C00, 0x200
_HALF_SHIFT, _HALF_REBIAS = 13, 112 << 23  # from the mantissa and exponent of float16 to those of float32


def _held_type(dtype: DType) -> DType:
    return dtype if dtype is DType.BOOL or dtype.bytes >= 4 else integer_type(4, dtype.is_signed)


def from_bits(bits: Term, dtype: DType) -> Term:
    """Any bits above the type's own are ignored."""
    if dtype.bytes >= 4:
        return bits.viewed(dtype)
    if dtype.is_signed:
        return bits.viewed(DType.INT32) << (spare := 32 - 8 * dtype.bytes) >> spare
    low = bits.bits & (1 << 8 * dtype.bytes) - 1
    return ~low.equals(0) if dtype is DType.BOOL else low


def to_bits(x: Term, dtype: DType) -> Term:
    if dtype is DType.BOOL:
        return x.resized(_U32)
    return x.bits & (1 << 8 * dtype.bytes) - 1 if dtype.is_signed and dtype.bytes < 4 else x.bits


def _sign_bit(x: Term) -> int:
    return 1 << 8 * x.dtype.bytes - 1


def _is_nan(x: Term) -> Term:
    return x.like(math.inf).bits < _abs(x).bits


def _is_finite(x: Term) -> Term:
    return _abs(x).bits < x.like(math.inf).bits


def _negate(x: Term) -> Term:
    if x.dtype.is_float:
        return dataclasses.replace((x.bits ^ _sign_bit(x)).viewed(x.dtype), is_negation=True)
    return x.like(0) - x


def _abs(x: Term) -> Term:
    if x.dtype.is_float:
        return (x.bits & _sign_bit(x) - 1).viewed(x.dtype)
    return (x < 0).select(_negate(x), x) if x.dtype.is_signed else x


def _subtract(x: Term, y: Term) -> Term:
    """Differences are how rounding errors are found, so `y` gets a disguise that no term of `x` can have."""
    return (x.opaque - (y.bits ^ y.unknown_zero).viewed(y.dtype)).opaque if x.dtype.is_float else x - y


def _product_error(x: Term, y: Term, product: Term) -> Term:
    """By Dekker's method: the products of the factors' halves are exact."""

    def halves(whole: Term) -> tuple[Term, Term]:
        unit = 1 << np.finfo(whole.dtype.numpy).nmant // 2 + 1
        high = (whole.bits + unit // 2 & -unit).viewed(whole.dtype)
        return high, _subtract(whole, high)

    error = _negate(product)
    for left, right in itertools.product(halves(x), halves(y)):
        error = (left * right + error).opaque
    return error


def _multiply_add(x: Term, y: Term, addend: Term) -> Term:
    """A driver may round the product first. That matters where it is meant to cancel, which a minus sign gives away."""
    plain = x.glsl(Glsl.FMA, y, addend)
    if not (addend.is_negation or any(factor.is_negation or factor.is_negative_constant for factor in (x, y))):
        return plain
    error = _product_error(x, y, product := (x * y).opaque)
    return _is_finite(error).select((product + addend).opaque + error, plain)


def _ordered(x: Term, y: Term, comparison: Term) -> Term:
    """A driver may turn a choice by a bare comparison into its own minimum, which drops NaN."""
    return comparison & ~(_is_nan(x) | _is_nan(y)) if x.dtype.is_float else comparison


def _extremum(x: Term, y: Term, is_first: Term) -> Term:
    return (is_first | _is_nan(x) if x.dtype.is_float else is_first).select(x, y)


def _refined(estimate: Term, factor: Term, product: Term, slope: Term) -> Term:
    """One step of Newton's method on `estimate * factor == product`, if the adapter's fma really is fused.

    Vulkan allows quotients and roots to be some ulps off, and then `floor(6 / 3)` could be 1.
    """
    if estimate.dtype is not _F32:
        return estimate
    near_one = estimate.like(1 + 2**-12)
    is_fused = estimate.like(2**-11) < near_one.glsl(Glsl.FMA, near_one, estimate.like(-1))
    residual = _negate(estimate).glsl(Glsl.FMA, factor, product)
    better = residual.glsl(Glsl.FMA, estimate.like(1) / slope, estimate)
    return (is_fused & (_abs(better).bits - 1 < _INFINITY - 1)).select(better, estimate)


def _divide(x: Term, y: Term) -> Term:
    if x.dtype.is_float:
        return _refined(x / y, y, x, y)
    quotient = (_abs(x).bits / _abs(y).bits).viewed(x.dtype)
    return ((x ^ y) < 0).select(_negate(quotient), quotient) if x.dtype.is_signed else quotient


def _sqrt(x: Term) -> Term:
    root = x.glsl(Glsl.SQRT)
    return (x < 0).select(x.like(math.nan), _refined(root, root, x, root + root))


def _rough_tanh(x: Term) -> Term:
    """Vulkan's own may overflow."""
    large = x.like(1) - x.like(2) / ((x * (2 / math.log(2))).glsl(Glsl.EXP2) + 1)
    return (_abs(x) < 2**-6).select(x, large)


_OPERATIONS: dict[str, Callable[..., Term]] = {
    "add": operator.add,
    "subtract": _subtract,
    "multiply": operator.mul,
    "divide": _divide,
    "fma": _multiply_add,
    "maximum": lambda x, y: _extremum(x, y, _ordered(x, y, y < x)),
    "minimum": lambda x, y: _extremum(x, y, _ordered(x, y, x < y)),
    "negate": _negate,
    "abs": _abs,
    "sqrt": _sqrt,
    "floor": lambda x: x.glsl(Glsl.FLOOR),
    "ceil": lambda x: x.glsl(Glsl.CEIL),
    "round": lambda x: x.glsl(Glsl.ROUND_EVEN),
    "rough_exp2": lambda x: x.glsl(Glsl.EXP2),
    "rough_reciprocal": lambda x: x.like(1) / x,
    "rough_reciprocal_root": lambda x: x.like(1) / _sqrt(x),
    "rough_tanh": _rough_tanh,
    "equal": lambda x, y: _ordered(x, y, x.equals(y)),
    "less": lambda x, y: _ordered(x, y, x < y),
    "less_equal": lambda x, y: _ordered(x, y, x <= y),
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "shift_left": lambda x, count: x << (count & 8 * x.dtype.bytes - 1),
    "shift_right": lambda x, count: x >> (count & 8 * x.dtype.bytes - 1),
}


def calculate(name: str, source: DType, dtype: DType, *operands: Term) -> Term:
    """`source` is the type of the first operand, and `dtype` that of the result."""
    match name:
        case "move":
            return operands[0]
        case "select":
            return operands[0].select(*operands[1:])
        case "cast":
            return _cast(operands[0], source, dtype)
        case "bitcast":
            return from_bits(to_bits(operands[0], source), dtype)
    if source is DType.BOOL and name not in ("and", "or", "xor"):
        operands = tuple(x.resized(_U32) for x in operands)
    result = _OPERATIONS[name](*operands)
    return result if result.dtype is dtype else from_bits(result, dtype)


def _cast(x: Term, source: DType, dtype: DType) -> Term:
    if source is dtype:
        return x
    if source is not source.computed:
        return _cast((x << 16).viewed(_F32) if source is DType.BFLOAT16 else _widen_float16(x), _F32, dtype)
    if dtype is DType.BFLOAT16:
        return _round_to_bfloat16(_cast(x, source, _F32))
    if dtype is DType.FLOAT16:
        return _round_to_float16(_round_to_odd(x) if source is DType.FLOAT64 else _cast(x, source, _F32))
    if dtype is DType.BOOL:
        return ~(_abs(x).bits if source.is_float else x).equals(0)
    if source.is_float:
        return x.unary(Op.F_CONVERT, dtype) if dtype.is_float else _saturated(x, dtype)
    if dtype.is_float:
        whole = x.resized(_U32) if source is DType.BOOL else x
        return whole.unary(Op.CONVERT_S_TO_F if source.is_signed else Op.CONVERT_U_TO_F, dtype).opaque
    return from_bits(x.resized(_held_type(dtype)), dtype)


def _saturated(x: Term, dtype: DType) -> Term:
    limits = np.iinfo(dtype.numpy)
    whole = x.unary(Op.CONVERT_F_TO_S if dtype.is_signed else Op.CONVERT_F_TO_U, _held_type(dtype))
    whole = (x < limits.max + 1).select((x.like(limits.min) < x).select(whole, limits.min), limits.max)
    return (~_is_nan(x)).select(whole, 0)


def _to_even(bits: Term, dropped: int) -> Term:
    return bits + (bits >> dropped & 1) + ((1 << dropped - 1) - 1) >> dropped


def _round_to_bfloat16(x: Term) -> Term:
    return _is_nan(x).select(x.bits >> 16 | 0x40, _to_even(x.bits, 16))


def _round_to_float16(x: Term) -> Term:
    """In integers, as Vulkan leaves open how its own conversion rounds."""
    magnitude = _abs(x)
    subnormal = (magnitude + 0.5).bits - x.like(0.5).bits  # the sum's last place is that of a subnormal float16
    finite = (magnitude < 2**-14).select(subnormal, _to_even(magnitude.bits - _HALF_REBIAS, _HALF_SHIFT))
    number = (magnitude < 2**16).select(finite, _HALF_INFINITY)
    return (~_is_nan(x)).select(number, _HALF_INFINITY | _HALF_QUIET) | x.bits >> 16 & 0x8000


def _widen_float16(x: Term) -> Term:
    magnitude = x & 0x7FFF
    subnormal = (magnitude.unary(Op.CONVERT_U_TO_F, _F32) * 2**-24).bits
    normal = (magnitude << _HALF_SHIFT) + (magnitude < _HALF_INFINITY).select(x.like(_HALF_REBIAS), 2 * _HALF_REBIAS)
    return ((magnitude < 0x400).select(subnormal, normal) | (x & 0x8000) << 16).viewed(_F32)


def _round_to_odd(x: Term) -> Term:
    """A float64 as float32, with the last bit set if any were lost. Rounding that again is like rounding once."""
    nearest = x.unary(Op.F_CONVERT, _F32).opaque
    rounded, exact = _abs(nearest.unary(Op.F_CONVERT, x.dtype)), _abs(x)
    grew, shrank = (exact < rounded).resized(_U32), (rounded < exact).resized(_U32)
    return (nearest.bits - grew | grew | shrank).viewed(_F32)


def index_operation(name: str, left: Term, right: Term, divisor: int | None) -> Term:
    """Of a `Binary` atom, in signed integers. `divisor` is the right side, if that is constant."""
    if name in ("xor", "min", "max"):
        return _OPERATIONS[{"min": "minimum", "max": "maximum"}.get(name, name)](left, right)
    if divisor and divisor.bit_count() == 1:
        return left >> divisor.bit_length() - 1 if name == "//" else left & divisor - 1
    # For negative x, floor(x / d) is ~(~x / d). Only an empty tensor has a zero divisor, and wgpu takes it as 1.
    sign = left >> 8 * left.dtype.bytes - 1
    quotient = ((left ^ sign).bits / right.bits).viewed(left.dtype) ^ sign
    return quotient if name == "//" else left - quotient * right
