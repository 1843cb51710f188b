"""Reductions of several tensors at once by any associative function.

Where the function is a sum, product, minimum or maximum of each tensor apart, they are ordinary reductions. Any other
is applied in order to runs of neighbours, and again to the results of the runs, until one is left.
"""

import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Sequence

from tilewright.arithmetic import identity_of
from tilewright.dtypes import DType
from tilewright.errors import Error
from tilewright.graph import scalar
from tilewright.graph.ir import Input, Structured, Tensor, compute, new_loops, positions
from tilewright.graph.ops import reductions, scans, views
from tilewright.graph.ops.complexes import Number, Parts, choose, compute_parts
from tilewright.graph.ops.elementwise import cast, is_nan, widen
from tilewright.graph.ops.views import At, with_axis
from tilewright.graph.ops.windows import Window, max_pool_gradient
from tilewright.graph.scalar import Scalar, apply, select
from tilewright.graph.sizes import assume_nonnegative
from tilewright.indexing.expression import ONE, ZERO, Index, ceil_divide, product
from tilewright.indexing.maps import Bound, delinearize, linearize

Combine = Callable[..., Number]  # of all the left operands, and then all the right ones
Read = Callable[[At, At], Number]  # at a result's place, and a place among the elements that it combines
ReadInRow = Callable[[At, Index], Number]

_RUN = 16
_ASSUMED_LENGTH = _RUN**5


def unknowns(dtypes: Iterable[DType]) -> Number:
    """Arguments with which to see what a function does."""
    return tuple(Input("", dtype, ()).read([]) for dtype in dtypes)


def combiners_of(combine: Combine, dtypes: Sequence[DType]) -> list[str] | None:
    """The plain combiner of each operand, if that is all that the function does."""

    def forms(left: Scalar, right: Scalar) -> dict[Scalar, str]:
        is_logic = left.dtype is DType.BOOL
        names = (
            {"or": "maximum", "and": "minimum"}
            if is_logic
            else {x: x for x in ("add", "multiply", "maximum", "minimum")}
        )
        return {
            scalar.cast(apply(operation, *map(widen, pair)), left.dtype): name
            for operation, name in names.items()
            for pair in ((left, right), (right, left))
        }

    lefts, rights = unknowns(dtypes), unknowns(dtypes)
    found = [forms(x, y).get(result, "") for x, y, result in zip(lefts, rights, combine(*lefts, *rights), strict=True)]
    return found if all(found) else None


def _is_identity(value: Scalar, combiner: str) -> bool:
    return value is scalar.literal(identity_of(combiner, value.dtype), value.dtype)


def _levels(length: Index) -> list[int]:
    """How many of the elements each operand stands for, in every round."""
    if (longest := length.constant) is None:
        assume_nonnegative(_ASSUMED_LENGTH - length, "")
        longest = _ASSUMED_LENGTH
    return list(itertools.takewhile(lambda reach: reach == 1 or reach < longest, (_RUN**n for n in itertools.count())))


def _runs(combine: Combine, shape: Sequence[Index], count: Index, read: ReadInRow) -> ReadInRow:
    def run(at: At) -> Number:
        total: Number = ()
        for step in range(min(_RUN, count.constant or _RUN)):
            exists = Bound(at[-1] * _RUN + step, count)
            value = tuple(scalar.restrict(part, (exists,)) for part in read(at[:-1], exists.position))
            total = choose(scalar.within([exists]), combine(*total, *value), total) if step else value
        return total

    totals = compute_parts([*shape, ceil_divide(count, _RUN)], run)
    return lambda at, position: tuple(part.read([*at, position]) for part in totals)


def _in_order(combine: Combine, shape: Sequence[Index], length: Index, read: ReadInRow) -> Parts:
    """There is at least one element."""
    for reach in _levels(length):
        read = _runs(combine, shape, ceil_divide(length, reach), read)
    return compute_parts(shape, lambda at: read(at, ZERO))


def _after_initial(combine: Combine, initial: Number, totals: Parts) -> Parts:
    if (combiners := combiners_of(combine, [x.dtype for x in initial])) and all(map(_is_identity, initial, combiners)):
        return totals
    return compute_parts(totals[0].shape, lambda at: combine(*initial, *(x.read(at) for x in totals)))


def _fold(combine: Combine, initial: Number, shape: Sequence[Index], extents: Sequence[Index], read: Read) -> Parts:
    def plain(number: int, combiner: str) -> Tensor:
        loops = new_loops(extents)
        totals = compute(
            shape, lambda at: reductions.reduce_over(combiner, loops, widen(read(at, positions(loops))[number]))
        )
        return cast(totals, initial[number].dtype)

    if (length := product(extents)) is ZERO:
        return compute_parts(shape, lambda _: initial)
    if combiners := combiners_of(combine, [value.dtype for value in initial]):
        return _after_initial(combine, initial, tuple(itertools.starmap(plain, enumerate(combiners))))
    assume_nonnegative(length - 1, "")
    totals = _in_order(combine, shape, length, lambda at, position: read(at, delinearize(position, extents)))
    return _after_initial(combine, initial, totals)


def _extremum_sought(combine: Combine, initial: Number, xs: Parts, axes: Collection[int]) -> str | None:
    """Recognises the search for the first maximum or minimum and its position, in which NaN beats every number."""
    if len(xs) != 2 or len(axes) != 1 or not isinstance(places := xs[1], Structured) or places.dtype.is_float:
        return None
    if places.body is not scalar.cast(scalar.index_value(positions(places.axes)[min(axes)]), places.dtype):
        return None
    left, left_place, right, right_place = arguments = unknowns(x.dtype for x in xs * 2)
    x, y = widen(left), widen(right)
    for combiner, beats in (("maximum", x > y), ("minimum", x < y)):
        wins = beats | is_nan(x)
        is_first = wins | (x.equals(y) & (left_place < right_place))
        is_search = combine(*arguments) == (select(wins, left, right), select(is_first, left_place, right_place))
        if is_search and _is_identity(initial[0], combiner) and _is_identity(initial[1], "add"):
            return combiner
    return None


