"""Scatters, scans and sorting, as reductions in which each result looks at every candidate.

    scatter_add(x, indices, values)[i] = x[i] + reduce(add, k, select(indices[k] == i, values[k], 0))

They need no atomics and give the same bits on every run, but their work is quadratic.
"""

import math
from collections.abc import Callable, Mapping, Sequence

from tilewright.arithmetic import identity_of
from tilewright.dtypes import DType
from tilewright.graph import scalar
from tilewright.graph.ir import Structured, Tensor, compute, new_loops, positions
from tilewright.graph.ops import views
from tilewright.graph.ops.elementwise import arithmetic, cast, common_type, is_nan, pointwise, require_floats, widen
from tilewright.graph.ops.reductions import reduce, reduce_over
from tilewright.graph.ops.views import At, with_axis
from tilewright.graph.scalar import Scalar, apply, select
from tilewright.graph.sizes import assume_nonnegative
from tilewright.indexing.expression import ZERO, Index, maximum, minimum, product
from tilewright.indexing.maps import Bound


class Pairwise(Structured):
    """Marks the op, so that a front end with another way to run it can weigh the work."""

    pairs: Index


def _reduce_pairs(
    combiner: str, shape: Sequence[Index], candidates: Index, term: Callable[[At, Index], Scalar]
) -> Tensor:
    axes, loops = new_loops(shape), new_loops([candidates])
    result = Pairwise(axes, reduce_over(combiner, loops, term(positions(axes), *positions(loops))))
    result.pairs = result.size * candidates
    return result


def _running(combiner: str, x: Tensor, axis: int, term: Callable[[At, At], Scalar]) -> Tensor:
    """`term` gets the result's place, and one that is not after it."""

    def counted(at: At, other: Index) -> Scalar:
        value = term(at, with_axis(at, axis, other))
        counts = apply("less_equal", scalar.index_value(other), scalar.index_value(at[axis]))
        return select(counts, value, identity_of(combiner, value.dtype))

    return _reduce_pairs(combiner, x.shape, x.shape[axis], counted)


def scan(combiner: str, x: Tensor, axis: int) -> Tensor:
    """Each element combined with those before it. 16-bit floats give float32."""
    return _running(combiner, x, axis, lambda _, other: widen(x.read(other)))


