"""Constants, shapes and views."""

import math
from collections.abc import Sequence

import numpy as np

from tilewright.dtypes import DType
from tilewright.errors import Error
from tilewright.frontends.onnx.node import TRANSLATORS, Node, translates
from tilewright.frontends.onnx.values import Coded, array_of, constant, element_type
from tilewright.graph import scalar
from tilewright.graph.ir import Tensor, compute
from tilewright.graph.ops import arranging, control, elementwise, views
from tilewright.graph.ops.elementwise import cast, widen
from tilewright.graph.ops.views import normalize_axis
from tilewright.graph.scalar import Literal, apply, index_value, select
from tilewright.graph.size_arithmetic import size_of
from tilewright.graph.sizes import assume_equal, assume_nonnegative
from tilewright.indexing.expression import ONE, ZERO, Index, as_index, ceil_divide, maximum, minimum, product, total

# Exporters write "to the end" as a huge number, of either integer width.
_FAR_END = 2**31 - 1


def _shape(node: Node) -> Sequence[Index]:
    return (value.codes if isinstance(value := node.value(0), Coded) else node[0]).shape


TRANSLATORS |= {
    "Concat": lambda node: views.concatenate(node.operands, node.axis()),
    "Expand": lambda node: views.expand(node[0], node.sizes("shape", 1)),
    "Identity": lambda node: [node.value(0)],
    "Shape": lambda node: views.from_sizes(_shape(node)[node.attribute("start", 0) : node.attribute("end", None)]),
    "Size": lambda node: views.full((), index_value(product(_shape(node)))),
    "Transpose": lambda node: views.transpose(node[0], node.attribute("perm", range(node[0].rank)[::-1])),
}


@translates("Constant")
def _constant(node: Node) -> Tensor | Coded:
    for name, value in node.attributes.items():
        if name in ("value", "sparse_value"):
            return constant(array_of(value))
        if name.startswith(("value_float", "value_int")):
            return constant(np.array(value, np.float32 if "float" in name else np.int64))
    raise Error("only numeric constants are supported")


@translates("ConstantOfShape")
def _constant_of_shape(node: Node) -> Tensor | Coded:
    value = array_of(node.attributes["value"]) if "value" in node.attributes else np.zeros(1, np.float32)
    if value.size != 1:
        raise Error(f"the value has {value.size} elements; it must have one")
    one = constant(value.reshape(()))
    filled = views.full(node.sizes("shape", 0), (one.codes if isinstance(one, Coded) else one).read([]))
    return one._replace(codes=filled) if isinstance(one, Coded) else filled


@translates("EyeLike")
def _eye(node: Node) -> Tensor:
    x, offset = node.of_rank(0, 2), node.attribute("k", 0)
    dtype = element_type(node.attributes["dtype"]) if "dtype" in node.attributes else x.dtype
    return compute(x.shape, lambda at: scalar.cast(index_value(at[1] - at[0]).equals(offset), dtype))


@translates("Range")
def _range(node: Node) -> Tensor:
    dtype = elementwise.common_type(*node.operands)
    start, stop, step = (widen(node.scalar(position)) for position in range(3))
    if any(isinstance(x, Literal) and not math.isfinite(x.value) for x in (start, stop)):
        raise Error("the limits must be finite")
    if isinstance(step, Literal) and step.value == 0:
        raise Error("the step must not be zero")
    first, end, stride = map(size_of, (start, stop, step))
    if first and end and stride and stride.constant:
        count = ceil_divide(end - first if stride.constant > 0 else first - end, abs(stride.constant))
    else:
        moves = scalar.check(~step.equals(0), f"{node}: the step must not be zero")
        if dtype.is_float:
            steps = scalar.cast(apply("ceil", (stop - start) / select(moves, step, 1)), DType.INT64)
        else:
            low, high, by = (scalar.cast(x, DType.INT64) for x in (start, stop, select(moves, step, 1)))
            steps = (high - low + by + select(by < 0, 1, scalar.literal(-1, by.dtype))) / by
        count = control.read_size(views.full((), apply("maximum", steps, 0)), node.label)
    values = views.sequence(maximum(count, 0), start, step)
    return values if values.dtype is dtype else cast(values, dtype)


@translates("Reshape")
def _reshape(node: Node) -> Tensor:
    x, shape = node[0], node.sizes("shape", 1)
    if not node.attribute("allowzero", 0):
        for axis, extent in enumerate(shape[: x.rank]):
            if extent is ZERO:
                shape[axis] = x.shape[axis]
            elif extent.constant is None and extent is not x.shape[axis]:
                assume_nonnegative(extent - 1, f"the size {extent} is negative")  # a zero would mean "copy"
    if -ONE in shape:
        known = product(extent for extent in shape if extent is not -ONE)
        assume_nonnegative(known - 1, f"cannot infer a size of {shape}, whose other sizes hold no elements")
        shape[shape.index(-ONE)] = x.size // known
    return views.reshape(x, shape)


@translates("Flatten")
def _flatten(node: Node) -> Tensor:
    x = node[0]
    axis = x.rank if node.attribute("axis", 1) == x.rank else node.axis(1)
    return views.reshape(x, [product(x.shape[:axis]), product(x.shape[axis:])])


