"""Runs contractions that differ only in their constants as one, such as the three projections before attention.

    q[i, j] = contract(k: x[i, k], a[k, j])
    v[i, j] = contract(k: x[i, k], b[k, j])    ->    both[s, i, j] = contract(k: x[i, k], stacked[s, k, j])

One launch fills the chip better than several, and their last waves are one.
"""

import dataclasses
import functools
from collections import Counter, defaultdict
from collections.abc import Collection

import numpy as np

from tilewright.buffers import Buffer
from tilewright.dispatch.ir import Call, buffer_of
from tilewright.graph import interpreter, scalar
from tilewright.graph.ir import Constant, Tensor
from tilewright.graph.scalar import Load, Scalar
from tilewright.indexing.expression import Index, variable
from tilewright.indexing.loops import Loops
from tilewright.mapping import release
from tilewright.targets import Target

_Place = tuple[Tensor, Index, Index]  # the stack, its size, and where a member starts in it


def stack_contractions(calls: list[Call], kept: Collection[Tensor], target: Target) -> list[Call]:
    """Tensors in `kept` must have memory of their own."""
    alignment = 1 if target.is_cpu else target.vector_bytes
    writers = Counter(call.arguments[result.buffer] for call in calls for result in call.dispatch.results)
    families: dict[object, list[Call]] = defaultdict(list)
    versions: Counter[Tensor] = Counter()  # a tensor that is updated in place is another one afterwards
    for call in calls:
        dispatch, written = call.dispatch, [result.buffer for result in call.dispatch.results]
        versions.update(call.arguments[buffer] for buffer in written)
        if not (contraction := dispatch.contraction) or contraction.has_windows:
            continue
        own = [x for x, tensor in call.arguments.items() if x in written or isinstance(tensor, Constant)]
        is_aligned = all(x.size.alignment * x.dtype.bytes % alignment == 0 for x in own)
        is_free = all(writers[call.arguments[x]] == 1 and call.arguments[x] not in kept for x in written)
        sides = [{buffer_of(load) in own for load in scalar.loads(x)} for x in (contraction.left, contraction.right)]
        if is_aligned and is_free and sides == [{False}, {True}]:
            shared = tuple((tensor, versions[tensor]) for x, tensor in call.arguments.items() if x not in own)
            families[dispatch, shared].append(call)

    places: dict[Tensor, _Place] = {}
    replacements: dict[int, list[Call]] = {}
    for family in families.values():
        if len(family) > 1:
            replacements |= {id(call): [] for call in family} | {id(family[0]): [_stack(family, places)]}
    return [_redirected(x, places) for call in calls for x in replacements.get(id(call), [call])]


def _stack(family: list[Call], places: dict[Tensor, _Place]) -> Call:
    first, member = family[0], variable("member", len(family))
    moves: dict[Buffer, _Place] = {}
    for buffer in first.arguments:
        tensors, size = [call.arguments[buffer] for call in family], buffer.size * len(family)
        if len(set(tensors)) == 1 and not isinstance(tensors[0], Constant):
            continue
        if isinstance(tensors[0], Constant):
            stack: Tensor = Constant(np.concatenate([interpreter.constant_array(x).reshape(-1) for x in tensors]))
            release(*map(interpreter.constant_array, tensors))
        else:
            stack = Tensor(first.name, buffer.dtype, (size,))
            places.update({x: (stack, size, buffer.size * n) for n, x in enumerate(tensors)})
        moves[buffer] = stack, size, buffer.size * member
    return dataclasses.replace(_moved(first, moves, (member,)), sources=tuple(x for y in family for x in y.sources))


def _redirected(call: Call, places: dict[Tensor, _Place]) -> Call:
    moves = {buffer: places[tensor] for buffer, tensor in call.arguments.items() if tensor in places}
    return _moved(call, moves) if moves else call


def _moved(call: Call, moves: dict[Buffer, _Place], loops: Loops = ()) -> Call:
    larger = {x: Buffer(x.name, x.dtype, size, x.space) for x, (_, size, _) in moves.items()}

    def move(node: Scalar) -> Scalar:
        if not isinstance(node, Load) or (buffer := buffer_of(node)) not in moves:
            return node
        return Load(larger[buffer], node.map._replace(indices=(node.map.indices[0] + moves[buffer][2],)), node.lookups)

    dispatch = call.dispatch.with_values(functools.partial(scalar.rewrite, rule=move))
    dispatch = dispatch.with_loops((*loops, *dispatch.loops), {})
    return call.with_dispatch(dispatch, {larger[x]: stack for x, (stack, _, _) in moves.items()})
