"""Products of a matrix and one vector, as in decoding.

They are bound by memory and by launches, so they run as sweeps: those need no tiles, and can take in their neighbours.
Every row reads the whole vector anyway, so it may as well compute it, and a norm before the product costs no launch.
"""

import functools

from tilewright.dispatch.formation import as_sweep, simplify_loops
from tilewright.dispatch.ir import Call, Dispatch, buffer_of
from tilewright.graph import scalar
from tilewright.graph.ir import Constant, Tensor
from tilewright.graph.scalar import Load, Reduce, Scalar
from tilewright.indexing.expression import ONE, variable
from tilewright.indexing.maps import trip_count
from tilewright.targets import Target

_LONGEST_VECTOR = 8192
_MOST_NODES = 40


def sweep_vector_products(calls: list[Call], target: Target) -> list[Call]:
    def is_vector_product(call: Call) -> bool:
        product = call.dispatch.contraction
        if not product or product.rows or len(product.depth) > 1 or not isinstance(matrix := product.right, Load):
            return False
        if target.is_cpu and (isinstance(call.arguments[buffer_of(matrix)], Constant) or not matrix.dtype.is_float):
            return False  # those are packed, or have an instruction of their own
        return matrix.map.indices[0].stride(product.depth[0]) is ONE

    return [x.with_dispatch(as_sweep(x.dispatch), {}) if is_vector_product(x) else x for x in calls]


def recompute_vectors(calls: list[Call], kept: set[Tensor], target: Target) -> list[Call]:
    """`kept` must be stored whoever reads them."""
    if target.is_cpu:
        return calls
    readers: dict[Tensor, list[Call]] = {}
    writers: dict[Tensor, list[int]] = {}
    for position, call in enumerate(calls):
        for tensor in call.reads:
            readers.setdefault(tensor, []).append(call)
        for tensor in call.writes:
            writers.setdefault(tensor, []).append(position)

    current: dict[Call, Call] = {call: call for call in calls}
    for position, call in enumerate(calls):
        vector, *others = call.writes
        is_settled = all(max(writers.get(tensor, [0])) <= position for tensor in call.reads)
        if others or vector in kept or writers[vector] != [position] or not is_settled or current[call] is not call:
            continue
        users = readers.get(vector, [])  # none, if only empty tensors were to be made of it
        if _is_small_vector(call.dispatch) and all(_reads_it_in_every_row(x, vector) for x in users):
            del current[call]
            current.update({reader: _with_inlined(current[reader], call) for reader in users})
    return list(current.values())


def _is_small_vector(dispatch: Dispatch) -> bool:
    (result, *others), nodes = dispatch.results, list(scalar.walk(*dispatch.values))
    if others or result.combiner or dispatch.loops != (result.offset,) or len(nodes) > _MOST_NODES:
        return False
    folds = scalar.reductions(result.value)
    is_whole = all(type(x) is Reduce and x.symbols.isdisjoint(dispatch.loops) for x in folds)
    return is_whole and all(
        trip_count(x).is_below(_LONGEST_VECTOR + 1) for x in (dispatch.loops, *(x.loops for x in folds))
    )


def _reads_it_in_every_row(call: Call, vector: Tensor) -> bool:
    dispatch = call.dispatch
    if dispatch.contraction or dispatch.chain or dispatch.rows != dispatch.loops:
        return False
    depths = {node.loops[0] for node in scalar.reductions(*dispatch.values) if type(node) is Reduce}
    loads = (x for x in scalar.loads(*dispatch.values) if call.arguments[buffer_of(x)] is vector)
    return all(load.map.indices[0] in depths and not load.map.bounds for load in loads)


def _with_inlined(reader: Call, producer: Call) -> Call:
    producer = producer.with_buffers_of(reader)
    (result,), (loop,) = producer.dispatch.results, producer.dispatch.loops

    def apart(node: Scalar) -> Scalar:
        """Its own loops must not capture the reader's."""
        if not isinstance(node, Reduce):
            return node
        loops = tuple(variable(f"own_{x}", x.extent) for x in node.loops)
        return node.over(loops, functools.partial(scalar.substitute, values=dict(zip(node.loops, loops, strict=True))))

    value = scalar.rewrite(result.value, apart)
    loads = (load for load in scalar.loads(*reader.dispatch.values) if load.source is result.buffer)
    elements: dict[Scalar, Scalar] = {load: scalar.substitute(value, {loop: load.map.indices[0]}) for load in loads}
    dispatch = simplify_loops(reader.dispatch.with_values(functools.partial(scalar.replace, replacements=elements)))
    return reader.merged(producer, dispatch)
