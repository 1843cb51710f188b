"""Ops that move data without computing."""

from collections.abc import Collection, Mapping, Sequence

from tilewright.dtypes import DType
from tilewright.errors import Error
from tilewright.graph import scalar
from tilewright.graph.ir import Assembled, Tensor, compute, new_loops, origin_of
from tilewright.graph.scalar import Load, Scalar
from tilewright.graph.sizes import assume_equal, assume_nonnegative
from tilewright.indexing.expression import ONE, ZERO, Index, maximum, minimum, product, total
from tilewright.indexing.maps import Bound, IndexMap, Shape, delinearize, linearize, offset_of

At = tuple[Index, ...]


def normalize_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise Error(f"axis {axis} is out of range for rank {rank}; use {-rank} to {rank - 1}")
    return axis % rank


def with_axis(values: Sequence[Index], axis: int, *replacement: Index) -> At:
    return (*values[:axis], *replacement, *values[axis + 1 :])


def full(shape: Sequence[Index], value: Scalar) -> Tensor:
    for extent in shape:
        assume_nonnegative(extent, f"the shape {list(shape)} has a negative size")
    return compute(shape, lambda _: value)


def from_sizes(sizes: Sequence[Index]) -> Tensor:
    """A vector that holds the given sizes."""

    def element(at: At) -> Scalar:
        value: Scalar = scalar.literal(0, DType.INT64)
        for position, extent in enumerate(sizes):
            value = scalar.select(scalar.within([Bound(at[0] - position, ONE)]), scalar.index_value(extent), value)
        return value

    return compute([len(sizes)], element)


def sequence(count: Index, start: Scalar, step: Scalar) -> Tensor:
    first, stride = scalar.index_of(start), scalar.index_of(step)

    def element(at: At) -> Scalar:
        if first and stride and start.dtype is DType.INT64:
            return scalar.index_value(first + at[0] * stride)
        return start + scalar.cast(scalar.index_value(at[0]), step.dtype) * step

    return compute([count], element)


def reshape(x: Tensor, shape: Sequence[Index]) -> Tensor:
    problem = f"cannot reshape {list(x.shape)} to {list(shape)}: the element counts must agree"
    assume_equal(x.size, product(shape), problem)
    for extent in shape:
        assume_nonnegative(extent, problem)
    if x.size is ZERO:
        return full(shape, scalar.literal(0, x.dtype))

    def element(at: At) -> Scalar:
        digits = iter(delinearize(linearize(at, shape), [extent for extent in x.shape if extent is not ONE]))
        return x.read(ZERO if extent is ONE else next(digits) for extent in x.shape)

    return compute(shape, element)


def transpose(x: Tensor, order: Sequence[int]) -> Tensor:
    if sorted(order) != list(range(x.rank)):
        raise Error(f"{list(order)} is not a permutation of the {x.rank} axes")
    if isinstance(x, Assembled):  # a view of it could not be stored without a copy
        return x.transposed(order)
    return compute([x.shape[axis] for axis in order], lambda at: x.read(at[order.index(a)] for a in range(x.rank)))


def broadcast_shape(*shapes: Sequence[Index]) -> Shape:
    problem = f"cannot broadcast {' with '.join(str(list(shape)) for shape in shapes)}: sizes must agree or be 1"
    result = [ONE] * max(map(len, shapes))
    for shape in shapes:
        for axis, extent in enumerate(shape, len(result) - len(shape)):
            if extent is not ONE:
                result[axis] = extent if result[axis] is ONE else assume_equal(result[axis], extent, problem)
    return tuple(result)


def broadcast_indices(shape: Sequence[Index], at: Sequence[Index]) -> At:
    return tuple(ZERO if n is ONE else index for n, index in zip(shape, at[len(at) - len(shape) :], strict=True))


def expand(x: Tensor, shape: Sequence[Index]) -> Tensor:
    for extent in shape:
        assume_nonnegative(extent, f"the shape {list(shape)} has a negative size")
    return compute(broadcast_shape(x.shape, shape), lambda at: x.read(broadcast_indices(x.shape, at)))


def strided_slice(x: Tensor, axis: int, start: Index, count: Index, step: int = 1) -> Tensor:
    """The caller has clamped the range to the axis."""
    return compute(with_axis(x.shape, axis, count), lambda at: x.read(with_axis(at, axis, start + at[axis] * step)))


def clamp_position(position: Index, length: Index, lowest: int, highest: Index) -> Index:
    """An end of a slice. A negative one counts from the end of the axis."""
    if position.is_below(0):
        return minimum(maximum(position + length, lowest), highest)
    assume_nonnegative(position, "")
    return minimum(position, highest)


