"""Norms, and other reductions of a function of the elements. The axes stay, and results are not yet rounded."""

import math
from collections.abc import Callable, Collection
from functools import partial

from tilewright.dtypes import DType
from tilewright.errors import Error
from tilewright.graph import scalar
from tilewright.graph.ir import Tensor
from tilewright.graph.ops import elementwise, reductions
from tilewright.graph.ops.elementwise import arithmetic, cast
from tilewright.graph.scalar import Scalar, apply, select


def sum_of(function: Callable[[Scalar], Scalar], x: Tensor, axes: Collection[int]) -> Tensor:
    return reductions.reduce("add", arithmetic(function, cast(x, x.dtype.computed)), axes, keep_axes=True)


def _then(operation: str, x: Tensor) -> Tensor:
    return arithmetic(partial(apply, operation), x if x.dtype.is_float else cast(x, DType.FLOAT64))


def power_of_size(order: int) -> Callable[[Scalar], Scalar]:
    if order < 1:
        raise Error(f"p is {order}; it must be positive")
    return lambda x: elementwise.power(apply("abs", x), scalar.literal(order, x.dtype))


def root(x: Tensor, order: int) -> Tensor:
    if order <= 2:
        return _then("sqrt", x) if order == 2 else x
    return arithmetic(lambda value: apply("power", value, 1 / order), x)


def norm(x: Tensor, axes: Collection[int], order: int) -> Tensor:
    return root(sum_of(power_of_size(order), x, axes), order)


def log_sum(x: Tensor, axes: Collection[int]) -> Tensor:
    return _then("log", sum_of(lambda value: value, x, axes))


def log_sum_exp(x: Tensor, axes: Collection[int]) -> Tensor:
    x = cast(x, x.dtype.computed if x.dtype.is_float else DType.FLOAT64)
    peak = reductions.reduce("maximum", x, axes, keep_axes=True)
    shift = arithmetic(lambda value: select(apply("abs", value).equals(math.inf), 0, value), peak)
    totals = sum_of(partial(apply, "exp"), arithmetic(Scalar.__sub__, x, shift), axes)
    return arithmetic(Scalar.__add__, _then("log", totals), shift)


def root_mean_square_norm(x: Tensor, axis: int, scale: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    """The result, and the inverse of the root."""
    axes = range(axis, x.rank)
    squares = arithmetic(lambda value: value * value, wide := cast(x, x.dtype.computed))
    mean = reductions.reduce("mean", squares, axes, keep_axes=True)
    inverse = arithmetic(lambda value: 1 / apply("sqrt", value + epsilon), mean)
    result = arithmetic(lambda value, factor, weight: value * factor * weight, wide, inverse, cast(scale, wide.dtype))
    return cast(result, scale.dtype), inverse
