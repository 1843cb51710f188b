"""Scatters, scans and sorting, as reductions in which each result looks at every candidate.

    scatter_add(x, indices, values)[i] = x[i] + reduce(add, k, select(indices[k] == i, values[k], 0))

They need no atomics and give the same bits on every run, but their work is quadratic, so large ones are refused.
"""

from collections.abc import Callable, Mapping, Sequence

from tilewright.arithmetic import identity_of
from tilewright.dtypes import DType
from tilewright.errors import Error
from tilewright.graph import scalar
from tilewright.graph.ir import Tensor, compute, new_loops, positions
from tilewright.graph.ops import views
from tilewright.graph.ops.elementwise import common_type, is_nan, pointwise, widen
from tilewright.graph.ops.reductions import reduce_over
from tilewright.graph.ops.views import At, with_axis
from tilewright.graph.scalar import Scalar, apply, select
from tilewright.indexing.expression import ZERO, Index, product
from tilewright.indexing.maps import Bound

_MOST_PAIRS = 1 << 32


def _reduce_pairs(
    combiner: str, shape: Sequence[Index], candidates: Index, term: Callable[[At, Index], Scalar]
) -> Tensor:
    pairs = (product(shape) * candidates).constant
    if pairs is not None and pairs > _MOST_PAIRS:
        raise Error(f"it would compare {pairs} pairs of elements, and the limit is {_MOST_PAIRS}")
    loops = new_loops([candidates])
    return compute(shape, lambda at: reduce_over(combiner, loops, term(at, *positions(loops))))


def scan(combiner: str, x: Tensor, axis: int) -> Tensor:
    """Each element combined with those before it. 16-bit floats give float32."""

    def term(at: At, other: Index) -> Scalar:
        value = widen(x.read(with_axis(at, axis, other)))
        counts = apply("less_equal", scalar.index_value(other), scalar.index_value(at[axis]))
        return select(counts, value, identity_of(combiner, value.dtype))

    return _reduce_pairs(combiner, x.shape, x.shape[axis], term)


def sorting_order(x: Tensor, axis: int, descending: bool) -> Tensor:
    """The positions that sort an axis. Equal elements keep their order, and NaN is the greatest."""

    def is_less(left: Scalar, right: Scalar) -> Scalar:
        return (left < right) | (is_nan(right) & ~is_nan(left))

    def comes_first(at: At, other: Index) -> Scalar:
        rival, own = widen(x.read(with_axis(at, axis, other))), widen(x.read(at))
        low, high = (own, rival) if descending else (rival, own)
        is_earlier = scalar.index_value(other) < scalar.index_value(at[axis])
        return scalar.cast(is_less(low, high) | (~is_less(high, low) & is_earlier), DType.INT64)

    def position(at: At, other: Index) -> Scalar:
        return select(
            ranks.read(with_axis(at, axis, other)).equals(scalar.index_value(at[axis])), scalar.index_value(other), 0
        )

    ranks = _reduce_pairs("add", x.shape, x.shape[axis], comes_first)
    return _reduce_pairs("add", x.shape, x.shape[axis], position)


def _scatter(
    combiner: str | None,
    x: Tensor,
    count: Index,
    hits: Callable[[At, Index], Scalar],
    value: Callable[[At, Index | Scalar], Scalar],
    includes_old: bool = True,
) -> Tensor:
    """Apply `count` updates. Without a combiner, the last that hits an element replaces it."""
    if count is ZERO:
        return x

    def last_hit() -> Tensor:
        return _reduce_pairs("maximum", x.shape, count, lambda at, n: select(hits(at, n), scalar.index_value(n), -1))

    if combiner is None:
        last = last_hit()
        return compute(
            x.shape, lambda at: select(last.read(at) < 0, x.read(at), value(at, apply("maximum", last.read(at), 0)))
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
    combiner: str | None, x: Tensor, coordinates: Mapping[int, Tensor], values: Tensor, owner: str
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

    return _scatter(combiner, x, count, hits, value)
