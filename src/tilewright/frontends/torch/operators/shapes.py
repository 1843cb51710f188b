"""Operators that make tensors, or move their elements."""

from tilewright.dtypes import DType
from tilewright.errors import Error
from tilewright.frontends.torch.call import TRANSLATORS, Call, translates
from tilewright.graph import scalar
from tilewright.graph.ir import Tensor
from tilewright.graph.ops import bits, elementwise, scatters, views
from tilewright.graph.ops.views import normalize_axis
from tilewright.graph.scalar import Scalar
from tilewright.graph.sizes import assume_nonnegative
from tilewright.indexing.expression import ONE, ZERO, Index, total

TRANSLATORS |= {
    **dict.fromkeys(["alias", "clone", "lift_fresh_copy"], lambda call: call.x),
    **dict.fromkeys(
        ["squeeze", "unsqueeze", "view.default"],
        lambda call: views.reshape(call.x, call.shape),
    ),
    **dict.fromkeys(
        ["_efficientzerotensor", "empty", "empty_permuted", "empty_strided", "new_empty_strided"],
        lambda call: views.full(call.shape, scalar.literal(0, call.dtype)),
    ),
    "copy.default": lambda call: views.expand(call.operand("src", call.dtype), call.shape),
    "diagonal.default": lambda call: views.diagonal(
        call.x, call.axis("dim1"), call.axis("dim2"), call["offset"], call.shape[-1]
    ),
    "diagonal_scatter": lambda call: views.replace_diagonal(
        call.x, call.operand("src", call.dtype), call.axis("dim1"), call.axis("dim2"), call["offset"]
    ),
    "expand": lambda call: views.expand(call.x, call.shape),
    "flip": lambda call: views.flip(call.x, call.axes("dims") if call["dims"] else ()),
    **dict.fromkeys(
        ["full", "full_like"], lambda call: views.expand(call.operand("fill_value", call.dtype), call.shape)
    ),
    "permute": lambda call: views.transpose(call.x, [normalize_axis(axis, call.x.rank) for axis in call["dims"]]),
    "repeat": lambda call: views.tile(call.x, call.shape),
    "scalar_tensor": lambda call: call.operand(0, call.dtype),
    "unfold": lambda call: views.windows_along(call.along, call.axis("dimension"), call.index("size"), call["step"]),
}


@translates("_to_copy", "prims::convert_element_type")
def _convert(call: Call) -> Tensor:
    if call["pin_memory"]:
        raise Error("pinned memory is not supported")
    return call.operand(0, call.dtype)


@translates("arange.start_step", "prims::iota")
def _arange(call: Call) -> Tensor:
    wide = DType.FLOAT64 if call.dtype.is_float else DType.INT64
    return views.sequence(call.shape[0], _number(call, "start", wide), _number(call, "step", wide))


def _number(call: Call, key: str, dtype: DType) -> Scalar:
    return call.operand(key, dtype).read(())


def _start(call: Call) -> Index:
    start = call.index("start") if call.has("start") else ZERO
    length = call.x.shape[call.axis()]
    return views.clamp_position(start, length, 0, length)


@translates("slice.Tensor")
def _slice(call: Call) -> Tensor:
    return views.strided_slice(call.x, call.axis(), _start(call), call.shape[call.axis()], call["step"])


@translates("slice_scatter")
def _slice_scatter(call: Call) -> Tensor:
    return views.replace_slice(call.x, call.operand("src", call.dtype), call.axis(), _start(call), call["step"])


def _selected(call: Call) -> Index:
    position = call.index("index")
    position = position + call.x.shape[call.axis()] if position.is_below(0) else position
    assume_nonnegative(position, "the index is out of range")
    return position


@translates("select.int")
def _select(call: Call) -> Tensor:
    return views.strided_slice(call.x, call.axis(), _selected(call), ONE)


@translates("select_scatter")
def _select_scatter(call: Call) -> Tensor:
    part = views.reshape(call.operand("src", call.dtype), views.with_axis(call.shape, call.axis(), ONE))
    return views.replace_slice(call.x, part, call.axis(), _selected(call), 1)


@translates("as_strided")
def _strided(call: Call) -> Tensor:
    if call.has("storage_offset") and not call.is_computed(0):
        raise Error("it counts from the start of a caller's storage")
    start = call.index("storage_offset") if call.has("storage_offset") else ZERO
    return views.strided(call.storage(0), call.shape, start, call.indices("stride"))


@translates("view.dtype")
def _reinterpret(call: Call) -> Tensor:
    if call.dtype.bytes != call.x.dtype.bytes or DType.BOOL in (call.dtype, call.x.dtype):
        raise Error(f"viewing {call.x.dtype} as {call.dtype} is not supported")
    return bits.reinterpret(call.x, call.dtype)


@translates("as_strided_scatter")
def _strided_scatter(call: Call) -> Tensor:
    start = call.index("storage_offset") if call.has("storage_offset") else ZERO
    part = call.operand("src", call.dtype)
    return views.replace_strided(call.x, part, start, call.dense_strides(0), call.indices("stride"))


@translates("split_with_sizes")
def _split(call: Call) -> list[Tensor]:
    lengths = call.indices("split_sizes")
    return [views.strided_slice(call.x, call.axis(), total(lengths[:n]), part) for n, part in enumerate(lengths)]


@translates("cat.default")
def _concatenate(call: Call) -> Tensor:
    # An empty vector may stand beside parts of any rank.
    parts = [elementwise.cast(x, call.dtype) if x.dtype is not call.dtype else x for x in call[0] if x.size is not ZERO]
    if not parts:
        return views.full(call.shape, scalar.literal(0, call.dtype))
    return views.concatenate(parts, normalize_axis(call["dim"], len(call.shape)))


@translates("constant_pad_nd")
def _pad(call: Call) -> Tensor:
    amounts = call.indices("pad")
    amounts += [ZERO] * (2 * call.x.rank - len(amounts))
    return views.pad(call.x, amounts[::2][::-1], amounts[1::2][::-1], _number(call, "value", call.dtype))


@translates(*(f"replication_pad{rank}d_backward" for rank in (1, 2, 3)))
def _edge_padding_backward(call: Call) -> Tensor:
    gradient = call.x
    for number, before in enumerate(call.indices("padding")[::2]):
        axis = gradient.rank - 1 - number
        gradient = scatters.edge_padding_gradient(gradient, axis, before, call.shape[axis])
    return gradient
