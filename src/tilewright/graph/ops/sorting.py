"""Sorting and searching.

A sort is a few rounds of merging sorted runs. Each element bisects the runs that merge with its own, and the counts of
what comes before it add up to its new place. So all elements move at once, for n log^2 n comparisons in all.

A GPU merges many runs in a round, to save launches. A CPU merges two, to save comparisons, and makes each a single
instruction by packing an element and its position into one integer. A front end's own comparison cannot be packed.
"""

from collections.abc import Callable

from tilewright.arithmetic import identity_of
from tilewright.dtypes import DType
from tilewright.graph import scalar
from tilewright.graph.folds import Search
from tilewright.graph.hints import is_for_cpu
from tilewright.graph.ir import REPLACE, Assembled, Piece, Structured, Tensor, compute, new_loops, positions
from tilewright.graph.ops import views
from tilewright.graph.ops.elementwise import common_type, is_nan, pointwise, widen
from tilewright.graph.ops.reductions import reduce, reduce_over
from tilewright.graph.ops.scatters import scattered_piece
from tilewright.graph.ops.views import At, with_axis
from tilewright.graph.scalar import Load, Scalar, apply, select
from tilewright.graph.sizes import assume_nonnegative
from tilewright.indexing.expression import ONE, ZERO, Index, as_index, ceil_divide, minimum, round_up
from tilewright.indexing.maps import Bound, IndexMap, Shape

Reader = Callable[[Tensor], Scalar]  # gives a tensor's element at one of the two places that are compared

_FIRST_RUNS, _RUNS = 64, 8  # how many are merged at once; the first are single elements, and cheap to count
_LONGEST_DYNAMIC_RUN = 1 << 18  # where the length is unknown, the last round merges all runs of this length
_FIRST_PACKED_RUN, _KEYS_IN_A_VECTOR = 64, 8
_POSITIONS = 1 << 32  # that the low half of a packed key can hold
_LONGEST_PACKED = _POSITIONS // 2  # leaves room for padding


def _count(length: Index, holds: Callable[[Index], Scalar]) -> Scalar:
    """For how many positions a condition holds that, once it fails, fails for all later ones."""
    if length is ONE:
        return scalar.cast(holds(ZERO), DType.INT64)
    (position,) = new_loops([length])
    return Search(position, holds(position))


def _is_less(left: Scalar, right: Scalar) -> Scalar:
    return (left < right) | (is_nan(right) & ~is_nan(left))


def insertion_points(rows: Tensor, values: Tensor, after_equals: bool) -> Tensor:
    """Where each value would go in its sorted row. One row may serve all values."""

    def is_passed(at: At, other: Index) -> Scalar:
        entry, value = widen(rows.read([*at[: rows.rank - 1], other])), widen(values.read(at))
        return ~_is_less(value, entry) if after_equals else _is_less(entry, value)

    common_type(rows, values)
    return compute(values.shape, lambda at: _count(rows.shape[-1], lambda other: is_passed(at, other)))


def order_by(shape: Shape, axis: int, is_less: Callable[[Reader, Reader], Scalar]) -> Tensor:
    """The positions that sort an axis of tensors of this shape. Elements of which neither is less keep their order."""
    length, run = shape[axis], 1
    order: Tensor = compute(shape, lambda at: scalar.index_value(at[axis]))
    while not length.is_below(run + 1):
        runs = ceil_divide(length, run)
        is_last = length.constant is None and run >= _LONGEST_DYNAMIC_RUN
        most = _FIRST_RUNS if run == 1 else _RUNS
        order = _merged(order, axis, is_less, run, runs if is_last else minimum(runs, most))
        if is_last:
            break
        run *= most
    return order


def _merged(order: Tensor, axis: int, is_less: Callable[[Reader, Reader], Scalar], run: int, runs: Index) -> Tensor:
    length, loops = order.shape[axis], new_loops([runs])

    def reader(at: At, position: Index) -> Reader:
        bounds = [Bound(position, length)]
        if run == 1:
            return lambda x: x.read(with_axis(at, axis, position), bounds)
        # A comparison that is no order leaves gaps in `order`, and what is in them must not be followed.
        found = apply("maximum", order.read(with_axis(at, axis, position), bounds), 0)
        lookup = new_loops([length])[0], apply("minimum", found, scalar.index_value(length - 1))
        return lambda x: Load(x, IndexMap(with_axis(at, axis, lookup[0])), (lookup,))

    def rank(at: At) -> Scalar:
        own, first = reader(at, at[axis]), at[axis] // (runs * run) * (runs * run)
        start = first + positions(loops)[0] * run

        def comes_first(step: Index) -> Scalar:
            rival, is_earlier = (
                reader(at, start + step),
                scalar.index_value(start + step) < scalar.index_value(at[axis]),
            )
            return scalar.within([Bound(start + step, length)]) & select(
                is_earlier, ~is_less(own, rival), is_less(rival, own)
            )

        return reduce_over("add", loops, _count(minimum(length, run), comes_first)) + scalar.index_value(first)

    return _moved(order, axis, compute(order.shape, rank))


def _moved(x: Tensor, axis: int, ranks: Tensor) -> Tensor:
    piece = scattered_piece(REPLACE, x.shape, x, lambda at: [*at[:axis], ranks.read(at), *at[axis + 1 :]])
    return Assembled(x.dtype, x.shape, (piece,))


