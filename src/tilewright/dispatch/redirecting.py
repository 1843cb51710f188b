"""Lets the calls that make the parts of a concatenation store them straight into it.

    a[i, j] = f(i, j)                                 whole[i, j] = f(i, j)
    b[i, j] = g(i, j)                           ->    whole[i, n + j] = g(i, j)
    whole[i, j] = j < n ? a[i, j] : b[i, j - n]

One part may be left over, which a smaller call then copies.
"""

import dataclasses
import functools
import itertools
from collections import Counter
from collections.abc import Iterable

from tilewright.dispatch.ir import Call, Dispatch, count_users
from tilewright.dispatch.splitting import cut_loop
from tilewright.graph import scalar
from tilewright.graph.ir import Tensor
from tilewright.graph.scalar import Load, Within
from tilewright.indexing.expression import ONE
from tilewright.indexing.loops import divisions, solve
from tilewright.indexing.maps import open_bounds, trip_count
from tilewright.targets import Target


def redirect_stores(calls: list[Call], outputs: Iterable[Tensor], target: Target) -> list[Call]:
    users = count_users(calls, outputs)
    done: list[Call] = []
    makers: dict[Tensor, int] = {}  # of the tensors that have one writer and one reader
    for call in calls:
        parts = [call.with_dispatch(part, {}) for part in _parts(call.dispatch)] if call.reads & makers.keys() else []
        readings = Counter(tensor for part in parts for tensor in part.reads)
        changed: dict[int, Call] = {}
        left = []
        for part in parts:
            maker = next((makers[x] for x in part.reads if x in makers and readings[x] == 1), None)
            if maker is not None and (new := _redirected(changed.get(maker, done[maker]), part, target)):
                changed[maker] = new
            else:
                left.append(part)
        if changed and len(left) <= 1:
            for position, new in changed.items():
                done[position] = new
            done += left
        else:
            makers |= {tensor: len(done) for tensor in call.writes if users[tensor] == 2}
            done.append(call)
    return done


@functools.lru_cache(maxsize=1024)
def _parts(dispatch: Dispatch) -> list[Dispatch]:
    """An elementwise dispatch, cut wherever it turns to another source."""
    (result, *others) = dispatch.results
    if others or result.combiner or result.value.depth:
        return []
    match result.value:
        case scalar.Apply("select", _, (Within((bound,)), _, _)):
            for loop in dispatch.loops:
                step = bound.position.stride(loop)
                count = (
                    ((bound.extent - bound.position.offset) // step).constant
                    if step and step.constant and step.constant > 0
                    else None
                )
                if count and (ONE * count).is_below(loop.extent):
                    halves = cut_loop(dispatch, loop, count)
                    if all(_selections(half) < _selections(dispatch) for half in halves):
                        return list(itertools.chain(*map(_parts, halves)))
    return [dispatch]


def _selections(dispatch: Dispatch) -> int:
    return sum(isinstance(node, Within) for node in scalar.walk(*dispatch.values))


def _redirected(maker: Call, part: Call, target: Target) -> Call | None:
    """If the part is a copy of all that `maker` stores, and its stores would stay as wide."""
    part = part.with_buffers_of(maker)
    (copy,) = part.dispatch.results
    if not isinstance(load := copy.value, Load) or load.lookups or open_bounds(load.map.bounds):
        return None
    (result,) = (x for x in maker.dispatch.results if x.buffer is load.source)
    values = solve(load.map.indices[0], result.offset)
    if result.combiner or values is None or set(values) != set(part.dispatch.loops):
        return None
    offset = copy.offset.substitute(values)

    rests = (offset - loop for loop in maker.dispatch.loops[-1:] if offset.stride(loop) is ONE)
    is_wide = any(target.is_cpu or rest.alignment * load.dtype.bytes % target.vector_bytes == 0 for rest in rests)
    if not is_wide or any(divisions([offset])) or trip_count(values) is not trip_count(result.offset.variables):
        return None
    moved = dataclasses.replace(result, buffer=copy.buffer, offset=offset)
    results = tuple(moved if x is result else x for x in maker.dispatch.results)
    return maker.merged(part, dataclasses.replace(maker.dispatch, results=results))
