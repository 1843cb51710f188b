"""Reductions, and the normalisations built from them."""

import functools
import math
from collections.abc import Callable, Collection

from tilewright.arithmetic import identity_of
from tilewright.dtypes import DType
from tilewright.graph import scalar
from tilewright.graph.folds import Aggregate
from tilewright.graph.hints import is_for_cpu
from tilewright.graph.ir import Tensor, compute, new_loops, positions
from tilewright.graph.ops.elementwise import (
    arithmetic,
    cast,
    is_nan,
    log_one_plus,
    pointwise,
    require_floats,
    require_operation,
    widen,
)
from tilewright.graph.ops.views import At, reshape, with_axis
from tilewright.graph.scalar import Reduce, Scalar, apply, select
from tilewright.graph.sizes import assume_nonnegative
from tilewright.graph.softmax import Part, Softmax
from tilewright.indexing.expression import ONE, ZERO, Index, Symbol, product
from tilewright.indexing.maps import Bound

# Up to these lengths a row is still on the chip for a second pass, which is cheaper than carrying several values.
_LONGEST_HELD_ROW, _LONGEST_CACHED_ROW = 16384, 1 << 18  # the second for the exponentials of a CPU
SHORT_COLUMN = 1024  # the same where it may not be contiguous


def reduce_over(combiner: str, loops: tuple[Symbol, ...], operand: Scalar) -> Scalar:
    require_operation(combiner, operand.dtype)
    loops = tuple(loop for loop in loops if loop.extent is not ONE)
    if operand.dtype is DType.BOOL:
        combiner = {"maximum": "or", "minimum": "and"}.get(combiner, combiner)
    return Reduce(combiner, loops, operand) if loops else operand


def _over_axes(x: Tensor, axes: Collection[int], node: Callable[[tuple[Symbol, ...], Scalar], Scalar]) -> Tensor:
    """`node` gets the loops and an element. The reduced axes stay, with length 1, and 16-bit floats give float32."""
    loops = new_loops(extent if axis in axes else ONE for axis, extent in enumerate(x.shape))

    def element(at: At) -> Scalar:
        value = widen(x.read(i + j for i, j in zip(at, positions(loops), strict=True)))
        return node(tuple(loop for loop in loops if loop.extent is not ONE), value)

    return compute([ONE if axis in axes else extent for axis, extent in enumerate(x.shape)], element)


def _reduce_wide(combiner: str, x: Tensor, axes: Collection[int]) -> Tensor:
    return _over_axes(x, axes, functools.partial(reduce_over, combiner))


def _count(x: Tensor, axes: Collection[int]) -> Index:
    return product(x.shape[axis] for axis in axes)


def is_long(count: Index, is_cpu: bool = False) -> bool:
    return (count - (_LONGEST_CACHED_ROW if is_cpu else _LONGEST_HELD_ROW) - 1).is_nonnegative


def _mean_wide(x: Tensor, axes: Collection[int]) -> Tensor:
    count = scalar.index_value(_count(x, axes))
    if not x.dtype.is_float:
        count = apply("maximum", count, 1)
        x = cast(x, x.dtype if x.dtype.bytes == 8 else DType.INT64)  # neither the sum nor the count may wrap
    return pointwise(lambda total: total / scalar.cast(count, total.dtype), _reduce_wide("add", x, axes))


def reduce(combiner: str, x: Tensor, axes: Collection[int], keep_axes: bool) -> Tensor:
    """`combiner` is add, multiply, maximum, minimum or mean."""
    result = cast(_mean_wide(x, axes) if combiner == "mean" else _reduce_wide(combiner, x, axes), x.dtype)
    return result if keep_axes else reshape(result, [n for axis, n in enumerate(x.shape) if axis not in axes])


def position_of_extremum(combiner: str, x: Tensor, axis: int, keep_axis: bool, last: bool) -> Tensor:
    """Where the maximum or minimum lies: the first of several, or the `last`. NaN beats every number.

    One reduction finds the value and another its position, so each can be split or fused like any other.
    """
    assume_nonnegative(x.shape[axis] - 1, f"axis {axis} of {list(x.shape)} is empty; it needs at least one element")
    extremum, tie_breaker = _reduce_wide(combiner, x, [axis]), "maximum" if last else "minimum"

    def candidate(at: At) -> Scalar:
        value = widen(x.read(at))
        wins = value.equals(extremum.read(with_axis(at, axis, ZERO)))
        wins = wins | is_nan(value) if x.dtype.is_float else wins
        return select(wins, scalar.index_value(at[axis]), identity_of(tie_breaker, DType.INT64))

    return reduce(tie_breaker, compute(x.shape, candidate), [axis], keep_axis)


