"""Functions of an element's bits. Each has a value for every argument."""

import math

from tilewright.dtypes import DType
from tilewright.graph import scalar
from tilewright.graph.ir import Tensor, compute
from tilewright.graph.ops.elementwise import is_nan, shift_right, widen
from tilewright.graph.ops.views import At
from tilewright.graph.scalar import Scalar, apply, bitcast, cast, select
from tilewright.indexing.expression import as_index

_MANTISSA_BITS = {DType.BFLOAT16: 7, DType.FLOAT16: 10, DType.FLOAT32: 23, DType.FLOAT64: 52}


def _width(x: Scalar) -> int:
    return 8 * x.dtype.bytes


def _as_integer(x: Scalar, kind: str) -> Scalar:
    return (bitcast if x.dtype.is_float else cast)(x, DType(f"{kind}{_width(x)}"))


def _from_integer(bits: Scalar, dtype: DType) -> Scalar:
    return (bitcast if dtype.is_float else cast)(bits, dtype)


def invert(x: Scalar) -> Scalar:
    return apply("xor", x, -1)


def shift_right_as(kind: str, x: Scalar, count: Scalar) -> Scalar:
    """As an "int" or a "uint" shifts, whichever `x` is."""
    return cast(shift_right(_as_integer(x, kind), _as_integer(count, kind)), x.dtype)


def count_ones(x: Scalar) -> Scalar:
    """Neighbouring fields of 1, 2, 4 and more bits are added up."""
    counts, ones = _as_integer(x, "uint"), 2 ** _width(x) - 1
    for field in (2**n for n in range(_width(x).bit_length() - 1)):
        mask = ones // (2**field + 1)
        counts = apply("and", counts, mask) + apply("and", apply("shift_right", counts, field), mask)
    return cast(counts, x.dtype)


def count_leading_zeros(x: Scalar) -> Scalar:
    smeared = _as_integer(x, "uint")
    for step in range(_width(x).bit_length() - 1):
        smeared = smeared | apply("shift_right", smeared, 2**step)
    return cast(count_ones(invert(smeared)), x.dtype)


def total_order(x: Scalar) -> Scalar:
    """An integer that sorts as -NaN, -infinity, the negative numbers, -0, 0 and so on up to NaN."""
    if not x.dtype.is_float:
        return x
    bits = _as_integer(x, "int")
    return select(bits < 0, apply("xor", bits, 2 ** (_width(x) - 1) - 1), bits)


def round_to_format(x: Scalar, exponent_bits: int, mantissa_bits: int) -> Scalar:
    """The nearest number of a narrower format, with ties to even. What would be subnormal there becomes zero."""
    own, bits = _MANTISSA_BITS[x.dtype], _as_integer(x, "uint")
    if (dropped := own - mantissa_bits) > 0:
        is_odd = apply("and", apply("shift_right", bits, dropped), 1)
        bits = apply("and", bits + is_odd + (2 ** (dropped - 1) - 1), -(2**dropped))
    result = widen(bitcast(bits, x.dtype))
    if exponent_bits < _width(x) - 1 - own:
        size, bias = apply("abs", result), 2 ** (exponent_bits - 1) - 1
        result = select(
            size < 2.0 ** (1 - bias), result * 0, select(size < 2.0 ** (bias + 1), result, result * math.inf)
        )
    return select(is_nan(widen(x)), x, cast(result, x.dtype))


def reinterpret(x: Tensor, dtype: DType) -> Tensor:
    """The same bytes as another type. A narrower one adds a last axis, and a wider one takes it up."""
    unsigned = DType(f"uint{8 * dtype.bytes}")

    def split(at: At) -> Scalar:
        whole = _as_integer(x.read(at[:-1]), "uint")
        piece = apply("shift_right", whole, cast(scalar.index_value(at[-1] * 8 * dtype.bytes), whole.dtype))
        return _from_integer(cast(piece, unsigned), dtype)

    def join(at: At) -> Scalar:
        whole: Scalar = scalar.literal(0, unsigned)
        for number in range(dtype.bytes // x.dtype.bytes):
            piece = cast(_as_integer(x.read([*at, as_index(number)]), "uint"), unsigned)
            whole = whole | apply("shift_left", piece, number * 8 * x.dtype.bytes)
        return _from_integer(whole, dtype)

    if dtype.bytes < x.dtype.bytes:
        return compute([*x.shape, x.dtype.bytes // dtype.bytes], split)
    if dtype.bytes > x.dtype.bytes:
        return compute(x.shape[:-1], join)
    return x if dtype is x.dtype else compute(x.shape, lambda at: _from_integer(_as_integer(x.read(at), "uint"), dtype))