def running_extremum(combiner: str, x: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """The scan, and the last position at which each of its values was met."""
    extrema = scan(combiner, x, axis)

    def position(at: At, other: At) -> Scalar:
        value = widen(x.read(other))
        return select(value.equals(extrema.read(at)) | is_nan(value), scalar.index_value(other[axis]), 0)

    return extrema, _running("maximum", x, axis, position)


def running_log_sum_exp(x: Tensor, axis: int) -> Tensor:
    shifts = arithmetic(lambda top: select(apply("abs", top).equals(math.inf), 0, top), scan("maximum", x, axis))
    totals = _running("add", x, axis, lambda at, other: apply("exp", widen(x.read(other)) - shifts.read(at)))
    return arithmetic(lambda total, shift: apply("log", total) + shift, totals, shifts)


def _is_less(left: Scalar, right: Scalar) -> Scalar:
    return (left < right) | (is_nan(right) & ~is_nan(left))


def insertion_points(rows: Tensor, values: Tensor, after_equals: bool) -> Tensor:
    """Where each value would go in its sorted row. One row may serve all values."""

    def is_passed(at: At, other: Index) -> Scalar:
        entry, value = widen(rows.read([*at[: rows.rank - 1], other])), widen(values.read(at))
        return scalar.cast(~_is_less(value, entry) if after_equals else _is_less(entry, value), DType.INT64)

    common_type(rows, values)
    return _reduce_pairs("add", values.shape, rows.shape[-1], is_passed)


def sorting_order(x: Tensor, axis: int, descending: bool) -> Tensor:
    """The positions that sort an axis. Equal elements keep their order, and NaN is the greatest."""

    def comes_first(at: At, other: Index) -> Scalar:
        rival, own = widen(x.read(with_axis(at, axis, other))), widen(x.read(at))
        low, high = (own, rival) if descending else (rival, own)
        is_earlier = scalar.index_value(other) < scalar.index_value(at[axis])
        return scalar.cast(_is_less(low, high) | (~_is_less(high, low) & is_earlier), DType.INT64)

    def position(at: At, other: Index) -> Scalar:
        return select(
            ranks.read(with_axis(at, axis, other)).equals(scalar.index_value(at[axis])), scalar.index_value(other), 0
        )

    ranks = _reduce_pairs("add", x.shape, x.shape[axis], comes_first)
    return _reduce_pairs("add", x.shape, x.shape[axis], position)


def median_position(x: Tensor, axis: int, skips_nan: bool, owner: str) -> Tensor:
    """Of the lower middle element, or of the first NaN unless those are skipped. The axis stays, with length 1."""
    assume_nonnegative(x.shape[axis] - 1, f"axis {axis} of {list(x.shape)} is empty; it needs at least one element")

    def rank(numbers: Scalar) -> Scalar:
        middle = apply("maximum", numbers - 1, 0) / 2
        return middle if skips_nan else select(numbers < scalar.index_value(x.shape[axis]), numbers, middle)

    numbers = reduce("add", pointwise(lambda value: scalar.cast(~is_nan(widen(value)), DType.INT64), x), [axis], True)
    return views.take_along(sorting_order(x, axis, descending=False), pointwise(rank, numbers), axis, owner)


def _scatter(
    combiner: str | None,
    x: Tensor,
    count: Index,
    hits: Callable[[At, Index], Scalar],
    value: Callable[[At, Index | Scalar], Scalar],
    includes_old: bool = True,
) -> Tensor:
    """Apply `count` updates. Without a combiner, the last that hits an element replaces it. "mean" is one too."""
    if count is ZERO:
        return x

    def last_hit() -> Tensor:
        return _reduce_pairs("maximum", x.shape, count, lambda at, n: select(hits(at, n), scalar.index_value(n), -1))

    if combiner is None:
        last = last_hit()
        return compute(
            x.shape, lambda at: select(last.read(at) < 0, x.read(at), value(at, apply("maximum", last.read(at), 0)))
        )
    if combiner == "mean":
        require_floats(x)
        counts = _reduce_pairs("add", x.shape, count, lambda at, n: scalar.cast(hits(at, n), x.dtype.computed))
        sums = _scatter("add", cast(x, x.dtype.computed), count, hits, value, includes_old)
        return cast(
            arithmetic(lambda total, n: total / apply("maximum", n + int(includes_old), 1), sums, counts), x.dtype
        )
    identity = identity_of(combiner, x.dtype)
    totals = _reduce_pairs(combiner, x.shape, count, lambda at, n: select(hits(at, n), widen(value(at, n)), identity))
    if includes_old:
        return pointwise(lambda old, total: scalar.cast(apply(combiner, widen(old), total), x.dtype), x, totals)
    return pointwise(lambda n, old, total: select(n < 0, old, scalar.cast(total, x.dtype)), last_hit(), x, totals)


def put_along(
    combiner: str | None, x: Tensor, indices: Tensor, values: Tensor, axis: int, owner: str, includes_old: bool
) -> Tensor:
    """The counterpart of `take_along`. `indices` may be smaller than `x` and `values` on any axis."""
    common_type(x, values)
    if indices.size is ZERO:
        return x
    targets = pointwise(lambda index: views.checked_position(index, x, axis, owner, wraps=False), indices)

    def covered(at: At) -> list[Bound]:
        return list(map(Bound, with_axis(at, axis), with_axis(indices.shape, axis)))

    def hits(at: At, update: Index) -> Scalar:
        target = targets.read(with_axis(at, axis, update), covered(at))
        return scalar.within(covered(at)) & target.equals(scalar.index_value(at[axis]))

    def value(at: At, update: Index | Scalar) -> Scalar:
        return scalar.restrict(views.lookup(values, [*at[:axis], update, *at[axis + 1 :]], owner), tuple(covered(at)))

    return _scatter(combiner, x, indices.shape[axis], hits, value, includes_old)


def put_coordinates(
    combiner: str | None,
    x: Tensor,
    coordinates: Mapping[int, Tensor],
    values: Tensor,
    owner: str,
    includes_old: bool = True,
) -> Tensor:
    """The counterpart of `take_coordinates`. `values` broadcasts to what that would give."""
    before, points, after = views.selection(x, coordinates)
    count, outer, inner = product(points), [x.shape[axis] for axis in before], [x.shape[axis] for axis in after]
    values = views.reshape(views.expand(values, [*outer, *points, *inner]), [*outer, count, *inner])

    def checked(axis: int) -> Tensor:
        indices = pointwise(lambda index: views.checked_position(index, x, axis, owner, wraps=True), coordinates[axis])
        return views.reshape(views.expand(indices, points), [count])

    targets = {axis: checked(axis) for axis in coordinates}

    def hits(at: At, update: Index) -> Scalar:
        result: Scalar = scalar.TRUE
        for axis, target in targets.items():
            result = result & target.read([update]).equals(scalar.index_value(at[axis]))
        return result

    def value(at: At, update: Index | Scalar) -> Scalar:
        return views.lookup(values, [*(at[axis] for axis in before), update, *(at[axis] for axis in after)], owner)

    return _scatter(combiner, x, count, hits, value, includes_old)


def edge_padding_gradient(gradient: Tensor, axis: int, before: Index, length: Index) -> Tensor:
    """Padding that repeats the edges sends them the gradients of all their copies."""

    def term(at: At, other: Index) -> Scalar:
        source = scalar.index_value(minimum(maximum(other - before, 0), length - 1))
        return select(source.equals(scalar.index_value(at[axis])), widen(gradient.read(with_axis(at, axis, other))), 0)

    return _reduce_pairs("add", with_axis(gradient.shape, axis, length), gradient.shape[axis], term)
