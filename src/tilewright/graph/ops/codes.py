"""Numbers of eight bits or fewer: float8, float6, float4, and integers of 4 and 2 bits.

No kernel computes in these. A tensor of them is one of uint8 codes, one for each element, as ml_dtypes keeps them.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import ml_dtypes
import numpy as np

from tilewright.dtypes import Array, DType
from tilewright.graph import scalar
from tilewright.graph.ir import Constant, Tensor, compute
from tilewright.graph.ops import views
from tilewright.graph.ops.elementwise import has_sign_bit, is_nan, pointwise
from tilewright.graph.scalar import Scalar, apply, bitcast, cast, select

_POWERS_OF_TWO = "float8_e8m0fnu"


@dataclass(frozen=True)
class Format:
    name: str  # in ml_dtypes

    @staticmethod
    def of(dtype: np.dtype[Any]) -> "Format | None":
        return Format(dtype.name) if dtype.itemsize == 1 and hasattr(ml_dtypes, dtype.name) else None

    @property
    def is_float(self) -> bool:
        return self.name.startswith("float")

    @property
    def numpy(self) -> np.dtype[Any]:
        return np.dtype(self.name)

    @cached_property
    def limits(self) -> Any:
        return (ml_dtypes.finfo if self.is_float else ml_dtypes.iinfo)(self.numpy)

    def code_of(self, value: float) -> int:
        with np.errstate(all="ignore"):
            return int(np.float32(value).astype(self.numpy).view(np.uint8))

    @cached_property
    def values(self) -> Array:
        """Of each code."""
        return np.arange(1 << self.limits.bits, dtype=np.uint8).view(self.numpy).astype(np.float32)

    def __str__(self) -> str:
        return self.name


def decode(codes: Tensor, form: Format) -> Tensor:
    """As float32, or for integers as int32."""
    used = (1 << form.limits.bits) - 1
    if form.is_float:
        table = Constant(form.values)
        return pointwise(lambda code: views.lookup(table, [apply("and", code, used)], "", wraps=False), codes)
    sign = -int(form.limits.min)
    return pointwise(lambda code: apply("xor", apply("and", cast(code, DType.INT32), used), sign) - sign, codes)


def encode_integer(x: Scalar, form: Format) -> Scalar:
    """An integer keeps its low bits. A float is truncated, and gives 0 if it does not fit."""
    if x.dtype.is_float:
        x = select((x > form.limits.min - 1) & (x < form.limits.max + 1), x, 0)
    return apply("and", cast(cast(x, DType.INT64), DType.UINT8), (1 << form.limits.bits) - 1)


def encode_float(x: Scalar, form: Format, saturates: bool, rounding: str = "up") -> Scalar:
    """To the nearest, with ties to even. `rounding` is for the format that has only powers of two.

    What is too large gives the largest number if it `saturates`, and else infinity or, without that, NaN.
    """
    x = x if x.dtype is DType.FLOAT64 else cast(x, DType.FLOAT32)
    own, whole, limits = np.finfo(x.dtype.numpy), DType(f"int{8 * x.dtype.bytes}"), form.limits
    size = apply("minimum", apply("abs", select(is_nan(x), 0, x)), min(2 * float(limits.max), float(own.max)))
    if form.name == _POWERS_OF_TWO:
        carry = {"up": (1 << own.nmant) - 1, "nearest": 1 << own.nmant - 1, "down": 0}[rounding]
        code = apply("shift_right", bitcast(size, whole) + carry, own.nmant) - (own.maxexp - 128)
        is_small = size < float(limits.smallest_normal)
        code = select(size > float(limits.max), 255, select(is_small, 0 if saturates else 255, code))
        code = select(size.equals(float(limits.smallest_normal)), 0, code)
    else:
        bias = own.maxexp - 1
        exponent = apply("maximum", apply("shift_right", bitcast(size, whole), own.nmant) - bias, limits.minexp)
        per_step = bitcast(apply("shift_left", limits.nmant + bias - exponent, own.nmant), x.dtype)
        code = apply("shift_left", exponent - limits.minexp, limits.nmant) + cast(
            apply("round", size * per_step), whole
        )
    largest = form.code_of(limits.max)
    code = select(code > largest, largest if saturates else form.code_of(np.inf), code)
    if limits.min < 0:
        is_signed = has_sign_bit(x) if form.code_of(-0.0) else has_sign_bit(x) & (code > 0)
        code = select(is_signed, apply("or", code, 1 << limits.bits - 1), code)
    return cast(select(is_nan(x), form.code_of(np.nan), code), DType.UINT8)


def unpack(words: Tensor, bits: int) -> Tensor:
    """Each byte of the last axis holds several codes, the first in its lowest bits."""
    count = 8 // bits

    def element(at: views.At) -> Scalar:
        shift = cast(scalar.index_value(at[-1] % count * bits), DType.UINT8)
        return apply("and", apply("shift_right", words.read([*at[:-1], at[-1] // count]), shift), (1 << bits) - 1)

    return compute([*words.shape[:-1], words.shape[-1] * count], element)
