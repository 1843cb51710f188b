"""Makes one dispatch of two, where they can walk through memory together.

    t[i*n + j] = x[i*n + j] + r[i*n + j]            t[i*n + j] = x[i*n + j] + r[i*n + j]
                                              ->    m[i] = sum(k: x[i*n + k] + r[i*n + k])
    m[i] = sum(k: t[i*n + k])

An access that both make to one buffer says how the loops of the smaller follow from those of the larger. What the
second loads from the first is replaced by its value. Equal values are one node, so nothing is computed or loaded twice.
"""

import functools
from collections.abc import Iterator

from tilewright.buffers import Buffer
from tilewright.dispatch.formation import simplify_loops
from tilewright.dispatch.ir import Dispatch, Result, fullest_offsets, windows_of
from tilewright.dispatch.shortcuts import exponentials_in_one_pass
from tilewright.dispatch.splitting import can_split, cut_loop
from tilewright.graph import scalar
from tilewright.graph.folds import Recomputed, Scan, Search
from tilewright.graph.ops.reductions import SHORT_COLUMN
from tilewright.graph.scalar import Load, Scalar
from tilewright.indexing.expression import ONE, Index, Symbol
from tilewright.indexing.loops import Nest, divisions, solve
from tilewright.indexing.maps import flat_position, trip_count, typical
from tilewright.targets import Target

_MOST_NODES, _MOST_BUFFERS = 320, 48  # keep kernels, their registers and their arguments small
_LONGEST_ROW = 1 << 16  # beyond this a reduction needs several workgroups, unless there are rows enough
_SHORTEST_RUN = 32  # of contiguous columns, where there are others that are not

Values = dict[Symbol, Index]


@functools.lru_cache(maxsize=4096)
def join(first: Dispatch, second: Dispatch, unwanted: frozenset[Buffer], target: Target) -> Dispatch | None:
    """`second` may read what `first` stores. `unwanted` are the results that nothing else reads."""
    if not _may_join(first, second):
        return None
    outer, inner = sorted((first, second), key=lambda x: (-typical(trip_count(x.loops)), -_depth(x)))
    for values in _pairings(inner, outer):
        nest = Nest(outer.loops, list(values.values())).split_digits()
        if any(divisions(nest.indices)) or (_is_rigid(first) and tuple(nest.loops) != first.loops):
            continue
        substitutions = {outer: nest.values, inner: {loop: x.substitute(nest.values) for loop, x in values.items()}}
        earlier, later = (x.with_loops(tuple(nest.loops), substitutions[x]) for x in (first, second))
        moved = later if inner is second else earlier
        if all(map(_is_rearranged, inner.results, moved.results)) and (both := _forwarded(earlier, later)):
            kept = tuple(result for result in both.results if result.buffer not in unwanted)
            if _is_sweep(both) and _is_efficient(joined := _tidied(both, kept, target), first, target):
                return joined
    return None


@functools.lru_cache(maxsize=4096)
def absorb(first: Dispatch, second: Dispatch) -> Dispatch | None:
    """`second` alone, doing the reductions of `first` where it loaded their results, if none is then done twice.

    That serves an elementwise consumer that stores at computed places, or pairs the halves of a row as a rotation does.
    """
    (source, *others), result = first.results, second.results[0]
    is_plain = (
        _depth(first)
        and first.rows == first.loops
        and not (others or source.combiner or first.chain or _is_rigid(first))
    )
    if (
        not is_plain
        or _depth(second)
        or not _is_small(first, second)
        or not result.offset.symbols.issuperset(second.loops)
    ):
        return None
    for dispatch in (second, *_with_halves_together(second)):
        known: dict[Scalar, Scalar] = {}
        loads = [load for load in scalar.loads(*dispatch.values) if load.source is source.buffer]
        for load in loads:
            is_whole = load.symbols.issuperset(dispatch.loops) and not load.lookups and not load.map.bounds
            if is_whole and (values := solve(source.offset, load.map.indices[0])) is not None:
                known[load] = scalar.substitute(source.value, values)
        is_once = len(known) == len(loads) and trip_count(dispatch.loops) * len(loads) is trip_count(first.loops)
        if is_once and known.keys().isdisjoint(scalar.walk(*result.destination.children)):
            return simplify_loops(dispatch.with_values(functools.partial(scalar.replace, replacements=known)))
    return None


