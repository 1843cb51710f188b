"""Numbers kept as `(value / scale) + zero`."""

import numpy as np

from tilewright.dtypes import DType
from tilewright.errors import Error
from tilewright.graph import scalar
from tilewright.graph.ir import Tensor, compute
from tilewright.graph.ops import reductions, views
from tilewright.graph.ops.elementwise import arithmetic, cast, pointwise, widen
from tilewright.graph.scalar import Scalar, apply, select
from tilewright.graph.sizes import assume_equal
from tilewright.indexing.expression import ONE, ceil_divide


def spread(parameter: Tensor, x: Tensor, axis: int, block: int = 0) -> Tensor:
    """A scale or a zero for all of `x`, for each position along an axis, or for each block, made to broadcast to it."""
    if parameter.size is ONE and not block:
        return views.reshape(parameter, [])
    axis = views.normalize_axis(axis, x.rank)
    expected = views.with_axis(x.shape, axis, ceil_divide(x.shape[axis], block)) if block else (x.shape[axis],)
    problem = f"{parameter.name!r} has the shape {list(parameter.shape)}; it must have {list(expected)}"
    if parameter.rank != len(expected):
        raise Error(problem)
    for found, wanted in zip(parameter.shape, expected, strict=True):
        assume_equal(found, wanted, problem)
    return compute(
        x.shape, lambda at: parameter.read(views.with_axis(at, axis, at[axis] // block) if block else [at[axis]])
    )


def centered(x: Tensor, zero: Tensor | None, dtype: DType) -> Tensor:
    x = cast(x, dtype)
    return x if zero is None else arithmetic(Scalar.__sub__, x, cast(zero, x.dtype))


def dequantize(x: Tensor, scale: Tensor, zero: Tensor | None, dtype: DType) -> Tensor:
    return cast(arithmetic(Scalar.__mul__, centered(x, zero, DType.FLOAT32), cast(scale, DType.FLOAT32)), dtype)


def round_into(x: Tensor, zero: Tensor | None, lowest: int, highest: int) -> Tensor:
    """To the nearest int32, moved by `zero` and clamped."""

    def element(value: Scalar, *shift: Scalar) -> Scalar:
        value = sum((scalar.cast(n, value.dtype.computed) for n in shift), apply("round", widen(value)))
        return scalar.cast(apply("minimum", apply("maximum", value, lowest), highest), DType.INT32)

    return pointwise(element, x, *([] if zero is None else [zero]))


def quantize(x: Tensor, zero: Tensor | None, dtype: DType) -> Tensor:
    """`x` has been divided by the scale."""
    if dtype.is_float or dtype is DType.BOOL or dtype.bytes > 4:
        raise Error(f"cannot quantise to {dtype}; use an integer type of up to 32 bits")
    limits = np.iinfo(dtype.numpy)
    return cast(round_into(x, zero, limits.min, limits.max), dtype)


def quantize_by_range(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """As uint8, with the scale and the zero that span all of `x` and 0."""
    low, high = (reductions.reduce(name, x, range(x.rank), False) for name in ("minimum", "maximum"))
    low = arithmetic(lambda value: apply("minimum", value, 0), low)
    width = arithmetic(lambda low, high: apply("maximum", high, 0) - low, low, high)
    scale = arithmetic(lambda width: select(width.equals(0), 1, width / 255), width)
    zero = quantize(arithmetic(lambda low, scale: -low / scale, low, scale), None, DType.UINT8)
    return quantize(arithmetic(Scalar.__truediv__, x, scale), zero, DType.UINT8), scale, zero
