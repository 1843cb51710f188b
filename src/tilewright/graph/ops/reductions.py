"""Reductions, and the normalisations built from them."""

from collections.abc import Collection

from tilewright.arithmetic import identity_of
from tilewright.dtypes import DType
from tilewright.graph import scalar
from tilewright.graph.ir import Tensor, compute, new_loops, positions
from tilewright.graph.ops.elementwise import arithmetic, cast, is_nan, log_one_plus, pointwise, require_operation, widen
from tilewright.graph.ops.views import At, reshape, with_axis
from tilewright.graph.scalar import Reduce, Scalar, apply, select
from tilewright.graph.sizes import assume_nonnegative
from tilewright.graph.softmax import Part, Softmax
from tilewright.indexing.expression import ONE, ZERO, Symbol, product


def reduce_over(combiner: str, loops: tuple[Symbol, ...], operand: Scalar) -> Scalar:
    require_operation(combiner, operand.dtype)
    loops = tuple(loop for loop in loops if loop.extent is not ONE)
    if operand.dtype is DType.BOOL:
        combiner = {"maximum": "or", "minimum": "and"}.get(combiner, combiner)
    return Reduce(combiner, loops, operand) if loops else operand


def _reduce_wide(combiner: str, x: Tensor, axes: Collection[int]) -> Tensor:
    """The reduced axes stay, with length 1, and 16-bit floats give float32."""
    loops = new_loops(extent if axis in axes else ONE for axis, extent in enumerate(x.shape))

    def element(at: At) -> Scalar:
        return reduce_over(combiner, loops, widen(x.read(i + j for i, j in zip(at, positions(loops), strict=True))))

    return compute([ONE if axis in axes else extent for axis, extent in enumerate(x.shape)], element)


def _mean_wide(x: Tensor, axes: Collection[int]) -> Tensor:
    count = scalar.index_value(product(x.shape[axis] for axis in axes))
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
    wide = cast(x, x.dtype.computed)
    shifted = arithmetic(Scalar.__sub__, wide, _reduce_wide("maximum", wide, axes))
    weights = arithmetic(lambda value: apply("exp", value), shifted)
    if logarithm:
        return cast(arithmetic(Scalar.__sub__, shifted, _log_of_total(shifted, weights, axes)), x.dtype)
    total = _reduce_wide("add", weights, axes)
    result = arithmetic(lambda weight, total: weight * (1 / total), weights, total)
    return cast(Softmax(result, Part.WEIGHTS, x, *axes) if len(axes) == 1 else result, x.dtype)


def _log_of_total(shifted: Tensor, weights: Tensor, axes: Collection[int]) -> Tensor:
    """The largest weights are 1. They are counted apart, or a clear winner would round all the others away."""
    ones = arithmetic(lambda value: scalar.cast(value.equals(0), value.dtype), shifted)
    others = arithmetic(lambda value, weight: select(value.equals(0), 0, weight), shifted, weights)
    totals = (_reduce_wide("add", part, axes) for part in (ones, others))
    return arithmetic(lambda count, rest: log_one_plus(count - 1 + rest), *totals)


def _deviations(x: Tensor, axes: Collection[int]) -> tuple[Tensor, Tensor, Tensor]:
    """The mean, the distances from it and their squares. Squaring first would lose a small spread."""
    wide = cast(x, x.dtype.computed)
    mean = _mean_wide(wide, axes)
    centered = arithmetic(Scalar.__sub__, wide, mean)
    return mean, centered, arithmetic(lambda value: value * value, centered)


def variance_and_mean(x: Tensor, axes: Collection[int], correction: float) -> tuple[Tensor, Tensor]:
    """The divisor is the count less `correction`. The reduced axes stay, and 16-bit floats give float32."""
    mean, _, squares = _deviations(x, axes)
    count = scalar.cast(scalar.index_value(product(x.shape[axis] for axis in axes)), mean.dtype)
    divisor = apply("maximum", count - correction, 0)
    return arithmetic(lambda total: total / divisor, _reduce_wide("add", squares, axes)), mean


def _scale_and_shift(x: Tensor, scale: Tensor, shift: Tensor | None, dtype: DType) -> Tensor:
    x = arithmetic(Scalar.__mul__, x, cast(scale, x.dtype))
    return cast(x if shift is None else arithmetic(Scalar.__add__, x, cast(shift, x.dtype)), dtype)


def _inverse_deviation(variance: Tensor, epsilon: float) -> Tensor:
    return arithmetic(lambda value: 1 / apply("sqrt", value + epsilon), variance)


def layer_norm(
    x: Tensor, axes: Collection[int], scale: Tensor, shift: Tensor | None, epsilon: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The result, the mean and the inverse standard deviation."""
    mean, centered, squares = _deviations(x, axes)
    inverse = _inverse_deviation(_mean_wide(squares, axes), epsilon)
    return _scale_and_shift(arithmetic(Scalar.__mul__, centered, inverse), scale, shift, x.dtype), mean, inverse


def batch_norm(x: Tensor, scale: Tensor, shift: Tensor, mean: Tensor, variance: Tensor, epsilon: float) -> Tensor:
    """With stored statistics, over axis 1."""
    wide = x.dtype.computed
    scale, shift, mean, variance = (
        cast(reshape(vector, [x.shape[1], *[ONE] * (x.rank - 2)]), wide) for vector in (scale, shift, mean, variance)
    )
    factor = arithmetic(Scalar.__mul__, scale, _inverse_deviation(variance, epsilon))
    return _scale_and_shift(arithmetic(Scalar.__sub__, cast(x, wide), mean), factor, shift, x.dtype)
