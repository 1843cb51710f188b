"""Reductions, scans and normalisations."""

import functools
import math
from collections.abc import Callable, Collection, Sequence
from functools import partial

from tilewright.arithmetic import identity_of
from tilewright.dtypes import DType
from tilewright.errors import Error
from tilewright.frontends.onnx.node import TRANSLATORS, Node, translates
from tilewright.frontends.onnx.values import element_type
from tilewright.graph import scalar
from tilewright.graph.ir import Tensor, compute
from tilewright.graph.ops import arranging, elementwise, norms, reductions, scans, views
from tilewright.graph.ops.control import elements_of
from tilewright.graph.ops.elementwise import arithmetic, cast, pointwise, widen
from tilewright.graph.ops.views import normalize_axis, with_axis
from tilewright.graph.scalar import Scalar, index_value, select
from tilewright.indexing.expression import ONE, ZERO

_COMBINERS = {"Max": "maximum", "Mean": "mean", "Min": "minimum", "Prod": "multiply", "Sum": "add"}
_REDUCTIONS: dict[str, Callable[[Tensor, Collection[int]], Tensor]] = {
    **{f"Reduce{name}": partial(reductions.reduce, combiner, keep_axes=True) for name, combiner in _COMBINERS.items()},
    "ReduceL1": partial(norms.norm, order=1),
    "ReduceL2": partial(norms.norm, order=2),
    "ReduceLogSum": norms.log_sum,
    "ReduceLogSumExp": norms.log_sum_exp,
    "ReduceSumSquare": partial(norms.sum_of, lambda value: value * value),
}
_LONGEST_SHAPE = 8

TRANSLATORS |= {
    "GlobalAveragePool": lambda node: reductions.reduce("mean", node[0], range(2, node[0].rank), keep_axes=True),
    "GlobalLpPool": lambda node: cast(
        norms.norm(node[0], range(2, node[0].rank), node.attribute("p", 2)), node[0].dtype
    ),
    "GlobalMaxPool": lambda node: reductions.reduce("maximum", node[0], range(2, node[0].rank), keep_axes=True),
}


@translates(*_REDUCTIONS)
def _reduce(node: Node) -> Tensor:
    x, axes = node[0], node.integers("axes", 1)
    everything = () if node.attribute("noop_with_empty_axes", 0) else range(x.rank)
    reduced = {normalize_axis(axis, x.rank) for axis in axes or everything}
    result = _REDUCTIONS[node.op](x, reduced)
    if node.op == "ReduceProd" and x.dtype is DType.INT64 and result.size is ONE and x.size.is_below(_LONGEST_SHAPE):
        result = views.full(result.shape, functools.reduce(Scalar.__mul__, elements_of(x), index_value(ONE)))
    if result.dtype is not x.dtype:
        result = cast(result, x.dtype)
    if node.attribute("keepdims", 1):
        return result
    return views.reshape(result, [extent for axis, extent in enumerate(x.shape) if axis not in reduced])


@translates("ArgMax", "ArgMin")
def _position_of_extremum(node: Node) -> Tensor:
    combiner = "maximum" if node.op == "ArgMax" else "minimum"
    keep_axis, last = bool(node.attribute("keepdims", 1)), bool(node.attribute("select_last_index", 0))
    return reductions.position_of_extremum(combiner, node[0], node.axis(0), keep_axis, last)


@translates("Softmax", "LogSoftmax")
def _softmax(node: Node) -> Tensor:
    axes = [node.axis(-1)] if node.opset >= 13 else range(node.axis(1), node[0].rank)
    return reductions.softmax(node[0], axes, logarithm=node.op == "LogSoftmax")


@translates("Hardmax")
def _hardmax(node: Node) -> Tensor:
    x, axis = node[0], node.axis(-1 if node.opset >= 13 else 1)
    rows = x if node.opset >= 13 else arranging.merge_axes(x, axis, x.rank - axis)
    best = reductions.position_of_extremum("maximum", rows, axis, keep_axis=False, last=False)
    flags = compute(rows.shape, lambda at: best.read(with_axis(at, axis)).equals(index_value(at[axis])))
    return views.reshape(cast(flags, x.dtype), x.shape)


