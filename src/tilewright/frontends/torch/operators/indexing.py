"""Operators that read or write where a tensor of indices says."""

from tilewright.dtypes import DType
from tilewright.errors import Error
from tilewright.frontends.torch.call import TRANSLATORS, Call, translates
from tilewright.graph.ir import Tensor
from tilewright.graph.ops import pairwise, views

_COMBINERS = {
    None: None,
    "add": "add",
    "amax": "maximum",
    "amin": "minimum",
    "multiply": "multiply",
    "prod": "multiply",
    "sum": "add",
}

TRANSLATORS |= {
    "embedding": lambda call: views.take(call.x, call["indices"], 0, call.name, wraps=False),
    "gather.default": lambda call: views.take_along(call.along, call.vector("index"), call.axis(), call.name),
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


@translates("index_put.default")
def _index_put(call: Call) -> Tensor:
    combiner, values = "add" if call["accumulate"] else None, call.operand("values", call.dtype)
    return pairwise.put_coordinates(combiner, call.x, _coordinates(call), values, call.name)


@translates("scatter", "scatter_add", "scatter_reduce")
def _scatter(call: Call) -> Tensor:
    how = "add" if call.name == "scatter_add" else call["reduce"]
    if how not in _COMBINERS:
        raise Error(f"reduction {how!r} is not supported")
    indices = call.vector("index")
    values = call.vector("src") if call.has("src") else views.expand(call.operand("value", call.dtype), indices.shape)
    includes_old = call["include_self"] is not False
    return pairwise.put_along(_COMBINERS[how], call.along, indices, values, call.axis(), call.name, includes_old)
