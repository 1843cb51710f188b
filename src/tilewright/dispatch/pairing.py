"""Gives two products of one left operand a single kernel, where one's epilogue reads the other, as in a gated MLP.

    u[i, j] = contract(k: x[i, k], a[j, k])
    v[i, j] = silu(contract(k: x[i, k], b[j, k])) * u[i, j]

The left operand is staged once for both, and `u` stays in registers.
"""

import functools
from collections import Counter
from collections.abc import Collection

from tilewright.dispatch.ir import Call, Dispatch, count_users
from tilewright.graph import scalar
from tilewright.graph.ir import Tensor
from tilewright.graph.scalar import Load, Scalar
from tilewright.indexing.maps import trip_count, typical
from tilewright.targets import Target

_NARROWEST_TILE = 16


def pair_contractions(calls: list[Call], kept: Collection[Tensor], target: Target) -> list[Call]:
    users = count_users(calls, kept)
    paired: list[Call] = []
    for call in calls:
        if paired and (both := _pair(paired[-1], call, users, target)):
            paired[-1] = both
        else:
            paired.append(call)
    return paired


def _pair(first: Call, second: Call, users: Counter[Tensor], target: Target) -> Call | None:
    if not first.dispatch.contraction or not second.dispatch.contraction or not first.writes <= second.reads:
        return None
    second = second.with_buffers_of(first)
    ours, theirs = first.dispatch.contraction, second.dispatch.contraction
    assert theirs
    matrix, loops = target.matrix_for(ours.left.dtype), first.dispatch.loops
    if not matrix or ours.twins or ours.has_windows or second.writes & first.reads or loops != second.dispatch.loops:
        return None
    maps = {side.map if isinstance(side, Load) else side for side in (ours.right, theirs.right)}
    if len(maps) > 1 or ours.left is not theirs.left or ours.depth != theirs.depth:
        return None
    # A pair cannot be split, so its tiles alone must keep the units busy.
    tiles = -(-typical(trip_count(ours.batch + ours.rows)) // matrix.rows) * typical(trip_count(ours.columns))
    if tiles // _NARROWEST_TILE < target.units // 2:
        return None

    values: dict[Scalar, Scalar] = {result.destination: result.value for result in first.dispatch.results}
    later = second.dispatch.with_values(functools.partial(scalar.replace, replacements=values))
    if not first.dispatch.written.isdisjoint(later.parameters):
        return None
    wanted = tuple(x for x in first.dispatch.results if users[first.arguments[x.buffer]] > 2)
    return second.merged(first, Dispatch(loops, wanted + later.results))
