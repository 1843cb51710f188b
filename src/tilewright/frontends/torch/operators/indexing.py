"""Operators that read or write where a tensor of indices says."""

from tilewright.dtypes import DType
from tilewright.errors import Error
from tilewright.frontends.torch.call import TRANSLATORS, Call, translates
from tilewright.graph.ir import Tensor
from tilewright.graph.ops import elementwise, scatters, sorting, views
from tilewright.graph.scalar import Scalar
from tilewright.indexing.expression import ONE

_COMBINERS = {
    None: None,
    "add": "add",
    "amax": "maximum",
    "amin": "minimum",
    "mean": "mean",
    "multiply": "multiply",
    "prod": "multiply",
    "sum": "add",
}

TRANSLATORS |= {
    "embedding": lambda call: views.take(call.x, call["indices"], 0, call.name, wraps=False),
    "gather.default": lambda call: views.take_along(call.along, call.vector("index"), call.axis(), call.name),
    "take": lambda call: views.take(views.reshape(call.x, [call.x.size]), call["index"], 0, call.name),
    "index_select.default": lambda call: views.take(
        call.along, call.vector("index"), call.axis(), call.name, wraps=False
    ),
}


def _coordinates(call: Call) -> dict[int, Tensor]:
    coordinates = {axis: x for axis, x in enumerate(call["indices"]) if x is not None}
    if not coordinates or any(x.dtype in (DType.BOOL, DType.UINT8) for x in coordinates.values()):
        raise Error("indexing by a mask is not supported")
    return coordinates


@translates("index.Tensor")
def _index(call: Call) -> Tensor:
    return views.take_coordinates(call.x, _coordinates(call), call.name)


def _put_under_mask(x: Tensor, axis: int, mask: Tensor, values: Tensor, adds: bool) -> Tensor:
    """`values` has one axis for all of the mask's, or broadcasts along it."""
    inner = x.rank - axis - mask.rank
    shape = [*[ONE] * (axis + 1 + inner), *values.shape][-(axis + 1 + inner) :]
    if shape[axis] is not ONE:
        raise Error("writing a different value at each place of a mask is not supported")
    values = views.reshape(values, views.with_axis(shape, axis, *[ONE] * mask.rank))
    if adds:
        values = elementwise.arithmetic(Scalar.__or__ if x.dtype is DType.BOOL else Scalar.__add__, x, values)
    return elementwise.where(views.reshape(mask, [*mask.shape, *[ONE] * inner]), values, x)


@translates("index_put.default")
def _index_put(call: Call) -> Tensor:
    combiner, values = "add" if call["accumulate"] else None, call.operand("values", call.dtype)
    (axis, mask), *others = [(axis, x) for axis, x in enumerate(call["indices"]) if x]
    if mask.dtype is DType.BOOL and not others:
        return _put_under_mask(call.x, axis, mask, values, bool(combiner))
    return scatters.put_coordinates(combiner, call.x, _coordinates(call), values, call.name)


@translates("scatter", "scatter_add", "scatter_reduce")
def _scatter(call: Call) -> Tensor:
    how = "add" if call.name == "scatter_add" else call["reduce"]
    indices = call.vector("index")
    values = call.vector("src") if call.has("src") else views.expand(call.operand("value", call.dtype), indices.shape)
    includes_old = call["include_self"] is not False
    return scatters.put_along(_COMBINERS[how], call.along, indices, values, call.axis(), call.name, includes_old)


@translates("index_reduce")
def _index_reduce(call: Call) -> Tensor:
    coordinates, combiner = {call.axis(): call.vector("index")}, _COMBINERS[call["reduce"]]
    return scatters.put_coordinates(combiner, call.along, coordinates, call["source"], call.name, call["include_self"])


@translates("put")
def _put(call: Call) -> Tensor:
    x, indices, values = (views.reshape(x, [x.size]) for x in (call.x, call["index"], call["source"]))
    return scatters.put_coordinates("add" if call["accumulate"] else None, x, {0: indices}, values, call.name)


@translates("bucketize", "searchsorted")
def _search(call: Call) -> Tensor:
    key, dtype = "boundaries" if call.name == "bucketize" else "sorted_sequence", call.promoted_type(0, 1)
    rows = call.operand(key, dtype)
    if call.has("sorter"):
        rows = views.take_along(rows, call["sorter"], rows.rank - 1, call.name)
    return sorting.insertion_points(rows, call.operand("self", dtype), call["right"] or call["side"] == "right")
