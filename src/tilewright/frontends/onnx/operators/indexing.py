"""Gathers, scatters, sorting, and ops whose size depends on data."""

from functools import partial

from tilewright.dtypes import DType
from tilewright.errors import Error
from tilewright.frontends.onnx.node import TRANSLATORS, Node, translates
from tilewright.graph import scalar
from tilewright.graph.ir import Tensor, compute
from tilewright.graph.ops import arranging, control, division, ranking, scatters, selection, views
from tilewright.graph.ops.elementwise import arithmetic, cast
from tilewright.graph.ops.views import At, normalize_axis, with_axis
from tilewright.graph.scalar import Scalar, index_value, select
from tilewright.graph.size_arithmetic import assume_steps_below
from tilewright.graph.sizes import assume_nonnegative
from tilewright.indexing.expression import ONE, ZERO, Index, as_index

_COMBINERS = {"none": None, "add": "add", "mul": "multiply", "max": "maximum", "min": "minimum", "mean": "mean"}

TRANSLATORS["GatherND"] = lambda node: views.take_points(node[0], node[1], node.attribute("batch_dims", 0), str(node))


@translates("Gather")
def _take(node: Node) -> Tensor:
    x, indices, axis = node[0], node[1], node.axis(0)
    if not node.scope.iterations:  # a loop would have to check in every turn
        assume_steps_below(indices, x.shape[axis], f"axis {axis} of {x.name!r} has only {x.shape[axis]} positions")
    return views.take(x, indices, axis, str(node))


@translates("GatherElements")
def _take_along(node: Node) -> Tensor:
    x, axis, indices = node[0], node.axis(0), node.of_rank(1, node[0].rank)
    for length, limit in zip(with_axis(indices.shape, axis), with_axis(x.shape, axis), strict=True):
        assume_nonnegative(limit - length, f"off the axis, indices of {list(indices.shape)} must fit {list(x.shape)}")
    return compute(
        indices.shape, lambda at: views.lookup(x, [*at[:axis], indices.read(at), *at[axis + 1 :]], str(node))
    )


@translates("Scatter", "ScatterElements", "ScatterND")
def _scatter(node: Node) -> Tensor:
    def put(combiner: str | None, x: Tensor, values: Tensor) -> Tensor:
        if node.op == "ScatterND":
            return scatters.put_points(combiner, x, node[1], values, str(node))
        indices = node.of_rank(1, x.rank)
        node.shaped(2, *indices.shape)
        return scatters.put_along(combiner, x, indices, values, node.axis(0), str(node), wraps=True)

    x, values, combiner = node[0], node[2], _COMBINERS[node.choice("reduction", *_COMBINERS)]
    if combiner != "mean" or x.dtype.is_float:
        return put(combiner, x, values)
    x, values = (cast(y, y.dtype if y.dtype.bytes == 8 else DType.INT64) for y in (x, values))
    counts = put("add", *(views.full(y.shape, scalar.literal(1, y.dtype)) for y in (x, values)))
    return cast(
        arithmetic(partial(division.floor_quotient, owner=str(node)), put("add", x, values), counts), node[0].dtype
    )


@translates("TensorScatter")
def _write_cache(node: Node) -> Tensor:
    cache, axis = node[0], node.axis(-2)
    update = node.shaped(1, *with_axis(cache.shape, axis, node.of_rank(1, cache.rank).shape[axis]))
    starts = node.shaped(2, cache.shape[0]) if node.optional(2) else None
    wraps = node.choice("mode", "linear", "circular") == "circular"

    def place(at: At) -> list[Index | Scalar]:
        position = index_value(at[axis]) + (scalar.cast(starts.read(at[:1]), DType.INT64) if starts else 0)
        if wraps:
            position = division.floor_remainder(position, index_value(cache.shape[axis]), str(node))
        return [*at[:axis], scatters.checked(position, cache, axis, str(node), wraps=False), *at[axis + 1 :]]

    return scatters.scatter(None, cache, update, place)


@translates("OneHot")
def _one_hot(node: Node) -> Tensor:
    indices, values = cast(node[0], DType.INT64), node.shaped(2, 2)
    depth = control.read_size(cast(node[1], DType.INT64), node.label)
    assume_nonnegative(depth, f"the depth is {depth}; it must not be negative")
    axis = normalize_axis(node.attribute("axis", -1), indices.rank + 1)

    def element(at: At) -> Scalar:
        index = indices.read(with_axis(at, axis))
        is_on = index.equals(index_value(at[axis]))
        is_on = is_on | index.equals(index_value(at[axis] - depth)) if node.opset >= 11 else is_on
        return select(is_on, values.read([ONE]), values.read([ZERO]))

    return compute([*indices.shape[:axis], depth, *indices.shape[axis:]], element)


@translates("Trilu")
def _triangle(node: Node) -> Tensor:
    x, offset = node[0], scalar.cast(node.scalar(1), DType.INT64) if node.optional(1) else index_value(ZERO)
    if x.rank < 2:
        raise Error(f"the input has rank {x.rank}; it must hold matrices")

    def element(at: At) -> Scalar:
        diagonal = index_value(at[-1] - at[-2])
        return select(diagonal < offset if node.attribute("upper", 1) else diagonal > offset, 0, x.read(at))

    return compute(x.shape, element)


@translates("ReverseSequence")
def _reverse_sequence(node: Node) -> Tensor:
    x = node[0]
    time, batch = (
        normalize_axis(node.attribute(f"{name}_axis", n), x.rank) for n, name in enumerate(["time", "batch"])
    )
    lengths = cast(node.shaped(1, x.shape[batch]), DType.INT64)

    def element(at: At) -> Scalar:
        length, step = lengths.read([at[batch]]), index_value(at[time])
        return views.lookup(x, [*at[:time], select(step < length, length - 1 - step, step), *at[time + 1 :]], str(node))

    return compute(x.shape, element)


@translates("TopK")
def _top(node: Node) -> list[Tensor]:
    x, axis = node[0], node.axis(-1)
    count = as_index(node.attributes["k"]) if "k" in node.attributes else node.size("k", 1)
    for room in count, x.shape[axis] - count:
        assume_nonnegative(room, f"k is {count}; it must be from 0 to {x.shape[axis]}")
    order = ranking.leading_order(x, axis, count, bool(node.attribute("largest", 1)), str(node))
    return [views.take_along(x, order, axis, str(node)), order]


@translates("NonZero")
def _nonzero(node: Node) -> Tensor:
    return selection.coordinates(selection.true_positions(cast(node[0], DType.BOOL), node.label), node[0].shape)


def _along_axis(node: Node) -> tuple[Tensor, int]:
    """Without an axis, the input is flattened."""
    return (node[0], node.axis()) if "axis" in node.attributes else (views.reshape(node[0], [node[0].size]), 0)


@translates("Compress")
def _compress(node: Node) -> Tensor:
    x, axis = _along_axis(node)
    return views.take(x, selection.true_positions(cast(node.of_rank(1, 1), DType.BOOL), node.label), axis, str(node))


@translates("Unique")
def _unique(node: Node) -> list[Tensor]:
    x, axis = _along_axis(node)
    rows = arranging.merge_axes(arranging.move_axis(x, axis, 0), 1, x.rank - 1)
    node.static(rows.shape[1], "the size of a slice")
    distinct = selection.distinct_rows(rows, bool(node.attribute("sorted", 1)), node.label)
    return [views.take(x, distinct.firsts, axis, str(node)), *distinct]
