"""The counterpart of `slices.gather_windows`. A window that hangs over an edge is dropped."""

from collections.abc import Callable, Sequence

from tilewright.graph.ir import Tensor
from tilewright.graph.ops import control, scatters, slices
from tilewright.graph.ops.complexes import Number, Parts, compute_parts
from tilewright.graph.ops.folds import Combine, combiners_of, unknowns
from tilewright.graph.ops.slices import Addressing
from tilewright.graph.ops.views import At
from tilewright.graph.scalar import Scalar, apply, index_value, select
from tilewright.indexing.expression import ONE, ZERO, Index, product
from tilewright.indexing.maps import delinearize


def _plain_combiners(combine: Combine, xs: Parts) -> Sequence[str | None] | None:
    old, new = (unknowns(x.dtype for x in xs) for _ in range(2))
    return [None] * len(xs) if combine(*old, *new) == new else combiners_of(combine, [x.dtype for x in xs])


def scatter_windows(
    combine: Combine, xs: Parts, indices: Tensor, updates: Parts, addressing: Addressing, is_unique: bool, name: str
) -> Parts:
    """An unusual function takes the windows one by one in a loop, which `name` labels, unless no two overlap."""
    x, shape = xs[0], updates[0].shape
    if ZERO in (x.size, updates[0].size):
        return xs
    addressing.assume_batches_agree(x, indices)
    spanned = addressing.spanned_axes(x.rank)
    room = slices.room_for(x, [shape[spanned[axis]] if axis in spanned else ONE for axis in range(x.rank)])

    def place(at: At) -> list[Index | Scalar]:
        starts, offsets = addressing.locate(indices, x.rank, at)

        def coordinate(axis: int) -> Scalar:
            start = slices.as_position(starts[axis])
            fits = ~(start < 0) & apply("less_equal", start, index_value(room[axis]))
            return select(fits, start + index_value(offsets[axis]), -1) if axis in spanned else start

        return [coordinate(axis) if axis in starts else offset for axis, offset in enumerate(offsets)]

    def replace(xs: Sequence[Tensor], extents: Sequence[Index], among_all: Callable[[At], At]) -> Parts:
        def element(at: At) -> Number:
            starts, offsets = addressing.locate(indices, x.rank, among_all(at))
            old = (slices.read_window(part, starts, room, offsets) for part in xs)
            return combine(*old, *(part.read(among_all(at)) for part in updates))

        pairs = zip(xs, compute_parts(extents, element), strict=True)
        return tuple(scatters.scatter(None, part, new, lambda at: place(among_all(at))) for part, new in pairs)

    if combiners := _plain_combiners(combine, xs):
        return tuple(scatters.scatter(*each, place) for each in zip(combiners, xs, updates, strict=True))
    if is_unique:
        return replace(xs, shape, lambda at: at)
    points = [ONE if axis in addressing.window_axes else extent for axis, extent in enumerate(shape)]
    window = [extent if axis in addressing.window_axes else ONE for axis, extent in enumerate(shape)]

    def turn(number: Index, state: list[Tensor]) -> tuple[Parts, Parts]:
        return replace(state, window, lambda at: tuple(map(Index.__add__, at, delinearize(number, points)))), ()

    return tuple(control.scan(turn, xs, product(points), [indices, *updates], name)[0])
