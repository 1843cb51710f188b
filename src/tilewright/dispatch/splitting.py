"""Split reduction. Workgroups cannot wait for each other, so one dispatch becomes two.

    out[i] = f(sum(k: x[i, k]))    ->    partial[s, i] = sum(share s of k: x[i, k])
                                         out[i] = f(sum(s: partial[s, i]))

Partial results keep the accumulator's type and are combined in a fixed order.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence

from tilewright.buffers import Buffer, Space
from tilewright.dispatch.formation import simplify_loops
from tilewright.dispatch.ir import Contraction, Dispatch, Result, read
from tilewright.dtypes import DType
from tilewright.graph import scalar
from tilewright.graph.folds import Scan, carried_with, reduced
from tilewright.graph.scalar import Contract, Reduce, Reduction, Scalar
from tilewright.indexing.expression import ONE, ZERO, Index, Symbol, variable
from tilewright.indexing.loops import Loops
from tilewright.indexing.maps import flat_position, trip_count

_SHORT, _LONG = 32, 1024


def can_split(dispatch: Dispatch) -> bool:
    """No reduction may need another, and no result that needs one may be stored more than once a row."""
    if dispatch.contraction:
        return not dispatch.contraction.twins
    nodes = scalar.reductions(*dispatch.values)
    if not nodes or any(node.depth > 1 or isinstance(node, Scan | Contract) for node in nodes):
        return False
    is_static = trip_count(dispatch.loops).constant is not None  # or partial results are sized by all the loops
    return all(x.offset.variables <= set(dispatch.rows) for x in dispatch.results if x.value.depth or not is_static)


def short_contiguous_loops(dispatch: Dispatch) -> Loops:
    """An innermost loop of long reductions that is too short for vectors, but that the last row runs on from.

    The channels of a group are one, in a channels-last image. A split leaves them to its second dispatch.
    """
    nodes = scalar.reductions(*dispatch.values)
    if len({node.loops for node in nodes}) != 1 or dispatch.rows != dispatch.loops or not dispatch.rows:
        return ()
    (*outer, inner), row = nodes[0].loops, dispatch.rows[-1]
    offsets = [load.map.indices[0] for load in scalar.loads(*nodes) if inner in load.symbols]
    runs_on = any(offset.stride(inner) is ONE and offset.stride(row) is inner.extent for offset in offsets)
    return (inner,) if runs_on and inner.extent.is_below(_SHORT) and not trip_count(outer).is_below(_LONG) else ()


def split_sweep(dispatch: Dispatch, count: int) -> list[Dispatch]:
    """The dispatch that does the shares, and stores the results that need no reduction, and the one that combines."""
    share, kept = variable("share", count), short_contiguous_loops(dispatch)
    places = (share, *dispatch.rows, *kept)
    by_row = [result for result in dispatch.results if result.offset.variables <= set(dispatch.rows)]
    results = [result for result in dispatch.results if result not in by_row]
    totals: dict[Scalar, Scalar] = {}
    for node in scalar.reductions(*dispatch.values):
        if node not in totals:
            parts = reduced(node.combiner, node.loops[: len(node.loops) - len(kept)], node.children)
            shares = [
                Result(Buffer(f"partial{n}", x.dtype, trip_count(places), Space.GLOBAL), flat_position(places), x)
                for n, x in enumerate(parts, len(totals))
            ]
            combined = reduced(node.combiner, (share, *kept), tuple(result.destination for result in shares))
            totals.update(zip(carried_with(node), combined, strict=True))
            results += shares
    first = Dispatch((*dispatch.loops, *kept), tuple(results), share)
    second = Dispatch(dispatch.rows, tuple(by_row)).with_values(lambda value: scalar.replace(value, totals))
    return [simplify_loops(first) if kept else first, simplify_loops(second)]


def split_reduction(dispatch: Dispatch, parts: Sequence[tuple[Reduction, int]]) -> list[Dispatch]:
    """A dispatch for each part of a contraction, in the given number of shares, and last the one that combines them."""
    (node,) = scalar.reductions(*dispatch.values)
    results, every_share = trip_count(dispatch.loops), variable("share", sum(count for _, count in parts))
    partial = Buffer("partial", node.dtype, results * every_share.extent, Space.GLOBAL)
    dispatches, first = [], 0
    for part, count in parts:
        share = variable("share", count)
        offset = (first + share) * results + flat_position(dispatch.loops)
        dispatches.append(Dispatch(dispatch.loops, (Result(partial, offset, part),), share))
        first += count
    total = Reduce(node.combiner, (every_share,), read(partial, every_share * results + flat_position(dispatch.loops)))
    return [*dispatches, simplify_loops(dispatch.with_reduction(total))]


def split_chain(dispatch: Dispatch, count: int) -> list[Dispatch]:
    """The chain over `count` shares of its keys, and a dispatch to combine each result.

    Each share of a softmax is relative to its own greatest score, which is stored beside it.
    """
    chain, share = dispatch.chain, variable("share", count)
    assert chain
    peak = next((Reduce("maximum", chain.keys, score) for score in chain.scores), None)
    nodes = list(dict.fromkeys([*chain.reductions, *filter(None, [peak])]))
    results = trip_count(dispatch.loops)
    partial = Buffer("partial", DType.FLOAT32, results * count * len(nodes), Space.GLOBAL)

    def offset(node: Reduction, share: Index) -> Index:
        loops = tuple(loop for loop in dispatch.loops if isinstance(node, Contract) or loop not in chain.columns)
        return (nodes.index(node) * count + share) * results + flat_position(loops)

    def combined(node: Reduction) -> Scalar:
        each = variable(f"share_{node.combiner}", count)
        term = read(partial, offset(node, each))
        if peak and node is not peak:
            own = read(partial, offset(peak, each))
            term *= scalar.select(own.equals(-math.inf), 0, scalar.apply("exp", own - combined(peak)))
        return Reduce(node.combiner, (each,), term)

    combining = []
    for result in dispatch.results:
        value = scalar.replace(result.value, {node: combined(node) for node in nodes})
        loops = tuple(loop for loop in dispatch.loops if loop in result.offset.variables)
        combining.append(Dispatch(loops, (dataclasses.replace(result, value=value),)))
    shares = Dispatch(dispatch.loops, tuple(Result(partial, offset(node, share), node) for node in nodes), share)
    return [shares, *map(simplify_loops, combining)]


def _narrowed(loops: Loops, ranges: dict[Symbol, tuple[Index, Index]]) -> tuple[Loops, dict[Symbol, Index]]:
    """Loops of which some cover only a start and a count, and what to put in for those."""
    shorter = {loop: variable(loop.name, count) for loop, (_, count) in ranges.items()}
    values = {loop: start + shorter[loop] % count for loop, (start, count) in ranges.items()}
    return tuple(x for loop in loops if (x := shorter.get(loop, loop)).extent is not ONE), values


def peel_borders(contraction: Contraction, patch: tuple[int, int] | None) -> list[Reduction]:
    """The part of a sum over pixels that whole patches cover, and then the borders that are left."""
    node = contraction.node
    if patch is None or not contraction.sums_over_pixels:
        return [node]
    down, across = node.loops[-2:]
    parts: list[Reduction] = []
    height, width = down.extent // patch[0] * patch[0], across.extent // patch[1] * patch[1]
    for ranges in (
        {down: (ZERO, height), across: (ZERO, width)},
        {down: (ZERO, height), across: (width, across.extent - width)},
        {down: (height, down.extent - height), across: (ZERO, across.extent)},
    ):
        if all(count is not ZERO for _, count in ranges.values()):
            loops, values = _narrowed(node.loops, ranges)
            parts.append(node.over(loops, functools.partial(scalar.substitute, values=values)))
    return parts


def cut_loop(dispatch: Dispatch, loop: Symbol, count: int) -> list[Dispatch]:
    """The first `count` iterations of a parallel loop, and the rest."""
    ranges = (ZERO, ONE * count), (ONE * count, loop.extent - count)
    return [dispatch.with_loops(*_narrowed(dispatch.loops, {loop: part})) for part in ranges]
