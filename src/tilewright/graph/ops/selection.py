"""Ops whose result's size depends on data. `name` labels that size."""

import functools
from typing import NamedTuple

from tilewright.dtypes import DType
from tilewright.graph import limits, scalar
from tilewright.graph.hints import is_for_cpu
from tilewright.graph.ir import REPLACE, Assembled, Tensor, compute
from tilewright.graph.ops import control, scans, sorting, views
from tilewright.graph.ops.arranging import row, stack
from tilewright.graph.ops.elementwise import cast, is_nan, pointwise, widen
from tilewright.graph.ops.reductions import reduce
from tilewright.graph.ops.scatters import scattered_piece
from tilewright.graph.scalar import Scalar, index_value
from tilewright.indexing.expression import ONE, ZERO, Index
from tilewright.indexing.maps import Bound, Shape, row_major_strides


def counting(count: Index) -> Tensor:
    return compute([count], lambda at: index_value(at[0]))


def _running_count(flags: Tensor) -> Tensor:
    return scans.scan("add", cast(flags, DType.INT64), 0)


def true_positions(flags: Tensor, name: str) -> Tensor:
    """In the flattened tensor, in order."""
    flags = views.reshape(flags, [flags.size])
    count = control.read_size(reduce("add", cast(flags, DType.INT64), [0], keep_axes=False), name)
    totals = _running_count(flags)
    if not is_for_cpu.get():
        return sorting.insertion_points(totals, counting(count), after_equals=True)
    places = pointwise(lambda flag, total: scalar.select(flag, total - 1, -1), flags, totals)
    piece = scattered_piece(REPLACE, (count,), counting(flags.size), lambda at: [places.read(at)])
    return Assembled(DType.INT64, (count,), (piece,))


def coordinates(positions: Tensor, shape: Shape) -> Tensor:
    """[axes, positions], of positions in a flattened tensor of that shape."""

    def coordinate(position: Scalar, stride: Index, extent: Index) -> Scalar:
        divisors = [scalar.apply("maximum", index_value(n), 1) for n in (stride, stride * extent)]
        return (position - position / divisors[1] * divisors[1]) / divisors[0]

    digits = zip(row_major_strides(shape), shape, strict=True)
    rows = [pointwise(functools.partial(coordinate, stride=stride, extent=n), positions) for stride, n in digits]
    return stack(rows, 0) if rows else views.full([ZERO, positions.size], scalar.literal(0, DType.INT64))


class Distinct(NamedTuple):
    firsts: Tensor  # where each distinct row first occurs
    numbers: Tensor  # of each row, among the distinct ones
    counts: Tensor


def distinct_rows(x: Tensor, is_sorted: bool, name: str) -> Distinct:
    """Of a matrix of static width, in lexical order or else in that of their first occurrence. NaN equals NaN."""
    length, width = x.shape
    limits.LIST.check(width.offset, "each slice")

    def take(values: Tensor, positions: Tensor) -> Tensor:
        return views.take(values, positions, 0, name)

    def inverse(order: Tensor) -> Tensor:
        return sorting.sorting_order(order, 0, descending=False)

    def differs(at: views.At) -> Scalar:
        own, previous = (widen(rows.read([n, at[1]], [Bound(n, length)])) for n in (at[0], at[0] - 1))
        return ~(own.equals(previous) | (is_nan(own) & is_nan(previous))) | index_value(at[0]).equals(0)

    order = counting(length)
    for column in reversed(range(width.offset)):
        order = take(order, sorting.sorting_order(take(row(x, column, 1), order), 0, descending=False))
    rows = take(x, order)
    is_first = reduce("maximum", compute(x.shape, differs), [1], keep_axes=False)
    starts = true_positions(is_first, name)
    ends = views.pad(starts, [-ONE], [ONE], index_value(length))
    numbers = pointwise(lambda count: count - 1, take(_running_count(is_first), inverse(order)))
    result = Distinct(take(order, starts), numbers, pointwise(Scalar.__sub__, ends, starts))
    if is_sorted:
        return result
    order = inverse(result.firsts)
    return Distinct(take(result.firsts, order), take(inverse(order), numbers), take(result.counts, order))