def reduce(combine: Combine, initial: Number, xs: Parts, axes: Collection[int]) -> Parts:
    x, reduced = xs[0], sorted(axes)
    if x.size is not ZERO and (combiner := _extremum_sought(combine, initial, xs, axes)):
        places = reductions.position_of_extremum(combiner, x, reduced[0], keep_axis=False, last=False)
        return reductions.reduce(combiner, x, axes, keep_axes=False), cast(places, xs[1].dtype)
    kept = [axis for axis in range(x.rank) if axis not in axes]
    moved = [views.transpose(part, kept + reduced) for part in xs]
    shape, extents = moved[0].shape[: len(kept)], moved[0].shape[len(kept) :]
    return _fold(combine, initial, shape, extents, lambda at, inner: tuple(part.read(at + inner) for part in moved))


def scan(combine: Combine, xs: Parts, axis: int) -> Parts:
    """Each element combined with those before it."""
    if combiners := combiners_of(combine, [x.dtype for x in xs]):
        return tuple(cast(scans.scan(combiner, x, axis), x.dtype) for combiner, x in zip(combiners, xs, strict=True))
    length = xs[0].shape[axis]

    def run(xs: Parts, reach: int, at: At) -> Number:
        total = tuple(x.read(at) for x in xs)
        for step in range(1, min(_RUN, ceil_divide(length, reach).constant or _RUN)):
            exists = Bound(at[axis] - step * reach, length)
            value = (x.read(with_axis(at, axis, exists.position), [exists]) for x in xs)
            total = choose(scalar.within([exists]), combine(*value, *total), total)
        return total

    for reach in _levels(length):
        xs = compute_parts(xs[0].shape, functools.partial(run, xs, reach))
    return xs


def _counts(x: Tensor, windows: Sequence[Window]) -> list[Index]:
    """A window that does not fit gives no results."""
    rooms = (n + w.before + w.after - w.span for w, n in zip(windows, x.shape, strict=True))
    return [ZERO if room.is_below(0) else w.count(n) for room, w, n in zip(rooms, windows, x.shape, strict=True)]


def _pixel(x: Tensor, windows: Sequence[Window], at: At, taps: At) -> tuple[list[Index], list[Bound]]:
    pixel = list(map(Window.position, windows, at, taps))
    return pixel, [bound for bound, w in zip(map(Bound, pixel, x.shape), windows, strict=True) if w != Window(ONE)]


def reduce_windows(combine: Combine, initial: Number, xs: Parts, windows: Sequence[Window]) -> Parts:
    """There is a window for every axis. Padding has the initial value."""
    sliding = [axis for axis, window in enumerate(windows) if window != Window(ONE)]
    if len(sliding) == 1:
        (axis,), length = sliding, xs[0].shape[sliding[0]]
        if windows[axis] == Window(length, before=length - 1):
            return _after_initial(combine, initial, scan(combine, xs, axis))
        if windows[axis] == Window(length, after=length - 1):
            mirrored = [*windows[:axis], Window(length, before=length - 1), *windows[axis + 1 :]]
            flipped = tuple(views.flip(x, sliding) for x in xs)
            results = reduce_windows(lambda *x: combine(*x[len(xs) :], *x[: len(xs)]), initial, flipped, mirrored)
            return tuple(views.flip(x, sliding) for x in results)

    def read(at: At, taps: At) -> Number:
        pixel, bounds = _pixel(xs[0], windows, at, taps)
        return tuple(views.read_padded(x, pixel, bounds, fill) for x, fill in zip(xs, initial, strict=True))

    return _fold(combine, initial, _counts(xs[0], windows), [window.taps for window in windows], read)


def chosen_places(keeps: Callable[..., Scalar], xs: Parts, windows: Sequence[Window]) -> Tensor:
    """Where in the flattened tensor each window's choice lies, or -1. `keeps` says if its left operand stays chosen."""
    x, taps = xs[0], [window.taps for window in windows]

    def read(at: At, tap: Index) -> Number:
        pixel, bounds = _pixel(x, windows, at, delinearize(tap, taps))
        place = select(scalar.within(bounds), scalar.index_value(linearize(pixel, x.shape)), -1)
        return place, *(part.read(pixel, bounds) for part in xs)

    def combine(*both: Scalar) -> Number:
        left, right = both[: len(both) // 2], both[len(both) // 2 :]
        return choose((right[0] < 0) | (~(left[0] < 0) & keeps(*left[1:], *right[1:])), left, right)

    return _in_order(combine, _counts(x, windows), product(taps), read)[0]


def add_at_places(
    combine: Combine, initial: Number, values: Parts, places: Tensor, windows: Sequence[Window], shape: Sequence[Index]
) -> Parts:
    """Each window's value goes to the place that it chose. `combine` must be a sum, or for bools an "or"."""
    is_logic = values[0].dtype is DType.BOOL
    if set(combiners_of(combine, [x.dtype for x in initial]) or [""]) != {"maximum" if is_logic else "add"}:
        raise Error("only a sum can combine what the windows send to one element")

    def total(x: Tensor) -> Tensor:
        lifted = (
            views.reshape(y, [ONE, ONE, *places.shape]) for y in (cast(x, DType.INT32) if is_logic else x, places)
        )
        return cast(views.reshape(max_pool_gradient(next(lifted), next(lifted), windows, shape), shape), x.dtype)

    return _after_initial(combine, initial, tuple(map(total, values)))
