"""Chooses how each stored tensor lies in memory.

Inputs, outputs and constants are row-major. An intermediate keeps the axis that its producer works along contiguous,
which makes the activations of a convolutional network channels-last, and orders the others as a contraction that
reads it does, which makes the transposes around attention free.
"""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass

from tilewright.graph import scalar
from tilewright.graph.ir import Assembled, Graph, Structured, Tensor, positions, tensor_of
from tilewright.graph.scalar import Contract, Load, Source
from tilewright.indexing.expression import ONE, Index, product, round_up
from tilewright.indexing.maps import Shape, linearize, offset_of, open_bounds, row_major_strides
from tilewright.targets import Target


@dataclass(frozen=True)
class Storage:
    order: tuple[int, ...]  # of the axes, the contiguous one last
    strides: Shape
    size: Index
    home: Tensor | None = None  # an output that is a view of all of it, and whose memory it shares

    @staticmethod
    def of(shape: Shape, order: tuple[int, ...], row: Index | None = None) -> "Storage":
        extents = [shape[axis] for axis in order]
        if row:
            extents[-1] = row
        strides = dict(zip(order, row_major_strides(extents), strict=True))
        return Storage(order, tuple(strides[axis] for axis in range(len(shape))), product(extents))


def choose_storage(graph: Graph, target: Target) -> dict[Tensor, Storage]:
    tensors, outputs = graph.tensors(), set(graph.outputs.values())
    read_order = _contraction_read_orders(tensors)
    storage = dict(x for output in graph.outputs.values() for x in _stored_as(output, outputs))
    for tensor in (x for x in tensors if x not in storage):
        order, row = tuple(range(tensor.rank)), None
        if isinstance(tensor, Assembled) and tensor not in outputs and tensor.size is not ONE:
            minor = _assembled_axis(tensor, storage)
            order = (*(axis for axis in order if axis != minor), minor)
        elif isinstance(tensor, Structured) and tensor not in outputs and tensor.size is not ONE:
            minor = _working_axis(tensor, storage, target)
            order = (*(axis for axis in read_order.get(tensor, order) if axis != minor), minor)
            if target.copy_engine and (tensor in read_order or _contraction_in(tensor)):
                row = round_up(tensor.shape[minor], target.copy_engine.alignment_bytes // tensor.dtype.bytes)
        storage[tensor] = Storage.of(tensor.shape, order, row)
    return storage


def _stored_as(output: Tensor, outputs: set[Tensor]) -> Iterator[tuple[Tensor, Storage]]:
    """The tensor that the output transposes or reshapes, in the order that makes a copy needless."""
    if not isinstance(output, Structured) or not isinstance(load := output.body, Load) or load.lookups:
        return
    source, indices = tensor_of(load), load.map.indices
    if not isinstance(source, Structured | Assembled) or source in outputs or open_bounds(load.map.bounds):
        return
    keys = [min(map(output.axes.index, index.variables), default=-1) for index in indices]
    found = Storage.of(source.shape, tuple(sorted(range(source.rank), key=keys.__getitem__)))
    if found.size is output.size and offset_of(indices, found.strides) is linearize(
        positions(output.axes), output.shape
    ):
        yield source, dataclasses.replace(found, home=output)


def _contraction_in(op: Structured) -> Contract | None:
    return next((node for node in reversed(scalar.reductions(op.body)) if isinstance(node, Contract)), None)


def _contraction_read_orders(tensors: list[Tensor]) -> dict[Source, tuple[int, ...]]:
    orders: dict[Source, tuple[int, ...]] = {}
    for op in tensors:
        if isinstance(op, Structured) and (contraction := _contraction_in(op)):
            nested = (loop for node in reversed(scalar.reductions(contraction)) for loop in node.loops)
            depth = {loop: position for position, loop in enumerate((*op.axes, *nested))}
            for load in scalar.loads(contraction):
                keys = [
                    max((depth.get(loop, -1) for loop in index.variables), default=-1) for index in load.map.indices
                ]
                orders.setdefault(load.source, tuple(sorted(range(len(keys)), key=keys.__getitem__)))
    return orders


def _assembled_axis(tensor: Assembled, storage: dict[Tensor, Storage]) -> int:
    """The one along which the last piece that is more than a constant is contiguous."""
    for piece in reversed(tensor.pieces):
        if piece.tensor.operands and piece.axes:
            loop = piece.axes[storage[piece.tensor].order[-1]]
            return next((n for n, index in enumerate(piece.place) if loop in index.symbols), tensor.rank - 1)
    return tensor.rank - 1


def _working_axis(op: Structured, storage: dict[Tensor, Storage], target: Target) -> int:
    """The columns of a contraction; otherwise the axis along which the fullest operand is contiguous."""
    axes = [axis for axis in reversed(range(op.rank)) if op.shape[axis] is not ONE]
    if contraction := _contraction_in(op):
        columns = [axis for axis in axes if op.axes[axis] in contraction.right.symbols] or axes
        if target.is_cpu and op.shape[columns[0]].is_below(target.float_vector):  # as the phases of a stride are
            own = (axis for axis in columns if op.axes[axis] not in contraction.left.symbols)
            return next((axis for axis in own if not op.shape[axis].is_below(target.float_vector)), columns[0])
        return columns[0]
    for load in sorted(scalar.loads(op.body), key=lambda load: -len(load.symbols & set(op.axes))):
        offset = offset_of(load.map.indices, storage[tensor_of(load)].strides)
        if load.symbols >= {op.axes[axis] for axis in axes}:
            return next((axis for axis in axes if offset.stride(op.axes[axis]) is ONE), axes[0])
    return axes[0]