def replace_slice(x: Tensor, part: Tensor, axis: int, start: Index, step: int) -> Tensor:
    def element(at: At) -> Scalar:
        distance = at[axis] - start
        bounds = [Bound(distance // step, part.shape[axis]), Bound(distance % step, ONE)]
        return scalar.select(
            scalar.within(bounds), part.read(with_axis(at, axis, distance // step), bounds), x.read(at)
        )

    return compute(x.shape, element)


def flip(x: Tensor, axes: Collection[int]) -> Tensor:
    return compute(x.shape, lambda at: x.read(x.shape[a] - 1 - i if a in axes else i for a, i in enumerate(at)))


def tile(x: Tensor, shape: Sequence[Index]) -> Tensor:
    """Repeat `x` until it fills `shape`, which may have more axes in front."""
    return compute(shape, lambda at: x.read(map(Index.__mod__, at[len(shape) - x.rank :], x.shape)))


def diagonal(x: Tensor, rows: int, columns: int, offset: int, length: Index) -> Tensor:
    """The other axes come first."""
    others = [axis for axis in range(x.rank) if axis not in (rows, columns)]

    def element(at: At) -> Scalar:
        place = dict(zip(others, at, strict=False)) | {rows: at[-1] - min(offset, 0), columns: at[-1] + max(offset, 0)}
        return x.read(place[axis] for axis in range(x.rank))

    return compute([*(x.shape[axis] for axis in others), length], element)


def replace_diagonal(x: Tensor, part: Tensor, rows: int, columns: int, offset: int) -> Tensor:
    def element(at: At) -> Scalar:
        others = [index for axis, index in enumerate(at) if axis not in (rows, columns)]
        step = at[rows] + min(offset, 0)
        value = part.read([*others, step], [Bound(step, part.shape[-1])])
        is_on = scalar.index_value(at[columns]).equals(scalar.index_value(at[rows] + offset))
        return scalar.select(is_on, value, x.read(at))

    return compute(x.shape, element)


def strided(vector: Tensor, shape: Sequence[Index], start: Index, strides: Sequence[Index]) -> Tensor:
    last = start + offset_of([extent - 1 for extent in shape], strides)
    assume_nonnegative(vector.size - 1 - last, f"the strides {list(strides)} reach beyond {vector.size} elements")
    return compute(shape, lambda at: vector.read([start + offset_of(at, strides)]))


def replace_strided(
    x: Tensor, part: Tensor, start: Index, strides: Sequence[Index], part_strides: Sequence[Index]
) -> Tensor:
    """`x` and `part` lie in one storage, `part` from `start`. The axes of `part` must not interleave."""
    axes = [axis for axis, extent in enumerate(part.shape) if extent is not ONE]
    if any(part_strides[axis].constant is None for axis in axes):
        raise Error("the strides must be constants")
    axes.sort(key=lambda axis: -part_strides[axis].offset)
    for number, axis in enumerate(axes):
        reach = total((part.shape[inner] - 1) * part_strides[inner] for inner in axes[number + 1 :])
        if not reach.is_below(part_strides[axis]):
            raise Error("the elements to write may overlap")

    def element(at: At) -> Scalar:
        rest, digits = offset_of(at, strides) - start, [ZERO] * part.rank
        for axis in axes:
            digits[axis], rest = rest // part_strides[axis], rest % part_strides[axis]
        bounds = [*map(Bound, digits, part.shape), Bound(rest, ONE)]
        return scalar.select(scalar.within(bounds), part.read(digits, bounds), x.read(at))

    return compute(x.shape, element)


def windows_along(x: Tensor, axis: int, length: Index, step: int) -> Tensor:
    """`axis` then counts the windows, and a new last axis runs through each."""
    shape = [*with_axis(x.shape, axis, (x.shape[axis] - length) // step + 1), length]
    return compute(shape, lambda at: x.read(with_axis(at[:-1], axis, at[axis] * step + at[-1])))


def read_padded(x: Tensor, at: Sequence[Index], bounds: Sequence[Bound], fill: Scalar) -> Scalar:
    value = x.read(at, bounds)
    return value if fill is scalar.literal(0, x.dtype) else scalar.select(scalar.within(bounds), value, fill)


def pad(x: Tensor, before: Sequence[Index], after: Sequence[Index], fill: Scalar) -> Tensor:
    """Negative amounts cut."""
    shape = [total(sizes) for sizes in zip(before, x.shape, after, strict=True)]
    for extent in shape:
        assume_nonnegative(extent, f"padding cuts more than the shape {list(x.shape)} has")

    def element(at: At) -> Scalar:
        inner = [index - low for index, low in zip(at, before, strict=True)]
        bounds = [Bound(index, extent) for index, extent in zip(inner, x.shape, strict=True)]
        return read_padded(x, inner, bounds, fill)

    return compute(shape, element)


def concatenate(parts: Sequence[Tensor], axis: int) -> Tensor:
    first = parts[0]
    problem = f"cannot join {[list(part.shape) for part in parts]} along axis {axis}: the other sizes must agree"
    if any(part.rank != first.rank or part.dtype is not first.dtype for part in parts):
        raise Error(f"{problem}, as must the types")
    shape = with_axis(first.shape, axis, total(part.shape[axis] for part in parts))
    for part in parts:
        for left, right in zip(with_axis(shape, axis), with_axis(part.shape, axis), strict=True):
            assume_equal(left, right, problem)

    def join(parts: Sequence[Tensor], at: At, start: Index) -> Scalar:
        """Halving keeps the expression shallow however many parts there are."""
        if len(parts) == 1:
            return parts[0].read(with_axis(at, axis, at[axis] - start), [Bound(at[axis] - start, parts[0].shape[axis])])
        low, high = parts[: len(parts) // 2], parts[len(parts) // 2 :]
        middle = start + total(part.shape[axis] for part in low)
        return scalar.select(scalar.within([Bound(at[axis], middle)]), join(low, at, start), join(high, at, middle))

    return compute(shape, lambda at: join(parts, at, ZERO))


def checked_position(position: Scalar, x: Tensor, axis: int, owner: str, wraps: bool) -> Scalar:
    """Always within the axis: any other ends the call in an error. With `wraps`, negative ones count from the end."""
    if position.dtype.is_float:
        raise Error(f"indices must be integers, not {position.dtype}")
    extent = x.shape[axis]
    value, length = scalar.cast(position, DType.INT64), scalar.index_value(extent)
    value = scalar.select(value < 0, value + length, value) if wraps else value
    lowest = f"-{extent}" if wraps else "0"
    place = f"axis {axis} of {x.name!r}, in {owner}"
    message = f"an index{origin_of(position)} is out of range; use {lowest} to {extent - 1} ({place})"
    return scalar.select(scalar.check(~(value < 0) & (value < length), message), value, 0)


def lookup(x: Tensor, at: Sequence[Index | Scalar], owner: str, wraps: bool = True) -> Scalar:
    """Read `x` where some coordinates are data."""
    indices, lookups, bounds = [], [], []
    for axis, (position, extent) in enumerate(zip(at, x.shape, strict=True)):
        if isinstance(position, Scalar):
            value = checked_position(position, x, axis, owner, wraps)
            if known := scalar.index_of(value):
                position = known
            else:
                (position,) = new_loops([extent])
                lookups.append((position, value))
                bounds.append(Bound(ZERO, extent))  # an empty axis has no element 0 to fall back on
        indices.append(position)
    return Load(x, IndexMap(tuple(indices)).restrict(bounds), tuple(lookups)) if lookups else x.read(indices)


def take(x: Tensor, indices: Tensor, axis: int, owner: str, wraps: bool = True) -> Tensor:
    """`owner` names the op in the error that an index out of range raises."""
    end = axis + indices.rank
    shape = with_axis(x.shape, axis, *indices.shape)
    return compute(shape, lambda at: lookup(x, [*at[:axis], indices.read(at[axis:end]), *at[end:]], owner, wraps))


def take_points(x: Tensor, indices: Tensor, batch_rank: int, owner: str) -> Tensor:
    """The last axis of `indices` holds coordinates into the axes of `x` that follow the batch axes."""
    if not 0 <= batch_rank < indices.rank:
        raise Error(f"indices of rank {indices.rank} cannot have {batch_rank} batch axes and one for coordinates")
    depth, end = indices.shape[-1].constant, indices.rank - 1
    if depth is None or batch_rank + depth > x.rank:
        raise Error(f"the last size of the indices is {indices.shape[-1]}; it must be at most {x.rank - batch_rank}")
    for left, right in zip(x.shape[:batch_rank], indices.shape, strict=False):
        assume_equal(left, right, f"the batch sizes of {list(x.shape)} and {list(indices.shape)} must agree")

    def element(at: At) -> Scalar:
        point = [indices.read([*at[:end], ZERO + axis]) for axis in range(depth)]
        return lookup(x, [*at[:batch_rank], *point, *at[end:]], owner)

    return compute([*indices.shape[:-1], *x.shape[batch_rank + depth :]], element)


def take_along(x: Tensor, indices: Tensor, axis: int, owner: str) -> Tensor:
    """Each element of `indices` replaces one of its own coordinates."""
    if indices.size is ZERO:
        return full(indices.shape, scalar.literal(0, x.dtype))
    return compute(
        indices.shape, lambda at: lookup(x, [*at[:axis], indices.read(at), *at[axis + 1 :]], owner, wraps=False)
    )


def selection(x: Tensor, coordinates: Mapping[int, Tensor]) -> tuple[list[int], Shape, list[int]]:
    """NumPy's rule for indexing by arrays: the axes before the points, the shape of the points, and the axes after."""
    others = [axis for axis in range(x.rank) if axis not in coordinates]
    first = min(coordinates) if max(coordinates) - min(coordinates) < len(coordinates) else 0
    return others[:first], broadcast_shape(*(indices.shape for indices in coordinates.values())), others[first:]


def take_coordinates(x: Tensor, coordinates: Mapping[int, Tensor], owner: str) -> Tensor:
    """`coordinates` has a tensor of indices for some of the axes."""
    before, points, after = selection(x, coordinates)
    end = len(before) + len(points)

    def element(at: At) -> Scalar:
        place: dict[int, Index | Scalar] = dict(zip(before + after, at[: len(before)] + at[end:], strict=True))
        place |= {
            axis: indices.read(broadcast_indices(indices.shape, at[:end])) for axis, indices in coordinates.items()
        }
        return lookup(x, [place[axis] for axis in range(x.rank)], owner)

    return compute([*(x.shape[axis] for axis in before), *points, *(x.shape[axis] for axis in after)], element)
