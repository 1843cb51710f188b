"""Reductions, scans and sorting."""

from functools import partial

from tilewright.dtypes import DType
from tilewright.frontends.torch.call import TRANSLATORS, Call, translates
from tilewright.graph.ir import Tensor
from tilewright.graph.ops import elementwise, ranking, reductions, scans, sorting, views
from tilewright.indexing.expression import ONE

_COMBINERS = {
    "amax": "maximum",
    "amin": "minimum",
    "argmax": "maximum",
    "argmin": "minimum",
    "cummax": "maximum",
    "cummin": "minimum",
    "cumprod": "multiply",
    "cumsum": "add",
    "max": "maximum",
    "mean": "mean",
    "min": "minimum",
    "prod": "multiply",
    "sum": "add",
}


@translates("amax", "amin", "max.default", "mean", "min.default", "prod", "sum")
def _reduce(call: Call) -> Tensor:
    return reductions.reduce(_COMBINERS[call.name], call.operand(0, call.dtype), call.axes(), bool(call["keepdim"]))


@translates("any")
def _any(call: Call) -> Tensor:
    axes = set() if call["dim"] == [] else call.axes()
    return reductions.reduce("maximum", call.operand(0, DType.BOOL), axes, bool(call["keepdim"]))


def _along_or_flat(call: Call) -> tuple[Tensor, int]:
    return (call.along, call.axis()) if call.has("dim") else (views.reshape(call.x, [call.x.size]), 0)


@translates("argmax", "argmin")
def _position(call: Call) -> Tensor:
    x, axis = _along_or_flat(call)
    return reductions.position_of_extremum(_COMBINERS[call.name], x, axis, bool(call["keepdim"]), last=False)


@translates("max.dim", "min.dim")
def _extremum_and_position(call: Call) -> list[Tensor]:
    return [_reduce(call), _position(call)]


@translates("var.correction", "var_mean.correction")
def _variance(call: Call) -> Tensor | tuple[Tensor, Tensor]:
    correction = call["correction"] if call.has("correction") else 1
    variance, mean = reductions.variance_and_mean(call.x, call.axes(), correction)
    return variance if call.name == "var" else (variance, mean)


def _softmax(logarithm: bool, call: Call) -> Tensor:
    return reductions.softmax(call.operand(0, call.dtype), call.axes(), logarithm)


TRANSLATORS |= {"_softmax": partial(_softmax, False), "_log_softmax": partial(_softmax, True)}


@translates("cumprod.default", "cumsum.default")
def _scan(call: Call) -> Tensor:
    x = views.reshape(call.operand(0, call.dtype), call.along.shape)
    return scans.scan(_COMBINERS[call.name], x, call.axis())


@translates("cummax.default", "cummin.default")
def _running_extremum(call: Call) -> tuple[Tensor, Tensor]:
    return scans.running_extremum(_COMBINERS[call.name], call.along, call.axis())


@translates("logcumsumexp.default")
def _running_log_sum_exp(call: Call) -> Tensor:
    """In float64, since its gradient takes the exponential of large results, and so of their rounding errors."""
    return scans.running_log_sum_exp(elementwise.cast(call.along, DType.FLOAT64), call.axis())


@translates("median.default", "median.dim", "nanmedian.default", "nanmedian.dim")
def _median(call: Call) -> Tensor | list[Tensor]:
    x, axis = _along_or_flat(call)
    positions = sorting.median_position(x, axis, call.name == "nanmedian", call.name)
    values = views.take_along(x, positions, axis, call.name)
    return [values, positions] if call.has("dim") else values


@translates("kthvalue.default", "sort.default", "sort.stable", "topk")
def _sort(call: Call) -> list[Tensor]:
    x, axis, descending = call.along, call.axis(), bool(call["descending"] or call["largest"])
    if call.has("k") and call.x.rank:
        order = ranking.leading_order(x, axis, call.index("k"), descending, call.name)
    else:
        order = sorting.sorting_order(x, axis, descending)
    if call.name == "kthvalue":
        order = views.strided_slice(order, axis, order.shape[axis] - 1, ONE)
    return [views.take_along(x, order, axis, call.name), order]
