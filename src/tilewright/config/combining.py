"""Gives the combining of a split contraction to the sweep that follows it, such as a norm, and so saves a launch."""

import functools
from collections.abc import Callable, Collection

from tilewright.config.selection import Variant
from tilewright.dispatch.formation import simplify_loops
from tilewright.dispatch.ir import Call, Dispatch, count_users
from tilewright.dispatch.joining import join
from tilewright.dispatch.splitting import split_reduction
from tilewright.graph import scalar
from tilewright.graph.ir import Tensor
from tilewright.graph.scalar import Reduce, Scalar
from tilewright.indexing.expression import as_index
from tilewright.indexing.maps import trip_count
from tilewright.targets import Target

_MOST_SHARES = 8  # they are written out one by one


def merge_combining(
    calls: list[Call], variants_of: Callable[[Dispatch], list[Variant]], kept: Collection[Tensor], target: Target
) -> tuple[list[Call], dict[Dispatch, Dispatch]]:
    """The new calls, and for the partial sums among them the whole contractions, whose configs they take."""
    users = count_users(calls, kept)
    merged: list[Call] = []
    wholes: dict[Dispatch, Dispatch] = {}
    for call in calls:
        if merged and _follows(call, merged[-1]) and (parts := _parts(merged[-1], variants_of)):
            (partial, combining), sweep = parts, call.with_buffers_of(parts[1])
            unwanted = frozenset(x for x in combining.dispatch.written if users[combining.arguments[x]] == 2)
            if both := join(combining.dispatch, sweep.dispatch, unwanted, target):
                wholes[partial.dispatch] = merged[-1].dispatch
                merged[-1], call = partial, sweep.with_dispatch(both, combining.arguments)
        merged.append(call)
    return merged, wholes


def _follows(call: Call, before: Call) -> bool:
    """Whether it is a sweep over all that `before` stores, and neither works in place."""
    is_sweep = not call.dispatch.contraction and not call.dispatch.chain
    is_apart = call.writes.isdisjoint(before.reads | call.reads) and before.writes.isdisjoint(before.reads)
    return is_sweep and is_apart and before.writes <= call.reads


def _parts(call: Call, variants_of: Callable[[Dispatch], list[Variant]]) -> tuple[Call, Call] | None:
    contraction = call.dispatch.contraction
    if not contraction or not trip_count(call.dispatch.loops).constant:
        return None
    config, *others = (variant.config for variant in variants_of(call.dispatch))
    if others or not 1 < config.splits <= _MOST_SHARES or config.head or contraction.sums_over_pixels:
        return None
    partial, combining = split_reduction(call.dispatch, [(contraction.node, config.splits)])
    (buffer,) = partial.written
    sums = {buffer: Tensor(call.name, buffer.dtype, buffer.shape)}
    combining = simplify_loops(combining.with_values(functools.partial(scalar.rewrite, rule=_written_out)))
    return call.with_dispatch(partial, sums), call.with_dispatch(combining, sums)


def _written_out(node: Scalar) -> Scalar:
    if not isinstance(node, Reduce):
        return node
    (share,) = node.loops
    terms = (scalar.substitute(node.operand, {share: as_index(n)}) for n in range(share.extent.offset))
    return functools.reduce(Scalar.__add__, terms)
