"""Windows of a tensor whose places may be data. A window that is read is moved to lie within the tensor."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tilewright.dtypes import DType
from tilewright.graph import scalar
from tilewright.graph.ir import Tensor, compute, new_loops
from tilewright.graph.ops.views import At, read_padded
from tilewright.graph.scalar import Load, Scalar, apply, select
from tilewright.graph.sizes import assume_equal, assume_nonnegative
from tilewright.indexing.expression import ONE, ZERO, Index, as_index, ceil_divide, maximum
from tilewright.indexing.maps import Bound, IndexMap


def broadcast_to_axes(x: Tensor, shape: Sequence[Index], axes: Sequence[int]) -> Tensor:
    """`axes` says where in `shape` each axis of `x` goes."""
    problem = f"cannot broadcast {list(x.shape)} to {list(shape)}"
    for extent in shape:
        assume_nonnegative(extent, problem)
    for extent, axis in zip(x.shape, axes, strict=True):
        if extent is not ONE:
            assume_equal(extent, shape[axis], problem)
    return compute(shape, lambda at: x.read(ZERO if n is ONE else at[a] for n, a in zip(x.shape, axes, strict=True)))


def coordinate(shape: Sequence[Index], axis: int, dtype: DType) -> Tensor:
    """Each element's position along one axis."""
    return compute(shape, lambda at: scalar.cast(scalar.index_value(at[axis]), dtype))


def box(x: Tensor, starts: Sequence[Index], ends: Sequence[Index], steps: Sequence[Index]) -> Tensor:
    for start, end, extent in zip(starts, ends, x.shape, strict=True):
        for gap in (start, end - start, extent - end):
            assume_nonnegative(gap, f"the slice from {start} to {end} does not lie within a size of {extent}")
    shape = [ceil_divide(end - start, step) for start, end, step in zip(starts, ends, steps, strict=True)]
    return compute(shape, lambda at: x.read(start + i * step for start, i, step in zip(starts, at, steps, strict=True)))