def softmax(x: Tensor, axes: Collection[int], logarithm: bool = False) -> Tensor:
    top, rest = _exponentials(x, axes, is_precise=logarithm)
    if logarithm:
        logs = arithmetic(log_one_plus, rest)
        return cast(pointwise(lambda value, top, log: widen(value) - top - log, x, top, logs), x.dtype)
    shares = arithmetic(lambda rest: 1 / (rest + 1), rest)
    result = pointwise(lambda value, top, share: apply("exp", widen(value) - top) * share, x, top, shares)
    return cast(Softmax(result, Part.WEIGHTS, x, *axes) if len(axes) == 1 else result, x.dtype)


def _exponentials(x: Tensor, axes: Collection[int], is_precise: bool) -> tuple[Tensor, Tensor]:
    """The maximum m, and the sum of exp(x - m) less 1. If `is_precise`, even a tiny one keeps all its digits."""

    def carried(part: int, loops: tuple[Symbol, ...], value: Scalar) -> Scalar:
        return Aggregate("exponentials", loops, (value, scalar.literal(0, value.dtype)), part)

    def total(term: Callable[[Scalar], Scalar]) -> Tensor:
        return _reduce_wide("add", pointwise(lambda value, top: term(widen(value) - top), x, top), axes)

    require_operation("exp", x.dtype.computed)
    if is_long(_count(x, axes), is_for_cpu.get()):
        return _over_axes(x, axes, functools.partial(carried, 0)), _over_axes(x, axes, functools.partial(carried, 1))
    top = _reduce_wide("maximum", x, axes)
    if not is_precise:
        return top, arithmetic(lambda total: total - 1, total(lambda shifted: apply("exp", shifted)))
    winners = total(lambda shifted: scalar.cast(shifted.equals(0), shifted.dtype))
    others = total(lambda shifted: select(shifted.equals(0), 0, apply("exp", shifted)))
    return top, arithmetic(lambda winners, others: winners - 1 + others, winners, others)


def _mean_and_squares(x: Tensor, axes: Collection[int], in_one_pass: bool) -> tuple[Tensor, Tensor]:
    """The mean, and the sum of the squared distances from it. Squaring first would lose a small spread."""
    require_floats(x)
    if not in_one_pass:
        mean = _mean_wide(x, axes)
        squares = pointwise(lambda value, mean: (widen(value) - mean) * (widen(value) - mean), x, mean)
        return mean, _reduce_wide("add", squares, axes)

    def moment(part: int, loops: tuple[Symbol, ...], value: Scalar) -> Scalar:
        state = scalar.literal(1, value.dtype), value, scalar.literal(-0.0, value.dtype)  # adding -0 costs nothing
        return select(scalar.within([Bound(ZERO, _count(x, axes))]), Aggregate("moments", loops, state, part), math.nan)

    return _over_axes(x, axes, functools.partial(moment, 1)), _over_axes(x, axes, functools.partial(moment, 2))


def _variance(squares: Tensor, count: Index, correction: float = 0) -> Tensor:
    divisor = apply("maximum", scalar.cast(scalar.index_value(count), squares.dtype) - correction, 0)
    return arithmetic(lambda total: total / divisor, squares)


def variance_and_mean(x: Tensor, axes: Collection[int], correction: float) -> tuple[Tensor, Tensor]:
    """The divisor is the count less `correction`. The reduced axes stay, and 16-bit floats give float32."""
    mean, squares = _mean_and_squares(x, axes, in_one_pass=not _count(x, axes).is_below(SHORT_COLUMN + 1))
    return _variance(squares, _count(x, axes), correction), mean


def _scale_and_shift(x: Tensor, scale: Tensor, shift: Tensor | None, dtype: DType) -> Tensor:
    x = arithmetic(Scalar.__mul__, x, cast(scale, x.dtype))
    return cast(x if shift is None else arithmetic(Scalar.__add__, x, cast(shift, x.dtype)), dtype)


def _inverse_deviation(variance: Tensor, epsilon: float) -> Tensor:
    return arithmetic(lambda value: 1 / apply("sqrt", value + epsilon), variance)


def layer_norm(
    x: Tensor, axes: Collection[int], scale: Tensor, shift: Tensor | None, epsilon: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The result, the mean and the inverse standard deviation."""
    mean, squares = _mean_and_squares(x, axes, in_one_pass=is_long(_count(x, axes)))
    inverse = _inverse_deviation(_variance(squares, _count(x, axes)), epsilon)
    normalized = pointwise(lambda value, mean, inverse: (widen(value) - mean) * inverse, x, mean, inverse)
    return _scale_and_shift(normalized, scale, shift, x.dtype), mean, inverse


def batch_norm(x: Tensor, scale: Tensor, shift: Tensor, mean: Tensor, variance: Tensor, epsilon: float) -> Tensor:
    """With stored statistics, over axis 1."""
    wide = x.dtype.computed
    scale, shift, mean, variance = (
        cast(reshape(vector, [x.shape[1], *[ONE] * (x.rank - 2)]), wide) for vector in (scale, shift, mean, variance)
    )
    factor = arithmetic(Scalar.__mul__, scale, _inverse_deviation(variance, epsilon))
    return _scale_and_shift(arithmetic(Scalar.__sub__, cast(x, wide), mean), factor, shift, x.dtype)