@translates("Squeeze")
def _squeeze(node: Node) -> Tensor:
    x, axes = node[0], node.integers("axes", 1)
    if axes is None:
        axes = [axis for axis, extent in enumerate(x.shape) if extent is ONE]
        for extent in x.shape:
            if extent.constant is None:
                assume_nonnegative(extent - 2, "")  # a size of 1 would change the rank
    axes = [normalize_axis(axis, x.rank) for axis in axes]
    for axis in axes:
        assume_equal(x.shape[axis], ONE, f"axis {axis} of {list(x.shape)} must have size 1")
    return views.reshape(x, [extent for axis, extent in enumerate(x.shape) if axis not in axes])


@translates("Unsqueeze")
def _unsqueeze(node: Node) -> Tensor:
    shape, axes = list(node[0].shape), node.integers("axes", 1) or []
    for axis in sorted([normalize_axis(axis, len(shape) + len(axes)) for axis in axes]):
        shape.insert(axis, ONE)
    return views.reshape(node[0], shape)


def _is_far(distance: int, length: Index) -> bool:
    """Whether `distance` is a huge number that passes the end of a dynamic axis."""
    if distance < _FAR_END or length.constant is not None:
        return False
    assume_nonnegative(distance - length if distance < 2**32 else ZERO, "")
    return True


def _slice_end(position: Index, length: Index, lowest: int, highest: Index) -> Index:
    if position.constant is not None and _is_far(abs(position.constant), length):
        return highest if position.constant > 0 else minimum(lowest, highest)
    return views.clamp_position(position, length, lowest, highest)


@translates("Slice")
def _slice(node: Node) -> Tensor:
    x, starts, ends = node[0], node.sizes("starts", 1), node.sizes("ends", 2)
    axes = node.integers("axes", 3) or list(range(len(starts)))
    steps = node.integers("steps", 4) or [1] * len(starts)
    if not len(starts) == len(ends) == len(axes) == len(steps) or 0 in steps:
        raise Error("starts, ends, axes and steps must have one length, and no step may be 0")
    for start, end, axis, step in zip(starts, ends, axes, steps, strict=True):
        axis = normalize_axis(axis, x.rank)
        length = x.shape[axis]
        highest = length if step > 0 else length - 1
        start, end = _slice_end(start, length, 0, highest), _slice_end(end, length, 0 if step > 0 else -1, highest)
        distance = end - start if step > 0 else start - end
        if _is_far(abs(step), length):
            distance, step = minimum(distance, 1), 1  # the step itself would overflow an index
        x = views.strided_slice(x, axis, start, maximum(ceil_divide(distance, abs(step)), 0), step)
    return x


@translates("Split")
def _split(node: Node) -> list[Tensor]:
    x, axis, count = node[0], node.axis(0), len(node.proto.output)
    if "split" in node.attributes or node.optional(1):
        return arranging.pieces(x, axis, node.sizes("split", 1))
    lengths = [ceil_divide(x.shape[axis], count)] * (count - 1)
    return arranging.pieces(x, axis, [*lengths, x.shape[axis] - total(lengths)])


@translates("Pad")
def _pad(node: Node) -> Tensor:
    mode = node.choice("mode", "constant", "edge", "reflect", "wrap")
    x, value = node[0], node.optional(2)
    axes = [normalize_axis(axis, x.rank) for axis in node.integers("axes", 3) or range(x.rank)]
    if len(amounts := node.sizes("pads", 1)) != 2 * len(axes):
        raise Error(f"there are {len(amounts)} pads for {len(axes)} axes; give two for each")
    if value is not None and (value.size is not ONE or value.dtype is not x.dtype):
        raise Error(f"the value is {value.dtype}{list(value.shape)}; it must be one {x.dtype}")
    before, after = (dict(zip(axes, half, strict=False)) for half in (amounts, amounts[len(axes) :]))
    if mode != "constant":
        for axis in axes:
            if not before[axis] is after[axis] is ZERO:
                x = arranging.pad_with_copies(x, axis, before[axis], after[axis], mode)
        return x
    fill = scalar.literal(node.attribute("value", 0), x.dtype) if value is None else value.read([ZERO] * value.rank)
    low, high = ([side.get(axis, ZERO) for axis in range(x.rank)] for side in (before, after))
    return views.pad(x, low, high, fill)


@translates("Tile")
def _tile(node: Node) -> Tensor:
    x, repeats = node[0], node.sizes("repeats", 1)
    if len(repeats) != x.rank:
        raise Error(f"there are {len(repeats)} repeats for {x.rank} axes; give one for each")
    for count in repeats:
        assume_nonnegative(count, f"the repeats {repeats} must not be negative")
    return views.tile(x, list(map(Index.__mul__, x.shape, repeats)))


@translates("DepthToSpace", "SpaceToDepth")
def _move_blocks(node: Node) -> Tensor:
    x, block = node.of_rank(0, 4), as_index(node.attribute("blocksize"))
    assume_nonnegative(block - 1, "the block size must be positive")
    order = [0, 3, 4, 1, 5, 2] if node.choice("mode", "DCR", "CRD") == "DCR" else [0, 1, 4, 2, 5, 3]
    batch, depth, rows, columns = x.shape
    if node.op == "SpaceToDepth":
        x = views.reshape(x, [batch, depth, rows // block, block, columns // block, block])
        return arranging.merge_axes(views.transpose(x, [order.index(axis) for axis in range(6)]), 1, 3)
    spread = [batch, depth // (block * block), rows, block, columns, block]
    x = views.transpose(views.reshape(x, [spread[order.index(axis)] for axis in range(6)]), order)
    return views.reshape(x, [*spread[:2], rows * block, columns * block])
