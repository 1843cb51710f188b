"""Short ways to say common views, and padding that copies elements."""

from collections.abc import Callable, Sequence

from tilewright.graph.hints import is_for_cpu
from tilewright.graph.ir import Assembled, Piece, Tensor, compute, positions
from tilewright.graph.ops import views
from tilewright.graph.ops.views import with_axis
from tilewright.graph.scalar import Scalar
from tilewright.graph.sizes import assume_equal, assume_nonnegative
from tilewright.indexing.expression import ONE, ZERO, Index, IndexLike, as_index, maximum, minimum, product


def row(x: Tensor, position: IndexLike, axis: int = 0) -> Tensor:
    """Without that axis. The caller has made sure that the position lies within it."""
    return compute(with_axis(x.shape, axis), lambda at: x.read([*at[:axis], as_index(position), *at[axis:]]))


def with_unit_axis(x: Tensor, axis: int) -> Tensor:
    return compute([*x.shape[:axis], ONE, *x.shape[axis:]], lambda at: x.read(with_axis(at, axis)))


def stack(tensors: Sequence[Tensor], axis: int) -> Tensor:
    return views.concatenate([with_unit_axis(x, axis) for x in tensors], axis)


def move_axis(x: Tensor, source: int, destination: int) -> Tensor:
    order = [axis for axis in range(x.rank) if axis != source]
    order.insert(destination, source)
    return views.transpose(x, order)


def split_axis(x: Tensor, axis: int, count: IndexLike) -> Tensor:
    """Into one of `count` and one of the rest."""
    return views.reshape(x, with_axis(x.shape, axis, as_index(count), x.shape[axis] // count))


def merge_axes(x: Tensor, first: int, count: int = 2) -> Tensor:
    end = first + count
    return views.reshape(x, [*x.shape[:first], product(x.shape[first:end]), *x.shape[end:]])


def parts(x: Tensor, count: int, axis: int = -1) -> list[Tensor]:
    """Of equal length."""
    axis %= x.rank
    return [row(split_axis(x, axis, count), number, axis) for number in range(count)]


def pieces(x: Tensor, axis: int, lengths: Sequence[Index]) -> list[Tensor]:
    problem, results, start = f"cannot split a size of {x.shape[axis]} into {list(lengths)}", [], as_index(0)
    for length in lengths:
        assume_nonnegative(length, problem)
        results.append(views.strided_slice(x, axis, start, length))
        start += length
    assume_equal(start, x.shape[axis], problem)
    return results


def pad_with_copies(x: Tensor, axis: int, before: Index, after: Index, mode: str) -> Tensor:
    """`mode` is edge, reflect or wrap. Negative amounts cut first."""
    start = maximum(-before, 0)
    length, before, after = x.shape[axis] - start - maximum(-after, 0), maximum(before, 0), maximum(after, 0)
    assume_nonnegative(length - minimum(before + after, 1), f"axis {axis} of {list(x.shape)} has nothing left to copy")

    def source(position: Index) -> Index:
        if mode == "edge":
            return minimum(maximum(position, 0), length - 1)
        if mode == "wrap":
            return position % length
        period = maximum(2 * length - 2, 1)
        return minimum(position % period, period - position % period)

    def piece(first: Index, count: Index, place: Callable[[Index], Index]) -> Piece:
        def element(at: views.At) -> Scalar:
            return x.read(with_axis(at, axis, start + place(at[axis] + first)))

        at = positions((part := compute(with_axis(x.shape, axis, count), element)).axes)
        return Piece(part, part.axes, with_axis(at, axis, at[axis] + first + before))

    whole = piece(-before, before + length + after, source).tensor
    if not is_for_cpu.get() or length.constant is not None or axis != x.rank - 1:
        return whole
    # A CPU divides a vector by a dynamic size one element at a time, so it keeps that to the margins.
    pieces = piece(-before, before, source), piece(length, after, source), piece(ZERO, length, lambda n: n)
    return Assembled(x.dtype, whole.shape, pieces)