def spread(x: Tensor, gaps: Sequence[Index], fill: Scalar) -> Tensor:
    """With `gaps` elements of `fill` between neighbours."""
    if all(gap is ZERO for gap in gaps):
        return x

    def element(at: At) -> Scalar:
        bounds = [Bound(index % (gap + 1), ONE) for index, gap in zip(at, gaps, strict=True)]
        return read_padded(x, [index // (gap + 1) for index, gap in zip(at, gaps, strict=True)], bounds, fill)

    return compute([n + maximum(n - 1, 0) * gap for n, gap in zip(x.shape, gaps, strict=True)], element)


def as_position(value: Scalar) -> Scalar:
    """As int64, without wrapping."""
    return scalar.cast(apply("minimum", value, 2**63 - 1) if value.dtype is DType.UINT64 else value, DType.INT64)


def _clamped(value: Scalar, highest: Index) -> Scalar:
    return apply("minimum", apply("maximum", as_position(value), 0), scalar.index_value(highest))


def room_for(x: Tensor, sizes: Sequence[Index]) -> list[Index]:
    room = [extent - size for extent, size in zip(x.shape, sizes, strict=True)]
    for spare in room:
        assume_nonnegative(spare, f"a window of {list(sizes)} does not fit in {list(x.shape)}")
    return room


def read_window(x: Tensor, starts: Mapping[int, Scalar], room: Sequence[Index], offsets: Sequence[Index]) -> Scalar:
    """Only the start is looked up, so neighbours within a window are known to be neighbours."""
    indices, lookups = list(offsets), []
    for axis, start in starts.items():
        value = _clamped(start, room[axis])
        if (position := ZERO if room[axis] is ZERO else scalar.index_of(value)) is None:
            (position,) = new_loops([room[axis] + 1])
            lookups.append((position, value))
        indices[axis] += position
    return Load(x, IndexMap(tuple(indices)), tuple(lookups)) if lookups else x.read(indices)


def window_at(x: Tensor, starts: Sequence[Scalar], sizes: Sequence[Index]) -> Tensor:
    room = room_for(x, sizes)
    return compute(sizes, lambda at: read_window(x, dict(enumerate(starts)), room, at))


def replace_window(x: Tensor, part: Tensor, starts: Sequence[Scalar]) -> Tensor:
    room = room_for(x, part.shape)
    if part.size is ZERO:
        return x

    def element(at: At) -> Scalar:
        is_inside: Scalar = scalar.TRUE
        distances = {}
        for axis in (axis for axis, spare in enumerate(room) if spare is not ZERO):
            distance = distances[axis] = scalar.index_value(at[axis]) - _clamped(starts[axis], room[axis])
            is_inside = is_inside & ~(distance < 0) & (distance < scalar.index_value(part.shape[axis]))
        offsets = [ZERO if axis in distances else index for axis, index in enumerate(at)]
        value = read_window(part, distances, [extent - 1 for extent in part.shape], offsets)
        return select(is_inside, scalar.restrict(value, (Bound(ZERO, part.size),)), x.read(at))

    return compute(x.shape, element)


@dataclass(frozen=True)
class Addressing:
    """How a tensor of indices places many windows in an operand. All the windows together are one tensor too."""

    window_axes: Sequence[int]  # of the windows' tensor; its other axes are those of the indices
    collapsed_axes: Sequence[int]  # of the operand: a window is 1 long there, and has no such axis
    batch_axes: Sequence[int]  # of the operand: likewise, and they run with `index_batch_axes`
    index_batch_axes: Sequence[int]
    indexed_axes: Sequence[int]  # of the operand, one for each coordinate of a start
    coordinate_axis: int  # of the indices; one past the last if a start is a single number

    def spanned_axes(self, rank: int) -> dict[int, int]:
        """For each axis of the operand that a window has, the axis of the windows' tensor."""
        axes = (axis for axis in range(rank) if axis not in (*self.collapsed_axes, *self.batch_axes))
        return dict(zip(axes, self.window_axes, strict=True))

    def locate(self, indices: Tensor, rank: int, at: At) -> tuple[dict[int, Scalar], list[Index]]:
        """Where in the operand an element of the windows lies: the starts that are data, and what is added to them."""
        point = [index for axis, index in enumerate(at) if axis not in self.window_axes]

        def index_at(number: int) -> list[Index]:
            return [*point[: self.coordinate_axis], as_index(number), *point[self.coordinate_axis :]][: indices.rank]

        offsets = {axis: at[own] for axis, own in self.spanned_axes(rank).items()}
        offsets |= {axis: index_at(0)[own] for axis, own in zip(self.batch_axes, self.index_batch_axes, strict=True)}
        starts = {axis: indices.read(index_at(number)) for number, axis in enumerate(self.indexed_axes)}
        return starts, [offsets.get(axis, ZERO) for axis in range(rank)]

    def assume_batches_agree(self, x: Tensor, indices: Tensor) -> None:
        problem = f"the batch sizes of {list(x.shape)} and {list(indices.shape)} must agree"
        for axis, own in zip(self.batch_axes, self.index_batch_axes, strict=True):
            assume_equal(x.shape[axis], indices.shape[own], problem)


def gather_windows(x: Tensor, indices: Tensor, addressing: Addressing, sizes: Sequence[Index]) -> Tensor:
    addressing.assume_batches_agree(x, indices)
    shape = [extent for axis, extent in enumerate(indices.shape) if axis != addressing.coordinate_axis]
    for axis, own in addressing.spanned_axes(x.rank).items():
        shape.insert(own, sizes[axis])
    if ZERO in shape:
        return compute(shape, lambda _: scalar.literal(0, x.dtype))
    room = room_for(x, [ONE if axis in addressing.collapsed_axes else size for axis, size in enumerate(sizes)])

    def element(at: At) -> Scalar:
        starts, offsets = addressing.locate(indices, x.rank, at)
        return read_window(x, starts, room, offsets)

    return compute(shape, element)