def _with_halves_together(dispatch: Dispatch) -> Iterator[Dispatch]:
    """For each loop that a bound cuts in the middle, with an iteration of each half done at once."""
    bounds = {bound for load in scalar.loads(*dispatch.values) for bound in load.map.bounds}
    for loop in dispatch.loops:
        if loop.extent.constant and any(loop in x.symbols and x.extent * 2 is loop.extent for x in bounds):
            low, high = cut_loop(dispatch, loop, loop.extent.constant // 2)
            yield Dispatch(low.loops, low.results + high.results)


def _depth(dispatch: Dispatch) -> int:
    return max(value.depth for value in dispatch.values)


def _is_rigid(dispatch: Dispatch) -> bool:
    """Whether its loops are laid out for one reduction, so that it can take in only elementwise consumers."""
    nodes = scalar.reductions(*dispatch.values)
    return bool(dispatch.contraction) or any(
        isinstance(node, Scan) or (node.combiner == "add" and windows_of(node)) for node in nodes
    )


def _is_small(first: Dispatch, second: Dispatch) -> bool:
    nodes, buffers = list(scalar.walk(*first.values, *second.values)), {*first.parameters, *second.parameters}
    return (
        len(nodes) <= _MOST_NODES
        and len(buffers) <= _MOST_BUFFERS
        and not any(isinstance(x, Search | Recomputed) for x in nodes)
    )


def _may_join(first: Dispatch, second: Dispatch) -> bool:
    if not _is_small(first, second) or any(x.chain or x.results[0].combiner for x in (first, second)):
        return False
    if _is_rigid(first):
        is_consumer = all(first.written & {x.source for x in scalar.loads(result.value)} for result in second.results)
        return is_consumer and not _depth(second) and trip_count(first.loops) is trip_count(second.loops)
    return not _is_rigid(second)


def _pairings(inner: Dispatch, outer: Dispatch) -> Iterator[Values]:
    """Ways to write the loops of `inner` in those of `outer`."""

    def accesses(dispatch: Dispatch) -> list[Load]:
        every = [*(result.destination for result in dispatch.results), *scalar.loads(*dispatch.values)]
        return [access for access in every if not access.lookups and not access.map.bounds]

    theirs = accesses(outer)
    offsets = [
        (own.map.indices[0], other.map.indices[0])
        for own in accesses(inner)
        for other in theirs
        if own.source is other.source and own.symbols.issuperset(inner.loops)
    ]
    own, other = (set(scalar.reductions(*dispatch.values)) for dispatch in (inner, outer))
    if trip_count(inner.loops) is trip_count(outer.loops) and (own & other or not own | other):
        offsets.append((flat_position(inner.loops), flat_position(outer.loops)))
    for pair in dict.fromkeys(offsets):
        values = solve(*pair)
        if values is not None and all(values[loop].variables.issubset(outer.loops) for loop in inner.loops):
            yield {loop: values[loop] for loop in inner.loops}


def _is_rearranged(result: Result, moved: Result) -> bool:
    """Whether it still stores each of its elements once."""
    is_injective = solve(moved.offset, moved.offset) is not None
    return is_injective and trip_count(moved.offset.variables) is trip_count(result.offset.variables)


def _forwarded(earlier: Dispatch, later: Dispatch) -> Dispatch | None:
    """Both sets of results, if `later` reads only what `earlier` stores in the same row, and each element once."""
    known: dict[Scalar, Scalar] = {}
    for load in scalar.loads(*later.values):
        if not (sources := [result for result in earlier.results if result.buffer is load.source]):
            continue
        (source, *others), offset = sources, load.map.indices[0]
        values = None if others or load.lookups or load.map.bounds else solve(source.offset, offset)
        if values is None or trip_count(offset.variables) is not trip_count(values):
            return None
        if any(value is not loop and not value.variables.isdisjoint(earlier.loops) for loop, value in values.items()):
            return None
        if any(values.get(loop) is not loop for loop in earlier.rows if source.value.depth):
            return None
        known[load] = scalar.substitute(source.value, values)
    later = later.with_values(lambda value: scalar.replace(value, known))
    return Dispatch(earlier.loops, earlier.results + later.results)


def _is_sweep(dispatch: Dispatch) -> bool:
    """Whether all reductions have the same rows, and each result is stored once a row or once a column."""
    loops, rows, nodes = set(dispatch.loops), set(dispatch.rows), scalar.reductions(*dispatch.values)
    if _is_rigid(dispatch):
        rows = loops
    elif any(node.symbols & loops != rows for node in nodes) or (
        rows != loops and any(trip_count(node.loops) is not trip_count(loops - rows) for node in nodes)
    ):
        return False
    return all(result.offset.variables in (rows, loops) for result in dispatch.results)


def _tidied(dispatch: Dispatch, results: tuple[Result, ...], target: Target) -> Dispatch:
    loops = tuple(loop for loop in dispatch.loops if any(loop in result.offset.symbols for result in results))
    return exponentials_in_one_pass(simplify_loops(Dispatch(loops, results)), target.is_cpu)


def _is_efficient(dispatch: Dispatch, first: Dispatch, target: Target) -> bool:
    loops, rows, nodes = dispatch.loops, dispatch.rows, scalar.reductions(*dispatch.values)
    full = [result.offset for result in dispatch.results if result.offset.variables == set(loops)]
    if loops and any(offset.stride(loops[-1]) is not ONE for offset in full[1:]):
        return False
    if not nodes or _is_rigid(first):
        return bool(dispatch.contraction) == bool(first.contraction)
    length, columns = max(typical(trip_count(node.loops)) for node in nodes), [x for x in loops if x not in rows]
    is_contiguous = any(x.stride(node.loops[-1]) is ONE for node in nodes for x in fullest_offsets(node))
    if columns and length > SHORT_COLUMN:  # the results and the reductions must agree on the axis of their vectors
        is_short = any(x.extent.is_below(_SHORTEST_RUN) for x in (loops[-1], *(node.loops[-1] for node in nodes)))
        if (loops[-1] is columns[-1]) != is_contiguous or (is_contiguous and is_short):
            return False
    if can_split(dispatch):
        return True
    # One workgroup must now take a whole row.
    if not rows and any(trip_count(node.loops).constant is None for node in nodes):
        return False
    has_rows_enough = (trip_count(rows) - target.units).is_nonnegative
    return length <= _LONGEST_ROW or has_rows_enough if is_contiguous else length <= SHORT_COLUMN
