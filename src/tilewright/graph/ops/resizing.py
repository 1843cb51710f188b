"""Resampling, one axis at a time. Each new element has a coordinate among the old ones, and weighs those around it."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

from tilewright.dtypes import DType
from tilewright.graph.ir import Tensor, compute, new_loops
from tilewright.graph.ops import views
from tilewright.graph.ops.activations import clamp
from tilewright.graph.ops.elementwise import widen
from tilewright.graph.ops.reductions import reduce_over
from tilewright.graph.ops.views import At, with_axis
from tilewright.graph.scalar import Scalar, apply, cast, index_value, select
from tilewright.indexing.expression import Index, as_index

Coordinate = Callable[[Index], Scalar]  # of a new position; a float


@dataclass(frozen=True)
class Filter:
    reach: int  # from this distance on, the weight is zero
    weight: Callable[[Scalar], Scalar]  # of a distance that is not negative


LINEAR = Filter(1, lambda distance: apply("maximum", 1 - distance, 0))


def cubic(a: float) -> Filter:
    """Keys's kernel."""

    def weight(d: Scalar) -> Scalar:
        return select(d < 1, (d * (a + 2) - (a + 3)) * d * d + 1, select(d < 2, (((d - 5) * d + 8) * d - 4) * a, 0))

    return Filter(2, weight)


def repeat(x: Tensor, axis: int, factor: int) -> Tensor:
    shape = with_axis(x.shape, axis, x.shape[axis] * factor)
    return compute(shape, lambda at: x.read(with_axis(at, axis, at[axis] // factor)))


def _inside(position: Scalar, length: Index) -> Scalar:
    return clamp(cast(position, DType.INT64), 0, index_value(length - 1))


def nearest(x: Tensor, axis: int, count: Index, coordinate: Coordinate, owner: str) -> Tensor:
    """The coordinates have been rounded. One beyond an edge takes that edge."""
    positions = compute([count], lambda at: _inside(coordinate(at[0]), x.shape[axis]))
    return views.take(x, positions, axis, owner, wraps=False)


def interpolate(
    x: Tensor,
    axis: int,
    count: Index,
    coordinate: Coordinate,
    kernel: Filter,
    excludes_outside: bool,
    widening: tuple[Scalar, Index] | None,
    owner: str,
) -> Tensor:
    """`widening` stretches the filter against aliasing: the factor, and a whole number that is no less."""
    length, half = x.shape[axis], widening[1] * kernel.reach if widening else as_index(kernel.reach)

    def position(new: Index, tap: Index) -> Scalar:
        return apply("floor", center := coordinate(new)) + cast(index_value(tap + 1 - half), center.dtype)

    def weight(at: At) -> Scalar:
        distance = apply("abs", (old := position(*at)) - coordinate(at[0]))
        result = kernel.weight(distance / cast(widening[0], distance.dtype) if widening else distance)
        return select(cast(_inside(old, length), old.dtype).equals(old), result, 0) if excludes_outside else result

    def over_taps(term: Callable[[Index], Scalar]) -> Scalar:
        if not widening:
            return functools.reduce(Scalar.__add__, map(term, map(as_index, range(2 * kernel.reach))))
        loops = new_loops([2 * half])
        return reduce_over("add", loops, term(loops[0]))

    def share(at: At) -> Scalar:
        return cast(weights.read(at) / totals.read(at[:1]), x.dtype.computed)

    def term(at: At, tap: Index) -> Scalar:
        old = views.lookup(x, [*at[:axis], positions.read([at[axis], tap]), *at[axis + 1 :]], owner, wraps=False)
        factor = shares.read([at[axis], tap])
        return select(factor.equals(0), 0, widen(old) * factor)

    weights = compute([count, 2 * half], weight)
    totals = compute([count], lambda at: over_taps(lambda tap: weights.read([at[0], tap])))
    shares, positions = compute(weights.shape, share), compute(weights.shape, lambda at: _inside(position(*at), length))
    return compute(with_axis(x.shape, axis, count), lambda at: over_taps(functools.partial(term, at)))


def fill_outside(x: Tensor, axis: int, coordinate: Coordinate, length: Index, fill: float) -> Tensor:
    """Where the coordinate lies beyond the `length` old elements."""

    def element(at: At) -> Scalar:
        place = coordinate(at[axis])
        return select((place < 0) | (place > cast(index_value(length - 1), place.dtype)), fill, x.read(at))

    return compute(x.shape, element)