def _stored(x: Structured) -> Tensor:
    """Its readers cannot compute it again."""
    return Assembled(x.dtype, x.shape, (Piece(x, x.axes, positions(x.axes)),))


def _key(value: Scalar) -> Scalar:
    """A signed integer of 32 or 64 bits that is in the same order."""
    dtype = DType.INT64 if value.dtype.bytes == 8 else DType.INT32
    if not value.dtype.is_float:
        key = scalar.cast(value, dtype)
        is_shifted = value.dtype.bytes == dtype.bytes and not value.dtype.is_signed
        return apply("xor", key, identity_of("maximum", dtype)) if is_shifted else key
    magnitude = scalar.bitcast(apply("abs", value), dtype)
    return select(is_nan(value), identity_of("minimum", dtype), select(value < 0, -magnitude, magnitude))


def _order_by_halves(x: Tensor, axis: int, descending: bool) -> Tensor:
    """A stable sort by the low half of each key, and then one by the high half."""
    lows = pointwise(lambda value: scalar.cast(_key(value), DType.UINT32), x)
    highs = pointwise(lambda value: scalar.cast(apply("shift_right", _key(value), 32), DType.INT32), x)
    order = _packed_order(lows, axis, descending)
    second = _packed_order(views.take_along(highs, order, axis, "sort"), axis, descending)
    return views.take_along(order, second, axis, "sort")


def _packed_order(x: Tensor, axis: int, descending: bool) -> Tensor:
    """Keys that sort last pad the axis, so that where its length is known all runs are whole."""
    length, run = x.shape[axis], _FIRST_PACKED_RUN
    assume_nonnegative(_LONGEST_PACKED - length, f"an axis of {length} is too long to sort")
    padded = round_up(length, run)
    if length.constant:
        rounds = ((length.constant - 1) // run).bit_length()
        run = round_up(ceil_divide(length, 1 << rounds), _KEYS_IN_A_VECTOR).offset
        padded = as_index(run << rounds)

    def packed(at: At) -> Scalar:
        key = _key(widen(x.read(at, inside := [Bound(at[axis], length)])))
        key = select(scalar.within(inside), -1 - key if descending else key, 2**31 - 1)
        return scalar.cast(key, DType.INT64) * _POSITIONS + scalar.index_value(at[axis])

    keys = _merged_keys(_stored(compute(with_axis(x.shape, axis, padded), packed)), axis, 1, as_index(run))
    while not padded.is_below(run + 1):
        is_last = length.constant is None and run >= _LONGEST_DYNAMIC_RUN
        keys, run = _merged_keys(keys, axis, run, ceil_divide(padded, run) if is_last else 2 * ONE), 2 * run
        if is_last:
            break
    return compute(x.shape, lambda at: apply("and", keys.read(at), _POSITIONS - 1))


def _merged_keys(keys: Tensor, axis: int, run: int, runs: Index) -> Tensor:
    """No two are equal, so a key's place in its own run needs no search."""
    length = keys.shape[axis]
    loops = new_loops([runs if run == 1 else minimum(runs, ceil_divide(length, run)) - 1])

    def rank(at: At) -> Scalar:
        first, (other,) = at[axis] // (runs * run) * (runs * run), positions(loops)
        start = first + (other if run == 1 else (at[axis] // run + 1 + other) % runs) * run

        def is_less(step: Index) -> Scalar:
            inside = [Bound(start + step, length)]
            return scalar.within(inside) & (keys.read(with_axis(at, axis, start + step), inside) < keys.read(at))

        return reduce_over("add", loops, _count(as_index(run), is_less)) + scalar.index_value(first + at[axis] % run)

    return _moved(keys, axis, _stored(compute(keys.shape, rank)))  # within the scatter, one thread would do it all


def sorting_order(x: Tensor, axis: int, descending: bool) -> Tensor:
    """The positions that sort an axis. Equal elements keep their order, and NaN is the greatest."""

    def is_less(left: Reader, right: Reader) -> Scalar:
        low, high = (right, left) if descending else (left, right)
        return _is_less(widen(low(x)), widen(high(x)))

    is_huge = (x.shape[axis] - _LONGEST_PACKED).is_nonnegative
    if is_for_cpu.get() and not is_huge and not x.shape[axis].is_below(2):
        return (_order_by_halves if x.dtype.bytes == 8 else _packed_order)(x, axis, descending)
    return order_by(x.shape, axis, is_less)


def median_position(x: Tensor, axis: int, skips_nan: bool, owner: str) -> Tensor:
    """Of the lower middle element, or of the first NaN unless those are skipped. The axis stays, with length 1."""
    assume_nonnegative(x.shape[axis] - 1, f"axis {axis} of {list(x.shape)} is empty; it needs at least one element")

    def rank(numbers: Scalar) -> Scalar:
        middle = apply("maximum", numbers - 1, 0) / 2
        return middle if skips_nan else select(numbers < scalar.index_value(x.shape[axis]), numbers, middle)

    numbers = reduce("add", pointwise(lambda value: scalar.cast(~is_nan(widen(value)), DType.INT64), x), [axis], True)
    return views.take_along(sorting_order(x, axis, descending=False), pointwise(rank, numbers), axis, owner)
