"""Turns each op of a fused graph into a dispatch with as few loops as its accesses allow."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Collection

from tilewright.buffers import Buffer, Space
from tilewright.dispatch.ir import Call, Dispatch, Result, fullest_offsets, windows_of
from tilewright.dispatch.storage import Storage
from tilewright.dtypes import DType
from tilewright.graph import scalar
from tilewright.graph.folds import Scan, Search
from tilewright.graph.ir import Assembled, Graph, Piece, Structured, Tensor, compute, positions, tensor_of
from tilewright.graph.scalar import Check, Contract, IndexValue, Load, Reduction, Scalar, Within
from tilewright.indexing.expression import ONE, ZERO, Index, Symbol, variable
from tilewright.indexing.loops import Loops, Nest
from tilewright.indexing.maps import Bound, IndexMap, typical


def separate_outputs(graph: Graph) -> Graph:
    """Give each output an op of its own: the caller gets a fresh array even for an input, a constant or a repeat."""
    outputs: dict[str, Tensor] = {}
    taken: set[Tensor] = set()
    for name, tensor in graph.outputs.items():
        if not isinstance(tensor, Structured | Assembled) or tensor in taken:
            tensor = compute(tensor.shape, tensor.read)
            tensor.name = name
        outputs[name] = tensor
        taken.add(tensor)
    return dataclasses.replace(graph, outputs=outputs)


def form_dispatches(graph: Graph, storage: dict[Tensor, Storage]) -> list[Call]:
    tensors = graph.tensors()
    users = Counter([*graph.outputs.values(), *(operand for tensor in tensors for operand in tensor.operands)])
    inlined = {
        op
        for tensor in tensors
        if isinstance(tensor, Assembled)
        for piece in tensor.pieces
        for op in piece.operands
        if isinstance(op, Structured) and users[op] == 1 and not (piece.combiner and scalar.reductions(op.body))
    }
    homes = {x.home for x in storage.values()}
    pieces: list[tuple[Piece, Tensor]] = []
    for tensor in tensors:
        if isinstance(tensor, Structured) and tensor not in inlined and tensor not in homes:
            pieces.append((Piece(tensor, tensor.axes, positions(tensor.axes)), tensor))
        elif isinstance(tensor, Assembled):
            pieces += ((piece, tensor) for piece in tensor.pieces)
    return [_form(piece, whole, inlined, storage) for piece, whole in pieces if piece.tensor.size is not ZERO]


def _form(piece: Piece, whole: Tensor, inlined: Collection[Tensor], storage: dict[Tensor, Storage]) -> Call:
    def element(tensor: Tensor) -> Scalar:
        if not isinstance(tensor, Structured) or (tensor is not whole and tensor not in inlined):
            return tensor.read(positions(piece.axes))
        return tensor.body if tensor is whole else tensor.element(IndexMap(positions(piece.axes)))

    value = scalar.cast(element(piece.tensor), whole.dtype)
    destination = _destination(whole, piece.place, {symbol: element(tensor) for symbol, tensor in piece.lookups})
    homes = {x: storage[x].home or x for x in map(tensor_of, scalar.loads(value, destination))}
    buffers = {
        tensor: Buffer(f"buffer{number}", tensor.dtype, storage[tensor].size, Space.GLOBAL)
        for number, tensor in enumerate(dict.fromkeys(homes.values()))
    }

    def flatten(node: Scalar) -> Scalar:
        if not isinstance(node, Load):
            return node
        return Load(buffers[homes[tensor_of(node)]], node.map.flatten(storage[tensor_of(node)].strides), node.lookups)

    loops = tuple(loop for axis in storage[whole].order for loop in piece.axes if loop in piece.place[axis].symbols)
    if piece.combiner:  # the order of the updates decides which is last
        loops = tuple(loop for loop in piece.axes if loop.extent is not ONE)
    result = Result.at(scalar.rewrite(destination, flatten), scalar.rewrite(value, flatten), piece.combiner)
    dispatch = simplify_loops(_rename(Dispatch(loops, (result,))))
    computed = (x for x in (*piece.operands, whole) if x in inlined or x is whole)
    sources = tuple(name for x in computed for name in (x.sources if isinstance(x, Structured) else [x.name]))
    return Call(whole.name, dispatch, {buffer: tensor for tensor, buffer in buffers.items()}, sources)


def _destination(whole: Tensor, place: tuple[Index, ...], found: dict[Symbol, Scalar]) -> Load:
    """A bound can test only a variable, so one more of them says whether a position that was found is out of range."""
    if not found:
        return Load(whole, IndexMap(place), ())
    strays = ((value < 0) | ~(value < scalar.index_value(symbol.extent)) for symbol, value in found.items())
    is_dropped, flag = functools.reduce(Scalar.__or__, strays), variable("dropped", 2)
    lookups = tuple((symbol, scalar.select(is_dropped, 0, value)) for symbol, value in found.items())
    return Load(whole, IndexMap(place, (Bound(flag, ONE),)), (*lookups, (flag, scalar.cast(is_dropped, DType.INT64))))


@functools.lru_cache(maxsize=4096)
def simplify_loops(dispatch: Dispatch) -> Dispatch:
    if dispatch.chain:
        return _simplify_chain(dispatch)

    def simplify_reduction(node: Scalar) -> Scalar:
        if not isinstance(node, Reduction):
            return node
        nest = Nest(_in_memory_order(node), indices_in(node)).split_digits().merge_contiguous()
        return node.over(tuple(nest.loops), lambda child: scalar.substitute(child, nest.values))

    dispatch = dispatch.with_values(lambda value: scalar.rewrite(value, simplify_reduction))
    nest = _nest(dispatch, dispatch.loops).split_digits().merge_contiguous()
    dispatch = _rename(dispatch.with_loops(tuple(nest.loops), nest.values))
    return dispatch if dispatch.contraction else as_sweep(dispatch)


def as_sweep(dispatch: Dispatch) -> Dispatch:
    return dispatch.with_values(lambda value: scalar.rewrite(value, _as_plain_reduction))


def _nest(dispatch: Dispatch, loops: Loops) -> Nest:
    return Nest(loops, [*(result.offset for result in dispatch.results), *indices_in(*dispatch.values)])


def _simplify_chain(dispatch: Dispatch) -> Dispatch:
    """The batch stays apart, and keys and depths get names of their own, so that sibling chains look alike."""
    nest = _nest(dispatch, dispatch.loops).split_digits()
    dispatch = dispatch.with_loops(tuple(nest.loops), nest.values)
    assert dispatch.chain
    rows, columns = (_nest(dispatch, x).merge_contiguous() for x in (dispatch.chain.rows, dispatch.chain.columns))
    loops = *dispatch.chain.batch, *rows.loops, *columns.loops
    dispatch = dispatch.with_loops(loops, rows.values | columns.values)

    def rename(node: Scalar) -> Scalar:
        if not isinstance(node, Reduction):
            return node
        prefix = "key" if scalar.reductions(*node.children) else "depth"
        named = tuple(variable(f"{prefix}{number}", loop.extent) for number, loop in enumerate(node.loops))
        return node.over(named, lambda child: scalar.substitute(child, dict(zip(node.loops, named, strict=True))))

    # Numbering again could give an inner loop the number that the loop around it still has, so those names go first.
    dispatch = _rename(dispatch.with_values(lambda value: scalar.rewrite(value, rename)))
    return dispatch.with_values(lambda value: scalar.rewrite(value, rename))


def _in_memory_order(node: Reduction) -> Loops:
    """By falling stride. The loops of a contraction or of a window are in the order that their op chose."""
    if isinstance(node, Contract | Scan) or windows_of(node) or not (offsets := fullest_offsets(node)):
        return node.loops
    return tuple(sorted(node.loops, key=lambda loop: -typical(offsets[0].stride(loop) or ZERO)))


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
        elif isinstance(node, Scan):
            indices.append(node.last)
    return indices


def _rename(dispatch: Dispatch) -> Dispatch:
    """Name the variables by their order of appearance. Equal reductions get equal loops, and so become one node."""
    names: dict[Symbol, Symbol] = {}

    def renamed(prefix: str, loops: Loops) -> dict[Symbol, Index]:
        return {loop: names.setdefault(loop, variable(f"{prefix}{len(names)}", loop.extent)) for loop in loops}

    def rename_bound(node: Scalar) -> Scalar:
        if isinstance(node, Reduction) and not isinstance(node, Contract):
            loops = tuple(variable(f"r{node.depth}_{n}", loop.extent) for n, loop in enumerate(node.loops))
            return node.over(loops, lambda child: scalar.substitute(child, dict(zip(node.loops, loops, strict=True))))
        if isinstance(node, Contract):
            values = renamed("k", node.loops)
            return node.over(tuple(map(names.__getitem__, node.loops)), lambda child: scalar.substitute(child, values))
        if isinstance(node, Search):
            # By height, as reductions are, so that no search takes the name of one around it.
            height = sum(isinstance(x, Search) for x in scalar.walk(node))
            position = variable(f"search{height}", node.position.extent)
            return Search(position, scalar.substitute(node.condition, {node.position: position}))
        if isinstance(node, Load) and node.lookups:
            values = renamed("j", tuple(symbol for symbol, _ in node.lookups))
            return Load(node.source, node.map.substitute(values), tuple((names[s], value) for s, value in node.lookups))
        return node

    values = renamed("d", dispatch.loops)
    dispatch = dispatch.with_loops(tuple(map(names.__getitem__, dispatch.loops)), values)
    return dispatch.with_values(lambda value: scalar.rewrite(value, rename_bound))