@translates("CumSum", "CumProd", "LogCumSumExp")
def _scan(node: Node) -> Tensor:
    x, axes = node[0], [node.axis(0)] if node.op == "LogCumSumExp" else node.integers("axes", 1)
    if axes is None or len(axes) != 1:
        raise Error("it needs one axis")
    axis, combiner = normalize_axis(axes[0], x.rank), "multiply" if node.op == "CumProd" else "add"
    flipped = [axis] if node.attribute("reverse", 0) else []
    if node.op == "LogCumSumExp":
        totals, first = scans.running_log_sum_exp(views.flip(x, flipped), axis), -math.inf
    else:
        totals, first = scans.scan(combiner, views.flip(x, flipped), axis), identity_of(combiner, x.dtype)
    if node.attribute("exclusive", 0):
        before, after = (with_axis([ZERO] * x.rank, axis, amount) for amount in (ONE, -ONE))
        totals = views.pad(totals, before, after, scalar.literal(first, totals.dtype))
    return cast(views.flip(totals, flipped), x.dtype)


@translates("LpNormalization")
def _normalize(node: Node) -> Tensor:
    elementwise.require_floats(node[0])
    x, norm = node[0], norms.norm(node[0], [node.axis(-1)], node.attribute("p", 2))
    return pointwise(lambda value, norm: scalar.cast(select(norm.equals(0), 0, widen(value) / norm), x.dtype), x, norm)


@translates("LayerNormalization")
def _layer_normalization(node: Node) -> Sequence[Tensor]:
    axes = range(node.axis(-1), node[0].rank)
    result, *statistics = reductions.layer_norm(
        node[0], axes, node[1], node.optional(2), node.attribute("epsilon", 1e-5)
    )
    return [result, *(elementwise.cast(value, element_type(node.attribute("stash_type", 1))) for value in statistics)]


@translates("RMSNormalization", "SimplifiedLayerNormalization")
def _root_mean_square(node: Node) -> Sequence[Tensor]:
    return norms.root_mean_square_norm(node[0], node.axis(-1), node[1], node.attribute("epsilon", 1e-5))


def _per_channel(node: Node, position: int) -> Tensor:
    if (x := node[0]).rank < 2:
        raise Error(f"the input has rank {x.rank}; it needs a batch axis and a channel axis")
    return views.reshape(node[position], [x.shape[1], *[ONE] * (x.rank - 2)])


@translates("InstanceNormalization")
def _instance_normalization(node: Node) -> Tensor:
    scale, shift = _per_channel(node, 1), _per_channel(node, 2)
    return reductions.layer_norm(node[0], range(2, node[0].rank), scale, shift, node.attribute("epsilon", 1e-5))[0]


@translates("BatchNormalization")
def _batch_normalization(node: Node) -> list[Tensor]:
    x, stored, epsilon = node[0], [_per_channel(node, 3), _per_channel(node, 4)], node.attribute("epsilon", 1e-5)
    if not node.attribute("training_mode", 0):
        return [reductions.batch_norm(x, node[1], node[2], node[3], node[4], epsilon)]
    variance, mean = reductions.variance_and_mean(x, [0, *range(2, x.rank)], correction=0)
    momentum = node.attribute("momentum", 0.9)

    def blended(old: Tensor, new: Tensor) -> Tensor:
        result = arithmetic(lambda old, new: old * momentum + new * (1 - momentum), cast(old, new.dtype), new)
        return cast(views.reshape(result, x.shape[1:2]), old.dtype)

    return [
        reductions.batch_norm(x, node[1], node[2], mean, variance, epsilon),
        *map(blended, stored, (mean, variance)),
    ]
