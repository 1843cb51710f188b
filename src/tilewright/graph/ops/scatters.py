"""Stores at computed positions."""

from collections.abc import Callable, Mapping, Sequence

from tilewright.arithmetic import identity_of
from tilewright.dtypes import DType
from tilewright.graph import scalar
from tilewright.graph.ir import REPLACE, Assembled, Piece, Structured, Tensor, compute, new_loops, positions
from tilewright.graph.ops import views
from tilewright.graph.ops.elementwise import arithmetic, cast, common_type, require_floats, widen
from tilewright.graph.ops.reductions import reduce_over
from tilewright.graph.ops.views import At, with_axis
from tilewright.graph.scalar import Scalar, apply, select
from tilewright.graph.sizes import assume_nonnegative
from tilewright.indexing.expression import ONE, ZERO, Index, maximum, minimum
from tilewright.indexing.maps import Bound, Shape

Place = Callable[[At], Sequence[Index | Scalar]]


def scattered_piece(combiner: str, shape: Shape, updates: Tensor, place: Place) -> Piece:
    axes = new_loops(updates.shape)
    indices, lookups = [], []
    for position, extent in zip(place(positions(axes)), shape, strict=True):
        if isinstance(position, Scalar):
            values = Structured(axes, scalar.cast(position, DType.INT64))
            (position,) = new_loops([extent])
            lookups.append((position, values))
        indices.append(position)
    return Piece(updates, axes, tuple(indices), tuple(lookups), combiner)


def scatter(combiner: str | None, x: Tensor, updates: Tensor, place: Place, includes_old: bool = True) -> Tensor:
    """`x` with each update at its place. `combiner` is add, multiply, maximum, minimum or mean; None replaces.

    A coordinate is data, or an index that tells the values of its loops apart. An update whose data is out of range
    is dropped. Unless `includes_old`, an element that is hit forgets its own value.
    """
    dtype = common_type(x, updates)
    if updates.size is ZERO:
        return x

    def everywhere(value: float) -> Tensor:
        return views.full(updates.shape, scalar.literal(value, x.dtype))

    if combiner == "mean":
        require_floats(x)
        x = cast(x, dtype.computed)
        counts = scatter("add", views.full(x.shape, scalar.literal(0, x.dtype)), everywhere(1), place)
        sums = scatter("add", x, cast(updates, x.dtype), place, includes_old)
        return cast(
            arithmetic(lambda total, n: total / apply("maximum", n + int(includes_old), 1), sums, counts), dtype
        )
    if combiner and dtype.bytes < 4:  # sums need the precision, and atomic instructions the width
        wide = DType.FLOAT32 if dtype.is_float else DType.INT32
        return cast(scatter(combiner, cast(x, wide), cast(updates, wide), place, includes_old), dtype)
    axes = new_loops(x.shape)
    pieces = [Piece(x, axes, positions(axes))]
    if combiner and not includes_old:
        pieces.append(scattered_piece(REPLACE, x.shape, everywhere(identity_of(combiner, dtype)), place))
    return Assembled(dtype, x.shape, (*pieces, scattered_piece(combiner or REPLACE, x.shape, updates, place)))


def checked(position: Scalar, x: Tensor, axis: int, owner: str, wraps: bool) -> Scalar:
    """A coordinate whose update, if it is out of range, is dropped and also ends the call in an error."""
    safe, given = views.checked_position(position, x, axis, owner, wraps), scalar.cast(position, DType.INT64)
    return select(safe.equals(given) | safe.equals(given + scalar.index_value(x.shape[axis] * wraps)), safe, -1)


def put_along(
    combiner: str | None,
    x: Tensor,
    indices: Tensor,
    values: Tensor,
    axis: int,
    owner: str,
    includes_old: bool = True,
    wraps: bool = False,
) -> Tensor:
    """The counterpart of `take_along`. `indices` may be smaller than `x` and `values` on any axis."""
    if indices.size is ZERO:
        return x
    problem = f"indices of {list(indices.shape)} must fit in {list(values.shape)} and, off the axis, {list(x.shape)}"
    for extent, *limits in zip(indices.shape, values.shape, with_axis(x.shape, axis, indices.shape[axis]), strict=True):
        for limit in limits:
            assume_nonnegative(limit - extent, problem)

    def place(at: At) -> list[Index | Scalar]:
        return [*at[:axis], checked(indices.read(at), x, axis, owner, wraps), *at[axis + 1 :]]

    def element(at: At) -> Scalar:
        row = with_axis(at, axis, ZERO)
        is_hit = checked(indices.read(row), x, axis, owner, wraps).equals(scalar.index_value(at[axis]))
        return select(is_hit, values.read(row), x.read(at))

    # One value in each row of a constant, as in the gradient of a loss, fuses into its readers and is never stored.
    is_one_hot = indices.shape == with_axis(x.shape, axis, ONE) and isinstance(x, Structured) and not x.operands
    if is_one_hot and not combiner and common_type(x, values) and not x.size.is_below(1):
        return compute(x.shape, element)
    return scatter(combiner, x, compute(indices.shape, values.read), place, includes_old)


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
    shape = [*(x.shape[axis] for axis in before), *points, *(x.shape[axis] for axis in after)]
    end = len(before) + len(points)

    def place(at: At) -> list[Index | Scalar]:
        found: dict[int, Index | Scalar] = dict(zip(before + after, at[: len(before)] + at[end:], strict=True))
        for axis, indices in coordinates.items():
            found[axis] = checked(indices.read(views.broadcast_indices(indices.shape, at[:end])), x, axis, owner, True)
        return [found[axis] for axis in range(x.rank)]

    return scatter(combiner, x, views.reshape(views.expand(values, shape), shape), place, includes_old)


def put_points(combiner: str | None, x: Tensor, indices: Tensor, values: Tensor, owner: str) -> Tensor:
    """The counterpart of `take_points`, without batch axes."""
    shape, end = views.take_points(x, indices, 0, owner).shape, indices.rank - 1

    def place(at: At) -> list[Index | Scalar]:
        axes = range(indices.shape[-1].offset)
        return [*(checked(indices.read([*at[:end], ONE * axis]), x, axis, owner, True) for axis in axes), *at[end:]]

    return scatter(combiner, x, views.reshape(values, shape), place)


def edge_padding_gradient(gradient: Tensor, axis: int, before: Index, length: Index) -> Tensor:
    """Padding that repeats the edges sends them the gradients of all their copies."""
    padded = gradient.shape[axis]

    def read(at: At, position: Index) -> Scalar:
        return widen(gradient.read(with_axis(at, axis, position), [Bound(position, padded)]))

    def copies(at: At, edge: Index, start: Index, count: Index) -> Scalar:
        loops = new_loops([maximum(minimum(count, padded), 0)])
        total = compute(
            with_axis(gradient.shape, axis, ONE),
            lambda row: reduce_over("add", loops, read(row, start + positions(loops)[0])),
        )
        return select(scalar.within([Bound(at[axis] - edge, ONE)]), total.read(with_axis(at, axis, ZERO)), 0)

    def element(at: At) -> Scalar:
        end = maximum(before + length, 0)
        return read(at, at[axis] + before) + copies(at, ZERO, ZERO, before) + copies(at, length - 1, end, padded - end)

    return compute(with_axis(gradient.shape, axis, length), element)
