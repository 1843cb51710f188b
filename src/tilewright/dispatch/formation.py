"""Turns each op of a fused graph into a dispatch with as few loops as its accesses allow."""

import functools
from collections import Counter

from tilewright.buffers import Buffer, Space
from tilewright.dispatch.ir import Call, Dispatch, Result
from tilewright.dispatch.storage import Storage
from tilewright.graph import scalar
from tilewright.graph.ir import Assembled, Graph, Structured, Tensor, compute, positions, tensor_of
from tilewright.graph.scalar import Check, Contract, IndexValue, Load, Reduction, Scalar, Within
from tilewright.indexing.expression import ZERO, Index, Symbol, variable
from tilewright.indexing.loops import Loops, Nest
from tilewright.indexing.maps import IndexMap, offset_of


def separate_outputs(graph: Graph) -> Graph:
    """Give each output an op of its own: the caller gets a fresh array even for an input, a constant or a repeat."""
    outputs: dict[str, Tensor] = {}
    for name, tensor in graph.outputs.items():
        if not isinstance(tensor, Structured | Assembled) or tensor in outputs.values():
            tensor = compute(tensor.shape, tensor.read)
            tensor.name = name
        outputs[name] = tensor
    return Graph(graph.inputs, outputs, graph.assumptions)


def form_dispatches(graph: Graph, storage: dict[Tensor, Storage]) -> list[Call]:
    tensors = graph.tensors()
    users = Counter([*graph.outputs.values(), *(operand for tensor in tensors for operand in tensor.operands)])
    pieces = (piece.tensor for tensor in tensors if isinstance(tensor, Assembled) for piece in tensor.pieces)
    in_place: dict[Tensor, Structured] = {x: x for x in pieces if isinstance(x, Structured) and users[x] == 1}
    calls: list[tuple[Structured, tuple[Index, ...], Tensor]] = []
    for tensor in tensors:
        if isinstance(tensor, Structured) and tensor not in in_place:
            calls.append((tensor, positions(tensor.axes), tensor))
        elif isinstance(tensor, Assembled):
            for piece in tensor.pieces:
                at = IndexMap(positions(piece.axes))
                body = in_place[piece.tensor].element(at) if piece.tensor in in_place else piece.tensor.read(at.indices)
                calls.append((Structured(piece.axes, scalar.cast(body, tensor.dtype)), piece.place, tensor))
    return [_form(op, place, result, storage) for op, place, result in calls if op.size is not ZERO]


def _form(op: Structured, place: tuple[Index, ...], destination: Tensor, storage: dict[Tensor, Storage]) -> Call:
    buffers = {
        tensor: Buffer(f"buffer{number}", tensor.dtype, storage[tensor].size, Space.GLOBAL)
        for number, tensor in enumerate((*op.operands, destination))
    }

    def flatten(node: Scalar) -> Scalar:
        if not isinstance(node, Load):
            return node
        return Load(buffers[tensor_of(node)], node.map.flatten(storage[tensor_of(node)].strides), node.lookups)

    order, strides = storage[destination].order, storage[destination].strides
    loops = tuple(loop for axis in order for loop in op.axes if loop in place[axis].symbols)
    result = Result(buffers[destination], offset_of(place, strides), scalar.rewrite(op.body, flatten))
    dispatch = simplify_loops(_rename(Dispatch(loops, (result,))))
    return Call(destination.name, dispatch, {buffer: tensor for tensor, buffer in buffers.items()})


@functools.lru_cache(maxsize=256)
def simplify_loops(dispatch: Dispatch) -> Dispatch:
    def simplify_reduction(node: Scalar) -> Scalar:
        if not isinstance(node, Reduction):
            return node
        nest = Nest(node.loops, indices_in(node)).split_digits().merge_contiguous()
        return node.over(tuple(nest.loops), lambda child: scalar.substitute(child, nest.values))

    dispatch = dispatch.with_values(lambda value: scalar.rewrite(value, simplify_reduction))
    nest = Nest(dispatch.loops, [*(result.offset for result in dispatch.results), *indices_in(*dispatch.values)])
    nest.split_digits().merge_contiguous()
    dispatch = _rename(dispatch.with_loops(tuple(nest.loops), nest.values))
    if dispatch.contraction:
        return dispatch
    return dispatch.with_values(lambda value: scalar.rewrite(value, _as_plain_reduction))


def _as_plain_reduction(node: Scalar) -> Scalar:
    return node.as_reduce() if isinstance(node, Contract) else node


def indices_in(*roots: Scalar) -> list[Index]:
    indices: list[Index] = []
    for node in scalar.walk(*roots):
        if isinstance(node, Load):
            indices += (*node.map.indices, *(bound.position for bound in node.map.bounds))
        elif isinstance(node, Within | Check):
            indices += (bound.position for bound in node.bounds)
        elif isinstance(node, IndexValue):
            indices.append(node.index)
    return indices


def _rename(dispatch: Dispatch) -> Dispatch:
    """Name the variables by their order of appearance."""
    names: dict[Symbol, Symbol] = {}

    def renamed(prefix: str, loops: Loops) -> dict[Symbol, Index]:
        return {loop: names.setdefault(loop, variable(f"{prefix}{len(names)}", loop.extent)) for loop in loops}

    def rename_bound(node: Scalar) -> Scalar:
        if isinstance(node, Reduction):
            values = renamed("k", node.loops)
            return node.over(tuple(map(names.__getitem__, node.loops)), lambda child: scalar.substitute(child, values))
        if isinstance(node, Load) and node.lookups:
            values = renamed("j", tuple(symbol for symbol, _ in node.lookups))
            return Load(node.source, node.map.substitute(values), tuple((names[s], value) for s, value in node.lookups))
        return node

    values = renamed("d", dispatch.loops)
    dispatch = dispatch.with_loops(tuple(map(names.__getitem__, dispatch.loops)), values)
    return dispatch.with_values(lambda value: scalar.rewrite(value, rename_bound))
