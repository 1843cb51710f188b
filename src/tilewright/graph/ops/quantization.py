"""Numbers kept as `(value / scale) + zero`, and exact products of bytes."""

from collections.abc import Sequence

import numpy as np

from tilewright.dtypes import DType
from tilewright.errors import Error
from tilewright.graph import scalar
from tilewright.graph.ir import Tensor, compute
from tilewright.graph.ops import contractions, convolutions, reductions, views
from tilewright.graph.ops.arranging import merge_axes, move_axis, split_axis
from tilewright.graph.ops.elementwise import arithmetic, cast, pointwise, widen
from tilewright.graph.ops.windows import Window
from tilewright.graph.scalar import Scalar, apply, select
from tilewright.graph.sizes import assume_equal
from tilewright.indexing.expression import ONE, ZERO, as_index, ceil_divide, product

_EXACT_TERMS = 256  # so many products of differences of bytes add up exactly in float32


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


def centered(x: Tensor, zero: Tensor | None) -> Tensor:
    """As float32."""
    x = cast(x, DType.FLOAT32)
    return x if zero is None else arithmetic(Scalar.__sub__, x, cast(zero, x.dtype))


def dequantize(x: Tensor, scale: Tensor, zero: Tensor | None, dtype: DType) -> Tensor:
    return cast(arithmetic(Scalar.__mul__, centered(x, zero), cast(scale, DType.FLOAT32)), dtype)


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


def exact_matmul(left: Tensor, right: Tensor) -> Tensor:
    """The int32 product of `centered` bytes. It is summed in short runs, so that the kernels for floats can do it."""
    if min(left.rank, right.rank) < 2:
        return contractions.matmul(cast(left, DType.INT32), cast(right, DType.INT32))
    depth = assume_equal(left.shape[-1], right.shape[-2], f"cannot multiply {list(left.shape)} by {list(right.shape)}")
    runs = ceil_divide(depth, _EXACT_TERMS)
    terms = ceil_divide(depth, runs) if depth.constant else as_index(_EXACT_TERMS)

    def in_runs(x: Tensor, axis: int) -> Tensor:
        none = [ZERO] * x.rank
        x = views.pad(x, none, views.with_axis(none, axis, runs * terms - depth), scalar.literal(0, x.dtype))
        return move_axis(views.reshape(x, views.with_axis(x.shape, axis, runs, terms)), axis, x.rank - 2)

    sums = cast(contractions.matmul(in_runs(left, left.rank - 1), in_runs(right, right.rank - 2)), DType.INT32)
    return reductions.reduce("add", sums, [sums.rank - 3], keep_axes=False)


def exact_convolution(x: Tensor, weight: Tensor, windows: Sequence[Window], groups: int) -> Tensor:
    """The same for a convolution. Each run of a group's channels becomes a group of its own."""
    channels, taps = weight.shape[1].constant, product(weight.shape[2:]).constant
    if not channels or not taps or taps > _EXACT_TERMS:
        return convolutions.convolution(cast(x, DType.INT32), cast(weight, DType.INT32), None, windows, groups)
    runs = next(n for n in range(1, channels + 1) if channels % n == 0 and channels // n * taps <= _EXACT_TERMS)
    by_run = move_axis(split_axis(split_axis(weight, 1, runs), 0, groups), 2, 1)
    sums = cast(convolutions.convolution(x, merge_axes(by_run, 0, 3), None, windows, groups * runs), DType.INT32)
    return merge_axes(reductions.reduce("add", split_axis(split_axis(sums, 1, groups), 2, runs), [2], False), 1)
